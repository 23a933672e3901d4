"""Gathers small gradients, as DDP does, so that many share the fixed cost of one step."""

from collections import defaultdict
from typing import Any

from frugal_opt import sharding
from frugal_opt.backward.gradients import gradient_bytes

# A bucket holds this share of the trained bytes, within these limits.
SHARE, LEAST_BYTES, MOST_BYTES = 1 / 64, 2**20, 2**26


class Bucket:
    """The reducer for gradients that need no averaging, or have had it from FSDP2.

    It counts the bytes of whole gradients, not of shards, so that every rank empties it at the same moments.
    """

    def __init__(self, sizes: list[int]) -> None:
        """Takes the bytes of each gradient that a pass may bring."""
        self._bound = bound_for(sum(sizes))
        self._small = sum(size < self._bound for size in sizes)
        self.restart()

    def restart(self) -> None:
        self._waiting: list[Any] = []
        self._room, self._small_to_come, self.stream = self._bound, self._small, None

    def add(self, member: Any, size: int, stream: Any = None) -> list[list[Any]]:
        """Returns the lists that are to be stepped now. A gradient can be read only on the stream that brought it."""
        self._small_to_come -= size < self._bound
        if stream != self.stream and self._waiting:
            return [[member]]
        self._waiting.append(member)
        self._room, self.stream = self._room - size, stream
        # A large gradient, such as the embedding's, sets the peak. Nothing should wait beside it in vain.
        return [] if self._room > 0 and self._small_to_come > 0 else [self.flush()]

    def flush(self) -> list[Any]:
        members, self._waiting, self._room = self._waiting, [], self._bound
        return members

    def drain(self) -> list[list[Any]]:
        return [self.flush()]


def bound_for(trained_bytes: int) -> float:
    return min(max(SHARE * trained_bytes, LEAST_BYTES), MOST_BYTES)


def buckets_for(params: list[Any]) -> list[Bucket]:
    """Each one's bucket. Autograd has a thread for each device, and only ranks of one mesh see the same arrivals.

    Vectors take other kernels than matrices. So unless one bucket holds all, they gather in one of their own.
    """
    is_split = sum(map(gradient_bytes, params)) > LEAST_BYTES
    meshes = [param.device_mesh if sharding.is_sharded(param) else None for param in params]
    places = [(param.device, mesh, is_split and param.ndim < 2) for param, mesh in zip(params, meshes, strict=True)]
    sizes: dict[Any, list[int]] = defaultdict(list)
    for place, param in zip(places, params, strict=True):
        sizes[place] += [gradient_bytes(param)] * param.requires_grad
    buckets = {place: Bucket(trained) for place, trained in sizes.items()}
    return [buckets[place] for place in places]
