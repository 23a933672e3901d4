"""Training goes on after a backward pass that an exception cut short."""

import pytest
import torch
from core.support import assert_same, build, new_model, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import frugal_opt

CLEARS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "model": lambda model, optimizer: model.zero_grad(),
    "by hand": lambda model, optimizer: [setattr(param, "grad", None) for param in model.parameters()],
    "to zeros": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
}


def loss_of(model, reentrant=None, error=None):
    def fail(grad):
        raise error

    def first_layer(hidden):
        hidden = model.layers[0](hidden)
        if error and hidden.requires_grad:
            hidden.register_hook(fail)
        return hidden

    hidden = model.embed(torch.arange(50))
    for layer in (first_layer, model.layers[1]):
        hidden = layer(hidden) if reentrant is None else checkpoint(layer, hidden, use_reentrant=reentrant)
    return nn.functional.cross_entropy(model.head(hidden), torch.arange(50).roll(1))


@pytest.mark.parametrize("clear", CLEARS)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_the_steps_that_were_taken_stand_and_the_next_pass_is_whole(error, reentrant, clear, bucket_bytes):
    bucket_bytes(0)
    results = []
    for early in (True, False):
        model = new_model()
        optimizer = build("LeanAdamW", model)
        if early:
            frugal_opt.step_in_backward(optimizer)
        for _ in range(2):
            with pytest.raises(error):
                loss_of(model, reentrant, error).backward()
            if not early:
                optimizer.step()
            CLEARS[clear](model, optimizer)
        for _ in range(2):
            loss_of(model, reentrant).backward()
            assert not early or all(param.grad is None for param in model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        results.append(snapshot(optimizer))
    assert_same(*results)


@pytest.mark.parametrize("clear", [*CLEARS, "step"])
def test_gradients_that_wait_in_a_bucket_are_dropped_by_zero_grad_and_taken_by_step(clear):
    results = []
    for early in (True, False):
        model = new_model()
        optimizer = build("LeanAdamW", model)
        if early:
            frugal_opt.step_in_backward(optimizer)
        with pytest.raises(MemoryError):
            loss_of(model, error=MemoryError).backward()
        if clear == "step":
            optimizer.step()
        CLEARS.get(clear, CLEARS["model"])(model, optimizer)
        loss_of(model).backward()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_same(*results)


@pytest.fixture
def run(bucket_bytes):
    bucket_bytes(0)
    model = new_model()
    optimizer = build("BAdam", model, update_gap=5)
    return model, optimizer, frugal_opt.step_in_backward(optimizer, max_grad_norm=0.1)


def test_the_lost_pass_counts_neither_in_the_norms_nor_in_a_blocks_turn(run):
    model, optimizer, handle = run
    with pytest.raises(MemoryError):
        (1000 * loss_of(model, error=MemoryError)).backward()
    loss = model.head(torch.ones(32)).sum()
    model.zero_grad()  # after the forward pass, as Lightning has it
    assert handle.grad_norm is None
    loss.backward()
    optimizer.step()
    assert handle.grad_norm.item() == pytest.approx(40.0)
    assert optimizer.param_groups[0]["block_age"] == 1


@pytest.mark.parametrize("clear", CLEARS)
def test_clearing_after_a_whole_pass_does_not_allow_a_second(run, clear):
    model, optimizer, _ = run
    loss_of(model).backward()
    before = snapshot(optimizer)
    for _ in range(2):  # the refusal is itself an exception in backward
        CLEARS[clear](model, optimizer)
        with pytest.raises(RuntimeError, match=r"optimizer\.step\(\) has not been called"):
            loss_of(model).backward()
    assert_same(snapshot(optimizer), before)


def test_a_pass_may_be_retried_with_no_clearing(run):
    model, optimizer, handle = run
    with pytest.raises(MemoryError) as kept:
        loss_of(model, error=MemoryError).backward()
    loss_of(model).backward()
    optimizer.step()
    assert kept.traceback and handle.grad_norm > 0


def test_a_step_in_inference_mode_leaves_the_next_passes_as_they_were():
    weights = []
    for mode in (True, False):
        optimizer = frugal_opt.LeanAdamW([weight := torch.nn.Parameter(torch.ones(8))])
        handle = frugal_opt.step_in_backward(optimizer, 1.0)
        for step in range(4):
            with handle.accumulate(step == 1):
                weight.square().sum().backward()
            with torch.inference_mode(mode and step == 1):
                optimizer.step()
        weights.append(weight)
    assert torch.equal(*weights)
