"""A step that is taken in micro-batches, beside AdamW on the whole batch. The rate is AdamW's best single one."""

from dataclasses import replace

from benchmarks.proving.studies import LARGE_BATCH, Contender, Matches, by_label, longer_run, played
from benchmarks.sweeps import finetuning as tasks
from benchmarks.sweeps.runs import Results
from benchmarks.sweeps.search import Study

_COUNTS = (2, 8, 32)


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
    """One sequence a pass. AdamW's runs on the whole batch serve here too."""
    task = tasks.DISTILGPT2
    best, count = (yield from tasks.tuning(results, task))[1], task.flags["batch_size"]
    spec = tasks.spec_of(contender.name, **contender.options)
    ours = tasks.seeds_of(best, task, optimizer=spec, grad_accumulation=count, micro_steps=True)
    return {f"DistilGPT2, {count} micro-batches": (yield from played(tasks.seeds_of(best, task), ours))}
