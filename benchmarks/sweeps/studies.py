"""The pre-training studies: which runs each needs, and what it finds."""

from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.common.defaults import spelt_out
from benchmarks.sweeps.runs import Results, Run, Setting
from benchmarks.sweeps.search import Study, all_of, descend, grid, rate, step_of, together

SMALLEST = Setting()
_FIRST_LEAD = 3
# Each with where the searches for AdamW's rates begin: a step of the ladder, and the lead of embedding and head.
SETTINGS = {
    "Width 128": (SMALLEST, 2, _FIRST_LEAD),
    "Width 256": (replace(SMALLEST, width=256, mlp=688), 0, _FIRST_LEAD),
    "Vocabulary 8,192": (replace(SMALLEST, vocabulary=8192), 0, 4),
    "Standard library": (replace(SMALLEST, corpus="stdlib"), 2, _FIRST_LEAD),
}
LARGE = replace(SMALLEST, width=384, mlp=1024, heads=6, layers=5)
SEEDS = (0, 1, 2)
GRID_SIZE = 3
SECOND_BETAS = (0.95, 0.999)

ADAMW, TWO_RATES, LOW_BETA, LEAN = "AdamW, one rate", "AdamW, two rates", "AdamW, two rates, beta2 0.95", "LeanAdamW"
MUON = "LeanMuon"
# The optimizer, its options, and the step of the ladder at which the search begins.
_OTHERS: dict[str, tuple[str, dict[str, Any], int]] = {
    "Muon": ("Muon", {}, 3),
    "Adafactor": ("Adafactor", {}, 7),
    "bitsandbytes 8-bit": ("bitsandbytes", {}, 2),
    "galore-torch": ("galore-torch", {}, 5),
    "AdamSN": ("AdamSN", {}, 2),
    "AdamSN, 4 bits": ("AdamSN", {"state_bits": 4}, 2),
    "AdamSNSM": ("AdamSNSM", {}, 2),
    "Frugal, density 0.25": ("Frugal", {}, 2),
    "Frugal, density 0": ("Frugal", {"density": 0.0}, 2),
    "GaLore": ("GaLore", {}, 5),
    "BAdam": ("BAdam", {"adamw_on_ends": True}, 3),
}


class Entry(NamedTuple):
    grid: list[Any]
    seeds: list[Any]  # at the best rate, which in fine-tuning is AdamW's


class Tuning(NamedTuple):
    one_rate: Run
    tuned: Run


class Targets(NamedTuple):
    adamw: Tuning
    lean: Run


def middle(runs: list[Run]) -> Run:
    return runs[len(runs) // 2]


def seeds_of(run: Run, **changes: Any) -> list[Run]:
    """The run, which has the first seed, and its repeats with the others."""
    return [run, *(replace(run, seed=seed, **changes) for seed in SEEDS[1:])]


def lean(setting: Setting, lr: float) -> Run:
    return Run(setting, LEAN, lr, spelt_out(LEAN))


def _adamw(setting: Setting, step: int, ends: int | None = None, beta2: float = 0.999) -> Run:
    options: dict[str, Any] = {} if ends in (None, step) else {"ends_lr": rate(ends or 0)}
    return Run(setting, "AdamW", rate(step), options | ({} if beta2 == 0.999 else {"betas": [0.9, beta2]}))


def _one_rate(results: Results, setting: Setting, start: int, size: int = GRID_SIZE) -> Study[list[Run]]:
    return grid(results, lambda step: _adamw(setting, step), start, size)


def _two_rates(results: Results, setting: Setting, beta2: float, step: int, lead: int) -> Study[tuple[int, ...]]:
    """Moves both rates together, and the `lead` of embedding and head alone."""
    return descend(results, lambda step, lead: _adamw(setting, step, step + lead, beta2), step, lead)


def _tuned(results: Results, setting: Setting, step: int, lead: int) -> Study[Run]:
    """Both rates are searched with one beta2, and again with the other if that wins at the first or the best point."""
    first, beta2 = (step, lead), SECOND_BETAS[0]
    while True:
        best = yield from _two_rates(results, setting, beta2, step, lead)
        runs = {
            (point[0], point[1], other): _adamw(setting, point[0], sum(point), other)
            for point in (best, first)
            for other in (beta2, *SECOND_BETAS)
        }
        yield list(runs.values())
        winner = min(runs, key=lambda each: results.perplexity(runs[each]))
        if winner == (*best, beta2):
            return runs[winner]
        step, lead, beta2 = winner


def tuning(results: Results, setting: Setting, start: int, lead: int) -> Study[Tuning]:
    best = middle((yield from _one_rate(results, setting, start, size=5)))
    return Tuning(best, (yield from _tuned(results, setting, step_of(best.lr), lead)))


def _targets_at(results: Results, setting: Setting, start: int, lead: int) -> Study[Targets]:
    adamw = yield from tuning(results, setting, start, lead)
    yield [ours := lean(setting, adamw.one_rate.lr)]
    return Targets(adamw, ours)


def targets(results: Results) -> Study[dict[str, Targets]]:
    """LeanAdamW, untuned, against AdamW in each setting."""
    found = yield from together(*(_targets_at(results, *each) for each in SETTINGS.values()), results=results)
    return dict(zip(SETTINGS, found, strict=True))


def _with_seeds(search: Study[list[Run]]) -> Study[Entry]:
    runs = yield from search
    seeds = seeds_of(middle(runs), validations=6)
    yield seeds
    return Entry(runs, seeds)


def comparison(results: Results) -> Study[dict[str, Entry]]:
    """Every optimizer at the smallest setting. The others get two-rate AdamW's rate for embedding and head."""
    best = step_of(middle((yield from _one_rate(results, SMALLEST, 2))).lr)
    body, lead = yield from _two_rates(results, SMALLEST, 0.999, best, _FIRST_LEAD)
    ends = body + lead
    low = yield from _two_rates(results, SMALLEST, 0.95, best, _FIRST_LEAD)

    def search(optimizer: str, options: dict[str, Any], start: int) -> Study[list[Run]]:
        def run_at(step: int) -> Run:
            # Adafactor's rate is relative to each tensor's size, so it gets AdamW's ratio and not its rate.
            second = rate(step + lead if optimizer == "Adafactor" else ends)
            return Run(SMALLEST, optimizer, rate(step), {"ends_lr": second} | options)

        return grid(results, run_at, start, GRID_SIZE)

    searches = {
        ADAMW: _one_rate(results, SMALLEST, best),
        TWO_RATES: grid(results, lambda step: _adamw(SMALLEST, step, ends), body, GRID_SIZE),
        LOW_BETA: grid(results, lambda step: _adamw(SMALLEST, step, sum(low), 0.95), low[0], GRID_SIZE),
        **{label: search(*other) for label, other in _OTHERS.items()},
        LEAN: grid(results, lambda step: lean(SMALLEST, rate(step)), best, GRID_SIZE),
        MUON: grid(results, lambda step: Run(SMALLEST, MUON, rate(step), spelt_out(MUON)), best, GRID_SIZE),
    }
    entries = yield from together(*map(_with_seeds, searches.values()), results=results)
    return dict(zip(searches, entries, strict=True))


def large(results: Results) -> Study[dict[str, Run]]:
    """Ten million parameters. The rates are not searched: they are one step below the best at width 256."""
    wide = yield from tuning(results, *SETTINGS["Width 256"])
    lower = rate(step_of(wide.one_rate.lr) - 1)
    tuned = replace(wide.tuned, setting=LARGE, lr=rate(step_of(wide.tuned.lr) - 1))
    runs = {TWO_RATES: tuned, LEAN: lean(LARGE, lower)}
    yield list(runs.values())
    return runs


def standard_library(results: Results) -> Study[dict[str, list[Run]]]:
    """Three seeds on the text that the defaults were not tuned on."""
    found = yield from _targets_at(results, *SETTINGS["Standard library"])
    runs = {"AdamW, tuned": found.adamw.tuned, "`LeanAdamW`": found.lean}
    return (yield from all_of({label: seeds_of(run) for label, run in runs.items()}))


def half_the_tokens(results: Results) -> Study[dict[str, tuple[Run, Run]]]:
    """The best run of each, and the same with a whole schedule of half the length."""
    entries = yield from comparison(results)
    best = {label: entries[label].seeds[0] for label in (ADAMW, TWO_RATES, "AdamSNSM", LEAN)}
    half = replace(SMALLEST, steps=SMALLEST.steps // 2)
    return (yield from all_of({label: (run, replace(run, setting=half)) for label, run in best.items()}))
