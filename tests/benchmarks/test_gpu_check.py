"""The GPU check's bookkeeping, with stand-ins for its parts."""

import json
import time

import pytest
import torch

from benchmarks import gpu_check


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


def test_processes_share_one_log_and_the_worst_outcome_counts(tmp_path):
    log, far = tmp_path / "log", time.monotonic() + 60
    assert gpu_check.run_together([["-Sc", "print('one')"], ["-Sc", "raise SystemExit('two')"]], log, far) == "failed"
    assert log.read_text().startswith("one\n") and "two" in log.read_text()
    assert gpu_check.run_together([["-Sc", "import time; time.sleep(60)"]], log, time.monotonic()) == "out of time"
