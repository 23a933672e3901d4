"""The bytes that an optimizer sends under FSDP2, per step and per refresh.

    python benchmarks/communication.py --model llama-7b --ranks 8

A figure is the payload that rank 0 hands to collective calls. A ring all-reduce puts about twice that on the wire.
It is computed from the shapes, and the tests hold it equal to what real steps send.
"""

import argparse
import math
from typing import NamedTuple

import torch
from torch import nn

import frugal_opt
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.optimizer import param_table_of
from frugal_opt.projections.bases import TopSingular, Tracking
from frugal_opt.reports.estimate.models import Llama, Shapes
from frugal_opt.reports.render.text import format_bytes, table
from frugal_opt.stepping import batched_refresh

SETTINGS = ("LeanAdamW", "AdamSN", "AdamSNSM", "GaLore", "Frugal", "Frugal-columns", "BAdam")


class Traffic(NamedTuple):
    step: int
    refresh: int  # on top of that step, with the column guard's measurement


def llama_parameters(preset: str, device: str) -> nn.ParameterList:
    """A LLaMA's float32 parameters in their order. Only the shapes matter here."""
    model = Llama(Shapes(**PRESETS[preset]), torch.float32)
    return nn.ParameterList(torch.zeros_like(param, device=device) for param in model.parameters())


def build(name: str, params: nn.ParameterList) -> frugal_opt.PartitionedOptimizer:
    cls, _, projection = name.partition("-")
    return getattr(frugal_opt, cls)(list(params), **({"projection": projection} if projection else {}))


def compute(name: str, preset: str, ranks: int) -> Traffic:
    step = refresh = 0
    optimizer = build(name, llama_parameters(preset, "meta"))
    for entry in param_table_of(optimizer, "compute").entries:
        rule, projection = entry.plan.rule, entry.projection
        _, rows, columns = entry.plan.view.whole
        # FSDP2 cuts the stored rows, which in a transposed view are the side that gets contracted.
        columns_are_cut = entry.plan.view.transposed
        low = 4 * rows * rule.rank
        if columns_are_cut:
            step += 2 * low + (4 * rows if rule.subsets else 0)  # L, D and the subset sums
        if rule.rank:
            # A batch sends the gradient's size only where the rows are cut.
            refresh += 4 * (not columns_are_cut or not batched_refresh.can_take(entry))
        if isinstance(projection, TopSingular):  # the Gram matrix, after an all-to-all that makes the rows whole
            refresh += 8 * columns**2 + columns_are_cut * (4 * rows * math.ceil(columns / ranks) + ranks * columns)
        elif isinstance(projection, Tracking):
            refresh += 4 * rule.rank * columns + columns_are_cut * low
        if columns_are_cut and entry.options.step.on_refresh == "carry":
            refresh += low
        refresh += 4 * (columns + entry.options.step.masks_zeros) * rule.column_guard
    return Traffic(step, refresh)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=PRESETS, default="llama-7b")
    parser.add_argument("--ranks", type=int, default=8)
    args = parser.parse_args()
    rows = [[name, *map(format_bytes, compute(name, args.model, args.ranks))] for name in SETTINGS]
    print(table(["optimizer", *Traffic._fields], rows))
