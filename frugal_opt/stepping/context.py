"""What belongs to one step, and is forgotten after it."""

from dataclasses import dataclass

from torch import Tensor

from frugal_opt.backends.job import Inputs, Job
from frugal_opt.specs.scalars import NO_SCALARS, StepScalars
from frugal_opt.stepping.entry import ParamEntry
from frugal_opt.stepping.micro_steps import WHOLE_STEP, MicroStep


@dataclass(slots=True)
class StepContext:
    """Each list has one item for each of the parameters that step together."""

    entries: list[ParamEntry]
    # Only stepping in backward sets these two. A skipped step is still counted.
    micro_steps: list[MicroStep]
    skips: list[Tensor | None]  # as in `Job`
    # The step fills these in.
    grads: list[Tensor]
    scalars: list[StepScalars]
    noise_keys: list[int]

    @classmethod
    def of(cls, entries: list[ParamEntry]) -> "StepContext":
        count = len(entries)
        return cls(entries, [WHOLE_STEP] * count, [None] * count, [], [NO_SCALARS] * count, [0] * count)

    def select(self, places: list[int]) -> "StepContext":
        """`places` rise."""
        if len(places) == len(self.entries):
            return self
        columns = self.entries, self.micro_steps, self.skips, self.grads, self.scalars, self.noise_keys
        return StepContext(*(column and [column[at] for at in places] for column in columns))  # type: ignore[arg-type]

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.grads, self.scalars, self.noise_keys, self.skips)

    def job(self, at: int) -> Job:
        return self.entries[at].job(self.grads[at], self.scalars[at], self.noise_keys[at], self.skips[at])
