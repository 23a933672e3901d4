"""What an optimizer gives each parameter, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from frugal_opt import counters, sharding, wrappers
from frugal_opt.layout.blocks import NO_BLOCK
from frugal_opt.optimizer import PartitionedOptimizer
from frugal_opt.slot import Slot
from frugal_opt.text import format_bytes, table


def state_bytes(optimizer: Any) -> int:
    """The bytes of every state tensor that this process holds now, bases included. Any torch optimizer will do."""
    return _bytes_in(list(counted_state(wrappers.unwrap(optimizer)).values()), set())


def counted_state(optimizer: Optimizer) -> dict[Tensor, Any]:
    """Each parameter's state without our step counts, which are bookkeeping on the host."""
    if not isinstance(optimizer, PartitionedOptimizer):
        return dict(optimizer.state)
    return {
        param: {name: value for name, value in state.items() if name not in counters.NAMES}
        for param, state in optimizer.state.items()
    }


def _bytes_in(value: Any, seen: set[int]) -> int:
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        part = sharding.local(value)
        return part.numel() * part.element_size()
    if isinstance(value, dict):
        return sum(_bytes_in(item, seen) for item in value.values())
    if isinstance(value, list | tuple):
        return sum(_bytes_in(item, seen) for item in value)
    # Other packages keep their bases in helper objects.
    return _bytes_in(vars(value), seen) if hasattr(value, "__dict__") and not callable(value) else 0


@dataclass(frozen=True)
class ParameterDescription:
    name: str
    shape: tuple[int, ...]
    role: str
    block: int | None  # for methods that train layer by layer
    method: str
    backend: str
    state_bytes: int  # once the parameter has stepped, over all shards


class Description(str):
    """A table to print. `parameters` holds its rows, and `state_bytes` their total."""

    parameters: tuple[ParameterDescription, ...]
    state_bytes: int

    def __repr__(self) -> str:
        return str(self)


def core_of(optimizer: Any, caller: str) -> PartitionedOptimizer:
    core = wrappers.unwrap(optimizer)
    if not isinstance(core, PartitionedOptimizer):
        raise TypeError(f"{caller} needs one of frugal_opt's optimizers, but got {type(core).__name__}.")
    return core


def describe(optimizer: Any) -> Description:
    """Each parameter's role, rule, backend and state. It allocates nothing, so it works before the first step."""
    core = core_of(optimizer, "describe")
    slots = core._survey().slots
    parameters = tuple(_describe(slot) for slot in slots)
    total, count = sum(row.state_bytes for row in parameters), sum(slot.param.numel() for slot in slots)

    rows = [
        (
            row.name,
            " x ".join(map(str, row.shape)) or "scalar",
            row.role,
            row.method,
            row.backend,
            format_bytes(row.state_bytes),
        )
        for row in parameters
    ]
    summary = (
        f"{type(core).__name__}: {format_bytes(total)} of state ({total:,} bytes) for {count:,} parameters, "
        f"{total / max(count, 1):.2f} bytes each"
    )
    text = table(("parameter", "shape", "role", "method", "backend", "state"), rows, right_from=5)
    description = Description(f"{text}\n{summary}")
    description.parameters, description.state_bytes = parameters, total
    return description


def _describe(slot: Slot) -> ParameterDescription:
    names = slot.group.get("param_names", ())
    block = slot.group["param_blocks"][slot.position] if slot.method.structure.projection == "layers" else NO_BLOCK
    trained = slot.param.requires_grad or slot.param.grad is not None or bool(slot.state)
    backend = "-"
    if trained and slot.plan.moves:
        choice = slot.backend()
        backend = f"{choice.name} ({choice.note})" if choice.note else choice.name
    method = ", ".join(_phrases(slot)) if trained else "frozen"
    return ParameterDescription(
        name=names[slot.position] if slot.position < len(names) else str(slot.index),
        shape=tuple(slot.param.shape),
        role=slot.role,
        block=None if block == NO_BLOCK else block,
        method=method if block == NO_BLOCK else f"block {block}: {method}",
        backend=backend,
        state_bytes=slot.plan.bytes if trained else 0,
    )


def _phrases(slot: Slot) -> Iterator[str]:
    rule, structure = slot.plan.rule, slot.method.structure
    if not slot.plan.moves:
        yield "inactive"
    if rule.stateful:
        name = {"adam": "Adam", "sgdm": "momentum", "lion": "Lion"}[rule.stateful]
        yield f"{name} in rank {rule.rank} ({structure.projection})" if rule.rank else name
    if rule.state_free:
        yield {"sgd": "SGD", "sign": "sign"}[rule.state_free] + (" on the rest" if rule.stateful else "")
    if rule.subsets:
        yield "step size per " + ("coordinate" if rule.subsets == "elements" else f"{rule.subset_size} values")
    if slot.plan.quantized:
        yield "8-bit"
    if rule.compensated:
        yield "float32 copy" if structure.master_weights else "Kahan"
