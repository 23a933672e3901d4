"""The versions of the stored state, and the migrations by which an older run goes on under today's rules."""

import math

import torch

from frugal_opt.numerics import packing, quantization
from frugal_opt.optimizer.option_checks import is_ignored_option
from frugal_opt.sharding import local
from frugal_opt.specs import Group
from frugal_opt.specs.view import COLUMNS
from frugal_opt.stepping import counters
from frugal_opt.stepping.entry import ParamEntry

# Kept in each group: torch.distributed.checkpoint drops every other place.
FORMAT_VERSION = 4

# The options that version 2 gave to a class of version 1, each with the value at which it changes nothing.
ADDED_OPTIONS = {"side": "short", "nesterov": False, "column_guard": False, "subset_guard": False, "max_step": None}
ADDED_OPTIONS |= {"orthogonalize": False, "update_rms": 0.25, "state_bits": None}
ADDED_OPTIONS |= {"tucker": False, "update_ratio": None, "always_train": ()}

_FIRST_BOOST = 8.0  # version 1's default, which every table got for good
# Before version 3, momentum in few bits could hold noise that gave a step of hundreds of times the rate.
_LONGEST_OLD_STEP = 4


def check(saved: Group) -> None:
    version = saved.get("format_version")
    if version is None:
        raise ValueError(
            "This checkpoint was not written by frugal_opt. To go on from a torch.optim.AdamW checkpoint, "
            "call frugal_opt.convert(state_dict, optimizer)."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The checkpoint has format version {version}, but this frugal_opt reads versions 1 to {FORMAT_VERSION}. "
            "Upgrade frugal_opt."
        )


def upgraded_group(saved: Group, own: Group) -> Group:
    """`own` has the options that a new run would get. The version stays, until the group's state has followed."""
    if saved["format_version"] == FORMAT_VERSION:
        return saved
    offered = own.keys() & ADDED_OPTIONS.keys()
    upgraded = {name: ADDED_OPTIONS[name] for name in offered}
    upgraded |= {name: value for name, value in saved.items() if name in own or not is_ignored_option(name, value)}
    if saved["format_version"] > 1:
        return upgraded
    # An added option that such a group does hold is not the run's: torch fills gaps from the loading optimizer.
    if "embedding_lr_scale" not in own:
        return upgraded | {name: ADDED_OPTIONS[name] for name in offered - {"side"}}
    # LeanAdamW gets its safeguards. Only the side stays, since the momentum lies along it.
    renewed = offered | ({"embedding_lr_scale"} if saved["embedding_lr_scale"] == _FIRST_BOOST else set())
    return upgraded | {name: own[name] for name in renewed} | {"side": "short"}


def upgrade_keys(entry: ParamEntry) -> None:
    """Gives an older state the entries that today's rule needs."""
    version, state = entry.group["format_version"], entry.state
    if version < 3 and not entry.group.get("use_muon", True) and "exp_avg_sq" not in state:
        state.clear()  # the key was ignored, and AdamW has no use for the other rule's state
        return
    added = {"boost", "column_sq", "column_scale"} if version == 1 else set()
    if added := added & {*entry.plan.counters, *entry.plan.tensors}:
        state.update({name: value for name, value in entry.new_state().items() if name in added})
    if version < 4 and entry.plan.rule.orthogonal and "boost" in entry.plan.counters:
        state["boost"] = counters.new(1)  # by now its weights look trained, however they began


def upgrade_values(entry: ParamEntry) -> None:
    """Takes a private state that fits. Version 3 stores momentum in few bits relative to the second moment."""
    rule, state = entry.plan.rule, entry.state
    if entry.group["format_version"] >= 3 or not entry.plan.has_relative_momentum:
        return
    if rule.packed_bits:
        codes, scales = (local(state[name]) for name in ("exp_avg", packing.SCALES))
        momentum = packing.unpack(codes, scales, entry.shard.view.stored[COLUMNS], rule.packed_bits).contiguous()
    else:
        momentum = quantization.dequantize("exp_avg", state["exp_avg"], state["exp_avg" + quantization.SCALE_SUFFIX])
    (beta1, beta2), steps = entry.options.step.betas, max(1, counters.read(state, "moment_step"))
    usual = (1 - beta1**steps) / math.sqrt(1 - beta2**steps) * math.sqrt(rule.subset_size or 1 if rule.rank else 1)
    values, second = entry.beside_second_moment(momentum)
    limit = second.to(values.dtype).sqrt() * (_LONGEST_OLD_STEP * usual)
    values.clamp_(-limit, limit)
    entry.write("exp_avg", momentum)


@torch.no_grad()
def upgrade_in_place(entries: list[ParamEntry]) -> None:
    for entry in entries:
        if entry.state:
            upgrade_keys(entry)
        if entry.state and entry.plan.has_relative_momentum and not entry.state_mismatch():
            entry.state.update(entry.restored())
            upgrade_values(entry)
