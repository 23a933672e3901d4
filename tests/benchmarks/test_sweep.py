import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from sweep_stand_in import bowl

from benchmarks import sweep
from benchmarks.sweeps import ablations, command, search, studies, training
from benchmarks.sweeps.runner import run_all
from benchmarks.sweeps.runs import Results, Run, Setting
from pretrain_llama import pretrain
from pretraining.settings import Settings

MICRO = Setting(width=32, mlp=48, heads=2, layers=2, vocabulary=300, steps=6, batch_size=4, seq_len=16, eval_tokens=64)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    words = random.Random(0).choices(["a", "cat", "sees", "the", "moon", "and", "sings.\n"], k=4000)
    (path := tmp_path_factory.mktemp("sweep") / "text.txt").write_text(" ".join(words))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(path.parent))
        yield path


@pytest.fixture(scope="module")
def published():
    return Results(command.RESULTS / "pretraining.jsonl")


def found_by(study, results):
    missing, found = search.advance(study(results), results)
    assert not missing
    return found


def test_the_page_shows_the_kept_results_of_todays_defaults():
    page = sweep.PAGE.read_text()
    assert "Not measured" not in page
    assert page == sweep.filled_page(sweep.PAGE, lambda name: sweep.STUDIES[name].shown(command.RESULTS))


def test_every_grid_has_one_size_and_its_best_rate_inside(published):
    for grid, seeds in found_by(studies.comparison, published).values():
        assert len(grid) == studies.GRID_SIZE
        assert min(grid, key=published.perplexity) == seeds[0] not in (grid[0], grid[-1])
        assert [run.seed for run in seeds] == [0, 1, 2]


def test_a_run_is_the_recipes_run(text, tmp_path):
    run = Run(replace(MICRO, mixed_precision="no"), "LeanAdamW", 1e-2, seed=1)
    fields = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    (config := tmp_path / "model.json").write_text(json.dumps(fields | {"vocab_size": 300}))
    shared = {name: getattr(MICRO, name) for name in ("steps", "batch_size", "seq_len", "eval_tokens")}
    (summary,) = pretrain(tmp_path / "run", model=config, data=text, lr=1e-2, seed=1, device="cpu", **shared)
    record = training.train(run, text, compiled=False)
    assert record["perplexity"] == pytest.approx(summary["validation_perplexity"], rel=1e-4)
    assert record["state_bytes"] == summary["optimizer_state_bytes"]


def test_every_published_kind_of_run_trains(text, published):
    runs = [studies.middle(entry.grid) for entry in found_by(studies.comparison, published).values()]
    runs += [run for run, _ in found_by(ablations.ablations, published).values()]
    if not hasattr(torch.optim, "Muon"):  # it came with torch 2.9
        runs = [run for run in runs if run.optimizer != "Muon"]
    for run in runs:
        record = training.train(replace(run, setting=replace(MICRO, steps=3)), text, compiled=False)
        assert record["perplexity"] < MICRO.vocabulary, run


@pytest.mark.parametrize("optimizer", ["AdamW", "LeanAdamW"])
def test_a_run_that_diverges_is_a_result_and_no_failure(text, optimizer):
    options = {"projection": "svd", "update_gap": 1} if optimizer == "LeanAdamW" else {}
    record = training.train(Run(MICRO, optimizer, 1e30, options), text, compiled=False)
    assert record["perplexity"] is None and record["curve"][-1][0] < MICRO.steps * MICRO.batch_size * MICRO.seq_len


@pytest.mark.slow
def test_the_script_finds_the_recipes_packages_from_any_folder(tmp_path):
    line = [sys.executable, sweep.__file__, "comparison", "--results", "."]
    assert "needs --novels" in subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stderr


def test_a_sweep_finds_the_best_rate_and_resumes_after_a_kill(tmp_path):
    def study(results):
        return search.grid(results, lambda step: Run(MICRO, "AdamW", search.rate(step)), start=1, size=5)

    results = Results(path := tmp_path / "runs.jsonl")
    for run in search.advance(study(results), results)[0]:
        results.add(run, bowl(run))
    before = path.read_bytes()
    path.write_bytes(before + b'{"format_version": 1, "ru')

    results = Results(path)
    bad = Run(MICRO, "AdamW", 1.0, {"fails": True})
    failures = run_all(results, lambda: [bad, *search.advance(study(results), results)[0]], bowl, jobs=1)
    assert len(failures) == 1 and "out of luck" in failures[0]
    assert path.read_bytes().startswith(before)
    assert [run.lr for run in found_by(study, Results(path))] == [3e-3, 5.2e-3, 9e-3, 1.6e-2, 2.7e-2]
    assert len(path.read_text().splitlines()) == 7, "no run is repeated"


def test_runs_on_two_texts_are_not_mixed(tmp_path):
    results = Results(tmp_path / "runs.jsonl")
    results.add(Run(MICRO, "AdamW", 1e-3), {"tokens_digest": "one"})
    with pytest.raises(ValueError, match="another text"):
        results.add(Run(MICRO, "AdamW", 3e-3), {"tokens_digest": "two"})
    assert len(Results(results.path).records) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "needs --novels"),
        ("oops\n", "line 1 is not the record"),
        ('{"format_version": 2, "run": {}}\n', "version 2"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, content, message):
    (tmp_path / "pretraining.jsonl").write_text(content)
    assert sweep.main(["comparison", "--results", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_emulated_bfloat16_gives_autocasts_gradients():
    model = training._model(MICRO, 0)
    windows = torch.randint(MICRO.vocabulary, (4, 17), generator=torch.Generator().manual_seed(0))

    def gradient(precision, emulated=False):
        loss = training._loss(emulated, compiled=False)(model, windows, Settings(mixed_precision=precision))
        return torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))

    native, emulated, exact = gradient("bfloat16"), gradient("bfloat16", emulated=True), gradient("no")
    assert (emulated - native).norm() < (exact - native).norm() / 4
