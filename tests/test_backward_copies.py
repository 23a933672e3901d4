"""A module that holds a handle, or is being profiled, can be copied, and the copy is an ordinary one."""

import copy
import io
import pickle

import pytest
import torch
from core.support import assert_same, build, new_model, snapshot

import frugal_opt


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


every_copy = pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        through_torch_save,
        lambda model: torch.optim.swa_utils.AveragedModel(model).module,
    ],
    ids=["deepcopy", "pickle", "torch.save", "AveragedModel"],
)


def assert_is_ordinary(twin, optimizer):
    before = snapshot(optimizer)
    twin.loss().backward()
    assert all(param.grad is not None for param in twin.parameters())
    assert_same([param.detach() for param in twin.parameters()], before["weights"])
    assert_same(snapshot(optimizer), before)


@every_copy
@pytest.mark.parametrize("removed", [False, True])
def test_a_copied_handle_is_a_removed_one(duplicate, removed):
    model = new_model()
    optimizer = build("LeanAdamW", model)
    model.handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    model.loss().backward()
    optimizer.step()
    if removed:
        model.handle.remove()

    twin = duplicate(duplicate(model))
    assert (twin.handle.grad_norm, twin.handle.skipped) == (model.handle.grad_norm, 0)
    with twin.handle.accumulate(False):
        assert_is_ordinary(twin, optimizer)
    twin.handle.remove()
    model.loss().backward()
    assert (model.head.weight.grad is not None) == removed
    frugal_opt.step_in_backward(build("LeanAdamW", twin)).remove()


@pytest.mark.filterwarnings("error")
@every_copy
def test_a_copy_made_under_profile(duplicate):
    model = new_model()
    optimizer = build("AdamSN", model)
    with frugal_opt.profile(model, optimizer, quiet=True) as model.report:
        model.loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_is_ordinary(duplicate(model), optimizer)
    assert duplicate(model).report.peak_bytes == model.report.peak_bytes > 0
    assert not any(param._backward_hooks or param._post_accumulate_grad_hooks for param in model.parameters())


def test_lightnings_next_call_replaces_the_handle_but_one_call_cannot_make_two():
    model, optimizers = new_model(), []

    def configure_optimizers(count):
        for _ in range(count):
            optimizers.append(build("LeanAdamW", model))
            frugal_opt.step_in_backward(optimizers[-1])

    configure_optimizers(1)
    configure_optimizers(1)
    model.loss().backward()
    assert [bool(optimizer.state) for optimizer in optimizers] == [False, True]
    with pytest.raises(RuntimeError, match="already on"):
        configure_optimizers(2)
