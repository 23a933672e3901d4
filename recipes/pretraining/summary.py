"""What summary.json says of a run, and the table of one or several."""

import math
from collections.abc import Sequence

from common import ranks
from common.language_models import perplexity
from common.run_folder import Summary
from frugal_opt.reports.render.text import format_bytes, table

from .checkpoints import Progress
from .optimizers import TRAINER_SAVINGS, resolve_options, savings_notes, settings_of
from .parallel import strategy
from .settings import Settings


def divergence(progress: Progress) -> str | None:
    """Why a run that reached its last step still counts as diverged, if it does."""
    first, last = progress.initial_loss, progress.validation_loss
    is_sound = first is not None and last is not None and last <= first + math.log(2)
    return None if is_sound else "the validation perplexity ended above twice the untrained model's"


def summarise(settings: Settings, progress: Progress, parameters: int, diverged: str | None) -> Summary:
    (spec,) = settings.optimizer
    name, options = resolve_options(spec, settings)
    tokens = progress.step * settings.tokens_per_step
    return {
        "status": "diverged" if diverged else "finished",
        "reason": diverged,
        "label": name + spec[len(name) :],
        "optimizer": name,
        "options": options,
        **{saving: getattr(settings_of(spec, settings), saving) for saving in TRAINER_SAVINGS},
        "notes": savings_notes(spec, settings),
        "parameters": parameters,
        "steps": progress.step,
        "tokens": tokens,
        "initial_perplexity": perplexity(progress.initial_loss),
        "validation_perplexity": perplexity(progress.validation_loss),
        "validation_loss": progress.validation_loss,
        "optimizer_state_bytes": progress.optimizer_state_bytes,
        "peak_memory_bytes": progress.peak_memory_bytes,
        "tokens_per_second": tokens / progress.training_seconds,
        "training_seconds": progress.training_seconds,
        "device": settings.device,
        "threads": settings.threads,
        "ranks": ranks.count(),
        "parallel": strategy(settings),
    }


def format_perplexity(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value < 1e6 else f"{value:.1e}"


def format_table(summaries: Sequence[Summary]) -> str:
    """A Markdown table that also lines up in a terminal, and a line for each thing that it cannot show."""
    header = ["Optimizer", "Rate", "Perplexity", "State", "Bytes/param", "Peak memory", "Tokens/s"]
    notes = [f"{run['label']} {run['status']}: {run['reason']}" for run in summaries if run["status"] != "finished"]
    notes += [f"{run['label']} {note}." for run in summaries for note in run.get("notes", ())]
    if any(run.get("ranks", 1) > 1 for run in summaries):
        notes.append("State and peak memory are those of the fullest rank. Tokens are those of all ranks.")
    return "\n\n".join([table(header, [_row(run) for run in summaries], markdown=True), *notes]) + "\n"


def _row(run: Summary) -> list[str]:
    if run["status"] == "failed":
        return [run["label"], "-", "failed", "-", "-", "-", "-"]
    outcome = format_perplexity(run["validation_perplexity"]) if run["status"] == "finished" else run["status"]
    state, peak = run["optimizer_state_bytes"], run["peak_memory_bytes"]
    memory = format_bytes(state), f"{state / run['parameters']:.2f}", format_bytes(peak)
    return [run["label"], f"{run['options']['lr']:g}", outcome, *memory, f"{run['tokens_per_second']:,.0f}"]
