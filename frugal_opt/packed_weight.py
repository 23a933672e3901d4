"""A matrix that is stored as 8-bit codes, scales and a correction, and acts as the floating-point one would.

A view of it shares that storage, so what autograd keeps for the backward pass is no expanded copy. A product or a
lookup reads the visible 8 bits, a piece at a time. Every other operation reads the whole value.

torchao's Int8QuantizedTrainingLinearWeight has one scale a row and no further bits, and bitsandbytes' Int8Params cannot
be trained. So neither serves.
"""

import math
import traceback
import weakref
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from frugal_opt.numerics import correction, packing
from frugal_opt.numerics.correction import Parts
from frugal_opt.specs.view import piece_size, pieces

aten = torch.ops.aten

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.embedding}
_AUTOCAST = (nn.functional.linear, torch.addmm, torch.mm, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_UPDATES = ("add", "sub", "lerp", "fused")  # in the names of the operations by which optimizers move a weight
_NO_UPDATE = (
    "Only frugal_opt's optimizers can move a packed weight, and {operation} cannot. Call "
    "frugal_opt.unpack_weights(model) first."
)
_OTHER_OPTIMIZER = (
    "{name} cannot train packed weights: it would round their small updates away. Use one of frugal_opt's optimizers, "
    "such as LeanAdamW, or do without pack_weights."
)
_REPLACED = (
    "This optimizer's weights have been unpacked without it, so it would train nothing. Build a new one, or next time "
    "pass it to unpack_weights."
)
_SHARDED = "Packed weights cannot be sharded, as FSDP2 would. Use DDP, or do without pack_weights."

_watches: weakref.WeakSet["_Watch"] = weakref.WeakSet()


class _Watch:
    """Checks every optimizer's step while it lives. All packed weights hold the same one."""

    def __init__(self) -> None:
        _watches.add(self)
        weakref.finalize(self, register_optimizer_step_pre_hook(_check_optimizer).remove)


class PackedWeight(Tensor):
    """Its own sizes, strides and offset say which view of the matrix in `parts` it is."""

    parts: Parts
    bits: int  # of the correction
    _watch: _Watch
    is_replaced = False  # in its model, by an unpacked one

    def __new__(cls, parts: Parts, bits: int, like: Tensor) -> "PackedWeight":
        layout = {"strides": like.stride(), "storage_offset": like.storage_offset(), "dtype": like.dtype}
        self = Tensor._make_wrapper_subclass(cls, like.shape, **layout, device=parts.visible.device)  # type: ignore[arg-type]
        self.parts, self.bits, self._watch = parts, bits, next(iter(_watches), None) or _Watch()
        return self

    @classmethod
    def of(cls, matrix: Tensor, bits: int, device: Any = None) -> "PackedWeight":
        (rows, columns), device = matrix.shape, device or matrix.device
        widths = zip((columns, *packing.widths(columns, bits)), (torch.int8, torch.int8, torch.bfloat16), strict=True)
        parts = Parts(*(torch.empty(rows, width, dtype=dtype, device=device) for width, dtype in widths))
        for some in _row_pieces(parts.visible):
            values = matrix.detach()[some].to(device).float()
            for stored, new in zip(parts, correction.pack(values, bits), strict=True):
                stored[some] = new
        return _whole(parts, bits, matrix.dtype)

    def values(self, dtype: torch.dtype | None = None, is_visible: bool = False) -> Tensor:
        """An ordinary tensor."""
        parts, layout = self._box()
        if is_visible:
            return packing.scaled_(parts.visible.to(self.dtype), parts.scales).contiguous().as_strided(*layout)
        box = torch.empty_like(parts.visible, dtype=dtype or self.dtype, memory_format=torch.contiguous_format)
        for some in _row_pieces(box):
            box[some] = correction.join(_rows(parts, some), self.bits)
        return box.as_strided(*layout)

    def _box(self) -> tuple[Parts, tuple[Any, ...]]:
        """The rows and the runs that this view lies in, and its layout in a contiguous matrix of just those."""
        width, sizes, strides = self.parts.visible.shape[1], self.shape, self.stride()
        if not self.numel():
            return _rows(self.parts, slice(0)), (sizes, strides, 0)
        reaches = [(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)]
        row, column = divmod(int(self.storage_offset()), width)
        last = column + sum(reach for reach, stride in zip(reaches, strides, strict=True) if stride % width)
        first, end = (
            column - column % packing.BLOCK_SIZE,
            min(width, last - last % packing.BLOCK_SIZE + packing.BLOCK_SIZE),
        )
        first, end = (first, end) if last < width else (0, width)
        rows = slice(row, row + (column + sum(reaches)) // width + 1)
        spans = map(slice, *((each, *packing.widths(each, self.bits)) for each in (first, end)))
        parts = Parts(*(part[rows, span] for part, span in zip(self.parts, spans, strict=True)))
        return parts, (sizes, [stride // width * (end - first) + stride % width for stride in strides], column - first)

    def _store(self, view: Tensor) -> None:
        """Takes what `values` gave, after a write."""
        parts, _ = self._box()
        box = view.as_strided(parts.visible.shape, (parts.visible.shape[1], 1), 0)
        for some in _row_pieces(box):
            own = _rows(parts, some)
            for stored, new in zip(own, correction.repack(box[some], own, self.bits), strict=True):
                stored.copy_(new)

    @property
    def attributes(self) -> dict[str, Any]:
        """Those that others have set, such as the mark of BAdam's freezing."""
        return {key: value for key, value in vars(self).items() if key not in ("parts", "bits", "_watch", "_is_param")}

    @property
    def _is_whole(self) -> bool:
        return (self.shape, self.stride()) == (self.parts.visible.shape, (self.shape[-1:].numel(), 1))

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _AUTOCAST:
                args, kwargs = tree_map_only(cls, _under_autocast, (args, kwargs))
            return func(*args, **kwargs or {})

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, self, name = kwargs or {}, args[0], func.overloadpacket.__name__
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):  # under inference_mode
            return func.decompose(*args, **kwargs)
        if func.is_view and func is not aten.view.dtype:
            return self._viewed(func, args[1:], kwargs)
        if func.overloadpacket in (aten.mm, aten.addmm) and isinstance(args[-1], cls):
            return _product(func, args, kwargs)
        if func is aten.bmm.default and isinstance(args[1], cls) and not args[1].stride(0):  # an expanded matrix
            return _product(aten.mm.default, (self.flatten(0, 1), args[1][0]), {}).unflatten(0, self.shape[:2])
        if isinstance(self, cls):
            if name.endswith("_like") or name.startswith("new_"):
                return func(self.parts.visible.new_empty((), dtype=self.dtype).expand(self.shape), *args[1:], **kwargs)
            if self._is_whole and (result := self._without_expanding(func, args[1:], kwargs)) is not None:
                return result
        return _on_values(func, args, kwargs)

    def _viewed(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is aten.split.Tensor and _is_being_sharded():
            raise NotImplementedError(_SHARDED)
        with torch.inference_mode(self.is_inference()):
            views = func(self._layout(self.dtype), *args, **kwargs)
            return tree_map_only(Tensor, lambda view: PackedWeight(self.parts, self.bits, view), views)

    def _layout(self, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(self.parts.visible.shape, dtype=dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _without_expanding(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if func is aten.embedding.default:
            codes, scales = (func(part, args[0]) for part in (self.parts.visible, self.parts.scales))
            return packing.scaled_(codes.to(self.dtype), scales).contiguous()
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, self.dtype):
            return _whole(
                Parts(*(part.to(kwargs.get("device"), copy=True) for part in self.parts)), self.bits, self.dtype
            )
        source = args[0] if func is aten.copy_.default else None
        if (
            isinstance(source, PackedWeight)
            and source._is_whole
            and (source.shape, source.bits) == (self.shape, self.bits)
        ):
            for own, other in zip(self.parts, source.parts, strict=True):
                own.copy_(other)
            return self
        return None

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, new: Any) -> None:
        """As `Module.to` does."""
        is_alike = (new.shape, new.dtype, new.device) == (self.shape, self.dtype, self.device)
        if is_alike and self.grad is not None and not isinstance(new, PackedWeight):
            raise RuntimeError(_NO_UPDATE.format(operation="assigning to .data"))
        new = new if isinstance(new, PackedWeight) and new._is_whole else PackedWeight.of(new, self.bits)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.parts, self.bits = new.parts, new.bits

    # transformers and safetensors find tied tensors in a state dict by their addresses, and save what `contiguous`
    # gives. So such a tensor claims the place that it would take, at an address that nothing can read.
    def untyped_storage(self) -> Any:
        codes = self.parts.visible
        if isinstance(self, nn.Parameter):
            return codes.untyped_storage()
        address, size = 2**62 + 4 * codes.data_ptr(), codes.numel() * self.itemsize
        return SimpleNamespace(data_ptr=lambda: address, nbytes=lambda: size)

    def data_ptr(self) -> int:
        if isinstance(self, nn.Parameter):
            return 0
        return self.untyped_storage().data_ptr() + self.storage_offset() * self.itemsize

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return isinstance(self, nn.Parameter)

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.clone(memory_format=torch.contiguous_format)

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedWeight({8 + self.bits} bits, {self.detach().clone()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_whole:
            return self.detach().clone().__reduce_ex__(protocol)
        kind = isinstance(self, nn.Parameter), self.requires_grad
        return _unpickled, (tuple(self.parts), self.bits, self.dtype, *kind, self.attributes)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if not self._is_whole:
            return self.detach().clone()
        _, (parts, *rest) = self.__reduce_ex__(None)
        return _unpickled(tuple(part.clone() for part in parts), *rest)


def seen_as(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, for a product. A packed one is not expanded."""
    return (
        _Cast.apply(weight, dtype) if isinstance(weight, PackedWeight) and weight.dtype != dtype else weight.to(dtype)
    )


def _under_autocast(weight: Tensor) -> Tensor:
    """Its own cast would keep an expanded copy of every matrix."""
    device = weight.device.type
    return seen_as(weight, torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else weight


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        return PackedWeight(weight.parts, weight.bits, weight._layout(dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None  # autograd casts it


def _whole(parts: Parts, bits: int, dtype: torch.dtype) -> PackedWeight:
    return PackedWeight(parts, bits, torch.empty(parts.visible.shape, dtype=dtype, device="meta"))


def _unpickled(
    parts: tuple[Tensor, ...], bits: int, dtype: torch.dtype, is_parameter: bool, is_trained: bool, attributes: Any = ()
) -> Tensor:
    """Pickles name this function."""
    weight: Tensor = _whole(Parts(*parts), bits, dtype)
    weight = nn.Parameter(weight, is_trained) if is_parameter else weight
    vars(weight).update(attributes)
    return weight


torch.serialization.add_safe_globals([_unpickled])


def _is_being_sharded() -> bool:
    """The shards would be ordinary tensors, and nothing else would show that the packing was lost."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(("torch.distributed.fsdp", "torch.distributed.tensor")) for name in callers)


def _rows(parts: Parts, rows: slice) -> Parts:
    return Parts(*(part[rows] for part in parts))


def _row_pieces(matrix: Tensor) -> list[slice]:
    return [rows for _, rows in pieces(matrix[None])]


def _product(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Some columns of the result at a time, so that no sum is split."""
    *added, left, right = args
    left = left.values(is_visible=True) if isinstance(left, PackedWeight) else left
    (depth, width), out, multiply = right.shape, kwargs.pop("out", None), func.overloadpacket.default
    count = packing.BLOCK_SIZE * math.ceil(piece_size(right.device.type) / (packing.BLOCK_SIZE * max(1, depth)))
    if out is None and width <= count:
        return multiply(*added, left, right.values(is_visible=True), **kwargs)
    out = left.new_empty(len(left), width) if out is None else out.resize_(len(left), width)
    for some in (slice(at, at + count) for at in range(0, width, count)):
        piece = PackedWeight(right.parts, right.bits, right._layout(right.dtype)[:, some]).values(is_visible=True)
        out[:, some] = multiply(*(each.expand_as(out)[:, some] for each in added), left, piece, **kwargs)
    return out


def _on_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the operation on ordinary tensors, and packs again those that it writes."""
    schema = func._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    written: list[Any] = [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]
    is_collective = func.namespace == "c10d"  # whose schemas do not say what they write
    written = [each for each in tree_leaves(args if is_collective else written) if isinstance(each, PackedWeight)]
    if written and (torch.Tag.inplace_view in func.tags or any(word in func.__name__ for word in _UPDATES)):
        raise RuntimeError(_NO_UPDATE.format(operation=func.__name__))
    dtype = kwargs.get("dtype") if func is aten._to_copy.default else None
    dtype = dtype if dtype and dtype.is_floating_point else None
    is_visible = func.overloadpacket in _PRODUCTS and not written
    packed = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, PackedWeight)}
    values = {key: each.values(dtype, is_visible) for key, each in packed.items()}
    args, kwargs = tree_map_only(PackedWeight, lambda each: values[id(each)], (args, kwargs))
    result = func(*args, **kwargs)
    if is_collective:
        (result[-1] if isinstance(result, tuple) else result).wait()
    for each in written:
        each._store(values[id(each)])
    originals = {id(values[id(each)]): each for each in written}
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)


def _check_optimizer(optimizer: Any, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        if packed := [param for param in group["params"] if type(param) is PackedWeight and param.requires_grad]:
            if "format_version" not in group:
                raise TypeError(_OTHER_OPTIMIZER.format(name=type(optimizer).__name__))
            if any(weight.is_replaced for weight in packed):
                raise RuntimeError(_REPLACED)
