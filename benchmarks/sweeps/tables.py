"""What the studies found, as Markdown."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.sweeps import finetuning
from benchmarks.sweeps.runs import Results, Run
from benchmarks.sweeps.studies import TOKEN_SHARES, Entry, Targets, middle
from frugal_opt.reports.render.text import table


def bytes_a_parameter(results: Results, run: Run) -> float:
    record = results[run]
    return record["state_bytes"] / record["parameters"]


def _shown(perplexity: float) -> str:
    return f"{perplexity:.2f}" if math.isfinite(perplexity) else "diverged"


def _spread(values: Sequence[float], digits: int) -> str:
    return f"{statistics.mean(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def _rates(run: Run) -> str:
    ends = f" / {run.options['ends_lr']:g}" if "ends_lr" in run.options else ""
    return f"{run.lr:g}{ends}" + (f", beta2 {run.options['betas'][1]}" if "betas" in run.options else "")


def comparison(results: Results, entries: dict[str, Entry]) -> str:
    ranked = sorted(entries.items(), key=lambda item: sum(map(results.perplexity, item[1].seeds)))
    rows = [
        [
            label,
            _spread([results.perplexity(run) for run in seeds], 2),
            f"{bytes_a_parameter(results, seeds[0]):.2f}",
            _rates(seeds[0]),
            f"{grid[0].lr:g} to {grid[-1].lr:g}",
        ]
        for label, (grid, seeds) in ranked
    ]
    header = ["Optimizer", "Perplexity, three seeds", "State, bytes a parameter", "Best rates", "Grid"]
    return table(header, rows, markdown=True)


def targets(results: Results, found: dict[str, Targets]) -> str:
    """A figure that misses its target is bold."""
    of = results.perplexity

    def against(value: float, limit: float, text: str) -> str:
        return text if value <= limit else f"**{text}**"

    def column(each: Targets) -> dict[str, str]:
        adamw, lean = of(middle(each.adamw)), of(middle(each.lean))
        cells = {
            "AdamW's best single rate": _rates(middle(each.adamw)),
            "AdamW at that rate": _shown(adamw),
            "AdamW's best two rates": _rates(each.tuned),
            "AdamW so tuned": _shown(of(each.tuned)),
            "`LeanAdamW` at the single rate": against(lean, of(each.tuned), _shown(lean)),
        }
        for share, run in zip(TOKEN_SHARES, each.shorter, strict=True):
            cells[f"The same with {share} of the tokens"] = against(of(run), adamw, _shown(of(run)))
        for label, end in (("A third of the rate", 0), ("Three times the rate", -1)):
            theirs, ours = of(each.adamw[end]) / adamw - 1, of(each.lean[end]) / lean - 1
            cells[f"{label}: AdamW"] = f"{theirs:+.0%}"
            cells[f"{label}: `LeanAdamW`"] = against(ours, theirs, f"{ours:+.0%}")
        return cells

    columns = [column(each) for each in found.values()]
    return table(["", *found], [[label, *(cells[label] for cells in columns)] for label in columns[0]], markdown=True)


def standard_library(results: Results, seeds: dict[str, list[Run]]) -> str:
    rows = [
        [label, _rates(runs[0]), _spread([results.perplexity(run) for run in runs], 2)] for label, runs in seeds.items()
    ]
    return table(["", "Rates", "Perplexity, three seeds"], rows, markdown=True)


def half_the_tokens(results: Results, pairs: dict[str, tuple[Run, Run]]) -> str:
    rows = [[label, *(_shown(results.perplexity(run)) for run in runs)] for label, runs in pairs.items()]
    return table(["Optimizer", "All the tokens", "Half of them"], rows, markdown=True)


def large(results: Results, runs: dict[str, Run]) -> str:
    rows = [
        [label, _rates(run), _shown(results.perplexity(run)), f"{bytes_a_parameter(results, run):.2f}"]
        for label, run in runs.items()
    ]
    return table(["Optimizer", "Rates", "Perplexity", "State, bytes a parameter"], rows, markdown=True)


def ablations(results: Results, pairs: dict[str, tuple[Run, Run]]) -> str:
    rows = []
    for label, runs in pairs.items():
        before, after = map(results.perplexity, runs)
        rows.append([label, _shown(before), _shown(after), f"{after - before:+.2f}"])
    return table(["Change", "Before", "After", "Difference"], rows, markdown=True)


def finetuned(results: Results, entries: dict[str, Entry]) -> str:
    first: Any = entries["AdamW"].seeds[0]
    digits = 3 if first.corpus == "cola" else 2
    rows = [
        [
            label,
            ", ".join(f"{finetuning.score(results, run):.{digits}f} at {run.flags['lr']:g}" for run in rates),
            _spread([finetuning.score(results, run) for run in seeds], digits) if seeds else "",
            f"{results[rates[0]]['state_bytes'] / 1e6:.1f}",
        ]
        for label, (rates, seeds) in entries.items()
    ]
    return table(["", "Seed 0, by rate", f"Three seeds at {first.flags['lr']:g}", "State, MB"], rows, markdown=True)
