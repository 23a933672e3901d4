"""A program written against a release, and what it pickled, go on working. `surface.py` wrote the stored files."""

import importlib
import inspect
import json
import pickle
from pathlib import Path

import pytest
import torch

import frugal_opt
from frugal_opt.optimizer.versions import ADDED_OPTIONS
from tests.released import surface

RELEASE = Path(__file__).parent / "0.1.0"
RELEASED = json.loads((RELEASE / "surface.json").read_text())
WEIGHTS = torch.load(RELEASE / "weights.pt", weights_only=True)
PICKLES = pickle.loads((RELEASE / "optimizers.pickle").read_bytes())
# The weights and pickles are of format version 1, since when LeanAdamW's rule has been corrected.
UNCHANGED = [case for case in WEIGHTS if not case.startswith("LeanAdamW")]
# These mean what they did. None tells them from a value that was given, which `optim_args` must not contradict.
NEW_DEFAULTS = {"configure_trainer": {"step_in_backward": "None", "clip": "None"}}
NEW_DEFAULTS |= {"LeanMuon": {"update_rms": "'auto'"}}  # 0.25, but for the first steps of a fine-tune
REQUIRED = str(inspect.Parameter.empty)


@pytest.fixture(scope="module")
def today():
    return surface.python_surface()


def assert_takes_the_same_calls(released, current):
    """A parameter may have become optional, and none may have become required."""
    required = {name for name, _, default in released if default == REQUIRED}
    current = [[name, kind, REQUIRED if name in required else default] for name, kind, default in current]
    positional = [each for each in released if each[1].startswith("POSITIONAL")]
    assert current[: len(positional)] == positional
    assert [each for each in released if each not in current] == []
    assert {name for name, _, default in current if default == REQUIRED} == required


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_signatures(name, today):
    new = NEW_DEFAULTS.get(name, {})
    released = [[each, kind, new.get(each, default)] for each, kind, default in RELEASED["signatures"][name]]
    assert_takes_the_same_calls(released, today["signatures"][name])


@pytest.mark.parametrize("name", RELEASED["modules"])
def test_a_class_keeps_its_path_and_its_options(name, today):
    assert getattr(importlib.import_module(RELEASED["modules"][name]), name) is getattr(frugal_opt, name)
    assert (RELEASED["defaults"][name] | NEW_DEFAULTS.get(name, {})).items() <= today["defaults"][name].items()


@pytest.mark.parametrize("name", RELEASED["modules"])
def test_an_old_checkpoint_has_a_value_for_each_new_option(name, today):
    assert today["defaults"][name].keys() - RELEASED["defaults"][name].keys() <= ADDED_OPTIONS.keys()


@pytest.mark.parametrize("name", RELEASED["members"])
def test_what_a_function_returns_keeps_its_members(name, today):
    for member, signature in RELEASED["members"][name].items():
        assert_takes_the_same_calls(signature or [], today["members"][name][member] or [])


@pytest.mark.parametrize("script", surface.SCRIPTS)
def test_flags(script):
    flags = surface.flags_of(script)
    for name, released in RELEASED["flags"][script].items():
        is_now_optional = released["nargs"] is None and flags[name]["nargs"] == "?"
        assert flags[name]["nargs"] == released["nargs"] or is_now_optional, name
        assert not flags[name]["choices"] or set(released["choices"]) <= set(flags[name]["choices"]), name


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("case", UNCHANGED)
def test_weights_on_fixed_gradients(case, backend):
    optimizer = surface.start(case, backend=backend)
    torch.testing.assert_close(surface.go_on(optimizer, range(surface.STEPS)), WEIGHTS[case])


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickle_opens_and_goes_on(name):
    optimizer = pickle.loads(PICKLES[name])
    assert type(optimizer) is getattr(frugal_opt, name)
    weights = surface.go_on(optimizer, range(surface.PICKLED_AT, surface.STEPS))
    if name in UNCHANGED:
        torch.testing.assert_close(weights, WEIGHTS[name])
    else:
        assert weights.isfinite().all() and "column and subset guard" in frugal_opt.describe(optimizer)
