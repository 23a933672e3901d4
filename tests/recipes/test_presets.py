"""Each preset trains at a shrunken size, and the manual gives its estimated memory."""

import json
from pathlib import Path

import pytest
from recipe_helpers import MICRO_LLAMA, flags, metrics

from common.flags import presets
from corpus.sources import open_source
from corpus.tokenization import train_bpe
from pretrain_llama import main
from pretraining.loop import lr_factor
from pretraining.settings import Settings

DOCS = Path(__file__).parents[2] / "docs"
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


@pytest.mark.parametrize("name", PAPERS)
def test_the_manual_has_the_settings_of_each_papers_preset(name):
    own = Settings(**PRETRAINING[name])
    cycle = f", cycles of {own.lr_cycle:,}" if own.lr_cycle else ""
    options = ", ".join(f"`{option}`" for option in own.optimizer[0].partition(":")[2].split(",") if option)
    cells = [f"`{name}`", f"{own.steps:,}{cycle}", f"{own.lr:g}", f"{own.clip:g}", own.weights_dtype, options]
    assert f"| {' | '.join(cells)} |" in (DOCS / "pretraining.md").read_text()


def test_each_cycle_has_the_schedule_of_a_whole_run():
    once = [lr_factor(step, Settings(steps=20)) for step in range(1, 21)]
    assert [lr_factor(step, Settings(steps=50, lr_cycle=20)) for step in range(1, 51)] == (3 * once)[:50]
    assert [lr_factor(step, Settings(steps=20, lr_cycle=1000)) for step in range(1, 21)] == once


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("name", PRETRAINING)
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
