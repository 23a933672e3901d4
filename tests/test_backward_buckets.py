"""Buckets bound the gradients in memory, and change no result."""

from unittest import mock

import pytest
import torch
from core.support import assert_same, build, new_model, snapshot
from torch import nn

import frugal_opt

MIB = 2**20


def watch_steps(optimizer):
    """Returns a list that gets, as each gradient arrives, the sizes of those that still wait."""
    params, waiting = optimizer.param_groups[0]["params"], []
    for param in [param for param in params if param.requires_grad]:
        param.register_hook(lambda _: waiting.append([each.numel() for each in params if each.grad is not None]))
    frugal_opt.step_in_backward(optimizer)
    return waiting


@pytest.mark.parametrize(("frozen", "most"), [(0, 8), (400, 4)])
def test_the_bound_is_a_64th_of_the_trained_bytes_and_at_least_a_mib(frozen, most, monkeypatch):
    monkeypatch.setattr("frugal_opt.backward.buckets.LEAST_BYTES", 4 * 16)  # in place of a MiB
    params = [nn.Parameter(torch.ones(4), requires_grad=place >= frozen) for place in range(512)]
    waiting = watch_steps(optimizer := frugal_opt.AdamSN(params))
    torch.stack(params).sum().backward()
    assert max(map(len, waiting)) == most - 1 and len(optimizer.state) == 512 - frozen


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
def test_a_gradient_counts_at_its_own_dtype(bucket_bytes):
    bucket_bytes(65)
    params = [nn.Parameter(torch.ones(16, dtype=torch.bfloat16)) for _ in range(3)]
    for param in params:
        param.grad_dtype = torch.float32
    waiting = watch_steps(_optimizer := frugal_opt.AdamSN(params))
    torch.stack(params).sum().backward()
    assert waiting == [[], [16], []]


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


def test_a_full_bucket_is_stepped_at_once_and_nothing_waits_beside_the_last(bucket_bytes):
    bucket_bytes(2 * 256)
    waiting = watch_steps(_optimizer := frugal_opt.AdamSN(model := chain()))
    model(torch.arange(4)).sum().backward()
    assert waiting == [[], [], [64], [], [64], [], []]


def test_vectors_wait_for_each_other(bucket_bytes):
    bucket_bytes(256)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    waiting = watch_steps(optimizer := frugal_opt.AdamSN(model))
    model(torch.ones(8)).sum().backward()
    assert max(waiting) == [8, 8, 8] and len(optimizer.state) == 8


def test_the_end_of_the_pass_empties_a_bucket_that_awaits_an_unused_parameter():
    model = chain()
    optimizer = frugal_opt.AdamSN(model)
    frugal_opt.step_in_backward(optimizer)
    model[:3](torch.arange(4)).sum().backward()
    assert len(optimizer.state) == 3
    assert all(param.grad is None for param in model.parameters())


def test_a_backward_pass_inside_a_compiled_function_traces_no_step():
    model, graphs = chain(), []
    optimizer = frugal_opt.AdamSN(model)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    loss = model(torch.arange(4)).sum()
    torch.compile(lambda: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert len(optimizer.state) == 7 and not graphs
