"""Measures what a step of LeanAdamW costs the host, which on a GPU sets the pace. It needs no GPU.

python benchmarks/host_cost.py
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

import frugal_opt  # noqa: E402
from benchmarks.step_timing import report  # noqa: E402
from benchmarks.step_timing.shapes import SHAPES, NamedParameters, is_layer_matrix, make_parameters, quarter_rank  # noqa: E402

TINY = [(32, 32)] * 170 + [(32,)] * 49  # as many tensors as LLaMA-1B has


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **kwargs or {})


class Waits(TorchFunctionMode):
    """Counts what would wait for a GPU: each read of a tensor that a step has computed. Counters lie on the host."""

    READS = frozenset(("item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "linalg_eigh", "linalg_svd"))
    FOR_A_CPU_ALONE = ("frugal_opt.backward.clipping", "tolist")  # on a GPU, it keeps its factors as tensors

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.count, self._on_host = 0, {id(value) for state in optimizer.state.values() for value in state.values()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in self.READS and not (args[0].ndim == 0 and id(args[0]) in self._on_host):
            self.count += (sys._getframe(1).f_globals["__name__"], func.__name__) != self.FOR_A_CPU_ALONE
        return func(*args, **kwargs or {})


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


def count_refresh(params: list[Any], in_backward: bool = False) -> tuple[int, int]:
    """The torch calls of a refresh step, and the waits in it and in the step that follows."""
    optimizer, run = frugal_opt.LeanAdamW(params, update_gap=2), backward_pass(params) if in_backward else lambda: None
    if in_backward:
        frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    counts = []
    for _ in range(4):
        # Otherwise backward() is itself handed to Waits, which then sees nothing inside it.
        transparent = mock.patch.object(torch.autograd, "has_torch_function", lambda _: False)
        with transparent, Calls() as calls, Waits(optimizer) as waits:
            run()
            optimizer.step()
        counts.append((calls.count, waits.count))
    return counts[2][0], counts[2][1] + counts[3][1]


def all_costs(shapes: str, samples: int) -> dict[str, float]:
    few, more = (count_refresh(parameters([(32, 32)] * count))[0] for count in (100, 200))
    model = [param for _, param in make_parameters(shapes, torch.device("cpu"), torch.bfloat16)]
    (calls, waits), (backward_calls, backward_waits) = count_refresh(model), count_refresh(model, in_backward=True)
    counts = {"further": (more - few) / 100, "calls": calls, "waits": waits}
    del model
    return (
        time_whole_steps(1 + samples // 100)
        | time_tiny_steps(samples)
        | counts
        | {"backward_calls": backward_calls, "backward_waits": backward_waits}
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", default="llama-1b", choices=SHAPES, help="to count on (default: llama-1b, 10 GB)")
    parser.add_argument("--samples", type=int, default=500, help="for the times (default: 500)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    args = parser.parse_args(argv)
    measured = {"dtype": "float32", "shapes": args.shapes, "host_cost": all_costs(args.shapes, max(1, args.samples))}
    report.publish(measured, torch.device("cpu"), args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
