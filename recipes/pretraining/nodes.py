"""Opens a run on every rank: rank 0 prepares it, and the others check that their machine can take part."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import ranks, storage
from common.devices import check_device
from common.errors import InputError
from common.flags import flag
from common.paths import with_absolute_paths
from common.run_folder import RunFolder
from corpus.token_cache import Corpus

from .plan import RunPlan
from .preparation import open_run, tokens_on_this_node


@contextmanager
def open_on_all_ranks(run: RunFolder, given: dict[str, Any], resume: bool) -> Iterator[tuple[RunPlan, Corpus]]:
    if ranks.count() > 1:
        shared = {name: value for name, value in given.items() if name != "cache_dir"} | {"resume": resume}
        ranks.on_each(_check_same_flags, shared, ranks.on_first(dict, shared))
        with ranks.held_by_first(_probe(run.path)) as probe:
            ranks.on_each(_check_sees, run.path, probe)
    with ranks.held_by_first(open_run(run, given, resume)) as (plan, corpus):
        ranks.on_each(check_device, plan.settings.device)
        if cache_dir := with_absolute_paths(given).get("cache_dir"):
            plan = replace(plan, settings=replace(plan.settings, cache_dir=cache_dir))
        yield plan, ranks.on_each(lambda: tokens_on_this_node(plan) if ranks.rank() else corpus)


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
