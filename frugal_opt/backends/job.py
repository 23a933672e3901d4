"""What the core hands to a backend: local tensors and numbers, and nothing about optimizers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from frugal_opt.specs.rule import WEIGHT_PARTS, UpdateRule, arithmetic_dtype
from frugal_opt.specs.scalars import NO_SCALARS, StepScalars
from frugal_opt.specs.view import Triple, View

# Only an address below this can be a mere offset into memory that was freed.
LOW_ADDRESSES = 2**40


@dataclass(slots=True)
class Job:
    """One step of one parameter. `weight` and `grad` have the stored shape, with any strides."""

    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    rule: UpdateRule
    view: View
    scalars: StepScalars = NO_SCALARS
    noise_key: int = 0  # 32 bits
    moment_start: Triple = (0, 0, 0)  # where the local low-rank moments begin in the whole ones
    skip: Tensor | None = None  # one bool on the weight's device. Where it is set, no weight and no state is written
    # In place of `skip`, for kernels and a contiguous gradient: float32 (unscale, cap, eps, most, norm). The step
    # writes the norm of G = `unscale * grad` there. If finite, it steps along `G * min(cap / (norm + eps), most)`.
    clip: Tensor | None = None

    @property
    def signature(self) -> "Signature":
        weight, grad, state = self.weight, self.grad, tuple((name, tensor.dtype) for name, tensor in self.state.items())
        return Signature(
            self.rule, weight.device, weight.dtype, grad.dtype, state, any(map(is_wrapper, (weight, grad)))
        )

    def writing_direction(self, zeros: Tensor) -> "Job":
        """The job that updates the same state, leaves the weight alone, and writes U into these zeros."""
        # The bound keeps the largest float32 values from rounding to a bfloat16 infinity.
        scalars = self.scalars._replace(lr=-1.0, decay=1.0, max_step=torch.finfo(zeros.dtype).max)
        state = {name: tensor for name, tensor in self.state.items() if name not in WEIGHT_PARTS}
        return replace(self, weight=zeros, state=state, rule=self.rule.before_products(), scalars=scalars)


class Inputs(NamedTuple):
    """What changes from one step of some jobs to the next. Each list has an entry for each job."""

    grads: list[Tensor]  # laid out as before, at any address
    scalars: list[StepScalars]
    noise_keys: list[int]
    skips: list[Tensor | None]
    clips: list[Tensor | None]

    @classmethod
    def of(cls, jobs: list[Job]) -> "Inputs":
        return cls(*([getattr(job, name) for job in jobs] for name in ("grad", "scalars", "noise_key", "skip", "clip")))


def has_memory(tensor: Tensor) -> bool:
    """False once it was freed, and for a subclass that only wraps other tensors."""
    address = tensor.data_ptr()
    return address >= LOW_ADDRESSES or address != tensor.storage_offset() * tensor.itemsize


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, torch.nn.Parameter) and not has_memory(tensor)


def product_jobs(
    tensors: list[Tensor], view: View, factors: Iterable[Tensor], column_scales: Iterable[Tensor] = ()
) -> list[Job]:
    """Jobs whose `low` is `view.of(tensor) @ factor`, under the column guard if it has scales."""
    states = [{"basis": factor} for factor in factors]
    for state, scales in zip(states, column_scales, strict=False):
        state["column_scale"] = scales
    rule = UpdateRule("basis", rank=states[0]["basis"].shape[-1], column_guard="column_scale" in states[0])
    return [Job(tensor, tensor, state, rule, view) for tensor, state in zip(tensors, states, strict=True)]


def square_jobs(tensors: list[Tensor], view: View, factors: Iterable[Tensor] = ()) -> list[Job]:
    """Jobs whose `subset_squares` are the rows' sums of squares. With factors, they are product jobs too."""
    unread = {"subset_sq": tensors[0].new_empty(view.shape[:2], dtype=arithmetic_dtype(tensors[0].dtype))}
    states = [unread | {"basis": factor} for factor in factors] or [unread] * len(tensors)
    rank = states[0]["basis"].shape[-1] if "basis" in states[0] else 0
    rule = UpdateRule("basis" if rank else "empty", rank, state_free="sgd", subsets="rows", subset_size=view.shape[2])
    return [Job(tensor, tensor, state, rule, view) for tensor, state in zip(tensors, states, strict=True)]


class Sums(NamedTuple):
    """What the first pass reads from the gradient. Shards add theirs together."""

    low: Tensor | None  # L = down(G), (batch, rows, rank)
    subset_squares: Tensor | None  # shaped like `subset_sq`
    row_squares: Tensor | None  # (batch, rows), where the rule has a sign tolerance


class Sketch(NamedTuple):
    """All that a routine refresh and the column guard keep of a gradient."""

    pulled: Tensor  # G^T L / peak^2, with the guard's roots in G: (batch, columns, rank)
    peak: Tensor  # of L, which keeps the product in range. It is (batch, 1, 1), and never zero
    column_squares: Tensor  # of G itself, (batch, columns)


class Direction(NamedTuple):
    """What the second pass needs beside the gradient. Every tensor is contiguous."""

    delta: Tensor | None  # D, (batch, rows, rank)
    low: Tensor | None  # L, where the remainder's sign is taken
    denominator: Tensor | None  # sqrt(v) + eps, shaped like `subset_sq`
    sign_floor: Tensor | None  # (batch, rows)
    old_subset_sq: Tensor | None = None  # from before this step, where momentum is stored relative to it


class Signature(NamedTuple):
    """All that decides whether a backend has a kernel for a parameter."""

    rule: UpdateRule
    device: torch.device
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    state_dtypes: tuple[tuple[str, torch.dtype], ...]
    is_wrapper: bool = False  # the weight is a tensor subclass with no memory that a kernel could be pointed at

    def float_dtypes(self) -> dict[str, torch.dtype]:
        """Those of all tensors but indices and codes."""
        dtypes = {"weight": self.weight_dtype, "gradient": self.grad_dtype, **dict(self.state_dtypes)}
        return {name: dtype for name, dtype in dtypes.items() if dtype not in (torch.int8, torch.int32)}


class BackendUnavailableError(RuntimeError):
    """A backend or a kernel cannot be loaded, or is wrong. The call that raises this has written nothing."""


class Backend(Protocol):
    """A module with these functions. `frugal_opt.backends.reference` defines what they compute.

    The core passes only jobs that are supported and not empty, all on one device. It bumps the weights' versions.
    """

    def unsupported(self, signature: Signature) -> str | None:
        """Why there is no kernel for this, or None. Raises BackendUnavailableError if this machine can run none."""

    def step(self, jobs: list[Job]) -> None:
        """Project, update and apply, for jobs that need nothing from other shards."""

    def pack(self, job: Job) -> Any:
        """All of a job but its `Inputs`, or None if it cannot be kept. That keeps none of its tensors alive."""

    def repeater(self, packed: list[Any]) -> Callable[[Inputs], None]:
        """`step` for packed jobs, as long as their weights and states stay where they are."""

    def project(self, *jobs: Job) -> Sums:
        """The first pass alone, for jobs of one rule and view. Their sums are joined along the first dimension."""

    def sketch(self, *jobs: Job) -> Sketch:
        """For product jobs of one rule and view, joined likewise."""

    def apply(self, job: Job, direction: Direction) -> None:
        """The second pass alone."""
