"""Follows the backward passes of one step, and steps each gradient that is final."""

import ctypes
import enum
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from frugal_opt import sharding
from frugal_opt.backward import segments
from frugal_opt.backward.buckets import Bucket, buckets_for
from frugal_opt.backward.clipping import Clipper
from frugal_opt.backward.ddp_reducer import DDPReducer
from frugal_opt.backward.gradients import gradient_bytes, hook_gradient
from frugal_opt.compat.older_torch import hidden_from_dynamo
from frugal_opt.specs import Group
from frugal_opt.stepping import allocation, micro_steps
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.entry import ParamEntry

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
    "step_in_backward has already taken the gradient of {label}, and now it has another. If the parameter is shared "
    "between reentrant checkpoint segments, use torch.utils.checkpoint with use_reentrant=False."
)
_LATE_GRADIENT = (
    "{label} was given a gradient between backward() and step(), as by code that averages .grad over ranks. With "
    "step_in_backward it had already moved by this rank's own gradient, and the new one was dropped. Change or average "
    "gradients in Tensor.register_hook, use DDP or FSDP2, or do without step_in_backward, which DeepSpeed must."
)


class Core(Protocol):
    """All that the backward pass needs of the optimizer's core."""

    @property
    def groups(self) -> list[Group]: ...
    @property
    def entries(self) -> list[ParamEntry]: ...
    def sync(self) -> list[ParamEntry]: ...
    def step(self, context: StepContext) -> None: ...
    def finish_refreshes(self) -> None: ...


class Reducer(Protocol):
    """Takes gradients one by one, and returns their parameters in batches that are averaged and ready to step."""

    def add(self, param: Any, size: int, stream: Any, /) -> Iterable[list[Any]]: ...
    def drain(self) -> Iterable[list[Any]]: ...


class State(enum.Enum):
    IDLE = "the next pass may step"
    RUNNING = "a pass has brought a gradient, and has not ended"
    DONE = "the step's last pass has ended, and only optimizer.step() may follow"


IDLE, RUNNING, DONE = State
_graph_task = torch._C._current_graph_task_id


# A gradient's reducer, its bytes, and what tells its stream. A named tuple is slow to unpack, and each hook does.
_Slot = tuple[Reducer, int, Callable[[], Any] | None]


class BackwardPass:
    """Sets and dicts go by a parameter's id, since a tensor's hash runs Python code."""

    def __init__(self, core: Core, clipper: Clipper, may_step: Callable[[], bool], on_begin: Callable[[], None]):
        self._core, self.clipper, self._may_step, self._on_begin = core, clipper, may_step, on_begin
        self.ddp = DDPReducer(functools.partial(BackwardPass._on_replicas_gradient, weakref.proxy(self)))
        # No proxy here, since this hook reads many attributes for every gradient.
        self._hook = functools.partial(self._on_gradient, weakref.ref(self))
        self.micro = micro_steps.Schedule()
        self._lock = threading.RLock()  # autograd runs one thread a device
        self._hooks: dict[int, Callable[[], object]] = {}  # what removes each
        self.params: list[Tensor] = []
        self._entries: dict[int, ParamEntry] = {}
        self._slots: dict[int, _Slot] = {}
        self._buckets: list[Bucket] = []
        self._slots_for: object = None
        self._latest_stream: Any = None
        self.open_step()

    def watches(self, params: Iterable[Tensor]) -> bool:
        return any(id(param) in self._hooks for param in params)

    def watch(self, params: list[Tensor]) -> None:
        """One that is missed for a pass is left to `step_the_rest`, which is as exact."""
        new = [param for param in params if id(param) not in self._hooks and param.is_floating_point()]
        self._hooks.update({id(param): hook_gradient(param, self._hook, self) for param in new})
        self.params += new

    def watch_only(self, params: list[Tensor]) -> None:
        if [*map(id, params)] != [*self._hooks]:
            for key in self._hooks.keys() - map(id, params):
                self._hooks.pop(key)()
                self._entries, self._slots_for = {}, None  # they would keep the optimizer's state alive
            self.params = [param for param in self.params if id(param) in self._hooks]
            self.watch(params)

    def split_steps(self, micro_batches: int) -> None:
        if type(micro_batches) is not int or micro_batches < 1:
            raise ValueError(f"micro_batches={micro_batches!r} is not allowed. It must be a whole number, 1 or more.")
        if micro_batches == self.micro.count:
            return
        self._recover()
        if self.stepped:
            raise RuntimeError("micro_batches cannot change within a step. Set it after optimizer.step().")
        if micro_batches > 1:
            refuse_micro_steps(self._core.entries)
        self.micro.count = micro_batches

    def close(self) -> None:
        self.open_step()
        self.watch_only([])
        self.ddp.release()

    def open_step(self) -> None:
        self.stepped: set[int] = set()  # and given no gradient by autograd since
        self.micro.open_step()
        self.ddp.open_step()
        self._open_pass()

    def _open_pass(self) -> None:
        self.state = IDLE
        self._awaited: dict[int, _Slot] = {}
        self._streams: dict[Any, Callable[[], Any]] = {}
        # autograd's graph tasks that have not ended, each with the callback that it holds for that moment.
        self._tasks: dict[int, weakref.ref[Any]] = {}
        for bucket in self._buckets:
            bucket.restart()

    @staticmethod
    @hidden_from_dynamo
    def _on_gradient(reference: Callable[[], Any], param: Tensor) -> None:
        """Most gradients only join a bucket. That needs no lock, since a bucket belongs to one device."""
        self: BackwardPass = reference()
        key = id(param)
        is_awaited = key in self._awaited and _graph_task() in self._tasks and self._is_stepping
        if not ((is_awaited and param.grad is not None) or self._admits(param)):
            return
        reducer, size, current_stream = self._awaited[key]
        if stream := current_stream and current_stream():
            self._streams[stream], self._latest_stream = current_stream, stream
        if self._has_segments and segments.still_need(param):
            return  # it waits for the end of the pass
        del self._awaited[key]
        if batches := reducer.add(param, size, stream):
            with self._lock:
                for params in batches:
                    self._step_early(params)

    def _admits(self, param: Tensor) -> bool:
        """Whether this gradient is to be stepped. The first that is begins the pass."""
        with self._lock:
            self.follow_task()
            if self._has_arrived(key := id(param)) or self.state is DONE:
                param.grad = None
                raise RuntimeError(self._why_no_more(key))
            if param.grad is None or not self._is_stepping:
                self.stepped.discard(key)
                return False
            if self.state is IDLE:
                self._begin()
            return key in self._awaited

    def _has_arrived(self, key: int) -> bool:
        """Whether it has been stepped in this pass, or waits in a reducer."""
        return self.state is RUNNING and key in self._entries and key not in self._awaited

    @hidden_from_dynamo
    def _on_replicas_gradient(self, param: Tensor) -> None:
        """Also for one that is not stepped here, and has only to be averaged by the end of the pass."""
        with self._lock:
            self.follow_task()
            self.ddp.is_due = True

    def _why_no_more(self, key: int) -> str:
        if self.state is RUNNING:
            return _SECOND_GRADIENT.format(label=self._entries[key].label)
        return _TOO_MANY_PASSES.format(count=self.micro.count) if self.micro.count > 1 else _SECOND_PASS

    def follow_task(self) -> None:
        """Has the running graph task call `_end`. Reentrant checkpointing runs inner tasks, which end inside a node."""
        if (task := _graph_task()) not in self._tasks:
            self._recover()
            self._is_stepping, self._has_segments = self._may_step(), segments.are_open()
            if task >= 0:
                self._tasks[task] = weakref.ref(callback := functools.partial(self._end, task))
                torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _recover(self) -> None:
        """A task that an exception cut short drops its callback. The steps that it took stand, and a new step opens."""
        if not all(callback() for callback in self._tasks.values()):
            self._tasks = {}
            if self.state is RUNNING:
                self._core.finish_refreshes()
                self.clipper.finish(is_whole=False)
                self.open_step()

    def _begin(self) -> None:
        self._on_begin()
        entries = self._core.sync()
        params = [entry.param for entry in entries]
        trained = [param.requires_grad for param in params]
        if (marks := (entries, self.ddp.served, trained, [param.device for param in params])) != self._slots_for:
            if self.micro.count > 1:
                refuse_micro_steps(entries)
            buckets, self._entries = buckets_for(params), dict(zip(map(id, params), entries, strict=True))
            self._slots = {
                id(param): (self.ddp if id(param) in self.ddp else bucket, gradient_bytes(param), _streams_of(param))
                for param, bucket in zip(params, buckets, strict=True)
            }
            self._large_on_cpu = {id(param) for param in params if param.is_cpu and gradient_bytes(param) >= 2**20}
            self._slots_for, self._buckets = marks, [*dict.fromkeys(buckets)]
        self.clipper.open(entries, params)
        self.state, self._awaited = RUNNING, self._slots.copy()

    def end_layer(self, params: list[Tensor], streams: Any) -> Any:
        """FSDP2's gradients are views of a layer's buffer, so none waits beyond it. Returns the stream that steps."""
        with self._lock:
            if not any(map(self._has_arrived, map(id, params))):
                return None
            with streams.stream(self._latest_stream):
                for bucket in [bucket for bucket in self._buckets if bucket.stream == self._latest_stream]:
                    self._step_early(bucket.flush())
            return self._latest_stream

    @hidden_from_dynamo
    def _end(self, task: int) -> None:
        if self._is_stepping and torch._C._current_autograd_node() is None:
            # FSDP2 calls hooks on streams of its own. Its next all-gather waits only for the current one.
            for stream, current_stream in self._streams.items():
                current_stream().wait_stream(stream)
            reducers: list[Reducer] = [self.ddp, *self._buckets]
            for reducer in reducers:
                for params in reducer.drain():
                    self._step_early(params)
            if self.state is RUNNING:
                self._step_early([self._entries[key].param for key in self._awaited])
                self._core.finish_refreshes()
                segments.outdate(param for param in self.params if id(param) in self.stepped)
                self._open_pass()
                self.state = IDLE if self.micro.end_pass() else DONE
        self._tasks.pop(task, None)

    def _step_early(self, params: list[Tensor]) -> None:
        """Under DDP some may be another optimizer's, or have had no gradient on this rank."""
        if self.state is IDLE and self.watches(params):
            self._begin()
        # A later hook may have dropped a gradient.
        if keys := [key for param in params if param.grad is not None and (key := id(param)) in self._entries]:
            sharding.await_offload(self._entries[keys[-1]].param)
            self._step([*map(self._entries.__getitem__, keys)])
            self.stepped.update(keys)
            if not self._large_on_cpu.isdisjoint(keys) and (trim := _malloc_trim()):
                trim(0)

    def _step(self, entries: list[ParamEntry]) -> None:
        context = StepContext.of(entries)
        if self.micro.count > 1:
            context.micro_steps = [self.micro.take(entry.index_in_optimizer) for entry in entries]
        self.clipper.attach(context, self.micro.count)
        self._core.step(context)
        for entry in entries:
            entry.param.grad = None

    def step_the_rest(self) -> str | None:
        """Steps the gradients that are still there, since the ordinary step would neither clip nor skip them.

        Returns a complaint if one of them should not be there.
        """
        for _ in self.ddp.drain():  # after passes that only accumulated
            pass
        if all(param.grad is None for group in self._core.groups for param in group["params"]):
            return None
        entries = self._core.sync()
        late = [entry for entry in entries if id(entry.param) in self.stepped and entry.param.grad is not None]
        for entry in late:
            entry.param.grad = None
        rest = [entry for entry in entries if entry.param.grad is not None]
        allocation.check(rest)
        if rest and (self.stepped or not allocation.is_dry_run(rest)):
            self.clipper.open(entries, [entry.param for entry in entries])
            self._step(rest)
            self.micro.end_pass()
        return _LATE_GRADIENT.format(label=late[0].label) if late else None


def refuse_micro_steps(entries: list[ParamEntry]) -> None:
    for entry in entries:
        if obstacle := micro_steps.obstacle(entry.in_turn(True).plan):
            raise ValueError(_NO_MICRO_STEPS.format(label=entry.label, obstacle=obstacle))


def _streams_of(param: Any) -> Callable[[], Any] | None:
    """What tells the current stream of its device, if that has streams."""
    if sharding.is_sharded(param):
        return torch.get_device_module(param.device_mesh.device_type).current_stream
    return None if param.is_cpu else functools.partial(torch.accelerator.current_stream, param.device)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    """glibc keeps freed gradients resident unless it is told not to, which would undo part of the saving."""
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
