"""A recomputed segment sees the weights of its forward pass, however it reads them."""

import pytest
import torch
from core.support import assert_same, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import frugal_opt

both_kinds = pytest.mark.parametrize("reentrant", [False, True])


@pytest.fixture(autouse=True)
def no_buckets(bucket_bytes):
    bucket_bytes(0)


def layers():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(32, 32) for _ in range(3))


def inputs(seed=0):
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def without_gradient(layer, x):
    with torch.no_grad():
        return layer(x)


def captured(layer):
    alias = layer.weight.data.T
    return lambda x: x @ alias


# Each makes a function that reads a layer which the graph trains later.
READS = {
    "detached": lambda layer: lambda x: x @ layer.weight.detach(),
    "data": lambda layer: lambda x: x @ layer.weight.data,
    "no_grad": lambda layer: lambda x: x * without_gradient(layer, x),
    "as a mask": lambda layer: lambda x: x * (layer(x) > 0),
    "a view made outside": captured,
    "tied": lambda layer: layer,
}


def assert_modes_agree(loss_of, backward=lambda loss, handle: loss.backward()):
    ends = []
    for in_backward in (True, False):
        model = layers()
        optimizer = frugal_opt.AdamSN(model, lr=0.1)
        handle = frugal_opt.step_in_backward(optimizer) if in_backward else None
        for step in range(2):
            backward(loss_of(model, inputs(step)), handle)
            assert not in_backward or all(param.grad is None for param in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        ends.append(snapshot(optimizer))
    assert_same(*ends)


def reading(read, reentrant, later_reentrant=None):
    def loss_of(model, x):
        first, later, _ = model
        reads = READS[read](later)
        hidden = checkpoint(lambda x: reads(first(x)).tanh(), x, use_reentrant=reentrant)
        hidden = later(hidden) if later_reentrant is None else checkpoint(later, hidden, use_reentrant=later_reentrant)
        return hidden.square().sum()

    return loss_of


@both_kinds
@pytest.mark.parametrize("later_reentrant", [None, False, True])
@pytest.mark.parametrize("read", READS)
def test_a_weight_that_an_earlier_segment_reads(read, reentrant, later_reentrant):
    assert_modes_agree(reading(read, reentrant, later_reentrant))


@both_kinds
@pytest.mark.parametrize("read", ["detached", "data"])
def test_a_weight_that_its_own_segment_has_saved_detached(read, reentrant):
    def loss_of(model, x):
        first, later, _ = model
        return checkpoint(lambda x: later(READS[read](later)(first(x))).square(), x, use_reentrant=reentrant).sum()

    assert_modes_agree(loss_of)


@both_kinds
def test_a_segment_that_is_recomputed_in_two_passes(reentrant):
    def twice(loss, handle):
        with handle.accumulate() if handle else torch.enable_grad():
            loss.backward(retain_graph=True)
        loss.backward()

    assert_modes_agree(reading("detached", reentrant), twice)


@both_kinds
def test_micro_batches_take_the_steps_that_they_take_on_a_copy_of_the_weight(reentrant):
    ends = []
    for wrap in (lambda function, x: checkpoint(function, x, use_reentrant=reentrant), None):
        first, later, _ = model = layers()
        optimizer = frugal_opt.AdamSN(model, lr=0.1)
        frugal_opt.step_in_backward(optimizer, micro_batches=2)
        for index in range(2):
            weight = later.weight.detach() if wrap else later.weight.detach().clone()

            def segment(x, first=first, weight=weight):
                return (first(x) @ weight).tanh()

            later(wrap(segment, inputs(index)) if wrap else segment(inputs(index))).square().sum().backward()
        optimizer.step()
        ends.append(snapshot(optimizer))
    assert_same(*ends)


@both_kinds
def test_a_forward_pass_from_before_the_weights_moved_is_refused(reentrant):
    optimizer = frugal_opt.AdamSN(model := layers())
    frugal_opt.step_in_backward(optimizer, micro_batches=2)
    first, second = (checkpoint(model[0], inputs(seed), use_reentrant=reentrant).sum() for seed in (0, 1))
    first.backward()
    with pytest.raises(RuntimeError, match="Run each backward pass before the next forward pass"):
        second.backward()


@both_kinds
def test_a_segments_own_gradients_do_not_wait(reentrant):
    optimizer, waiting, losses = frugal_opt.AdamSN(model := layers()), [], []
    frugal_opt.step_in_backward(optimizer)
    for param in model.parameters():
        param.register_hook(lambda _: waiting.append(sum(param.grad is not None for param in model.parameters())))
    for step in range(2):
        hidden = checkpoint(nn.Sequential(*model[:2]), inputs(step), use_reentrant=reentrant)
        losses.append(checkpoint(model[2], hidden, use_reentrant=reentrant).sum())
        losses[-1].backward()
        optimizer.step()
    assert waiting == [0] * 12
