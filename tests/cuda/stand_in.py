"""A stand-in for CUDA, on which the branches that only a GPU takes can run.

Every tensor stays a plain CPU tensor, and its storage carries the name of a CUDA device. To Python it reports that
device. As on a GPU, an operation raises when devices mix, and under `torch.cuda.set_sync_debug_mode("error")` when the
host would wait. bfloat16 products, which a card before sm_80 only emulates, raise on one. Streams are not modelled.
"""

import threading
import weakref
from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default
from torch.utils._python_dispatch import TorchDispatchMode

from frugal_opt.packed_weight import PackedWeight

CPU, aten = torch.device("cpu"), torch.ops.aten
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
_WAITING = {aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd}  # for their error codes
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These take tensors from any device, or have results that lie where they did.
_ANYWHERE = {"__get__", "__set__", "backward", "grad", "_has_compatible_shallow_copy_type", "_foreach_copy_", "copy_"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}  # whose indices may be on the host


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found += [value, *value.parts] if isinstance(value, PackedWeight) else [value]
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return Tensor.untyped_storage(tensor) if torch._C._has_storage(tensor) and tensor.is_cpu else None


def has_memory(storage):
    """A wrapper's has none."""
    try:
        return bool(storage.data_ptr())
    except RuntimeError:
        return False


def card_of(tensor):
    return getattr(storage_of(tensor), "card", None)


class Machine(threading.local):
    """Each thread has its own current device."""

    current = 0

    def __init__(self, cards):
        self.cards = cards

    def device(self, name=None):
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name or "cuda")
        if device.type != "cuda":
            return device
        index = self.current if device.index is None else device.index
        if index >= self.cards.count:
            raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
        return torch.device("cuda", index)


class Cards:
    def __init__(self, capability, count, memory):
        self.capability, self.count, self.memory = capability, count, memory
        self.allocated, self.peak, self.sync_debug_mode = Counter(), Counter(), "default"
        self.machine = Machine(self)

    def hold(self, storage, device):
        if storage is not None and not hasattr(storage, "card"):
            storage.card, size = device, storage.nbytes() * has_memory(storage)
            self.allocated[device] += size
            self.peak[device] = max(self.peak[device], self.allocated[device])
            weakref.finalize(storage, self.allocated.subtract, {device: size})
        return storage

    def place(self, result, device, but=()):
        """Puts the tensors of a result on a card, unless they share their memory with one of `but`."""
        taken = [*map(storage_of, but)]
        for storage in map(storage_of, tensors_in(result)):
            if not any(storage is other for other in taken):
                self.hold(storage, device)
        return result

    def wait(self, what):
        if self.sync_debug_mode in ("error", 2):
            raise RuntimeError(f"called a synchronizing CUDA operation: {what}")

    def copy(self, tensor, device):
        if isinstance(tensor, PackedWeight):
            parts = tensor.parts._make(self.copy(part, device) for part in tensor.parts)
            moved = PackedWeight(parts, tensor.bits, tensor)
            return self.place(moved, device) if device != CPU else moved
        with torch._C._DisableTorchDispatch():
            return self.place(tensor.clone(), device) if device != CPU else tensor.clone()


class Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, cards, device):
        context.back = cards, card_of(tensor) or CPU
        with torch._C.DisableTorchFunction():
            return cards.copy(tensor, device)

    @staticmethod
    def backward(context, grad):
        return Move.apply(grad, *context.back), None, None


class Operators(TorchDispatchMode):
    """Sees what Python does not: the backward pass, and what an operation keeps for it."""

    def __init__(self, cards):
        super().__init__()
        self.cards = cards

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        inputs = tensors_in(args, kwargs)
        device = next(filter(None, map(card_of, inputs)), None)
        if device is None:
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            has_positions = func is aten.index.Tensor and all(index.dtype != torch.bool for index in inputs[1:])
            if func.overloadpacket in _WAITING or (_WAITING_TAGS & {*func.tags} and not has_positions):
                self.cards.wait(func)
            if func.overloadpacket in _PRODUCTS and inputs[0].dtype == torch.bfloat16 and self.cards.capability < (8,):
                raise RuntimeError(f"This card has no bfloat16 arithmetic, and would emulate {func}.")
            return self.cards.place(func(*args, **kwargs or {}), device, but=inputs)


class Functions(TorchFunctionMode):
    def __init__(self, cards):
        super().__init__()
        self.cards = cards

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            device, asked = card_of(args[0]), getattr(func.__self__, "__name__", "")
            answers = {"device": device, "is_cuda": True, "is_cpu": False}
            return answers[asked] if device and asked in answers else func(*args)
        if name == "_parse_to":
            return self.parse_to(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.move(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if func is torch.device:
            return self.cards.machine.device(*args) if args and isinstance(args[0], int) else func(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is None and func in default._device_constructors():
            kwargs["device"] = default.CURRENT_DEVICE
        return self.call(func, name, args, kwargs)

    def call(self, func, name, args, kwargs):
        inputs = tensors_in(args, kwargs)
        cards = [*map(card_of, inputs)]
        device = next(filter(None, cards), None)
        if name == "new_tensor" and device:
            kwargs.setdefault("device", device)
        if kwargs.get("device") is not None:
            return self.make(func, name, args, kwargs, inputs, device)
        if device is None:
            return func(*args, **kwargs)
        if name == "__setitem__" and isinstance(args[2], Tensor) and not tensors_in(args[1]):
            return self.call(Tensor.copy_, "copy_", (args[0][args[1]], args[2]), {})
        if name == "get_device":
            return device.index
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
        crosses = name == "copy_" and None in cards and not (kwargs.get("non_blocking") or any(args[2:]))
        if name == "tolist" or crosses or (name in _INDEXING and any(map(self.is_host_array, tensors_in(args[1])))):
            self.cards.wait(name)
        if name in _ANYWHERE:
            return func(*args, **kwargs)
        checked = (
            tensors_in(args[0], args[2:], [*filter(card_of, tensors_in(args[1]))]) if name in _INDEXING else inputs
        )
        found = {card_of(tensor) or CPU for tensor in checked if card_of(tensor) or self.is_host_array(tensor)}
        if name.endswith("_") and not name.endswith("__"):  # a number on the host cannot be written from a card
            found |= {card_of(tensor) or CPU for tensor in tensors_in(args[:1])}
        if kwargs.get("generator") is not None:
            found.add(getattr(kwargs["generator"], "card", CPU))
        if len(found) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}")
        return self.cards.place(func(*args, **kwargs), device, but=inputs)

    @staticmethod
    def is_host_array(tensor):
        return tensor.ndim and tensor.is_cpu and not card_of(tensor)

    def make(self, func, name, args, kwargs, inputs, source):
        device = self.cards.machine.device(kwargs["device"])
        if device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        if (generator := kwargs.get("generator")) and getattr(generator, "card", CPU).type != device.type:
            raise RuntimeError(f"Expected a {device.type!r} device type for generator")
        result = func(*args, **kwargs | {"device": CPU})
        if not isinstance(result, Tensor):
            return result
        if name in ("tensor", "as_tensor", "new_tensor") and device != (
            source if name != "new_tensor" and source else CPU
        ):
            self.cards.wait(name)
        if device == (card_of(result) or CPU):
            return result
        if inputs:
            return self.cards.copy(result.detach(), device).requires_grad_(result.requires_grad)
        return self.cards.place(result, device)

    def parse_to(self, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = card_of(args[0]) or args[0].device, args[0].dtype, *args[1:]
        elif args and isinstance(args[0], int):
            args = f"cuda:{args[0]}", *args[1:]
        elif isinstance(kwargs.get("device"), int):
            kwargs["device"] = f"cuda:{kwargs['device']}"
        return torch._C._nn._parse_to(*args, **kwargs)

    def move(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cuda", "cpu"):
            args = "cpu" if name == "cpu" else (args[0] if args else kwargs.pop("device", None)) or "cuda", None
        device, dtype, non_blocking, memory_format = self.parse_to(*args, **kwargs)
        source = card_of(tensor) or tensor.device
        device = source if device is None else self.cards.machine.device(device)
        real = CPU if device.type == "cuda" else device
        result = tensor.to(real, dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
        if device == source or real != CPU:
            return result
        if CPU in (device, source) and not non_blocking:
            self.cards.wait(f"a copy from {source} to {device}")
        return Move.apply(result, self.cards, device)
