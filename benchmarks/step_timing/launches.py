"""Counts what LeanAdamW would launch on a GPU. The tensors are on the meta device, and no kernel runs."""

import contextlib
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import frugal_opt
from frugal_opt import backends
from frugal_opt.interop.model_shapes import PUBLISHED
from frugal_opt.optimizer import param_table_of
from frugal_opt.reports.estimate.models import Llama, Shapes

_LAUNCH_NOTHING = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")


class _Card(TorchDispatchMode):
    """Stands in for a GPU under torch, and for the runtime under the Triton backend."""

    active = contextlib.nullcontext

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        is_read = name == "_to_copy" and kwargs.get("device") == torch.device("cpu")
        result = torch.ones_like(args[0], device="cpu") if is_read else func(*args, **kwargs)
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((args, result))):
            self.launches[name] += not (func.is_view or name in _LAUNCH_NOTHING)
        return result

    def upload(self, words: bytearray) -> None:
        self.launches["a table's upload"] += 1

    def load(self, pipeline: Any) -> list[Any]:
        return [lambda *_, build=build: self.launches.update([build.kernel.__name__]) for build in pipeline.builds]


@contextlib.contextmanager
def _installed() -> Iterator[_Card]:
    card, triton = _Card(), backends.load("triton")
    with (
        mock.patch.multiple(triton, runtime_for=lambda _: card, current_tiling=lambda _: "default"),
        mock.patch.object(triton, "has_memory", lambda _: True),
        mock.patch.object(torch.accelerator, "current_stream", mock.Mock()),
        mock.patch.dict(backends._FUSED_FOR_DEVICE, meta="triton"),
        card,
    ):
        backends.choose.cache_clear()
        yield card
    backends.choose.cache_clear()


class _Use(torch.autograd.Function):
    """Gives a weight a gradient, and launches nothing."""

    @staticmethod
    def forward(context: Any, weight: Tensor) -> Tensor:
        context.weight = weight
        return torch.zeros(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> Tensor:
        return torch.empty_like(context.weight)


def _steps(model: str, in_backward: bool) -> Generator[Counter[str], None, None]:
    """The launches of the ninth step, the tenth, and the eleventh, which refreshes and renews the column guard."""
    named = dict(Llama(Shapes(**PUBLISHED[model]), torch.bfloat16).named_parameters())
    optimizer = frugal_opt.LeanAdamW(named.items())
    for entry in param_table_of(optimizer, "count").entries:  # a first step would read values
        optimizer.state[entry.param] = entry.new_state()
        for name in entry.plan.counters:
            optimizer.state[entry.param][name].fill_(1 if name == "boost" else 8)
    with _installed() as card:
        if in_backward:
            frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
        while True:
            card.launches.clear()
            torch.stack([_Use.apply(param) for param in named.values()]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            yield +card.launches


def count(model: str, in_backward: bool, refresh: bool) -> Counter[str]:
    """Each torch operator that computes or copies counts once, as does each Triton kernel and each table's upload."""
    with contextlib.closing(_steps(model, in_backward)) as steps:
        return [next(steps) for _ in range(2 + refresh)][-1]
