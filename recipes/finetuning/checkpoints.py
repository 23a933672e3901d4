"""Checkpoints: checkpoints/checkpoint-N/, in Trainer's format.

Trainer's own handling is not safe: it writes in place, deletes whatever has a name like its own, and resumes in
silence without the files that it does not find.
"""

import json
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import transformers

from common import ranks, storage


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
        storage.write_checksums(written)
        storage.publish(written, target)
        if self.previous and self.previous != target:
            storage.remove_files(self.previous, [path.name for path in target.iterdir()])
        self.previous = target


def newest_checkpoint(checkpoints: Path, has_adapters: bool) -> Path | None:
    """Raises if it is not whole. One without checksums shows only what its files' own structure does."""
    if not (folder := storage.newest(checkpoints, r"checkpoint-([1-9][0-9]*)")):
        return None
    storage.check_checksums(folder)
    with storage.blamed_on(folder / "trainer_state.json") as path:
        if folder.name != f"checkpoint-{(step := json.loads(path.read_bytes())['global_step'])}":
            raise ValueError(f"it is that of step {step}")
    suffixes = [f"_{rank}" for rank in range(ranks.count())] if ranks.count() > 1 else [""]
    for name in ("optimizer.pt", "scheduler.pt", *(f"rng_state{suffix}.pth" for suffix in suffixes)):
        with storage.blamed_on(folder / name) as path, zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("its checksum is wrong")
    for weights in list(folder.glob("*.safetensors")) or [folder / f"{'adapter_' * has_adapters}model.safetensors"]:
        with storage.blamed_on(weights), safetensors.safe_open(weights, "pt"):
            pass  # opening compares the file's size with its header
    return folder
