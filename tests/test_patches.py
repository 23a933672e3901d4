"""The table of patches fits the installed libraries, and each patch can be undone."""

import importlib

import pytest
import torch

from frugal_opt.foreign import patches


@pytest.mark.parametrize("name", patches.TARGETS)
def test_every_target_exists(name):
    target = patches.TARGETS[name]
    pytest.importorskip(target.module.partition(".")[0])
    importlib.import_module(target.module)
    assert hasattr(patches.owner_of(name), target.path.rpartition(".")[2])


def test_a_patch_of_one_instance_leaves_no_trace():
    patched, other = torch.nn.Identity(), torch.nn.Identity()
    undo = patches.wrap("module_zero_grad", lambda original: original.__self__, patched)
    assert (patched.zero_grad(), other.zero_grad()) == (patched, None)
    assert undo() and "zero_grad" not in vars(patched)


def test_a_patch_under_a_later_one_waits_for_it():
    original = torch.amp.GradScaler.scale
    first, second = (patches.wrap("scale", lambda scale, *args: scale(*args)) for _ in range(2))
    assert [first(), second(), first()] == [False, True, True]
    assert torch.amp.GradScaler.scale is original
