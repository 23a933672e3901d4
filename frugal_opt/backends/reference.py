"""The torch backend: the one statement of the mathematics, which every kernel is tested against.

    L = down(G)
    R = G - up(L)
    U = scale * up(stateful(L)) + state_free_lr_scale * free(R)
    U = U / (sqrt(v) + eps)                                only with subsets
    W = decay * W - lr * clamp(U, -max_step, max_step)

Under the column guard, with D its scales, G D stands for G in v and wherever G is used as it is, while
down(G) = G D^(1/2) P and up(L) = L P^T D^(1/2). A root on each side keeps the step one of descent.
Under the subset guard and a basis, a row of G far above its running root is clipped before it enters v and the moments.
With `masks_zeros`, U is zero wherever G is, and the momentum of a row of zeros waits for the row's next gradient.
Orthogonalisation is no backend's work: `stepping/orthogonal.py` puts it between two of these steps.

`project` reads G, `update` works on the small tensors, and `apply` writes W. Shards add their sums between the first
two. State that is as large as the weight is updated in `apply`, piece by piece.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from frugal_opt.backends import maps
from frugal_opt.backends.job import Direction, Job, Signature, Sketch, Sums, square_jobs
from frugal_opt.compat.older_torch import allows_tf32
from frugal_opt.numerics import correction, packing
from frugal_opt.numerics.rounding import noise, round_stochastically
from frugal_opt.specs.rule import MOMENTS, WEIGHT_PARTS, arithmetic_dtype
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.specs.view import Piece, Triple, pieces

# L is clamped to this, and NaN becomes 0, so that a product that overflows cannot poison the moments.
LOW_LIMIT = 1e30

# A row is clipped where the subset guard would raise its denominator by more than this factor.
ROW_SPIKE = 4.0

_TF32_SIGN_TOLERANCE = 2e-2


def saturated(low: Tensor) -> Tensor:
    limit = LOW_LIMIT if low.dtype == torch.float32 else LOW_LIMIT**10
    return low.nan_to_num(nan=0.0).clamp_(-limit, limit)


def unsupported(signature: Signature) -> str | None:
    return None


def pack(job: Job) -> None:
    return None


def step(jobs: list[Job]) -> None:
    for job in jobs:
        apply(job, update(job, project(job)))


def project(*jobs: Job) -> Sums:
    if len(jobs) == 1:
        return _project(jobs[0])
    by_field: Any = zip(*map(_project, jobs), strict=True)
    return Sums(*(None if sums[0] is None else torch.cat(sums) for sums in by_field))


def _project(job: Job) -> Sums:
    rule, dtype = job.rule, arithmetic_dtype(job.weight.dtype)
    batch, rows, _ = job.view.shape

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=job.grad.device)

    low = zeros(batch, rows, rule.rank) if rule.rank else None
    subset_squares = zeros(*job.state["subset_sq"].shape) if rule.subsets not in (None, "elements") else None
    row_squares = zeros(batch, rows) if rule.sign_tolerance else None
    if low is None and subset_squares is None:
        return Sums(None, None, None)

    grads, subspace = job.view.of(job.grad), maps.maps_for(job, dtype)
    for piece in pieces(grads):
        grad = grads[piece].to(dtype)
        if low is not None:
            low[piece] = subspace.down(grad, piece)
        if subset_squares is not None:
            maps.add_to_subsets(subset_squares, subspace.guarded(grad, piece).square(), job, piece)
        if row_squares is not None:
            row_squares[piece] = grad.square().sum(2)
    return Sums(None if low is None else subspace.from_rows(low), subset_squares, row_squares)


def sketch(*jobs: Job) -> Sketch:
    return pull_back(jobs, cast(Tensor, project(*jobs).low), project)


def pull_back(jobs: Sequence[Job], low: Tensor, project: Callable[..., Any]) -> Sketch:
    """The second half of `sketch`, by any backend's `project`. It overwrites L."""
    peak = peaks_of(low).clamp_(min=torch.finfo(torch.float32).tiny)
    grads, view = [job.grad for job in jobs], jobs[0].view.swapped()
    pulled, squares, _ = project(*square_jobs(grads, view, low.div_(peak).chunk(len(jobs))))
    pulled /= peak
    if jobs[0].rule.column_guard:
        pulled *= torch.stack([job.state["column_scale"] for job in jobs]).sqrt_().view(*squares.shape, 1)
    return Sketch(pulled, peak, squares)


def peaks_of(matrices: Tensor) -> Tensor:
    dims = 1, 2
    if not matrices.numel():
        return matrices.sum(dims, keepdim=True)
    if not matrices.is_cpu:  # one launch, where a CPU's loop is slow
        return torch.linalg.vector_norm(matrices, math.inf, dims, keepdim=True)
    return torch.maximum(matrices.amax(dims, keepdim=True), -matrices.amin(dims, keepdim=True))


def update(job: Job, sums: Sums, matrix_squares: Tensor | None = None) -> Direction:
    """`matrix_squares` (batch,) is each whole matrix's sum of squares, where other shards hold some of its rows."""
    rule, scalars = job.rule, job.scalars
    delta = low = denominator = sign_floor = old_subset_sq = kept = None
    if sums.subset_squares is not None:
        squares = sums.subset_squares
        if rule.subsets == "runs" and rule.subset_mean:
            squares[-1] *= rule.subset_size / ((math.prod(job.view.whole) - 1) % rule.subset_size + 1)
        second_moment = _working(job, job.state["subset_sq"], dtype=squares.dtype)
        old_subset_sq = second_moment.clone() if rule.relative_momentum else None
        own_root = (squares * rule.subset_weight).sqrt_().mul_(scalars.subset_guard)
        if rule.clips_rows and (scalars.subset_guard or scalars.masks_zeros):
            squares, kept = _clipped_rows(job, squares, own_root, second_moment)
        denominator = _shared_step_size(second_moment, squares, rule.subset_weight, scalars)
        if scalars.subset_guard:
            denominator = denominator.maximum(own_root.add_(scalars.eps))
        _store(job, "subset_sq", job.state["subset_sq"], second_moment, job.view.start)
    if sums.low is not None:
        low = saturated(sums.low).contiguous()
        moments = {name: job.state[name].view(low.shape) for name in MOMENTS if name in job.state}
        before = [] if kept is None else [(moment, moment.clone()) for moment in moments.values()]
        delta = _stateful(job, low if kept is None else low * kept, moments, job.moment_start)
        if rule.state_free == "sgd":  # up(S) + R = G + up(S - L), which saves a product
            delta.sub_(low, alpha=scalars.state_free_lr_scale)
        if kept is not None:
            delta.masked_fill_(kept == 0, 0)
            for moment, old in before:
                moment.copy_(torch.where(kept == 0, old, moment))
    if sums.row_squares is not None:
        _, rows, columns = job.view.whole
        mean_row = (sums.row_squares.sum(1) if matrix_squares is None else matrix_squares) / rows
        # A row far above the mean has rounding errors to match.
        sign_floor = (torch.maximum(sums.row_squares, mean_row[:, None]) / columns).sqrt_() * rule.sign_tolerance
    return Direction(delta, low if rule.state_free == "sign" else None, denominator, sign_floor, old_subset_sq)


def _clipped_rows(job: Job, squares: Tensor, own_root: Tensor, second_moment: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' squares as they enter v, and the share of L that enters the moments. At 0, those stay as they are."""
    limit = _denominator(second_moment, job.scalars).mul_(ROW_SPIKE)
    is_spike = (own_root > limit) & (second_moment > 0)
    kept = torch.where(is_spike, limit / own_root, 1)
    if job.scalars.masks_zeros:
        kept.masked_fill_(squares == 0, 0)
    most = (limit / job.scalars.subset_guard).square_() / job.rule.subset_weight
    return torch.where(is_spike, most, squares), kept.view(*job.view.shape[:2], 1)


def apply(job: Job, direction: Direction) -> None:
    rule, scalars, view = job.rule, job.scalars, job.view
    dtype = arithmetic_dtype(job.weight.dtype)
    weights, grads, subspace = view.of(job.weight), view.of(job.grad), maps.maps_for(job, dtype)
    if rule.rank:
        direction = _to_rows(direction, subspace)

    has_blocks = view.transposed and (rule.packed_bits or rule.weight_format.bits)
    for piece in pieces(weights, packing.BLOCK_SIZE if has_blocks else 1):
        start = (view.start[0] + piece[0].start, view.start[1] + piece[1].start, view.start[2])
        grad = subspace.guarded(grads[piece].to(dtype), piece)
        if rule.packed_bits:
            change = _stateful_in_few_bits(job, grad, direction, piece, start)
        elif rule.subspace == "whole":
            moments = {name: view.of(job.state[name])[piece] for name in MOMENTS if name in job.state}
            change = _stateful(job, grad, moments, start)
        elif rule.subspace == "empty":
            change = (grad.sign() if rule.state_free == "sign" else grad) * scalars.state_free_lr_scale
        else:
            change = _low_rank_change(job, grad, direction, subspace, piece)

        if rule.subsets == "elements":
            stored = view.of(job.state["subset_sq"])[piece]
            second_moment = _working(job, stored, dtype)
            change.div_(_shared_step_size(second_moment, grad.square(), 1.0, scalars))
            _store(job, "subset_sq", stored, second_moment, start)
        elif direction.denominator is not None:
            change.div_(maps.from_subsets(direction.denominator, rule, view, piece))
        if scalars.max_step < math.inf:
            change.clamp_(-scalars.max_step, scalars.max_step)

        del grad
        is_split = rule.weight_format.bits or (rule.weight_format.stochastic and weights.dtype == torch.float16)
        (_move_parts if is_split else _move_weight)(job, weights[piece], piece, change, start)
    view.write_back(job.weight, weights)


def _to_rows(direction: Direction, subspace: maps.SubspaceMaps) -> Direction:
    delta, low = (None if small is None else subspace.to_rows(small) for small in (direction.delta, direction.low))
    return direction._replace(delta=delta, low=low)


def _low_rank_change(job: Job, grad: Tensor, direction: Direction, subspace: maps.SubspaceMaps, piece: Piece) -> Tensor:
    assert direction.delta is not None
    change = subspace.up(direction.delta[piece], piece)
    if job.rule.state_free == "sgd":
        change.add_(grad, alpha=job.scalars.state_free_lr_scale)
        if job.scalars.masks_zeros and "slots" not in job.state:  # a selection spreads nothing
            change.masked_fill_(grad == 0, 0)
    elif direction.low is not None:
        if direction.sign_floor is None:  # a selection: the remainder is all that was not selected
            signs = grad.sign().masked_fill_(maps.slots_of(job, piece) < job.rule.rank, 0)
        else:
            remainder = grad - subspace.up(direction.low[piece], piece)
            floor = direction.sign_floor[piece][:, :, None]
            if grad.is_cuda and grad.dtype == torch.float32 and allows_tf32():
                floor = floor * max(1.0, _TF32_SIGN_TOLERANCE / job.rule.sign_tolerance)
            signs = remainder.sign().masked_fill_(remainder.abs() <= floor, 0)
        change.add_(signs, alpha=job.scalars.state_free_lr_scale)
    return change


def _stateful(job: Job, grad: Tensor, stored: Mapping[str, Tensor], start: Triple) -> Tensor:
    """Updates the moments, and returns `scale` times the state-full rule's direction."""
    scalars = job.scalars
    moments = {name: _working(job, moment, grad.dtype) for name, moment in stored.items()}
    first = moments["exp_avg"]
    if job.rule.stateful == "lion":
        direction = first.mul(scalars.beta1).add_(grad, alpha=scalars.gain1).sign_().mul_(scalars.scale)
        first.mul_(scalars.beta2).add_(grad, alpha=scalars.gain2)
    else:
        first.mul_(scalars.beta1).add_(grad, alpha=scalars.gain1)
        if job.rule.stateful == "adam":
            second = moments["exp_avg_sq"].mul_(scalars.beta2).addcmul_(grad, grad, value=scalars.gain2)
            denominator = second.sqrt().div_(math.sqrt(scalars.correction2)).add_(scalars.eps)
            direction = torch.div(first, denominator, out=denominator).mul_(scalars.scale / scalars.correction1)
        else:
            direction = first * (scalars.scale / scalars.correction1)
            if scalars.nesterov_scale:
                direction.add_(grad, alpha=scalars.nesterov_scale)
    for name, moment in moments.items():
        _store(job, name, stored[name], moment, start)
    return direction


def _stateful_in_few_bits(job: Job, grad: Tensor, given: Direction, piece: Piece, start: Triple) -> Tensor:
    """The direction comes from the momentum as it is before rounding."""
    bits, view = job.rule.packed_bits, job.view
    codes, scales = _in_few_bits(job, ("exp_avg", packing.SCALES), bits, piece)
    momentum = _turned(job, packing.unpack(codes, scales, _turned(job, grad).shape[2], bits))
    second = {name: view.of(job.state[name])[piece] for name in MOMENTS[1:] if name in job.state}
    if job.rule.relative_momentum:
        before, after = _second_moments(job, grad, given, piece)
        packing.from_relative_(momentum, before)
    direction = _stateful(job, grad, {"exp_avg": momentum, **second}, start)
    if job.rule.relative_momentum:
        packing.to_relative_(momentum, after)
    draws = noise(grad.shape, start, job.noise_key, "exp_avg", grad.device)
    _overwrite(job, (codes, scales), packing.pack(_turned(job, momentum), _turned(job, draws), bits))
    return direction


def _turned(job: Job, matrices: Tensor) -> Tensor:
    """From the view's orientation to the stored one, or back."""
    return matrices.mT if job.view.transposed else matrices


def _in_few_bits(job: Job, names: tuple[str, str], bits: int, piece: Piece) -> list[Any]:
    """A piece's codes and scales. Blocks run along the stored rows, so a transposed piece is some blocks of each."""
    spans = map(slice, packing.widths(piece[1].start, bits), packing.widths(piece[1].stop, bits))
    places = [(piece[0], slice(None), span) if job.view.transposed else piece for span in spans]
    return [
        _as_batch(job.state[name])[at] if name in job.state else None for name, at in zip(names, places, strict=True)
    ]


def _overwrite(job: Job, tensors: Iterable[Any], values: Iterable[Any]) -> None:
    for stored, value in zip(tensors, values, strict=True):
        if stored is not None:
            stored.copy_(value if job.skip is None else torch.where(job.skip, stored, value))


def _second_moments(job: Job, grad: Tensor, given: Direction, piece: Piece) -> tuple[Tensor, Tensor]:
    """What divides the momentum of a piece, before this step and after it."""
    rule, view, scalars = job.rule, job.view, job.scalars
    if rule.stateful == "adam":
        before = view.of(job.state["exp_avg_sq"])[piece].to(grad.dtype)
        return before, (before * scalars.beta2).addcmul_(grad, grad, value=scalars.gain2)
    stored = maps.from_subsets(job.state["subset_sq"], rule, view, piece).to(grad.dtype)
    if given.old_subset_sq is None:  # each element has its own, which is yet to be updated
        return stored, (stored * scalars.subset_keep).addcmul_(grad, grad, value=scalars.subset_gain)
    return maps.from_subsets(given.old_subset_sq, rule, view, piece), stored


def _as_batch(matrices: Tensor) -> Tensor:
    return matrices if matrices.ndim == 3 else matrices[None]


def _shared_step_size(second_moment: Tensor, squares: Tensor, subset_weight: float, scalars: StepScalars) -> Tensor:
    second_moment.mul_(scalars.subset_keep).add_(squares, alpha=scalars.subset_gain * subset_weight)
    return _denominator(second_moment, scalars)


def _denominator(second_moment: Tensor, scalars: StepScalars) -> Tensor:
    return second_moment.sqrt().div_(math.sqrt(scalars.subset_correction)).add_(scalars.eps)


def _moved_(job: Job, weight: Tensor, change: Tensor) -> Tensor:
    if job.scalars.decay != 1:
        weight.mul_(job.scalars.decay)
    return weight.add_(change, alpha=-job.scalars.lr)


def _move_weight(job: Job, stored: Tensor, piece: Piece, change: Tensor, start: Triple) -> None:
    weight = _working(job, stored, change.dtype)
    compensation = job.view.of(job.state["compensation"])[piece] if job.rule.weight_format.is_compensated else None
    if compensation is not None:
        weight.add_(compensation)
    _store(job, "weight", stored, _moved_(job, weight, change), start)
    if compensation is not None:
        _store(job, "compensation", compensation, weight.sub_(stored), start)


def _move_parts(job: Job, stored: Tensor, piece: Piece, change: Tensor, start: Triple) -> None:
    """For a weight with a correction. With no bits, this is float16's stochastic rounding."""
    bits = job.rule.weight_format.bits
    parts = correction.Parts(_turned(job, stored), *_in_few_bits(job, WEIGHT_PARTS, bits, piece))
    values = _moved_(job, correction.join(parts, bits), _turned(job, change))
    draws = _turned(job, noise(change.shape, start, job.noise_key, "weight", change.device))
    if parts.scales is None:
        _overwrite(job, parts, correction.split(values, stored.dtype, bits, draws))
    else:
        _overwrite(job, parts, correction.pack(values, bits, draws, parts.scales))


def _working(job: Job, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """What the arithmetic changes in place: the stored tensor itself, unless it is narrower or may have to be kept."""
    return stored.to(dtype, copy=job.skip is not None)


def _store(job: Job, name: str, stored: Tensor, value: Tensor, start: Triple) -> None:
    """The one rounding of a tensor that is stored less exactly than it is computed."""
    if value is stored:
        return
    stochastic = job.rule.weight_format.stochastic if name == "weight" else job.rule.stochastic_state
    if stochastic and stored.dtype == torch.bfloat16:
        value = round_stochastically(value.float(), start, job.noise_key, name)
    _overwrite(job, [stored], [value])
