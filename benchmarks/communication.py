"""The bytes that an optimizer sends under FSDP2, per step and per refresh.

    python benchmarks/communication.py --model llama-7b --ranks 8

A figure is the payload that rank 0 hands to collective calls. A ring all-reduce puts about twice that on the wire.
It is computed from the shapes, and the tests hold it equal to what `measure` counts in real steps.
"""

import argparse
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import frugal_opt
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.optimizer import param_table_of
from frugal_opt.projections.traits import LowRank
from frugal_opt.reports.estimate.models import Llama, Shapes
from frugal_opt.reports.render.text import format_bytes, table
from frugal_opt.stepping import batched_refresh, column_guard

SETTINGS = ("LeanAdamW", "AdamSN", "AdamSNSM", "GaLore", "Frugal", "Frugal-columns", "BAdam")


class Traffic(NamedTuple):
    step: int
    refresh: int  # on top of that step, with the column guard's measurement


def llama_parameters(preset: str, device: str) -> nn.ParameterList:
    """A LLaMA's float32 parameters in their order. Only the shapes matter here."""
    model = Llama(Shapes(**PRESETS[preset]), torch.float32)  # type: ignore[arg-type]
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=PRESETS, default="llama-7b")
    parser.add_argument("--ranks", type=int, default=8)
    args = parser.parse_args()
    rows = [[name, *map(format_bytes, compute(name, args.model, args.ranks))] for name in SETTINGS]
    print(table(["optimizer", *Traffic._fields], rows))
