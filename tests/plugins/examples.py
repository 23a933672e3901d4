"""The YAML files in docs/frameworks.md, and a way to run them on a tiny model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from core.support import assert_same

from frugal_opt.backward.handle import NORM_KEY

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "AXOLOTL_DO_NOT_TRACK": "1"}
SHORT_RUN = {"max_steps": 4, "save_steps": 2, "logging_steps": 1}


def block(heading, language):
    return re.search(rf"# {heading}\n.*?```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def example(heading):
    return pytest.importorskip("yaml").safe_load(block(heading, "yaml"))


def prepare(folder):
    """Writes `model`, `chats.jsonl` and `pairs.jsonl`."""
    from frameworks.setting import llama
    from recipes.chat_helpers import byte_tokenizer

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.pad_token, tokenizer.eos_token = tokenizer.eos_token, "<|end|>"
    tokenizer.save_pretrained(folder / "model")
    llama(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder / "model")
    chat = block("From a YAML file", "json")
    chats = [json.loads(chat.replace("Ada", f"Ada {number}")) for number in range(24)]
    pairs = [
        row | {"prompt": "Who?", "chosen": f"Ada {number}", "rejected": "No", "rejected_response": "No"}
        for number, row in enumerate(chats)
    ]
    for name, rows in ("chats", chats), ("pairs", pairs):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def run(command, settings, folder, succeeds=True):
    """Returns what the command printed."""
    (folder / "config.yaml").write_text(pytest.importorskip("yaml").safe_dump(settings))
    caches = {name: str(folder / "cache") for name in ("HF_HOME", "MODELSCOPE_CACHE", "XDG_CACHE_HOME")}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [*command.split(), "config.yaml"],
        cwd=folder,
        env=os.environ | OFFLINE | caches | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (result.returncode == 0) == succeeds, result.stdout[-6000:]
    return result.stdout


def optimizer_in(checkpoint):
    return torch.load(checkpoint / "optimizer.pt", weights_only=True)


def assert_stepped(checkpoint, name, in_backward, **options):
    saved, history = optimizer_in(checkpoint), json.loads((checkpoint / "trainer_state.json").read_text())
    group = saved["param_groups"][0]
    assert group.items() >= ({"optimizer": name} | options).items()
    assert {int(state["step"]) for state in saved["state"].values()} == {history["global_step"]}
    assert (group.get(NORM_KEY) is not None) == in_backward  # only the hooks in backward record these norms
    norms = [entry["grad_norm"] for entry in history["log_history"] if "grad_norm" in entry]
    assert len(norms) == history["global_step"] and min(norms) > 0


def assert_resumed(resumed, unbroken, middle):
    from safetensors.torch import load_file

    ours, theirs, earlier = (load_file(folder / "model.safetensors") for folder in (resumed, unbroken, middle))
    assert not torch.equal(theirs["lm_head.weight"], earlier["lm_head.weight"])
    assert not (resumed.parent / middle.name).exists(), "it began anew"
    assert_same(ours, theirs)
    assert_same(optimizer_in(resumed), optimizer_in(unbroken))
