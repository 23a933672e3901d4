"""The proving ground's results, as Markdown. A ratio that misses its target is bold."""

import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.proving.studies import Match, Matches, small_loss
from benchmarks.sweeps import finetuning as tasks
from benchmarks.sweeps.runs import Results
from benchmarks.sweeps.tables import spread
from frugal_opt.reports.render.text import table

_SMALL_JOBS_TARGET = 1.1
_MUON_TARGET = 1.01
Score = Callable[[Any], float]


def _ratio(match: Match, score: Score, meets: Callable[[float], bool]) -> str:
    ratio = statistics.mean(map(score, match.contender)) / statistics.mean(map(score, match.baseline))
    return f"{ratio:.3f}" if meets(ratio) else f"**{ratio:.3f}**"


def _both(match: Match, score: Score, digits: int) -> list[str]:
    return [spread([*map(score, runs)], digits) for runs in match]


def pretraining(results: Results, matches: Matches, target: float = 1) -> str:
    def row(label: str, match: Match) -> list[str]:
        tuned, ours = match.baseline[0], match.contender[0]
        theirs, own = _both(match, results.perplexity, 2)
        rates = f"{tuned.lr:g} / {tuned.options.get('ends_lr', tuned.lr):g}"
        ratio = _ratio(match, results.perplexity, lambda ratio: ratio <= target)
        return [label, rates, theirs, f"{ours.lr:g}", own, ratio]

    baseline, name = (runs[0].optimizer for runs in next(iter(matches.values())))
    header = ["Perplexity", "Best two rates", f"{baseline} so tuned", "One rate", f"`{name}` at it", "Ratio"]
    return table(header, [row(*each) for each in matches.items()], markdown=True)


def beside_muon(results: Results, matches: Matches) -> str:
    return pretraining(results, matches, _MUON_TARGET)


def finetuning(results: Results, matches: Matches) -> str:
    def score(run: tasks.Finetuning) -> float:
        return tasks.score(results, run)

    def row(label: str, match: Match) -> list[str]:
        is_cola = match.baseline[0].corpus == "cola"
        ratio = _ratio(match, score, lambda ratio: ratio >= 1 if is_cola else ratio <= 1)
        return [label, f"{match.baseline[0].flags['lr']:g}", *_both(match, score, 3 if is_cola else 2), ratio]

    name = next(iter(matches.values())).contender[0].flags["optimizer"].partition(":")[0]
    return table(["", "Rate", "AdamW", f"`{name}`", "Ratio"], [row(*each) for each in matches.items()], markdown=True)


def _small_ratio(results: Results, match: Match) -> str:
    return _ratio(match, lambda run: small_loss(results, run), lambda ratio: ratio <= _SMALL_JOBS_TARGET)


def small_jobs(results: Results, matches: Matches) -> str:
    rows = [
        [
            label,
            f"{match.baseline[0].lr:g}",
            *_both(match, lambda run: small_loss(results, run), 4),
            _small_ratio(results, match),
        ]
        for label, match in matches.items()
    ]
    name = next(iter(matches.values())).contender[0].optimizer
    return table(["Loss", "Rate", "AdamW", f"`{name}`", "Ratio"], rows, markdown=True)


def safeguards(results: Results, changes: dict[str, Matches]) -> str:
    rows = [[label, *(_small_ratio(results, each) for each in matches.values())] for label, matches in changes.items()]
    return table(["Loss over AdamW's", *next(iter(changes.values()))], rows, markdown=True)
