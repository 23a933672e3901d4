"""Stepping in backward under a loss scale, and the report of a tensor that never trains."""

import math
import warnings

import pytest
import torch
from core.support import assert_same, build, new_model, parameter, snapshot, weights_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import frugal_opt


def new_scaler(scale=1024.0, **options):
    return torch.amp.GradScaler("cpu", init_scale=scale, **options)


@pytest.mark.parametrize("calls_unscale", [False, True])
@pytest.mark.parametrize(
    "arguments", [{}, {"max_grad_norm": 0.05}, {"max_grad_norm": 0.05, "clip": "tensor", "micro_batches": 2}], ids=str
)
def test_a_scale_that_grows_changes_no_bit(arguments, calls_unscale):
    def run(scaler):
        optimizer = build("LeanAdamW", model := new_model())
        handle = frugal_opt.step_in_backward(optimizer, **arguments)
        for _ in range(4):
            for _ in range(handle.micro_batches):
                scaler.scale(model.loss()).backward()
                assert all(param.grad is None for param in model.parameters())
            if calls_unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return snapshot(optimizer), handle.grad_norm

    assert_same(run(growing := new_scaler(growth_interval=2)), run(new_scaler(enabled=False)))
    assert growing.get_scale() == 4096


@pytest.mark.parametrize("calls_unscale", [False, True])
def test_gradients_that_only_accumulated_are_unscaled_once(calls_unscale):
    optimizer, scaler = frugal_opt.SGDSM([param := nn.Parameter(torch.zeros(1))], lr=1.0, momentum=0.0), new_scaler()
    with frugal_opt.step_in_backward(optimizer).accumulate():
        scaler.scale(param.sum()).backward()
    if calls_unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert param.item() == -1


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("outputs", [lambda loss: loss, lambda loss: [loss], lambda loss: iter([loss])])
def test_the_scaler_is_found_whatever_it_is_given(outputs, is_checkpointed):
    optimizer = frugal_opt.AdamSN(model := nn.Linear(4, 1, bias=False))
    handle, ones = frugal_opt.step_in_backward(optimizer), torch.ones(4, requires_grad=True)
    scaled = new_scaler().scale(
        outputs(checkpoint(model, ones, use_reentrant=True) if is_checkpointed else model(ones))
    )
    sum(scaled).backward()
    optimizer.step()
    assert handle.grad_norm == 2


def test_what_overflows_is_skipped_and_lowers_the_scale():
    small, large = params = [nn.Parameter(torch.zeros(4, dtype=torch.float16)) for _ in range(2)]
    optimizer, scaler = frugal_opt.SGDSM(params, lr=2**-8, momentum=0.0), new_scaler()
    handle = frugal_opt.step_in_backward(optimizer)
    for _ in range(5):  # 256 * 1024, 256 * 512 and 256 * 256 are beyond float16
        scaler.scale(small.float().sum() + 256 * large.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), handle.skipped) == (128, 3)
    assert (small[0].item(), large[0].item()) == (-5 / 256, -2)


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_float16_gradient_keeps_what_the_scale_has_saved(backend):
    param = nn.Parameter(torch.zeros(64, 64, dtype=torch.float16))
    optimizer, scaler = frugal_opt.AdamSN([param], lr=0.01, eps=1e-16, backend=backend), new_scaler(2.0**20)
    handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    scaler.scale(2.0**-30 * param.float().sum()).backward()
    scaler.step(optimizer)
    assert handle.grad_norm == 64 * 2.0**-30
    torch.testing.assert_close(param.detach(), torch.full_like(param, -0.01), rtol=0.01, atol=0)


def test_the_scaler_skips_whole_steps_again_once_the_handle_is_gone():
    optimizer, scaler = build("AdamSN", model := new_model()), new_scaler()
    handle = frugal_opt.step_in_backward(optimizer)
    loss = scaler.scale(math.inf * model.loss())
    handle.remove()
    loss.backward()
    scaler.step(optimizer)
    scaler.update()
    assert_same(weights_of(optimizer), [param.detach() for param in new_model().parameters()])
    assert scaler.get_scale() == 512


def warnings_in(steps, factor_at, **arguments):
    good, other = parameter(8), parameter(8)
    optimizer = frugal_opt.LeanAdamW([("good", good), ("other", other)])
    handle = frugal_opt.step_in_backward(optimizer, **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            for _ in range(handle.micro_batches):
                (good.sum() + (0 if (factor := factor_at(step)) is None else factor * other.sum())).backward()
            optimizer.step()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("start", "every", "arguments"), [(0, 1, {}), (1, 1, {"max_grad_norm": 1.0}), (33, 10, {"micro_batches": 2})]
)
def test_a_tensor_that_never_trains_is_named_within_100_steps(start, every, arguments):
    said = warnings_in(start + 100, lambda step: 1 if step < start else None if step % every else math.nan, **arguments)
    assert said and all("other" in message and "good" not in message for message in said)


@pytest.mark.parametrize("factor_at", [lambda step: math.inf if step < 20 or step % 2 else 1, lambda step: None])
def test_a_tensor_that_trains_now_and_then_or_is_unused_is_not(factor_at):
    assert warnings_in(100, factor_at) == []
