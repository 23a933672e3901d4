"""The GPU check's bookkeeping, with stand-ins for its parts."""

import json
import time

import pytest
import torch

from benchmarks import gpu_check, step_time
from benchmarks.step_timing import shapes


@pytest.fixture(autouse=True)
def a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_results_are_saved_after_each_part_and_a_failure_is_reported(tmp_path, monkeypatch):
    seen = []

    def run_tests(part, log, scratch, deadline):
        seen.append(json.loads((tmp_path / "summary.json").read_text())["outcomes"])
        return "passed" if part.keywords == gpu_check.REPEATS else "failed"

    monkeypatch.setattr(gpu_check, "run_tests", run_tests)
    assert gpu_check.main(["--out", str(tmp_path), "--parts", "repeats", "tests"]) == 1
    assert seen == [{"repeats": "not reached", "tests": "not reached"}, {"repeats": "passed", "tests": "not reached"}]
    assert "failed" in (tmp_path / "report.md").read_text()


@pytest.mark.needs_torch("2.9", "torch.optim.Muon")
def test_the_muon_part_times_the_pair_and_sees_another_backend(tmp_path, monkeypatch):
    def in_this_process(commands, log, deadline):
        ((_, _, _, *flags),) = commands
        return "failed" if step_time.main([*flags, "--seconds", "0"]) else "passed"

    monkeypatch.setattr(gpu_check, "run_together", in_this_process)
    monkeypatch.setitem(shapes.SHAPES, "small", (32, 40, 1, 50))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome, results = gpu_check.run_timing(gpu_check.PARTS["muon"], "small", tmp_path / "log", tmp_path, 0)
    assert outcome == "did not use the Triton kernels"
    assert [name for name, record in results["runs"][0]["optimizers"].items() if "step" in record] == [
        "Muon",
        "LeanMuon",
    ]


def test_processes_share_one_log_and_the_worst_outcome_counts(tmp_path):
    log, far = tmp_path / "log", time.monotonic() + 60
    assert gpu_check.run_together([["-Sc", "print('one')"], ["-Sc", "raise SystemExit('two')"]], log, far) == "failed"
    assert log.read_text().startswith("one\n") and "two" in log.read_text()
    assert gpu_check.run_together([["-Sc", "import time; time.sleep(60)"]], log, time.monotonic()) == "out of time"
