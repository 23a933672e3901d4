"""Shows what switching from AdamW in mid-run does to the held-out loss, with `convert` and with fresh state.

    python benchmarks/conversion.py TEXT_FILE

A two-layer LLaMA learns the file's bytes. The last tenth is held out.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import frugal_opt
from frugal_opt.reports.render.text import table

LR, BATCH, LENGTH = 2e-3, 16, 64
STEPS_BEFORE = 600
MEASURED_AFTER = (1, 2, 3, 5, 10, 20, 40)
CLASSES = (
    frugal_opt.LeanAdamW,
    frugal_opt.AdamSN,
    frugal_opt.AdamSNSM,
    frugal_opt.Frugal,
    frugal_opt.GaLore,
    frugal_opt.BAdam,
    frugal_opt.RMSPropSN,
    frugal_opt.AdaGradSN,
    frugal_opt.AdaGradSNSM,
    frugal_opt.SGDSM,
)


def loss_on(model: nn.Module, data: Tensor, seed: int, rows: int = BATCH) -> Tensor:
    starts = torch.randint(len(data) - LENGTH, (rows, 1), generator=torch.Generator().manual_seed(seed))
    tokens = data[starts + torch.arange(LENGTH)].long()
    return model(input_ids=tokens, labels=tokens).loss


def train(model: nn.Module, optimizer: Any, data: Tensor, steps: range) -> None:
    for step in steps:
        loss_on(model, data, step).backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def evaluate(model: nn.Module, held_out: Tensor) -> float:
    return loss_on(model, held_out, 0, rows=4 * BATCH).item()


def go_on(model: nn.Module, optimizer: Any, data: Tensor, held_out: Tensor) -> list[str]:
    """The highest held-out loss after the switch, and the last."""
    losses = []
    for done, until in zip((0, *MEASURED_AFTER), MEASURED_AFTER, strict=False):
        train(model, optimizer, data, range(STEPS_BEFORE + done, STEPS_BEFORE + until))
        losses.append(evaluate(model, held_out))
    return [f"{max(losses):.3f}", f"{losses[-1]:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text_file", type=Path)
    path = parser.parse_args().text_file
    if not path.is_file() or path.stat().st_size < 100 * LENGTH:
        parser.error(f"{path} must be a file of at least {100 * LENGTH} bytes")
    text = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    data, held_out = text[: -len(text) // 10], text[-len(text) // 10 :]

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 2}
    start = LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"num_hidden_layers": 2, "use_cache": False}))
    adamw = torch.optim.AdamW(start.parameters(), lr=LR)
    train(start, adamw, data, range(STEPS_BEFORE))
    print(f"Held-out loss at the switch: {evaluate(start, held_out):.3f}")

    rows = [["AdamW", *go_on(*copy.deepcopy((start, adamw)), data, held_out), "", ""]]
    for cls in CLASSES:
        rows.append([cls.__name__])
        for converted in (True, False):
            model = copy.deepcopy(start)
            optimizer = cls(model, lr=LR)
            if converted:
                frugal_opt.convert(adamw.state_dict(), optimizer)
            rows[-1] += go_on(model, optimizer, data, held_out)
    print(table(("optimizer", "converted: highest", "last", "fresh: highest", "last"), rows, right_from=1))


if __name__ == "__main__":
    main()
