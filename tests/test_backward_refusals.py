"""What cannot be exact with step_in_backward is refused, and before a weight moves wherever that can be known."""

import pytest
import torch
from core.support import assert_same, build, new_model, snapshot
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_
from torch.utils.checkpoint import checkpoint

import frugal_opt


@pytest.fixture
def model():
    return new_model()


@pytest.fixture
def optimizer(model):
    return build("LeanAdamW", model)


@pytest.fixture
def handle(optimizer):
    handle = frugal_opt.step_in_backward(optimizer)
    yield handle
    handle.remove()


def wholly_checkpointed(module):
    return checkpoint(module, torch.ones(32, requires_grad=True), use_reentrant=True).sum()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda model: model.loss(), lambda model: model.loss()),
        (lambda model: model.head(torch.ones(32)).sum(), lambda model: model.layers[0](torch.ones(32)).sum()),
        (lambda model: wholly_checkpointed(model.head), lambda model: wholly_checkpointed(model.layers[0])),
    ],
    ids=["same parameters", "other parameters", "reentrant"],
)
def test_a_second_backward_pass_writes_nothing(model, optimizer, handle, first, second):
    first(model).backward()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"handle\.accumulate"):
        second(model).backward()
    optimizer.step()
    assert_same(snapshot(optimizer), before)

    second(model).backward()
    with pytest.raises(AssertionError):
        assert_same(snapshot(optimizer), before)


def test_accumulating_after_the_update(model, handle):
    model.loss().backward()
    with handle.accumulate(), pytest.raises(RuntimeError, match="every backward pass but the last"):
        model.loss().backward()


@pytest.mark.parametrize(
    "clip",
    [
        lambda params: clip_grad_norm_(params, 1.0),
        lambda params: nn.utils.clip_grad_norm_(parameters=next(params), max_norm=float("inf")),
        lambda params: clip_grad_norm_([param for param in params if param.grad is not None], 1.0),
        lambda params: clip_grad_value_(parameters=params, clip_value=1.0),
        lambda params: clip_grads_with_norm_(params, 1.0, torch.tensor(2.0)),
    ],
)
def test_torchs_clipping_even_if_imported_earlier(model, handle, clip):
    model.loss().backward()
    with pytest.raises(RuntimeError, match="pass max_grad_norm to step_in_backward"):
        clip(model.parameters())


def test_another_model_is_left_alone(model, handle):
    model.loss().backward()
    other, scaler = new_model(), torch.amp.GradScaler("cpu")
    scaler.scale(other.loss()).backward()
    assert clip_grad_norm_(other.parameters(), 1.0) > 1
    torch.testing.assert_close(nn.utils.get_total_norm([param.grad for param in other.parameters()]).item(), 1.0)


def test_a_disabled_grad_scaler_works(model, optimizer, handle):
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    scaler.scale(model.loss()).backward()
    scaler.step(optimizer)
    assert handle.grad_norm > 0


def test_a_rate_set_between_backward_and_step(model, optimizer, handle):
    model.loss().backward()
    optimizer.param_groups[0]["lr"] /= 2
    with pytest.raises(RuntimeError, match=r"Set options before backward\(\)"):
        optimizer.step()
    model.loss().backward()
    optimizer.step()


def test_a_gradient_that_is_put_back_after_the_update(model, optimizer, handle):
    model.loss().backward()
    before = snapshot(optimizer)
    for param in model.parameters():  # what a loop does that all-reduces a bucket of fixed size
        param.grad = torch.zeros_like(param)
    with pytest.raises(RuntimeError, match=r"embed\.weight.*averages \.grad.*register_hook"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    model.loss().backward()
    optimizer.step()


def test_deepspeed(model, optimizer):
    class DeepSpeedEngine(nn.Sequential):
        """All that the check knows of the real one."""

    with pytest.raises(RuntimeError, match=r"DeepSpeed.*FSDP2"):
        frugal_opt.step_in_backward(optimizer, model=DeepSpeedEngine(model))


def test_a_second_handle(model, optimizer, handle):
    for again in (optimizer, build("AdamSN", model.head)):
        with pytest.raises(RuntimeError, match="already on"):
            frugal_opt.step_in_backward(again)
    handle.remove()
    frugal_opt.step_in_backward(optimizer).remove()


def test_a_sparse_gradient():
    table = nn.Embedding(50, 32, sparse=True)
    optimizer = frugal_opt.LeanAdamW(table)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    with pytest.raises(RuntimeError, match="sparse=False"):
        table(torch.arange(3)).sum().backward()


@pytest.mark.parametrize(
    "arguments",
    [{"clip": "norm"}, *({"max_grad_norm": value} for value in (0, -1.0, float("nan"), True, "1"))],
    ids=str,
)
def test_bad_arguments(optimizer, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        frugal_opt.step_in_backward(optimizer, **arguments)


def test_a_foreign_optimizer(model):
    with pytest.raises(TypeError, match="AdamW"):
        frugal_opt.step_in_backward(torch.optim.AdamW(model.parameters()))
