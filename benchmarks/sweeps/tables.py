"""The kinds of study. Each finds its runs in the results, or raises Missing, and makes a Markdown table of them."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.sweeps.runs import Job, Results, Run, each
from benchmarks.sweeps.tuning import Search, best_of, descend, rate, step_of
from common.optimizer_spec import parse_spec
from frugal_opt.reports.render.text import table

# Where the comparison's search for a rate begins, if not at AdamW's best.
_FIRST_STEPS = {"Muon": 3, "LeanMuon": 4, "AdamSNSM": 1, "GaLore": 5, "galore-torch": 5, "Adafactor": 9}
_PEERS = ("Muon", "Adafactor", "bitsandbytes", "galore-torch")


class Setting(NamedTuple):
    job: Job
    tune: Search
    seeds: int


class Scores(NamedTuple):
    """Of one run, over the seeds."""

    run: Run
    losses: list[float]
    bytes_a_parameter: float

    @property
    def mean(self) -> float:
        return statistics.mean(self.losses)

    def spread(self) -> str:
        is_cola = self.run.job.get("corpus") == "cola"
        digits = 4 if self.run.job["kind"] == "small" else 3 if is_cola else 2
        values = [-loss if is_cola else loss for loss in self.losses]
        mean, low, high = (f"{summary(values):.{digits}f}" for summary in (statistics.mean, min, max))
        return f"{mean} ({low} to {high})" if len(values) > 1 else mean


def _rates(run: Run) -> str:
    ends = run.options.get("ends_lr")
    return f"{run.lr:g}" + (f" / {ends:g}" if ends else "")


def scores_of(results: Results, run: Run, seeds: int) -> Scores:
    losses = each(results.loss, (replace(run, seed=seed) for seed in range(seeds)))
    return Scores(run, losses, results[run].get("state_bytes", 0) / results[run].get("parameters", 1))


def _signed(results: Results, header: list[str], rows: list[list[str]]) -> str:
    return f"{table(header, rows, markdown=True)}\n\nMeasured with frugal-opt {results.version}."


@dataclass(frozen=True)
class Comparison:
    """Each optimizer at its own best rate. All but the Lean classes get tuned AdamW's rate for embedding and head."""

    setting: Setting
    optimizers: tuple[str, ...]

    def found(self, results: Results) -> dict[str, Scores]:
        specs = [(spec, {}) if spec in _PEERS else parse_spec(spec) for spec in self.optimizers]
        tuned, single = self.setting.tune(results, self.setting.job)
        ends = step_of(tuned.options["ends_lr"])

        def searched(spec: tuple[str, dict[str, Any]]) -> Run:
            name, options = spec

            def run_at(step: int) -> Run:
                # Adafactor's rate is relative to each tensor's size, so it gets AdamW's ratio and not its rate.
                second = rate(step + ends - step_of(tuned.lr) if name == "Adafactor" else ends)
                return Run(tuned.job, name, rate(step), options if "Lean" in name else {"ends_lr": second} | options)

            return descend(results, run_at, _FIRST_STEPS.get(name, step_of(single.lr)))

        runs = [single, tuned, *each(searched, specs)]
        scores = each(lambda run: scores_of(results, run, self.setting.seeds), runs)
        return dict(zip(["AdamW, one rate", "AdamW, two rates", *self.optimizers], scores, strict=True))

    def table(self, results: Results) -> str:
        ranked = sorted(self.found(results).items(), key=lambda item: item[1].mean)
        rows = [[label, own.spread(), f"{own.bytes_a_parameter:.2f}", _rates(own.run)] for label, own in ranked]
        return _signed(results, ["Optimizer", "Perplexity", "State, bytes a parameter", "Best rates"], rows)


@dataclass(frozen=True)
class Untuned:
    """Each optimizer at a tuned baseline's single rate, in several settings. A ratio that misses `aim` is bold."""

    settings: dict[str, Setting]
    optimizers: tuple[str, ...]
    aim: float = 1

    def found(self, results: Results) -> dict[str, list[Scores]]:
        """The baseline comes first."""
        specs = [parse_spec(spec) for spec in self.optimizers]

        def match(setting: Setting) -> list[Scores]:
            baseline, single = setting.tune(results, setting.job)
            ours = [replace(single, optimizer=name, options=single.options | options) for name, options in specs]
            return each(lambda run: scores_of(results, run, setting.seeds), [baseline, *ours])

        return dict(zip(self.settings, each(match, self.settings.values()), strict=True))

    def table(self, results: Results) -> str:
        def cell(own: Scores, baseline: Scores) -> str:
            ratio = f"{own.mean / baseline.mean:.3f}"
            return f"{own.spread()}, " + (ratio if own.mean <= self.aim * baseline.mean else f"**{ratio}**")

        lines = []
        for label, (baseline, *ours) in self.found(results).items():
            theirs = [_rates(baseline.run), baseline.spread()]
            lines.append([label, *theirs, _rates(ours[0].run), *(cell(own, baseline) for own in ours)])
        name = baseline.run.optimizer
        lines.insert(0, ["", f"{name}'s rates", name, "Our rate", *(f"`{spec}`" for spec in self.optimizers)])
        if len(self.optimizers) > len(self.settings):
            lines = [list(column) for column in zip(*lines, strict=True)]
        return _signed(results, lines[0], lines[1:])


@dataclass(frozen=True)
class Listed:
    """For jobs too long to search. Each row is the best of its runs on the first seed."""

    rows: dict[str, list[Run]]
    columns: dict[str, Callable[[Results, Run], str]]

    def table(self, results: Results) -> str:
        def row(label: str) -> list[str]:
            best = best_of(results, runs := self.rows[label])
            rates = ", ".join(f"**{_rates(run)}**" if run is best and runs[1:] else _rates(run) for run in runs)
            return [label, rates, *each(lambda cell: cell(results, best), self.columns.values())]

        return _signed(results, ["", "Rates", *self.columns], each(row, self.rows))
