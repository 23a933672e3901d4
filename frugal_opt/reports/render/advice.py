"""The sentence on what dominates a peak, and which setting would lower it."""

from frugal_opt.presets import CLASSES
from frugal_opt.reports.render.text import format_bytes
from frugal_opt.reports.report import PACKED, PASSES, Report, Setup

_SUBJECTS = {"state": "optimizer state takes", "scratch": "scratch space takes", "other": "other tensors take"}
_ALREADY_LEAN = ("LeanAdamW", "RMSPropSN", "AdaGradSN", "Adafactor")
_SVD_BY_DEFAULT = ("AdamSNSM", "AdaGradSNSM", "SGDSM", "GaLore")
# A smaller part is not worth a change of settings.
_WORTH_LOWERING = 0.05


def advice(report: Report) -> str:
    step, (_, phase, usage) = report._peak()
    total = max(usage.total, 1)
    # Weights equal gradients but for a few buffers, and gradients are easier to be rid of.
    sizes = usage._asdict()
    parts = sorted(sizes, key=lambda part: -sizes[part] * (0.99 if part == "weights" else 1))

    def share(part: str) -> str:
        return f"{_SUBJECTS.get(part, f'{part} take')} {format_bytes(sizes[part])} ({sizes[part] / total:.0%})"

    when = "the forward or backward pass" if phase == PASSES else "the optimizer step"
    text = f"At the peak of {format_bytes(usage.total)}, in {when}, {share(parts[0])}."
    for part in parts:
        remedy = _remedy(part, report.setup, step.label == "refresh")
        if remedy and sizes[part] >= _WORTH_LOWERING * total:
            lead = "" if part == parts[0] else f" Of the rest, {share(part)}."
            return f"{text}{lead} To lower that, {remedy}."
    if report.setup.weight_bytes == PACKED:  # which cannot be sharded
        return f"{text} No further setting would lower it much."
    return f"{text} Only sharding over more devices, with FSDP2, or frugal_opt.pack_weights would lower it much."


def _remedy(part: str, setup: Setup, in_refresh: bool) -> str | None:
    ours = setup.optimizer in CLASSES
    with_ours = "" if ours else ", with an optimizer such as frugal_opt.LeanAdamW"
    match part:
        case "weights" if setup.weight_bytes > 2:
            return f"keep the weights in bfloat16{with_ours}"
        case "gradients" if not setup.in_backward:
            return f"call frugal_opt.step_in_backward(optimizer){with_ours}"
        case "state" if setup.optimizer not in _ALREADY_LEAN:
            return "use frugal_opt.LeanAdamW"
        case "state" if ours and setup.state_dtype != "8bit":
            return "pass state_dtype='8bit'" + ", unless a step has several passes" * setup.in_backward
        case "activations" if not setup.checkpointing:
            return "turn on activation checkpointing, or use smaller passes"
        case "activations":
            return "use smaller passes or shorter sequences, and frugal_opt.chunk_loss where the logits are large"
        case "scratch" if ours and setup.state_dtype == "8bit":
            return "pass state_dtype='bfloat16', which needs no float32 copies"
        case "scratch" if in_refresh and setup.optimizer in _SVD_BY_DEFAULT:
            return "pass projection='power' or a smaller rank"
        case "scratch" if setup.optimizer in ("Adam", "AdamW"):
            return "pass fused=True"
        case "other":
            return "keep data and other models off this device"
    return None
