"""`down` and `up` for each kind of subspace, and the subset partitions, on one piece of a job's view."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frugal_opt.backends.job import Job
from frugal_opt.specs.rule import UpdateRule, mode_bases
from frugal_opt.specs.view import Piece, View


def coordinate_slots(slots: Tensor, shifts: Tensor, columns: int, rank: int) -> Tensor:
    """Each element's place in its row of the moments, or `rank` if it has none."""
    return (slots[:, None, :].long() + shifts[:, :, None]).remainder_(columns).clamp_(max=rank)


def select(values: Tensor, slots: Tensor, rank: int) -> Tensor:
    # The extra column collects all that is not selected.
    return values.new_zeros(*values.shape[:2], rank + 1).scatter_(2, slots.expand(values.shape), values)[..., :rank]


def spread(low: Tensor, slots: Tensor) -> Tensor:
    return torch.nn.functional.pad(low, (0, 1)).gather(2, slots.expand(*low.shape[:2], -1))


def slots_of(job: Job, piece: Piece) -> Tensor:
    batch, rows, columns = job.view.shape
    slots = job.state["slots"].view(batch, columns)[piece[0]]
    if job.rule.subspace == "columns":
        return slots[:, None, :].long()
    return coordinate_slots(slots, job.state["shifts"].view(batch, rows)[piece], job.view.whole[2], job.rule.rank)


def basis_of(job: Job, dtype: torch.dtype, name: str = "basis") -> Tensor:
    basis = job.state[name]
    return basis.view(job.view.shape[0], *basis.shape[-2:]).to(dtype)


def along_modes(tensor: Tensor, factors: Sequence[Tensor], first: int = 0) -> Tensor:
    """Multiplies one dimension after another by its factor, from the dimension `first` on."""
    for mode, factor in enumerate(factors, first):
        tensor = torch.tensordot(tensor, factor, ([mode], [0])).movedim(-1, mode)
    return tensor


def maps_for(job: Job, dtype: torch.dtype) -> "SubspaceMaps":
    return TuckerMaps(job, dtype) if job.rule.ranks else SubspaceMaps(job, dtype)


class SubspaceMaps:
    """The two maps between a piece of the gradient and its rows of the low-rank moments."""

    def __init__(self, job: Job, dtype: torch.dtype) -> None:
        self.job = job
        self.basis = basis_of(job, dtype) if "basis" in job.state else None
        batch, _, columns = job.view.shape
        self.scales = job.state["column_scale"].view(batch, 1, columns) if job.rule.column_guard else None
        if self.basis is not None and self.scales is not None:
            self.basis = self.basis * self.scales.mT.sqrt()

    def guarded(self, values: Tensor, piece: Piece, power: float = 1.0) -> Tensor:
        """Times the column guard's scales, if there are any."""
        return values if self.scales is None else values * self.scales[piece[0]] ** power

    def down(self, grad: Tensor, piece: Piece) -> Tensor:
        if self.basis is None:
            return select(self.guarded(grad, piece, 0.5), slots_of(self.job, piece), self.job.rule.rank)
        return grad @ self.basis[piece[0]]

    def up(self, low: Tensor, piece: Piece) -> Tensor:
        if self.basis is None:
            return self.guarded(spread(low, slots_of(self.job, piece)), piece, 0.5)
        if self.job.view.transposed:  # gives the result the weight's memory order
            return (self.basis[piece[0]] @ low.mT).mT
        return low @ self.basis[piece[0]].mT

    def from_rows(self, low: Tensor) -> Tensor:
        """Takes the rows of all pieces to the moments' shape, which is another where the rows are projected too."""
        return basis_of(self.job, low.dtype, "row_basis").mT @ low if self.job.rule.subspace == "two_sided" else low

    def to_rows(self, low: Tensor) -> Tensor:
        return basis_of(self.job, low.dtype, "row_basis") @ low if self.job.rule.subspace == "two_sided" else low


class TuckerMaps(SubspaceMaps):
    """The view's columns are the last modes, and its batch and rows the others. Moments are (1, first rank, rest)."""

    def __init__(self, job: Job, dtype: torch.dtype) -> None:
        super().__init__(job, dtype)
        bases = [job.state[name].to(dtype) for name in mode_bases(len(job.rule.ranks))]
        self.of_rows, self.of_columns = bases[: job.rule.row_modes], bases[job.rule.row_modes :]

    def down(self, grad: Tensor, piece: Piece) -> Tensor:
        return self._across(self.guarded(grad, piece, 0.5), self.of_columns)

    def up(self, low: Tensor, piece: Piece) -> Tensor:
        return self.guarded(self._across(low, [basis.T for basis in self.of_columns]), piece, 0.5)

    def from_rows(self, low: Tensor) -> Tensor:
        core = along_modes(low.view(*map(len, self.of_rows), self.job.rule.rank), self.of_rows)
        return core.reshape(1, len(core), math.prod(core.shape[1:]))

    def to_rows(self, low: Tensor) -> Tensor:
        rule = self.job.rule
        rows = along_modes(low.view(*rule.ranks[: rule.row_modes], rule.rank), [basis.T for basis in self.of_rows])
        return rows.reshape(*self.job.view.shape[:2], rule.rank)

    @staticmethod
    def _across(matrices: Tensor, factors: list[Tensor]) -> Tensor:
        return along_modes(matrices.unflatten(2, [*map(len, factors)]), factors, first=2).flatten(2)


def _run_indices(rule: UpdateRule, view: View, piece: Piece, device: torch.device) -> Tensor:
    """The run that each element belongs to, counted along the whole stored tensor."""
    batches, rows, columns = (
        torch.arange(at, at + size, device=device) for at, size in zip(view.start, view.shape, strict=True)
    )
    row_stride, column_stride = (1, view.whole[1]) if view.transposed else (view.whole[2], 1)
    row_starts = batches[piece[0], None] * (view.whole[1] * view.whole[2]) + rows[piece[1]] * row_stride
    return (row_starts[:, :, None] + columns * column_stride) // rule.subset_size


def add_to_subsets(totals: Tensor, squares: Tensor, job: Job, piece: Piece) -> None:
    batch, rows, columns = job.view.shape
    match job.rule.subsets:
        case "rows":
            totals.view(batch, rows)[piece] = squares.sum(2)
        case "columns":
            totals.view(batch, columns)[piece[0]] += squares.sum(1)
        case "tensor":
            totals += squares.sum()
        case "runs":
            runs = _run_indices(job.rule, job.view, piece, totals.device).flatten()
            if totals.is_cpu:  # each device has its own deterministic way to add by index
                totals.index_add_(0, runs, squares.flatten())
            else:
                totals.index_put_((runs,), squares.flatten(), accumulate=True)


def from_subsets(values: Tensor, rule: UpdateRule, view: View, piece: Piece) -> Tensor:
    """One value a subset, in a shape that broadcasts over the piece."""
    batch, rows, columns = view.shape
    match rule.subsets:
        case "rows":
            return values.view(batch, rows, 1)[piece]
        case "columns":
            return values.view(batch, 1, columns)[piece[0]]
        case "runs":
            return values[_run_indices(rule, view, piece, values.device)]
        case "elements":
            return view.of(values)[piece]
    return values
