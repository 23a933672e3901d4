"""Adds an optimizer's costs to the trace of a model's passes, moment by moment."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from frugal_opt.backward.buckets import Bucket
from frugal_opt.interop.chunked_loss import obstacle_to_chunking
from frugal_opt.interop.packed_models import packable_weights
from frugal_opt.numerics import packing
from frugal_opt.reports.estimate import models
from frugal_opt.reports.estimate.costs import LORA, LORA_RANK, PEERS, QLORA, Costs, costs_of, local_size
from frugal_opt.reports.estimate.tracing import Point, make_fake, trace
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.report import PACKED, PASSES, UPDATE, Report, Setup, TensorUsage, Usage, largest_tensors
from frugal_opt.specs.view import piece_size
from frugal_opt.stepping import corrections

_SHAPES_PASSES = ("dtype", "lora_rank", "batch_size", "seq_len", "activation_checkpointing", "chunked_loss", "device")
_SHAPES_STEP = ("dtype", "lora_rank", "device", *(name for name in Workload._fields if name not in _SHAPES_PASSES))
_TOWERS = {"vision_config": "pictures", "audio_config": "sound"}
PACKED_BYTES = (8 + corrections.BITS + 16 / packing.BLOCK_SIZE) / 8
_NF4_BYTES = 1 / 2 + (1 + 4 / 256) / 64  # with a byte for the scale of 64 values, and a float for 256 of those


class Option(NamedTuple):
    optimizer: str
    workload: Workload
    peak: int


class Estimator:
    """Keeps its models, traces and costs, since a budget asks about many settings. `options` go to our classes."""

    def __init__(self, model: str, is_classifier: bool = False, options: dict[str, Any] | None = None) -> None:
        self._builder, self._options = models.builder_of(model, is_classifier), options or {}
        self._model, self._trace = functools.cache(self._build), functools.cache(self._new_trace)
        self._known_costs = functools.cache(self._new_costs)
        sample = self._model("float32", 0, False)
        is_ours = isinstance(sample, models.Llama)
        self.model_class = "AutoModelForCausalLM" if is_ours else type(sample).__name__
        self.parameters = sum(param.numel() for param in sample.parameters())
        self.can_chunk_loss = is_ours or not obstacle_to_chunking(sample)
        config = getattr(sample, "config", None)
        self.left_out = tuple(what for key, what in _TOWERS.items() if getattr(config, key, None))

    def _build(self, dtype: str, lora_rank: int, is_fake: bool) -> nn.Module:
        model = self._builder(Workload(dtype).weight_dtype)
        if lora_rank:
            models.add_adapters(model, lora_rank)
        if is_fake:
            make_fake(model)
        return model

    def _new_trace(self, workload: Workload) -> list[Point]:
        model = self._model(workload.dtype, workload.lora_rank, True)
        if "activations" not in self.left_out:
            if points := trace(model, workload._replace(chunked_loss=workload.chunked_loss and self.can_chunk_loss)):
                return points
            self.left_out += ("activations",)
        return [Point(0, 0, 0, place) for place, each in enumerate(model.parameters()) if each.requires_grad][::-1]

    def _new_costs(self, optimizer: str, workload: Workload) -> Costs:
        return costs_of(optimizer, self._model(workload.dtype, workload.lora_rank, False), workload, **self._options)

    def costs(self, optimizer: str, workload: Workload) -> Costs:
        shaping = workload.keeping(*_SHAPES_STEP)._replace(grad_accumulation=workload.micro_batches)
        return self._known_costs(optimizer, shaping)

    def allows(self, optimizer: str, workload: Workload) -> bool:
        """Whether these settings would run, and train something."""
        if optimizer in PEERS:
            params = self._model(workload.dtype, LORA_RANK * (optimizer in (LORA, QLORA)), False).parameters()
            return any(each.requires_grad for each in params) and workload == workload.without_our_savings()
        return workload.micro_batches == 1 or self.costs(optimizer, workload).allows_micro_steps

    def floor(self, optimizer: str, workload: Workload) -> float:
        """No peak is lower, and it needs no trace."""
        has_gradients = not (workload.step_in_backward or optimizer == LORA or self.left_out)
        size = workload.weight_dtype.itemsize
        least = (PACKED_BYTES if workload.pack_weights else size) + size * has_gradients
        return 0 if optimizer == QLORA else least * self.parameters / workload.shards

    def option(self, optimizer: str, workload: Workload) -> Option:
        return Option(optimizer, workload, self.estimate(optimizer, workload).peak_bytes)

    def estimate(self, optimizer: str, workload: Workload) -> Report:
        """An optimizer is credited with no saving that it refuses."""
        if optimizer in PEERS:
            rank = LORA_RANK if optimizer in (LORA, QLORA) else workload.lora_rank
            workload = workload.without_our_savings()._replace(lora_rank=rank)
        elif not self.allows(optimizer, workload):
            workload = workload._replace(step_in_backward=False)
        model = self._model(workload.dtype, workload.lora_rank, False)
        points, costs = self._trace(workload.keeping(*_SHAPES_PASSES)), self.costs(optimizer, workload)
        step = _Step(model, points, costs, workload, is_quantised=optimizer == QLORA)
        savings = workload.state_dtype, workload.step_in_backward, workload.activation_checkpointing
        source = f"estimated for {'a GPU' if workload.device == 'cuda' else 'a CPU'}"
        weight_bytes = PACKED if workload.pack_weights else workload.weight_dtype.itemsize
        report = Report(optimizer, source, Setup(optimizer, weight_bytes, *savings))
        report.parameters, report.tensors = sum(param.numel() for param in step.params), largest_tensors(step.tensors)
        ordinary, refresh = list(step.usages(False)), list(step.usages(True))
        report.add_step(1, "", ordinary)
        if refresh != ordinary:
            report.add_step(2, "refresh", refresh)
        return report


class _Step:
    """The last pass of a step, which finds the earlier ones' gradients there, and the update."""

    def __init__(self, model: nn.Module, points: list[Point], costs: Costs, workload: Workload, is_quantised: bool):
        self.points, self.costs, self.workload, self.params = points, costs, workload, list(model.parameters())
        self.trained = tuple(sorted({point.arrived for point in points if point.arrived is not None}))
        packed: dict[Any, float] = {
            part.weight: _NF4_BYTES for part in model.modules() if is_quantised and hasattr(part, "lora_A")
        }
        packed |= dict.fromkeys(packable_weights(model) if workload.pack_weights else (), PACKED_BYTES)
        # One at a time is expanded for its product, and of ours only a piece.
        most = piece_size(workload.device) if workload.pack_weights else math.inf
        self.unpacked = max((int(min(weight.numel(), most)) * weight.itemsize for weight in packed), default=0)
        self.in_layers = {param for layer in models.layers_of(model) for param in layer.parameters()}
        self.tensors, trained = [], set(self.trained)
        for place, (name, param) in enumerate(model.named_parameters()):
            count = local_size(param.shape, workload.shards)
            size = round(count * packed.get(param, param.itemsize))
            usage = Usage(size, count * param.itemsize, costs.states[place]) if place in trained else Usage(size)
            self.tensors.append(TensorUsage(name, tuple(param.shape), usage))

    def usages(self, is_refresh: bool) -> Iterator[tuple[str, Usage]]:
        workload, sizes = self.workload, [tensor.usage.gradients for tensor in self.tensors]
        weights, gradients, state, *_ = map(sum, zip(*(tensor.usage for tensor in self.tensors), strict=True))
        accumulates = workload.grad_accumulation > 1 and not workload.step_in_backward
        held, bucket = gradients * accumulates, Bucket([self.params[place].nbytes for place in self.trained])
        # FSDP2 holds whole what is outside the layers, with its gradients, and this layer and the next.
        outside = sum(param.nbytes for param in self.params if param not in self.in_layers)
        yield PASSES, Usage(weights, held, state)
        for activations, on_their_way, layer_bytes, place in self.points:
            due: list[list[int]] = [[]]
            if place is not None:
                held += sizes[place] * (not accumulates)
                outside += self.params[place].nbytes * (self.params[place] not in self.in_layers)
                due += bucket.add(place, self.params[place].nbytes) if workload.step_in_backward else []
            for places in due:
                scratch = (outside + 2 * layer_bytes) * (workload.shards > 1) + self.unpacked * bool(layer_bytes)
                scratch += self.costs.scratch(tuple(places), is_refresh) if places else 0
                yield PASSES, Usage(weights, held + on_their_way, state, activations, scratch)
                held -= sum(sizes[stepped] for stepped in places)
        if not workload.step_in_backward:
            yield UPDATE, Usage(weights, gradients, state, 0, self.costs.scratch(self.trained, is_refresh))
        yield UPDATE, Usage(weights, 0, state)
