"""Decides when subspaces and the column guard's scales are renewed, and gathers that work into batches.

A first subspace and first scales have to precede the step, and so does any refresh that `follows_step` rules out. All
else follows it, and takes effect from the next step. A routine refresh is on time and can run in a batch. It
keeps a thin sketch of the gradient, and so can wait for others of its shape, also where gradients come one at a time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from frugal_opt.numerics import lockstep
from frugal_opt.numerics.lockstep import Item
from frugal_opt.stepping import batched_refresh, column_guard, counters, dispatch, refresh
from frugal_opt.stepping.context import Sample, StepContext
from frugal_opt.stepping.entry import ParamEntry


class _Queue:
    """The sketches that wait on one mesh and stream. It counts only what all the ranks of that mesh have."""

    def __init__(self, entries: list[ParamEntry]) -> None:
        self.kinds: dict[Hashable, list[Sample]] = defaultdict(list)
        self.budget = batched_refresh.budget_for(entries)
        trained = (entry for entry in entries if entry.param.requires_grad and batched_refresh.can_take(entry))
        self._to_come = Counter(entry.param.shape for entry in trained)

    def add(self, kind: Hashable, sketch: Sample, cost: int) -> list[list[Sample]]:
        """Returns their batch if it has no room for as many again. `cost` is what one adds to a batch."""
        self.kinds[kind].append(sketch)
        self._to_come[shape := sketch.entries[0].param.shape] -= len(sketch.entries)
        waiting = [(key, entry) for key, samples in self.kinds.items() for each in samples for entry in each.entries]
        held = sum(cost if key == kind else batched_refresh.sketch_values(entry) for key, entry in waiting)
        # The last of a shape do not wait either, or they would lie beside the embedding's gradient.
        is_due = held + cost * len(sketch.entries) > self.budget or not self._to_come[shape]
        return [self.kinds.pop(kind)] if is_due else []


class Refresher:
    """A step calls `before_step` and `after_step`. `finish` comes before any parameter's next step."""

    def __init__(self) -> None:
        self.entries: list[ParamEntry] = []  # all of the optimizer's
        self._measured: dict[Any, list[Sample]] = defaultdict(list)
        self._queues: dict[Hashable, _Queue] = {}
        self._unconfirmed: dict[int, batched_refresh.Outcome] = {}  # by a parameter's id

    def before_step(self, context: StepContext, guarded: list[int], low_rank: list[int]) -> tuple[list[int], list[int]]:
        """Returns the places, among those given, of the entries to measure and to refresh after their step."""
        if self._unconfirmed:
            self.confirm([context.entries[at] for at in low_rank if not context.micro_steps[at].earlier])
        return _measure_first(context, guarded), _age_and_refresh(context, low_rank)

    def after_step(self, context: StepContext, to_measure: list[int], to_refresh: list[int]) -> None:
        routine = [at for at in to_refresh if _is_routine(context.entries[at])]
        if others := sorted({*to_refresh} - {*routine}):
            _refresh_and_wait(context, others)
        squares = self._sketch(context, routine) if routine else {}
        for key, own in _alike(to_measure, lambda at: _guard_key(context, at)).items():
            samples = [column_guard.sample(context.select([at]), True, squares[at]) for at in own if at in squares]
            if rest := [at for at in own if at not in squares]:
                samples.append(column_guard.sample(context.select(rest), deflates=True))
            self._measured[key] += samples

    def _sketch(self, context: StepContext, places: list[int]) -> dict[int, Tensor]:
        """Returns the squared norms of their columns, which come from the same read."""
        squares: dict[int, Tensor] = {}
        for kind, own in _alike(places, lambda at: _sketch_key(context, at)).items():
            first, device = context.entries[own[0]], context.grads[own[0]].device
            queue, cost = self._queue_of(first, device), batched_refresh.scratch_values(first, device.type)
            for part in lockstep.waves(((at, cost) for at in own), queue.budget):
                ((sketch, found),) = lockstep.run([batched_refresh.sketch(context.select(part))])
                squares.update(zip(part, found.chunk(len(part)), strict=True))
                self._finish_sketches(queue.add(kind, sketch, cost))
        return squares

    def _queue_of(self, entry: ParamEntry, device: torch.device) -> _Queue:
        """Only the ranks of one mesh see the same arrivals, and a stream only its own work."""
        place = _place_of(entry)
        if (key := (place, device.type == "cpu" or torch.accelerator.current_stream(device))) not in self._queues:
            self._queues[key] = _Queue([each for each in self.entries if _place_of(each) == place])
        return self._queues[key]

    @property
    def is_waiting(self) -> bool:
        return bool(self._queues or self._measured)

    def finish(self) -> None:
        sketched = [samples for queue in self._queues.values() for samples in queue.kinds.values()]
        measured = _joined(self._measured.values())
        self._queues.clear()
        self._measured.clear()
        self._finish_sketches(sketched)
        alike = _alike(measured, lambda kind: (column_guard.measuring_key(kind), _steps_of(kind.entries[0])))
        lockstep.run(column_guard.renew(kinds, steps - 1, deflates=True) for (_, steps), kinds in alike.items())

    def _finish_sketches(self, kinds: Iterable[list[Sample]]) -> None:
        for batch in _joined(kinds):
            self._unconfirmed |= lockstep.run([batched_refresh.finish(batch)])[0]

    def confirm(self, entries: list[ParamEntry]) -> None:
        """Takes back the count of a refresh that came to nothing, so that the next step makes up for it."""
        for entry in entries if self._unconfirmed else ():
            outcome = self._unconfirmed.pop(id(entry.param), None)
            if outcome and not outcome.are_done()[outcome.place] and entry.state.get("subspace_age") == 1:
                counters.write(entry.state, "subspace_age", entry.options.step.update_gap + 1)


def _measure_first(context: StepContext, places: list[int]) -> list[int]:
    """Returns the places of those that have scales already, and are due for new ones."""
    first: list[int] = []
    due: list[int] = []
    for at in places:
        known = context.entries[at].prepared
        step, age = known.step.value, known.moment_step if known.subspace_age is None else known.subspace_age
        # Until there is a subspace the gradient has been zero, and the first that is not must be measured.
        if (step % column_guard.GAP < 1 or not age.value) and not context.micro_steps[at].earlier:
            (due if age.value and step >= 1 else first).append(at)
    if first:
        context.clip_now(first)
        batches = _alike(first, lambda at: _guard_key(context, at)).items()
        lockstep.run(column_guard.renew([column_guard.sample(context.select(own))], step) for (_, step), own in batches)
    return due


def _age_and_refresh(context: StepContext, places: list[int]) -> list[int]:
    """Returns the places of those whose refresh follows their step."""
    now: list[int] = []
    later: list[int] = []
    for at in places:
        if context.micro_steps[at].earlier:
            continue
        entry = context.entries[at]
        age = entry.prepared.subspace_age
        if 0 < (steps := age.value // 1) < entry.options.step.update_gap:
            age.value = steps + 1
            continue
        if not steps and not entry.prepared.moment_step.value and "subset_sq" in entry.plan.tensors:
            entry.prepared.step.value = 0  # with no subspace yet, v is as new as the moments
        (later if steps and batched_refresh.follows_step(entry) else now).append(at)
    if now:
        context.clip_now(now)
        _refresh_and_wait(context, now)
    return later


def _refresh_and_wait(context: StepContext, places: list[int]) -> None:
    refresh.refresh([(context.entries[at], context.grads[at]) for at in places], dispatch.budget_for(context.entries))


def _is_routine(entry: ParamEntry) -> bool:
    return entry.prepared.subspace_age.value // 1 == entry.options.step.update_gap and batched_refresh.can_take(entry)


def _alike(items: list[Item], key: Callable[[Item], Any]) -> dict[Any, list[Item]]:
    alike = defaultdict(list)
    for item in items:
        alike[key(item)].append(item)
    return alike


def _guard_key(context: StepContext, at: int) -> tuple[object, int]:
    return column_guard.batch_key(context, at), _steps_of(context.entries[at])


def _steps_of(entry: ParamEntry) -> int:
    return max(0, counters.read(entry.state, "step"))


def _sketch_key(context: StepContext, at: int) -> Hashable:
    entry, grad = context.entries[at], context.grads[at]
    return entry.batch_key(grad), entry.options.step.on_refresh, context.clips[at] is None


def _place_of(entry: ParamEntry) -> Hashable:
    return getattr(entry.param, "device_mesh", entry.param.device)


def _joined(kinds: Iterable[list[Sample]]) -> list[Sample]:
    """In an order on which all ranks agree. After a pass that was cut short, a user may have deleted some state."""
    batches = [each for each in map(Sample.join, kinds) if all(entry.state for entry in each.entries)]
    return sorted(batches, key=lambda each: each.entries[0].index_in_optimizer)
