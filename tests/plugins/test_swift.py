"""The plugin, through ms-swift's command line. `bash tests/plugins.sh swift` installs it and runs these."""

import importlib.util
import re
import subprocess

import pytest
from plugins import examples

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("swift"), reason="needs ms-swift: bash tests/plugins.sh swift"),
]
LORA = {"tuner_type": "lora", "lora_rank": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = examples.prepare(tmp_path_factory.mktemp("swift"))
    subprocess.run(examples.block("ms-swift", "sh"), shell=True, cwd=folder, check=True)
    return folder


def train(folder, command="swift sft", succeeds=True, **changes):
    offline = {"model": "model", "check_model": False, "report_to": "none", "use_cpu": True}
    small = {"add_version": False, "dataloader_num_workers": 0, **offline, **examples.SHORT_RUN}
    return examples.run(command, examples.example("ms-swift") | small | changes, folder, succeeds)


def test_the_example_steps_in_backward_and_resumes(folder):
    options = {"optim_args": "rank=4,update_gap=3,step_in_backward=true", "weight_decay": 0.05}
    assert "another algorithm" in train(folder, **options)
    middle, end = folder / "run/checkpoint-2", folder / "run/checkpoint-4"
    examples.assert_stepped(end, "LeanAdamW", True, rank=4, update_gap=3, initial_lr=1e-4, weight_decay=0.05)
    train(folder, **options, output_dir="resumed", resume_from_checkpoint=str(middle))
    examples.assert_resumed(folder / "resumed/checkpoint-4", end, middle)


def test_another_class_trains_adapters_with_ordinary_steps(folder):
    """ms-swift drops the group without decay, which is empty here."""
    train(folder, optimizer="lean_muon", optim_args="state_bits=8", output_dir="lora", **LORA)
    examples.assert_stepped(folder / "lora/checkpoint-4", "LeanMuon", False, state_bits=8)


def test_dpo_steps_adapters_in_backward(folder):
    train(folder, "swift rlhf", rlhf_type="dpo", dataset="pairs.jsonl", output_dir="dpo", **LORA)
    examples.assert_stepped(folder / "dpo/checkpoint-4", "LeanAdamW", True)


def test_keys_that_would_be_ignored_stop_the_run(folder):
    unused = {
        "lorap_lr_ratio": 16,
        "vit_lr": 0,
        "aligner_lr": 1e-5,
        "optim": "adafactor",
        "optim_target_modules": "mlp",
    }
    printed = train(folder, succeeds=False, output_dir="refused", **LORA, **unused)
    assert [key for key in unused if f"`{key}` does not work with LeanAdamW" not in printed] == []


def test_an_optimizer_of_swifts_own_lists_ours(folder):
    printed = train(folder, succeeds=False, output_dir="refused", optimizer="muon")
    assert re.search("no optimizer 'muon'. Choose from .*LeanMuon", printed)
