"""What the studies found, as Markdown."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.sweeps import finetuning
from benchmarks.sweeps.runs import Results, Run
from benchmarks.sweeps.studies import Entry, Targets
from frugal_opt.reports.render.text import table


def bytes_a_parameter(results: Results, run: Run) -> float:
    record = results[run]
    return record["state_bytes"] / record["parameters"]


def _shown(perplexity: float) -> str:
    return f"{perplexity:.2f}" if math.isfinite(perplexity) else "diverged"


def spread(values: Sequence[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def rates_of(run: Run) -> str:
    ends = f" / {run.options['ends_lr']:g}" if "ends_lr" in run.options else ""
    return f"{run.lr:g}{ends}" + (f", beta2 {run.options['betas'][1]}" if "betas" in run.options else "")


def comparison(results: Results, entries: dict[str, Entry]) -> str:
    ranked = sorted(entries.items(), key=lambda item: sum(map(results.perplexity, item[1].seeds)))
    rows = [
        [
            label,
            spread([results.perplexity(run) for run in seeds], 2),
            f"{bytes_a_parameter(results, seeds[0]):.2f}",
            rates_of(seeds[0]),
            f"{grid[0].lr:g} to {grid[-1].lr:g}",
        ]
        for label, (grid, seeds) in ranked
    ]
    header = ["Optimizer", "Perplexity, three seeds", "State, bytes a parameter", "Best rates", "Grid"]
    return table(header, rows, markdown=True)


def targets(results: Results, found: dict[str, Targets]) -> str:
    def column(each: Targets) -> dict[str, str]:
        one_rate, tuned = each.adamw
        return {
            "AdamW's best single rate": rates_of(one_rate),
            "AdamW at that rate": _shown(results.perplexity(one_rate)),
            "AdamW's best two rates": rates_of(tuned),
            "AdamW so tuned": _shown(results.perplexity(tuned)),
            "`LeanAdamW` at the single rate": _shown(results.perplexity(each.lean)),
        }

    columns = [column(each) for each in found.values()]
    return table(["", *found], [[label, *(cells[label] for cells in columns)] for label in columns[0]], markdown=True)


def standard_library(results: Results, seeds: dict[str, list[Run]]) -> str:
    rows = [
        [label, rates_of(runs[0]), spread([results.perplexity(run) for run in runs], 2)]
        for label, runs in seeds.items()
    ]
    return table(["", "Rates", "Perplexity, three seeds"], rows, markdown=True)


def half_the_tokens(results: Results, pairs: dict[str, tuple[Run, Run]]) -> str:
    rows = [[label, *(_shown(results.perplexity(run)) for run in runs)] for label, runs in pairs.items()]
    return table(["Optimizer", "All the tokens", "Half of them"], rows, markdown=True)


def large(results: Results, runs: dict[str, Run]) -> str:
    rows = [
        [label, rates_of(run), _shown(results.perplexity(run)), f"{bytes_a_parameter(results, run):.2f}"]
        for label, run in runs.items()
    ]
    return table(["Optimizer", "Rates", "Perplexity", "State, bytes a parameter"], rows, markdown=True)


def ablations(results: Results, found: dict[str, list[Run]]) -> str:
    means = {label: statistics.mean(map(results.perplexity, runs)) for label, runs in found.items()}
    first = next(iter(means.values()))
    rows = [
        [label, spread([results.perplexity(run) for run in runs], 2), f"{means[label] - first:+.2f}"]
        for label, runs in found.items()
    ]
    return table(["Change", "Perplexity, two seeds", "Difference"], rows, markdown=True)


def finetuned(results: Results, entries: dict[str, Entry]) -> str:
    first: Any = entries["AdamW"].seeds[0]
    digits = 3 if first.corpus == "cola" else 2
    rows = [
        [
            label,
            ", ".join(f"{finetuning.score(results, run):.{digits}f} at {run.flags['lr']:g}" for run in rates),
            spread([finetuning.score(results, run) for run in seeds], digits) if seeds else "",
            f"{results[rates[0]]['state_bytes'] / 1e6:.1f}",
        ]
        for label, (rates, seeds) in entries.items()
    ]
    return table(["", "Seed 0, by rate", f"Seeds at {first.flags['lr']:g}", "State, MB"], rows, markdown=True)
