"""Follows the backward passes of one step, and steps each gradient that is final."""

import ctypes
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from frugal_opt import sharding
from frugal_opt.backward import fsdp, segments
from frugal_opt.backward.averaging import Averager
from frugal_opt.backward.buckets import Bucket, buckets_for
from frugal_opt.backward.clipping import Clipper
from frugal_opt.backward.gradients import gradient_bytes, hook_gradient
from frugal_opt.foreign.older_torch import hidden_from_dynamo
from frugal_opt.optimizer.roster import Roster
from frugal_opt.stepping import micro_steps, preparation, turns
from frugal_opt.stepping.micro_steps import MicroStep
from frugal_opt.stepping.record import ParameterRecord

_SECOND_PASS = (
    "step_in_backward has already updated the weights in an earlier backward pass, and optimizer.step() has not been "
    "called since. To accumulate gradients, run every backward pass but the last under `with handle.accumulate():`, "
    "which keeps all gradients in memory, or pass micro_batches to step_in_backward, which takes a small step in each "
    "pass. Otherwise call optimizer.step() first. This pass has changed no weight."
)
_TOO_MANY_PASSES = (
    "step_in_backward has micro_batches={count}, and this is one backward pass more. Call optimizer.step() after at "
    "most {count} passes, also to give a group up, or raise micro_batches. This pass has changed no weight."
)
_NO_MICRO_STEPS = (
    "step_in_backward cannot take a step in micro-batches: {label} {obstacle}, or accumulate the gradients, with "
    "handle.accumulate() or without step_in_backward."
)
_SECOND_GRADIENT = (
    "step_in_backward has already taken the gradient of {label}, and now it has another. If a backward pass was cut "
    "short, call optimizer.zero_grad() before the next. If the parameter is shared between reentrant checkpoint "
    "segments, use torch.utils.checkpoint with use_reentrant=False."
)
_LATE_GRADIENT = (
    "{label} was given a gradient between backward() and step(), as by code that averages .grad over ranks. With "
    "step_in_backward it had already moved by this rank's own gradient, and the new one was dropped. Change or average "
    "gradients in Tensor.register_hook, use DDP or FSDP2, or do without step_in_backward."
)
_LATE_OPTIONS = (
    "The learning rate or another option of {label} changed between backward() and step(). With step_in_backward the "
    "update happens in backward(), so this step took the earlier value. Set options before backward(), and call "
    "scheduler.step() after optimizer.step()."
)


class Stepper:
    """Sets and dicts go by a parameter's id, since a tensor's hash runs Python code."""

    def __init__(
        self, roster: Roster, clipper: Clipper, is_last_pass: Callable[[], bool], before_pass: Callable[[], None]
    ) -> None:
        self._roster, self._clipper, self._is_last_pass, self._before_pass = roster, clipper, is_last_pass, before_pass
        self._lock = threading.RLock()  # autograd runs one thread a device
        self._hooks: dict[int, RemovableHandle] = {}
        self.params: list[Tensor] = []
        self._records: list[ParameterRecord] = []
        self._seats: dict[int, tuple[ParameterRecord, Bucket, int, torch.device | None]] = {}
        self._buckets: list[Bucket] = []
        self._seated_for: object = None
        self.micro_batches = 1
        self.averager = Averager(self._on_replicas_gradient)
        self.open_step()

    @property
    def has_taken_gradients(self) -> bool:
        return bool(self._taken or self._parts_taken)

    def split_steps(self, micro_batches: int) -> None:
        if type(micro_batches) is not int or micro_batches < 1:
            raise ValueError(f"micro_batches={micro_batches!r} is not allowed. It must be a whole number, 1 or more.")
        if micro_batches == self.micro_batches:
            return
        if self.has_taken_gradients:
            raise RuntimeError("micro_batches cannot change within a step. Set it after optimizer.step().")
        if micro_batches > 1:
            refuse_micro_steps(self._roster.records)
        self.micro_batches = micro_batches

    def watches(self, params: Iterable[Tensor]) -> bool:
        return any(id(param) in self._hooks for param in params)

    def watch(self, params: list[Tensor]) -> list[Tensor]:
        """Returns those that are new. One that is missed for a step is left to `take_the_rest`, which is as exact."""
        new = [param for param in params if id(param) not in self._hooks and param.is_floating_point()]
        self._hooks.update({id(param): hook_gradient(param, self._on_gradient) for param in new})
        self.params += new
        return new

    def keep_only(self, params: list[Tensor]) -> None:
        if gone := self._hooks.keys() - map(id, params):
            self.params = [param for param in self.params if id(param) not in gone]
            self._records, self._seats, self._seated_for = [], {}, None  # they would keep the optimizer's state alive
            for key in gone:
                self._hooks.pop(key).remove()

    def open_step(self) -> None:
        self._passes = 0
        self._parts_taken: Counter[int] = Counter()
        self._stepped: set[int] = set()  # and given no gradient by autograd since
        self.averager.open_step()
        self._open_pass()

    def _open_pass(self) -> None:
        self._taken: set[int] = set()  # stepped, or waiting in a bucket
        self._held: set[int] = set()
        self._graph_tasks: set[int] = set()
        self._pass_is_over = self._has_segments = False
        segments.forget(self._hooks)
        for bucket in self._buckets:
            bucket.restart()

    @hidden_from_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        key = id(param)
        with self._lock:
            if key in self._taken or (self._pass_is_over and self._taken):
                if key not in self._held:
                    param.grad = None
                raise RuntimeError(self._why_no_more(key))
            if param.grad is None or not self._is_last_pass():
                self._stepped.discard(key)
                return
            self.await_end_of_pass()
            if key in self._held or ((self._has_segments or not self._taken) and segments.expects_more(param)):
                self._held.add(key)
                return
            if not self._taken:
                self._begin_pass()
            if seat := self._seats.get(key):
                record, bucket, size, device = seat
                self._taken.add(key)
                if key in self.averager:
                    self.averager.add(param, self._step_averaged)
                    return
                stream = device and torch.accelerator.current_stream(device)
                for records in bucket.add(record, size, stream):
                    self._step_early(records)
                if key in fsdp.ends_of_layer:
                    for alike in [bucket for bucket in self._buckets if bucket.stream == stream]:
                        self._step_early(alike.empty())

    @hidden_from_dynamo
    def _on_replicas_gradient(self, param: Tensor) -> None:
        """Also for one that is not stepped here, and has only to be averaged by the end of the pass."""
        with self._lock:
            self.averager.is_due = True
            if self._is_last_pass():
                self.await_end_of_pass()

    def _step_averaged(self, params: list[Tensor]) -> None:
        """Some may have had no gradient on this rank."""
        if keys := [id(param) for param in params if id(param) in self._hooks]:
            if not self._taken:
                self._begin_pass()
            keys = [key for key in keys if key in self._seats]
            self._taken.update(keys)
            self._step_early([self._seats[key][0] for key in keys])

    def _why_no_more(self, key: int) -> str:
        if not self._pass_is_over:
            return _SECOND_GRADIENT.format(label=self._seats[key][0].label)
        return _TOO_MANY_PASSES.format(count=self.micro_batches) if self.micro_batches > 1 else _SECOND_PASS

    def _begin_pass(self) -> None:
        self._before_pass()
        self._has_segments = segments.are_open() or len(self._graph_tasks) > 1
        self._records, self._rates, self._pass_is_over = self._roster.begin_step(), self._read_rates(), False
        params = [record.param for record in self._records]
        if self._seated_for != (marks := (self._records, [(param.requires_grad, param.device) for param in params])):
            if self.micro_batches > 1:
                refuse_micro_steps(self._records)
            buckets = buckets_for(self._records)
            self._seats = {
                id(param): (record, bucket, gradient_bytes(param), None if param.is_cpu else param.device)
                for param, record, bucket in zip(params, self._records, buckets, strict=True)
            }
            self._seated_for, self._buckets = marks, [*dict.fromkeys(buckets)]
        self._clipper.open(params)

    def _read_rates(self) -> dict[int, float]:
        return {id(group): float(group["lr"]) for group in self._roster.groups}

    def _step_early(self, records: list[ParameterRecord]) -> None:
        records = [record for record in records if record.param.grad is not None]  # a later hook may have dropped one
        if records:
            sharding.await_offload(records[-1].param)
            self._step(records)
            params = [record.param for record in records]
            self._stepped.update(map(id, params))
            if params[0].is_cpu and max([param.nbytes for param in params]) >= 2**20 and (trim := _malloc_trim()):
                trim(0)

    def _step(self, records: list[ParameterRecord]) -> None:
        for record in records:
            record.part = MicroStep(self._parts_taken[id(record.param)], self.micro_batches)
        try:
            self._clipper.take(records)
            self._roster.step(records)
        finally:
            for record in records:
                record.part = micro_steps.WHOLE_STEP
        for record in records:
            record.param.grad = None
            self._parts_taken[id(record.param)] += 1

    def await_end_of_pass(self) -> None:
        task = torch._C._current_graph_task_id()
        if task >= 0 and task not in self._graph_tasks:
            self._graph_tasks.add(task)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_of_graph_task)

    @hidden_from_dynamo
    def _end_of_graph_task(self) -> None:
        # Reentrant checkpointing runs inner passes, which end inside a node of the outer one.
        if torch._C._current_autograd_node() is None:
            # By now autograd's threads are idle, and it has made the current streams wait for every gradient.
            if self._is_last_pass():
                self.averager.finish_pass(self._step_averaged)
            for bucket in self._buckets:
                self._step_early(bucket.empty())
            self._pass_is_over = True
            if self.micro_batches > 1 and (self._taken or self._held):
                self._end_micro_batch()

    def _end_micro_batch(self) -> None:
        """What a reentrant segment shares is final now, and cannot wait for `step()`."""
        if not self._taken:
            self._begin_pass()
        self._step_early([record for record in self._records if id(record.param) in self._held])
        self._taken |= self._held
        self._held, self._passes, self._pass_is_over = set(), self._passes + 1, True
        if self._passes < self.micro_batches:
            self._open_pass()

    def abandon_broken_pass(self, cleared: Iterable[Tensor]) -> None:
        """The steps that it took stand. What waits is not stepped: the next forward pass may already have run."""
        was_cut_short = self._graph_tasks and not self._pass_is_over and torch._C._current_graph_task_id() < 0
        if was_cut_short and self.watches(cleared):
            self._clipper.finish(is_whole=False)
            self.open_step()

    def take_the_rest(self) -> str | None:
        """Steps the gradients that are still there, since the ordinary step would neither clip nor skip them.

        Returns a complaint, if something has changed since the backward pass that should not have.
        """
        self.averager.finish_pass(lambda _: None)  # after passes that only accumulated
        records, rates, complaints = self._roster.begin_step(), self._read_rates(), []
        rest = [record for record in records if record.param.grad is not None]
        for record in [record for record in rest if id(record.param) in self._stepped]:
            complaints.append(_LATE_GRADIENT.format(label=record.label))
            record.param.grad = None
        if self._stepped and (records is not self._records or rates != self._rates):
            for record in [record for record in records if id(record.param) in self._stepped]:
                earlier, group = self._seats[id(record.param)][0], id(record.group)
                if (record.options, rates[group]) != (earlier.options, self._rates.get(group)):
                    complaints.append(_LATE_OPTIONS.format(label=record.label))
        rest = [record for record in rest if record.param.grad is not None]
        preparation.check(rest)
        if rest and (self._stepped or not preparation.is_dry_run(rest)):
            self._clipper.open([record.param for record in records])
            self._step(rest)
        return next(iter(complaints), None)


def refuse_micro_steps(records: list[ParameterRecord]) -> None:
    for record in records:
        if obstacle := micro_steps.obstacle(turns.in_turn(record, True).plan):
            raise ValueError(_NO_MICRO_STEPS.format(label=record.label, obstacle=obstacle))


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    """glibc keeps freed gradients resident unless it is told not to, which would undo part of the saving."""
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
