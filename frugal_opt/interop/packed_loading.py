"""Loads a model of transformers straight into packed weights."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor, nn

from frugal_opt.interop.packed_models import can_pack, correction_bits, pack_weights, packed_parameter
from frugal_opt.packed_weight import PackedWeight

_MADV_PAGEOUT = 21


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

    kept = correction_bits(bits)
    if refused := [key for key in ("device_map", "quantization_config", "tp_plan") if options.get(key) is not None]:
        raise ValueError(f"load_packed takes no {refused[0]}. It loads the original weights onto one `device`.")

    options.setdefault("use_kernels", False)  # on a GPU, transformers would fetch binaries from the hub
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
            _freeze_whole_ties(root)
        if not can_pack(layer, param.requires_grad_(blank.requires_grad)) or name != "weight":
            self._unpacked.add(param)
            return None
        packed = packed_parameter(param, self._bits, self._device)
        _page_out(param)
        return packed


def _freeze_whole_ties(model: nn.Module) -> None:
    """Before loading, tied weights are not yet one, so freezing one has left the other."""
    for names in getattr(model, "all_tied_weights_keys", {}).items():
        tied = [*map(model.get_parameter, names)]
        is_trained = all(weight.requires_grad for weight in tied)
        for weight in tied:
            weight.requires_grad_(is_trained)


def _page_out(tensor: Tensor) -> None:
    """Its pages of the mapped file would stay resident until the whole model has been read. No value changes."""
    if sys.platform == "linux" and tensor.is_cpu:
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(tensor.nbytes), _MADV_PAGEOUT)
