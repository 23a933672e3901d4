"""Tells the user, when an optimizer is built, that it saves next to nothing on the parameters that it was given."""

import warnings
from collections.abc import Callable

import torch

from frugal_opt.options import RoleOptions, StateOptions
from frugal_opt.plan import make_plan
from frugal_opt.projections import PROJECTIONS
from frugal_opt.specs import Group
from frugal_opt.specs.view import MIN_MATRIX_SIDE, matrix_shape
from frugal_opt.stepping.entry import ParamEntry

_NEXT_TO_NOTHING = 0.9  # of AdamW's state is still held
_LARGE_MATRIX = (2**14, 2**14)
# A toy has fewer values than this, and no thin matrix but its first and its last. Nobody needs to hear of its state.
_TOY_VALUES, _TOY_THIN_MATRICES = 100_000, 2


def warn_of_none(name: str, entries: list[ParamEntry], options_for: Callable[[Group, str], RoleOptions]) -> None:
    """Parameters for which dense AdamW was asked for are left out."""
    groups = {id(entry.group): entry.group for entry in entries}
    saving = {key for key, group in groups.items() if _is_meant_to_save(group, options_for(group, "matrix"))}
    trained = [entry for entry in entries if entry.param.requires_grad and id(entry.group) in saving]
    thin = [entry for entry in trained if _is_thin(entry)]
    if sum(entry.param.numel() for entry in trained) < _TOY_VALUES and len(thin) <= _TOY_THIN_MATRICES:
        return
    held = sum(entry.plan.bytes for entry in trained)
    dense = sum(_adamw_bytes(entry.options.state, tuple(entry.param.shape), entry.param.dtype) for entry in trained)
    if held > _NEXT_TO_NOTHING * dense:
        cause = (
            f"A matrix with a side under {MIN_MATRIX_SIDE}, such as a LoRA adapter, is not compressed."
            if 2 * sum(entry.plan.bytes for entry in thin) > held
            else "frugal_opt.describe(optimizer) shows what each parameter gets."
        )
        warnings.warn(
            f"{name} saves next to nothing on these parameters: its state is {held / dense:.0%} of AdamW's. {cause} "
            "torch.optim.AdamW would serve as well here. role='dense' silences this.",
            stacklevel=4,
        )


def _is_meant_to_save(group: Group, options: RoleOptions) -> bool:
    """Whether a large matrix would get little state. A window over layers has a warning of its own."""
    state = options.state
    mostly_waits = PROJECTIONS[state.projection].turns_by == "matrix" and state.density < _NEXT_TO_NOTHING
    held = make_plan(state, _LARGE_MATRIX, torch.float32, active=not mostly_waits).bytes
    return group["role"] != "dense" and held <= _NEXT_TO_NOTHING * _adamw_bytes(state, _LARGE_MATRIX, torch.float32)


def _adamw_bytes(state: StateOptions, shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """Where more precision was asked for than torch's AdamW has, it is granted to AdamW too."""
    state_dtype = "float32" if state.state_dtype == "float32" else None
    alike = StateOptions(state_dtype=state_dtype, rounding=state.rounding, master_weights=state.master_weights)
    return make_plan(alike, shape, dtype).bytes


def _is_thin(entry: ParamEntry) -> bool:
    short, long = sorted(matrix_shape(entry.param.shape)[1:])
    return entry.param.ndim > 1 and short < MIN_MATRIX_SIDE <= long
