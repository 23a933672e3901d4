"""The recipes as commands of `frugal-opt`. tests/test_packaging.py runs them from a wheel."""

import sys

import pytest
from recipe_helpers import flags, metrics

from frugal_opt.cli import main


@pytest.fixture(autouse=True)
def _keep_the_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.usefixtures("no_plots")
def test_the_command_trains_as_the_script_does(micro, unbroken, tmp_path):
    assert main(["pretrain", *flags(micro | {"out": tmp_path})]) == 0
    assert metrics(tmp_path) == metrics(unbroken("AdamW"))


@pytest.mark.parametrize("command", ["pretrain", "finetune"])
def test_the_help_names_the_command_and_no_script(command, capsys):
    for arguments in (["--help"], [command, "--help"]):
        with pytest.raises(SystemExit):
            main(arguments)
        text = capsys.readouterr().out
        assert command in text and "recipes/" not in text
    assert text.startswith(f"usage: frugal-opt {command} [flags]")
    assert main([command, "--stpes", "3"]) == 2


def test_a_missing_library_names_the_extra(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "finetune", raising=False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["finetune"]) == 2
    assert "pip install 'frugal-opt[recipes]'" in capsys.readouterr().err
