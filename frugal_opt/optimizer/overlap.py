"""Finds tensors whose elements share memory. Kernels write elements in parallel, so those would race."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from frugal_opt.sharding import local


class _Region(NamedTuple):
    """A tensor's bytes: a contiguous run, repeated along each (stride, size) of `repeats`."""

    device: str
    start: int
    run: int
    repeats: list[tuple[int, int]]
    owner: int

    @property
    def end(self) -> int:
        return self.start + self.run + sum(stride * (size - 1) for stride, size in self.repeats)


def find(tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """The places of two tensors that overlap. They are equal for a tensor that overlaps itself."""
    regions = sorted(filter(None, (_region(local(tensor), place) for place, tensor in enumerate(tensors))))
    for cluster in _clusters(regions):
        if not (all(map(_is_nested, cluster)) and _take_turns(cluster)) and (pair := _compare_runs(cluster)):
            return pair
    return None


def _region(tensor: Tensor, owner: int) -> _Region | None:
    has_memory = tensor.layout is torch.strided and tensor.numel()
    # A subclass that only wraps other tensors has a storage with no address, and so has one whose memory was freed.
    if not has_memory or tensor.untyped_storage().device.type == "meta" or not tensor.data_ptr():
        return None
    if not tensor.untyped_storage().nbytes():
        return None
    run = width = tensor.element_size()
    repeats = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride * width == run:
            run *= size
        elif size > 1:
            repeats.append((stride * width, size))
    return _Region(str(tensor.device), tensor.data_ptr(), run, repeats, owner)


def _clusters(regions: list[_Region]) -> Iterator[list[_Region]]:
    """Cuts sorted regions wherever all before a point end before all after it begin."""
    cluster: list[_Region] = []
    end = 0
    for region in regions:
        if cluster and (region.device != cluster[0].device or region.start >= end):
            yield cluster
            cluster, end = [], 0
        cluster.append(region)
        end = max(end, region.end)
    if cluster:
        yield cluster


def _is_nested(region: _Region) -> bool:
    """Each stride clears all that the smaller ones span, as in any slice or transpose."""
    span = region.run
    for stride, size in region.repeats:
        if stride < span:
            return False
        span += stride * (size - 1)
    return True


def _take_turns(cluster: list[_Region]) -> bool:
    """Whether each region keeps to its own part of a common period, as the column blocks of one matrix do."""
    if len(cluster) == 1:
        return True
    period = math.gcd(*(stride for region in cluster for stride, _ in region.repeats))
    if not period:
        return False
    parts = sorted((region.start % period, region.run) for region in cluster)
    parts.append((parts[0][0] + period, 0))
    return all(start + run <= following for (start, run), (following, _) in itertools.pairwise(parts))


def _compare_runs(cluster: list[_Region]) -> tuple[int, int] | None:
    """The exact answer, from the address of every run."""
    if expanded := next((region for region in cluster if region.repeats and not region.repeats[0][0]), None):
        return expanded.owner, expanded.owner
    runs = []
    for region in cluster:
        first = torch.tensor([[region.start, region.start + region.run, region.owner]], device="cpu")
        for stride, size in region.repeats:
            moves = torch.arange(size, device="cpu")[:, None, None] * first.new_tensor([stride, stride, 0])
            first = (first + moves).flatten(0, 1)
        runs.append(first)
    table = torch.cat(runs)
    starts, ends, owners = table[table[:, 0].argsort()].unbind(1)
    clashes = (ends[:-1] > starts[1:]).nonzero()
    if not len(clashes):
        return None
    one, other = sorted(owners[int(clashes[0]) :][:2].tolist())
    return one, other
