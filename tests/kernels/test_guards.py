"""What would go wrong in silence on a GPU, shown without one."""

import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import frugal_opt
from frugal_opt import backends
from frugal_opt.backends import proof, replicas
from frugal_opt.backends.job import BackendUnavailableError, Signature
from frugal_opt.kernels import cpu_jobs, cpu_library
from frugal_opt.specs.rule import UpdateRule
from tests.cuda.machine import forget_verdicts


def ready_to_step(**options):
    weight = torch.nn.Parameter(torch.zeros(40, 32))
    weight.grad = torch.ones(40, 32)
    return weight, frugal_opt.LeanAdamW([weight], **options)


def test_a_step_during_graph_capture_raises_before_anything_moves(monkeypatch):
    weight, optimizer = ready_to_step()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="CUDA graph"):
            optimizer.step()
    assert not weight.any() and not optimizer.state


@pytest.mark.parametrize(("version", "accepted"), [("3.5.1", False), ("3.6.0+git1a2b", True), ("3.10.0", True)])
def test_an_old_triton_is_refused(version, accepted, monkeypatch):
    triton = pytest.importorskip("triton", minversion=backends.OLDEST_TRITON if accepted else None)
    monkeypatch.setattr(triton, "__version__", version)
    if accepted:
        assert backends.load.__wrapped__("triton").step
    else:
        with pytest.raises(BackendUnavailableError, match=r"Triton 3\.6 or newer, not 3\.5\.1"):
            backends.load.__wrapped__("triton")


def stepped(backend="auto", device="cpu", wrap=lambda tensor: tensor):
    """The weights of a matrix and of a vector, which take other kernels, and how the optimizer describes them."""
    generator = torch.Generator().manual_seed(0)
    matrix, vector = (torch.randn(shape, generator=generator).to(device) for shape in [(40, 32), (40,)])
    params = [torch.nn.Parameter(wrap(matrix)), torch.nn.Parameter(vector)]
    optimizer = frugal_opt.AdamSNSM(params, lr=0.1, projection="random", backend=backend)
    for _ in range(2):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(device)
        optimizer.step()
    return [param.detach() for param in params], [row.backend for row in frugal_opt.describe(optimizer).parameters]


def spoil_the_cpu_kernel_for_bases(patch):
    """It leaves out the weight's last row."""
    pack = cpu_jobs.pack

    def wrong(job, *rest):
        struct = pack(job, *rest)
        struct.view.rows -= job.rule.subspace == "basis"
        return struct

    patch.setattr(cpu_jobs, "pack", wrong)


def spoil_the_triton_kernel_for_bases(patch):
    """Its products are 1% too large."""
    from frugal_opt.kernels.triton_primitives import product

    right = product._interpreted
    patch.setattr(product, "_interpreted", lambda *arguments: right(*arguments) * 1.01)


def fail_to_build_the_triton_kernel_for_bases(patch):
    from frugal_opt.kernels import triton_runtime

    load = triton_runtime.Gpu._load

    def failing(gpu, build):
        if build.form.subspace == "basis":
            raise RuntimeError("ptxas failed")
        return load(gpu, build)

    patch.setattr(triton_runtime.Gpu, "_load", failing)


@pytest.mark.parametrize(
    ("spoil", "device", "message"),
    [
        (spoil_the_cpu_kernel_for_bases, "cpu", r"On this CPU .* the CPU kernel for 'basis' does not compute"),
        (spoil_the_triton_kernel_for_bases, "cuda", "On Stand-in sm_90, project_kernel with apply_kernel does not"),
        (fail_to_build_the_triton_kernel_for_bases, "cuda", "cannot build the kernels for cuda:0.*ptxas failed"),
    ],
)
def test_only_the_parameters_of_a_bad_kernel_fall_back(spoil, device, message, cuda, fresh_verdicts, monkeypatch):
    if device == "cuda":
        cuda(interpreted=True)
        monkeypatch.setitem(proof._SIZES, "cuda", (16, 72, 8))
    name = {"cpu": "cpu", "cuda": "triton"}[device]
    with monkeypatch.context() as patch:
        spoil(patch)
        with pytest.warns(RuntimeWarning, match=message) as caught:
            weights, described = stepped(device=device)
        with pytest.raises(BackendUnavailableError, match=message):
            stepped(name, device)
    assert len(caught) == 1 and described == [f"torch (its {name} kernel failed)", name]
    expected = stepped("torch", device)[0]
    assert torch.equal(weights[0], expected[0])
    torch.testing.assert_close(weights[1], expected[1])


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_only_a_weight_that_wraps_others_falls_back(name, fresh_verdicts, monkeypatch):
    from torch.testing._internal.two_tensor import TwoTensor

    if name == "triton":
        pytest.importorskip("triton", minversion=backends.OLDEST_TRITON)
    monkeypatch.setitem(backends._FUSED_FOR_DEVICE, "cpu", name)
    weights, described = stepped(wrap=lambda tensor: TwoTensor(tensor, tensor.clone()))
    assert described == [f"torch (no {name} kernel: it is a subclass that wraps others)", name]
    assert torch.equal(weights[0].a, stepped("torch")[0][0])


def test_a_proof_leaves_no_trace_in_the_callers_generator_or_profile(fresh_verdicts):
    def observed():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            stepped()
        names = [event.name for event in profile.events() if event.name.startswith("aten::")]
        return names, max(event.cpu_memory_usage for event in profile.events())

    stepped()
    state, without_proofs = torch.get_rng_state(), observed()
    proof.verdicts.clear()
    assert observed() == without_proofs and torch.equal(torch.get_rng_state(), state) and len(proof.verdicts) >= 2


@pytest.mark.parametrize(("device", "remedy"), [("mps", "NVIDIA or AMD GPU"), ("cuda", "triton-windows")])
def test_a_machine_without_kernels_is_told_once_how_to_get_them(device, remedy, fresh_verdicts, monkeypatch):
    monkeypatch.setattr(backends, "load", backends.load.__wrapped__)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(backends, "sys", mock.Mock(platform="win32"))
    with pytest.warns(RuntimeWarning, match=f"{remedy}.*\\n.*take the torch backend") as caught:
        for dtype in (torch.float32, torch.float16):
            signature = Signature(UpdateRule("whole", stateful="adam"), torch.device(device), dtype, dtype, ())
            assert backends.choose("auto", signature).name == "torch"
    assert len(caught) == 1


def step_on_a_rank(faulty, fault, order):
    """In turn, rank 0 steps first. Together, the sound rank is done with its proof while the other is still at it."""
    warnings.simplefilter("ignore")
    with pytest.MonkeyPatch.context() as patch:
        forget_verdicts(patch)
        store = dist.PrefixStore(f"{faulty} {fault} {order}", dist.distributed_c10d._get_default_store())
        patch.setattr(replicas, "_store", lambda subject: dist.PrefixStore(subject, store))
        if dist.get_rank() == faulty and fault == "wrong":
            spoil_the_cpu_kernel_for_bases(patch)
        elif dist.get_rank() == faulty:
            patch.setattr(cpu_library, "best_variant", mock.Mock(side_effect=BackendUnavailableError("gone")))
        if order == "together":
            error_of = proof.error_of
            patch.setattr(proof, "error_of", lambda *args: (dist.barrier(), error_of(*args), dist.barrier())[1])
        elif dist.get_rank() == 1:
            dist.barrier()
        if order == "in turn" and dist.get_rank() == faulty == 1:
            with pytest.raises(RuntimeError, match=r"Rank 1: .*\nOther ranks already use .*backend='torch'"):
                stepped()
        else:
            weights, described = stepped()
            assert described[0].startswith("cpu" if (order, faulty) == ("in turn", 1) else "torch")
            assert described[0] == "cpu" or torch.equal(weights[0], stepped("torch")[0][0])
        if order == "in turn" and dist.get_rank() == 0:
            dist.barrier()
    backends.choose.cache_clear()


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize(("fault", "order"), [("wrong", "together"), ("wrong", "in turn"), ("absent", "in turn")])
def test_ranks_fall_back_together_or_raise(ranks, faulty, fault, order):
    ranks(2).run(step_on_a_rank, faulty, fault, order)
