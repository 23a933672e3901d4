"""Logits that are not computed yet, and follow what the model does to them.

They take factors, a soft cap, casts and a choice of tokens on the way to a cross-entropy, which is then computed in
pieces. Any other use makes them whole, so the loss is the model's own whatever its code does.
"""

import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from frugal_opt import sharding
from frugal_opt.interop.loss_pieces import Head, Squash, summed_loss
from frugal_opt.packed_weight import seen_as

_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_METADATA |= {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")}
_RESHAPES = {"view", "reshape", "flatten", "contiguous"}
_CASTS = {"to", "float"}
_FACTORS: dict[str, Any] = {"mul": Tensor.mul_, "div": Tensor.div_}


def warn_whole(reason: str) -> None:
    warnings.warn(f"chunk_loss takes the ordinary loss here, which holds all the logits: {reason}.", stacklevel=2)


@dataclass
class _Product:
    """One product of the head, with all the logits that come from it, in the order in which they came."""

    module: Any
    head: Head
    has_gradient: bool = field(default_factory=torch.is_grad_enabled)
    logits: list[weakref.ref["DeferredLogits"]] = field(default_factory=list)
    gave_loss: bool = False

    def gathered_head(self) -> Head:
        if sharding.is_sharded(self.module.weight):
            raise RuntimeError(
                "chunk_loss reads the head after its forward pass, and FSDP2 has sharded it again by then. Leave the "
                "head to the root module, or give its fully_shard reshard_after_forward=False."
            )
        return self.head


class Deferring(TorchFunctionMode):
    """Defers the linear products within a head's `forward`, whatever has been wrapped around that."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.linear or kwargs or DeferredLogits in types:
            return func(*args, **kwargs or {})
        hidden, weight, bias = args[0], args[1], args[2] if args[2:] else None
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        product = _Product(self._module, Head(weight, bias, dtype, can_wait=type(self._module) is nn.Linear))

        def compute() -> Tensor:
            product.gathered_head()
            with torch.autocast(device, enabled=False):
                return func(*(seen_as(each, dtype) for each in args if each is not None))

        return DeferredLogits(product, hidden, Squash(), hidden.new_zeros((), dtype=dtype), compute)


class DeferredLogits(Tensor):
    """`squash` of the head's product with `hidden`. It has the shape, the dtype and the device, and no memory."""

    _product: _Product
    _hidden: Tensor
    _squash: Squash
    _like: Tensor  # one number, of their dtype and on their device, which a `device_map` may change
    _compute: Any  # gives `_value`, which is there once the logits are whole
    _value: Tensor

    def __new__(cls, product: _Product, hidden: Tensor, squash: Squash, like: Tensor, compute: Any) -> "DeferredLogits":
        shape = (*hidden.shape[:-1], len(product.head.weight))
        if type(like) is Tensor:
            self = Tensor._make_subclass(cls, like.expand(shape))
        else:  # a fake tensor cannot take on another class
            self = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self._product, self._hidden, self._squash, self._like, self._compute = product, hidden, squash, like, compute
        product.logits.append(weakref.ref(self))
        if product.has_gradient and product.head.can_wait:  # FSDP2 would hook the gradient of its module's output
            with torch._C.DisableTorchFunctionSubclass():
                self.requires_grad_().register_hook(_refuse_gradient)
        return self

    def returned(self, keeps_logits: bool) -> Tensor:
        """What the model's caller gets."""
        if keeps_logits or not self._compute or not self._product.gave_loss:
            return self._whole()
        empty = self._like.new_empty(len(self), 0, self.shape[-1])
        return empty.as_subclass(_NoLogits) if type(empty) is Tensor else empty

    def _whole(self) -> Tensor:
        """All of the product's at once, since some are views of others, and what follows may write to them."""
        product = self._product
        with torch.set_grad_enabled(product.has_gradient):
            while product.logits:
                if (each := product.logits.pop(0)()) is not None:
                    each._value, each._compute = each._compute(), None
        return self._value

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, self = kwargs or {}, args[0] if args else None
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if isinstance(self, cls) and self._product.logits and torch.is_grad_enabled() == self._product.has_gradient:
            is_loss = func is nn.functional.cross_entropy
            result = self._loss(*args[1:], **kwargs) if is_loss else self._followed(func, args[1:], kwargs)
            if result is not None:
                return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def whole(logits: DeferredLogits) -> Tensor:
            if logits._product.logits:
                warn_whole(f"they go through {func.__name__} in a way that it cannot take in pieces")
            return logits._whole()

        args, kwargs = tree_map_only(DeferredLogits, whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _followed(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "DeferredLogits | None":
        name, hidden, squash = func.__name__, self._hidden, self._squash
        plain = (int, float, str, bool, slice, type(...), type(None), torch.dtype, torch.device, torch.memory_format)
        operands = (*(args[0] if len(args) == 1 and isinstance(args[0], tuple) else args), *kwargs.values())
        if not all(isinstance(each, plain) for each in operands):
            return None

        def rehearsed() -> Tensor:
            return func(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args, **kwargs)

        like = self._like
        if name in _FACTORS and not kwargs and args[0]:
            factor = args[0] if name == "mul" else 1 / args[0]
            squash = squash.then(lambda logits: _FACTORS[name](logits, *args), factor)
        elif name == "tanh" and not squash.cap:
            squash = squash.then(Tensor.tanh_)
        elif name in _CASTS:
            like = func(like, *args, **kwargs)
            if like.dtype not in (self.dtype, torch.float32):
                return None
            squash = squash.then(lambda logits: logits.to(like.dtype))
        elif name in _RESHAPES and (result := rehearsed()).shape[-1] == self.shape[-1] and result.dtype == like.dtype:
            hidden = hidden.reshape(*result.shape[:-1], hidden.shape[-1])
        elif name == "__getitem__" and all(each is ... or isinstance(each, slice) for each in operands):
            hidden = func(hidden, *args)
            if (hidden.shape[-1], rehearsed().shape[-1]) != (self._hidden.shape[-1], self.shape[-1]):
                return None
        else:
            return None
        return DeferredLogits(self._product, hidden, squash, like, lambda: func(self._value, *args, **kwargs))

    def _loss(self, target: Tensor, ignore_index: int, reduction: str, **others: Any) -> Tensor | None:
        """`cross_entropy` hands over all its options, by name."""
        is_plain = not others.pop("label_smoothing") and all(each is None for each in others.values())
        if not is_plain or reduction not in ("mean", "sum") or self.ndim != 2 or target.shape != self.shape[:1]:
            return None
        target = target.to(self._hidden.device)
        kept = (target != ignore_index).nonzero()[:, 0]
        total = summed_loss(self._hidden[kept], self._product.gathered_head(), target[kept].long(), self._squash)
        self._product.gave_loss = True
        loss = (total / len(kept) if reduction == "mean" else total).to(self.device)
        return loss if torch.is_autocast_enabled(self.device.type) else loss.to(self.dtype)


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise ValueError("chunk_loss cannot pass a gradient back through a custom autograd Function. Do without it.")


class _NoLogits(Tensor):
    """Empty. It can be moved about, but a term that is computed from it would be zero or NaN in silence."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refusal = ValueError(
            "After chunk_loss, a call with labels returns empty logits. To read them, pass skip_logits=False, or leave "
            "the labels out."
        )
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            raise refusal from error
        if isinstance(result, Tensor) and result.numel():
            raise refusal
        return result
