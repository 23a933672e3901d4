"""Runs a model's forward and backward pass on fake tensors, which have shapes and no memory, and follows their lives.

A layer that is like an earlier one is not run: what that one allocated and freed is repeated in its place.
"""

import contextlib
import functools
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from frugal_opt.interop.chunked_loss import call_chunked
from frugal_opt.reports.estimate.models import layers_of
from frugal_opt.reports.estimate.workload import Workload

aten = torch.ops.aten

MOST_OPERATIONS = 100_000  # a recurrent layer with no kernel takes some for each token
_AUTOCAST_ENDS = ("autocast", None)


class Point(NamedTuple):
    """The fullest moment of a stretch of the passes, or the one at which a parameter's gradient has arrived."""

    activations: int
    gradients: int  # those on their way
    layer_bytes: int = 0  # the weights of the layer at work, twice in its backward pass
    arrived: int | None = None  # the place in `model.parameters()`


@dataclass
class _Block:
    size: int
    layer: nn.Module | None
    is_gradient: bool = False


class _Event(NamedTuple):
    block: _Block
    sign: int
    layer_bytes: int
    arrived: Tensor | None = None


def make_fake(model: nn.Module) -> None:
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {each: torch.empty(each.shape, dtype=each.dtype) for each in (*model.parameters(), *model.buffers())}
    for tensors in (each for part in model.modules() for each in (part._parameters, part._buffers)):
        tensors |= {name: fakes[old].requires_grad_(old.requires_grad) for name, old in tensors.items() if old in fakes}


def trace(model: Any, workload: Workload) -> list[Point] | None:
    """Of a model that was made fake. None if it takes no tokens, or needs their values."""
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None) or workload.seq_len
    # Some tables of positions end at the limit, and some layers leave things behind for later ones.
    attempts = [(workload.seq_len, True), (min(workload.seq_len, limit), True), (workload.seq_len, False)]
    for length, skips_layers in dict.fromkeys(attempts):
        with contextlib.suppress(Exception), torch.enable_grad(), contextlib.ExitStack() as stack:
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()  # torch logs the traceback of each operation that it cannot fake
            if hasattr(model, "config"):  # transformers takes fake positions for packed ones, and spells out a mask
                stack.enter_context(
                    mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
                )
            stack.enter_context(next(model.parameters()).fake_mode)
            tracer = _Tracer(model, workload, skips_layers)
            for param in filter(lambda param: param.requires_grad, model.parameters()):
                stack.enter_context(param.register_post_accumulate_grad_hook(tracer.arrive))
            return tracer.run((workload.batch_size * workload.seq_len // length, length))
    return None


class _Tracer(TorchDispatchMode):
    def __init__(self, model: Any, workload: Workload, skips_layers: bool) -> None:
        super().__init__()
        self.model, self.workload, self.skips_layers = model, workload, skips_layers
        # A span begins where the forward or the backward pass reaches a layer, and ends with the next.
        self.spans: list[tuple[tuple[str, Any], list[_Event]]] = [(("", None), [])]
        self.blocks = {each.untyped_storage()._cdata: _Block(0, None) for each in model.parameters()}
        uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
        self.tied_shapes = {param.shape for param, count in uses.items() if count > 1}
        self.first_of_kind: dict[Any, tuple[nn.Module, Any]] = {}  # with what it returns beside the hidden states
        self.stand_ins: dict[Any, Any] = {}
        self.layer_bytes = self.operations = 0

    def run(self, shape: tuple[int, int]) -> list[Point]:
        model, workload = self.model, self.workload
        for layer in layers_of(model):
            layer.forward = functools.partial(self._call, layer)
        tokens = torch.zeros(shape, dtype=torch.long)
        inputs = {"input_ids": tokens} | ({"labels": tokens} if model.get_output_embeddings() else {})
        with self:
            with torch.autocast("cpu", torch.bfloat16, enabled=workload.dtype == "mixed"):
                loss = (call_chunked(model, model, **inputs) if workload.chunked_loss else model(**inputs))[0].sum()
                self.spans.append((_AUTOCAST_ENDS, []))
            self.spans.append((("", None), []))
            loss.backward()
        return list(self._points())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operations += 1
        if self.operations > MOST_OPERATIONS:
            raise RuntimeError("Too many operations.")
        is_sum_of_tied = func is aten.add.Tensor and args[0].shape in self.tied_shapes and not torch.is_grad_enabled()
        if is_sum_of_tied and not args[0]._is_view():  # autograd would add in place, if no mode were watching
            return args[0]
        if func is aten.logsumexp.default:  # it holds a copy for a moment
            self._block(args[0].clone())
        if func is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return False  # such as whether the rotation must be stretched
        if func is aten.nonzero.default:  # every token has a loss
            result = args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.long)
        elif func.__name__ == "_grouped_mm.default":  # the experts' product, which torch fakes only in bfloat16
            left, right, ends = args[:3]
            stack = (len(ends),) * (left.ndim == right.ndim)
            result = left.new_empty(*stack, left.shape[-2], right.shape[-1])
        else:
            result = func(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, Tensor) and each.device.type == "cpu":
                self._block(each)
        return result

    def _block(self, tensor: Tensor) -> _Block:
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self.blocks:
            self.blocks[key] = _Block(storage.nbytes(), self.spans[-1][0][1])
            self._note(self.blocks[key], 1)
            weakref.finalize(storage, lambda: self._note(self.blocks.pop(key), -1))
        return self.blocks[key]

    def _note(self, block: _Block, sign: int, arrived: Tensor | None = None) -> None:
        self.spans[-1][1].append(_Event(block, sign, self.layer_bytes, arrived))

    def arrive(self, param: Any) -> None:
        """The gradient leaves the trace now, though an older torch frees it only after this hook."""
        block = self._block(param.grad)
        self.blocks[param.grad.untyped_storage()._cdata] = _Block(0, None)
        block.is_gradient, param.grad = True, None
        self._note(block, -1)
        self._note(block, 0, param)

    def _reach(self, direction: str, layer: nn.Module | None, *_: Any) -> None:
        self.spans.append(((direction, layer), []))
        self.layer_bytes = sum(each.nbytes for each in layer.parameters()) * (1 + (direction == "back")) if layer else 0

    def _call(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            with _FusedAttention() if self.workload.device == "cuda" else contextlib.nullcontext():
                return type(layer).forward(layer, *args, **kwargs)

        is_first = len(self.spans) == 1  # its spans also end the lives of what all layers share
        self._reach("forth", layer)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        kind = tuple(each.shape for each in (*tensors, *layer.parameters()))
        if kind in self.first_of_kind:
            self.stand_ins[layer], rest = self.first_of_kind[kind]
            hidden = tensors[0].view_as(tensors[0])
        else:
            recomputed: Callable[..., Any] = functools.partial(checkpoint, forward, use_reentrant=False)
            output = (recomputed if self.workload.activation_checkpointing else forward)(*args, **kwargs)
            hidden, rest = (output, None) if isinstance(output, Tensor) else (output[0], output[1:])
            if self.skips_layers and not is_first and hidden.shape == tensors[0].shape:
                self.first_of_kind[kind] = layer, rest
        for tensor, reached in [(hidden, layer), *[(tensors[0], None)] * is_first]:
            if tensor.requires_grad:
                tensor.register_hook(functools.partial(self._reach, "back", reached))
        self.layer_bytes = 0
        return hidden if rest is None else (hidden, *rest)

    def _whole_spans(self) -> Iterator[list[_Event]]:
        spans, repeats = dict(self.spans), Counter(self.stand_ins.values())
        for (direction, layer), events in self.spans:
            if stand_in := self.stand_ins.get(layer):
                own: Any = dict(zip(stand_in.parameters(), layer.parameters(), strict=True))
                yield [event._replace(arrived=own.get(event.arrived)) for event in spans[direction, stand_in]]
            if (direction, layer) == _AUTOCAST_ENDS:  # it frees its copies of each layer's weights
                events = [event for event in events for _ in range(1 + repeats[event.block.layer])]
            yield events

    def _points(self) -> Iterator[Point]:
        places, held = {param: place for place, param in enumerate(self.model.parameters())}, [0, 0]
        for events in filter(None, self._whole_spans()):
            fullest = Point(0, 0)
            for block, sign, layer_bytes, arrived in events:
                held[block.is_gradient] += sign * block.size
                if sum(held) >= sum(fullest[:2]):
                    fullest = Point(held[0], held[1], layer_bytes)
                if arrived is not None:
                    yield fullest
                    yield (fullest := Point(held[0], held[1], layer_bytes))._replace(arrived=places[arrived])
            yield fullest


class _FusedAttention(TorchFunctionMode):
    """A GPU fuses attention with dropout, grouped queries or narrow values. A CPU may keep all the scores."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs or {})
        query, key, value, *mask = args[:4]
        if kwargs and kwargs.get("enable_gqa"):
            key, value = (each[..., :1, :, :].expand(*query.shape[:-2], -1, -1) for each in (key, value))
        width = value.shape[-1]
        value = nn.functional.pad(value, (0, key.shape[-1] - width)) if width < key.shape[-1] else value
        output = func(query, key, value, *mask, **(kwargs or {}) | {"dropout_p": 0.0})
        return output if width == output.shape[-1] else output[..., :width]
