"""Each part of the GPU check at a toy size, so that none can fail on a typo."""

import itertools
import json
import math
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.on_gpu import Run
from frugal_opt.backends import proof

BARE = """
import runpy, sys
sys.modules.update(dict.fromkeys("accelerate datasets bitsandbytes kernels peft psutil sklearn joblib pytest".split()))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def rows_in(path):
    return {name: part["rows"] for name, part in json.loads(path.read_text())["parts"].items()}


@pytest.mark.needs_torch("2.9", "torch.optim.Muon")
def test_every_part_runs_on_a_cpu_with_only_torch_and_transformers(tmp_path):
    flags, hidden = ["--toy", "--json", "results.json"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", BARE, gpu_check.__file__, *flags], cwd=tmp_path, env=hidden, check=True)
    rows = rows_in(tmp_path / "results.json")
    assert {name: len(part) for name, part in rows.items()} == {"preset": 4, "steps-1b": 6, "steps-8b": 6}
    assert all(row["Estimate, GB"] > 0 < row["Tokens a second"] for row in rows["preset"])
    refreshed = [row[""] for row in rows["steps-1b"] if "A refresh adds, ms" in row]
    assert refreshed == ["LeanAdamW", "LeanAdamW in backward"]
    assert [row[""] for row in rows["steps-1b"] if "Step, ms" in row] == [
        "AdamW-fused",
        "LeanAdamW",
        "Muon",
        "LeanMuon",
    ]


def test_on_a_card_peaks_are_measured_and_a_failure_costs_only_its_row(cuda, tmp_path, monkeypatch, capsys):
    cuda("sm_75")
    flags = ["--toy", "--json", str(tmp_path / "results.json"), "--parts"]
    assert gpu_check.main([*flags, "preset"]) == 0

    def too_large(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim, "AdamW", too_large)
    assert gpu_check.main([*flags, "steps-1b"]) == 1
    rows = rows_in(tmp_path / "results.json")
    assert all(row["Peak, GB"] > 0 and row["Backends"] == "triton" for row in rows["preset"])
    assert [row.get("Failure") for row in rows["steps-1b"][:3]] == ["out of memory", None, None]
    assert "Stand-in sm_75" in capsys.readouterr().out


def test_a_kernel_that_is_wrong_fails_its_row(fresh_verdicts, monkeypatch):
    monkeypatch.setattr(proof, "error_of", lambda *_: 2)
    with pytest.warns(RuntimeWarning, match="does not compute"):
        _, row = itertools.islice(gpu_check.PARTS["steps-1b"](Run(torch.device("cpu"), True, math.inf)), 2)
    assert (row[""], row["Backends"], row["Failure"]) == ("LeanAdamW", "torch", "a kernel is not used")


@pytest.mark.parametrize(("flags", "message"), [([], "The manual's results"), (["--json", __file__], "Cannot keep")])
def test_toy_results_overwrite_nothing(flags, message, capsys):
    with pytest.raises(SystemExit):
        gpu_check.main(["--toy", *flags])
    assert message in capsys.readouterr().err


def test_the_page_shows_the_stored_results():
    assert gpu_check.filled_page() == gpu_check.PAGE.read_text("utf-8")
