"""Runs that earlier releases stopped after two of four steps, and their token caches, go on."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from recipe_helpers import metrics

from finetune import finetune
from pretrain_llama import pretrain

pytestmark = pytest.mark.usefixtures("no_plots", "no_estimate")
HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path):
    def folder(name):
        shutil.copytree(HERE / "stored_inputs", tmp_path / "inputs")
        shutil.copytree((HERE / name).parent, (tmp_path / name).parent)
        path = tmp_path / name / "settings.json"
        path.write_text(path.read_text().replace("/tmp/sample", tmp_path.as_posix()))
        return path.parent

    return folder


# The losses are those at which the release's own unbroken run ended.
@pytest.mark.parametrize(("name", "loss"), [("format_1/labelled", 0.51101005), ("format_2/chats", 5.49993420)])
def test_fine_tuning_ends_as_it_would_have(stored, name, loss, capsys):
    assert finetune(stored(name), resume=True)["validation"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert "Note" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["format_1/text", "format_2/lora"])
def test_data_that_is_now_read_otherwise_is_trained_on_as_it_is_read_now(stored, name, capsys):
    """The text has blank lines. The chats have copies, a field that is not known, and a row with no reply."""
    summary = finetune(out := stored(name), resume=True)
    assert "Resuming at step 2 of 4" in (printed := capsys.readouterr().out) and "are not those that" in printed
    assert [row["step"] for row in metrics(out) if "loss" in row] == [3, 4] and summary["status"] == "finished"
    transformers.AutoModelForCausalLM.from_pretrained(out / "model")


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_pre_training_ends_as_it_would_have(stored, tmp_path, keeps_cache):
    out = stored("format_2/run")
    (tmp_path / "inputs" / "text.txt").unlink() if keeps_cache else shutil.rmtree(out.with_name("cache"))
    (summary,) = pretrain(out, resume=True)
    assert summary["validation_loss"] == pytest.approx(5.46425247, rel=1e-5)
    assert json.loads((out / "settings.json").read_text())["format_version"] == 2
