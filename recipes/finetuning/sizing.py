"""How a step is split into passes, and whether a pass fits into memory."""

from dataclasses import replace

import psutil
import torch

from common import ranks
from common.errors import InputError
from frugal_opt.reports.estimate import estimate_peak
from frugal_opt.reports.render.text import format_bytes

from .settings import Settings
from .task import Task
from .training import optimizer_options

_TOKENS_IN_A_PASS = 4096
TO_FIT = (
    "Put fewer examples in a pass with --grad-accumulation or --batch-size, turn on the savings with "
    "--preset 7b-24gb, or cut the examples with --seq-len."
)


def with_passes(settings: Settings, task: Task, is_resumed: bool) -> Settings:
    """Fills in --grad-accumulation. With no --seq-len the data has set the length, so this stops if it cannot fit."""
    share = settings.batch_size // ranks.count()
    # Stepping in backward, several passes are another algorithm than one, which is for the user to choose.
    is_open = not (settings.grad_accumulation or settings.step_in_backward or settings.seq_len)
    choices = [n for n in range(1, share) if share % n == 0 and share // n * task.longest <= _TOKENS_IN_A_PASS]
    free = psutil.virtual_memory().available if settings.device == "cpu" else torch.cuda.mem_get_info()[0]
    for passes in [*choices, share] if is_open else [settings.grad_accumulation or 1]:
        peak, caveat = _estimate(settings, task, min(share // passes, len(task.train)), passes)
        if peak <= free:
            break
    on_ranks = f" on each of {ranks.count()} ranks" if ranks.count() > 1 else ""
    split = f"{passes} pass{'es' * (passes > 1)} of {share // passes}{on_ranks}"
    print(f"A step takes {settings.batch_size} examples of up to {task.longest:,} tokens, in {split}.")
    estimate = f"Estimated peak of a pass: {format_bytes(peak) if peak else 'unknown'}{caveat}"
    verdict = f"{estimate}. Free on the {'CPU' if settings.device == 'cpu' else 'card'}: {format_bytes(free)}."
    if peak > free and not (settings.seq_len or is_resumed):
        raise InputError(f"{verdict} {TO_FIT} To try all the same, add --seq-len {task.longest}, which cuts nothing.")
    print(f"{verdict} It may not fit. {TO_FIT}" if peak > free else verdict, flush=True)
    return replace(settings, grad_accumulation=passes)


def _estimate(settings: Settings, task: Task, examples: int, passes: int) -> tuple[int, str]:
    name, options = optimizer_options(settings)
    is_mixed = settings.weights_dtype == "float32" and settings.mixed_precision != "no"
    savings = ("step_in_backward", "activation_checkpointing", "chunked_loss", "lora_rank", "device")
    workload = {key: getattr(settings, key) for key in savings} | {"is_classifier": not settings.generates}
    workload |= {"batch_size": examples, "grad_accumulation": passes, "seq_len": task.longest}
    name, options = ("fused AdamW", {}) if name == "AdamW" else (name, options)
    try:
        peak, left_out = estimate_peak(
            settings.model_name, name, options, dtype="mixed" if is_mixed else settings.weights_dtype, **workload
        )
    except ValueError as error:
        return 0, f" ({str(error).rstrip('.')})"
    return peak, ", without the activations" if "activations" in left_out else ""
