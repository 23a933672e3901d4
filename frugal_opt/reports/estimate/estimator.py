"""Computes a training step's memory from shapes alone, by walking through its forward and backward pass."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from frugal_opt.backward.buckets import Bucket
from frugal_opt.backward.gradients import gradient_bytes
from frugal_opt.reports.estimate.costs import Costs, costs_of, local_bytes
from frugal_opt.reports.estimate.llama import plain_llama
from frugal_opt.reports.estimate.skeleton import Skeleton, layers_of
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.report import (
    PASSES,
    UPDATE,
    Moment,
    Report,
    Setup,
    Step,
    TensorUsage,
    Usage,
    largest_parts,
    largest_tensors,
)

# Where the parts of a step begin on the timeline. These are for drawing: no time is estimated.
_BACKWARD_AT, _UPDATE_AT, _END_AT = 0.3, 0.8, 0.96


def load_skeleton(model: str) -> Skeleton:
    from frugal_opt.reports.estimate.traced import Traced

    return plain_llama(model) or Traced(model)


class Estimator:
    """Keeps each dtype's model and each optimizer's costs, since a budget asks about many settings."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self._modules: dict[str, nn.Module] = {}
        self._costs: dict[tuple[str, Workload], Costs] = {}

    def module(self, workload: Workload) -> nn.Module:
        if workload.dtype not in self._modules:
            self._modules[workload.dtype] = self.skeleton.module(workload)
        return self._modules[workload.dtype]

    def estimate(self, optimizer: str, workload: Workload, costs: Costs | None = None) -> Report:
        """`costs` are for an optimizer of another package, or one that is not at its defaults."""
        if optimizer == "AdamW":  # torch's class has neither saving
            workload = workload._replace(step_in_backward=False, state_dtype=None)
        model, key = self.module(workload), (optimizer, workload._replace(activation_checkpointing=False))
        if costs is None:
            costs = self._costs[key] = self._costs.get(key) or costs_of(optimizer, model, workload)
        walk = _Walk(model, self.skeleton, workload, costs)
        steps = [Step(1, "", walk.moments(refresh=False))]
        if costs.refresh_scratch:
            steps.append(Step(2, "refresh", walk.moments(refresh=True)))
        tensors = [
            TensorUsage(name, tuple(param.shape), Usage(size, size * param.requires_grad, state))
            for (name, param), size, state in zip(model.named_parameters(), walk.sizes, costs.states, strict=True)
        ]
        return Report(
            name=optimizer,
            source=f"estimated for {'a GPU' if workload.device == 'cuda' else 'a CPU'}",
            setup=Setup(
                optimizer,
                workload.weight_dtype.itemsize,
                workload.state_dtype,
                workload.step_in_backward,
                workload.activation_checkpointing,
            ),
            parameters=sum(param.numel() for param in walk.params),
            steps=steps,
            largest=largest_parts([moment.usage for step in steps for moment in step.moments]),
            tensors=largest_tensors(tensors),
            notes=list(self.skeleton.notes),
        )


class _Stage(NamedTuple):
    """A layer, or a run of parameters outside the layers."""

    places: list[int]  # in `model.parameters()`
    is_layer: bool
    whole_bytes: int  # of its weights, before sharding
    cast_bytes: int  # of the copies that autocast makes of them


class _Walk:
    def __init__(self, model: nn.Module, skeleton: Skeleton, workload: Workload, costs: Costs) -> None:
        self.workload, self.costs = workload, costs
        self.params = list(model.parameters())
        self.sizes = [local_bytes(param, workload.shards) for param in self.params]
        self.resting = Usage(weights=sum(self.sizes), state=costs.state)
        self.tokens, self.token = workload.batch_size * workload.seq_len, skeleton.token_bytes(workload)

        uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
        self.tied = {place for place, param in enumerate(self.params) if uses[param] > 1}
        tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
        layer_of = {param: index for index, layer in enumerate(layers_of(model)) for param in layer.parameters()}

        def cast_bytes(param: nn.Parameter) -> int:
            is_cast = workload.dtype == "mixed" and param.ndim > 1 and (param not in tables or uses[param] > 1)
            return 2 * param.numel() * is_cast

        self.stages = []
        for layer, run in itertools.groupby(range(len(self.params)), lambda place: layer_of.get(self.params[place])):
            places = list(run)
            params = [self.params[place] for place in places]
            whole = sum(param.nbytes for param in params)
            self.stages.append(_Stage(places, layer is not None, whole, sum(map(cast_bytes, params))))

    def moments(self, refresh: bool) -> tuple[Moment, ...]:
        backward = list(self._backward(refresh))
        gradients, scratch = backward[-1].gradients, max(self.costs.step_scratch, self.costs.refresh_scratch * refresh)
        if self.costs.bucket_scratch:
            gradients = scratch = 0
        return (
            *_spread(list(self._forward()), 0, _BACKWARD_AT),
            *_spread(backward, _BACKWARD_AT, _UPDATE_AT),
            Moment(_UPDATE_AT, UPDATE, self.resting._replace(gradients=gradients, scratch=scratch)),
            Moment(_END_AT, UPDATE, self.resting),
        )

    def _kept(self, stage: _Stage) -> float:
        if not stage.is_layer:
            return stage.cast_bytes
        if self.workload.activation_checkpointing:
            return self.tokens * self.token.layer_input
        return self.tokens * self.token.layer + stage.cast_bytes

    def _at(self, activations: float, gradients: int = 0, scratch: int = 0) -> Usage:
        return self.resting._replace(gradients=gradients, activations=round(activations), scratch=scratch)

    def _gathered(self, stage: _Stage, backward: bool) -> int:
        """FSDP2 holds whole what is outside the layers, this layer, the next one, and gradients on their way."""
        if self.workload.shards == 1:
            return 0
        outside = sum(other.whole_bytes for other in self.stages if not other.is_layer)
        if stage is self.stages[0] and backward:
            return 2 * outside
        return (
            outside + backward * self.stages[-1].whole_bytes + stage.is_layer * stage.whole_bytes * (2 + 2 * backward)
        )

    def _forward(self) -> Iterator[Usage]:
        held = 0.0
        yield self.resting
        for stage in self.stages:
            # Autocast keeps its copies until the forward pass ends, checkpointed or not.
            held += self._kept(stage) + stage.cast_bytes * (stage.is_layer and self.workload.activation_checkpointing)
            yield self._at(held, scratch=self._gathered(stage, backward=False))
        value = self.workload.activation_dtype.itemsize
        logits = self.token.vocabulary * (4 if value == 4 else 4 + value)
        yield self._at(held + self.tokens * (self.token.outside + logits), scratch=self._gathered(stage, False))

    def _backward(self, refresh: bool) -> Iterator[Usage]:
        costs, token, tokens = self.costs, self.token, self.tokens
        held = sum(map(self._kept, self.stages))
        # The loss holds two float32 gradients the size of the logits.
        yield self._at(
            held + tokens * (token.outside + 8 * token.vocabulary), 0, self._gathered(self.stages[-1], False)
        )

        # A tied table gets the head's gradient first, and keeps it until its own arrives.
        gradients = sum(self.sizes[place] for place in self.tied)
        bucket = Bucket([gradient_bytes(param) for param in self.params if param.requires_grad])
        for stage in reversed(self.stages):
            gathered, working = self._gathered(stage, backward=True), float(tokens * token.layer_input)
            if stage.is_layer:
                working = tokens * token.layer_backward
                if self.workload.activation_checkpointing:
                    working += tokens * token.layer + stage.cast_bytes
            usages = []
            for place in reversed(stage.places):
                size = self.sizes[place] * self.params[place].requires_grad
                adding = 2 * size if place in self.tied else 0
                gradients += 0 if adding else size
                usages.append(self._at(held + working, gradients, gathered + adding))
                if costs.bucket_scratch and size:
                    due = bucket.add(place, gradient_bytes(self.params[place]))
                    ends_layer = self.workload.shards > 1 and place == stage.places[0]
                    for places in filter(None, [*due, bucket.empty() if ends_layer else []]):
                        scratch = costs.bucket_scratch(places, refresh)
                        usages.append(self._at(held + working, gradients, gathered + scratch))
                        gradients -= sum(self.sizes[stepped] for stepped in places)
            yield max(usages, key=sum)
            held -= self._kept(stage)


def _spread(usages: list[Usage], start: float, end: float) -> Iterator[Moment]:
    for index, usage in enumerate(usages):
        yield Moment(round(start + (end - start) * index / len(usages), 4), PASSES, usage)
