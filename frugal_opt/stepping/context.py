"""What belongs to one step, and is forgotten after it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from frugal_opt.backends import BackendChoice
from frugal_opt.backends.job import Inputs, Job
from frugal_opt.specs.scalars import NO_SCALARS, StepScalars
from frugal_opt.stepping.entry import ParamEntry
from frugal_opt.stepping.micro_steps import WHOLE_STEP, MicroStep


@dataclass(slots=True)
class StepContext:
    """Each list has one item for each of the parameters that step together."""

    entries: list[ParamEntry]
    # Only stepping in backward sets these three. A skipped step is still counted.
    micro_steps: list[MicroStep]
    skips: list[Tensor | None]  # as in `Job`
    clips: list[Tensor | None]  # as in `Job`, for the gradients that have yet to be clipped
    # The step fills these in.
    grads: list[Tensor]
    scalars: list[StepScalars]
    noise_keys: list[int]
    clipper: "Clipping | None" = None

    @classmethod
    def of(cls, entries: list[ParamEntry]) -> "StepContext":
        count = len(entries)
        return cls(entries, [WHOLE_STEP] * count, [None] * count, [None] * count, [], [NO_SCALARS] * count, [0] * count)

    def select(self, places: list[int]) -> "StepContext":
        """`places` rise."""
        if len(places) == len(self.entries):
            return self
        columns = self.entries, self.micro_steps, self.skips, self.clips, self.grads, self.scalars, self.noise_keys
        chosen: list[Any] = [column and [column[at] for at in places] for column in columns]
        return StepContext(*chosen, clipper=self.clipper)  # type: ignore[misc]

    def sample(self, *tensors: Tensor) -> "Sample":
        return Sample(self.entries, self.micro_steps, self.skips, self.clips, [*tensors])

    def clip_now(self, places: Iterable[int]) -> None:
        """Comes before anything but a kernel that clips reads these gradients."""
        if self.clipper and (waiting := [at for at in places if self.clips[at] is not None]):
            self.clipper.clip_in_place(self, waiting)
            for at in waiting:
                self.clips[at], self.grads[at] = None, self.entries[at].param.grad  # type: ignore[assignment]

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.grads, self.scalars, self.noise_keys, self.skips, self.clips)

    def job(self, at: int) -> Job:
        return self.entries[at].job(self.grads[at], self.scalars[at], self.noise_keys[at], self.skips[at])


class Clipping(Protocol):
    """What a step asks of the backward pass's `Clipper`."""

    def clip(self, context: StepContext, by_kernels: dict[BackendChoice | None, list[int]]) -> None: ...
    def clip_in_place(self, context: StepContext, places: list[int]) -> None: ...


class Sample(NamedTuple):
    """What is kept of the gradients of some parameters of one shape. Kernels have clipped all of them, or none."""

    entries: list[ParamEntry]
    micro_steps: list[MicroStep]
    skips: list[Tensor | None]
    clips: list[Any]
    tensors: list[Tensor]  # their first dimension runs over the parameters, and within each over its stack

    @classmethod
    def join(cls, samples: list["Sample"]) -> "Sample":
        """Takes their tensors from them."""
        if len(samples) == 1:
            return samples[0]
        *columns, tensors = zip(*samples, strict=True)
        joined: list[Any] = [[*chain(*each)] for each in columns] + [[*map(torch.cat, zip(*tensors, strict=True))]]
        for each in tensors:
            each.clear()
        return cls(*joined)

    def unless_skipped(self, flags: Tensor) -> Tensor:
        """Clears the flags of the parameters that took no step."""
        own = flags.view(len(self.entries), flags.numel() // len(self.entries))
        if self.clips[0] is not None:
            own &= torch.stack(self.clips)[:, -1:] < torch.inf
        elif any(skip is not None for skip in self.skips):
            no = flags.new_zeros(())
            own &= ~torch.stack([no if skip is None else skip for skip in self.skips])[:, None]
        return flags

    def clipped_squares(self, index: int) -> Tensor:
        """Makes a tensor that holds squares of the gradients those of what the kernels stepped along."""
        squares = self.tensors[index]
        if self.clips[0] is not None:
            unscale, cap, eps, most, norm = torch.stack(self.clips).split(1, 1)
            factors = (cap / (norm + eps)).fmin(most).mul_(unscale).square_()
            squares.view(len(factors), len(squares) // len(factors), squares.shape[1]).mul_(factors[:, :, None])
        return squares


def stacked(entries: list[ParamEntry], name: str, *shape: int) -> Tensor:
    """A state tensor of each, ordered as in a `Sample`, where one matrix's has this shape. It may be no copy."""
    tensors = [entry.read(name) for entry in entries]
    joined = tensors[0] if len(tensors) == 1 else torch.stack(tensors)
    return joined.view(len(entries) * entries[0].shard.view.shape[0], *shape)


def copy_into(targets: list[Tensor], joined: Tensor) -> None:
    torch._foreach_copy_(targets, joined.reshape(len(targets), *targets[0].shape).unbind())
