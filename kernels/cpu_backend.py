"""The compiled CPU backend. `frugal_opt.backends.reference` defines what it computes, and cpu/ holds its sources."""

import functools
from collections.abc import Callable
from ctypes import Structure
from typing import Any, cast

import frugal_opt.kernels.cpu_jobs as cpu_jobs
import frugal_opt.kernels.cpu_library as cpu_library
import torch
from frugal_opt.kernels.cpu_jobs import APPLY, MEASURE, PROJECT, STEP
from torch import Tensor

from frugal_opt.backends import proof, reference
from frugal_opt.backends.job import Direction, Inputs, Job, Signature, Sketch, Sums

# With fewer weights than this, waking other threads takes longer than the step.
_PARALLEL_SIZE = 2**15


def unsupported(signature: Signature) -> str | None:
    """Raises BackendUnavailableError if there would be a kernel but the library is missing or out of date."""
    rule = signature.rule
    if signature.device.type != "cpu":
        return f"it is on {signature.device}, not on the CPU"
    if rule.subspace not in cpu_jobs.SUBSPACES:
        return f"its subspace is {rule.subspace.replace('_', '-')}"
    if rule.subsets not in cpu_jobs.SUBSETS:
        kinds = {"columns": "cross the subspace's rows", "tensor": "are the whole tensor", "runs": "are runs"}
        return f"its subsets {kinds[str(rule.subsets)]}"
    if rule.column_guard and rule.subspace == "columns":
        return "it selects guarded columns"
    for name, dtype in signature.float_dtypes().items():
        if dtype not in cpu_jobs.DTYPES:
            return f"its {name} is {dtype}"
    cpu_library.best_variant()
    return None


def step(jobs: list[Job]) -> None:
    for job in jobs:
        _prove("step", job)
    if together := list(filter(_is_read_in_place, jobs)):
        repeater([*map(_pack, together)])(Inputs.of(together))
    for job in jobs:
        if not _is_read_in_place(job):  # alone, so that only one copy is alive at a time
            _run_alone(job, STEP)


def pack(job: Job) -> tuple[Structure, int] | None:
    _prove("step", job)
    return _pack(job) if _is_read_in_place(job) else None


def _pack(job: Job) -> tuple[Structure, int]:
    return cpu_jobs.pack(job, _as_matrices(job, job.weight), _as_matrices(job, job.grad)), job.weight.numel()


def repeater(packed: list[tuple[Structure, int]]) -> Callable[[Inputs], None]:
    structs, sizes = zip(*packed, strict=True)
    return functools.partial(_run, cpu_jobs.Table(structs), STEP, sum(sizes))


def project(*jobs: Job) -> Sums:
    _prove("project", jobs[0])
    return _project(*jobs)


def _project(*jobs: Job) -> Sums:
    rule, (batch, rows, _), count = jobs[0].rule, jobs[0].view.shape, len(jobs)
    sums = {}
    if rule.rank:
        sums["low"] = _empty(count, batch, rows, rule.rank)
    if rule.subsets == "rows":
        sums["subset_squares"] = _empty(count, *jobs[0].state["subset_sq"].shape)
    if rule.sign_tolerance:
        sums["row_squares"] = _empty(count, batch, rows)
    together, structs = [], []
    for job, *parts in zip(jobs if sums else (), *sums.values(), strict=True):
        own = dict(zip(sums, parts, strict=True))
        if _is_read_in_place(job):
            together.append(job)
            structs.append(cpu_jobs.pack(job, _as_matrices(job, job.weight), _as_matrices(job, job.grad), own))
        else:
            _run_alone(job, PROJECT, own)
    if together:
        _run(cpu_jobs.Table(structs), PROJECT, len(together) * jobs[0].grad.numel(), Inputs.of(together))
    return Sums(*(sums[name].flatten(0, 1) if name in sums else None for name in Sums._fields))


def sketch(*jobs: Job) -> Sketch:
    return reference.pull_back(jobs, cast(Tensor, project(*jobs).low), project)


def apply(job: Job, direction: Direction) -> None:
    _prove("apply", job)
    _run_alone(job, APPLY, direction._asdict())


def _prove(phase: proof.Phase, job: Job) -> None:
    """Each rule, dtype and orientation takes other code. Sizes are only data."""
    rule, transposed = job.rule._replace(rank=min(job.rule.rank, 1), subset_size=1), job.view.transposed
    form = phase, rule, transposed, job.weight.dtype, job.grad.dtype, *[each.dtype for each in job.state.values()]
    runs: dict[str, Callable[..., Any]] = {
        "step": lambda job: _run_alone(job, STEP),
        "project": _project,
        "apply": lambda job, direction: _run_alone(job, APPLY, direction._asdict()),
    }
    name, device = f"the CPU kernel for {rule.subspace!r}", job.weight.device
    proof.require(form, device, lambda: proof.Kernel(name, phase, job.signature, transposed, False, True, runs[phase]))


def _run_alone(job: Job, which_pass: int, between: dict[str, Any] | None = None) -> None:
    weight, grad = _as_matrices(job, job.weight), _as_matrices(job, job.grad.resolve_neg())
    table = cpu_jobs.Table([cpu_jobs.pack(job, weight, grad, between)])
    _run(table, which_pass, weight.numel(), Inputs.of([job])._replace(grads=[grad]))
    if which_pass != PROJECT and weight.data_ptr() != job.weight.data_ptr():
        job.weight.copy_(weight.view(job.weight.shape))


def _run(table: cpu_jobs.Table, which_pass: int, size: int, inputs: Inputs) -> None:
    passes = [MEASURE, which_pass] if table.fill(inputs) else [which_pass]
    cpu_library.run(table.jobs, passes, torch.get_num_threads() if size >= _PARALLEL_SIZE else 1)


def _is_read_in_place(job: Job) -> bool:
    """Three strides may not express a tensor, as for a channels-last convolution."""
    is_plain = job.weight.ndim <= 2 or (job.weight.is_contiguous() and job.grad.is_contiguous())
    return is_plain and not job.grad.is_neg()


def _as_matrices(job: Job, tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 or tensor.is_contiguous() else tensor.reshape(job.view.stored)


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
