"""Chooses a backend for each parameter. Kernels are imported at first use."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.torch_version import TorchVersion

from frugal_opt.backends import reference, replicas
from frugal_opt.backends.job import Backend, BackendUnavailableError, Job, Signature

_MODULES = {"triton": "frugal_opt.kernels.triton_backend", "cpu": "frugal_opt.kernels.cpu_backend"}
_FUSED_FOR_DEVICE = {"cuda": "triton", "cpu": "cpu"}
_ON_WINDOWS = {
    "triton": "On Windows, torch brings no Triton. Install the triton-windows that matches your torch, or use WSL 2.",
    "cpu": "On Windows, use WSL 2 for them.",
}

OLDEST_TRITON = "3.6"

Result = TypeVar("Result")

_given_up: set[str] = set()  # the reasons that have been warned of
_failed: set[Signature] = set()  # those whose kernel could not be built, or was wrong


class Choice(NamedTuple):
    name: str
    note: str = ""  # why "auto" passed over the fused backend


@functools.cache
def load(name: str) -> Backend:
    if name == "torch":
        return cast(Backend, reference)
    try:
        if name == "triton":
            _refuse_old_triton()
        return cast(Backend, importlib.import_module(_MODULES[name]))
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(f"The {name} backend cannot be loaded: {error}.") from error


def _refuse_old_triton() -> None:
    """An older one may compile the kernels and get them wrong. This runs before they are imported, which may fail."""
    version = importlib.import_module("triton").__version__
    if TorchVersion(version) < OLDEST_TRITON:
        raise BackendUnavailableError(
            f"The triton backend needs Triton {OLDEST_TRITON} or newer, not {version}. Upgrade torch and Triton."
        )


@functools.lru_cache(maxsize=4096)
def choose(requested: str, signature: Signature) -> Choice:
    """Raises ValueError or BackendUnavailableError where a backend that was asked for by name cannot serve."""
    if requested != "auto":
        if reason := load(requested).unsupported(signature):
            raise ValueError(f"backend={requested!r} has no kernel for it: {reason}. Use backend='auto' or 'torch'.")
        return Choice(requested)

    device = signature.device.type
    if not (name := _FUSED_FOR_DEVICE.get(device)):
        if device != "meta":
            _give_up(f"There are no fused kernels for {device}. For those, train on an NVIDIA or AMD GPU.")
        return Choice("torch", f"no kernels for {device}")
    absence = None
    try:
        if (
            reason := "it is a subclass that wraps others"
            if signature.is_wrapper
            else load(name).unsupported(signature)
        ):
            return Choice("torch", f"no {name} kernel: {reason}")
    except BackendUnavailableError as error:
        absence = f"{error} {_ON_WINDOWS[name]}" if sys.platform == "win32" else str(error)
    if absence := replicas.agree(name, lambda: absence):
        _give_up(absence)
        return Choice("torch", f"{name} backend unavailable")
    return Choice("torch", f"its {name} kernel failed") if signature in _failed else Choice(name)


@dataclass(frozen=True, eq=False)
class BackendChoice:
    """The way from the step loop to a backend. Equal choices are one object, and their jobs share a call."""

    backend: str
    requested: str
    device: torch.device

    def attempt(self, fused: Callable[[], Result], instead: Callable[[], Result]) -> Result:
        """Under "auto", `instead` stands in for a kernel that fails, which has then written nothing."""
        try:
            return fused()
        except BackendUnavailableError as error:
            if self.requested != "auto":
                raise
            _give_up(str(error))
        return instead()

    def call(self, function: str, *arguments: Any) -> Any:
        def instead() -> Any:
            if function == "step" and len(arguments[0]) != 1:  # only the jobs that fail alone fall back
                return [self.call(function, [job]) for job in arguments[0]]
            if function in ("step", "pack"):
                _note_failure(arguments[0][0] if function == "step" else arguments[0])
            return getattr(reference, function)(*arguments)

        if isinstance(arguments[0], Job) and 0 in arguments[0].view.shape:  # no kernel takes an empty shard
            return getattr(reference, function)(*arguments)
        return self.attempt(lambda: getattr(load(self.backend), function)(*arguments), instead)


backend_choice = functools.cache(BackendChoice)


def _note_failure(job: Job) -> None:
    if (signature := job.signature) not in _failed:
        _failed.add(signature)
        choose.cache_clear()


def _give_up(reason: str) -> None:
    if reason not in _given_up:
        _given_up.add(reason)
        warnings.warn(
            f"{reason}\nThe parameters concerned take the torch backend, which computes the same step more slowly. "
            "Pass backend='torch' to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
