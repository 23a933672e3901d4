"""Packs a model's matrices, loads a model straight into that form, and unpacks it."""

import contextlib
import ctypes
import mmap
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from frugal_opt import sharding
from frugal_opt.backward.handle import live_handles
from frugal_opt.compat.wrappers import is_kind_of
from frugal_opt.numerics import correction
from frugal_opt.optimizer import param_table_of
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.specs.view import MIN_MATRIX_SIDE, pieces
from frugal_opt.stepping import corrections
from frugal_opt.stepping.entry import ParamEntry

Model = TypeVar("Model", bound=nn.Module)

_MADV_PAGEOUT = 21


def pack_weights(model: Model, bits: int = 12) -> Model:
    """Stores the matrices of linear layers and embeddings in a byte and a half a weight, and keeps them trainable.

    The model reads a weight's leading 8 bits, and the optimizer all of them. Frozen weights, matrices with a side under
    32 and all other parameters stay as they are. See docs/memory.md#packed-weights.

    Args:
        model: The model, which is changed in place. Pack it before wrapping it in DDP.
        bits: Of each weight, 12 or 16. Each run of 64 also has a 16-bit scale.

    Returns:
        The model.

    Raises:
        ValueError, if the model is sharded, has no values yet, or has nothing to pack.
    """
    kept, weights = _correction_bits(bits), packable_weights(model)
    if any(map(sharding.is_sharded, model.parameters())):
        raise ValueError("The weights of a sharded model cannot be packed. Use DDP, or do without pack_weights.")
    if any(weight.is_meta for weight in weights):
        raise ValueError("This model's weights have no values yet. Load them first, or use frugal_opt.load_packed.")
    found = {param.bits for param in model.parameters() if isinstance(param, PackedWeight)}
    if found - {kept}:
        raise ValueError(f"This model is packed in {8 + found.pop()} bits. Call frugal_opt.unpack_weights on it first.")
    if not weights and not found:
        raise ValueError(
            f"{type(model).__name__} has nothing to pack: no trainable linear layer or embedding whose sides are "
            f"{MIN_MATRIX_SIDE} or more. Do without pack_weights."
        )
    if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules()):
        raise ValueError("Call pack_weights before wrapping the model in DistributedDataParallel.")
    with _hooked_anew():
        for weight in weights:  # the same objects, so that an optimizer that has them goes on training them
            packed, weight.grad = _packed(weight, kept), None
            try:
                torch.utils.swap_tensors(weight, packed)
            except RuntimeError as error:
                raise ValueError(
                    "A weight is in use, as by DDP, by BAdam's freezing or by a forward pass whose result is "
                    "still held. Call pack_weights right after building the model."
                ) from error
    for part in (part for part in model.modules() if is_kind_of(part, "PreTrainedModel")):
        vars(part)["save_pretrained"] = _SaveInShards(part)
    sizes = [(param.numel(), isinstance(param, PackedWeight)) for param in model.parameters() if param.requires_grad]
    if (share := sum(size * is_packed for size, is_packed in sizes) / max(1, sum(size for size, _ in sizes))) < 0.5:
        warnings.warn(
            f"Only {share:.0%} of the trained weights are packed: experts and convolutions cannot be.", stacklevel=2
        )
    return model


def load_packed(
    name: str | os.PathLike[str],
    model_class: Any = None,
    bits: int = 12,
    device: Any = None,
    freeze: Callable[[Any], object] | None = None,
    **options: Any,
) -> Any:
    """Loads a model of transformers, and packs each matrix as it is read, so the whole never exists in 16 bits.

    Args:
        name: A hub name or a folder.
        model_class: What loads it. `None` is `transformers.AutoModelForCausalLM`.
        bits: As in `pack_weights`.
        device: Where each weight goes as soon as it is packed. `None` is the CPU.
        freeze: It is given the model before any weight is read. What it freezes is loaded as it is.
        **options: For `from_pretrained`, such as `dtype`, which is the one that the model computes in.

    Returns:
        What `from_pretrained` does.
    """
    import transformers

    kept = _correction_bits(bits)
    if refused := [key for key in ("device_map", "quantization_config", "tp_plan") if options.get(key) is not None]:
        raise ValueError(f"load_packed takes no {refused[0]}. It loads the original weights onto one `device`.")

    packer, hooks = _PackOnArrival(kept, device, freeze), nn.modules.module
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # its threads would read all the weights ahead
        hooks.register_module_module_registration_hook(packer.on_module),
        hooks.register_module_parameter_registration_hook(packer.on_parameter),
    ):
        loaded = (model_class or transformers.AutoModelForCausalLM).from_pretrained(name, **options)
    model = pack_weights(loaded[0] if isinstance(loaded, tuple) else loaded, bits)
    for param in model.parameters():  # one that lies in the mapped file would keep all of that mapped
        param.data = param.data if isinstance(param, PackedWeight) else param.data.clone()
    model.to(device)
    return loaded


@torch.no_grad()
def unpack_weights(model: Model, optimizer: Any = None) -> Model:
    """Gives a packed model ordinary weights again, in its dtype and with all that was learnt.

    `save_pretrained` and `generate` need no unpacking. If the whole model does not fit the card, move it to the CPU
    first.

    Args:
        model: The model, which is changed in place. To go on under DDP, wrap it again.
        optimizer: Pass it to go on training. It gets the new parameters, and the bits that 16-bit weights cannot hold.

    Returns:
        The model.
    """
    table = None if optimizer is None else param_table_of(optimizer, "unpack_weights")
    entries = {id(entry.param): entry for entry in table.entries} if table else {}
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for layer in model.modules():
        if isinstance(vars(layer).get("save_pretrained"), _SaveInShards):
            del layer.save_pretrained
        for key, param in layer.named_parameters(recurse=False):
            if isinstance(param, PackedWeight):
                owners.setdefault(id(param), []).append((layer, key))
    with _hooked_anew():
        if table:
            table.forget_entries()
        for places in owners.values():
            packed = getattr(*places[0])
            weight = nn.Parameter(packed.values(), packed.requires_grad)
            for layer, key in places:
                setattr(layer, key, weight)
            if entry := entries.pop(id(packed), None):
                entry.group["params"][entry.index_in_group] = weight
                if state := entry.states.pop(packed, None):
                    entry.states[weight] = state | _compensation(entry, packed)
            else:
                packed.is_replaced = True
    return model


def _compensation(entry: ParamEntry, packed: PackedWeight) -> dict[str, Tensor]:
    """The state in which the unpacked weight keeps what its dtype cannot."""
    options, dtype = entry.options.state, packed.dtype
    if dtype.itemsize != 2 or not (options.master_weights or options.rounding in ("auto", "kahan")):
        return {}
    rows = (packed[some].float() for _, some in pieces(packed[None]))
    if options.rounding == "auto" and not options.master_weights:
        return {"compensation": torch.cat([correction.rest_of(each, dtype, corrections.BITS) for each in rows])}
    rest = torch.cat([each - each.to(dtype) for each in rows])  # the next step casts it
    return {"compensation": rest if entry.plan.moves or not options.master_weights else rest.new_empty(0)}


def is_packed(model: Any) -> bool:
    return any(isinstance(param, PackedWeight) for param in model.parameters())


def packable_weights(model: nn.Module) -> list[nn.Parameter]:
    layers: Any = ((layer, layer._parameters.get("weight")) for layer in model.modules())
    return [*dict.fromkeys(weight for layer, weight in layers if _can_pack(layer, weight))]


def _can_pack(layer: nn.Module, weight: Any) -> bool:
    is_layer = isinstance(layer, nn.Linear | nn.Embedding) or is_kind_of(layer, "Conv1D")
    if not (is_layer and type(weight) is nn.Parameter and weight.requires_grad and weight.ndim == 2):
        return False
    return min(weight.shape) >= MIN_MATRIX_SIDE and weight.dtype in (torch.bfloat16, torch.float16, torch.float32)


def _correction_bits(bits: int) -> int:
    if bits not in (12, 16):
        raise ValueError(f"bits={bits!r} is not allowed. It must be 12 or 16: 8 bits alone cannot keep what is learnt.")
    return int(bits) - 8


def _packed(weight: Tensor, bits: int, device: Any = None) -> nn.Parameter:
    packed = nn.Parameter(PackedWeight.of(weight, bits, device))
    vars(packed).update(vars(weight))
    return packed


class _PackOnArrival:
    """transformers builds a model on the meta device, and then assigns each parameter as it has read it."""

    def __init__(self, bits: int, device: Any, freeze: Callable[[Any], object] | None) -> None:
        self._bits, self._device, self._freeze = bits, device, freeze
        self._parents: dict[nn.Module, nn.Module] = {}
        self._unpacked: set[Tensor] = set()  # one that is tied comes again

    def on_module(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        self._parents[child] = parent

    def on_parameter(self, layer: nn.Module, name: str, param: Any) -> Any:
        blank = layer._parameters.get(name)
        if blank is None or param.is_meta or param in self._unpacked or isinstance(param, PackedWeight):
            return None
        if self._freeze:
            root, freeze, self._freeze = layer, self._freeze, None
            while root in self._parents:
                root = self._parents[root]
            freeze(root)
        if name != "weight" or not _can_pack(layer, param.requires_grad_(blank.requires_grad)):
            self._unpacked.add(param)
            return None
        packed = _packed(param, self._bits, self._device)
        _page_out(param)
        return packed


def _page_out(tensor: Tensor) -> None:
    """Its pages of the mapped file would stay resident until the whole model has been read. No value changes."""
    if sys.platform == "linux" and tensor.is_cpu:
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes), _MADV_PAGEOUT)


@contextlib.contextmanager
def _hooked_anew() -> Iterator[None]:
    """The hooks of `step_in_backward` belong to the tensors that are being replaced."""
    handles = list(live_handles.values())
    for handle in handles:
        handle._pass.watch_only([])
    try:
        yield
    finally:
        for handle in handles:
            handle._open_step()


class _SaveInShards:
    """Stands for a model's `save_pretrained`, which expands all the weights of one file at once. Pickles name it."""

    def __init__(self, model: Any) -> None:
        self._model: Any = weakref.ref(model)  # or `del model` would not free the card

    def __call__(self, *arguments: Any, **options: Any) -> None:
        type(model := self._model()).save_pretrained(model, *arguments, **{"max_shard_size": "1GB"} | options)

    def __reduce__(self) -> Any:
        return _SaveInShards, (self._model(),)
