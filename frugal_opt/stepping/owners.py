"""Work that needs whole matrices, on sharded ones: each goes to one rank by all-to-all, and comes back the same way.

Shards are filled up with zeros to one size and joined in the ranks' order. So no rank needs to know another's box, and
the work must be such that rows or columns of zeros change nothing. Under one cut, the zeros come last.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from frugal_opt import sharding


class Part(NamedTuple):
    """What a rank holds of one matrix."""

    values: Tensor
    largest: tuple[int, int]  # the shape of the largest shard
    tag: Any  # the same on every rank. It is passed on to the work


# The ranks that share a matrix out, and the dimension that they cut.
Cut = tuple["dist.ProcessGroup", int]
Work = Callable[[list[Tensor], list[Any]], None]


def assign(costs: list[int], ranks: int) -> list[int]:
    """Each one's owner. The dearest goes first, always to the rank that has least."""
    loads, owners = [0] * ranks, [0] * len(costs)
    for at in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        owners[at] = loads.index(min(loads))
        loads[owners[at]] += costs[at]
    return owners


def work_on_whole(parts: list[Part], cuts: tuple[Cut, ...], work: Work) -> None:
    """`work` changes whole matrices in place, and the parts follow. Every rank of a cut brings the same matrices."""
    if not parts or not cuts:
        work([part.values for part in parts], [part.tag for part in parts])
        return
    (group, dim), ranks = cuts[0], cuts[0][0].size()
    owners = assign([_cost(part.largest, cuts) for part in parts], ranks)
    dealt = [[part for part, owner in zip(parts, owners, strict=True) if owner == rank] for rank in range(ranks)]
    in_order, own = [part for hand in dealt for part in hand], dealt[group.rank()]
    counts = [sum(math.prod(part.largest) for part in hand) for hand in dealt]
    own_counts = [counts[group.rank()]] * ranks

    flat = sharding.for_transport(parts[0].values.new_zeros(sum(counts)), group)
    places = [
        slot[0, : part.values.shape[0], : part.values.shape[1]]
        for part, slot in zip(in_order, _slots(flat, in_order, 1), strict=True)
    ]
    for part, place in zip(in_order, places, strict=True):
        place.copy_(part.values)
    received = flat.new_empty(sum(own_counts))
    dist.all_to_all_single(received, flat, own_counts, counts, group=group)

    slots = _slots(received, own, ranks)
    joined = [torch.cat(slot.unbind(), dim) for slot in slots]
    wholes = [Part(each, (len(each), each.shape[1]), part.tag) for each, part in zip(joined, own, strict=True)]
    work_on_whole(wholes, cuts[1:], work)
    for slot, matrix in zip(slots, joined, strict=True):
        slot.copy_(matrix.unflatten(dim, (ranks, -1)).movedim(dim, 0))

    dist.all_to_all_single(flat, received, counts, own_counts, group=group)
    for part, place in zip(in_order, places, strict=True):
        part.values.copy_(place)


def _slots(flat: Tensor, parts: list[Part], ranks: int) -> list[Tensor]:
    """Each part's (ranks, rows, columns) in a buffer that holds one rank's shards after another's."""
    sizes = [math.prod(part.largest) for part in parts]
    columns = flat.view(ranks, sum(sizes)).split(sizes, dim=1)
    return [each.unflatten(1, part.largest) for each, part in zip(columns, parts, strict=True)]


def _cost(shard: tuple[int, int], cuts: tuple[Cut, ...]) -> int:
    """That of a product with the whole matrix's Gram matrix."""
    shape = list(shard)
    for group, dim in cuts:
        shape[dim] *= group.size()
    return min(shape) ** 2 * max(shape)
