"""A fresh process for each run, so that its peak memory is its own and its crash ends no other run."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing import forkserver, resource_tracker
from typing import Any

import torch

from common.errors import InputError
from common.signals import deferred_stop, lasting_output


def _context() -> Any:
    """Forking from a server that has only imported the libraries saves seconds a run. CUDA does not survive a fork."""
    if sys.platform != "linux" or torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.models.llama.modeling_llama", "torch.distributed.checkpoint"])
    # The server inherits the mask, so Ctrl-C during its imports prints no traceback. The tracker would lift the mask.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return context


def run_in_processes(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], jobs: int) -> list[str | None]:
    """Call `function(*arguments, slot)` for each of `calls`, `jobs` at a time. Return each call's error, or None.

    `slot` is below `jobs` and differs between calls that run at once. Ctrl-C and SIGTERM reach the calls as SIGTERM,
    and raise Interrupted here once they have stopped.
    """
    context = _context()
    errors: list[str | None] = [None] * len(calls)
    waiting = list(enumerate(calls))
    running: dict[Any, tuple[int, int, Any]] = {}  # by pipe: index, slot, process
    with deferred_stop() as stop:
        try:
            while running or (waiting and stop.number is None):
                if waiting and stop.number is None and len(running) < jobs:
                    index, arguments = waiting.pop(0)
                    slot = min(set(range(jobs)) - {slot for _, slot, _ in running.values()})
                    receiver, sender = context.Pipe(duplex=False)
                    process = context.Process(target=_call, args=(function, (*arguments, slot), sender))
                    # SIGTERM to the whole process group also ends a fork server that is still starting.
                    with sender, ExitStack() as failing:
                        failing.callback(stop.raise_if_set)
                        process.start()
                        failing.pop_all()
                    running[receiver] = index, slot, process
                    continue
                if stop.number is not None:
                    for _, _, process in running.values():
                        process.terminate()
                for pipe in multiprocessing.connection.wait(list(running), timeout=0.2):
                    index, _, process = running.pop(pipe)
                    errors[index] = _outcome(pipe, process)
        finally:
            for _, _, process in running.values():
                process.kill()
        stop.raise_if_set()
    return errors


def _outcome(pipe: Any, process: Any) -> str | None:
    with pipe:
        try:
            return pipe.recv()
        except EOFError:
            process.join()
            hint = " (killed, perhaps for lack of memory)" if process.exitcode == -9 else ""
            return f"its process ended with code {process.exitcode}{hint}"
        finally:
            process.join()


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent deals with Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    error = None
    try:
        with lasting_output():
            function(*arguments)
    except KeyboardInterrupt:
        error = "it was interrupted"
    except InputError as refusal:
        error = str(refusal)
    except Exception as crash:
        traceback.print_exc()
        error = f"{type(crash).__name__}: {crash}"
    pipe.send(error)


def _exit_with_parent() -> None:
    """No run must go on in a folder that --resume is about to use."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
