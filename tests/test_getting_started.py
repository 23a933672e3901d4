"""Each example of docs/getting-started.md runs as it stands, with nothing but its own imports."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import frugal_opt
from frugal_opt import cli

transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "getting-started.md").read_text()
FILES = dict(re.findall(r"<!-- file (\S+) -->\n```\w+\n(.*?)```", PAGE, re.DOTALL))
BLOCKS = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
INSTALL, LOOP, TRAINER, CHATS, CHAT_COMMAND, CHAT_PROGRAM, LARGE_BATCH, RANKS, TORCHRUN, RESUME, MEMORY = BLOCKS
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(ROOT / "tests" / "recipes")
    for name, text in FILES.items():
        Path(name).write_text(text)
    torch.manual_seed(0)


@pytest.fixture
def pretrained(folder):
    """A tiny stand-in. transformers takes a folder of that name before it asks the hub."""
    from chat_helpers import byte_tokenizer
    from recipe_helpers import MICRO_LLAMA

    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**MICRO_LLAMA, tie_word_embeddings=True))
    model.bfloat16().save_pretrained(MODEL)
    byte_tokenizer().save_pretrained(MODEL)
    return model


def run(program):
    exec(program, names := {})
    return names


def command(text):
    program, *arguments = shlex.split(text.replace("\\\n", ""))
    assert program == "frugal-opt"
    return cli.main(arguments)


def assert_trained(folder, pretrained):
    trained = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for before, after in zip(pretrained.parameters(), trained.parameters(), strict=True):
        assert after.isfinite().all() and (after.ndim == 1 or not torch.equal(before.to(after.dtype), after))


@pytest.mark.parametrize("program", [LOOP, LARGE_BATCH], ids=["loop", "large batch"])
def test_a_plain_loop_learns(program):
    assert run(program)["loss"] < 0.5  # the inputs' variance is 1


def test_trainer(pretrained):
    trainer = run(TRAINER)["trainer"]
    assert isinstance(trainer.optimizer.optimizer, frugal_opt.LeanAdamW)
    assert_trained("runs/text/checkpoint-2", pretrained)


@pytest.mark.parametrize("flags", ["", pytest.param("--batch-size 16 --grad-accumulation 8", marks=pytest.mark.slow)])
def test_the_chat_command(pretrained, flags):
    assert flags in PAGE and command(f"{CHAT_COMMAND} {flags}") == 0
    assert_trained("runs/chat/model", pretrained)


def test_the_chat_program(pretrained):
    names = run(CHAT_PROGRAM)
    learnt = [token for token in names["dataset"][0]["labels"] if token != -100]
    assert names["tokenizer"].decode(learnt).startswith("Arr, Paris!")
    assert_trained("runs/chat-in-python/model", pretrained)


@pytest.mark.slow
def test_several_processes():
    from rank_helpers import LOOPBACK, free_port

    program, *arguments = shlex.split(TORCHRUN)
    assert program == "torchrun"
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}", *arguments]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    losses = re.findall(r"loss (\d\.\d{3})", subprocess.check_output(launcher, env=environment, text=True, timeout=300))
    assert len(losses) == 2 and max(map(float, losses)) < 0.5


def test_the_resumed_run_is_the_unbroken_one():
    names = run(RESUME)
    torch.manual_seed(0)
    model, optimizer = names["build"]()
    names["train"](model, optimizer, range(50))
    assert all(map(torch.equal, model.parameters(), names["model"].parameters()))


def test_an_8b_model_fits(capsys):
    assert command(MEMORY) == 0
    assert "It fits 24 GiB (25.77 GB): LeanAdamW" in capsys.readouterr().out
