"""What would go wrong in silence on a GPU, shown without one."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import Ranks

import frugal_opt
from frugal_opt import backends
from frugal_opt.backends.job import BackendUnavailableError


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


def step_in_turn(failing_ranks):
    """Rank 0 steps first. Those that fail cannot build their kernels."""
    warnings.simplefilter("ignore")
    if dist.get_rank() in failing_ranks:
        mock.patch("frugal_opt.kernels.cpu_library.best_variant", side_effect=BackendUnavailableError("gone")).start()
    weight, optimizer = ready_to_step()
    if dist.get_rank() == 0:
        optimizer.step()
    dist.barrier()
    if dist.get_rank() == 1 and len(failing_ranks) == 1:
        with pytest.raises(RuntimeError, match=r"Rank 1 .* rank 0 .*backend='torch'"):
            optimizer.step()
    else:
        optimizer.step()
        assert weight.all()


@pytest.mark.usefixtures("ranks")  # for the worker whose fork server is running
@pytest.mark.parametrize("failing_ranks", [(0,), (1,), (0, 1)], ids=str)
def test_ranks_fall_back_together_or_raise(failing_ranks, tmp_path):
    pool = Ranks(2, tmp_path / "store")  # a process keeps its choice for good
    try:
        pool.run(step_in_turn, failing_ranks)
    finally:
        pool.close()
