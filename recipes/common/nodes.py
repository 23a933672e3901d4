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
    def check(first: dict[str, Any], probe: tuple[str, ...]) -> None:
        if other := sorted(flag(name) for name in ours | first if ours.get(name) != first.get(name)):
            raise InputError(f"the command differs from rank 0's in {', '.join(other)}. Give all nodes the same flags.")
        folder = storage.nearest_existing(run.path)
        if run.path != folder.joinpath(*probe[1:]) or not (folder / probe[0]).exists():
            raise InputError(f"--out {run.path} is not the folder that rank 0 has. Use one that all nodes share.")

    if ranks.count() > 1:
        ours = {name: value for name, value in given.items() if name != "cache_dir"} | {"resume": resume}
        with ranks.held_by_first(_probe(run.path)) as probe:
            ranks.on_each(check, ranks.gathered(ours)[0], probe)


@contextmanager
def _probe(out: Path) -> Iterator[tuple[str, ...]]:
    """Makes a file as near to `out` as there is a folder. Gives its name, and the rest of the way to `out`."""
    storage.check_writable(out, "--out")
    path = storage.nearest_existing(out) / f"{storage.PROBE}{uuid.uuid4().hex}"
    path.touch()
    try:
        yield path.name, *out.relative_to(path.parent).parts
    finally:
        path.unlink()
