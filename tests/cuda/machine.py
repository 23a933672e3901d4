"""Puts the stand-in's cards behind `torch.cuda`. Tests take the fixture `cuda`, and a script `with installed():`."""

import contextlib
import functools
import importlib
import inspect
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint
from torch.nn.parallel import comm

from frugal_opt import backends
from frugal_opt.backends import proof, reference, replicas
from frugal_opt.backends.job import Backend
from tests.cuda.stand_in import Cards, Functions, Operators

CARDS = {"sm_70": ((7, 0), 16), "sm_75": ((7, 5), 15), "sm_80": ((8, 0), 24), "sm_90": ((9, 0), 24)}


class Event:
    def __init__(self, *_, **__):
        self.record()

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)

    query = wait = synchronize = lambda *_: True


class Stream(contextlib.nullcontext):
    wait_event = wait_stream = synchronize = is_capturing = lambda *_: None
    record_event = Event


@contextlib.contextmanager
def on_the_host():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _cuda_functions(cards):
    machine, stream, (major, minor) = cards.machine, Stream(), cards.capability
    name = f"Stand-in sm_{major}{minor}"
    properties = SimpleNamespace(name=name, major=major, minor=minor, total_memory=cards.memory)
    properties.multi_processor_count = 132

    def set_device(device):
        machine.current = machine.device(device).index

    @contextlib.contextmanager
    def device(name):
        before = machine.current
        set_device(before if name in (None, -1) else name)
        try:
            yield
        finally:
            set_device(before)

    def reset_peak(device=None):
        cards.peak[machine.device(device)] = cards.allocated[machine.device(device)]

    def allocated(device=None):
        return cards.allocated[machine.device(device)]

    def peak(device=None):
        return cards.peak[machine.device(device)]

    constants = {
        **dict.fromkeys(("is_available", "is_initialized"), True),
        **dict.fromkeys(("_lazy_init", "init", "empty_cache", "set_stream", "set_per_process_memory_fraction"), None),
        **dict.fromkeys(("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"), None),
        **dict.fromkeys(("current_stream", "default_stream"), stream),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),  # random numbers come from the CPU's generator
        "is_current_stream_capturing": False,
        "device_count": cards.count,
        "get_device_capability": cards.capability,
        "get_device_name": name,
        "get_device_properties": properties,
        "stream": contextlib.nullcontext(),
    }
    return {name: functools.partial(lambda value, *_, **__: value, value) for name, value in constants.items()} | {
        **dict.fromkeys(("memory_allocated", "memory_reserved"), allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), peak),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or major >= 8,
        "current_device": lambda: machine.current,
        "set_device": set_device,
        "device": device,
        "synchronize": lambda device=None: cards.wait("synchronize"),
        "set_sync_debug_mode": functools.partial(setattr, cards, "sync_debug_mode"),
        "get_sync_debug_mode": lambda: 2 * (cards.sync_debug_mode in ("error", 2)),
        "reset_peak_memory_stats": reset_peak,
        "mem_get_info": lambda device=None: (cards.memory - allocated(device), cards.memory),
        "Event": Event,
        "Stream": Stream,
    }


def _patch_torch(patch, cards):
    for name, function in _cuda_functions(cards).items():
        for module in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(module, name):
                patch.setattr(module, name, function)
    alike = {name: name for name in ("current_stream", "synchronize", "device_count", "set_stream", "empty_cache")}
    alike |= {"device_index": "device", "current_device_index": "current_device", "set_device_index": "set_device"}
    for name, twin in alike.items():
        patch.setattr(torch.accelerator, name, getattr(torch.cuda, twin), raising=False)
    patch.setattr(torch.accelerator, "is_available", lambda: torch.cuda.is_available())
    patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("cuda"))
    patch.setattr(torch.Tensor, "record_stream", lambda *_: None, raising=False)

    def on_the_cpu(function, *args):
        return function(*("cpu" if arg == "cuda" else arg for arg in args or ["cuda"]))

    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        patch.setattr(torch, name, functools.partial(on_the_cpu, getattr(torch, name)))

    class Generator(torch._C.Generator):
        def __new__(cls, device="cpu"):
            generator = super().__new__(cls)
            generator.card = cards.machine.device(device)
            return generator

    patch.setattr(torch, "Generator", Generator)

    def restore(storage, location):
        return cards.hold(storage, cards.machine.device(location)) if location.startswith("cuda") else None

    package = 0, lambda storage: str(getattr(storage, "card", "")), restore
    patch.setattr(torch.serialization, "_package_registry", [package, *torch.serialization._package_registry])

    def grouped(lists, with_indices=False):
        groups = {}
        for index, first in enumerate(lists[0]):
            own, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
            indices += [index] * with_indices
            for members, tensors in zip(own, lists, strict=True):
                members += tensors[index : index + 1]
        return groups

    patch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)

    # A hook that runs inside an operation sees the CPU, so activation checkpointing cannot compare devices.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    patch.setitem(checks, "default", lambda tensor: (tensor.shape, tensor.dtype))

    # What DataParallel needs.
    patch.setattr(comm, "broadcast_coalesced", lambda ts, devices: [[t.detach().to(d) for t in ts] for d in devices])
    patch.setattr(comm, "gather", lambda ts, dim, device: torch.cat([t.to(device) for t in ts], dim))
    patch.setattr(comm, "scatter", lambda t, to, _, dim, __: tuple(map(torch.Tensor.to, t.chunk(len(to), dim), to)))
    patch.setattr(
        comm,
        "reduce_add_coalesced",
        lambda parts, to: tuple(sum(t.to(to) for t in ts) for ts in zip(*parts, strict=True)),
    )
    patch.setattr("torch.nn.parallel._functions._get_stream", lambda device: None)
    patch.setattr("torch.nn.parallel._functions.Scatter.forward", _scatter)


def _patch_profiler(patch, cards):
    """Every block that is larger than a number is reported as on the fullest card."""
    stop = torch.autograd._disable_profiler

    def relabelled(event):
        fields, children = event.extra_fields, [*map(relabelled, event.children)]
        if abs(size := getattr(fields, "alloc_size", 0)) > 8 and cards.allocated:
            fields = SimpleNamespace(ptr=fields.ptr, alloc_size=size, device=cards.allocated.most_common(1)[0][0])
        return SimpleNamespace(tag=event.tag, start_time_ns=event.start_time_ns, extra_fields=fields, children=children)

    def stop_and_relabel():
        events = [*map(relabelled, stop().experimental_event_tree())]
        return SimpleNamespace(experimental_event_tree=lambda: events)

    patch.setattr(torch.autograd, "_disable_profiler", stop_and_relabel)


def _scatter(context, devices, sizes, dim, tensor):
    context.dim, context.input_device = dim, tensor.device
    return comm.scatter(tensor, devices, sizes, dim, None)


def forget_verdicts(patch):
    for module, name in [(backends, "_given_up"), (backends, "_failed"), (proof, "verdicts"), (replicas, "_unshared")]:
        patch.setattr(module, name, type(getattr(module, name))())
    backends.choose.cache_clear()


def _torch_as_kernels(cards):
    """Out of the stand-in's sight, which makes a step several times as quick."""

    def call(name, first, *rest):
        subject = first[0] if isinstance(first, list) else first
        with on_the_host():
            result = getattr(reference, name)(first, *rest)
        return result if result is None else cards.place(result, getattr(subject, "weight", subject).device)

    return SimpleNamespace(**{name: functools.partial(call, name) for name in vars(Backend) if name[0] != "_"})


def _patch_kernels(patch, cards, interpreted):
    forget_verdicts(patch)
    if not interpreted:
        kernels, load = _torch_as_kernels(cards), backends.load
        patch.setattr(backends, "load", lambda name: kernels if name == "triton" else load(name))
        return
    pytest.importorskip("triton", minversion=backends.OLDEST_TRITON)
    from frugal_opt.kernels import triton_runtime, triton_tiles

    def interpret(runtime, build):
        launch = triton_runtime.Interpreter._load(runtime, build)

        def checked(programs, table, *rest):
            assert table.device == runtime.device == torch.device("cuda", torch.cuda.current_device())
            with on_the_host(), triton_runtime.Interpreter._lock:
                launch(programs, table, *rest)

        return checked

    patch.setattr(triton_runtime.Gpu, "_load", interpret)
    own = triton_tiles.TILINGS[triton_tiles.current_tiling(torch.device("cuda", 0))].has_matrix_instructions
    patch.setattr(triton_tiles, "_chosen", name := f"interpreter {own}")
    patch.setitem(triton_tiles.TILINGS, name, triton_tiles.TILINGS["interpreter"]._replace(has_matrix_instructions=own))


def _forget_devices():
    """Clears the caches whose answers depend on the machine."""
    for name, module in [*sys.modules.items()]:
        if name.startswith(("frugal_opt", "accelerate.utils", "transformers.utils.import_utils")):
            for cached in [value for value in vars(module).values() if type(value) is type(functools.cache(id))]:
                words = f"{cached.__name__} {inspect.signature(cached)}".lower()
                if any(
                    word in words for word in ("device", "signature", "backend", "cuda", "gpu", "tf32", "accelerator")
                ):
                    cached.cache_clear()


@contextlib.contextmanager
def installed(card="sm_90", count=1, gibibytes=None, interpreted=False):
    """With `interpreted`, the Triton kernels run, slowly. Without it, the torch backend answers to their name."""
    capability, usual = CARDS[card]
    cards, patch = Cards(capability, count, int((gibibytes or usual) * 2**30)), pytest.MonkeyPatch()
    run_backward, run_thread, load = torch.autograd._engine_run_backward, threading.Thread.run, _loader._load_unlocked

    def backward(*args, **kwargs):
        with Functions(cards):  # which is left while it handles `backward`, and which hooks need
            return run_backward(*args, **kwargs)

    def thread(self):
        with Functions(cards), Operators(cards):
            run_thread(self)

    def import_without_a_card(spec):
        """What a library learns as it is imported would outlast the test."""
        with on_the_host(), pytest.MonkeyPatch.context() as inner:
            inner.setattr(_loader, "_load_unlocked", load)
            inner.setattr(torch.cuda, "is_available", lambda: False)
            module = load(spec)
        _forget_devices()
        return module

    try:
        _patch_torch(patch, cards)
        _patch_profiler(patch, cards)
        _forget_devices()
        _patch_kernels(patch, cards, interpreted)
        patch.setattr(torch.autograd, "_engine_run_backward", backward)
        patch.setattr(threading.Thread, "run", thread)
        patch.setattr(_loader, "_load_unlocked", import_without_a_card)
        with Functions(cards), Operators(cards):
            yield cards
    finally:
        patch.undo()
        _forget_devices()


_loader = importlib._bootstrap
