"""Measures what a step of LeanAdamW costs the host, which on a GPU sets the pace. It needs Triton, but no GPU.

python benchmarks/host_cost.py
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

import frugal_opt  # noqa: E402
from benchmarks.step_timing import launches, report  # noqa: E402
from frugal_opt.check import seconds_of  # noqa: E402

CPU = torch.device("cpu")
TINY = [(32, 32)] * 170 + [(32,)] * 49  # as many tensors as LLaMA-1B has


def parameters(shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    params = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def backward_pass(params: list[Any]) -> Callable[[], None]:
    """Gives each parameter a new gradient, in reverse order. A view of a kept one would have to be copied."""
    grads: list[Tensor] = [param.grad for param in params]

    def run() -> None:
        for param in params:
            param.grad = None
        torch.autograd.backward([-param for param in params], grads)

    return run


def stepping_pass(max_grad_norm: float | None) -> Callable[[], object]:
    params = parameters(TINY)
    optimizer, run = frugal_opt.LeanAdamW(params, update_gap=10**9), backward_pass(params)
    frugal_opt.step_in_backward(optimizer, max_grad_norm)
    return lambda: (run(), optimizer.step())


def time_tiny_steps(samples: int) -> dict[str, float]:
    """On one thread, as medians over rounds in which the two sides take turns."""

    def rounds(*calls: Any) -> list[list[float]]:
        return [[seconds_of(call, CPU) for call in calls] for _ in range(samples + 3)][3:]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    ordinary = frugal_opt.LeanAdamW(parameters(TINY), update_gap=10**9).step
    fused, bare = torch.optim.AdamW(parameters(TINY), fused=True).step, backward_pass(parameters(TINY))
    # All exist before any is timed: tensors that fill the holes left by an earlier contender are a tenth slower.
    passes = {"backward": stepping_pass(None), "clipped": stepping_pass(1.0)}
    ratios = {"step": [ours / theirs for ours, theirs in rounds(ordinary, fused)]}
    for key, stepping in passes.items():
        ratios[key] = [(both - alone) / ours for ours, alone, both in rounds(ordinary, bare, stepping)]
    torch.set_num_threads(threads)
    return {key: statistics.median(values) for key, values in ratios.items()}


def count_launches() -> dict[str, int]:
    kinds = {"step": (False, False), "refresh": (False, True), "pass": (True, False), "refresh_in_pass": (True, True)}
    return {f"{key}_launches": launches.count("llama-3-8b", *kind).total() for key, kind in kinds.items()}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=500, help="for the times (default: 500)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    args = parser.parse_args(argv)
    costs = time_tiny_steps(max(1, args.samples)) | count_launches()
    report.publish({"dtype": "float32", "host_cost": costs}, CPU, args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
