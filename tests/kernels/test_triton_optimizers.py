"""The Triton backend as an optimizer uses it."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from frugal_opt.backends import OLDEST_TRITON
from frugal_opt.backends.job import square_jobs

pytest.importorskip("triton", minversion=OLDEST_TRITON)

import frugal_opt
from frugal_opt import backends
from frugal_opt.backends.job import BackendUnavailableError
from frugal_opt.kernels import triton_backend, triton_kernels, triton_runtime, triton_tiles
from frugal_opt.specs.view import View
from tests.kernels.triton_support import DEVICE, assert_same_bits, clone, make_job

CLASSES = ["AdamSN", "RMSPropSN", "AdaGradSN", "AdamSNSM", "AdaGradSNSM", "SGDSM", "Frugal", "GaLore", "GaLoreAdamW"]
CASES = [
    *((name, {}) for name in [*CLASSES, "BAdam", "LeanAdamW", "LeanMuon"]),
    ("AdamSN", {"state_bits": 4}),
    *(("Frugal", {"projection": projection}) for projection in ("columns", "rows", "random")),
    ("GaLoreAdamW", {"rank": 8}),
    *((name, {"column_guard": True, "subset_guard": True, "max_step": 1.5}) for name in ("AdamSN", "AdamSNSM")),
    ("LeanAdamW", {"update_gap": 2, "head_momentum": True, "maximize": True}),
]


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.Embedding(96, 32), nn.Linear(32, 72), nn.Linear(72, 32), nn.Linear(32, 96)
    return nn.Sequential(*layers).to(DEVICE, dtype)


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        param.grad = torch.randn(param.shape, generator=generator).to(param)


def train(model, optimizer, steps):
    for step in steps:
        give_gradients(model, step)
        optimizer.step()


def weights_of(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


@pytest.fixture
def runtime(monkeypatch):
    """The device's runtime, with nothing loaded."""
    runtime = triton_runtime.runtime_for(DEVICE)
    monkeypatch.setattr(runtime, "_loaded", {})
    return runtime


@pytest.fixture
def launches(runtime, monkeypatch):
    """Records each launch as its kernel and its number of jobs, in place of running it."""
    seen = []
    monkeypatch.setattr(runtime, "_load", lambda build: lambda *args: seen.append((build.kernel, args[-1])))
    with triton_tiles.using("default"):
        yield seen


@pytest.fixture
def auto_takes_triton(monkeypatch, fresh_verdicts):
    monkeypatch.setitem(backends._FUSED_FOR_DEVICE, "cpu", "triton")


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_every_class_follows_the_torch_backend(name, options, float32_products):
    ours, theirs = new_model(), new_model()
    start = weights_of(ours)
    for model, backend in ((ours, "triton"), (theirs, "torch")):
        train(model, getattr(frugal_opt, name)(model, lr=0.01, backend=backend, **options), range(3))
    assert (weights_of(theirs) - start).abs().max() > 1e-3
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=1e-6, atol=2e-6)


def test_a_resumed_run_is_the_unbroken_one():
    def build():
        model = new_model(torch.bfloat16)
        return model, frugal_opt.LeanAdamW(model, lr=0.01, update_gap=2, backend="triton")

    (model, optimizer), (resumed, resumed_optimizer) = build(), build()
    train(model, optimizer, range(2))
    resumed.load_state_dict(model.state_dict())
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, range(2, 4))
    train(resumed, resumed_optimizer, range(2, 4))
    assert torch.equal(weights_of(model), weights_of(resumed))


def test_a_step_bumps_the_version_and_new_scalars_load_nothing(runtime):
    model = new_model()
    optimizer = frugal_opt.LeanAdamW(model, backend="triton")
    train(model, optimizer, range(1))
    loaded, version = dict(runtime._loaded), model[1].weight._version
    optimizer.param_groups[0].update(lr=1.0, betas=(0.5, 0.5), weight_decay=0.0, eps=1.0)
    train(model, optimizer, range(1, 2))
    assert runtime._loaded == loaded
    assert model[1].weight._version > version


def test_hundreds_of_small_tensors_share_a_few_launches(launches):
    shapes = [(size,) for size in range(1, 200)] + [(size, 24) for size in range(2, 200)]
    triton_backend.step([make_job("adamw", shape) for shape in shapes])
    assert len(launches) <= 3
    assert sum(count for _, count in launches) == len(shapes)


@pytest.mark.parametrize("transposed", [False, True])
def test_row_squares_are_one_launch_for_any_number_of_rows(launches, transposed):
    tensors = [torch.ones(37, 40, device=DEVICE) for _ in range(5)]
    triton_backend.project(*square_jobs(tensors, View.unsharded((37, 40), transposed)))
    assert launches == [(triton_kernels.row_sums_kernel, 5)]


class _Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.sizes.append(result.nbytes)
        return result


def test_scratch_space_is_bounded_and_no_gradient_is_copied(launches, monkeypatch):
    monkeypatch.setattr(triton_backend, "SCRATCH_BYTES", 2**16)
    jobs = [make_job("snsm", (256, 32, 3, 3), torch.bfloat16, rank=32) for _ in range(9)]
    for job in jobs:
        job.grad = job.grad.contiguous(memory_format=torch.channels_last)
    with _Allocations() as allocations:
        triton_backend.step(jobs)
    assert max(allocations.sizes) <= 2**16 < jobs[0].grad.nbytes
    assert launches == [(triton_kernels.project_kernel, 3), (triton_kernels.apply_kernel, 3)] * 3


@pytest.fixture
def second_pass_cannot_compile(runtime, monkeypatch):
    load = runtime._load

    def failing(build):
        if build.kernel is triton_kernels.apply_kernel:
            raise RuntimeError("Failed to find C compiler")
        return load(build)

    monkeypatch.setattr(runtime, "_load", failing)


@pytest.mark.usefixtures("second_pass_cannot_compile")
def test_a_kernel_that_cannot_compile_raises_before_anything_is_written():
    jobs = [make_job("adamw", (72, 32)), make_job("snsm", (72, 32))]
    before = [clone(job) for job in jobs]
    with pytest.raises(BackendUnavailableError, match="Failed to find C compiler"):
        triton_backend.step(jobs)
    for job, old in zip(jobs, before, strict=True):
        assert_same_bits(job, old)


@pytest.mark.usefixtures("auto_takes_triton")
def test_a_rule_with_no_kernel_is_described_under_auto_and_refused_by_name():
    model = new_model()
    assert "both sides" in str(frugal_opt.describe(frugal_opt.GaLore(model, side="both")))
    with pytest.raises(ValueError, match="both sides"):
        train(model, frugal_opt.GaLore(model, side="both", backend="triton"), range(1))


def test_a_tensor_with_no_memory_is_refused():
    with pytest.raises(BackendUnavailableError, match="own their memory"):
        triton_backend.step([make_job("adamw", (8,), device="meta")])


_FRESH_PROCESS = """
import torch, triton, triton.language as tl
from frugal_opt.kernels import triton_backend
from tests.kernels.triton_builds import builds_of, inspect
from tests.kernels.triton_support import check, make_job

language = dict(vars(tl)), dict(vars(tl.core)), tl.tensor.__add__
check([make_job("snsm", (72, 32), torch.bfloat16, device="cpu")], triton_backend.step)
assert language == (dict(vars(tl)), dict(vars(tl.core)), tl.tensor.__add__), "the interpreter left a patch behind"
assert inspect(builds_of(make_job("rmsprop-sn", (32, 72), device="meta"))[0], "sm_80").registers
"""


def test_the_interpreter_and_the_compiler_both_work_with_triton_interpret_set():
    pytest.importorskip("numpy")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", _FRESH_PROCESS], env=environment, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon", "AdamSN", "Frugal", "GaLore"])
def test_an_ordinary_step_never_waits_for_the_gpu(name):
    model = new_model(torch.bfloat16)
    optimizer = getattr(frugal_opt, name)(model)
    train(model, optimizer, range(2))
    assert "triton" in str(frugal_opt.describe(optimizer))
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_refresh_and_a_skipped_gradient_never_wait_for_the_gpu(in_backward):
    model, tokens = new_model(torch.bfloat16), torch.arange(96, device=DEVICE)
    optimizer = frugal_opt.LeanAdamW(model, update_gap=2)
    handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0) if in_backward else None
    try:
        for step in range(12):  # past the column guard's second measurement
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            (model(tokens).float().square().mean() * (torch.nan if handle and step == 5 else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert weights_of(model).isfinite().all() and optimizer.state[model[1].weight]["subspace_age"] == 2
    assert not handle or handle.skipped == len(list(model.parameters()))


@pytest.mark.gpu
def test_a_host_that_runs_ahead_on_a_side_stream_changes_nothing():
    def run(job, wait):
        for step in range(50):
            job.scalars, job.noise_key = job.scalars._replace(lr=step / 1000), step
            triton_backend.step([job])
            wait()

    patient = make_job("snsm", (1000, 512), torch.bfloat16)
    hasty = clone(patient)
    run(patient, torch.cuda.synchronize)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        run(hasty, lambda: None)
    torch.cuda.synchronize()
    assert_same_bits(patient, hasty)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_parameter_on_a_gpu_that_is_not_the_current_one():
    here, there = (make_job("snsm", (72, 32), device=f"cuda:{index}") for index in (0, 1))
    triton_backend.step([here])
    triton_backend.step([there])
    assert torch.cuda.current_device() == 0
    assert_same_bits(here, there)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_step_during_graph_capture_raises_and_counts_nothing(backend):
    model = new_model()
    optimizer = frugal_opt.LeanAdamW(model, backend=backend)
    train(model, optimizer, range(2))
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model[1].weight.grad.mul_(2)
        optimizer.step()
    assert optimizer.state[model[1].weight]["step"] == 2


@pytest.mark.gpu
def test_8_bit_state_on_a_side_stream_is_that_of_the_default_stream():
    pytest.importorskip("bitsandbytes")

    def run(stream):
        with torch.cuda.stream(stream):
            torch.manual_seed(0)
            weight = nn.Parameter(torch.zeros(512, 256, device=DEVICE))
            optimizer = frugal_opt.AdamSN([weight], state_dtype="8bit")
            for _ in range(5):
                weight.grad = torch.randn_like(weight)
                torch.cuda._sleep(10**8)
                optimizer.step()
        torch.cuda.synchronize()
        return weight

    assert torch.equal(run(torch.cuda.default_stream()), run(torch.cuda.Stream()))
