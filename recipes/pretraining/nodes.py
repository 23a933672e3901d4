"""Opens a run on every rank: rank 0 prepares it, and the others check that their machine can take part."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from common import ranks
from common.devices import check_device
from common.nodes import check_nodes
from common.paths import with_absolute_paths
from common.run_folder import RunFolder
from corpus.token_cache import Corpus

from .plan import RunPlan
from .preparation import open_run, tokens_on_this_node


@contextmanager
def open_on_all_ranks(run: RunFolder, given: dict[str, Any], resume: bool) -> Iterator[tuple[RunPlan, Corpus]]:
    check_nodes(run, given, resume)
    with ranks.held_by_first(open_run(run, given, resume)) as (plan, corpus):
        ranks.on_each(check_device, plan.settings.device)
        if cache_dir := with_absolute_paths(given).get("cache_dir"):
            plan = replace(plan, settings=replace(plan.settings, cache_dir=cache_dir))
        yield plan, ranks.on_each(lambda: tokens_on_this_node(plan) if ranks.rank() else corpus)
