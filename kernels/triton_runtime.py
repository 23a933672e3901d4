"""Compiles kernels and launches them, on a GPU or under Triton's interpreter.

Kernels are compiled ahead of their launch from a fixed signature. What a test builds without a GPU is therefore exactly
what a GPU runs, and Triton never specialises on an argument's value.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.errors import OutOfResources

from frugal_opt.backends.job import BackendUnavailableError

from .triton_routes import Build, Pipeline

# Takes the number of programs, the table, the word at which the jobs begin, and their count.
Launch = Callable[[int, Tensor, int, int], None]

_SIGNATURE = {"table": "*i64", "start": "i32", "count": "i32", "F": "constexpr"}


def compile_for(build: Build, target: GPUTarget) -> CompiledKernel:
    options = {
        "num_warps": build.warps,
        "num_stages": min(build.stages, 2) if target.backend == "hip" else build.stages,
        "enable_fp_fusion": True,
        "sanitize_overflow": False,  # the noise's hash wraps around by design
    }
    return triton.compile(ASTSource(build.kernel, _SIGNATURE, {"F": build.form}), target=target, options=options)


class Runtime:
    """The kernels of one device. `load` and `upload`, and the launches, belong inside `active()`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._loaded: dict[Pipeline, list[Launch]] = {}

    def active(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def upload(self, words: bytearray) -> Tensor:
        return torch.frombuffer(words, dtype=torch.int64)

    def load(self, pipeline: Pipeline) -> list[Launch]:
        """Does all that can fail before a launch, and writes to no tensor."""
        if pipeline not in self._loaded:
            try:
                self._loaded[pipeline] = [self._load(build) for build in pipeline.builds]
            except Exception as error:  # a missing C compiler, driver or cache folder each raise something else
                raise BackendUnavailableError(
                    f"Triton {triton.__version__} cannot build the kernels for {self.device}: "
                    f"{type(error).__name__}: {error}"
                ) from error
        return self._loaded[pipeline]

    def _load(self, build: Build) -> Launch:
        raise NotImplementedError


class Gpu(Runtime):
    def active(self) -> contextlib.AbstractContextManager[Any]:
        # Triton loads into, and launches on the current stream of, the current device, wherever the tensors are.
        return torch.cuda.device(self.device)

    def upload(self, words: bytearray) -> Tensor:
        # torch's allocator hands the pinned block out again only once the copy has run, so the host never waits.
        return super().upload(words).pin_memory().to(self.device, non_blocking=True)

    def _load(self, build: Build) -> Launch:
        compiled = compile_for(build, triton.runtime.driver.active.get_current_target())
        try:
            compiled[1, 1, 1]  # builds the launcher and loads the binary, but launches nothing
        except OutOfResources:
            if build.stages == 1:
                raise
            return self._load(build._replace(stages=build.stages - 1))  # each stage is a buffer in shared memory

        def launch(programs: int, table: Tensor, start: int, count: int) -> None:
            compiled[programs, 1, 1](table, start, count, build.form)

        return launch


class Interpreter(Runtime):
    # While it runs, the interpreter replaces the contents of `triton.language` for the whole process.
    _lock = threading.RLock()

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return self._lock

    def _load(self, build: Build) -> Launch:
        import numpy  # which a GPU does not need
        from triton.runtime.interpreter import InterpretedFunction

        interpreted = InterpretedFunction(build.kernel.fn)

        def launch(programs: int, table: Tensor, start: int, count: int) -> None:
            with numpy.errstate(all="ignore"):  # overflow is silent on a GPU too
                interpreted[(programs,)](table, start, count, build.form)

        return launch


@functools.cache
def runtime_for(device: torch.device) -> Runtime:
    return Interpreter(device) if device.type == "cpu" else Gpu(device)
