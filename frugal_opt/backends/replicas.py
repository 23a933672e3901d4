"""Makes a job's ranks decide alike on a kernel. Backends round differently, so replicas on two would drift apart.

Decisions go through the store. A rank waits only for others that are in the middle of the same test, and so never for
one that does not step that parameter.
"""

import time
from collections.abc import Callable

import torch.distributed as dist

_LONGEST_WAIT = 60  # seconds. Compiling a kernel takes a few

# What was decided before there was a process group.
_unshared: dict[str, str | None] = {}


def agree(subject: str, test: Callable[[], str | None]) -> str | None:
    """Runs a test that returns why `subject` cannot be used, or None. Returns that for all the ranks."""
    if not _has_other_ranks():
        _unshared[subject] = test()
        return _unshared[subject]
    store, testing = _store(subject), "testing"
    store.add(testing, 1)
    try:
        if failure := test():
            return _settle(subject, failure)
    finally:
        store.add(testing, -1)
    deadline = time.monotonic() + _LONGEST_WAIT
    while store.add(testing, 0) and time.monotonic() < deadline:
        time.sleep(0.005)
    return _settle(subject, None)


def confirm() -> None:
    """Follows a step. Raises if another rank has decided otherwise than this one did while it was alone."""
    if _unshared and _has_other_ranks():
        for subject, failure in _unshared.items():
            if (other := _settle(subject, failure)) and not failure:
                raise _disagreement(other)
        _unshared.clear()


def _settle(subject: str, failure: str | None) -> str | None:
    """The first rank to settle decides. Others can follow it to the torch backend, but not to a kernel that fails."""
    mine = f"Rank {dist.get_rank()}: {failure}" if failure else "works"
    first = _store(subject).compare_set("verdict", "", mine).decode()
    if first == "works" and failure:
        raise _disagreement(mine)
    return None if first == "works" else first


def _disagreement(failure: str) -> RuntimeError:
    return RuntimeError(
        f"{failure}\nOther ranks already use those kernels, so replicas would round differently and drift apart. "
        "Give every rank the same kind of device and the same packages, or pass backend='torch'."
    )


def _store(subject: str) -> "dist.Store":
    return dist.PrefixStore(f"frugal_opt/{subject}", dist.distributed_c10d._get_default_store())


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"
