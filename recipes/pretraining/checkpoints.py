"""Checkpoints: checkpoints/step-N/, of which the newest whole one is kept.

Each rank writes its own part with torch.distributed.checkpoint, and any number of ranks can read them back.
"""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

import frugal_opt
from common import ranks, storage
from common.errors import RESTORE_OR_MOVE, explained
from common.run_folder import RunFolder

FORMAT_VERSION = 1
_OWN_FILE = re.compile(r"(progress|checksums)\.json|\.metadata|__\d+_\d+\.distcp")


@dataclass
class Progress:
    """What a run has done so far. Batches, rates and random numbers all follow from `step`."""

    step: int = 0
    training_seconds: float = 0.0
    peak_memory_bytes: int = 0
    optimizer_state_bytes: int = 0
    initial_loss: float | None = None
    validation_loss: float | None = None
    layout: str | None = None  # what the order of sums depends on, in words


def save_checkpoint(run: RunFolder, progress: Progress, replaces: int, model: Any, optimizer: Any, scaler: Any) -> None:
    """The folder gets its name only once every rank's part is on disk, and that of step `replaces` goes only then."""
    target, replaced = (run.path / "checkpoints" / f"step-{step:08d}" for step in (progress.step, replaces))
    failure = f"Cannot write the checkpoint {target}", "Check the disk, then --resume."

    @contextmanager
    def publishing() -> Iterator[str]:
        with _explained(*failure), storage.atomic(target) as partial:
            partial.mkdir(parents=True)
            fields = {"progress": asdict(progress), "metrics_bytes": run.sync_metrics()}
            storage.write_json(partial / "progress.json", fields, FORMAT_VERSION)
            yield partial.name
            storage.write_checksums(partial)
        storage.remove_files(replaced, [path.name for path in replaced.glob("*") if _OWN_FILE.fullmatch(path.name)])

    with ranks.held_by_first(publishing()) as name:
        place = {"checkpoint_id": target.with_name(name), "process_group": ranks.control_group()}
        ranks.on_each(_explained(*failure)(dcp.save), _state(model, optimizer, scaler), **place)


def restore_checkpoint(run: RunFolder, model: Any, optimizer: Any, scaler: Any) -> Progress:
    """Bring the three and the metrics log back to the newest checkpoint, or the log to its start if there is none."""
    newest = ranks.on_first(storage.newest, run.path / "checkpoints", r"step-(\d+)")
    if newest is None:
        ranks.on_first(run.rewind_metrics, 0)
        return Progress()
    folder = run.path / "checkpoints" / newest.name
    reading = _explained(f"Cannot read the checkpoint {folder}", RESTORE_OR_MOVE)
    progress, metrics_bytes = ranks.on_first(_read_progress, folder)
    state = ranks.on_each(reading(_template), folder, model, optimizer, scaler)
    ranks.on_each(reading(dcp.load), state, checkpoint_id=folder, process_group=ranks.control_group())
    with reading:
        model.load_state_dict(state["model"])
        numbered = {int(number): entry for number, entry in state["optimizer"]["state"].items()}
        optimizer.load_state_dict(state["optimizer"] | {"state": numbered})
        scaler.load_state_dict(state["scaler"])
    ranks.on_first(run.rewind_metrics, metrics_bytes)
    return progress


def _read_progress(folder: Path) -> tuple[Progress, int]:
    """Also the size that the metrics log had."""
    storage.check_checksums(folder)
    with storage.blamed_on(folder / "progress.json") as path:
        fields = storage.read_json(path, FORMAT_VERSION)
        progress = Progress(**fields["progress"])
        if progress.step != int(folder.name.removeprefix("step-")):
            raise ValueError(f"it is that of step {progress.step}")
        return progress, int(fields["metrics_bytes"])


def _template(folder: Path, model: Any, optimizer: Any, scaler: Any) -> dict[str, Any]:
    """State to load into, for just those parameters that have some in the checkpoint.

    torch's `get_state_dict` would hold every gradient at once for that, which a run that steps in backward may not
    have room for. It also counts a step that the loss scaler had skipped.
    """
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    numbers = {found[1] for name in stored if (found := re.match(r"optimizer\.state\.(\d+)\.", name))}
    if isinstance(optimizer, frugal_opt.PartitionedOptimizer):
        frugal_opt.prepare_load(optimizer, folder)
    else:
        for group in optimizer.param_groups:
            group["lr"] = 0.0
            for param in group["params"]:
                param.grad = torch.zeros_like(param)
                optimizer.step()
                param.grad = None
    state = _state(model, optimizer, scaler)
    state["optimizer"]["state"] = {number: state["optimizer"]["state"][number] for number in sorted(numbers)}
    return state


def _state(model: Any, optimizer: Any, scaler: Any) -> dict[str, Any]:
    saved = optimizer.state_dict()
    saved["state"] = {str(number): dict(entry) for number, entry in saved["state"].items()}  # keys must be strings
    return {"model": model.state_dict(), "optimizer": saved, "scaler": scaler.state_dict()}


@contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    with explained(problem, remedy), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # said of one process
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.6 says it of its own code
        try:
            yield
        except CheckpointException as error:  # it wraps every failure, and Ctrl-C too
            cause, _ = next(iter(error.failures.values()))
            raise cause from None
