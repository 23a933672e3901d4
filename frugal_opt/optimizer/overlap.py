"""Finds tensors whose elements share memory. Kernels write elements in parallel, so those would race."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from frugal_opt.sharding import has_values, local


def find(tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
    """The places of two tensors that overlap. They are equal for a tensor that overlaps itself."""
    runs = defaultdict(list)
    for place, tensor in enumerate(map(local, tensors)):
        if _has_memory(tensor):
            runs[tensor.device].append(_runs(tensor, place))
    for table in map(torch.cat, runs.values()):
        starts, ends, owners = table[table[:, 0].argsort()].unbind(1)
        if len(clashes := (ends[:-1] > starts[1:]).nonzero()):
            return tuple(sorted(owners[int(clashes[0]) :][:2].tolist()))
    return None


def _has_memory(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or not tensor.numel():
        return False
    # A subclass that only wraps other tensors has a storage with no address, and so has one whose memory was freed.
    return has_values(tensor) and bool(tensor.data_ptr() and tensor.untyped_storage().nbytes())


def _runs(tensor: Tensor, owner: int) -> Tensor:
    """A row of (start, end, owner) for each contiguous run of bytes. A dense tensor is one run."""
    start, width = tensor.data_ptr(), tensor.element_size()
    table, length = torch.tensor([[start, start + width, owner]], device="cpu"), 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride == length:
            table[:, 1] += (size - 1) * stride * width
            length *= size
        else:
            size = size if stride else min(size, 2)  # which shows an expanded tensor's overlap as well as all would
            moves = torch.arange(size, device="cpu")[:, None, None] * table.new_tensor([stride, stride, 0]) * width
            table = (table + moves).flatten(0, 1)
    return table
