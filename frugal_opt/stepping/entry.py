"""One parameter with all that a step needs to know about it, and access to its state."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from frugal_opt import backends, sharding
from frugal_opt.backends import maps
from frugal_opt.backends.job import Job, Signature, is_wrapper
from frugal_opt.layout import label
from frugal_opt.layout.fused import Parts
from frugal_opt.numerics import newton_schulz, packing, quantization, randomness
from frugal_opt.numerics.quantization import SCALE_SUFFIX
from frugal_opt.numerics.rounding import noise
from frugal_opt.options import RoleOptions
from frugal_opt.plan import Plan, make_plan
from frugal_opt.projections import PROJECTIONS
from frugal_opt.projections.traits import Projection
from frugal_opt.sharding import Shard, local
from frugal_opt.specs import Group
from frugal_opt.specs.rule import AFTER_PRODUCTS, WEIGHT_PARTS, mode_bases
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, Triple, pieces, swap
from frugal_opt.stepping import counters

# The tensors that describe a subspace are whole on every shard. Each runs along this axis of the view.
SUBSPACE_AXES = {"basis": COLUMNS, "slots": COLUMNS, "row_basis": ROWS, "shifts": ROWS}

# The axes of the view that each kind of subset adds up.
_SUBSET_AXES: dict[str | None, tuple[int, ...]] = {
    "rows": (COLUMNS,),
    "columns": (ROWS,),
    "tensor": (BATCH, ROWS, COLUMNS),
    "runs": (BATCH, ROWS, COLUMNS),
}


@dataclass(slots=True, eq=False)
class Prepared:
    """What stays true from step to step, while the tensors lie as they do. It keeps no large tensor alive."""

    signature: object  # as `tensor_signature` gave it
    backend: backends.BackendChoice
    step: counters.Cell
    moment_step: counters.Cell
    subspace_age: counters.Cell | None
    packed: Any  # the backend's form of the job, unless that has to be made anew at each step


@dataclass(slots=True, eq=False)
class ParamEntry:
    param: Tensor
    group: Group
    index_in_group: int
    index_in_optimizer: int
    role: str
    options: RoleOptions
    plan: Plan
    shard: Shard
    # The optimizer's whole state. Holding on to one parameter's would keep alive what a user has deleted or offloaded.
    states: dict[Tensor, dict[str, Any]]
    parts: Parts | None = None  # of a fused matrix that is orthogonalised
    prepared: Any = None  # a `Prepared`, from the first step on

    @property
    def state(self) -> dict[str, Any]:
        """Empty until the first step."""
        return self.states.get(self.param, {})

    @property
    def label(self) -> str:
        return label(self.group, self.index_in_group, self.index_in_optimizer)

    @property
    def block(self) -> int:
        return self.group["param_blocks"][self.index_in_group]

    @property
    def projection(self) -> Projection:
        return PROJECTIONS[self.options.state.projection]

    @property
    def operand_dtype(self) -> torch.dtype:
        return newton_schulz.operand_dtype(self.param.dtype, local(self.param).device)

    @property
    def subset_axes(self) -> tuple[int, ...]:
        return _SUBSET_AXES.get(self.plan.rule.subsets, ())

    @property
    def low_axes(self) -> tuple[int, ...]:
        """The axes of the view that the subspace contracts."""
        rule = self.plan.rule
        if rule.ranks:
            return BATCH, ROWS, COLUMNS
        return () if not rule.rank else (ROWS, COLUMNS) if rule.subspace == "two_sided" else (COLUMNS,)

    @property
    def mode_bases(self) -> list[str]:
        return mode_bases(len(self.plan.rule.ranks))

    @property
    def has_sharded_rank(self) -> bool:
        return self.low_axes == (COLUMNS,) and bool(self.shard.groups[COLUMNS])

    def batch_key(self, grad: Tensor) -> Hashable:
        """Equal for parameters whose gradients a backend can read as one batch. Every rank groups them alike."""
        param: Any = self.param
        placed = (param.device_mesh, param.placements) if sharding.is_sharded(param) else None
        return self.options.state, param.shape, param.dtype, grad.dtype, placed, self.prepared.backend

    def take_over_from(self, earlier: "ParamEntry | None") -> None:
        """From this parameter's last entry, what a change of options has left true."""
        is_alike = earlier and (self.plan, self.shard) == (earlier.plan, earlier.shard)
        if earlier and is_alike and self.options.step.backend == earlier.options.step.backend:
            self.prepared = earlier.prepared

    def in_turn(self, is_active: bool) -> "ParamEntry":
        """This parameter inside or outside a block method's window. Under any other method it is itself."""
        if not self.projection.turns_by:
            return self
        plan = make_plan(self.options.state, tuple(self.param.shape), self.param.dtype, is_active)
        return replace(self, plan=plan, prepared=None)

    def random_key(self, purpose: int) -> int:
        step = counters.read(self.state, "step")
        if self.projection.turns_by == "layer":  # a sharded checkpoint drops a frozen block's step count
            step = self.group["block_turn"] << 32 | self.group["block_age"]
        parameter = randomness.parameter_key(self.options.step.seed, self.index_in_optimizer)
        return randomness.key_of(step, purpose, key=parameter)

    @property
    def needs_reduction(self) -> bool:
        summed = (*self.low_axes, *self.subset_axes, *([ROWS] if self.plan.rule.sign_tolerance else []))
        return any(self.shard.groups[axis] for axis in summed)

    @property
    def has_lasting_job(self) -> bool:
        """Whether a step is one job, on the tensors themselves.

        It works on copies for 8-bit state, a share of the subspace, and a gradient that is negated or placed unlike its
        weight. An orthogonalised step has two jobs, and an operand that lies elsewhere each time.
        """
        cuts_subspace = any(self.shard.groups[SUBSPACE_AXES[name]] for name in SUBSPACE_AXES.keys() & self.plan.tensors)
        grad: Any = self.param.grad
        placements = {getattr(tensor, "placements", None) for tensor in (self.param, grad)}
        has_copies = self.plan.quantized or cuts_subspace or len(placements) > 1 or grad.is_neg()
        return not (has_copies or self.plan.rule.orthogonal or self.needs_reduction or 0 in self.shard.view.shape)

    def job(self, grad: Tensor, scalars: StepScalars, noise_key: int = 0, skip: Tensor | None = None) -> Job:
        tensors = local(self.param), grad, self.working_state()
        return Job(*tensors, self.plan.rule, self.shard.view, scalars, noise_key, self.moment_box()[1], skip)

    def backend(self) -> backends.Choice:
        try:
            choices = [backends.choose(self.options.step.backend, signature) for signature in self._signatures()]
        except ValueError as error:
            raise ValueError(f"Cannot step {self.label}: {error}") from None
        return next((choice for choice in choices if choice.note), choices[0])

    def _signatures(self) -> list[Signature]:
        """One for each job of a step."""
        param, rule, dtypes = self.param, self.plan.rule, self.plan.working_dtypes
        device, grad_dtype = local(param).device, param.dtype if param.grad is None else param.grad.dtype
        wraps, dtype = is_wrapper(local(param)), local(param).dtype
        if not rule.orthogonal:
            return [Signature(rule, device, dtype, grad_dtype, dtypes, wraps)]
        before = tuple(each for each in dtypes if each[0] not in WEIGHT_PARTS)
        after = tuple(each for each in dtypes if each[0] in AFTER_PRODUCTS)
        return [
            Signature(rule.before_products(), device, self.operand_dtype, grad_dtype, before),
            Signature(rule.after_products(), device, dtype, self.operand_dtype, after, wraps),
        ]

    def new_state(self) -> dict[str, Any]:
        counts = {name: counters.new() for name in self.plan.counters}
        return counts | {name: self.new_tensor(name) for name in self.plan.tensors}

    def new_tensor(self, name: str) -> Tensor:
        """A correction starts at random, so that a change of a tenth of a level shows in a tenth of the weights."""
        tensor = sharding.allocate(self.param, spec := self.plan.tensors[name], self.plan.view)
        if name == "compensation" and spec.dtype == torch.int8 and (codes := local(tensor)).numel():
            view, key = self.shard.view, randomness.parameter_key(self.options.step.seed, self.index_in_optimizer) >> 32
            batch, row, column = swap(view.start) if view.transposed else view.start
            for piece in pieces(codes := codes.view(*view.stored[:2], -1)):
                start = batch + piece[0].start, row + piece[1].start, column // 2
                codes[piece] = noise(codes[piece].shape, start, key, name, codes.device).bitwise_right_shift_(8) - 128
        return tensor

    def state_mismatch(self) -> str | None:
        """How the state differs from the plan in its keys or shapes, if it does."""
        plan, state = self.plan, self.state
        if len(state) != len(plan.tensors) + len(plan.counters) or not all(name in state for name in plan.counters):
            return f"its state holds {sorted(state)}, but {sorted([*plan.tensors, *plan.counters])} is needed"
        for name, spec in plan.tensors.items():
            tensor = state.get(name)
            if not isinstance(tensor, Tensor):
                return f"its state has no tensor {name!r}"
            if tensor.shape != spec.shape:
                return f"its {name!r} has shape {tuple(tensor.shape)}, but {spec.shape} is needed"
            is_cast = tensor.is_floating_point() and (spec.dtype.is_floating_point or name == "compensation")
            if tensor.dtype != spec.dtype and not is_cast:
                return f"its {name!r} is {tensor.dtype}, but {spec.dtype} is needed"
        return None

    def restored(self) -> dict[str, Any]:
        """A private copy of the state, if it fits, on the parameter's device and sharded like it."""
        return {name: self.copy_of(name, self.state[name]) for name in (*self.plan.counters, *self.plan.tensors)}

    def copy_of(self, name: str, value: Any) -> Tensor:
        if name in self.plan.counters:
            return counters.new(counters.before_cast(value, getattr(self.prepared, name, None)))
        tensor = sharding.allocate(self.param, self.plan.tensors[name], self.plan.view)
        sharding.copy_into(tensor, value.detach())
        return tensor

    def stale_names(self) -> list[str]:
        """The entries of the state that are missing, or lie in another form than the plan's."""
        state, weight = self.state, local(self.param)
        stale = [name for name in self.plan.counters if not counters.is_in_place(state.get(name))]
        device, is_sharded = weight.device, sharding.is_sharded(self.param)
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
        if name in WEIGHT_PARTS and self.options.state.is_packed:
            return cast(Any, self.param).parts[1 + WEIGHT_PARTS.index(name)]
        if name not in self.plan.quantized:
            return local(self.state[name])
        value = quantization.dequantize(name, self.state[name], self.state[name + SCALE_SUFFIX])
        if name == "exp_avg" and self.plan.has_relative_momentum:
            packing.from_relative_(*self.beside_second_moment(value))
        return value

    def write(
        self,
        name: str,
        value: Tensor,
        noise_key: int | None = None,
        skip: Tensor | None = None,
        second: Tensor | None = None,
    ) -> None:
        """Momentum may be stored relative to the second moment, so that is written first, or given as `second`."""
        if name == "exp_avg" and self.plan.has_relative_momentum:
            packing.to_relative_(*self.beside_second_moment(value := value.contiguous(), second))
        if name in self.plan.quantized:
            quantization.quantize(name, value, self.state[name], self.state[name + SCALE_SUFFIX], noise_key, skip)
        elif name == "exp_avg" and self.plan.rule.packed_bits:  # to the nearest level, since it is written only once
            matrices = value.reshape(self.shard.view.stored)
            codes, scales = packing.pack(matrices, matrices.new_tensor(2**15), self.plan.rule.packed_bits)
            local(self.state[name]).copy_(codes.view_as(local(self.state[name])))
            self.write(packing.SCALES, scales)
        else:
            stored = local(self.state[name])
            stored.copy_(value.reshape(stored.shape))

    def beside_second_moment(self, momentum: Tensor, second: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A view of contiguous momentum, and the second moment in a shape that broadcasts over it."""
        rule, view = self.plan.rule, self.shard.view
        second = self.read(str(rule.second_moment)) if second is None else second
        if rule.stateful == "adam":
            return momentum.view(second.shape), second
        matrices = momentum.view(self.moment_box()[0]) if rule.rank else view.of(momentum)
        return matrices, maps.from_subsets(second, rule, view, (slice(None), slice(None)))

    def restart(self, name: str) -> None:
        local(self.state[name + SCALE_SUFFIX if name in self.plan.quantized else name]).zero_()

    def working_state(self) -> dict[str, Tensor]:
        """The state as a backend sees it: local, never 8-bit, and with only this shard's part of the subspace."""
        state = {name: self.read(name) for name, _ in self.plan.working_dtypes}
        if any(self.shard.groups):
            for name in SUBSPACE_AXES.keys() & state.keys():
                span = self.shard.span(SUBSPACE_AXES[name])
                state[name] = (
                    state[name][..., span, :] if name.endswith("basis") else state[name][..., span]
                ).contiguous()
            if self.plan.rule.ranks:
                for name, size, at in zip(self.mode_bases, *sharding.local_box(self.param), strict=True):
                    state[name] = state[name][at : at + size]
        return state

    def moment_box(self) -> tuple[Triple, Triple]:
        """The shape of this shard's low-rank moments, and where they begin."""
        view, rank = self.shard.view, self.plan.rule.rank
        if ranks := self.plan.rule.ranks:
            return (1, ranks[0], math.prod(ranks[1:])), (0, 0, 0)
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
