"""Keeps the jobs of parameters that step together in the backends' own form, so that a step only fills in numbers."""

from collections import defaultdict
from itertools import chain, compress
from typing import Any

from torch import Tensor

from frugal_opt import backends, sharding
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.specs.scalars import NO_SCALARS
from frugal_opt.stepping import counters
from frugal_opt.stepping.entry import ParamEntry, Prepared


def tensor_signature(params: list[Tensor], states: Any) -> object:
    """Where the weights, gradients and state lie, and how. It keeps none of them alive.

    Kernels are pointed at addresses, so each step takes it anew, and every read here counts.
    """
    weights, placements = params, None
    try:
        grads: list[Any] = [weight.grad for weight in weights]
        own = [*map(states.get, weights)]
        names, values = [*chain.from_iterable(own)], [*chain.from_iterable(map(dict.values, own))]
        # A smaller tensor may have been given a freed one's address, but a count's memory is never freed.
        large = [*compress(values, counters.are_no_counts(tuple(names)))]
        objects = [*map(id, large)]  # another view of the same memory is another object
        if not sharding.are_plain(weights):
            placements = [getattr(grad, "placements", None) for grad in grads]
            values += [part for weight in weights if type(weight) is PackedWeight for part in weight.parts[1:]]
            weights, grads, values, large = ([*map(sharding.local, each)] for each in (weights, grads, values, large))
        both = weights + grads
        strides = all(map(Tensor.is_contiguous, both)) or [*map(Tensor.stride, both)]
        places = [*map(Tensor.data_ptr, weights + values)], [tensor.nbytes for tensor in grads + large]
        return (
            names,
            objects,
            places,
            strides,
            placements,
            [grad.dtype for grad in grads],
            any(map(Tensor.is_neg, grads)),
        )
    except (AttributeError, TypeError, RuntimeError):  # no state, a number in it, or a sparse gradient
        return object()


def is_prepared(entry: ParamEntry) -> bool:
    return entry.prepared is not None and entry.prepared.signature == tensor_signature([entry.param], entry.states)


def prepare(entry: ParamEntry) -> None:
    """Chooses the backend and packs the job. It follows the checks and the allocation of the state."""
    name, state = entry.backend().name if entry.plan.moves else "torch", entry.state
    backend = backends.backend_choice(name, entry.options.step.backend, sharding.local(entry.param).device)
    job = entry.job(sharding.local_grad(entry.param), NO_SCALARS) if entry.has_lasting_job else None
    entry.prepared = Prepared(
        tensor_signature([entry.param], entry.states),
        backend,
        counters.cell_of(state["step"]),
        counters.cell_of(state["moment_step"]),
        counters.cell_of(state["subspace_age"]) if entry.plan.rule.rank else None,
        job and backend.call("pack", job),
    )


class PackedJobs:
    """Of prepared entries. `moving` has the places of those that move, and the later lists have places among these."""

    def __init__(self, entries: list[ParamEntry]) -> None:
        self.all_params = [entry.param for entry in entries]
        self.signature = tensor_signature(self.all_params, entries[0].states)
        grads: list[Any] = [param.grad for param in self.all_params]
        self.has_strided_grads = not all(map(Tensor.is_contiguous, grads))
        self.by_clipping_kernels: dict[backends.BackendChoice | None, list[int]] = defaultdict(list)
        for at, (entry, grad) in enumerate(zip(entries, grads, strict=True)):
            can_clip = entry.prepared.packed and type(grad) is Tensor and grad.is_contiguous()
            self.by_clipping_kernels[entry.prepared.backend if can_clip else None].append(at)
        self.moving = [at for at, entry in enumerate(entries) if entry.plan.moves]
        entries = [entries[at] for at in self.moving]
        self.params = [entry.param for entry in entries]
        plans = [*enumerate(entry.plan for entry in entries)]
        self.noisy = [at for at, plan in plans if plan.is_noisy]
        self.low_rank = [at for at, plan in plans if plan.rule.rank]
        self.guarded = [at for at, plan in plans if plan.rule.column_guard and not plan.rule.orthogonal]
        self.boosted = [at for at, plan in plans if "boost" in plan.counters and not plan.rule.orthogonal]

        places: dict[backends.BackendChoice | None, list[int]] = defaultdict(list)
        for at, entry in enumerate(entries):
            places[entry.prepared.backend if entry.prepared.packed else None].append(at)
        self.uncached = places.pop(None, [])
        self.repeaters = [
            (choice, own, backends.load(choice.backend).repeater([entries[at].prepared.packed for at in own]))
            for choice, own in places.items()
            if choice
        ]
        self.has_plain_grads = not self.uncached and sharding.are_plain(self.params)


class JobCache:
    """A backward pass steps many groups of parameters. What one step has not used is dropped at the end of the next."""

    def __init__(self) -> None:
        self._used: dict[tuple[Prepared, ...], PackedJobs] = {}
        self._last_used: dict[tuple[Prepared, ...], PackedJobs] = {}

    @property
    def is_used(self) -> bool:
        """In this step."""
        return bool(self._used)

    def find(self, entries: list[ParamEntry]) -> PackedJobs | None:
        """A tensor that has moved makes it a miss."""
        key = tuple([entry.prepared for entry in entries])
        jobs = self._used.get(key) or self._last_used.get(key)
        if jobs is None or jobs.signature != tensor_signature(jobs.all_params, entries[0].states):
            return None
        self._used[key] = jobs
        return jobs

    def add(self, entries: list[ParamEntry]) -> PackedJobs:
        jobs = self._used[tuple(entry.prepared for entry in entries)] = PackedJobs(entries)
        return jobs

    def end_step(self) -> None:
        self._last_used, self._used = self._used, {}
