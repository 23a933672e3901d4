"""What belongs to one step, and is forgotten after it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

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
    # Does in place what `clips` leaves to a kernel.
    clipper: Callable[["StepContext", dict[int, Tensor]], None] | None = None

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

    def clip_now(self, places: Iterable[int]) -> None:
        """Comes before anything but a kernel that clips reads these gradients."""
        if self.clipper and (waiting := {at: self.grads[at] for at in places if self.clips[at] is not None}):
            self.clipper(self, waiting)
            for at in waiting:
                self.clips[at], self.grads[at] = None, self.entries[at].param.grad  # type: ignore[assignment]

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.grads, self.scalars, self.noise_keys, self.skips, self.clips)

    def job(self, at: int) -> Job:
        return self.entries[at].job(self.grads[at], self.scalars[at], self.noise_keys[at], self.skips[at])
