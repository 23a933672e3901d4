import json
import signal
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))

from recipe_helpers import MICRO_LLAMA, flags, sentences, signal_after


@pytest.fixture(autouse=True)
def _keep_the_process_as_it_was(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def micro(tmp_path_factory):
    """Settings of a run that takes a fraction of a second. Its model has dropout, so a resume must repeat that too."""
    folder = tmp_path_factory.mktemp("micro")
    (folder / "text.txt").write_text("\n".join(sentences(600)))
    (folder / "model.json").write_text(json.dumps(MICRO_LLAMA))
    return {
        "optimizer": ("AdamW",),
        "model": str(folder / "model.json"),
        "data": str(folder / "text.txt"),
        "cache_dir": str(folder / "cache"),
        "steps": 9,
        "batch_size": 4,
        "seq_len": 16,
        "lr": 0.01,
        "eval_every": 4,
        "eval_tokens": 64,
        "checkpoint_every": 0,
        "device": "cpu",
        "threads": 1,
    }


@pytest.fixture
def no_plots(monkeypatch, request):
    """Drawing takes longer than a micro run does."""
    for recipe in ("pretrain_llama", "finetune"):
        monkeypatch.setattr(f"{recipe}.plot_loss", lambda *arguments: None)
    if "memory_page" not in request.fixturenames:
        for name in ("measure_memory", "write_run_page"):
            monkeypatch.setattr(f"pretrain_llama.{name}", lambda *arguments: None)


@pytest.fixture
def no_estimate(monkeypatch, request):
    """It takes as long as a micro run does."""
    if "estimate" not in request.fixturenames:
        monkeypatch.setattr("finetuning.training.estimate_peak", lambda *arguments, **workload: (0, ()))


@pytest.fixture
def estimate():
    """Keeps it under `no_estimate`."""


@pytest.fixture
def memory_page():
    """Keeps that page under `no_plots`."""


@pytest.fixture(scope="session")
def unbroken(micro, tmp_path_factory):
    """The folder of an uninterrupted run, for each optimizer asked for."""
    from pretrain_llama import pretrain

    folders = {}

    def run(spec):
        if spec not in folders:
            folders[spec] = tmp_path_factory.mktemp("unbroken")
            pretrain(folders[spec], **micro | {"optimizer": (spec,)})
        return folders[spec]

    return run


@pytest.fixture
def stop(monkeypatch):
    """Run until a signal arrives during the given step."""
    from pretrain_llama import main

    def run(settings, step, number=signal.SIGTERM):
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
        with monkeypatch.context() as patch:
            signal_after("pretraining.loop.Loop.training_step", step, number, patch.setattr)
            code = main(flags(settings))
        signal.signal(signal.SIGINT, previous)
        assert code == 128 + number

    return run
