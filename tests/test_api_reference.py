"""`help()` explains every argument, and docs/api.md says what the docstrings say."""

import inspect
import re
import subprocess
import sys

import pytest
import torch

import frugal_opt
from docs import make_api
from frugal_opt.backward.handle import BackwardHandle
from frugal_opt.optimizer.option_help import MEANINGS
from frugal_opt.options import ALLOWED, CommonOptions
from frugal_opt.presets import CLASSES

PUBLIC = {name: getattr(frugal_opt, name) for name in frugal_opt.__all__} | {
    f"{cls.__name__}.{name}": getattr(member, "fget", member)
    for cls in (frugal_opt.PartitionedOptimizer, BackwardHandle)
    for name, member in vars(cls).items()
    if not name.startswith("_") and name != "state_dict"  # which is torch's
}


def test_the_page_is_up_to_date():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "Run python docs/make_api.py"


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_has_an_entry(name):
    arguments = [each for each in inspect.signature(PUBLIC[name]).parameters if each != "self"]
    if name in CLASSES:
        arguments[-1:] = CommonOptions.__annotations__
    explained = [each.lstrip("*") for each, text in make_api.arguments_of(PUBLIC[name]).items() if text.strip()]
    assert explained == arguments, "An option's meaning goes in frugal_opt/optimizer/option_help.py"


@pytest.mark.parametrize("name", CLASSES)
def test_an_options_entry_names_each_of_its_choices(name):
    cls = CLASSES[name]
    entries, allowed = make_api.arguments_of(cls), ALLOWED | cls._allowed
    missing = [
        (option, choice)
        for option in cls([torch.zeros(1)]).defaults
        for choice in re.findall(r"'(\w+)'", allowed[option].description)
        if f'"{choice}"' not in entries[option]
    ]
    assert missing == []


def test_no_meaning_outlives_its_option():
    assert set(MEANINGS) == {option for cls in CLASSES.values() for option in make_api.arguments_of(cls)}


def test_a_users_subclass_keeps_its_docstring():
    class Mine(frugal_opt.LeanAdamW):
        """Mine."""

    assert Mine.__doc__ == "Mine."


@pytest.mark.slow  # torch has no compiled files for this level
def test_it_trains_without_docstrings():
    program = """
import torch, frugal_opt
model = torch.nn.Linear(32, 32)
optimizer = frugal_opt.LeanAdamW(model)
model(torch.ones(32)).sum().backward()
optimizer.step()
print(frugal_opt.LeanAdamW.__doc__, len(optimizer.state))
"""
    assert subprocess.check_output([sys.executable, "-B", "-OO", "-c", program], text=True).split() == ["None", "2"]
