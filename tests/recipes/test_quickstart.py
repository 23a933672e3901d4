import re

import pytest
from matplotlib.image import imread

import quickstart
from benchmarks.sweeps import command, search, studies
from benchmarks.sweeps.runs import Results
from common.optimizer_spec import parse_spec


def test_the_rates_are_those_that_the_search_found():
    results = Results(command.RESULTS / "pretraining.jsonl")
    one_rate, tuned = search.advance(studies.tuning(results, *studies.SETTINGS["Standard library"]), results)[1]
    adamw, lean = (parse_spec(spec)[1] for spec in quickstart._QUALITY_RUNS.values())
    assert (adamw["lr"], list(adamw["betas"])) == (tuned.lr, tuned.options["betas"])
    assert adamw["lr"] * adamw["embedding_lr_scale"] == pytest.approx(tuned.options["ends_lr"], rel=0.01)
    assert lean == {"lr": one_rate.lr}
    assert quickstart.QUALITY["steps"] == tuned.setting.steps


def test_it_writes_a_whole_page_and_leaves_no_large_run(micro, tmp_path, monkeypatch, capsys):
    settings = {name: value for name, value in micro.items() if name != "optimizer"} | {"steps": 2}
    for name in ("MEMORY", "QUALITY"):
        monkeypatch.setattr(quickstart, name, settings)
    monkeypatch.setattr("pretraining.comparison.run_in_processes", lambda run, calls, _: [run(*c, 0) for c in calls])
    out = tmp_path / "out"
    assert quickstart.main(["--out", str(out)]) == 0
    page, printed = (out / "index.html").read_text(), capsys.readouterr().out
    assert all(imread(out / image).std() > 0.05 for image in re.findall(r'src="(.*?)"', page))
    assert all(label in printed for label in (*quickstart._MEMORY_RUNS, *quickstart._QUALITY_RUNS))
    assert {path.name for path in out.iterdir()} == {"index.html", "memory.html", "peaks.png", "perplexity"}

    assert quickstart.main(["--out", str(out)]) == 2
    assert "not empty" in capsys.readouterr().err
