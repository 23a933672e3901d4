"""Studies that add runs to what the main ones found."""

from dataclasses import replace

from benchmarks.sweeps import studies
from benchmarks.sweeps.runs import Results, Run
from benchmarks.sweeps.search import Study, all_of


def standard_library(results: Results) -> Study[dict[str, list[Run]]]:
    """Three seeds on the text that the defaults were not tuned on."""
    found = (yield from studies.targets(results))["Standard library"]
    lean = studies.middle(found.lean)
    runs = {
        "AdamW, tuned": found.tuned,
        "`LeanAdamW`": lean,
        "The same with a power iteration every 40 steps": lean.with_options(projection="power", update_gap=40),
    }
    return (yield from all_of({label: studies.seeds_of(run) for label, run in runs.items()}))


def half_the_tokens(results: Results) -> Study[dict[str, tuple[Run, Run]]]:
    """The best run of each, and the same with a whole schedule of half the length."""
    entries = yield from studies.comparison(results)
    best = {label: entries[label].seeds[0] for label in (studies.ADAMW, studies.TWO_RATES, "AdamSNSM", studies.LEAN)}
    half = replace(studies.SMALLEST, steps=studies.SMALLEST.steps // 2)
    return (yield from all_of({label: (run, replace(run, setting=half)) for label, run in best.items()}))
