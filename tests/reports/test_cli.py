import functools
import json
import re
import subprocess
import sys

import pytest

from frugal_opt.cli import main, parse_size
from frugal_opt.interop.model_shapes import PRESETS, PUBLISHED
from frugal_opt.presets import CLASSES
from frugal_opt.reports.estimate.estimator import Estimator
from tests.reports.families import FAMILIES

KEPT = functools.cache(Estimator)  # so that tests share their traces
OPTIMIZERS = ["AdamW", *CLASSES]


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("frugal_opt.cli.Estimator", KEPT)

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
    assert sorted(row["optimizer"] for row in found) == sorted(OPTIMIZERS)
    assert found[0]["state_bytes"] == 8 * 6_738_415_616 + 4 * 291
    assert "<svg" in (tmp_path / "page.html").read_text()


def test_the_table_names_every_optimizer_and_part(run):
    status, text, _ = run("llama-tiny")
    assert status == 0
    for word in (*OPTIMIZERS, "weights", "gradients", "state", "activations", "scratch", "float32 weights"):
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
    assert after == pytest.approx(before * ratio, rel=1e-3)


def test_torchs_adamw_is_credited_with_no_saving_that_it_lacks(rows, run):
    flags = ["--step-in-backward", "--state-dtype", "8bit"]
    assert rows("llama-tiny", *flags)["AdamW"] == rows("llama-tiny")["AdamW"]
    assert "torch's AdamW cannot" in run("llama-tiny", *flags, "--all")[1]


def test_a_llama_is_estimated_with_the_head_that_its_config_names(rows, config_file, tiny_fields):
    causal, classifier = (
        rows(config_file(**tiny_fields, architectures=[f"LlamaFor{use}"]), "--seq-len", 8)["AdamW"]["parameters"]
        for use in ("CausalLM", "SequenceClassification")
    )
    assert causal - classifier == (tiny_fields["vocab_size"] - 2) * tiny_fields["hidden_size"]


def test_the_flags_that_are_advised_are_taken(run):
    flags = ["llama-130m", "--seq-len", 8, "--device", "cpu", "--budget", "250MB"]
    text = run(*flags, "--pack-weights", "--state-dtype", "8bit")[1]
    shards = re.search(r"add --shards (\d+), and leave out --pack-weights and --state-dtype", text)[1]
    assert "It fits" in run(*flags, "--shards", shards)[1]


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
    status, _, error = run("owner/other")
    assert status == 2
    assert "frugal-opt[recipes]" in error


def test_json_says_what_fits_with_and_without_headroom(rows):
    found = rows("llama-tiny", "--seq-len", 8, "--budget", "12MB")
    assert (found["AdamW"]["fits"], found["LeanAdamW"]["fits"]) == (False, True)
    peak = found["LeanAdamW"]["peak_bytes"]
    for more, expected in (([], False), (["--headroom", "0"], True), (["--headroom", "1B"], False)):
        row = rows("llama-tiny", "--seq-len", 8, "--budget", f"{peak}B", *more)["LeanAdamW"]
        assert (row["fits"], row["fits_with_headroom"]) == (True, expected)


def test_a_budget_alone_lists_the_largest_known_models(run, monkeypatch):
    few = {name: shapes for name, shapes in PUBLISHED.items() if name.startswith("qwen2.5")}
    monkeypatch.setattr("frugal_opt.reports.estimate.verdict.PUBLISHED", few)
    status, text, _ = run("--budget", "4GB", "--dtype", "bfloat16", "--step-in-backward")
    assert status == 0 and "4 GiB (4.29 GB)" in text and re.findall(r"qwen\S+", text) == ["qwen2.5-0.5b"]
    assert "No known model fits" in run("--budget", "500MB")[1]


@pytest.mark.parametrize(
    ("fields", "part"),
    [(FAMILIES["qwen3_vl"] | {"model_type": "qwen3_vl"}, "pictures"), ({"model_type": "resnet"}, "activations")],
    ids=["pictures", "activations"],
)
def test_what_is_left_out_is_named_and_nothing_is_said_to_fit(run, rows, config_file, tmp_path, fields, part):
    flags = [config_file(**fields), "--budget", "24GB", "--seq-len", 8]
    status, text, error = run(*flags, "--html", tmp_path / "page.html")
    assert status == 0 and f"Without {part}, it is within" in text and "Traceback" not in error
    assert not re.search(r"\b(fits|yes)\b", text) and "<small>fits" not in (tmp_path / "page.html").read_text()
    row = rows(*flags)["LeanAdamW"]
    assert (row["left_out"], row["fits"], row["fits_with_headroom"]) == ([part], None, None)


def test_accumulating_holds_every_gradient_unless_each_pass_steps(rows):
    def peak(*flags):
        return rows("llama-tiny", "--batch-size", 4, *flags)["LeanAdamW"]["peak_bytes"]

    assert peak("--grad-accumulation", 8) == peak() + 4 * 855_936
    assert peak("--grad-accumulation", 8, "--step-in-backward") == peak("--step-in-backward")
    assert peak("--chunked-loss") < peak()


@pytest.mark.parametrize(
    ("text", "size"), [("24GB", 24e9), ("24 gib", 24 * 2**30), ("1.5T", 1.5e12), ("500MB", 5e8), ("100B", 100)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("llama-tiny --seq-len 100000 --batch-size 100000", "limit of 1,000,000,000 tokens"),
        ("llama-2b", "llama-1b"),
        ("--seq-len 8", "Name a model"),
        ("--budget 24GB --html page.html", "no --html"),
        ("missing.json", "a file or a folder"),
        ("~no-slash/model --html page.html", "a file or a folder"),
        ("llama-tiny --budget 24", "with a unit"),
        ("llama-tiny --budget 0GB", "above zero"),
        ("llama-tiny --shards 0", "1 or more"),
        ("llama-tiny --batch-size -1", "1 or more"),
        ("llama-tiny --seq-len 1000000001", "limit of 1,000,000,000"),
        ("llama-tiny --shards 2 --state-dtype 8bit", "bfloat16"),
        ("llama-tiny --state-dtype 8bit --step-in-backward --grad-accumulation 2", "bfloat16"),
        ("llama-tiny --grad-accumulation 0", "1 or more"),
        ("llama-tiny --headroom 1GB", "a part of --budget"),
        ("llama-tiny --headroom 2GiB --budget 2GB", "a part of --budget"),
        ("llama-tiny --lr nan", "above zero"),
        ("llama-4-9b", "qwen3-8b"),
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
