"""The kernels that measure and clip a gradient as they step."""

import copy
import math
from dataclasses import replace

import pytest
import torch

from frugal_opt.backends import OLDEST_TRITON

pytest.importorskip("triton", minversion=OLDEST_TRITON)

import frugal_opt
from benchmarks.step_timing import launches
from frugal_opt.kernels import triton_backend, triton_kernels, triton_runtime
from tests.kernels.test_triton_optimizers import new_model, weights_of
from tests.kernels.triton_support import DEVICE, METHODS, assert_same_bits, check, clone, make_job

PATHS = ["adamw", "adam-sn-guarded", "lean", "frugal-svd", "frugal-columns"]
OTHERS = [pytest.param(method, marks=pytest.mark.slow) for method in METHODS if method not in PATHS]


def step_clipped(jobs):
    """Each gradient comes 8 times as large. Unscaling takes back a half, and the cap the rest."""
    norms = [4 * job.grad.float().norm().item() for job in jobs]
    clips = torch.tensor([[0.5, norm / 4, 0, 1, 0] for norm in norms], device=DEVICE)
    triton_backend.step([replace(job, grad=8 * job.grad, clip=clip) for job, clip in zip(jobs, clips, strict=True)])
    assert clips[:, -1].tolist() == pytest.approx(norms, rel=1e-5, nan_ok=True)


@pytest.mark.parametrize("method", [*PATHS, *OTHERS])
def test_a_clipped_step_is_that_of_the_clipped_gradient(method):
    options = {"side": "input", "rank": 8} if METHODS[method].projection == "svd" else {}  # the sum is then split
    check([make_job(method, shape, **options) for shape in [(24, 300), (300, 24), (2, 24, 300)]], step_clipped)


@pytest.mark.parametrize("method", ["adamw", "lean"])
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_gradient_that_is_not_finite_writes_nothing_and_its_neighbour_steps_as_if_alone(method, value):
    spoiled, sound = (make_job(method, (24, 300), torch.bfloat16, seed) for seed in range(2))
    spoiled.grad[-1, -1] = value
    before, alone = clone(spoiled), clone(sound)
    step_clipped([spoiled, sound])
    step_clipped([alone])
    assert_same_bits(spoiled, before)
    assert_same_bits(sound, alone)


def begin(backend, **clipping):
    model = new_model()
    optimizer = frugal_opt.LeanAdamW(model, lr=0.01, update_gap=3, backend=backend)
    return model, optimizer, frugal_opt.step_in_backward(optimizer, 0.05, **clipping)


def train(model, optimizer, handle, sizes, scale=None):
    scaler, norms = torch.amp.GradScaler(DEVICE.type, scale or 1.0, enabled=bool(scale)), []
    for size in sizes:
        for part in torch.arange(96, device=DEVICE).chunk(handle.micro_batches):
            scaler.scale(size * torch.nn.functional.cross_entropy(model(part), part)).backward()
        scaler.step(optimizer)
        scaler.update()
        norms.append(handle.grad_norm)
    return weights_of(model), torch.stack(norms), handle.skipped


@pytest.mark.parametrize(("clipping", "scale"), [({}, 64.0), ({"clip": "tensor", "micro_batches": 2}, None)], ids=str)
def test_stepping_in_backward_clips_as_on_the_torch_backend(clipping, scale, float32_products):
    ours, theirs = (train(*begin(name, **clipping), [1, 50, math.nan, 1], scale) for name in ("triton", "torch"))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-6, equal_nan=True)


def test_a_pass_of_an_8b_model_takes_at_most_900_launches():
    assert launches.count("llama-3-8b", in_backward=True, refresh=False).total() <= 900


def test_its_refresh_takes_at_most_2000():
    assert launches.count("llama-3-8b", in_backward=True, refresh=True).total() <= 2000


@pytest.mark.parametrize("size", [50, math.nan])
def test_the_guard_measures_the_gradient_that_a_kernel_has_clipped_or_skipped(size, monkeypatch, float32_products):
    monkeypatch.setattr("frugal_opt.stepping.column_guard.GAP", 1)
    runs = [begin(name) for name in ("triton", "torch")]
    for run in runs:
        train(*run, [1, size], 64.0)
    ours, theirs = ([each["column_sq"] for each in run[1].state.values() if "column_sq" in each] for run in runs)
    assert ours
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


def test_the_guard_takes_a_lone_stacks_columns_from_its_sketch(monkeypatch, float32_products):
    def measured(backend):
        torch.manual_seed(0)
        stack = torch.nn.Parameter(torch.zeros(2, 32, 32, device=DEVICE))
        optimizer = frugal_opt.LeanAdamW([stack], role="matrix", update_gap=1, backend=backend)
        frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
        for _ in range(2):
            stack.backward(torch.randn_like(stack))
            optimizer.step()
        return optimizer.state[stack]["column_sq"]

    monkeypatch.setattr("frugal_opt.stepping.column_guard.GAP", 1)
    torch.testing.assert_close(measured("triton"), measured("torch"), rtol=1e-4, atol=0)


def test_a_resumed_run_clips_bit_for_bit():
    unbroken, resumed = begin("triton"), begin("triton")
    train(*unbroken, [1])
    for new, old in zip(resumed[:2], unbroken, strict=False):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    torch.testing.assert_close(train(*resumed, [3]), train(*unbroken, [3]), rtol=0, atol=0)


def test_gradients_are_clipped_in_place_if_the_kernels_for_it_fail(monkeypatch, fresh_verdicts, float32_products):
    def load(build):
        assert build.kernel is not triton_kernels.update_kernel
        return working(build)

    runtime = triton_runtime.runtime_for(DEVICE)
    working = runtime._load
    monkeypatch.setattr(runtime, "_loaded", {})
    monkeypatch.setattr(runtime, "_load", load)
    monkeypatch.setitem(frugal_opt.backends._FUSED_FOR_DEVICE, "cpu", "triton")
    with pytest.warns(RuntimeWarning, match="cannot build"):
        ours = train(*begin("auto"), [1, 50])
    torch.testing.assert_close(ours, train(*begin("torch"), [1, 50]), rtol=1e-5, atol=2e-6)
