"""Which memory savings each optimizer gets. What cannot apply to one is said, and what cannot work is refused."""

from dataclasses import replace
from typing import Any

from common.errors import InputError
from common.flags import flag
from common.optimizer_spec import parse_spec

from .settings import Settings

# These are arguments of the optimizer's class.
CLASS_SAVINGS = ("rounding", "state_dtype", "freeze_inactive", "master_weights")
# The trainer carries these out. They too may follow one optimizer's name.
TRAINER_SAVINGS = ("weights_dtype", "micro_steps", "step_in_backward", "backward_clip", "chunked_loss")
_SAVINGS = (*TRAINER_SAVINGS, *CLASS_SAVINGS)
_DEFAULTS = Settings()


def applies(saving: str, value: Any, optimizer: str) -> bool:
    if value == getattr(_DEFAULTS, saving) or saving == "chunked_loss":
        return True
    if saving in ("freeze_inactive", "master_weights"):
        return optimizer == "BAdam"
    # torch's AdamW keeps its moments in the weights' dtype, and in float16 they and eps round to zero.
    return optimizer != "AdamW" or (saving, value) == ("weights_dtype", "bfloat16")


def settings_of(spec: str, settings: Settings) -> Settings:
    """The settings of one optimizer's run: with its own savings, and without the flags that cannot apply to it."""
    name, own = parse_spec(spec)[0], settings.given_options(spec)
    savings = {saving: getattr(_DEFAULTS, saving) for saving in _left_out(spec, settings)}
    for saving in own.keys() & set(_SAVINGS):
        if not applies(saving, own[saving], name):
            raise InputError(f"{saving}={own[saving]} cannot apply to {name}. Put it after another optimizer's name.")
        savings[saving] = own[saving]
    return replace(settings, **savings)


def check_savings(settings: Settings) -> None:
    for saving in _SAVINGS:
        if all(saving in _left_out(spec, settings) for spec in settings.optimizer):
            takers = "BAdam" if saving in ("freeze_inactive", "master_weights") else "frugal_opt's optimizers"
            raise InputError(f"{_shown(saving, settings)} is only for {takers}. Leave it out, or change --optimizer.")
    runs = {spec: settings_of(spec, settings) for spec in settings.optimizer}
    for spec, own in runs.items():
        if own.weights_dtype != "float32" and own.mixed_precision not in ("no", own.weights_dtype):
            raise InputError(
                f"{spec}: {own.weights_dtype} weights cannot go with --mixed-precision {own.mixed_precision}. "
                "Leave one of them out."
            )
    wants_clip = settings.backward_clip != _DEFAULTS.backward_clip
    if wants_clip and not (settings.clip and any(own.step_in_backward for own in runs.values())):
        raise InputError("--backward-clip needs --step-in-backward, and a --clip above 0.")


def savings_notes(spec: str, settings: Settings) -> list[str]:
    """What this optimizer does not get of what was asked for."""
    own, notes = settings_of(spec, settings), []
    if left_out := _left_out(spec, settings):
        notes.append(f"runs without {', '.join(_shown(saving, settings) for saving in left_out)}: not for this class")
    if parse_spec(spec)[0] == "AdamW" and own.weights_dtype == "bfloat16":
        notes.append("rounds its bfloat16 weights and state to nearest, which loses small updates")
    if own.weights_dtype == "float32" and own.master_weights:
        notes.append("has float32 weights, so master weights change nothing")
    if own.weights_dtype == "float32" and own.rounding == "kahan":
        notes.append("has float32 weights, so Kahan compensation changes nothing")
    if own.step_in_backward and own.grad_accumulation > 1 and not own.micro_steps:
        notes.append(
            "holds all gradients between a step's passes, so stepping in backward saves little: see --micro-steps"
        )
    return notes


def _left_out(spec: str, settings: Settings) -> list[str]:
    return [saving for saving in _SAVINGS if not applies(saving, getattr(settings, saving), parse_spec(spec)[0])]


def _shown(saving: str, settings: Settings) -> str:
    value = getattr(settings, saving)
    return flag(saving) if value is True else f"{flag(saving)} {value}"
