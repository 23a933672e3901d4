"""The form of a parameter's update, and of its state."""

import math
from typing import Literal, NamedTuple

import torch

from frugal_opt.specs.weight_format import PLAIN, WeightFormat

MOMENTS = ("exp_avg", "exp_avg_sq")

WEIGHT_PARTS = ("compensation", "weight_scale")  # the state that belongs to a weight's format
AFTER_PRODUCTS = (*WEIGHT_PARTS, "column_scale")  # and all that `UpdateRule.after_products` has a use for

Subspace = Literal["whole", "empty", "basis", "columns", "coordinates", "two_sided", "tucker"]
Subsets = Literal["rows", "columns", "tensor", "runs", "elements"]


class UpdateRule(NamedTuple):
    """The form of one parameter's update. Rows and columns are those of the job's view.

    State tensors are contiguous, and their batch dimension may be absent. By subspace they are:
        whole        `exp_avg`, and `exp_avg_sq` for Adam, shaped like the stored weight
        empty        none
        basis        moments (batch, rows, rank) and `basis` (batch, columns, rank)
        columns      the same moments and int32 `slots` (batch, columns): where each column lies in the moments, in
                     rising order, or `rank` if it is not in the subspace
        coordinates  the same moments, int32 `slots` and int32 `shifts` (batch, rows): element (i, j) lies at
                     (slots[j] + shifts[i]) % whole columns, if that is below `rank`
        two_sided    moments (batch, rank, rank), `basis`, and `row_basis` (batch, rows, rank)
        tucker       moments of the shape `ranks`, and for each dimension of the stored weight a basis (size, its rank),
                     named by `mode_bases`. `rank` is what the modes among the view's columns come to together
    With subsets there is `subset_sq`, which is float32 (batch, rows) for "rows". With compensation there is
    `compensation`, shaped like the stored weight. With the column guard there are float32 `column_scale` and
    `column_sq`, both (batch, columns). A backend reads the first, and has no use for the second. With
    `packed_bits`, `exp_avg` and `exp_avg_scale` are laid out as `numerics/packing.py` says, and so are an int8
    `compensation` and a packed weight's `weight_scale`.
    """

    subspace: Subspace
    rank: int = 0
    stateful: str | None = None  # "adam", "sgdm" or "lion"
    state_free: str | None = None  # "sgd" or "sign"
    subsets: Subsets | None = None
    subset_size: int = 0
    subset_mean: bool = True
    sign_tolerance: float = 0.0  # a remainder below this share of the gradient's root mean square takes no step
    weight_format: WeightFormat = PLAIN
    stochastic_state: bool = False  # applies to every bfloat16 state tensor that a step writes
    column_guard: bool = False  # only with subsets that are shared or before products, and never with a sign
    packed_bits: int = 0  # 4 or 8, only in the whole space
    relative_momentum: bool = False  # packed momentum is stored over the root of its second moment
    orthogonal: bool = False  # a backend never sees this, but the two rules below
    ranks: tuple[int, ...] = ()  # of each mode, in Tucker's form
    row_modes: int = 0  # how many of those come before the view's columns: two in a stack, and else one

    def before_products(self) -> "UpdateRule":
        """Writes the direction into an operand, which stands in for the weight."""
        return self._replace(orthogonal=False, weight_format=PLAIN)

    def after_products(self) -> "UpdateRule":
        """Moves the weight along the operand, which stands in for the gradient."""
        return UpdateRule(
            "empty",
            state_free="sgd",
            weight_format=self.weight_format,
            stochastic_state=self.weight_format.is_compensated and self.stochastic_state,
            column_guard=self.column_guard,
        )

    @property
    def clips_rows(self) -> bool:
        """Whether the subset guard also keeps a row's spike out of the state."""
        return self.subspace == "basis" and self.subsets == "rows" and self.state_free != "sign"

    @property
    def second_moment(self) -> str | None:
        """The state that divides the momentum, if each value of the momentum has one of its values."""
        if self.stateful == "adam":
            return "exp_avg_sq"
        by_row = self.subspace in ("basis", "columns", "coordinates") and self.subsets == "rows"
        is_divided = by_row or (self.subspace == "whole" and self.subsets)
        return "subset_sq" if self.stateful == "sgdm" and is_divided else None

    @property
    def subset_weight(self) -> float:
        return 1 / self.subset_size if self.subset_mean else 1.0


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The axis of the view whose sharding each dimension follows. None: sharded exactly like the parameter.
    axes: tuple[int | None, ...] | None = None
    fill: int = 0

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_placeholder(self) -> bool:
        """Stands for the state of an inactive block. It is a plain tensor even beside a sharded parameter."""
        return self.shape == (0,) and self.axes is not None


def mode_bases(modes: int) -> list[str]:
    return [f"mode{mode}_basis" for mode in range(modes)]


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32
