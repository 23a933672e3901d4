"""The proving ground's settings. In each, AdamW is tuned, and the contender gets AdamW's best single rate."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.common.defaults import spelt_out
from benchmarks.proving.small_jobs import SMALL_JOBS
from benchmarks.proving.small_training import SmallRun
from benchmarks.sweeps import finetuning as tasks
from benchmarks.sweeps import studies
from benchmarks.sweeps.ablations import SAFEGUARDS, SMALL
from benchmarks.sweeps.runs import Results, Run, Setting
from benchmarks.sweeps.search import Study, descend, rate, together, walk

LARGE_BATCH = replace(SMALL, steps=SMALL.steps // 8, batch_size=SMALL.batch_size * 8)
_USUAL_OPTIONS = {"betas": [0.9, 0.95], "weight_decay": 0.1}
_SCHEDULES = ("decaying", "constant")
_FIRST_STEP = 4  # of the ladder of rates


class Contender(NamedTuple):
    name: str
    options: dict[str, Any]


class Match(NamedTuple):
    """The same seeds for both."""

    baseline: list[Any]
    contender: list[Any]


Matches = dict[str, Match]


def by_label(results: Results, searches: dict[str, Study[Any]]) -> Study[dict[str, Any]]:
    return dict(zip(searches, (yield from together(*searches.values(), results=results)), strict=True))


def played(baseline: list[Any], contender: list[Any]) -> Study[Match]:
    yield [*baseline, *contender]
    return Match(baseline, contender)


def _short_run(results: Results, contender: Contender, label: str, **changes: Any) -> Study[Match]:
    one_rate, tuned = yield from studies.tuning(results, *studies.SETTINGS[label])
    ours = Run(one_rate.setting, contender.name, one_rate.lr, spelt_out(contender.name, **contender.options))
    return (yield from played(studies.seeds_of(tuned, **changes), studies.seeds_of(ours, **changes)))


def longer_run(results: Results, contender: Contender, setting: Setting) -> Study[Match]:
    def adamw(step: int, lead: int = 0) -> Run:
        return Run(setting, "AdamW", rate(step), _USUAL_OPTIONS | ({"ends_lr": rate(step + lead)} if lead else {}))

    (best,) = yield from descend(results, adamw, _FIRST_STEP)
    steps = (best, best - 1, best + 1)
    yield [adamw(step, 2) for step in steps]
    body = min(steps, key=lambda step: results.perplexity(adamw(step, 2)))
    yield [adamw(body, 4)]
    tuned = min(adamw(best), adamw(body, 2), adamw(body, 4), key=results.perplexity)
    ours = Run(setting, contender.name, rate(best), _USUAL_OPTIONS | spelt_out(contender.name, **contender.options))
    return (yield from played(*([run, replace(run, seed=1)] for run in (tuned, ours))))


def pretraining(results: Results, contender: Contender) -> Study[Matches]:
    """Against AdamW with a second rate for embedding and head."""
    searches = {
        "Novels, short": _short_run(results, contender, "Width 128", validations=6),  # the comparison's own runs
        "Standard library, short": _short_run(results, contender, "Standard library"),
    }
    for kind, setting in (("20 tokens a parameter", SMALL), ("8 times the batch", LARGE_BATCH)):
        for text, corpus in (("Novels", "novels"), ("Standard library", "stdlib")):
            searches[f"{text}, {kind}"] = longer_run(results, contender, replace(setting, corpus=corpus))
    return by_label(results, searches)


def _finetuned(results: Results, contender: Contender, task: tasks.Task, doublings: int) -> Study[Match]:
    run = (yield from tasks.tuning(results, task))[1 + doublings]
    spec = tasks.spec_of(contender.name, **contender.options)
    return (yield from played(tasks.seeds_of(run, task), tasks.seeds_of(run, task, optimizer=spec)))


def on_text(results: Results, contender: Contender, name: str, task: tasks.Task) -> Study[Matches]:
    """Fine-tuning at AdamW's best rate, and at twice that."""
    labels = (f"{name}, perplexity", f"{name} at twice the rate")
    return by_label(results, {label: _finetuned(results, contender, task, at) for at, label in enumerate(labels)})


def cola(results: Results, contender: Contender) -> Study[Matches]:
    return by_label(results, {"CoLA, Matthews correlation": _finetuned(results, contender, tasks.COLA, 0)})


def small_loss(results: Results, run: SmallRun) -> float:
    loss = results[run]["loss"]
    return math.inf if loss is None else loss


def _small_job(results: Results, contender: Contender, job: str, schedule: str) -> Study[Match]:
    def adamw(step: int) -> list[SmallRun]:
        return [SmallRun(job, schedule, "AdamW", rate(step), seed=seed) for seed in studies.SEEDS]

    (best,) = yield from walk(adamw, lambda run: small_loss(results, run), _FIRST_STEP)
    options = spelt_out(contender.name, **contender.options)
    return (
        yield from played(adamw(best), [replace(run, optimizer=contender.name, options=options) for run in adamw(best)])
    )


def small_jobs(results: Results, contender: Contender) -> Study[Matches]:
    """Models that are no language models."""
    searches = {
        f"{job}, {schedule}": _small_job(results, contender, job, schedule)
        for job in SMALL_JOBS
        for schedule in _SCHEDULES
    }
    return by_label(results, searches)


def safeguards(results: Results) -> Study[dict[str, Matches]]:
    """LeanAdamW with one of its defaults changed."""

    def with_change(change: dict[str, Any]) -> Study[Matches]:
        jobs = ("tabular", "large-feature", "autoencoder")
        return by_label(
            results, {job: _small_job(results, Contender("LeanAdamW", change), job, "decaying") for job in jobs}
        )

    return by_label(results, {label: with_change(change) for label, change in SAFEGUARDS.items()})
