"""Made-up jobs, on which a kernel is compared with the torch backend.

Gradients, bases and the guard's roots have so few bits that `G P` is exact in any operands. So no sign hangs on a
rounding, and every element can be held to a bound.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from frugal_opt.backends.job import Job, Signature
from frugal_opt.numerics import correction, packing
from frugal_opt.specs.scalars import NO_SCALARS
from frugal_opt.specs.view import Triple, View

# No two are alike, and a step is about as large as the weights. The guard and the bound each cut some steps.
_SCALARS = (
    NO_SCALARS._replace(lr=0.05, decay=0.97, eps=0.01, scale=0.6, nesterov_scale=0.3, state_free_lr_scale=1.3)
    ._replace(beta1=0.81, gain1=0.19, correction1=0.7, beta2=0.95, gain2=0.05, correction2=0.4)
    ._replace(subset_keep=0.9, subset_gain=0.15, subset_correction=0.5, subset_guard=1.9, max_step=1.5, masks_zeros=1)
)
_SIGN_TOLERANCE = 0.02  # the one that every kind of operand takes as it is
_ENTRIES_OF_A_BASIS_VECTOR = 64


def made_up(signature: Signature, transposed: bool, size: Triple) -> Job:
    """A job in mid-training, on the host. `size` is the view's rows and columns, and the rank."""
    (rows, columns, rank), rule = size, signature.rule
    rule = rule._replace(
        rank=rule.rank and rank,
        subset_size=columns if rule.subsets == "rows" else rule.subset_size,
        sign_tolerance=rule.sign_tolerance and _SIGN_TOLERANCE,
    )
    view = View((1, rows, columns), transposed, (0, 0, 0), (1, rows, columns))
    stored, generator = view.stored[1:], torch.Generator("cpu").manual_seed(0)
    moments = (rows, rank) if rule.rank else stored

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").mul_(2).sub_(1)

    def basis() -> Tensor:
        entries = uniform(columns, rank)
        return entries.sign().mul_(entries.abs() < _ENTRIES_OF_A_BASIS_VECTOR / columns).div_(8)

    def slots() -> Tensor:
        places = uniform(columns).argsort()
        return places if rule.subspace == "coordinates" else (places < rank).cumsum(0).sub(1).where(places < rank, rank)

    codes = [*packing.pack(uniform(*stored), uniform(1).abs(), rule.packed_bits)] if rule.packed_bits else []
    weight, bits, scalars = uniform(*stored).mul_(0.05), rule.weight_format.bits, _SCALARS
    if bits:  # shorter steps, beside which a wrong correction shows. Some runs outgrow their scales
        scalars, parts = _SCALARS._replace(lr=0.002, decay=0.999), _in_parts(weight, signature)
        weight = parts.visible
    values: dict[str, Any] = {
        "exp_avg": lambda: codes[0] if codes else uniform(*moments),
        packing.SCALES: lambda: codes[1],
        "exp_avg_sq": lambda: uniform(*moments) + 1.1,
        "subset_sq": lambda: uniform(*(stored if rule.subsets == "elements" else [rows])) + 1.1,
        "compensation": lambda: parts.correction if bits else uniform(*stored) * 1e-4,
        "weight_scale": lambda: parts.scales,
        "basis": basis,
        "slots": slots,
        "shifts": lambda: uniform(rows).abs() * (columns - 1),
        "column_scale": lambda: 4 ** uniform(columns).floor(),
        "column_sq": lambda: uniform(columns) + 1.1,
    }
    state = {name: values[name]().to(dtype) for name, dtype in signature.state_dtypes}
    grad = uniform(*stored).mul_(2).round_()
    if rule.clips_rows:
        state["subset_sq"][::3] *= 0.01
        view.of(grad)[:, 1::5] = 0
    tensors = weight.to(signature.weight_dtype), grad.to(signature.grad_dtype), state
    return Job(*tensors, rule, view, scalars, 0xDEADBEEF, (0, 0, 0))


def _in_parts(weight: Tensor, signature: Signature) -> correction.Parts:
    weight_format = signature.rule.weight_format
    if not weight_format.is_packed:
        return correction.split(weight, signature.weight_dtype, weight_format.bits)
    tight = packing.blocks_of(weight).abs().amax(-1).div_(correction.MOST_CODE - 2).bfloat16()
    return correction.pack(weight, weight_format.bits, scales=tight)


def copied(job: Job, device: torch.device) -> Job:
    state = {name: tensor.to(device, copy=True) for name, tensor in job.state.items()}
    return replace(job, weight=job.weight.to(device, copy=True), grad=job.grad.to(device, copy=True), state=state)


def held_by(job: Job) -> dict[str, Tensor]:
    """A job's values. Of a weight and its compensation, only the sum is defined."""
    values = {"weight": job.weight, "gradient": job.grad, **job.state}
    if bits := job.rule.weight_format.bits:
        kept = values.pop("compensation")
        parts = correction.Parts(job.weight.reshape(*kept.shape[:-1], -1), kept, values.pop("weight_scale", None))
        values["weight"] = correction.join(parts, bits).reshape(job.weight.shape)
    elif job.rule.weight_format.is_compensated:
        values["weight"] = job.weight.float() + values.pop("compensation")
    if job.rule.packed_bits:
        scales = torch.ones_like(values[packing.SCALES])
        values["exp_avg"] = packing.unpack(values["exp_avg"], scales, job.view.stored[2], job.rule.packed_bits).char()
    return values


def spacing_of(job: Job) -> float:
    """Of the largest weights together with their correction, or 0 if they have none."""
    if not (bits := job.rule.weight_format.bits):
        return 0.0
    level = 1 / correction.LEAST_CODE if job.rule.weight_format.is_packed else torch.finfo(job.weight.dtype).eps
    return float(held_by(job)["weight"].abs().max()) * level / 2**bits


def error_of(
    actual: Tensor, expected: Tensor, before: Tensor | float, tolerance: float, is_exact: bool, least_spacing: float = 0
) -> float:
    """The largest error over its bound, which is one rounding and `tolerance` of the largest change.

    Where the arithmetic `is_exact` but for float32's last bits, a narrower tensor must also round as the other did.
    """
    dtype, actual, expected = expected.dtype, actual.float(), expected.float()
    errors = (actual - expected).abs_()
    spacing = torch.finfo(dtype).eps * expected.abs() if dtype.is_floating_point else float(dtype == torch.int8)
    worst = errors.div(spacing + least_spacing + tolerance * (expected - before).abs_().max() + 1e-30).max()
    if is_exact and (dtype.itemsize < 4 or least_spacing):
        worst = worst.maximum(errors.count_nonzero() / (0.02 * errors.numel()))
    return worst.nan_to_num(nan=math.inf, posinf=math.inf).item()
