"""Every option, declared once: its type, the values that it may take, and its value in a class that does not offer it.

A class offers an option by naming it in its signature and its defaults.
"""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypedDict, get_type_hints

import torch

from frugal_opt.layout.roles import ROLES
from frugal_opt.projections import PROJECTIONS
from frugal_opt.specs import Group, allowed
from frugal_opt.specs.allowed import BETA, COUNT, FLAG, NOT_NEGATIVE, Allowed, either, one_of, only_false, some_of

_ANY_LOW_RANK_CLASS = [name for name, projection in PROJECTIONS.items() if projection.suits_any_rule]


class StateOptions(NamedTuple):
    """The options that shape the state."""

    projection: Annotated[str, one_of(*_ANY_LOW_RANK_CLASS)] = "whole"
    rank: Annotated[int | float | None, allowed.RANK] = None
    density: Annotated[float, allowed.SHARE] = 0.25
    side: Annotated[str, one_of("short", "long", "input", "both")] = "short"
    tucker: Annotated[bool, FLAG] = False
    stateful: Annotated[str, one_of("adam", "sgdm", "lion")] = "adam"
    state_free: Annotated[str | None, one_of("sign", "sgd")] = None
    step_size: Annotated[str | None, one_of(None, "average", "sum")] = None
    subset: Annotated[str | int, either(one_of("auto", "row", "column", "tensor"), COUNT)] = "auto"
    subset_reduction: Annotated[str, one_of("mean", "sum")] = "mean"
    column_guard: Annotated[bool, FLAG] = False
    orthogonalize: Annotated[bool, FLAG] = False
    state_bits: Annotated[int | None, one_of(None, 4, 8, 32)] = None
    keeps_boost: bool = False  # only a preset sets it
    state_dtype: Annotated[str | None, one_of(None, "float32", "bfloat16", "8bit")] = None
    rounding: Annotated[str, one_of("auto", "stochastic", "nearest", "kahan")] = "auto"
    master_weights: Annotated[bool, FLAG] = False
    # These two follow from each parameter, as `stepping/corrections.py` says.
    correction_bits: int | None = None
    is_packed: bool = False


class Boost(NamedTuple):
    """Longer first steps, by at most this factor, for weights that start as noise or else for trained ones."""

    most: int
    is_for_noise: bool


class StepOptions(NamedTuple):
    """The options that may change from one step to the next."""

    weight_decay: Annotated[float, NOT_NEGATIVE] = 0.0
    betas: Annotated[tuple[float, float], allowed.BETAS] = (0.0, 0.0)
    eps: Annotated[float, NOT_NEGATIVE] = 1e-8
    maximize: Annotated[bool, FLAG] = False
    bias_correction: Annotated[bool, FLAG] = True
    eps_before_correction: bool = False  # only a preset sets it
    scale: Annotated[float, NOT_NEGATIVE] = 1.0
    state_free_lr_scale: Annotated[float, NOT_NEGATIVE] = 1.0
    nesterov: Annotated[bool, FLAG] = False
    subset_guard: Annotated[bool, FLAG] = False
    max_step: Annotated[float | None, either(allowed.NONE, allowed.POSITIVE)] = None
    update_rms: Annotated[float, NOT_NEGATIVE] = 0.25
    # Only a preset sets these three.
    masks_zeros: bool = False  # a basis spreads no step onto a weight whose gradient is zero
    boost: Boost | None = None  # where the weights decide how long the first steps are
    layer_groups: tuple[Group, ...] = ()  # those whose rate a table must have, to be boosted
    update_gap: Annotated[int, COUNT] = 200
    on_refresh: Annotated[str, one_of("reset", "keep", "carry")] = "reset"
    block_order: Annotated[str, one_of("descending", "ascending", "random", "mirror")] = "descending"
    seed: Annotated[int, allowed.INTEGER] = 0
    backend: Annotated[str, one_of("auto", "torch", "triton", "cpu")] = "auto"


class _GroupOptions(NamedTuple):
    """The options that are read from the group itself: the rate, the presets' own, and torch's."""

    lr: Annotated[float, NOT_NEGATIVE]
    momentum: Annotated[float, BETA]
    alpha: Annotated[float, BETA]
    embedding_lr_scale: Annotated[float | str, either(NOT_NEGATIVE, one_of("auto"))]
    head_momentum: Annotated[bool, FLAG]
    proj_type: Annotated[str, one_of("std", "reverse_std", "left", "right", "full")]
    update_proj_gap: Annotated[int, COUNT]
    correct_bias: Annotated[bool, FLAG]
    compress: Annotated[tuple[str, ...], some_of(*ROLES)]
    exclude: Annotated[tuple[str, ...], some_of("embedding", "head")]
    blocks: Annotated[tuple[Any, ...] | None, either(allowed.NONE, allowed.PREFIXES)]
    always_train: Annotated[tuple[str, ...], allowed.NAMES]
    update_ratio: Annotated[float | None, either(allowed.NONE, allowed.RATIO)]
    freeze_inactive: Annotated[bool, FLAG]
    amsgrad: Annotated[bool, only_false("AMSGrad is not implemented, since it adds a third full-size state")]
    role: Annotated[str | None, one_of(None, *ROLES)] = None
    foreach: Annotated[bool | None, one_of(None, True, False)] = None
    fused: Annotated[bool | None, one_of(None, True, False)] = None
    capturable: Annotated[bool, only_false("a change of subspace cannot be captured in a CUDA graph")] = False
    differentiable: Annotated[bool, only_false("the step cannot be differentiated through")] = False


class CommonOptions(TypedDict, total=False):
    """The keywords that every class takes."""

    maximize: bool
    seed: int
    backend: str
    role: str | None
    state_dtype: torch.dtype | str | None
    rounding: str
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool
    step_in_backward: bool | Mapping[str, Any]  # it belongs to the optimizer, and to no group or checkpoint


ALLOWED: dict[str, Allowed] = {
    name: hint.__metadata__[0]
    for declared in (StateOptions, StepOptions, _GroupOptions)
    for name, hint in get_type_hints(declared, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
_DEFAULTS = StateOptions._field_defaults | StepOptions._field_defaults | _GroupOptions._field_defaults
# For the roles that a class does not compress.
UNCOMPRESSED = {"orthogonalize": False, "state_bits": None}
COMMON_DEFAULTS = {name: _DEFAULTS[name] for name in CommonOptions.__annotations__ if name in _DEFAULTS}


class RoleOptions(NamedTuple):
    """The options of the core, as they apply to one role in one parameter group."""

    state: StateOptions
    step: StepOptions

    @classmethod
    def of(cls, group: Mapping[str, Any], **fixed: Any) -> "RoleOptions":
        """The group's options, overridden by those that a preset fixes. A group's other keys are the user's own."""
        options = {name: value for name, value in group.items() if name in ALLOWED} | fixed
        if "betas" in options:
            options["betas"] = (float(options["betas"][0]), float(options["betas"][1]))
        if isinstance(options.get("rank"), float) and options["rank"] == 1:
            # 1.0 (every column) equals 1 (one column), so plans cached by equality would mix them up.
            options["rank"], options["density"] = None, 1.0
        return cls(
            StateOptions(**{name: options[name] for name in StateOptions._fields if name in options}),
            StepOptions(**{name: options[name] for name in StepOptions._fields if name in options}),
        )

    @classmethod
    def adamw(cls, group: Mapping[str, Any], **fixed: Any) -> "RoleOptions":
        """Exactly `torch.optim.AdamW`, whatever else the group says."""
        plain = {"projection": "whole", "stateful": "adam", "step_size": None, "bias_correction": True, "scale": 1.0}
        return cls.of(group, **(plain | {"max_step": None} | UNCOMPRESSED | fixed))
