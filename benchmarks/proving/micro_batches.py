"""A step that is taken in micro-batches, beside AdamW on the whole batch. The rate is AdamW's best single one."""

from dataclasses import replace

from benchmarks.proving.studies import LARGE_BATCH, Contender, Matches, by_label, longer_run, played
from benchmarks.sweeps import finetuning as tasks
from benchmarks.sweeps.runs import Results
from benchmarks.sweeps.search import Study

_COUNTS = (2, 8, 32)
_FINETUNING_COUNT = 8
_DISTILGPT2 = tasks.DISTILGPT2._replace(
    flags=tasks.DISTILGPT2.flags | {"steps": 20, "batch_size": 16, "grad_accumulation": _FINETUNING_COUNT}
)


def pretraining(results: Results, contender: Contender) -> Study[Matches]:
    """The large-batch settings, whose AdamW runs serve here too."""
    searches = {
        f"{text}, {count} micro-batches": longer_run(
            results,
            contender._replace(options=contender.options | {"micro_batches": count}),
            replace(LARGE_BATCH, corpus=corpus),
        )
        for text, corpus in (("Novels", "novels"), ("Standard library", "stdlib"))
        for count in _COUNTS
    }
    return by_label(results, searches)


def finetuning(results: Results, contender: Contender) -> Study[Matches]:
    """AdamW accumulates the same micro-batches."""
    best = (yield from tasks.tuning(results, _DISTILGPT2))[1]
    spec = tasks.spec_of(contender.name, **contender.options)
    ours = tasks.seeds_of(best, _DISTILGPT2, optimizer=spec, micro_steps=True)
    match = yield from played(tasks.seeds_of(best, _DISTILGPT2), ours)
    return {f"DistilGPT2, {_FINETUNING_COUNT} micro-batches": match}
