"""Records what torch's allocators hand out, and replays it as usage over time.

torch's profiler reports every block, even the workspace that an operator holds for a moment. It does not say what a
block is for, so the caller leaves marks. A mark is itself a one-byte block, which orders it exactly among the others.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import ProfilerActivity, RecordScope, _EventType
from torch.profiler._utils import traverse_dfs

from frugal_opt.reports.inspection import tensors_in
from frugal_opt.reports.report import PASSES, UPDATE, Usage

profiler_is_busy = torch.autograd._profiler_enabled


class _Mark(NamedTuple):
    block: Tensor
    # "phase": new blocks are scratch from here on, or not. "step": one ends. "freed", or a part of `Usage`: addresses.
    kind: str
    value: Any


@dataclass(slots=True)
class _Block:
    size: int
    part: str


class _Change(NamedTuple):
    block: _Block
    sign: int
    phase: str


class Recording:
    """Starts at once. `known` holds the tensors that exist already, by part."""

    def __init__(self, device: torch.device, known: dict[str, Any]) -> None:
        self._device = device
        self._marks: list[_Mark] = []
        self._finalizers: list[weakref.finalize] = []
        self._first_blocks: dict[int, _Block] = {}
        for part, tensors in known.items():
            for storage in self._storages(tensors):
                self._adopt(storage, part)
        self._other = 0
        if device.type != "cpu":
            held = sum(block.size for block in self._first_blocks.values())
            self._other = max(0, torch.get_device_module(device).memory_allocated(device) - held)

        config = torch.autograd.profiler.profile(profile_memory=True).config()
        torch.autograd._prepare_profiler(config, {ProfilerActivity.CPU})
        # A scope that training never enters: no operator is recorded, so this is cheap and can start inside a hook.
        torch.autograd._enable_profiler(config, {ProfilerActivity.CPU}, {RecordScope.LITE_INTERPRETER})  # type: ignore[call-arg]

    def _storages(self, tensors: Any) -> Iterator[torch.UntypedStorage]:
        storages = (tensor.untyped_storage() for tensor in tensors_in(tensors) if tensor.device == self._device)
        return (storage for storage in storages if storage.nbytes())

    def _adopt(self, storage: torch.UntypedStorage, part: str) -> None:
        address = storage.data_ptr()
        if address not in self._first_blocks:
            self._first_blocks[address] = _Block(storage.nbytes(), part)
            if self._device.type == "cpu":  # its allocator is silent about blocks from before the start
                self._finalizers.append(weakref.finalize(storage, self._mark, "freed", [address]))

    def _mark(self, kind: str, value: Any = None) -> None:
        self._marks.append(_Mark(torch.empty(1, dtype=torch.uint8, device="cpu"), kind, value))

    def label(self, part: str, tensors: Any) -> None:
        """These tensors' blocks count as `part`, for their whole life."""
        self._mark(part, [storage.data_ptr() for storage in self._storages(tensors)])

    def enter(self, phase: str, scratch: bool) -> None:
        self._mark("phase", (phase, scratch))

    def end_step(self) -> None:
        self._mark("step")

    def stop(self) -> list[list[tuple[str, Usage]]]:
        """Each step's phase and usage after every change. The last list is what followed the last whole step."""
        for finalizer in self._finalizers:
            finalizer.detach()
        # Only torch's own classes set that flag, so the profiler that is running is then not this one.
        if not profiler_is_busy() or torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("Another profiler was started during frugal_opt.profile, and torch runs one at a time.")
        events = [
            (event.start_time_ns, event.extra_fields)
            for event in traverse_dfs(torch.autograd._disable_profiler().experimental_event_tree())
            if event.tag == _EventType.Allocation
        ]
        events.sort(key=lambda event: event[0])
        return self._replay(self._changes([fields for _, fields in events]))

    def _changes(self, events: list[Any]) -> list[_Change | None]:
        """Every block's birth and death, with None between steps. A block's part is final once all are read."""
        # Marks are kept alive, so each is the last event at its address.
        last = {event.ptr: index for index, event in enumerate(events) if event.device.type == "cpu"}
        marks = {last[mark.block.data_ptr()]: mark for mark in self._marks if mark.block.data_ptr() in last}
        live, phase, scratch = dict(self._first_blocks), PASSES, False
        changes: list[_Change | None] = []

        def free(address: int) -> None:
            if block := live.pop(address, None):
                changes.append(_Change(block, -1, phase))

        for index, event in enumerate(events):
            if (mark := marks.get(index)) is None:
                if event.device != self._device:
                    continue
                if event.alloc_size < 0 and event.ptr not in live and self._device.type != "cpu":
                    changes.append(_Change(_Block(-event.alloc_size, "other"), -1, phase))
                free(event.ptr)
                if event.alloc_size > 0:
                    live[event.ptr] = _Block(event.alloc_size, "scratch" if scratch else "activations")
                    changes.append(_Change(live[event.ptr], 1, phase))
            elif mark.kind == "phase":
                phase, scratch = mark.value
            elif mark.kind == "step":
                phase, scratch = PASSES, False
                changes.append(None)
            else:
                for address in live.keys() & mark.value:
                    if mark.kind == "freed":
                        free(address)
                    else:
                        live[address].part = mark.kind
        return changes

    def _replay(self, changes: list[_Change | None]) -> list[list[tuple[str, Usage]]]:
        held = Usage(other=self._other)._asdict()
        for block in self._first_blocks.values():
            held[block.part] += block.size
        steps = [[(PASSES, Usage(**held))]]
        for change in changes:
            if change is None:
                steps[-1].append((UPDATE, Usage(**held)))
                steps.append([(PASSES, Usage(**held))])
            else:
                held[change.block.part] = max(0, held[change.block.part] + change.sign * change.block.size)
                steps[-1].append((change.phase, Usage(**held)))
        return steps
