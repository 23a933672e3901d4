"""LLaMA-60M on equal tokens of the Python sources that this machine has, in float32 under autocast."""

import math
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import tokenizers
import torch
import transformers

from frugal_opt.check import half_dtype, seconds_of

from .costs import llama, optimizers_for, sizes_of
from .run import Row, Run

_MODEL, _LR = "llama-60m", 2e-3
_LARGEST_FILE = 100_000  # bytes. Larger ones are mostly generated tables
_CHARACTERS_A_TOKEN = 5  # more than code has


def windows_of(count: int, length: int, run: Run) -> torch.Tensor:
    """Up to `count` runs of tokens. The files come in a random order, so the last runs are of files of their own."""
    folders = {Path(sysconfig.get_path("stdlib")), Path(torch.__file__).parents[1]}
    paths = sorted({path for folder in folders for path in folder.glob("*.py" if run.is_toy else "**/*.py")})
    random.Random(0).shuffle(paths)
    texts: dict[str, None] = {}
    missing = count * length * _CHARACTERS_A_TOKEN
    for path in paths:
        if missing > 0 and path.is_file() and path.stat().st_size < _LARGEST_FILE:
            texts[text := path.read_text("utf-8", errors="replace")] = None
            missing -= len(text)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([*texts][:2000], sizes_of(_MODEL, run)["vocab_size"], show_progress=False)
    batches = (tokenizer.encode_batch([*texts][first : first + 500]) for first in range(0, len(texts), 500))
    tokens = torch.cat([torch.tensor(each.ids, dtype=torch.int64) for batch in batches for each in batch])
    return tokens.unfold(0, length, length)[:count]


def train(name: str, batches: torch.Tensor, held_out: torch.Tensor, run: Run) -> Row:
    model, dtype = llama(_MODEL, torch.float32, run), half_dtype(run.device)
    (optimizer,) = optimizers_for(name, model, _LR)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    scaler = torch.amp.GradScaler(run.device.type, enabled=dtype == torch.float16)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(run.device.type, dtype):
            return model(tokens, labels=tokens).loss

    def loop() -> None:
        for step in run.steps(len(batches)):
            scaler.scale(loss_of(batches[step])).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            optimizer.zero_grad()

    seconds = seconds_of(loop, run.device)
    with torch.no_grad():
        loss = torch.stack([*map(loss_of, held_out)]).mean().item()
    return {"Tokens": batches.numel(), "Perplexity": math.exp(loss), "Seconds": seconds}


def compare(run: Run) -> Iterator[Row]:
    steps, held, batch, length = (3, 1, 2, 16) if run.is_toy else (1200, 20, 64, 256)
    windows = windows_of((steps + held) * batch, length, run).to(run.device)
    training, held_out = windows[: -held * batch], windows[-held * batch :].view(held, batch, length)
    order = torch.randperm(len(training), generator=torch.Generator().manual_seed(0))
    batches = training[order[: len(order) // batch * batch]].view(-1, batch, length)
    for name in ("AdamW", "LeanAdamW", "LeanMuon"):
        yield run.row(name, train, name, batches, held_out)
