"""Weights with a correction, and packed ones, in the kernels beside the torch backend."""

from dataclasses import replace

import pytest
import torch

from frugal_opt.backends import OLDEST_TRITON, problems, proof, reference

pytest.importorskip("triton", minversion=OLDEST_TRITON)

from frugal_opt.kernels.triton_routes import choose_kernels

from frugal_opt.kernels import cpu_backend, triton_backend, triton_tiles
from frugal_opt.numerics import correction
from tests.kernels.triton_builds import request_of
from tests.kernels.triton_support import DEVICE, EXACT, assert_same_bits, clone, make_job

BF16, F16 = torch.bfloat16, torch.float16
FORMATS = {
    "bfloat16": (BF16, {"correction_bits": 4}),
    "float16": (F16, {"correction_bits": 4}),
    "float16 with no bits": (F16, {}),
    "packed": (BF16, {"correction_bits": 4, "is_packed": True}),
    "packed in 16 bits": (torch.float32, {"correction_bits": 8, "is_packed": True}),
}
KERNELS = [
    *((triton_backend, name) for name in FORMATS),
    *((cpu_backend, name) for name in FORMATS if "float16" not in name.split()),
]
kernels = pytest.mark.parametrize(("backend", "name"), KERNELS, ids=lambda each: getattr(each, "__name__", each))


def job_for(backend, name, method, shape):
    dtype, options = FORMATS[name]
    return make_job(method, shape, dtype, **options, **{"device": "cpu"} if backend is cpu_backend else {})


def on_host(job):
    return problems.copied(job, torch.device("cpu"))


def values_of(job):
    return problems.held_by(job)["weight"].float().cpu()


@kernels
@pytest.mark.parametrize("shape", [(33, 131), (3, 40, 72), (40, 3, 2, 2)])
def test_exact_arithmetic_gives_the_same_bits(backend, name, shape):
    job = job_for(backend, name, "sgd", shape)
    job.scalars, job.grad = EXACT._replace(lr=2.0**-12), job.grad.mul(8).round()
    job.grad[:, ::5] *= 64  # which outgrows some scales
    expected = on_host(job)
    with triton_tiles.using("default"):
        backend.step([job])
    reference.step([expected])
    if (
        job.rule.weight_format.is_packed and backend is triton_backend
    ):  # its division is not exact, so a draw on the edge may fall the other way
        assert torch.equal(job.state["weight_scale"].cpu(), expected.state["weight_scale"])
        errors = (values_of(job) - values_of(expected)).abs()
        assert errors.max() <= problems.spacing_of(expected) and errors.count_nonzero() < 0.01 * errors.numel()
    else:
        assert_same_bits(job, expected)


@kernels
@pytest.mark.parametrize("method", ["lean", "snsm", "adam-sn-4-bit", "frugal-columns"])
def test_each_kind_of_kernel_takes_the_step(backend, name, method):
    job = job_for(backend, name, method, (70, 203))
    job.scalars = job.scalars._replace(lr=0.002, decay=0.999)
    before, expected = values_of(job), on_host(job)
    backend.step([job])
    reference.step([expected])
    spacing = problems.spacing_of(expected) or 2.0**-12
    step = (values_of(expected) - before).abs().max()
    assert (values_of(job) - values_of(expected)).abs().max() <= spacing + 2.0**-6 * step


@kernels
def test_no_change_and_a_skipped_step_write_the_same_bits(backend, name):
    job = job_for(backend, name, "sgd", (33, 131))
    job.scalars, before = EXACT, clone(job)
    backend.step([replace(job, skip=job.grad.new_ones((), dtype=torch.bool))])
    backend.step([replace(job, grad=0 * job.grad)])
    assert torch.equal(values_of(job), values_of(before))


@kernels
def test_a_nan_shows(backend, name):
    job = job_for(backend, name, "sgd", (33, 131))
    job.grad[4, 70] = torch.nan
    backend.step([job])
    assert values_of(job)[4, 70].isnan() and values_of(job)[5].isfinite().all()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_16_bit_weight_keeps_each_correction(dtype):
    """Also across a power of two, where the spacing changes."""
    visible = torch.arange(-(2**15), 2**15).short().view(dtype)
    visible = visible[(visible.float().abs() < 6e4) & (visible.float().abs() > 1e-29)].float()
    values = (
        visible[:, None] + correction._level(visible, dtype)[:, None] * torch.arange(16) / 16 * visible.sign()[:, None]
    )
    parts = correction.split(values, dtype, 4, torch.full(values.shape, 65535))
    assert torch.equal(correction.join(parts, 4), values)
    assert ((parts.visible - values).abs() <= (values.to(dtype) - values).abs()).all()


@pytest.mark.parametrize("name", ["bfloat16", "packed"])
@pytest.mark.parametrize("method", ["lean", "rmsprop-sn-guarded"])
def test_the_proof_passes_the_kernel_and_fails_one_that_loses_the_correction(name, method):
    def forgetful(job):
        job.state["compensation"].zero_()
        kernel.run(job)

    request = request_of(job_for(triton_backend, name, method, (512, 256)), "step", "default")
    kernel = triton_backend._kernel(request, choose_kernels(*request).pipeline, DEVICE)
    problem = kernel.problem((40, 136, 24))
    assert proof.error_of(kernel, problem) <= 1 < proof.error_of(kernel._replace(run=forgetful), problem)
