import json
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from recipe_helpers import LEAN, assert_same_run, flags, metrics, run_until_killed
from safetensors import SafetensorError

from common.precision import LossScaler
from common.run_folder import RunFolder
from pretrain_llama import main, pretrain
from pretraining.processes import run_in_processes

pytestmark = pytest.mark.usefixtures("no_plots")
STORED = Path(__file__).parent / "format_1"


def resume(folder, *more):
    return main(["--resume", "--out", str(folder), *map(str, more)])


@pytest.mark.parametrize(
    ("spec", "number", "step"),
    [
        ("AdamW", signal.SIGINT, 1),
        (LEAN, signal.SIGTERM, 5),
        ("BAdam:update_gap=2", signal.SIGINT, 4),
        pytest.param("LeanMuon", signal.SIGTERM, 3, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_the_step_in_progress(micro, unbroken, stop, tmp_path, capsys, spec, number, step):
    stop(micro | {"optimizer": spec, "out": tmp_path}, step, number)
    assert f"--resume --out {tmp_path}" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{step:08d}"]
    assert resume(tmp_path) == 0
    assert f"resuming after step {step}" in capsys.readouterr().out
    assert_same_run(tmp_path, unbroken(spec))


@pytest.mark.parametrize("step", [1, 5], ids=["before any state", "later"])
def test_the_float16_loss_scale_is_resumed(micro, stop, tmp_path, monkeypatch, step):
    # Start so high that the first steps overflow and lower it.
    monkeypatch.setattr("pretraining.loop.LossScaler", lambda *a, **k: LossScaler(*a, **k, init_scale=2.0**22))
    settings = micro | {"mixed_precision": "float16"}
    pretrain(tmp_path / "whole", **settings)
    stop(settings | {"out": tmp_path / "run"}, step)
    assert resume(tmp_path / "run") == 0
    assert metrics(tmp_path / "run")[1]["grad_norm"] is None
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize(
    ("target", "call"),
    [
        pytest.param("corpus.token_cache.hash_file", 1, id="while tokenizing", marks=pytest.mark.slow),
        pytest.param(
            "pretraining.loop.Loop.training_step", 2, id="before the first checkpoint", marks=pytest.mark.slow
        ),
        pytest.param("torch.distributed.checkpoint.save", 2, id="during a save"),
        pytest.param("pretraining.loop.Loop.training_step", 9, id="between checkpoints", marks=pytest.mark.slow),
        pytest.param("pretrain_llama.export_model", 1, id="before the summary", marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_resumes_to_the_same_result(micro, unbroken, tmp_path, target, call):
    settings = micro | {"optimizer": LEAN, "out": tmp_path / "run", "cache_dir": tmp_path / "cache"}
    settings["checkpoint_every"] = 3
    (error,) = run_in_processes(run_until_killed, [(flags(settings), target, call)], jobs=1)
    assert "code -9" in error
    with (tmp_path / "run" / "metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')
    assert resume(tmp_path / "run") == 0
    assert_same_run(tmp_path / "run", unbroken(LEAN))


def test_a_full_disk_keeps_the_older_checkpoint(micro, unbroken, stop, tmp_path, monkeypatch, capsys):
    def fail(writer, plan, planner):
        Path(writer.path, "__0_0.distcp").write_bytes(b"half")
        raise OSError("No space left on device")

    stop(micro | {"out": tmp_path}, 4)
    with monkeypatch.context() as patch:
        patch.setattr(dcp.FileSystemWriter, "write_data", fail)
        assert resume(tmp_path) == 2
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004"]
    assert resume(tmp_path) == 0
    assert_same_run(tmp_path, unbroken("AdamW"))


@pytest.mark.parametrize(
    ("target", "error", "place"),
    [
        ("corpus.token_cache._encode", OSError, "cache"),
        ("transformers.LlamaForCausalLM.save_pretrained", SafetensorError, "run/model"),
    ],
)
def test_a_full_disk_is_named_wherever_it_is_met(micro, unbroken, tmp_path, monkeypatch, capsys, target, error, place):
    command = flags(micro | {"out": tmp_path / "run", "cache_dir": tmp_path / "cache"})
    with monkeypatch.context() as patch:
        patch.setattr(target, Mock(side_effect=error("No space left on device")))
        assert main(command) == 2
    assert f"Cannot write {tmp_path / place}" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert_same_run(tmp_path / "run", unbroken("AdamW"))


def test_weights_whose_content_has_changed_are_not_resumed(micro, stop, tmp_path, capsys):
    stop(micro | {"out": tmp_path}, 2)
    (path,) = tmp_path.glob("checkpoints/*/*.distcp")
    content, weight = path.read_bytes(), torch.ones(1).numpy().tobytes()[2:]
    path.write_bytes(content.replace(weight, bytes(2), 1))
    assert resume(tmp_path) == 2
    assert f"{path.name} is damaged (its content is not what was saved)" in capsys.readouterr().err


def test_the_whole_command_with_resume_starts_continues_and_then_does_nothing(micro, unbroken, stop, tmp_path):
    settings = micro | {"out": tmp_path / "run", "resume": True}
    stop(settings, 4)
    assert main(flags(settings | {"checkpoint_every": 1})) == 0
    summary = (tmp_path / "run" / "summary.json").read_bytes()
    assert main(flags(settings)) == 0
    assert (tmp_path / "run" / "summary.json").read_bytes() == summary
    assert_same_run(tmp_path / "run", unbroken("AdamW"))


def test_a_run_that_has_ended_needs_neither_its_text_nor_its_tokens(micro, tmp_path):
    settings = micro | {"data": shutil.copy(micro["data"], tmp_path), "cache_dir": tmp_path / "cache", "steps": 1}
    summaries = pretrain(tmp_path / "run", **settings)
    shutil.rmtree(settings["cache_dir"])
    Path(settings["data"]).unlink()
    assert pretrain(tmp_path / "run", resume=True, **settings) == summaries
    assert not settings["cache_dir"].exists()


def test_a_change_on_resuming_is_noted_and_not_stored(micro, stop, tmp_path, capsys):
    stop(micro | {"out": (out := tmp_path / "run"), "micro_steps": True, "optimizer": LEAN}, 2)
    before = (out / "settings.json").read_text()
    assert resume(out, "--grad-accumulation", 2, "--cache-dir", tmp_path / "empty") == 0
    assert "with --micro-steps other passes give other updates" in capsys.readouterr().out
    assert (out / "settings.json").read_text() == before


def test_none_for_a_default_keeps_what_the_run_chose(micro, stop, tmp_path):
    stop(micro | {"out": tmp_path}, 2)
    (summary,) = pretrain(tmp_path, resume=True, device=None, threads=None, vocab_size=None)
    assert (summary["device"], summary["threads"]) == ("cpu", 1)


def test_a_log_that_ends_in_mid_line_loses_only_that_line(micro, stop, tmp_path):
    stop(micro | {"out": tmp_path}, 2)
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-9])
    assert resume(tmp_path) == 0
    assert [row["step"] for row in metrics(tmp_path)] == [0, 1, *range(3, 10)]


def test_conflicting_settings_are_refused_by_name(unbroken, capsys):
    assert resume(unbroken("AdamW"), "--lr", 0.002, "--steps", 9, "--optimizer", "GaLore") == 2
    error = capsys.readouterr().err
    assert "--lr 0.002 (the run has 0.01)" in error and "--optimizer GaLore (the run has AdamW)" in error
    assert "--steps" not in error


def test_a_change_of_backend_is_noted(tmp_path, capsys):
    for backend, is_noted in (("cpu", False), ("cpu", False), ("torch", True)):
        RunFolder(tmp_path).write_description(backend)
        assert ("has changed" in capsys.readouterr().out) == is_noted


def test_there_must_be_something_to_resume(tmp_path, capsys):
    assert (main(["--resume"]), resume(tmp_path / "typo")) == (2, 2)
    assert "no run to resume" in capsys.readouterr().err
    assert not (tmp_path / "typo").exists()


def test_a_lost_cache_is_rebuilt_and_changed_text_is_refused(micro, unbroken, stop, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = Path(shutil.copy(micro["data"], tmp_path))
    stop(micro | {"out": "run", "data": text.name, "cache_dir": "cache"}, 4)
    monkeypatch.chdir("run")
    shutil.rmtree(tmp_path / "cache")
    text.write_text(text.read_text() + "More.")
    assert resume(".") == 2
    assert "has changed since the run began" in capsys.readouterr().err
    shutil.copy(micro["data"], text)
    assert resume(".") == 0
    assert_same_run(tmp_path / "run", unbroken("AdamW"))


@pytest.fixture
def stored(tmp_path):
    """A stopped run and its token cache, as format 1 wrote them."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return lambda: resume(tmp_path / "run", "--cache-dir", tmp_path / "cache")


def test_a_run_of_format_1_resumes(stored, tmp_path):
    assert stored() == 0
    expected = json.loads((STORED / "unbroken_losses.json").read_text())
    assert [row["loss"] for row in metrics(tmp_path / "run")[1:]] == pytest.approx(expected, rel=1e-4)


def test_a_newer_format_is_refused(stored, tmp_path, capsys):
    path = tmp_path / "run" / "settings.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 4'))
    assert stored() == 2
    assert "format version 4" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "progress.json"])
def test_a_damaged_checkpoint_is_named_and_the_log_is_kept(stored, tmp_path, capsys, name):
    (path,) = tmp_path.glob(f"run/checkpoints/*/{name}")
    path.write_bytes(path.read_bytes()[:100])
    assert stored() == 2
    assert str(path.parent) in capsys.readouterr().err
    assert metrics(tmp_path / "run") == metrics(STORED / "run")
