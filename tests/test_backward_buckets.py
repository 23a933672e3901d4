"""Buckets bound the gradients in memory, and change no result."""

from unittest import mock

import pytest
import torch
from core.support import assert_same, build, new_model, snapshot
from torch import nn

import frugal_opt
from frugal_opt.backward.buckets import Bucket
from frugal_opt.backward.stepper import Stepper
from frugal_opt.foreign import wrappers
from frugal_opt.optimizer.roster import Roster

MIB = 2**20


@pytest.fixture
def stepped(monkeypatch):
    """The shapes in each call of the core's step."""
    calls, step = [], Roster.step

    def note(roster, records):
        calls.append([tuple(record.param.shape) for record in records])
        step(roster, records)

    monkeypatch.setattr(Roster, "step", note)
    return calls


@pytest.mark.parametrize(("trained", "bound"), [(8 * MIB, MIB), (256 * MIB, 4 * MIB), (2**33, 32 * MIB)])
def test_the_bound_follows_the_trained_bytes(trained, bound):
    bucket = Bucket([MIB // 4] * (4 * trained // MIB))
    assert bucket.add("over", bound + 1) == [["over"]]
    assert bucket.add("fits", bound) == []
    assert bucket.add("next", 1) == [["fits"]]


def test_a_gradient_from_another_stream_goes_alone():
    bucket = Bucket([1] * 3)
    assert [bucket.add(name, 1, stream) for name, stream in ("ax", "by", "cx")] == [[], [["b"]], [["a", "c"]]]


@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 0.05}, {"max_grad_norm": 0.05, "clip": "tensor"}], ids=str)
@pytest.mark.parametrize(("name", "dtype"), [("LeanAdamW", torch.bfloat16), ("BAdam", torch.float32)], ids=str)
def test_the_bound_changes_no_bit(name, dtype, clipping, bucket_bytes):
    def run(bound):
        bucket_bytes(bound)
        model = new_model(dtype)
        optimizer = build(name, model)
        handle = frugal_opt.step_in_backward(optimizer, **clipping)
        for _ in range(5):
            model.loss().backward()
            assert all(param.grad is None for param in model.parameters())
            optimizer.step()
        return snapshot(optimizer), handle.grad_norm

    assert_same([run(5000), run(MIB)], [run(0)] * 2)


@pytest.mark.needs_torch("2.10", "grad_dtype")
def test_a_gradient_counts_at_its_own_dtype(bucket_bytes, stepped):
    bucket_bytes(64)
    params = [nn.Parameter(torch.ones(16, dtype=torch.bfloat16)) for _ in range(2)]
    for param in params:
        param.grad_dtype = torch.float32
    optimizer = frugal_opt.AdamSN(params)
    frugal_opt.step_in_backward(optimizer)
    torch.stack(params).sum().backward()
    assert stepped == [[(16,)], [(16,)]]


def test_small_gradients_may_lie_channels_last():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)).to(memory_format=torch.channels_last)
    loss, optimizer = model(torch.ones(1, 4, 5, 5)).sum(), frugal_opt.LeanAdamW(model)
    expected = nn.utils.get_total_norm(torch.autograd.grad(loss, [*model.parameters()], retain_graph=True))
    handle = frugal_opt.step_in_backward(optimizer)
    loss.backward()
    optimizer.step()
    torch.testing.assert_close(handle.grad_norm, expected)


@pytest.mark.parametrize("bound", [0, MIB])
def test_clipping_leaves_alone_the_gradient_that_another_is_a_view_of(bound, bucket_bytes):
    bucket_bytes(bound)
    earlier, added = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
    optimizer = frugal_opt.LeanAdamW([earlier, added])
    handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=0.5, clip="tensor")
    ((earlier[None] + added[None]) * torch.ones(4)).sum().backward()
    optimizer.step()
    assert float(handle.grad_norm) == pytest.approx(8**0.5)
    for state in optimizer.state.values():
        torch.testing.assert_close(state["exp_avg"], torch.full((4,), 0.1 * 0.25))


@pytest.mark.needs_torch("2.11", "an autograd that lets go of a gradient before its hook runs")
def test_clipping_copies_no_gradient_that_has_its_memory_to_itself(bucket_bytes):
    bucket_bytes(0)
    model = chain()
    optimizer = frugal_opt.AdamSN(model)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1e-3)
    with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError):
        model(torch.arange(4)).sum().backward()
    assert len(optimizer.state) == 7


def chain():
    return nn.Sequential(
        nn.Embedding(100, 8), *(nn.Linear(8, 8, bias=False) for _ in range(5)), nn.Linear(8, 100, False)
    )


def test_large_gradients_go_alone_and_nothing_waits_beside_the_last(bucket_bytes, stepped):
    bucket_bytes(2 * 256)
    model, beside = chain(), []
    optimizer = frugal_opt.AdamSN(model)
    frugal_opt.step_in_backward(optimizer)
    model[0].weight.register_hook(lambda _: beside.extend(p for p in model.parameters() if p.grad is not None))
    model(torch.arange(4)).sum().backward()
    assert stepped == [[(100, 8)], [(8, 8)] * 2, [(8, 8)] * 2, [(8, 8)], [(100, 8)]]
    assert not beside


def test_the_end_of_the_pass_empties_a_bucket_that_awaits_an_unused_parameter(stepped):
    model = chain()
    optimizer = frugal_opt.AdamSN(model)
    frugal_opt.step_in_backward(optimizer)
    model[:3](torch.arange(4)).sum().backward()
    assert stepped == [[(8, 8), (8, 8), (100, 8)]]
    assert all(param.grad is None for param in model.parameters())


def test_added_groups_cost_one_look_at_each_parameter_and_one_search_for_ddp():
    params = [nn.Parameter(torch.ones(4)) for _ in range(40)]
    optimizer = frugal_opt.AdamSN(params[:1])
    frugal_opt.step_in_backward(optimizer)
    with (
        mock.patch.object(Stepper, "watch", autospec=True, side_effect=Stepper.watch) as watch,
        mock.patch.object(
            wrappers, "ddp_around", side_effect=RuntimeError("found a DistributedDataParallel")
        ) as search,
    ):
        for param in params[1:]:
            optimizer.add_param_group({"params": [param]})
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            torch.stack(params).sum().backward()
    assert sum(len(call.args[1]) for call in watch.call_args_list) == 39
    assert search.call_count == 1 and not optimizer.state


def test_a_backward_pass_inside_a_compiled_function_traces_no_step():
    model, graphs = chain(), []
    optimizer = frugal_opt.AdamSN(model)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    loss = model(torch.arange(4)).sum()
    torch.compile(lambda: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert len(optimizer.state) == 7 and not graphs
