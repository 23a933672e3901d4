"""The compiled CPU backend. `frugal_opt.backends.reference` defines what it computes, and cpu/ holds its sources."""

from collections.abc import Iterator

import frugal_opt.kernels.cpu_jobs as cpu_jobs
import frugal_opt.kernels.cpu_library as cpu_library
import torch
from frugal_opt.kernels.cpu_jobs import APPLY, PROJECT, STEP, Between
from torch import Tensor

from frugal_opt.backends.job import Direction, Job, Signature, Sums

# With fewer weights than this, waking other threads takes longer than the step.
_PARALLEL_SIZE = 2**15


def unsupported(signature: Signature) -> str | None:
    """Raises BackendUnavailableError if there would be a kernel but the library is missing or out of date."""
    rule = signature.rule
    if signature.device.type != "cpu":
        return f"it is on {signature.device}, not on the CPU"
    dtypes = {"weight": signature.weight_dtype, "gradient": signature.grad_dtype, **dict(signature.state_dtypes)}
    if rule.subspace not in cpu_jobs.SUBSPACES:
        return f"its subspace is {rule.subspace.replace('_', '-')}"
    if rule.subsets not in cpu_jobs.SUBSETS:
        kinds = {"columns": "cross the subspace's rows", "tensor": "are the whole tensor", "runs": "are runs"}
        return f"its subsets {kinds[str(rule.subsets)]}"
    for name, dtype in dtypes.items():
        if name != "slots" and dtype not in cpu_jobs.DTYPES:
            return f"its {name} is {dtype}"
    cpu_library.best_variant()
    return None


def step(jobs: list[Job]) -> None:
    for together in _batches([job for job in jobs if not job.skip]):
        _run(together, STEP)


def project(job: Job) -> Sums:
    rule, (batch, rows, _) = job.rule, job.view.shape

    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device="cpu")

    sums = Sums(
        low=empty(batch, rows, rule.rank) if rule.rank else None,
        subset_squares=empty(*job.state["subset_sq"].shape) if rule.subsets == "rows" else None,
        row_squares=empty(batch, rows) if rule.sign_tolerance else None,
    )
    if rule.rank or rule.subsets == "rows":
        _run([job], PROJECT, Between(**sums._asdict()))
    return sums


def apply(job: Job, direction: Direction) -> None:
    if not job.skip:
        _run([job], APPLY, Between(**direction._asdict()))


def _batches(jobs: list[Job]) -> Iterator[list[Job]]:
    """Lists of jobs to run at once, cut so that only one copy of a weight is alive at a time."""
    together: list[Job] = []
    for job in jobs:
        if together and job.weight.ndim > 2 and not (job.weight.is_contiguous() and job.grad.is_contiguous()):
            yield together
            together = []
        together.append(job)
    if together:
        yield together


def _run(jobs: list[Job], which_pass: int, between: Between | None = None) -> None:
    tensors = [(job, _as_matrices(job, job.weight), _as_matrices(job, job.grad.resolve_neg())) for job in jobs]
    threads = torch.get_num_threads() if sum(job.weight.numel() for job in jobs) >= _PARALLEL_SIZE else 1
    cpu_library.run([cpu_jobs.pack(*each, between) for each in tensors], which_pass, threads)
    for job, weight, _ in tensors:
        if which_pass != PROJECT and weight.data_ptr() != job.weight.data_ptr():
            job.weight.copy_(weight.view(job.weight.shape))


def _as_matrices(job: Job, tensor: Tensor) -> Tensor:
    """A copy only where three strides cannot express the tensor, as for a channels-last convolution."""
    return tensor if tensor.is_contiguous() else tensor.reshape(job.view.stored)
