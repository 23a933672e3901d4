"""Runs what the studies ask for, several at a time, and stores each result as it comes."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from typing import Any

import torch

from benchmarks.sweeps.runs import Record, Results, key_of
from pretraining.processes import follow_parent


def run_all(results: Results, wanted: Callable[[], list[Any]], train: Callable[[Any], Record], jobs: int) -> list[str]:
    """`wanted` gives the runs that are missing now. Returns a message for each run that failed, and was not stored."""
    running: dict[Future[Record], Any] = {}
    failed: dict[str, str] = {}
    context = multiprocessing.get_context("spawn")
    before = set(context.active_children())
    with ProcessPoolExecutor(jobs, context, _set_up_worker) as pool:
        try:
            while True:
                taken = {*failed, *map(key_of, running.values())}
                waiting = {key: run for run in wanted() if (key := key_of(run)) not in taken}
                for run in list(waiting.values())[: jobs - len(running)]:
                    running[pool.submit(train, run)] = run
                if not running:
                    return list(failed.values())
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    run = running.pop(future)
                    if error := future.exception():
                        failed[key_of(run)] = f"{run} failed: {error!r}"
                    else:
                        results.add(run, future.result())
                        print(f"{run}: {future.result()['seconds']} s", flush=True)
        except BaseException:
            for worker in set(context.active_children()) - before:
                worker.kill()  # or leaving the pool would wait for the runs in hand
            raise


def _set_up_worker() -> None:
    follow_parent()
    torch.set_num_threads(1)
    torch._dynamo.config.cache_size_limit = 64  # a graph for each setting
