"""Before a compiled kernel first touches a user's tensors, it takes a made-up step beside the torch backend."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from frugal_opt.backends import problems, reference, replicas
from frugal_opt.backends.job import BackendUnavailableError, Direction, Job, Signature
from frugal_opt.specs.view import Triple

Phase = Literal["step", "project", "sketch", "apply"]

_HOST = torch.device("cpu")
# Rows, columns and rank: some tiles of each with the last cut short, and more turns of a loop than it has stages.
_SIZES = {"cuda": (136, 328, 136), "cpu": (40, 72, 24)}
# Of the largest change. The first is for operands of 16 bits or TF32.
_NARROW_TOLERANCE, _TOLERANCE = 2.0**-6, 1e-4


class Kernel(NamedTuple):
    """Compiled code, with the kind of job that it takes."""

    name: str
    phase: Phase
    signature: Signature
    transposed: bool
    narrows_operands: bool
    takes_odd_sizes: bool
    run: Callable[..., Any]  # the phase, for one job of any size

    def problem(self, size: Triple) -> Job:
        (rows, columns, rank), extra = size, 3 * self.takes_odd_sizes
        return problems.made_up(self.signature, self.transposed, (rows + extra, columns + extra, rank))

    def __str__(self) -> str:
        rule, _, weight, grad, state = self.signature[:5]
        parts: list[Any] = [
            rule.subspace,
            rule.stateful,
            rule.state_free,
            rule.subsets,
            rule.column_guard and "guarded",
        ]
        parts += [rule.packed_bits and f"{rule.packed_bits} bits", self.transposed and "transposed"]
        parts += [self.takes_odd_sizes and "any width"]
        dtypes = "/".join(dict.fromkeys(map(str, (weight, grad, *dict(state).values())))).replace("torch.", "")
        return f"{self.name} ({self.phase}: {', '.join(part for part in parts if part)}; {dtypes})"


class Verdict(NamedTuple):
    kernel: Kernel
    failure: str | None


verdicts: dict[Hashable, Verdict] = {}


def require(form: Hashable, device: torch.device, kernel: Callable[[], Kernel]) -> None:
    """Raises BackendUnavailableError unless the kernel is right. `form` names it, with one `repr` on every rank."""
    if (key := (form, device)) not in verdicts:
        made = kernel()
        # A thread of its own is out of reach of the caller's profiler, modes, default device and stream.
        with ThreadPoolExecutor(1) as pool:
            verdicts[key] = Verdict(made, replicas.agree(repr(form), lambda: pool.submit(_failure, made).result()))
    if failure := verdicts[key].failure:
        raise BackendUnavailableError(failure)


def _failure(kernel: Kernel) -> str | None:
    device, fault = kernel.signature.device, "does not compute what the torch backend does"
    try:
        with _free_to_wait(device):
            if error_of(kernel, kernel.problem(_SIZES[device.type])) <= 1:
                return None
    except BackendUnavailableError as error:
        return str(error)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's launcher and the driver raise many kinds
        fault = f"raised {error!r}"
    return f"On {name_of(device)}, {kernel.name} {fault}. Please report this, with the output of `frugal-opt check`."


@contextlib.contextmanager
def _free_to_wait(device: torch.device) -> Iterator[None]:
    """Someone who hunts for waits must not lose a kernel over this one."""
    if mode := device.type == "cuda" and torch.cuda.get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode("default")
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"this CPU ({torch.backends.cpu.get_cpu_capability()})"


def error_of(kernel: Kernel, job: Job) -> float:
    """The kernel's largest error on a made-up job, as a share of what rounding can explain."""
    actual = results_of(kernel.run, kernel.phase, job, kernel.signature.device)
    run = (lambda job: reference.step([job])) if kernel.phase == "step" else getattr(reference, kernel.phase)
    is_narrow = kernel.narrows_operands or (job.rule.subspace == "basis" and _host_narrows_operands())
    before, tolerance = problems.held_by(job), _NARROW_TOLERANCE if is_narrow else _TOLERANCE
    spacings = {"weight": problems.spacing_of(job)}
    return max(
        problems.error_of(
            actual[name].cpu(), expected, before.get(name, 0.0), tolerance, not is_narrow, spacings.get(name, 0)
        )
        for name, expected in results_of(run, kernel.phase, job, _HOST).items()
    )


def _host_narrows_operands() -> bool:
    """As `torch.set_float32_matmul_precision` can make it do, in the torch backend."""
    values = torch.full((64, 64), 1 + 2.0**-14, dtype=torch.float32, device=_HOST)
    return bool((values @ values)[0, 0] == 64)


def results_of(run: Callable[..., Any], phase: Phase, job: Job, device: torch.device) -> dict[str, Tensor]:
    """All that a phase leaves behind, from a copy of the job."""
    arguments: list[Any] = []
    if phase == "apply":
        twin = problems.copied(job, job.weight.device)
        direction = reference.update(twin, reference.project(twin))
        arguments.append(Direction(*(None if part is None else part.to(device) for part in direction)))
    job = problems.copied(job, device)
    sums = run(job, *arguments)
    results = problems.held_by(job) | (sums._asdict() if sums else {})
    return {name: tensor for name, tensor in results.items() if tensor is not None}
