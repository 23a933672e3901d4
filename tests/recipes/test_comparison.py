import os
import signal
import subprocess
import sys
import time

import pytest
from matplotlib.image import imread
from recipe_helpers import (
    LEAN,
    SCRIPT,
    assert_same_run,
    flags,
    metrics,
    print_to_a_closed_pipe,
    strict_json,
    train_unless_adamw,
)

from common.plots import plot_loss
from common.run_folder import RunFolder
from pretrain_llama import main, pretrain
from pretraining.comparison import compare, folder_names, plot_comparison
from pretraining.preparation import open_run
from pretraining.processes import run_in_processes
from pretraining.summary import format_table


def test_a_crash_spares_the_other_runs_and_resume_completes_the_comparison(micro, unbroken, tmp_path, capsys):
    folder = RunFolder(tmp_path)
    with open_run(folder, micro | {"optimizer": ("AdamW", LEAN), "jobs": 2}, resume=False) as (plan, corpus):
        failed, finished = compare(train_unless_adamw, folder, plan, corpus)
    assert (failed["status"], finished["status"]) == ("failed", "finished")
    assert "AdamW failed: its process ended with code -9" in (tmp_path / "comparison.md").read_text()

    assert main(["--resume", "--out", str(tmp_path)]) == 0
    assert (tmp_path / "comparison.md").read_text() in capsys.readouterr().out
    adamw, lean = strict_json((tmp_path / "summary.json").read_text())["runs"]
    assert lean == finished
    assert lean["initial_perplexity"] == adamw["initial_perplexity"]
    assert lean["optimizer_state_bytes"] < adamw["optimizer_state_bytes"] / 4
    # Each holds its own weights, and none the hundreds of megabytes of the libraries or of this process.
    assert all(4 * run["parameters"] < run["peak_memory_bytes"] < 50e6 for run in (adamw, lean))
    assert_same_run(tmp_path / "AdamW", unbroken("AdamW"))
    assert_same_run(tmp_path / "LeanAdamW", unbroken(LEAN))
    for name in ("comparison.png", "AdamW/loss.png"):
        assert imread(tmp_path / name).std() > 0.05
    page = (tmp_path / "memory.html").read_text()
    assert "<summary>AdamW</summary>" in page and f"<summary>{LEAN}</summary>" in page
    assert pretrain(tmp_path, resume=True, cache_dir=tmp_path / "unused") == [adamw, lean]
    assert not (tmp_path / "unused").exists()
    # A member is a run in its own right.
    assert pretrain(tmp_path / "AdamW", resume=True)[0] | {"folder": "AdamW"} == adamw


@pytest.mark.slow
@pytest.mark.skipif("os.name != 'posix'")
@pytest.mark.parametrize(
    ("number", "to_group"),
    [(signal.SIGKILL, False), (signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGTERM, False)],
)
def test_the_script_stopped_in_mid_comparison(micro, tmp_path, no_plots, number, to_group):
    settings = micro | {"steps": 60, "eval_every": 0, "checkpoint_every": 10}
    command = [sys.executable, SCRIPT, *flags(settings | {"optimizer": (LEAN, "AdamW"), "jobs": 1, "out": "run"})]
    script = subprocess.Popen(
        command,
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores SIGINT
    )
    try:
        while not list(tmp_path.glob("run/LeanAdamW/checkpoints/step-*0")):
            assert script.poll() is None
            time.sleep(0.005)
        (os.killpg if to_group else os.kill)(script.pid, number)
        assert script.wait() == (-9 if number == signal.SIGKILL else 128 + number)
    finally:
        script.kill()
    with RunFolder(tmp_path / "run" / "LeanAdamW").locked():  # waits for the run's process to go
        assert not (tmp_path / "run" / "LeanAdamW" / "summary.json").exists()
    if number != signal.SIGKILL:
        last = metrics(tmp_path / "run" / "LeanAdamW")[-1]["step"]
        assert (tmp_path / "run" / "LeanAdamW" / "checkpoints" / f"step-{last:08d}").is_dir()

    assert main(["--resume", "--out", str(tmp_path / "run"), "--checkpoint-every", "0"]) == 0
    pretrain(tmp_path / "whole", **settings | {"optimizer": LEAN, "checkpoint_every": 0})
    assert_same_run(tmp_path / "run" / "LeanAdamW", tmp_path / "whole")


def test_a_compared_run_outlasts_the_reader_of_its_output():
    assert run_in_processes(print_to_a_closed_pipe, [()], jobs=1) == [None]


def test_one_class_at_two_rates_gets_two_folders():
    assert folder_names(("adamw:lr=1", "GaLore", "AdamW:lr=2")) == ["AdamW", "GaLore", "AdamW-2"]


def test_labels_stay_text_and_diverged_runs_are_drawn(unbroken, tmp_path):
    run = RunFolder(unbroken("AdamW"))
    odd = run.read_summary() | {"label": r"BAdam:blocks=$\nonsense$|<b>"}
    diverged = odd | {"status": "diverged", "reason": "why", "validation_perplexity": None}
    assert r"$\|\<b>" in format_table([odd]) and "| " + "diverged".rjust(10) in format_table([diverged])
    plot_loss(run.read_metrics(), "tokens", "validation_loss", diverged["label"], tmp_path / "loss.png")
    plot_comparison([(diverged, [])], tmp_path / "comparison.png")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["comparison.png", "loss.png"]
