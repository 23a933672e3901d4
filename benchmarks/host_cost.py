"""Measures what a step of LeanAdamW costs the host, which on a GPU sets the pace. It needs Triton, but no GPU.

python benchmarks/host_cost.py
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

import frugal_opt  # noqa: E402
from benchmarks.step_timing import launches, report  # noqa: E402
from benchmarks.step_timing.shapes import NamedParameters, is_layer_matrix, make_parameters, quarter_rank  # noqa: E402

TINY = [(32, 32)] * 170 + [(32,)] * 49  # as many tensors as LLaMA-1B has


def parameters(shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    params = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def seconds(call: Any) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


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
        return [[*map(seconds, calls)] for _ in range(samples + 3)][3:]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    ordinary, fused = (
        frugal_opt.LeanAdamW(parameters(TINY), update_gap=10**9),
        torch.optim.AdamW(parameters(TINY), fused=True),
    )
    ratios = {"step": [ours / theirs for ours, theirs in rounds(ordinary.step, fused.step)]}
    for key, max_grad_norm in (("backward", None), ("clipped", 1.0)):
        passes = backward_pass(parameters(TINY)), stepping_pass(max_grad_norm)
        ratios[key] = [(both - bare) / ours for ours, bare, both in rounds(ordinary.step, *passes)]
    torch.set_num_threads(threads)
    return {key: statistics.median(values) for key, values in ratios.items()}


def two_products(named: NamedParameters, rank: int) -> Callable[[], None]:
    """`L = G P` and `L P^T` for every layer matrix by `torch.mm`, into outputs that already exist."""
    grads = [param.grad for name, param in named if is_layer_matrix(name, param) and param.grad is not None]
    buffers = {
        grad.shape: (grad.new_ones(min(grad.shape), rank), grad.new_empty(max(grad.shape), rank), grad.clone())
        for grad in {grad.shape: grad for grad in grads}.values()
    }

    def multiply() -> None:
        for grad in grads:
            basis, low, full = buffers[grad.shape]
            if len(grad) >= grad.shape[1]:
                torch.mm(torch.mm(grad, basis, out=low), basis.T, out=full)
            else:
                torch.mm(basis, torch.mm(grad.T, basis, out=low).T, out=full)

    multiply()
    return multiply


def time_whole_steps(rounds: int) -> dict[str, float]:
    """One refresh and the nine steps after it, in turns with ten of AdamW's steps and ten times the bare products."""
    named = make_parameters("50m", torch.device("cpu"), torch.float32)
    ours, theirs = frugal_opt.LeanAdamW(named, lr=1e-5), torch.optim.AdamW(named, lr=1e-5)
    calls = ours.step, theirs.step, two_products(named, quarter_rank(named) // 4)
    sums = [[*map(sum, zip(*([*map(seconds, calls)] for _ in range(10)), strict=True))] for _ in range(rounds + 1)][1:]
    return {key: statistics.median(each[0] / each[at] for each in sums) for at, key in ((1, "whole"), (2, "products"))}


def count_launches() -> dict[str, int]:
    kinds = {"step": (False, False), "refresh": (False, True), "pass": (True, False), "refresh_in_pass": (True, True)}
    return {f"{key}_launches": launches.count("llama-3-8b", *kind).total() for key, kind in kinds.items()}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=500, help="for the times (default: 500)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    args = parser.parse_args(argv)
    samples = max(1, args.samples)
    costs = time_tiny_steps(samples) | time_whole_steps(1 + samples // 250) | count_launches()
    report.publish({"dtype": "float32", "host_cost": costs}, torch.device("cpu"), args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
