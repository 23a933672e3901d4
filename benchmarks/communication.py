"""The bytes that an optimizer sends under FSDP2, per step and per refresh.

    python benchmarks/communication.py --model llama-7b --ranks 8 64

A figure is the payload that rank 0 hands to collective calls. A ring all-reduce puts about twice that on the wire.
It is computed from the shapes, and the tests hold it equal to what `measure` counts in real steps.
"""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import frugal_opt
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.optimizer import param_table_of
from frugal_opt.projections.traits import LowRank
from frugal_opt.reports.render.text import format_bytes, table
from frugal_opt.stepping import batched_refresh, column_guard

SETTINGS: dict[str, tuple[type[frugal_opt.PartitionedOptimizer], dict[str, Any]]] = {
    "LeanAdamW": (frugal_opt.LeanAdamW, {}),
    "AdamSN": (frugal_opt.AdamSN, {}),
    "AdamSNSM": (frugal_opt.AdamSNSM, {}),
    "GaLore": (frugal_opt.GaLore, {}),
    "Frugal": (frugal_opt.Frugal, {}),
    "Frugal, columns": (frugal_opt.Frugal, {"projection": "columns"}),
    "BAdam": (frugal_opt.BAdam, {}),
}


class Traffic(NamedTuple):
    step: int
    refresh: int  # on top of that step, with the column guard's measurement


def llama_parameters(preset: str, device: str) -> nn.ParameterList:
    """A LLaMA's float32 parameters in their order. Only the shapes matter here."""
    config = PRESETS[preset]
    width, mlp, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    layer = [*[(width, width)] * 4, (mlp, width), (mlp, width), (width, mlp), (width,), (width,)]
    shapes = [(vocabulary, width), *layer * config["num_hidden_layers"], (width,), (vocabulary, width)]
    return nn.ParameterList(torch.zeros(shape, device=device) for shape in shapes)


def build(name: str, params: nn.ParameterList) -> frugal_opt.PartitionedOptimizer:
    cls, options = SETTINGS[name]
    return cls(list(params), **options)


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
        if isinstance(projection, LowRank):
            # A batch sends the gradient's size only where the rows are cut.
            refresh += 4 * (not columns_are_cut or not batched_refresh.can_take(entry))
            refresh += projection.traffic(rows, columns, rule.rank, ranks, columns_are_cut)
        if columns_are_cut and entry.options.step.on_refresh == "carry":
            refresh += low
        refresh += 4 * (columns + entry.options.step.masks_zeros) * rule.column_guard
    return Traffic(step, refresh)


def bytes_sent_in_step(optimizer: torch.optim.Optimizer) -> int:
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
    ):
        optimizer.step()
    payloads = [call.args[0] for call in all_reduce.mock_calls] + [call.args[1] for call in all_to_all.mock_calls]
    return sum(payload.nbytes for payload in payloads)


def measure(name: str, preset: str) -> Traffic:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    holder = nn.Module()
    holder.params = params = llama_parameters(preset, "cpu")
    fully_shard(holder, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = build(name, params)
    for param in params:
        param.grad = torch.zeros_like(param)
        param.grad.to_local().normal_()
    optimizer.step()
    ordinary = bytes_sent_in_step(optimizer)
    if "update_gap" in optimizer.defaults:
        optimizer.param_groups[0]["update_gap"] = 2
    for state in optimizer.state.values():
        state["step"].fill_(column_guard.GAP)
    return Traffic(ordinary, bytes_sent_in_step(optimizer) - ordinary)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=list(PRESETS), default="llama-tiny")
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    arguments = parser.parse_args(argv)
    rows = {name: [compute(name, arguments.model, ranks) for ranks in arguments.ranks] for name in SETTINGS}
    header = ["optimizer", *(f"{what}, {ranks} ranks" for ranks in arguments.ranks for what in Traffic._fields)]
    print(table(header, [[name, *(format_bytes(size) for cell in row for size in cell)] for name, row in rows.items()]))


if __name__ == "__main__":
    main()
