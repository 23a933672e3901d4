"""Packs a model's matrices, and unpacks them."""

import inspect
import warnings
import weakref
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from frugal_opt import sharding
from frugal_opt.backward.handle import hooked_anew
from frugal_opt.compat import ddp
from frugal_opt.compat.wrappers import is_kind_of
from frugal_opt.numerics import correction
from frugal_opt.optimizer import param_table_of
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.specs.view import MIN_MATRIX_SIDE, pieces
from frugal_opt.stepping import corrections
from frugal_opt.stepping.entry import ParamEntry

Model = TypeVar("Model", bound=nn.Module)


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
    kept, weights = correction_bits(bits), packable_weights(model)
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
    if ddp.wrappers_in(model):
        raise ValueError("Call pack_weights before wrapping the model in DistributedDataParallel.")
    if any(map(_is_in_use, weights)):
        raise ValueError(
            "A weight is in use, as by DDP, by BAdam's freezing or by a forward pass whose result is still held. "
            "Call pack_weights right after building the model."
        )
    with hooked_anew(model):
        for weight in weights:  # the same objects, so that an optimizer that has them goes on training them
            packed, attached = packed_parameter(weight, kept), _attached_to(weight)
            torch.utils.swap_tensors(weight, packed)
            _attach(weight, attached)
    for part in (part for part in model.modules() if is_kind_of(part, "PreTrainedModel")):
        vars(part).update(save_pretrained=_SaveInShards(part), resize_token_embeddings=_ResizePacked(part))
    sizes = [(param.numel(), isinstance(param, PackedWeight)) for param in model.parameters() if param.requires_grad]
    if (share := sum(size * is_packed for size, is_packed in sizes) / max(1, sum(size for size, _ in sizes))) < 0.5:
        warnings.warn(
            f"Only {share:.0%} of the trained weights are packed: experts and convolutions cannot be.", stacklevel=2
        )
    return model


def _attached_to(weight: Tensor) -> dict[str, Any]:
    """What autograd keeps with a tensor's values, and so loses when those are replaced."""
    return {name: getattr(weight, name) for name in ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")}


def _attach(weight: Tensor, attached: dict[str, Any]) -> None:
    for name, value in attached.items():
        setattr(weight, name, value)


def _is_in_use(weight: Any) -> bool:
    """Whether `swap_tensors` would refuse it. Trying that would spoil a pending backward pass."""
    _edge = torch.autograd.graph.get_gradient_edge(weight)  # the one other user that it allows
    return bool(weakref.getweakrefs(weight)) or weight._use_count() > 2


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
        for name in [name for name, value in vars(layer).items() if isinstance(value, _Method)]:
            delattr(layer, name)
        for key, param in layer.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(param, PackedWeight):
                owners.setdefault(id(param), []).append((layer, key))
    with hooked_anew(model):
        if table:
            table.forget_entries()
        for places in owners.values():
            packed = getattr(*places[0])
            weight = nn.Parameter(packed.values(), packed.requires_grad)
            _attach(weight, _attached_to(packed) | packed.attributes)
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
    return {"compensation": rest if entry.plan.moves else rest.new_empty(0)}


def is_packed(model: Any) -> bool:
    return any(isinstance(param, PackedWeight) for param in model.parameters())


def packable_weights(model: nn.Module) -> list[nn.Parameter]:
    layers: Any = ((layer, layer._parameters.get("weight")) for layer in model.modules())
    return [*dict.fromkeys(weight for layer, weight in layers if can_pack(layer, weight))]


def can_pack(layer: nn.Module, weight: Any) -> bool:
    is_layer = isinstance(layer, nn.Linear | nn.Embedding) or is_kind_of(layer, "Conv1D")
    if not (is_layer and type(weight) is nn.Parameter and weight.requires_grad and weight.ndim == 2):
        return False
    return min(weight.shape) >= MIN_MATRIX_SIDE and weight.dtype in (torch.bfloat16, torch.float16, torch.float32)


def correction_bits(bits: int) -> int:
    if bits not in (12, 16):
        raise ValueError(f"bits={bits!r} is not allowed. It must be 12 or 16: 8 bits alone cannot keep what is learnt.")
    return int(bits) - 8


def packed_parameter(weight: Tensor, bits: int, device: Any = None) -> nn.Parameter:
    packed = nn.Parameter(PackedWeight.of(weight, bits, device))
    vars(packed).update(vars(weight))
    return packed


class _Method:
    """Stands for a method of one model of transformers. Pickles name its subclasses."""

    def __init__(self, model: Any) -> None:
        self._model: Any = weakref.ref(model)  # or `del model` would not free the card

    def __reduce__(self) -> Any:
        return type(self), (self._model(),)


class _SaveInShards(_Method):
    """`save_pretrained` expands all the weights of one file at once."""

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        from transformers import PreTrainedModel

        model = self._model()
        given = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *arguments, **keywords).arguments
        size = {} if "max_shard_size" in given else {"max_shard_size": "1GB"}
        type(model).save_pretrained(model, *arguments, **keywords, **size)
        # transformers removes an earlier save's shards, but not its single file, which it would then load instead.
        stem, folder = ".".join(filter(None, ("model", given.get("variant")))), Path(given["save_directory"])
        is_first_rank = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
        if given.get("is_main_process", True) and is_first_rank and any(folder.glob(f"{stem}-*-of-*.safetensors")):
            (folder / f"{stem}.safetensors").unlink(missing_ok=True)


class _ResizePacked(_Method):
    """`resize_token_embeddings` keeps the table's parameter, but builds a new head."""

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model = self._model()
        earlier = getattr(model.get_output_embeddings(), "weight", None)
        table = type(model).resize_token_embeddings(model, *arguments, **keywords)
        if isinstance(earlier, PackedWeight) and can_pack(head := model.get_output_embeddings(), head.weight):
            head.weight = packed_parameter(head.weight, earlier.bits)
        return table
