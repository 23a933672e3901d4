"""What a projection states about itself. Nothing else tests for one by name."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from frugal_opt.numerics.lockstep import Task
from frugal_opt.projections.gradient import Gradient
from frugal_opt.specs.rule import Subspace


class Projection:
    subspace: Subspace
    sides: tuple[str, ...] = ("short", "long", "input")
    turns_by: Literal["matrix", "layer"] | None = None  # what takes turns at holding state
    suits_any_rule = False  # whether every class with a `rank` offers it


@dataclass
class AllOrNothing(Projection):
    subspace: Subspace
    turns_by: Literal["matrix", "layer"] | None = None


class LowRank(Projection):
    """A subspace of the view's columns. It holds no tensors. Sizes are those of one whole matrix."""

    suits_any_rule = True
    gradient_copies = 1  # of one piece, in float32, while it chooses
    shares_scratch = True  # whether several matrices choose side by side

    def choose(self, gradient: Gradient, rank: int, previous: Tensor | None) -> Task[dict[str, Tensor]]:
        """The state tensors that describe the new subspace, whole and with a batch dimension.

        `previous` is the last basis or slots, if any. As a task, its reductions and QRs are batched with others'.
        """
        raise NotImplementedError

    def scratch(self, rows: int, columns: int, rank: int) -> int:
        """Roughly how many float32 values `choose` holds at once."""
        raise NotImplementedError

    def is_transposed(self, side: str, rows: int, columns: int) -> bool:
        """Whether the view is the transpose of a stored matrix of this shape."""
        return {"long": rows >= columns, "left": True, "right": False, "input": False}.get(side, rows < columns)

    def rank_limit(self, rows: int, columns: int) -> int:
        return min(rows, columns)

    def rank_for(self, asked: int, rows: int, columns: int) -> int:
        return asked


class Batched(LowRank):
    """A basis that may move after the step, so that its refreshes can run in batches, with no wait for the device."""

    def aim(self, pulled: Tensor, previous: Tensor) -> Tensor:
        """Vectors that span the new subspace, from `pulled`, which is G^T G P at a size near 1 and may be overwritten.

        They must be independent and of moderate length for any finite gradient: a batch has no second way to
        orthonormalise them.
        """
        raise NotImplementedError
