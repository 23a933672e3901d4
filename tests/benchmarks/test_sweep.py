import json
import math
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import frugal_opt
import quickstart
from benchmarks import sweep
from benchmarks.sweeps import finetuning, llama, studies, training
from benchmarks.sweeps.runs import Results, Run
from benchmarks.sweeps.small_jobs import SMALL_JOBS
from benchmarks.sweeps.studies import STUDIES
from common.optimizer_spec import parse_spec
from pretrain_llama import pretrain
from pretraining.settings import Settings

MODEL = studies.llama(32, 48, 2, 2) | {"vocab_size": 300}
SCHEDULE = {"steps": 3, "batch_size": 4, "seq_len": 16, "eval_tokens": 64}
MICRO = studies.SHORT | MODEL | SCHEDULE
STORED = Results(sweep.RESULTS)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    words = random.Random(0).choices(["a", "cat", "sees", "the", "moon", "and", "sings.\n"], k=4000)
    (path := tmp_path_factory.mktemp("sweep") / "text.txt").write_text(" ".join(words))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(path.parent))
        yield path


@pytest.fixture
def made(monkeypatch):
    """The runs that the sweep makes. Each is scored by how far its rate lies from 0.027."""
    runs = []

    def train(run, data, compiled):
        runs.append(run)
        return run, {"score": 1 + math.log(run.lr / 0.027) ** 2, "seconds": 0}

    monkeypatch.setattr(training, "train", train)
    return runs


def run_sweep(path, *arguments):
    return sweep.main([*arguments, "--results", str(path), "--jobs", "1"])


def test_the_page_shows_the_stored_results():
    assert sweep.PAGE.read_text() == sweep.page_for(STORED), "run benchmarks/sweep.py --update-docs"


def test_a_new_version_repeats_only_our_runs_and_each_table_names_its_version(tmp_path, monkeypatch, made):
    path = shutil.copy(sweep.RESULTS, tmp_path / "runs.jsonl")
    monkeypatch.setattr(frugal_opt, "__version__", "10.0.0")
    assert run_sweep(path, "small-jobs", "--optimizer", "LeanMuon") == 0
    assert sweep.page_for(Results(path)) == sweep.page_for(STORED), "half a table is not shown"
    assert run_sweep(path, "small-jobs") == 0
    assert [run.optimizer for run in made] == ["LeanMuon"] * 36 + ["LeanAdamW"] * 36
    assert sweep.page_for(Results(path)).count("Measured with frugal-opt 10.0.0.") == 1


def test_a_sweep_finds_the_best_rate_and_resumes_after_a_kill(tmp_path, made):
    path = tmp_path / "runs.jsonl"
    assert run_sweep(path, "small-jobs") == 0
    assert {run.lr for run in made if run.optimizer != "AdamW"} == {0.027}
    whole, count = path.read_bytes(), len(made)
    path.write_bytes(whole[:-20])
    assert run_sweep(path, "small-jobs") == 0
    assert path.read_bytes() == whole and len(made) == count + 1


def test_the_quickstarts_rates_are_those_that_the_search_found():
    setting = STUDIES["short"].settings["Standard library, short"]
    tuned, one_rate = setting.tune(STORED, setting.job)
    adamw, lean = (parse_spec(spec)[1] for spec in quickstart._QUALITY_RUNS.values())
    assert (adamw["lr"], list(adamw["betas"])) == (tuned.lr, tuned.options["betas"])
    assert adamw["lr"] * adamw["embedding_lr_scale"] == pytest.approx(tuned.options["ends_lr"], rel=0.01)
    assert (lean, quickstart.QUALITY["steps"]) == ({"lr": one_rate.lr}, setting.job["steps"])


def test_a_run_is_the_recipes_run(text, tmp_path):
    (config := tmp_path / "model.json").write_text(json.dumps(MODEL))
    (summary,) = pretrain(tmp_path / "run", model=config, data=text, lr=1e-2, seed=1, device="cpu", **SCHEDULE)
    record = llama.pretrain(Run(MICRO | {"mixed_precision": "no"}, "LeanAdamW", 1e-2, seed=1), text, compiled=False)
    assert record["score"] == pytest.approx(summary["validation_perplexity"], rel=1e-4)
    assert record["state_bytes"] == summary["optimizer_state_bytes"]


def test_every_published_kind_of_pretraining_run_trains(text):
    runs = [scores.run for scores in STORED.newest(STUDIES["comparison"].found).values()]
    specs = [*STUDIES["ablations"].optimizers, "LeanAdamW:micro_batches=2"]
    for run in [*runs, *(Run(MICRO, name, 9e-3, options) for name, options in map(parse_spec, specs))]:
        if run.optimizer != "Muon" or hasattr(torch.optim, "Muon"):  # it came with torch 2.9
            assert llama.pretrain(replace(run, job=MICRO), text, compiled=False)["score"] < MODEL["vocab_size"], run


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("LeanAdamW", {"projection": "svd", "update_gap": 1})])
def test_a_run_that_diverges_is_a_result_and_no_failure(text, name, options):
    assert llama.pretrain(Run(MICRO, name, 1e30, options), text, compiled=False)["score"] is None


def test_emulated_bfloat16_gives_autocasts_gradients():
    torch.manual_seed(0)
    model, windows = llama.build_model(MICRO, 0, "float32"), torch.randint(MODEL["vocab_size"], (4, 17))

    def gradient(precision, emulated=False):
        loss = llama._loss(emulated, compiled=False)(model, windows, Settings(mixed_precision=precision))
        return torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))

    native, emulated, exact = gradient("bfloat16"), gradient("bfloat16", emulated=True), gradient("no")
    assert (emulated - native).norm() < (exact - native).norm() / 4


@pytest.mark.parametrize("name", SMALL_JOBS)
def test_each_small_job_learns(name, monkeypatch):
    monkeypatch.setitem(SMALL_JOBS, name, SMALL_JOBS[name]._replace(steps=80, batch_size=8))
    monkeypatch.setattr(training, "_EVALUATED", 64)
    job = {"name": name, "schedule": "decaying"}
    still, trained = (training.train_small(Run(job, "LeanAdamW", lr))["score"] for lr in (0, 3e-3))
    assert trained < still


@pytest.mark.parametrize("label", ["tabular, decaying", "recommender, decaying"])
def test_lean_adamw_still_ends_near_adamw(label):
    adamw, ours, _ = STORED.newest(STUDIES["small-jobs"].found)[label]
    assert training.train_small(ours.run)["score"] <= 1.1 * max(adamw.losses)


def test_runs_on_two_texts_are_not_mixed(tmp_path):
    results = Results(tmp_path / "runs.jsonl")
    results.add(Run(MICRO, "AdamW", 1e-3), {"tokens_digest": "one"})
    with pytest.raises(ValueError, match="another text"):
        results.add(Run(MICRO, "AdamW", 3e-3), {"tokens_digest": "two"})


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", ["short"], "needs --novels"),
        ("oops\n", [], "line 1 is not the record"),
        ('{"format_version": 3}\n', [], "version 3"),
        ("", ["small-jobs", "--optimizer", "Adamm"], "Adamm"),
        ("", ["--update-docs"], "Run the sweep first"),
    ],
)
def test_bad_input_is_named_before_any_run(tmp_path, capsys, made, content, arguments, message):
    (path := tmp_path / "runs.jsonl").write_text(content)
    assert run_sweep(path, *arguments) == 2
    assert message in capsys.readouterr().err and not made


@pytest.mark.slow
def test_the_script_trains_in_other_processes_from_any_folder(tmp_path):
    shutil.copy(sweep.RESULTS, tmp_path)
    flags = ["safeguards", "--optimizer", "SGDSM", "--results", "runs.jsonl", "--jobs", "2"]
    assert "`SGDSM`" in subprocess.check_output([sys.executable, sweep.__file__, *flags], cwd=tmp_path, text=True)


def test_copying_is_the_loss_that_a_repeat_saves(text):
    def copier(input_ids, use_cache):
        logits = torch.zeros(*input_ids.shape, MODEL["vocab_size"])
        logits[:, 31:].scatter_(2, input_ids[:, :32, None], 100.0)
        return SimpleNamespace(logits=logits)

    corpus = llama._corpus(text, MODEL["vocab_size"], Settings().cache)
    assert llama.loss_saved_by_copying(copier, corpus) == pytest.approx(math.log(MODEL["vocab_size"]))


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(5, 200), (200, 5)])
def test_an_emulated_product_is_float32s_rounded_once(rows, columns, turned, monkeypatch):
    monkeypatch.setattr(finetuning, "_PIECE", 1)
    left, right = (torch.randint(-9, 9, shape).bfloat16() for shape in ((rows, 70), (70, columns)))
    product = finetuning._product(left, right.T.contiguous().T if turned else right)
    assert torch.equal(product, (left.float() @ right.float()).bfloat16())


def test_a_baseline_on_text_that_the_finetuning_recipe_cut_counts_for_its_version_alone():
    runs = (Run({"task": task}, "AdamW", 1e-3) for task in ("cola", "causal-lm"))
    assert [run.key("0.1.0") == run.key("0.2.0") for run in runs] == [True, False]
