"""Each preset trains at a shrunken size."""

import json

import pytest
from recipe_helpers import MICRO_LLAMA, flags, metrics

from common.flags import presets, with_preset
from corpus.sources import open_source
from corpus.tokenization import train_bpe
from finetuning.settings import Settings as FinetuningSettings
from frugal_opt.reports.estimate import estimate_peak
from frugal_opt.reports.estimate.workload import headroom_for
from pretrain_llama import main
from pretraining.loop import lr_factor
from pretraining.settings import Settings

PRETRAINING = presets("pretrain")
PAPERS = [name for name in PRETRAINING if name.startswith("paper-")]
SIZES = ("60m", "130m", "350m", "1b")
METHODS = ("adamw", "adamsn", "adamsnsm", "frugal", "galore", "badam", "leanadamw")


@pytest.fixture(scope="module")
def tokenizer(micro, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_bpe(open_source(micro["data"], None, "text"), MICRO_LLAMA["vocab_size"]).save_pretrained(folder)
    return folder


def test_every_method_has_every_size():
    assert set(PRETRAINING) - set(PAPERS) == {f"c4-{size}-{method}" for size in SIZES for method in METHODS}
    tokens = [Settings(**PRETRAINING[f"c4-{size}-galore"]) for size in SIZES]
    assert [round(each.steps * each.tokens_per_step / 1e9, 1) for each in tokens] == [1.3, 2.6, 7.9, 13.1]


def test_every_preset_makes_settings():
    assert all(Settings(**fields).lr == fields["lr"] for fields in PRETRAINING.values())


def test_each_cycle_has_the_schedule_of_a_whole_run():
    once = [lr_factor(step, Settings(steps=20)) for step in range(1, 21)]
    assert [lr_factor(step, Settings(steps=50, lr_cycle=20)) for step in range(1, 51)] == (3 * once)[:50]
    assert [lr_factor(step, Settings(steps=20, lr_cycle=1000)) for step in range(1, 21)] == once


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize(
    "name", [name if "-60m-" in name else pytest.param(name, marks=pytest.mark.slow) for name in PRETRAINING]
)
def test_a_preset_trains_at_a_shrunken_size(micro, tokenizer, tmp_path, name):
    shrunken = {
        key: micro[key] for key in ("model", "data", "cache_dir", "seq_len", "eval_tokens", "device", "threads")
    }
    shrunken |= {"tokenizer": tokenizer, "steps": 3, "batch_size": 8, "grad_accumulation": 2}
    assert main(flags({"preset": name, "out": tmp_path} | shrunken)) == 0
    stored = json.loads((tmp_path / "settings.json").read_text())["settings"]
    assert (stored["optimizer"], stored["lr"]) == ([PRETRAINING[name]["optimizer"]], PRETRAINING[name]["lr"])
    first, *_, last = metrics(tmp_path)
    assert last["validation_loss"] < first["validation_loss"]


@pytest.mark.parametrize(
    ("preset", "model", "gibibytes"),
    [("7b-24gb", "llama-3-8b", 24), ("8b-16gb", "llama-3-8b", 16), ("8b-16gb", "mistral-nemo-12b", 24)],
)
def test_a_preset_is_estimated_to_fit_its_card_with_headroom(preset, model, gibibytes):
    settings = FinetuningSettings(**with_preset({"preset": preset, "data": "text", "model": "any"}, "finetune"))
    names = ("step_in_backward", "activation_checkpointing", "chunked_loss", "batch_size", "pack_weights", "lr")
    workload = {name: getattr(settings, name) for name in names} | {"dtype": settings.weights_dtype, "seq_len": 1024}
    peak, left_out = estimate_peak(model, settings.optimizer, {}, **workload)
    assert peak + headroom_for(gibibytes * 2**30, "cuda") < gibibytes * 2**30 and not left_out
