"""Keeps the ranks of one job on one backend. Backends round differently, so replicas on two would drift apart."""

import torch.distributed as dist

_reported: set[tuple[str, bool]] = set()


def report(backend: str, works: bool) -> None:
    """Raises if another rank has found the opposite. It goes through the store, so no rank waits for another."""
    if (backend, works) in _reported or not _has_other_ranks():
        return
    mine = f"{'uses' if works else 'cannot use'} {dist.get_rank()}"
    first = dist.distributed_c10d._get_default_store().compare_set(f"frugal_opt/backend/{backend}", "", mine)
    verdict, _, rank = first.decode().rpartition(" ")
    if (verdict == "uses") != works:
        raise RuntimeError(
            f"Rank {dist.get_rank()} {'uses' if works else 'cannot use'} the {backend} backend, and rank {rank} "
            f"{verdict} it. They would round differently, and replicas would drift apart. Give every rank the same "
            "kind of device and the same packages, or pass backend='torch'."
        )
    _reported.add((backend, works))


def _has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and dist.get_backend() != "fake"
