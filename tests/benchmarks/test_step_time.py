"""The step benchmark's bookkeeping. No test here depends on how long anything takes."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks import step_time
from benchmarks.step_timing import contenders
from frugal_opt.reports.estimate.models import Shapes


@pytest.fixture
def timed(tmp_path, monkeypatch):
    def run(*names, dtype="float32"):
        path = tmp_path / "a folder" / "results.json"
        flags = ["--seconds", "0", "--shapes", "small", "--dtype", dtype, "--json", str(path)]
        step_time.main([*flags, "--optimizers", *names])
        return json.loads(path.read_bytes())["optimizers"]

    monkeypatch.setitem(step_time.SHAPES, "small", Shapes(32, 40, 2, 1, vocab_size=50))
    return run


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ours_are_timed_on_their_kernels(timed, dtype):
    records = timed(*contenders.OURS, dtype=dtype)
    assert all(record["average_ms"] > 0 and record["backends"] == ["cpu"] for record in records.values())
    assert [records[name].get("gap") for name in ("LeanAdamW", "GaLore", "BAdam", "AdamSN")] == [10, 200, 50, None]


@pytest.mark.slow
@pytest.mark.parametrize("name", contenders.PEERS)
def test_a_peer_runs_if_it_is_installed(timed, name):
    record = timed(name)[name]
    assert "average_ms" in record or record["skipped"].startswith(("No module named", "module 'torch.optim' has no"))


def test_refreshes_are_timed_apart_and_averaged_over_the_gap(timed, monkeypatch):
    monkeypatch.setattr(torch.linalg, "eigh", eigh := mock.Mock(wraps=torch.linalg.eigh))
    monkeypatch.setattr("time.perf_counter", lambda: eigh.call_count)  # only a decomposition takes time
    record = timed("AdamSNSM")["AdamSNSM"]
    assert record["step"]["ms"] == 0 < record["average_ms"] == record["refresh_step"]["ms"] / 200


def test_a_peer_that_is_not_installed_is_skipped(timed, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "galore_torch", None)
    records = timed("galore-torch", "AdamSN")
    assert records["galore-torch"]["skipped"] in capsys.readouterr().out and records["AdamSN"]["average_ms"] > 0


def test_the_page_shows_the_stored_results():
    assert step_time.page_text() == step_time.PAGE.read_text("utf-8"), "run benchmarks/step_time.py --update-docs"


def test_it_runs_from_any_folder_with_the_package_not_installed(tmp_path):
    # Without `site`, no .pth file is read, and so no editable install is seen.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    start = f"import runpy, sys; sys.path += {libraries}; runpy.run_path({step_time.__file__!r}, run_name='__main__')"
    arguments = ["--shapes", "llama-tiny", "--seconds", "0", "--optimizers", "AdamSN"]
    assert "| AdamSN" in subprocess.check_output([sys.executable, "-ISc", start, *arguments], cwd=tmp_path, text=True)
