"""Several optimizers on the same weights and batches. Each is an ordinary run in a folder of its own."""

from collections.abc import Callable
from dataclasses import asdict, replace

from common import ranks, storage
from common.optimizer_spec import parse_spec
from common.run_folder import RunFolder, Summary
from corpus.token_cache import Corpus

from .memory_page import write_comparison_page
from .plan import RunPlan
from .plots import plot_comparison
from .processes import run_in_processes
from .summary import format_table

Trainer = Callable[[RunFolder, RunPlan, Corpus, int], Summary]


def compare(train: Trainer, folder: RunFolder, plan: RunPlan, corpus: Corpus) -> list[Summary]:
    """Train the runs that have not ended, then write the table and the plot. A failed run is tried again on resume."""
    specs = plan.settings.optimizer
    runs = {spec: RunFolder(folder.path / name) for spec, name in zip(specs, folder_names(specs), strict=True)}
    pending = [spec for spec in specs if ranks.on_first(runs[spec].read_summary) is None]
    plans = {spec: replace(plan, settings=replace(plan.settings, optimizer=(spec,))) for spec in pending}
    calls = [(train, runs[spec], plans[spec], corpus) for spec in pending]
    errors = {}
    if ranks.are_joined():  # the ranks stay together, and take the runs in turn
        for call in calls:
            _train_member(*call, slot=0)
    else:
        errors = dict(zip(pending, run_in_processes(_train_member, calls, plan.settings.jobs or 1), strict=True))
    return ranks.on_first(_report, folder, runs, errors, plan)


def _report(
    folder: RunFolder, runs: dict[str, RunFolder], errors: dict[str, str | None], plan: RunPlan
) -> list[Summary]:
    results = []
    for spec, run in runs.items():
        summary = run.read_summary()
        failure = {"status": "failed", "reason": errors.get(spec), "label": spec, "optimizer": parse_spec(spec)[0]}
        results.append(({**(summary or failure), "folder": run.path.name}, run.read_metrics() if summary else []))
    summaries = [summary for summary, _ in results]
    storage.write_text(folder.path / "comparison.md", format_table(summaries))
    plot_comparison(results, folder.path / "comparison.png")
    write_comparison_page(folder, list(runs.values()), plan.settings)
    folder.write_summary({"runs": summaries})
    return summaries


def folder_names(specs: tuple[str, ...]) -> list[str]:
    """The class's name, numbered from its second use on."""
    names = [parse_spec(spec)[0] for spec in specs]
    uses = [names[: place + 1].count(name) for place, name in enumerate(names)]
    return [name if use == 1 else f"{name}-{use}" for name, use in zip(names, uses, strict=True)]


def _train_member(train: Trainer, run: RunFolder, plan: RunPlan, corpus: Corpus, slot: int) -> None:
    with ranks.held_by_first(run.locked()):
        ranks.on_first(run.write_settings, asdict(plan))
        train(run, plan, corpus, slot)
