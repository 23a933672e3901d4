"""The Triton backend: compiled on a GPU, and interpreted on CPU tensors. It computes what `backends.reference` does."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frugal_opt.backends import problems, proof
from frugal_opt.backends.job import BackendUnavailableError, Direction, Inputs, Job, Signature, Sketch, Sums, has_memory
from frugal_opt.compat.older_torch import allows_tf32

from .packed_scalars import packed
from .triton_routes import DTYPES, KernelChoice, Pipeline, Request, choose_kernels
from .triton_runtime import runtime_for
from .triton_table import MAX_PASSES, STATE_NAMES, Row
from .triton_tiles import current_tiling

# Jobs share their launches until the buffers between the passes take this much. One job alone may take more.
SCRATCH_BYTES = 2**26
# A launch on an AMD GPU holds fewer than 2 ** 32 threads.
_MAX_PROGRAMS = 2**22

_OLDEST_NVIDIA = (7, 0)


class _Layout(NamedTuple):
    request: tuple[object, ...]  # the fields of a `Request` that describe the tensors
    device: torch.device
    weight: int
    others: dict[str, int]  # the addresses of state and buffers


class _Entry(NamedTuple):
    choice: KernelChoice
    row: Row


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
        raise BackendUnavailableError("The triton backend needs an NVIDIA GPU of compute capability 7.0 or more.")
    for dtype in signature.float_dtypes().values():
        if dtype not in DTYPES:
            return f"it is {dtype}"
    if rule.subspace == "two_sided":
        return "it is projected on both sides"
    if rule.subspace == "tucker":
        return "it is projected along every mode"
    if rule.subsets not in (None, "rows", "elements"):
        kinds = {"columns": "run across the projected side", "tensor": "are whole tensors", "runs": "are runs"}
        return f"its subsets {kinds[rule.subsets]}"
    if rule.column_guard and rule.subspace in ("columns", "coordinates"):
        return f"it selects guarded {rule.subspace}"
    return None


def step(jobs: list[Job]) -> None:
    if jobs:
        _run("step", jobs, [{}] * len(jobs))


def pack(job: Job) -> _Layout:
    layout = _layout(job, {})
    _entry("step", _setting(layout.device), layout, _address_of(job.grad))  # a kernel that fails then spares the others
    return layout


def repeater(layouts: list[_Layout]) -> Callable[[Inputs], None]:
    device = layouts[0].device

    @functools.lru_cache(maxsize=2)
    def planned(
        setting: tuple[str, bool], misaligned: tuple[int, ...], clips: tuple[bool, ...]
    ) -> tuple[list[_Entry], list[_Wave]]:
        entries = [_entry("step", setting, *each) for each in zip(layouts, misaligned, clips, strict=True)]
        return entries, _waves(entries)

    def repeat(inputs: Inputs) -> None:
        addresses = [_address_of(grad) for grad in inputs.grads]
        clips = tuple([clip is not None for clip in inputs.clips])
        entries, waves = planned(_setting(device), tuple([address % 16 for address in addresses]), clips)
        _fill(entries, addresses, inputs)
        _launch(waves, device)

    return repeat


def project(*jobs: Job, trial: Pipeline | None = None) -> Sums:
    rule, (batch, rows, _), like = jobs[0].rule, jobs[0].view.shape, jobs[0].grad
    if not rule.rank and rule.subsets != "rows":
        return Sums(None, None, None)
    # A shard of a selection fills only the slots of its own columns.
    allocate = like.new_empty if rule.subspace == "basis" or not rule.rank else like.new_zeros
    low = allocate(len(jobs) * batch, rows, rule.rank, dtype=torch.float32)
    squares = _sums_for(jobs, batch * rows)
    buffers = [{"low": each, "squares": sums} for each, sums in zip(low.split(batch), squares, strict=True)]
    _run("project", [*jobs], buffers, trial)
    return Sums(
        low if rule.rank else None,
        squares.reshape(-1, *jobs[0].state["subset_sq"].shape[1:]) if rule.subsets == "rows" else None,
        squares.reshape(-1, rows).clone() if rule.sign_tolerance else None,
    )


def sketch(*jobs: Job, trial: Pipeline | None = None) -> Sketch:
    batch, _, columns = jobs[0].view.shape
    pulled = jobs[0].grad.new_empty(len(jobs) * batch, columns, jobs[0].rule.rank, dtype=torch.float32)
    sums = _sums_for(jobs, batch * (columns + 1))
    buffers = [{"pulled": each, "squares": own} for each, own in zip(pulled.split(batch), sums, strict=True)]
    _run("sketch", [*jobs], buffers, trial)
    squares, peaks = sums.reshape(-1, columns + 1).split(columns, 1)
    return Sketch(pulled, peaks[:, :, None], squares)


def _sums_for(jobs: tuple[Job, ...], size: int) -> Tensor:
    """Each job's begin on 16 bytes, or they would not all share one launch."""
    return jobs[0].grad.new_empty(len(jobs), -(-size // 4) * 4, dtype=torch.float32)[:, :size]


def apply(job: Job, direction: Direction, trial: Pipeline | None = None) -> None:
    buffers = direction._asdict()
    buffers["squares"] = buffers.pop("old_subset_sq")
    _run("apply", [job], [buffers], trial)


def _run(phase: proof.Phase, jobs: list[Job], buffers: list[dict[str, Any]], trial: Pipeline | None = None) -> None:
    """`trial` is a pipeline that the jobs must take, as it proves itself on them."""
    device, addresses = jobs[0].weight.device, [_address_of(job.grad) for job in jobs]
    setting, layouts = _setting(device), map(_layout, jobs, buffers)
    clips = [job.clip is not None for job in jobs]
    entries = [_entry(phase, setting, *each, trial) for each in zip(layouts, addresses, clips, strict=True)]
    _fill(entries, addresses, Inputs.of(jobs))
    _launch(_waves(entries), device)


def _setting(device: torch.device) -> tuple[str, bool]:
    """The tiling, and whether TF32 is allowed."""
    return current_tiling(device), allows_tf32() and not torch.version.hip


def _address_of(tensor: Tensor) -> int:
    if has_memory(tensor):
        return tensor.data_ptr()
    raise BackendUnavailableError(
        f"The triton backend needs tensors that own their memory, and got a {type(tensor).__name__} on "
        f"{tensor.device}. Use backend='torch'."
    )


def _layout(job: Job, buffers: dict[str, Tensor | None]) -> _Layout:
    """`buffers` lie between the passes. A whole step takes them from the scratch space."""
    weight, grad, state = job.weight, job.grad, {name: job.state.get(name) for name in STATE_NAMES}
    dtypes = weight.dtype, grad.dtype, tuple([None if tensor is None else tensor.dtype for tensor in state.values()])
    return _Layout(
        (job.rule, job.view, job.moment_start, weight.shape, weight.stride(), grad.stride(), *dtypes),
        weight.device,
        _address_of(weight),
        {name: tensor.data_ptr() for name, tensor in (state | buffers).items() if tensor is not None},
    )


def _entry(
    phase: proof.Phase,
    setting: tuple[str, bool],
    layout: _Layout,
    grad_address: int,
    clips: bool = False,
    trial: Pipeline | None = None,
) -> _Entry:
    aligned = (layout.weight | grad_address) % 16 == 0, math.gcd(*layout.others.values()) % 16 == 0
    fields = phase, *setting, *layout.request, *aligned, clips
    choice, device = choose_kernels(*fields, trial), layout.device
    if device.type == "cuda" and not trial:  # the interpreter compiles nothing that could be wrong
        proof.require(choice.pipeline, device, lambda: _kernel(Request(*fields), choice.pipeline, device))
    row = Row.from_buffer_copy(choice.row)
    row.weight = layout.weight
    for name, address in layout.others.items():
        setattr(row, name, address)
    return _Entry(choice, row)


def _kernel(request: Request, pipeline: Pipeline, device: torch.device) -> proof.Kernel:
    runs: dict[str, Callable[..., Any]] = {
        "step": functools.partial(_step_clipped if request.clips else _step_second, trial=pipeline),
        "project": functools.partial(project, trial=pipeline),
        "sketch": functools.partial(sketch, trial=pipeline),
        "apply": functools.partial(apply, trial=pipeline),
    }
    state = tuple((name, dtype) for name, dtype in zip(STATE_NAMES, request.state_dtypes, strict=True) if dtype)
    signature = Signature(request.rule, device, request.weight_dtype, request.grad_dtype, state)
    name, form = " with ".join(build.kernel.__name__ for build in pipeline.builds), pipeline.builds[0].form
    traits = form.transposed, form.narrows_operands, form.vector == 1
    return proof.Kernel(name, request.phase, signature, *traits, runs[request.phase])


def _step_second(job: Job, trial: Pipeline) -> None:
    """Behind another job, so that the kernel must also find its row of the table."""
    other = problems.copied(job, job.weight.device)
    other.clip = None if job.clip is None else job.clip.clone()
    _run("step", [other, job], [{}, {}], trial)


def _step_clipped(job: Job, trial: Pipeline) -> None:
    """The job's own step, from a gradient that unscaling and clipping each have to halve."""
    norm = 2 * torch.linalg.vector_norm(job.grad, dtype=torch.float32).item()
    clip = torch.tensor([0.5, norm, norm, 1, 0], dtype=torch.float32, device=job.grad.device)
    _step_second(replace(job, grad=4 * job.grad, clip=clip), trial)
    if not math.isclose(found := clip[-1].item(), norm, rel_tol=1e-4):
        raise ArithmeticError(f"It found a norm of {found}, not {norm}.")


def _fill(entries: list[_Entry], addresses: list[int], inputs: Inputs) -> None:
    for (_, row), address, _, scalars, noise_key, skip, clip in zip(entries, addresses, *inputs, strict=True):
        row.grad, row.scalars, row.noise_key = address, packed(scalars), noise_key
        row.skip = 0 if skip is None else skip.data_ptr()
        row.clip = 0 if clip is None else clip.data_ptr()


def _launch(waves: list[_Wave], device: torch.device) -> None:
    runtime = runtime_for(device)
    with runtime.active():
        launches = [runtime.load(wave.pipeline) for wave in waves]
        # Both tensors are freed on return. That is safe, since their memory is reused in the order of this stream.
        scratch = torch.empty(max(wave.scratch_bytes for wave in waves), dtype=torch.uint8, device=device)
        words = bytearray()
        spans = [(len(words) // 8, _append_rows(words, wave, scratch.data_ptr())) for wave in waves]
        table = runtime.upload(words)
        for wave, passes, (start, programs) in zip(waves, launches, spans, strict=True):
            for launch, count in zip(passes, programs, strict=False):
                launch(count, table, start, len(wave.entries))


def _waves(entries: list[_Entry]) -> list[_Wave]:
    waves: dict[Pipeline, list[_Wave]] = defaultdict(list)
    for entry in entries:
        pipeline, programs, _, scratch_bytes, _, _ = entry.choice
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


def _append_rows(words: bytearray, wave: _Wave, scratch: int) -> tuple[int, ...]:
    """Returns how many programs each pass has."""
    totals: tuple[int, ...] = (0,) * MAX_PASSES
    for (_, programs, offsets, scratch_bytes, _, inner_dimensions), row in wave.entries:
        row.first_programs = totals
        for name, offset in offsets.items():
            setattr(row, name, scratch + offset)
        words += row
        words += inner_dimensions
        totals = tuple(map(operator.add, totals, programs))
        scratch += scratch_bytes
    return totals
