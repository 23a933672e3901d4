"""What an optimizer gives each parameter, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from frugal_opt import layout
from frugal_opt.compat import wrappers
from frugal_opt.interop.trainer import optimizer_of
from frugal_opt.layout.blocks import EVERY_BLOCK, NO_BLOCK
from frugal_opt.layout.roles import Evidence
from frugal_opt.optimizer import PartitionedOptimizer, param_table_of
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.reports import rates
from frugal_opt.reports.render.text import format_bytes, table
from frugal_opt.stepping import counters
from frugal_opt.stepping.entry import ParamEntry


def state_bytes(optimizer: Any) -> int:
    """Counts the memory that an optimizer's state takes now.

    Args:
        optimizer: Any torch optimizer.

    Returns:
        The bytes of every state tensor that this process holds, bases included. frugal_opt's step counts are left out.
    """
    return bytes_in(counted_state(wrappers.unwrap(optimizer)))


def counted_state(optimizer: Optimizer) -> dict[Tensor, Any]:
    """Each parameter's state without our step counts, which are bookkeeping on the host."""
    if not isinstance(optimizer, PartitionedOptimizer):
        return dict(optimizer.state)
    return {
        param: {name: value for name, value in state.items() if name not in counters.NAMES}
        for param, state in optimizer.state.items()
    }


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """The plain tensors inside containers, helper objects, sparse tensors and wrappers such as DTensor, each once."""
    seen = set() if seen is None else seen
    if id(value) in seen or callable(value):
        return
    seen.add(id(value))
    if not isinstance(value, Tensor):  # other packages keep their bases in helper objects
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for item in value if isinstance(value, list | tuple) else fields.values():
            yield from tensors_in(item, seen)
    elif isinstance(value, PackedWeight):
        yield from tensors_in(value.parts, seen)
    elif hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(value, name), Tensor):
                yield from tensors_in(inner, seen)
    elif value.is_sparse:
        yield from (value._indices(), value._values())
    elif value.layout == torch.strided:
        yield value


def bytes_in(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


@dataclass(frozen=True)
class ParameterDescription:
    name: str
    shape: tuple[int, ...]
    role: str
    block: int | None  # for methods that train layer by layer
    method: str
    backend: str
    state_bytes: int  # once the parameter has stepped, over all shards
    evidence: str = ""  # what decided the role
    rate: float | None = None  # of the next step, for the part of the gradient that has state
    remainder_rate: float | None = None  # the same for the rest. Either is None where that part does not move


class Description(str):
    """A table to print. `parameters` holds its rows, and `state_bytes` their total."""

    parameters: tuple[ParameterDescription, ...]
    state_bytes: int

    def __repr__(self) -> str:
        return str(self)


def describe(optimizer: Any) -> Description:
    """Shows each parameter's role, the evidence for it, its rule, its backend and its state. It needs no step first.

    Below that stands each role's effective rate in the next step: `lr` times every scale and boost, for the part with
    state and for the remainder. For the kinds of evidence, see docs/methods.md#evidence.

    Args:
        optimizer: One of frugal_opt's optimizers, or a `transformers.Trainer` before or after training.

    Returns:
        A table to print. Its `parameters` have `name`, `shape`, `role`, `block`, `method`, `backend`, `state_bytes`,
        `evidence`, `rate` and `remainder_rate`, and its `state_bytes` is their sum.
    """
    optimizer = optimizer_of(optimizer) if wrappers.is_trainer(optimizer) else optimizer
    param_table = param_table_of(optimizer, "describe")
    entries = param_table.foreseen()
    parameters = tuple(map(_describe, entries, layout.evidence_for(param_table.groups, param_table.module_findings)))
    total, count = sum(row.state_bytes for row in parameters), sum(entry.param.numel() for entry in entries)

    def cells(row: ParameterDescription) -> tuple[str, ...]:
        shape = " x ".join(map(str, row.shape)) or "scalar"
        return row.name, shape, row.role, row.evidence, row.method, row.backend, format_bytes(row.state_bytes)

    summary = (
        f"{type(wrappers.unwrap(optimizer)).__name__}: {format_bytes(total)} of state ({total:,} bytes) "
        f"for {count:,} parameters, {total / max(count, 1):.2f} bytes each"
    )
    header = ("parameter", "shape", "role", "evidence", "method", "backend", "state")
    rows = table(header, list(map(cells, parameters)), right_from=6)
    description = Description(f"{rows}\n\n{rates.by_role(filter(_is_trained, entries))}\n\n{summary}")
    description.parameters, description.state_bytes = parameters, total
    return description


def _is_trained(entry: ParamEntry) -> bool:
    return entry.param.requires_grad or entry.param.grad is not None or bool(entry.state)


def _describe(entry: ParamEntry, evidence: Evidence) -> ParameterDescription:
    names = entry.group.get("param_names", ())
    block = entry.block if entry.projection.turns_by == "layer" else NO_BLOCK
    trained = _is_trained(entry)
    rate = rates.rates_of(entry) if trained else rates.Rates()
    backend = "-"
    if trained and entry.plan.moves:
        choice = entry.backend()
        backend = f"{choice.name} ({choice.note})" if choice.note else choice.name
    method = ", ".join(_phrases(entry)) if trained else "frozen"
    if block != NO_BLOCK:
        method = f"{'every turn' if block == EVERY_BLOCK else f'block {block}'}: {method}"
    is_set = entry.group["role"] or entry.role != entry.group["param_roles"][entry.index_in_group]
    return ParameterDescription(
        name=names[entry.index_in_group] if entry.index_in_group < len(names) else str(entry.index_in_optimizer),
        shape=tuple(entry.param.shape),
        role=entry.role,
        block=None if block in (NO_BLOCK, EVERY_BLOCK) else block,
        method=method,
        backend=backend,
        state_bytes=entry.plan.bytes if trained else 0,
        evidence=(Evidence.OPTION if is_set else evidence).value,
        rate=rate.stateful,
        remainder_rate=rate.remainder,
    )


def _phrases(entry: ParamEntry) -> Iterator[str]:
    rule, (structure, tuning) = entry.plan.rule, entry.options
    if not entry.plan.moves:
        yield "inactive"
    if rule.stateful:
        name = {"adam": "Adam", "sgdm": "Nesterov" if tuning.nesterov else "momentum", "lion": "Lion"}[rule.stateful]
        rank = " x ".join(map(str, rule.ranks)) or rule.rank
        yield f"{name} in rank {rank} ({structure.projection})" if rule.rank else name
    if rule.state_free:
        yield {"sgd": "SGD", "sign": "sign"}[rule.state_free] + (" on the rest" if rule.stateful else "")
    if rule.subsets:
        yield "step size per " + ("coordinate" if rule.subsets == "elements" else f"{rule.subset_size} values")
    if rule.orthogonal:
        yield "orthogonalised" + (f" in {len(entry.parts.sizes)} parts" if entry.parts else "")
    is_shared = rule.subsets not in (None, "elements")
    guards = {"column": rule.column_guard, "subset": tuning.subset_guard and is_shared}
    if names := [name for name, is_on in guards.items() if is_on]:
        yield " and ".join(names) + " guard"
    if tuning.max_step and entry.plan.moves:
        yield f"up to {tuning.max_step:g} lr"
    if tuning.boost and isinstance(boost := entry.state.get("boost"), Tensor) and boost > 1:
        yield f"boost {int(boost)}"
    if entry.plan.quantized:
        yield "8-bit"
    if rule.packed_bits:
        yield f"{rule.packed_bits}-bit momentum"
    if bits := rule.weight_format.bits:
        yield f"packed in 8 + {bits} bits" if rule.weight_format.is_packed else f"{bits} correction bits"
    elif rule.weight_format.is_compensated:
        yield "float32 copy" if structure.master_weights else "Kahan"
