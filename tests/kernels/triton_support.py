"""Jobs for the Triton tests, and their comparison with the torch backend in float64.

The tests run on a GPU where there is one, and under the interpreter otherwise.
"""

import contextlib
import copy
import math
from dataclasses import replace

import torch

from frugal_opt.backends import reference
from frugal_opt.backends.job import Job, product_jobs
from frugal_opt.compat.older_torch import allows_tf32
from frugal_opt.kernels import triton_backend
from frugal_opt.numerics import correction
from frugal_opt.options import StateOptions
from frugal_opt.plan import make_plan
from frugal_opt.specs.rule import WEIGHT_PARTS
from frugal_opt.specs.scalars import StepScalars
from tests.kernels.few_bits import assert_codes_agree, halves, packed_momentum

DEVICE = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

SCALARS = StepScalars(
    lr=0.05,
    decay=0.97,
    beta1=0.8137,
    gain1=1 - 0.8137,
    beta2=0.95,
    gain2=1 - 0.95,
    eps=1e-2,
    correction1=0.7,
    correction2=0.4,
    scale=0.6,
    nesterov_scale=0.0,
    state_free_lr_scale=1.3,
    subset_keep=0.9,
    subset_gain=0.15,
    subset_correction=0.5,
    subset_guard=0.0,
    max_step=math.inf,
    masks_zeros=0.0,
)

# The guard raises some rows' denominators and not others, and the bound cuts some elements and not others.
GUARDED = SCALARS._replace(nesterov_scale=0.3, subset_guard=1.9, max_step=1.0, masks_zeros=1.0)

# Powers of two, on inputs of few bits: float32 is then exact, and only the noise decides the result.
EXACT = SCALARS._replace(
    lr=2.0**-6,
    decay=1.0,
    beta1=0.5,
    gain1=0.5,
    beta2=0.75,
    gain2=0.25,
    correction1=1.0,
    scale=1.0,
    state_free_lr_scale=1.0,
    subset_keep=0.5,
    subset_gain=0.25,
)

_MOMENTUM = {"stateful": "sgdm", "state_free": "sgd"}
_GUARD = {"step_size": "average", "column_guard": True}
METHODS = {
    "adamw": StateOptions(),
    "momentum": StateOptions(stateful="sgdm"),
    "lion": StateOptions(stateful="lion"),
    "sign": StateOptions("empty", state_free="sign"),
    "sgd": StateOptions("empty", state_free="sgd"),
    "rmsprop": StateOptions("empty", state_free="sgd", step_size="average", subset=1),
    "rmsprop-momentum": StateOptions(stateful="sgdm", step_size="average", subset=1),
    "rmsprop-sn": StateOptions("empty", state_free="sgd", step_size="average"),
    "adam-sn": StateOptions(stateful="sgdm", step_size="average"),
    "adam-sn-sum": StateOptions(stateful="sgdm", step_size="sum", subset_reduction="sum"),
    "rmsprop-sn-guarded": StateOptions("empty", state_free="sgd", **_GUARD),
    "adam-sn-guarded": StateOptions(stateful="sgdm", **_GUARD),
    "adam-sn-4-bit": StateOptions(stateful="sgdm", state_bits=4, **_GUARD),
    "adamw-8-bit": StateOptions(state_bits=8),
    "snsm-guarded": StateOptions("svd", 0.25, **_GUARD, **_MOMENTUM),
    "lean": StateOptions("svd", 0.25, side="input", **_GUARD, **_MOMENTUM),
    "snsm": StateOptions("svd", 0.25, step_size="average", **_MOMENTUM),
    "snsm-elements": StateOptions("svd", 0.25, step_size="average", subset=1, **_MOMENTUM),
    "snsm-columns": StateOptions("topk", 0.25, step_size="average", **_MOMENTUM),
    "snsm-full-rank": StateOptions("svd", density=1.0, step_size="average", **_MOMENTUM),
    "sgdsm": StateOptions("svd", 0.25, **_MOMENTUM),
    "galore": StateOptions("svd", 0.25),
    "galore-long": StateOptions("svd", 0.25, side="long"),
    "galore-columns": StateOptions("columns", 0.25),
    "frugal-svd": StateOptions("svd", state_free="sign"),
    "frugal-svd-sgd": StateOptions("svd", state_free="sgd"),
    "frugal-svd-lion": StateOptions("svd", stateful="lion", state_free="sign"),
    "frugal-svd-sn": StateOptions("svd", stateful="sgdm", state_free="sign", step_size="average"),
    "frugal-columns": StateOptions("columns", state_free="sign"),
    "frugal-columns-sgd": StateOptions("columns", stateful="lion", state_free="sgd"),
    "frugal-rows": StateOptions("rows", state_free="sign"),
    "frugal-coordinates": StateOptions("coordinates", state_free="sign"),
}


def make_job(method, shape, dtype=torch.float32, seed=0, device=DEVICE, **options):
    """A job in mid-training: random weights, gradients and state. On the meta device it holds no values."""
    plan = make_plan(METHODS[method]._replace(**options), tuple(shape), dtype)
    generator = torch.Generator().manual_seed(seed)

    def tensor(name, shape, dtype):
        if device == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        return _values(name, shape, plan, generator).to(dtype).contiguous().to(device)

    state = {name: tensor(name, spec.shape, spec.dtype) for name, spec in plan.tensors.items()}
    if plan.rule.packed_bits and device != "meta":
        state |= {name: values.to(device) for name, values in packed_momentum(plan, generator).items()}
    weight, grad = tensor("weight", shape, dtype), tensor("grad", shape, dtype)
    if (form := plan.rule.weight_format).bits:
        values = tensor("weight", plan.view.stored, torch.float32).squeeze(0)
        parts = correction.pack(values, form.bits) if form.is_packed else correction.split(values, dtype, form.bits)
        weight = parts.visible.reshape(shape).contiguous()
        state |= {name: part for name, part in zip(WEIGHT_PARTS, parts[1:], strict=True) if part is not None}
    scalars = GUARDED if plan.rule.column_guard else SCALARS
    if plan.rule.column_guard and plan.rule.clips_rows and device != "meta":  # some rows to clip, and weights to mask
        plan.view.of(grad)[:, ::3] *= 16
        grad.view(-1)[::7] = 0
        plan.view.of(grad)[:, 1::5] = 0
    return Job(weight, grad, state, plan.rule, plan.view, scalars, (0xDEADBEEF + 977 * seed) % 2**32, (0, 0, 0))


def orthogonal_jobs(shape, dtype, operand_dtype=torch.bfloat16, state_bits=4, **how):
    """LeanMuon's two."""
    job = make_job("momentum", shape, dtype, orthogonalize=True, column_guard=True, state_bits=state_bits, **how)
    return halves(job, operand_dtype)


def _values(name, shape, plan, generator):
    normal = torch.randn(shape, generator=generator)
    if name.endswith("basis"):
        return torch.linalg.qr(normal).Q
    if name == "shifts":
        return torch.randint(plan.view.shape[2], shape, generator=generator)
    if name == "slots" and plan.rule.subspace == "coordinates":
        return normal.argsort(-1)
    if name == "slots":
        chosen = normal.argsort(-1) < plan.rule.rank
        return torch.where(chosen, chosen.cumsum(-1) - 1, plan.rule.rank)
    if name == "column_scale":  # half are 1, as for the columns below the median
        return normal.exp().clamp(max=1)
    if name.endswith("_sq"):
        return normal.square() + 0.1
    return normal * {"weight": 0.05, "compensation": 1e-4}.get(name, 1.0)


def written(job):
    return {"weight": job.weight, **job.state}


def clone(job):
    """Keeps the strides."""
    weight, grad, state = copy.deepcopy((job.weight, job.grad, job.state))
    return replace(job, weight=weight, grad=grad, state=state)


def in_float64(job):
    def exact(tensor):
        return tensor.to("cpu", torch.float64 if tensor.is_floating_point() else None, copy=True).contiguous()

    state = {name: exact(tensor) for name, tensor in job.state.items()}
    return replace(job, weight=exact(job.weight), grad=exact(job.grad), state=state)


def sketch_jobs(shapes, dtype, rank, transposed=False, is_guarded=True, size=1.0, device=DEVICE):
    """As a routine refresh makes them, for matrices of one shape."""
    jobs = [make_job("lean", shape, dtype, seed, device, rank=rank) for seed, shape in enumerate(shapes)]
    grads = [(job.grad.mT.contiguous() if transposed else job.grad) * size for job in jobs]
    bases, scales = ([job.state[name] for job in jobs] for name in ("basis", "column_scale"))
    return product_jobs(grads, jobs[0].view._replace(transposed=transposed), bases, scales * is_guarded)


def check_sketch(jobs, found, operands):
    """`operands` is the relative rounding of a product's operands."""
    grads = torch.cat([job.view.of(job.grad) for job in jobs]).cpu().double()
    bases = torch.stack([job.state["basis"] for job in jobs]).cpu().double().view(len(grads), grads.shape[2], -1)
    scales = torch.stack([job.state.get("column_scale", torch.ones(job.view.shape[::2])).cpu() for job in jobs])
    guarded = grads * scales.double().view(len(grads), 1, -1).sqrt()
    peak = (low := guarded @ bases).abs().amax((1, 2), keepdim=True)
    for actual, expected in [(found.pulled, guarded.mT @ low / peak**2), (found.peak, peak)]:
        bound = max(4 * operands, 1e-5) * float(expected.abs().max())
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=bound)
    torch.testing.assert_close(found.column_squares.cpu(), grads.square().sum(1).float(), rtol=1e-5, atol=1e-37)


def in_phases(jobs):
    for job in jobs:
        triton_backend.apply(job, reference.update(job, triton_backend.project(job)))


@contextlib.contextmanager
def matmul_precision(name):
    matmul = torch.backends.cuda.matmul
    key, value = ("fp32_precision", name) if hasattr(matmul, "fp32_precision") else ("allow_tf32", name == "tf32")
    before = getattr(matmul, key)
    setattr(matmul, key, value)  # monkeypatch would undo this by deleting an attribute that the object does not hold
    try:
        yield
    finally:
        setattr(matmul, key, before)


def operand_error(job):
    """The relative rounding of one operand of a matrix product."""
    if job.rule.subspace != "basis":
        return 0.0
    if job.weight.dtype != torch.float32:
        return 2.0**-8
    return 2.0**-10 if allows_tf32() else 0.0


def check(jobs, run):
    """`run(jobs)` must give the float64 step, to within each tensor's one rounding and that of products' operands."""
    before = [in_float64(job) for job in jobs]
    grads = [job.grad.clone() for job in jobs]
    run(jobs)
    for job, old, grad in zip(jobs, before, grads, strict=True):
        assert torch.equal(job.grad, grad)
        _compare(job, old)


def _compare(job, old):
    rounding = operand_error(job)
    if old.rule.sign_tolerance and rounding:
        old.rule = old.rule._replace(sign_tolerance=max(old.rule.sign_tolerance, 2e-2))
    if old.rule.weight_format.is_compensated:  # only the sum of the two is defined, and to the compensation's precision
        old.weight += old.state.pop("compensation")
        old.rule = old.rule._replace(weight_format=old.rule.weight_format._replace(compensation=None))
    new = clone(old)
    reference.step([new])
    actual, expected = written(in_float64(job)), written(new)
    dtypes = {name: tensor.dtype for name, tensor in written(job).items()}
    precisions = {name: _precision(dtype, name, job.rule) for name, dtype in dtypes.items()}
    if job.rule.weight_format.is_compensated:
        actual["weight"] += actual["compensation"]
        precisions["weight"] *= precisions["compensation"]

    if job.rule.packed_bits:
        assert_codes_agree(actual["exp_avg"], expected.pop("exp_avg"), job.rule.packed_bits)
    for name, value in expected.items():
        if name in ("basis", "slots", "shifts", "column_scale", "column_sq"):
            assert torch.equal(actual[name], value), name
            continue
        moved = (value - written(old)[name] * (job.scalars.decay if name == "weight" else 1)).abs().max()
        allowed = (precisions[name] + 2.0**-22) * value.abs() + (2e-6 + 2 * rounding) * moved + 2.0**-25
        wrong = ~((actual[name] - value).abs() <= allowed)
        if name == "weight":
            wrong &= ~_undecided(old, rounding)
        assert not wrong.any(), (
            f"{name} of {tuple(job.weight.shape)}: {int(wrong.sum())} values are off, by up to "
            f"{(actual[name] - value).abs()[wrong].max():.3g} where the step is {moved:.3g}"
        )


def _precision(dtype, name, rule):
    """Half a spacing when rounding to the nearest, and a whole one when rounding stochastically."""
    if not dtype.is_floating_point:
        return 0.0
    stochastic = rule.weight_format.stochastic if name == "weight" else rule.stochastic_state
    return torch.finfo(dtype).eps / (1 if stochastic and (dtype == torch.bfloat16 or name == "weight") else 2)


def _undecided(job, rounding):
    """The few weights that depend on the sign of a value which is within rounding of where that sign changes."""
    undecided = torch.zeros_like(job.weight, dtype=torch.bool)
    if job.rule.subspace != "basis":
        return undecided
    matrices, margin = job.view.of(undecided), 4 * rounding + 2e-6
    sums = reference.project(job)
    if job.rule.stateful == "lion" and (job.state["basis"].bfloat16() != job.state["basis"]).any():
        blend = job.scalars.beta1 * job.state["exp_avg"].view(sums.low.shape) + (1 - job.scalars.beta1) * sums.low
        matrices |= (blend.abs() < margin * (1 - job.scalars.beta1)).any(2, keepdim=True)
    if job.rule.sign_tolerance:
        basis = job.state["basis"].view(len(matrices), *job.state["basis"].shape[-2:])
        remainder = job.view.of(job.grad) - sums.low @ basis.mT
        floor = reference.update(clone(job), sums).sign_floor[:, :, None]
        matrices |= (remainder.abs() - floor).abs() < margin * floor / job.rule.sign_tolerance
    assert undecided.sum() <= math.ceil(0.15 * undecided.numel())
    return undecided


def assert_same_bits(job, other):
    for name, tensor in written(job).items():
        torch.testing.assert_close(tensor, written(other)[name], rtol=0, atol=0, equal_nan=True, check_device=False)
