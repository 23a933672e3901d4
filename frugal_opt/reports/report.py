"""One optimizer's memory as plain data, which can be stored as JSON and drawn beside others."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FORMAT_VERSION = 1

PASSES, UPDATE = "forward and backward", "optimizer step"
PACKED = 1  # as `Setup.weight_bytes`: the code, without its correction
_SLICES_A_STEP = 100


class Usage(NamedTuple):
    """Bytes by what they hold."""

    weights: int = 0
    gradients: int = 0
    state: int = 0
    activations: int = 0
    scratch: int = 0
    other: int = 0  # what a GPU held before the measurement, beside the model and the optimizer

    @property
    def total(self) -> int:
        return sum(self)


class Moment(NamedTuple):
    position: float  # from 0 to 1 within the step
    phase: str
    usage: Usage


class Step(NamedTuple):
    number: int
    label: str  # "refresh", "unfinished" or nothing
    moments: tuple[Moment, ...]

    @property
    def name(self) -> str:
        return f"step {self.number} ({self.label})" if self.label else f"step {self.number}"


class TensorUsage(NamedTuple):
    """One parameter, with its gradient and its state."""

    name: str
    shape: tuple[int, ...]
    usage: Usage


class Setup(NamedTuple):
    """The savings that are in use, so that advice names one that is not."""

    optimizer: str
    weight_bytes: int = 4  # of one weight
    state_dtype: str | None = None
    in_backward: bool = False
    checkpointing: bool = False


@dataclass
class Report:
    name: str
    source: str  # how the figures were found, such as "measured on cuda:0"
    setup: Setup
    parameters: int = 0
    steps: list[Step] = field(default_factory=list)
    largest: Usage = field(default_factory=Usage)  # each part at its own largest
    tensors: list[TensorUsage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add_step(self, number: int, label: str, trace: list[tuple[str, Usage]]) -> None:
        """Keeps the fullest moment of each slice. The optimizer's own phase gets at least a fifth of the width."""
        self.largest = Usage(*map(max, self.largest, *(usage for _, usage in trace)))
        split = next((index + 1 for index in reversed(range(len(trace))) if trace[index][0] == PASSES), 0)
        share = 1 if split == len(trace) else min(0.8, max(0.6, split / len(trace)))
        moments = []
        for run, start, width in ((trace[:split], 0.0, share), (trace[split:], share, 1 - share)):
            size = math.ceil(len(run) / max(1.0, width * _SLICES_A_STEP)) or 1
            for first in range(0, len(run), size):
                phase, usage = max(run[first : first + size], key=lambda entry: entry[1].total)
                moments.append(Moment(round(start + width * first / len(run), 4), phase, usage))
        self.steps.append(Step(number, label, tuple(moments)))

    def _peak(self) -> tuple[Step, Moment]:
        if not self.steps:
            raise RuntimeError("Nothing has been measured yet. Read the profile after its `with` block.")
        moments = ((step, moment) for step in self.steps for moment in step.moments)
        return max(moments, key=lambda pair: pair[1].usage.total)

    @property
    def at_peak(self) -> Usage:
        return self._peak()[1].usage

    @property
    def peak_bytes(self) -> int:
        return self.at_peak.total

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "source": self.source,
            "setup": self.setup._asdict(),
            "parameters": self.parameters,
            "peak_bytes": self.peak_bytes,
            "largest": self.largest._asdict(),
            "columns": ["position", "phase", *Usage._fields],
            "steps": [
                {"number": number, "label": label, "moments": [[at, phase, *usage] for at, phase, usage in moments]}
                for number, label, moments in self.steps
            ],
            "tensors": [{"name": name, "shape": list(shape), **usage._asdict()} for name, shape, usage in self.tensors],
            "notes": list(self.notes),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        version = data.get("format_version") if isinstance(data, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"This memory profile has format version {version!r}, but only {FORMAT_VERSION} is known.")

        def usage(fields: dict[str, Any]) -> Usage:
            return Usage(*(int(fields[part]) for part in Usage._fields))

        try:
            report = cls(str(data["name"]), str(data["source"]), Setup(**data["setup"]), int(data["parameters"]))
            report.largest, report.notes = usage(data["largest"]), list(map(str, data["notes"]))
            for step in data["steps"]:
                moments = (
                    Moment(float(at), str(phase), Usage(*map(int, rest))) for at, phase, *rest in step["moments"]
                )
                report.steps.append(Step(int(step["number"]), str(step["label"]), tuple(moments)))
            for row in data["tensors"]:
                report.tensors.append(TensorUsage(str(row["name"]), tuple(map(int, row["shape"])), usage(row)))
            report._peak()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"This memory profile is damaged ({error!r}). Measure it again.") from error
        return report


class Budget(NamedTuple):
    total: int
    headroom: int  # of the total, for all that is no tensor
    is_unsure: bool = False  # since the estimate leaves something out

    @property
    def usable(self) -> int:
        return self.total - self.headroom

    def answer(self, peak: int) -> str:
        """Whether it fits."""
        return "no" if peak > self.usable else "perhaps" if self.is_unsure else "yes"


class Row(NamedTuple):
    report: Report
    settings: str = ""


class Findings(NamedTuple):
    """All that is shown of one model's estimates."""

    workload: str
    flags: str  # the settings that were given, under which `classes` are estimated
    rows: list[Row]  # the few to compare, with the verdict's first
    classes: list[Report]
    remarks: list[str]  # the first is the verdict, or with no budget the advice
    budget: Budget | None = None
    programs: dict[str, str] = {}  # noqa: RUF012  (by heading. There are none if nothing fits)
    savings: Sequence[Row] = ()  # the verdict's, added one by one


def largest_tensors(tensors: list[TensorUsage], count: int = 8) -> list[TensorUsage]:
    """Tensors that differ only in their layer's number are listed once, by the largest of them."""
    alike: dict[tuple[str, tuple[int, ...]], list[TensorUsage]] = defaultdict(list)
    for tensor in sorted(tensors, key=lambda tensor: -tensor.usage.total):
        alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", tensor.name), tensor.shape].append(tensor)
    return [same[0]._replace(name=name) if len(same) > 1 else same[0] for (name, _), same in alike.items()][:count]
