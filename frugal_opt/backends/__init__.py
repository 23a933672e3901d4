"""Chooses a backend for each parameter. Kernels are imported at first use."""

import functools
import importlib
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.torch_version import TorchVersion

from frugal_opt.backends import reference, replicas
from frugal_opt.backends.job import Backend, BackendUnavailableError, Signature

_MODULES = {"triton": "frugal_opt.kernels.triton_backend", "cpu": "frugal_opt.kernels.cpu_backend"}
_FUSED_FOR_DEVICE = {"cuda": "triton", "cpu": "cpu"}

OLDEST_TRITON = "3.6"

Result = TypeVar("Result")

_given_up: set[str] = set()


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
        raise BackendUnavailableError(f"The {name} backend cannot be loaded: {error}") from error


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

    name = _FUSED_FOR_DEVICE.get(signature.device.type)
    if name is None:
        return Choice("torch", f"no kernels for {signature.device.type}")
    if name not in _given_up:
        try:
            reason = load(name).unsupported(signature)
            return Choice("torch", f"no {name} kernel: {reason}") if reason else Choice(name)
        except BackendUnavailableError as error:
            give_up(name, error)
    return Choice("torch", f"{name} backend unavailable")


@dataclass(frozen=True, eq=False)
class Route:
    """The way from the step loop to a backend. Equal routes are one object, and their jobs share a call."""

    backend: str
    requested: str
    device: torch.device

    def attempt(self, fused: Callable[[], Result], instead: Callable[[], Result]) -> Result:
        """Under "auto", `instead` stands in for a backend that turns out to fail."""
        if self.requested != "auto" or self.backend not in _given_up:
            try:
                return fused()
            except BackendUnavailableError as error:
                if self.requested != "auto":
                    raise
                give_up(self.backend, error)
        return instead()

    def call(self, function: str, *arguments: Any) -> Any:
        call = operator.methodcaller(function, *arguments)
        return self.attempt(lambda: call(load(self.backend)), lambda: call(reference))

    def confirm(self) -> None:
        """Follows a step. The process group may be younger than the choice, so ranks compare theirs only now."""
        fused = _FUSED_FOR_DEVICE.get(self.device.type)
        if fused and self.requested == "auto" and (self.backend == fused or fused in _given_up):
            replicas.report(fused, works=fused not in _given_up)


route = functools.cache(Route)


def give_up(name: str, error: BackendUnavailableError) -> None:
    """Stops "auto" from choosing a backend, with one warning."""
    if name not in _given_up:
        _given_up.add(name)
        choose.cache_clear()
        warnings.warn(
            f"{error}\nfrugal_opt goes on with the torch backend, which computes the same step more slowly. "
            "Pass backend='torch' to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
