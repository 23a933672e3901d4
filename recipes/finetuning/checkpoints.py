"""Checkpoints: checkpoints/checkpoint-N/, in Trainer's format.

Trainer's own handling is not safe: it writes in place, deletes whatever has a name like its own, and resumes in
silence without the files that it does not find.
"""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import transformers

from common import ranks, storage
from common.errors import RESTORE_OR_MOVE, InputError


class ResumingTrainer(transformers.Trainer):
    """A tied weight is saved under one of its names. Trainer would warn that the others are missing."""

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        model: Any = self.model
        ids = {name: id(param) for name, param in model.named_parameters(remove_duplicate=False)}
        missing = set(load_result.missing_keys)
        loaded = {ids[name] for name in ids.keys() - missing}
        lost = [name for name in load_result.missing_keys if ids.get(name) not in loaded]
        super()._issue_warnings_after_load(load_result._replace(missing_keys=lost))


class Publisher(transformers.TrainerCallback):
    """Moves each whole checkpoint into place, and then removes the one that it replaces."""

    def __init__(self, checkpoints: Path, previous: Path | None) -> None:
        self.checkpoints, self.previous = checkpoints, previous

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        ranks.on_each(lambda: None)  # each has then written its random state
        ranks.on_first(self._publish, Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def _publish(self, written: Path) -> None:
        target = self.checkpoints / written.name
        self.checkpoints.mkdir(exist_ok=True)
        storage.publish(written, target)
        if self.previous and self.previous != target:
            storage.remove_files(self.previous, [path.name for path in target.iterdir()])
        self.previous = target


def newest_checkpoint(checkpoints: Path, has_adapters: bool) -> Path | None:
    """Raises if it is not whole. Going back to an older one, or to the start, is for the user to choose."""
    if not (folder := storage.newest(checkpoints, r"checkpoint-([1-9][0-9]*)")):
        return None
    with _blamed_on(folder, "trainer_state.json") as path:
        step = transformers.TrainerState.load_from_json(str(path)).global_step
        if folder.name != f"checkpoint-{step}":
            raise ValueError(f"it is that of step {step}")
    random_states = (
        [f"rng_state_{rank}.pth" for rank in range(ranks.count())] if ranks.count() > 1 else ["rng_state.pth"]
    )
    for name in ("optimizer.pt", "scheduler.pt", *random_states):
        with _blamed_on(folder, name) as path, zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("its checksum is wrong")
    if has_adapters:
        with _blamed_on(folder, "adapter_config.json") as path:
            json.loads(path.read_bytes())
    for name in ["adapter_model.safetensors"] if has_adapters else _weight_files(folder):
        with _blamed_on(folder, name) as path, safetensors.safe_open(path, "pt"):
            pass  # opening compares the file's size with its header
    return folder


def _weight_files(folder: Path) -> list[str]:
    with _blamed_on(folder, "model.safetensors.index.json") as index:
        if not index.exists():
            return ["model.safetensors"]
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


@contextmanager
def _blamed_on(folder: Path, name: str) -> Iterator[Path]:
    try:
        yield folder / name
    except Exception as error:  # a damaged file raises almost anything
        cause = f"is damaged ({error})" if (folder / name).exists() else "is missing"
        raise InputError(f"Cannot read the checkpoint {folder}: {name} {cause}. {RESTORE_OR_MOVE}") from error
