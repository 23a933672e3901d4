import json
import subprocess
import sys

import pytest
import torch

import frugal_opt
from frugal_opt.cli import main, parse_size
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.reports.estimate import budget
from frugal_opt.reports.estimate.costs import optimizer_names
from frugal_opt.reports.estimate.estimator import Estimator, load_skeleton
from frugal_opt.reports.estimate.workload import Workload


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = main(["memory", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def rows(run):
    return lambda *arguments: {row["optimizer"]: row for row in json.loads(run(*arguments, "--json")[1])}


def test_a_preset_needs_only_torch_and_allocates_nothing(tmp_path):
    code = (
        "import runpy, sys; sys.modules.update(transformers=None, bitsandbytes=None); "
        "runpy.run_module('frugal_opt', run_name='__main__')"
    )
    arguments = ["memory", "llama-7b", "--json", "--state-dtype", "8bit", "--html", tmp_path / "page.html"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
    found = json.loads(done.stdout)
    assert sorted(row["optimizer"] for row in found) == sorted(optimizer_names())
    assert found[0]["state_bytes"] == 8 * 6_738_415_616 + 4 * 291
    assert "<svg" in (tmp_path / "page.html").read_text()


def test_the_table_names_every_optimizer_and_part(run):
    status, text, _ = run("llama-tiny")
    assert status == 0
    for word in (*optimizer_names(), "weights", "gradients", "state", "activations", "scratch", "float32 weights"):
        assert word in text


@pytest.mark.parametrize(
    ("flags", "part", "ratio"),
    [
        ("--dtype bfloat16", "weight_bytes", 0.5),
        ("--dtype float16", "weight_bytes", 0.5),
        ("--state-dtype bfloat16", "state_bytes", 0.5),
        ("--step-in-backward", "gradient_bytes", 1024 * 128 / 855_936),
        ("--batch-size 3", "activation_bytes", 3),
        ("--seq-len 512", "activation_bytes", 0.5),
        ("--shards 4", "state_bytes", 0.25),
    ],
)
def test_a_flag_scales_its_part(rows, flags, part, ratio, bucket_bytes):
    bucket_bytes(0)
    before, after = (rows("llama-tiny", *more)["PartitionedOptimizer"][part] for more in ([], flags.split()))
    assert after == round(before * ratio)


def test_torchs_adamw_is_credited_with_no_saving_that_it_lacks(rows, run):
    flags = ["--step-in-backward", "--state-dtype", "8bit"]
    assert rows("llama-tiny", *flags)["AdamW"] == rows("llama-tiny")["AdamW"]
    assert "torch's AdamW cannot" in run("llama-tiny", *flags)[1]


def test_a_file_a_folder_and_a_preset_agree(rows, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama-tiny"]))
    assert rows(tmp_path) == rows(tmp_path / "config.json") == rows("LLaMA-Tiny")


def test_a_hub_name_is_read_by_transformers(rows, monkeypatch, make_llama):
    model, asked = make_llama(), []
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda name, **_: asked.append(name) or model.config)
    assert rows("owner/model")["AdamW"]["parameters"] == model.num_parameters()
    assert asked == ["owner/model"]


def test_a_missing_transformers_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, error = run("owner/model")
    assert status == 2
    assert "frugal-opt[recipes]" in error


def test_the_budget_prints_code_and_marks_what_fits(run, rows):
    found = rows("llama-tiny", "--seq-len", 8, "--budget", "12MB")
    assert (found["AdamW"]["fits"], found["LeanAdamW"]["fits"]) == (False, True)
    assert run("llama-tiny", "--budget", "1GB")[1].endswith("\noptimizer = torch.optim.AdamW(model.parameters())\n")
    status, text, _ = run("llama-tiny", "--budget", "1kB")
    assert status == 0
    assert "Nothing fits" in text
    assert "optimizer =" not in text


def test_each_budget_gets_the_first_setting_that_fits_and_its_code_runs(make_llama):
    pytest.importorskip("bitsandbytes")
    estimator = Estimator(load_skeleton("llama-tiny"))
    found = budget.options(estimator, Workload(seq_len=8))
    firsts = [option for at, option in enumerate(found) if all(option.peak < other.peak for other in found[:at])]
    assert [option.optimizer for option in firsts[:5]] == list(budget.LADDER)
    for option in firsts:
        assert budget.verdict(estimator, found, option.peak).code == budget.code_for(option)

    for option in (found[0], found[-1]):  # with no saving and with all of them
        model, tokens = make_llama(), torch.randint(100, (1, 8))
        names = {"torch": torch, "frugal_opt": frugal_opt, "model": model}
        exec(budget.code_for(option), names)
        before = model.lm_head.weight.clone()
        model(tokens, labels=tokens).loss.backward()
        assert (model.lm_head.weight.grad is None) == option.workload.step_in_backward
        names["optimizer"].step()
        assert not torch.equal(before, model.lm_head.weight)
        assert (model.dtype, model.model.gradient_checkpointing) == (
            option.workload.weight_dtype,
            option.workload.activation_checkpointing,
        )


@pytest.mark.parametrize(
    ("text", "size"), [("24GB", 24e9), ("24 gib", 24 * 2**30), ("1.5T", 1.5e12), ("500MB", 5e8), ("100B", 100)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("llama-2b", "llama-1b"),
        ("missing.json", "a file or a folder"),
        ("llama-tiny --budget 24", "with a unit"),
        ("llama-tiny --budget 0GB", "above zero"),
        ("llama-tiny --shards 0", "1 or more"),
        ("llama-tiny --batch-size -1", "1 or more"),
        ("llama-tiny --seq-len 1000000001", "limit of 1,000,000,000"),
        ("llama-tiny --shards 2 --state-dtype 8bit", "bfloat16"),
        ("llama-tiny --html .", "is a folder"),
        ("llama-tiny --html nowhere/page.html", "no folder"),
    ],
)
def test_bad_arguments_get_a_reason(run, arguments, words):
    status, text, error = run(*arguments.split())
    assert (status, text) == (2, "")
    assert words in error


@pytest.mark.parametrize(
    "change", ["{", "[]", "{}", {"hidden_size": -64}, {"hidden_size": "wide"}, {"hidden_size": 65}]
)
def test_a_bad_config_gets_a_reason(run, change, tiny_fields, tmp_path):
    (tmp_path / "bad.json").write_text(change if isinstance(change, str) else json.dumps(tiny_fields | change))
    status, text, error = run(tmp_path / "bad.json")
    assert (status, text) == (2, "")
    assert "bad.json" in error
