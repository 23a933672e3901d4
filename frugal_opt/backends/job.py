"""What the core hands to a backend: local tensors and numbers, and nothing about optimizers."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from frugal_opt.specs.scalars import StepScalars
from frugal_opt.view import Triple, View

Subspace = Literal["whole", "empty", "basis", "columns", "coordinates", "two_sided"]
Subsets = Literal["rows", "columns", "tensor", "runs", "elements"]


class Rule(NamedTuple):
    """The form of one parameter's update. Rows and columns are those of the job's view.

    State tensors are contiguous, and their batch dimension may be absent. By subspace they are:
        whole        `exp_avg`, and `exp_avg_sq` for Adam, shaped like the stored weight
        empty        none
        basis        moments (batch, rows, rank) and `basis` (batch, columns, rank)
        columns      the same moments and int32 `slots` (batch, columns): where each column lies in the moments, in
                     rising order, or `rank` if it is not in the subspace
        coordinates  the same moments, int32 `slots` and int32 `shifts` (batch, rows): element (i, j) lies at
                     (slots[j] + shifts[i]) % whole columns, if that is below `rank`
        two_sided    moments (batch, rank, rank), `basis`, and `row_basis` (batch, rows, rank)
    With subsets there is `subset_sq`, which is float32 (batch, rows) for "rows". With compensation there is
    `compensation`, shaped like the stored weight.
    """

    subspace: Subspace
    rank: int = 0
    stateful: str | None = None  # "adam", "sgdm" or "lion"
    state_free: str | None = None  # "sgd" or "sign"
    subsets: Subsets | None = None
    subset_size: int = 0
    subset_mean: bool = True
    sign_tolerance: float = 0.0  # a remainder below this share of the gradient's root mean square takes no step
    stochastic_weight: bool = False
    stochastic_state: bool = False  # applies to every bfloat16 state tensor that a step writes
    compensated: bool = False

    @property
    def subset_weight(self) -> float:
        return 1 / self.subset_size if self.subset_mean else 1.0


@dataclass(slots=True)
class Job:
    """One step of one parameter. `weight` and `grad` have the stored shape, with any strides."""

    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    rule: Rule
    view: View
    scalars: StepScalars
    noise_key: int  # 32 bits
    moment_start: Triple  # where the local low-rank moments begin in the whole ones
    skip: Tensor | None = None  # one bool on the weight's device. Where it is set, no weight and no state is written
    # Where `step` may keep what it has worked out about this job. The core hands the same dict over for as long as
    # nothing changes but the tensors' values, the gradient's address, the scalars, the noise key and `skip`.
    memo: dict[Any, Any] | None = None


def product_jobs(tensors: list[Tensor], view: View, factors: Tensor) -> list[Job]:
    """Jobs whose first pass is what `multiply` computes."""
    rule, scalars = Rule("basis", rank=factors.shape[2]), StepScalars._make(0.0 for _ in StepScalars._fields)
    pairs = zip(tensors, factors.split(view.shape[0]), strict=True)
    return [Job(tensor, tensor, {"basis": factor}, rule, view, scalars, 0, (0, 0, 0)) for tensor, factor in pairs]


class Sums(NamedTuple):
    """What the first pass reads from the gradient. Shards add theirs together."""

    low: Tensor | None  # L = down(G), (batch, rows, rank)
    subset_squares: Tensor | None  # shaped like `subset_sq`
    row_squares: Tensor | None  # (batch, rows), where the rule has a sign tolerance


class Direction(NamedTuple):
    """What the second pass needs beside the gradient. Every tensor is contiguous."""

    delta: Tensor | None  # D, (batch, rows, rank)
    low: Tensor | None  # L, where the remainder's sign is taken
    denominator: Tensor | None  # sqrt(v) + eps, shaped like `subset_sq`
    sign_floor: Tensor | None  # (batch, rows)


class Signature(NamedTuple):
    """All that decides whether a backend has a kernel for a parameter."""

    rule: Rule
    device: torch.device
    weight_dtype: torch.dtype
    grad_dtype: torch.dtype
    state_dtypes: tuple[tuple[str, torch.dtype], ...]


class BackendUnavailableError(RuntimeError):
    """A backend cannot be loaded or compiled. The call that raises this has written nothing."""


class Backend(Protocol):
    """A module with these functions. `frugal_opt.backends.reference` defines what they compute.

    The core passes only jobs that are supported and not empty, all on one device. It bumps the weights' versions.
    """

    def unsupported(self, signature: Signature) -> str | None:
        """Why there is no kernel for this, or None. Raises BackendUnavailableError if this machine can run none."""

    def step(self, jobs: list[Job]) -> None:
        """Project, update and apply, for jobs that need nothing from other shards."""

    def project(self, job: Job) -> Sums:
        """The first pass alone."""

    def apply(self, job: Job, direction: Direction) -> None:
        """The second pass alone."""

    def multiply(self, tensors: list[Tensor], view: View, factors: Tensor) -> Tensor:
        """`view.of(tensor) @ factor` for each tensor, as one batch, like `factors`. Refreshes are made of this."""
