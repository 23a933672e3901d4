"""The plugin, through Axolotl's command line. `bash tests/plugins.sh axolotl` installs it and runs these."""

import importlib.util

import pytest
from plugins import examples

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("axolotl"), reason="needs axolotl: bash tests/plugins.sh axolotl"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return examples.prepare(tmp_path_factory.mktemp("axolotl"))


def train(folder, command="axolotl train --launcher python", succeeds=True, **changes):
    small = {
        "base_model": "model",
        "bf16": False,
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        **examples.SHORT_RUN,
    }
    return examples.run(command, examples.example("Axolotl") | small | changes, folder, succeeds)


def test_the_example_steps_in_backward_and_resumes(folder):
    options = {"optim_args": {"rank": 4, "update_gap": 3, "step_in_backward": True}, "weight_decay": 0.05}
    assert "another algorithm" in train(folder, "axolotl train", **options)
    middle, end = folder / "run/checkpoint-2", folder / "run/checkpoint-4"
    examples.assert_stepped(end, "LeanAdamW", True, rank=4, update_gap=3, initial_lr=1e-4, weight_decay=0.05)
    train(folder, **options, output_dir="resumed", resume_from_checkpoint=str(middle))
    examples.assert_resumed(folder / "resumed/checkpoint-4", end, middle)


def test_another_class_trains_adapters_with_ordinary_steps(folder):
    lora = {"adapter": "lora", "lora_r": 32, "lora_alpha": 32, "lora_target_linear": True}
    lora |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}  # they need a GPU
    train(folder, optimizer="lean_muon", optim_args="state_bits=8", output_dir="lora", **lora)
    examples.assert_stepped(folder / "lora/checkpoint-4", "LeanMuon", False, state_bits=8)


def test_dpo_steps_in_backward(folder):
    pairs = [{"path": "pairs.jsonl", "split": "train", "type": "passthrough.default"}]
    train(folder, rl="dpo", datasets=pairs, output_dir="dpo")
    examples.assert_stepped(folder / "dpo/checkpoint-4", "LeanAdamW", True)


def test_a_key_that_would_be_ignored_stops_the_run_before_the_model_is_loaded(folder):
    printed = train(folder, succeeds=False, embedding_lr=1e-5, base_model="absent")
    assert "`embedding_lr` does not work with LeanAdamW" in printed
