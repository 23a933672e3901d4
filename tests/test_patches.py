"""The table of patches fits the installed libraries, and none outlives its use."""

import gc
import importlib
import pickle

import pytest
import torch
from core.support import build, new_model, train

import frugal_opt
from frugal_opt.compat import patches


@pytest.mark.parametrize("name", patches.TARGETS)
def test_every_target_exists(name):
    target = patches.TARGETS[name]
    pytest.importorskip(target.module.partition(".")[0])
    importlib.import_module(target.module)
    assert patches.exists(name)


def patched():
    """The names of the targets that hold a function of ours."""

    def is_ours(name):
        found = getattr(patches.owner_of(name), patches.TARGETS[name].path.rpartition(".")[2], None)
        found = found.__closure__[0].cell_contents if name.startswith("clip_") else found
        return getattr(found, "__globals__", None) is vars(patches)

    return set(filter(is_ours, patches.TARGETS))


@pytest.fixture(autouse=True)
def no_earlier_optimizer():
    gc.unfreeze()
    gc.collect()


def test_torch_is_as_it_was_once_the_last_handle_is_removed():
    before, optimizers = patched(), [build("LeanAdamW", new_model()) for _ in range(2)]
    first, second = map(frugal_opt.step_in_backward, optimizers)
    first.remove()
    assert {"scale", "clip_norm", "non_reentrant"} <= patched()
    second.remove()
    assert patched() == before


def test_two_patches_of_one_function_may_end_in_the_order_that_they_began():
    before, handle = patched(), frugal_opt.step_in_backward(optimizer := build("LeanAdamW", new_model()))
    frugal_opt.BAdam(frozen := new_model(), freeze_inactive=True)
    handle.remove()
    frugal_opt.unfreeze(frozen)
    assert patched() == before and optimizer.backward_handle is None


def test_a_patch_under_another_librarys_serves_the_next_handle(monkeypatch):
    optimizer, scale = build("LeanAdamW", model := new_model()), torch.amp.GradScaler.scale
    handle = frugal_opt.step_in_backward(optimizer)
    with monkeypatch.context() as later:
        later.setattr(torch.amp.GradScaler, "scale", lambda *args, ours=torch.amp.GradScaler.scale: ours(*args))
        handle.remove()
        handle = frugal_opt.step_in_backward(optimizer)
        torch.amp.GradScaler("cpu").scale(model.loss()).backward()
        optimizer.step()
    handle.remove()
    assert handle.grad_norm < 100 and torch.amp.GradScaler.scale is scale


@pytest.mark.parametrize(
    "arguments", [{"clip": "norm"}, {"micro_batches": 2}, {"model": "a name"}, {"max_grad_norm": 1.0}], ids=str
)
def test_a_call_that_raises_leaves_nothing_installed(arguments):
    before, optimizer = patched(), build("LeanMuon", model := new_model())
    optimizer.param_groups[0]["last_grad_norm"] = "damaged" if "max_grad_norm" in arguments else None
    with pytest.raises((ValueError, TypeError)):
        frugal_opt.step_in_backward(optimizer, **arguments)
    model.loss().backward()
    assert all(param.grad is not None for param in model.parameters())
    assert optimizer.backward_handle is None and patched() == before


def test_a_constructor_that_raises_leaves_nothing_frozen():
    with pytest.raises(ValueError, match="clip"):
        frugal_opt.BAdam(model := new_model(), freeze_inactive=True, step_in_backward={"clip": "norm"})
    assert all(param.requires_grad for param in model.parameters())


def test_torchs_loading_is_patched_only_from_a_state_dict_to_the_next_step():
    importlib.import_module("torch.distributed.checkpoint.state_dict")
    before, optimizer = patched(), train(build("LeanAdamW", new_model()), 1)
    assert patched() == before
    optimizer.state_dict()
    assert "dcp_plan" in patched()
    train(optimizer, 2, 1)
    assert patched() == before
    optimizer.state_dict()
    del optimizer
    gc.collect()
    assert patched() == before


def test_ddp_is_watched_only_while_blocks_are_frozen_also_in_an_unpickled_run():
    stored = pickle.dumps((model := new_model(), frugal_opt.BAdam(model, freeze_inactive=True)))
    frugal_opt.unfreeze(model)
    assert "ddp_forward" not in patched()
    run = pickle.loads(stored)
    assert "ddp_forward" in patched()
    del run
    gc.collect()
    assert "ddp_forward" not in patched()
