"""One parameter with all that a step needs to know about it, and access to its state."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from frugal_opt import backends, counters, quantization, randomness, sharding
from frugal_opt.backends.job import Signature
from frugal_opt.layout import label
from frugal_opt.method import Method
from frugal_opt.plan import BLOCK_PROJECTIONS, Plan, make_plan
from frugal_opt.quantization import SCALE_SUFFIX
from frugal_opt.sharding import Shard, local
from frugal_opt.view import COLUMNS, ROWS, Triple

# The tensors that describe a subspace are whole on every shard. Each runs along this axis of the view.
SUBSPACE_AXES = {"basis": COLUMNS, "slots": COLUMNS, "row_basis": ROWS, "shifts": ROWS}


@dataclass(slots=True)
class Slot:
    param: Tensor
    group: dict[str, Any]
    position: int  # in the group
    index: int  # in the optimizer
    role: str
    method: Method
    plan: Plan
    shard: Shard
    state: dict[str, Any]  # empty until the first step
    skip: Tensor | None = None  # as in `Job`. A skipped step is still counted

    @property
    def label(self) -> str:
        return label(self.group, self.position, self.index)

    def key(self, purpose: int) -> int:
        step = counters.read(self.state, "step")
        if self.method.structure.projection == "layers":  # a sharded checkpoint drops a frozen block's step count
            step = self.group["block_turn"] << 32 | self.group["block_age"]
        return randomness.key_of(step, purpose, key=randomness.parameter_key(self.method.tuning.seed, self.index))

    def in_turn(self, active: bool) -> "Slot":
        """This parameter inside or outside a block method's window. For the other methods it is itself."""
        structure = self.method.structure
        if structure.projection not in BLOCK_PROJECTIONS:
            return self
        return replace(self, plan=make_plan(structure, tuple(self.param.shape), self.param.dtype, active))

    def backend(self) -> backends.Choice:
        param = self.param
        grad_dtype = param.dtype if param.grad is None else param.grad.dtype
        signature = Signature(self.plan.rule, local(param).device, param.dtype, grad_dtype, self.plan.working_dtypes)
        try:
            return backends.choose(self.group["backend"], signature)
        except ValueError as error:
            raise ValueError(f"Cannot step {self.label}: {error}") from None

    def new_state(self) -> dict[str, Any]:
        tensors = {
            name: sharding.allocate(self.param, spec, self.plan.view) for name, spec in self.plan.tensors.items()
        }
        return {name: counters.new() for name in self.plan.counters} | tensors

    def misfit(self, state: dict[str, Any]) -> str | None:
        """How `state` differs from the plan in its keys or shapes, if it does."""
        plan = self.plan
        if len(state) != len(plan.tensors) + len(plan.counters) or not all(name in state for name in plan.counters):
            return f"its state holds {sorted(state)}, but {sorted([*plan.tensors, *plan.counters])} is needed"
        for name, spec in plan.tensors.items():
            tensor = state.get(name)
            if not isinstance(tensor, Tensor):
                return f"its state has no tensor {name!r}"
            if tensor.shape != spec.shape:
                return f"its {name!r} has shape {tuple(tensor.shape)}, but {spec.shape} is needed"
            if tensor.dtype != spec.dtype and not (tensor.is_floating_point() and spec.dtype.is_floating_point):
                return f"its {name!r} is {tensor.dtype}, but {spec.dtype} is needed"
        return None

    def has_changed_turn(self) -> bool:
        """Whether the state is that of an active block while the plan is an inactive one's, or the reverse."""
        if self.method.structure.projection not in BLOCK_PROJECTIONS or self.state.keys() != {
            *self.plan.tensors,
            *self.plan.counters,
        }:
            return False
        return (self.state["exp_avg"].numel() > 0) != (self.plan.tensors["exp_avg"].bytes > 0)

    def restored(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A private copy of state that fits, on the parameter's device and sharded like it."""
        return {name: self.copy_of(name, saved[name]) for name in (*self.plan.counters, *self.plan.tensors)}

    def copy_of(self, name: str, value: Any) -> Tensor:
        if name in self.plan.counters:
            return counters.new(value)
        tensor = sharding.allocate(self.param, self.plan.tensors[name], self.plan.view)
        sharding.copy_into(tensor, value.detach())
        return tensor

    def is_ready(self) -> bool:
        """Whether kernels can read the state as it lies. This runs for every parameter at every step."""
        return len(self.state) == len(self.plan.tensors) + len(self.plan.counters) and not self.stale_names()

    def stale_names(self) -> list[str]:
        """The entries of the state that are missing, or lie in another form than the plan's."""
        state, weight = self.state, local(self.param)
        stale = [name for name in self.plan.counters if not counters.is_in_place(state.get(name))]
        device, is_sharded = weight.device, weight is not self.param
        for name, spec in self.plan.tensors.items():
            tensor: Any = state.get(name)
            sharded = is_sharded and not spec.is_placeholder
            if not (sharding.is_sharded(tensor) if sharded else type(tensor) is Tensor) or tensor.shape != spec.shape:
                stale.append(name)
                continue
            part = local(tensor) if sharded else tensor
            if part.dtype is not spec.dtype or part.device != device or not part.is_contiguous():
                stale.append(name)
        return stale

    def read(self, name: str) -> Tensor:
        """The local tensor itself, or a float32 copy of 8-bit state."""
        if name in self.plan.quantized:
            return quantization.dequantize(name, self.state[name], self.state[name + SCALE_SUFFIX])
        return local(self.state[name])

    def write(self, name: str, value: Tensor, noise_key: int | None = None, skip: Tensor | None = None) -> None:
        if name in self.plan.quantized:
            quantization.quantize(name, value, self.state[name], self.state[name + SCALE_SUFFIX], noise_key, skip)
        else:
            stored = local(self.state[name])
            stored.copy_(value.reshape(stored.shape))

    def restart(self, name: str) -> None:
        local(self.state[name + SCALE_SUFFIX if name in self.plan.quantized else name]).zero_()

    def working_state(self) -> dict[str, Tensor]:
        """The state as a backend sees it: local, never 8-bit, and with only this shard's part of the subspace."""
        sharded = self.shard.view is not self.plan.view
        read = self.read if sharded or self.plan.quantized else self.state.__getitem__
        state = {name: read(name) for name, _ in self.plan.working_dtypes}
        if sharded:
            for name in SUBSPACE_AXES.keys() & state.keys():
                span = self.shard.span(SUBSPACE_AXES[name])
                state[name] = (
                    state[name][..., span, :] if name.endswith("basis") else state[name][..., span]
                ).contiguous()
        return state

    def moment_box(self) -> tuple[Triple, Triple]:
        """The shape of this shard's low-rank moments, and where they begin."""
        view, rank = self.shard.view, self.plan.rule.rank
        if self.plan.rule.subspace == "two_sided":
            return (view.shape[0], rank, rank), (view.start[0], 0, 0)
        if not rank or not self.shard.groups[COLUMNS]:
            return (view.shape[0], view.shape[1], rank), (view.start[0], view.start[1], 0)
        sizes, offsets = sharding.local_box(self.state["exp_avg"])
        return (view.shape[0], view.shape[1], sizes[-1]), (view.start[0], view.start[1], offsets[-1])

    def rank_span(self) -> slice:
        shape, start = self.moment_box()
        return slice(start[2], start[2] + shape[2])

    def with_whole_rank(self, part: Tensor) -> Tensor:
        """This shard's part of a low-rank tensor among zeros, so that a sum over the shards gathers it."""
        whole = torch.zeros(*part.shape[:2], self.plan.rule.rank, dtype=part.dtype, device=part.device)
        whole[:, :, self.rank_span()] = part
        return whole
