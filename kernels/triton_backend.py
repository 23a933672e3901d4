"""The Triton backend: compiled on a GPU, and interpreted on CPU tensors. It computes what `backends.reference` does."""

import functools
import operator
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from frugal_opt.backends.job import BackendUnavailableError, Direction, Job, Signature, Sums

from .triton_routes import DTYPES, Phase, Pipeline, Route, route
from .triton_runtime import runtime_for
from .triton_table import STATE_NAMES, pack_numbers, pack_step
from .triton_tiles import current_tiling

# Jobs share their launches until the buffers between the passes take this much. One job alone may take more.
SCRATCH_BYTES = 2**26
# A launch on an AMD GPU holds fewer than 2 ** 32 threads.
_MAX_PROGRAMS = 2**22

_OLDEST_NVIDIA = (8, 0)

# D, L, the denominators, the sums of squares and the sign floors, where the caller owns them.
Buffers = tuple[Tensor | None, ...]


class _Entry(NamedTuple):
    job: Job
    route: Route
    addresses: list[int]


@dataclass(slots=True)
class _Wave:
    """Jobs that go through their pipeline together, and then leave the scratch space to the next."""

    pipeline: Pipeline
    entries: list[_Entry] = field(default_factory=list)
    scratch_bytes: int = 0
    most_programs: int = 0


def unsupported(signature: Signature) -> str | None:
    rule, device = signature.rule, signature.device
    if device.type not in ("cuda", "cpu", "meta"):
        return f"it is on {device.type}"
    if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < _OLDEST_NVIDIA:
        raise BackendUnavailableError("The triton backend needs an NVIDIA GPU of compute capability 8.0 or more.")
    floats = (dtype for name, dtype in signature.state_dtypes if name not in ("slots", "shifts"))
    for dtype in (signature.weight_dtype, signature.grad_dtype, *floats):
        if dtype not in DTYPES:
            return f"it is {dtype}"
    if rule.subspace == "two_sided":
        return "it is projected on both sides"
    if rule.subsets not in (None, "rows", "elements"):
        kinds = {"columns": "run across the projected side", "tensor": "are whole tensors", "runs": "are runs"}
        return f"its subsets {kinds[rule.subsets]}"
    return None


def step(jobs: list[Job]) -> None:
    if jobs:
        _run("step", jobs, ())


def project(job: Job) -> Sums:
    rule, device = job.rule, job.grad.device
    if not rule.rank and rule.subsets != "rows":
        return Sums(None, None, None)
    batch, rows, _ = job.view.shape
    low = squares = None
    if rule.rank:  # a shard of a selection fills only the slots of its own columns
        allocate = torch.empty if rule.subspace == "basis" else torch.zeros
        low = allocate(batch, rows, rule.rank, dtype=torch.float32, device=device)
    if rule.subsets == "rows" or rule.sign_tolerance:
        squares = torch.empty(batch, rows, dtype=torch.float32, device=device)
    _run("project", [job], (None, low, None, squares, None))
    if squares is None or rule.subsets != "rows":
        return Sums(low, None, squares)
    return Sums(low, squares.view(job.state["subset_sq"].shape), squares.clone() if rule.sign_tolerance else None)


def apply(job: Job, direction: Direction) -> None:
    _run("apply", [job], (direction.delta, direction.low, direction.denominator, None, direction.sign_floor))


def _run(phase: Phase, jobs: list[Job], buffers: Buffers) -> None:
    device = jobs[0].weight.device
    given = [0 if buffer is None else buffer.data_ptr() for buffer in buffers]
    waves = _waves(_entries(phase, jobs, given))
    runtime = runtime_for(device)
    with runtime.active():
        launches = [runtime.load(wave.pipeline) for wave in waves]
        # Both tensors are freed on return. That is safe, since their memory is reused in the order of this stream.
        scratch = torch.empty(max(wave.scratch_bytes for wave in waves), dtype=torch.uint8, device=device)
        words = bytearray()
        spans = [(len(words) // 8, _append_rows(words, wave, scratch.data_ptr(), given)) for wave in waves]
        table = runtime.upload(words)
        for wave, passes, (start, programs) in zip(waves, launches, spans, strict=True):
            for launch, count in zip(passes, programs, strict=False):
                launch(count, table, start, len(wave.entries))


def _entries(phase: Phase, jobs: list[Job], given: list[int]) -> list[_Entry]:
    tiling, tf32 = current_tiling(jobs[0].weight.device.type), _allows_tf32()
    given_bits = functools.reduce(operator.or_, given, 0)
    entries = []
    for job in jobs:
        weight, grad = job.weight, job.grad
        addresses = [weight.data_ptr(), grad.data_ptr()]
        if not all(addresses):
            raise BackendUnavailableError(
                f"The triton backend needs tensors that own their memory, and got a {type(weight).__name__} with a "
                f"{type(grad).__name__} gradient on {weight.device}. Use backend='torch'."
            )
        dtypes: list[torch.dtype | None] = []
        state_bits = given_bits
        for tensor in map(job.state.get, STATE_NAMES):
            if tensor is None:
                addresses.append(0)
                dtypes.append(None)
            else:
                addresses.append(tensor.data_ptr())
                dtypes.append(tensor.dtype)
                state_bits |= addresses[-1]
        way = route(
            phase,
            tiling,
            tf32,
            job.rule,
            job.view,
            job.moment_start,
            weight.shape,
            weight.stride(),
            grad.stride(),
            weight.dtype,
            grad.dtype,
            tuple(dtypes),
            (addresses[0] | addresses[1]) % 16 == 0,
            state_bits % 16 == 0,
        )
        entries.append(_Entry(job, way, addresses))
    return entries


def _allows_tf32() -> bool:
    # Every way to set torch's precision shows here. Its older getters raise once the newer setters are used.
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip


def _waves(entries: list[_Entry]) -> list[_Wave]:
    waves: dict[Pipeline, list[_Wave]] = defaultdict(list)
    for entry in entries:
        pipeline, programs, _, scratch_bytes, _ = entry.route
        same, most = waves[pipeline], max(programs)
        if not same or (
            same[-1].scratch_bytes + scratch_bytes > SCRATCH_BYTES or same[-1].most_programs + most > _MAX_PROGRAMS
        ):
            same.append(_Wave(pipeline))
        wave = same[-1]
        wave.entries.append(entry)
        wave.scratch_bytes += scratch_bytes
        wave.most_programs += most
    return [wave for same in waves.values() for wave in same]


def _append_rows(words: bytearray, wave: _Wave, scratch: int, given: list[int]) -> tuple[int, int, int]:
    """Returns how many programs each pass has."""
    first = second = third = 0
    for job, (_, programs, offsets, scratch_bytes, constants), addresses in wave.entries:
        buffers = given or [scratch + offset for offset in offsets]
        skip = 0 if job.skip is None else job.skip.data_ptr()
        words += pack_step(first, second, third, *addresses, *buffers, job.noise_key, skip)
        words += pack_numbers(job.numbers)
        words += constants
        first, second, third = first + programs[0], second + programs[1], third + programs[2]
        scratch += scratch_bytes
    return first, second, third
