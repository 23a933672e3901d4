"""Everything that knows about DTensors: local boxes, sharded state, and reductions between shards.

A plain tensor is a shard that holds everything, and its reductions do nothing.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from frugal_opt.compat import older_torch
from frugal_opt.numerics.lockstep import Request, Task
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.specs.rule import TensorSpec
from frugal_opt.specs.view import BATCH, COLUMNS, ROWS, Triple, View, is_stack, swap

Groups = tuple["dist.ProcessGroup", ...]

_PLAIN = frozenset((Tensor, torch.nn.Parameter))


def is_sharded(tensor: Tensor) -> bool:
    # No DTensor can exist before its module is imported, and importing it takes a second.
    return type(tensor) not in _PLAIN and isinstance(
        tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def are_plain(tensors: list[Tensor]) -> bool:
    return _PLAIN.issuperset(map(type, tensors)) or all(local(tensor) is tensor for tensor in tensors)


def local(tensor: Any) -> Tensor:
    """What lies in this process's memory: a DTensor's shard, or a packed weight's codes."""
    if type(tensor) in _PLAIN:
        return tensor
    return (
        tensor.parts.visible if type(tensor) is PackedWeight else tensor._local_tensor if is_sharded(tensor) else tensor
    )


def has_values(tensor: Tensor) -> bool:
    """Unlike `is_meta`, this sees through a fake tensor."""
    return local(tensor).untyped_storage().device.type != "meta"


def local_grad(param: Any) -> Tensor:
    grad = param.grad
    if type(grad) in _PLAIN:
        return grad.resolve_neg() if grad.is_neg() else grad  # a kernel reads memory, and would miss a lazy minus
    if is_sharded(grad) and grad.placements != param.placements:  # sequence parallelism leaves partial sums
        grad = grad.redistribute(placements=param.placements)
        return getattr(local(grad), "wait", lambda: local(grad))()
    return local(grad)


def await_offload(param: Any) -> None:
    """torch 2.11 calls a gradient's hook while FSDP2's copy of it to the CPU is still in flight."""
    if is_sharded(param) and local(param).is_cpu and param.device_mesh.device_type != "cpu":
        torch.accelerator.current_stream().synchronize()


def local_box(tensor: Any) -> tuple[Sequence[int], Sequence[int]]:
    """The shape of this process's part, and where it begins."""
    if not is_sharded(tensor):
        return tensor.shape, (0,) * tensor.ndim
    return _box(tensor.shape, tensor.device_mesh, tensor.placements)


def _box(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> tuple[Sequence[int], Sequence[int]]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)


def view_axes(shape: Sequence[int], transposed: bool) -> tuple[int, ...]:
    """The axis of the view that each leading dimension of the stored tensor maps to."""
    rows, columns = (COLUMNS, ROWS) if transposed else (ROWS, COLUMNS)
    return (BATCH, rows, columns) if is_stack(shape) else (rows, columns) if len(shape) > 1 else (columns,)


def _interleaved_dims(tensor: Any) -> set[int]:
    """The dimensions along which a shard is not one slice.

    FSDP2 over tensor parallelism is strided too, but by just the number of parts that later mesh dimensions make.
    """
    placements, dims = tensor.placements, set()
    for mesh_dim, placement in enumerate(placements):
        if hasattr(placement, "split_factor") and tensor.device_mesh.size(mesh_dim) > 1:
            later = [at for at in range(mesh_dim + 1, len(placements)) if _dim(placements[at]) == placement.dim]
            if placement.split_factor not in (1, math.prod(map(tensor.device_mesh.size, later))):
                dims.add(placement.dim)
    return dims


def _dim(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def interleaved_axes(param: Tensor, view: View) -> set[int]:
    axes = view_axes(param.shape, view.transposed)
    return {axes[dim] for dim in _interleaved_dims(param)} if is_sharded(param) else set()


def joins_in_order(param: Any) -> bool:
    """Whether shards that are filled up to one size and joined have all of their filling at the end."""
    cuts = [(_dim(each), param.device_mesh.size(at)) for at, each in enumerate(getattr(param, "placements", ()))]
    counts = [[count for dim, count in cuts if dim == own and count > 1] for own in range(param.ndim)]
    return all(len(own) < 2 or size % math.prod(own) == 0 for size, own in zip(param.shape, counts, strict=True))


def largest_box(param: Any) -> Triple:
    """(batch, rows, columns) in stored orientation, of which no rank's shard has more."""
    shape = list(param.shape)
    for mesh_dim, placement in enumerate(param.placements if is_sharded(param) else ()):
        if (dim := _dim(placement)) is not None:
            slices = getattr(placement, "split_factor", 1)
            shape[dim] = slices * math.ceil(shape[dim] / (slices * param.device_mesh.size(mesh_dim)))
    if is_stack(param.shape):
        return shape[0], shape[1], shape[2]
    return (1, shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, 1, math.prod(shape))


class Shard(NamedTuple):
    """This process's part of a parameter."""

    view: View
    # For each axis of the view, the process groups that share it out.
    groups: tuple[Groups, Groups, Groups] = ((), (), ())

    @classmethod
    def of(cls, param: Any, view: View) -> Shard:
        if not is_sharded(param):
            return cls(view)
        axes, mesh = view_axes(param.shape, view.transposed), param.device_mesh
        groups: list[Groups] = [(), (), ()]
        for mesh_dim, placement in enumerate(param.placements):
            if placement.is_replicate():
                continue
            if getattr(placement, "dim", len(axes)) >= len(axes):
                raise NotImplementedError(
                    f"A parameter of shape {tuple(param.shape)} is placed as {placement}. "
                    "Shard it along one of its first two dimensions, or replicate it."
                )
            if mesh.size(mesh_dim) > 1:
                groups[axes[placement.dim]] += (mesh.get_group(mesh_dim),)

        shape, start = list(view.shape), [0, 0, 0]
        sizes, offsets = local_box(param)
        if tuple(sizes) != local(param).shape and local(param).numel():
            raise NotImplementedError(
                f"A parameter of shape {tuple(param.shape)} has a shard of shape {tuple(local(param).shape)} where "
                f"its placements give {tuple(sizes)}. Cut it as torch.distributed.tensor.distribute_tensor does."
            )
        for dim, axis in enumerate(axes[: param.ndim]):
            inner = math.prod(param.shape[len(axes) :]) if dim == len(axes) - 1 else 1
            shape[axis], start[axis] = sizes[dim] * inner, offsets[dim] * inner
        local_view = view._replace(shape=(shape[0], shape[1], shape[2]), start=(start[0], start[1], start[2]))
        return cls(local_view, (groups[0], groups[1], groups[2]))

    def span(self, axis: int) -> slice:
        return slice(self.view.start[axis], self.view.start[axis] + self.view.shape[axis])

    def among_all_columns(self, part: Tensor) -> Tensor:
        """Fills up with zeros a second dimension that runs over this shard's columns, so that a sum gathers it."""
        own, later = self.span(COLUMNS), (0, 0) * (part.ndim - 2)
        ends = own.start, self.view.whole[COLUMNS] - own.stop
        return torch.nn.functional.pad(part, (*later, *ends)) if any(ends) else part

    @property
    def stored_groups(self) -> tuple[Groups, Groups, Groups]:
        return swap(self.groups) if self.view.transposed else self.groups

    def transposed(self) -> Shard:
        return Shard(self.view.swapped(), swap(self.groups))

    def sum(self, tensor: Tensor, *axes: int, operation: str = "SUM") -> Task[Tensor]:
        """Adds `tensor` over the shards that differ along these axes."""
        for axis in axes:
            for group in self.groups[axis]:
                tensor = yield Request(_all_reduce, (group, operation, tensor.dtype, tensor.device), tensor)
        return tensor

    def max(self, tensor: Tensor, *axes: int) -> Task[Tensor]:
        return self.sum(tensor, *axes, operation="MAX")

    def trade_columns_for_rows(self, matrices: Tensor) -> Tensor:
        """Turns a share of the columns into an equally large share of the rows, by all-to-all."""
        if not self.groups[COLUMNS]:
            return matrices
        held = torch.zeros(self.view.whole[COLUMNS], dtype=torch.uint8, device=matrices.device)
        held[self.span(COLUMNS)] = 1
        for group in self.groups[COLUMNS]:
            matrices, held = _trade(matrices, held, group)
        return matrices


def for_transport(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """NCCL cannot send what FSDP2 has offloaded to the CPU."""
    carried = [device.type for device in group._device_types]
    return tensor.to(carried[0]) if tensor.is_cpu and carried and "cpu" not in carried else tensor


def _all_reduce(key: tuple[dist.ProcessGroup, str, torch.dtype, torch.device], tensors: list[Tensor]) -> list[Tensor]:
    group, operation, _, device = key
    flat = for_transport(torch.cat([tensor.flatten() for tensor in tensors]), group)
    if flat.numel():
        dist.all_reduce(flat, getattr(dist.ReduceOp, operation), group=group)
    parts = flat.to(device).split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _trade(matrices: Tensor, held: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor]:
    """`held` marks the columns that `matrices` has. Returns fewer rows with the whole group's columns, and marks."""
    me, size = group.rank(), group.size()
    marks = held.new_zeros(size, len(held))
    marks[me] = held
    (marks,) = _all_reduce((group, "SUM", marks.dtype, marks.device), [marks])

    outgoing = matrices.tensor_split(size, dim=ROWS)
    batch, rows, _ = outgoing[me].shape
    widths = marks.sum(1).tolist()
    sent = for_transport(torch.cat([part.flatten() for part in outgoing]), group)
    sizes = [batch * rows * width for width in widths]
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [part.numel() for part in outgoing], group=group)

    parts = [part.view(batch, rows, width) for part, width in zip(received.split(sizes), widths, strict=True)]
    order = marks.nonzero()[:, 1].argsort()
    return torch.cat(parts, dim=COLUMNS).to(matrices.device)[:, :, order], marks.sum(0, dtype=held.dtype)


def _placements(param: Any, spec: TensorSpec, view: View) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate

    if spec.axes is None:
        return tuple(param.placements)
    axes = view_axes(param.shape, view.transposed)

    def follow(placement: Any) -> Any:
        assert spec.axes is not None
        if placement.is_replicate() or axes[placement.dim] not in spec.axes:
            return Replicate()
        strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
        return type(placement)(spec.axes.index(axes[placement.dim]), **strided)

    return tuple(follow(placement) for placement in param.placements)


def allocate(param: Any, spec: TensorSpec, view: View) -> Tensor:
    """A new state tensor. For a sharded parameter it is a DTensor with the global shape, as checkpoints need."""
    device = local(param).device
    if not is_sharded(param) or spec.is_placeholder:
        return torch.full(spec.shape, spec.fill, dtype=spec.dtype, device=device)
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    placements = _placements(param, spec, view)
    part = torch.full(
        tuple(_box(spec.shape, param.device_mesh, placements)[0]), spec.fill, dtype=spec.dtype, device=device
    )
    meta = TensorMeta(torch.Size(spec.shape), torch.empty(spec.shape, device="meta").stride(), spec.dtype)
    # DTensor.from_local would move offloaded state to the mesh's device.
    return DTensor(part, DTensorSpec(param.device_mesh, placements, meta), requires_grad=False)


def copy_into(target: Any, source: Any) -> None:
    """Copies saved state, whole or sharded, into state from `allocate`."""
    if is_sharded(source):
        if is_sharded(target) and (source.device_mesh, source.placements) == (target.device_mesh, target.placements):
            local(target).copy_(local(source))
            return
        source = source.full_tensor()
    if is_sharded(target) and _interleaved_dims(target):
        local(target).copy_(local(older_torch.distributed(source, target.device_mesh, target.placements)))
        return
    sizes, offsets = local_box(target)
    local(target).copy_(source[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))])
