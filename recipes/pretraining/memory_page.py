"""memory.html: where the memory of a run, or of each compared run, goes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import frugal_opt
from common import ranks, storage
from common.errors import InputError
from common.run_folder import RunFolder
from frugal_opt.reports.render.page import write_page
from frugal_opt.reports.report import FORMAT_VERSION, Report

from .settings import Settings


def measure_memory(model: Any, optimizer: torch.optim.Optimizer, take_step: Callable[[], Any], name: str) -> Report:
    """Profile an ordinary step and a refresh. They change the weights, so save the results first.

    Inside the run, the profiler's own time and memory would count in the run's figures.
    """
    with frugal_opt.profile(model, optimizer, steps=2, force_refresh=True, quiet=True) as report:
        take_step()
        take_step()
    report.name = name
    report.notes.append("These are extra steps after the run's last, which count in none of its results.")
    report.source += f", rank {ranks.rank()} of {ranks.count()}" if ranks.count() > 1 else ""
    return report


def write_run_page(run: RunFolder, report: Report, settings: Settings) -> None:
    storage.write_json(run.path / "memory.json", report.to_dict(), FORMAT_VERSION)
    _write(run, [report], f"Memory with {report.name}", settings)


def write_comparison_page(folder: RunFolder, runs: Sequence[RunFolder], settings: Settings) -> None:
    """Of those `runs` that got as far as a profile."""
    reports = []
    for path in (run.path / "memory.json" for run in runs):
        try:
            reports += [Report.from_dict(storage.read_json(path, FORMAT_VERSION))] if path.exists() else []
        except ValueError as error:
            raise InputError(f"{error} Delete {path} to leave it out of the page, then --resume.") from error
    if reports:
        _write(folder, reports, "Memory by optimizer", settings)


def _write(folder: RunFolder, reports: list[Report], title: str, settings: Settings) -> None:
    subtitle = f"Model {settings.model}, {settings.batch_size} sequences of {settings.seq_len} tokens a step."
    with storage.atomic(folder.path / "memory.html") as partial:
        write_page(partial, reports, title, subtitle)
