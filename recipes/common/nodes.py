"""Checks that the ranks of a run were given one command, and see one folder."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import ranks, storage
from .errors import InputError
from .flags import flag
from .run_folder import RunFolder


def check_nodes(run: RunFolder, given: dict[str, Any], resume: bool) -> None:
    if ranks.count() > 1:
        shared = {name: value for name, value in given.items() if name != "cache_dir"} | {"resume": resume}
        ranks.on_each(_check_same_flags, shared, ranks.on_first(dict, shared))
        with ranks.held_by_first(_probe(run.path)) as probe:
            ranks.on_each(_check_sees, run.path, probe)


def _check_same_flags(ours: dict[str, Any], first: dict[str, Any]) -> None:
    if differing := sorted(flag(name) for name in ours | first if ours.get(name) != first.get(name)):
        raise InputError(
            f"the command differs from rank 0's in {', '.join(differing)}. Give every node the same flags."
        )


@contextmanager
def _probe(out: Path) -> Iterator[str]:
    """A file where the run's folder is or would be, which only ranks on the same file system can find."""
    storage.check_writable(out, "--out")
    path = storage.nearest_existing(out) / f"{storage.PROBE}{uuid.uuid4().hex}"
    path.touch()
    try:
        yield str(Path(path.name, *out.relative_to(path.parent).parts))
    finally:
        path.unlink()


def _check_sees(out: Path, probe: str) -> None:
    name, *missing = Path(probe).parts
    folder = storage.nearest_existing(out)
    if out != folder.joinpath(*missing) or not (folder / name).exists():
        raise InputError(
            f"--out {out} is not the folder that rank 0 has. Put it on a file system that all nodes share."
        )
