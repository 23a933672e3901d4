"""Walks through a training step's forward and backward pass, and adds up what is held at each moment."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from frugal_opt.backward.buckets import Bucket
from frugal_opt.backward.gradients import gradient_bytes
from frugal_opt.reports.estimate.footprint import Costs, local_bytes
from frugal_opt.reports.estimate.loss import loss_bytes
from frugal_opt.reports.estimate.skeleton import TokenBytes, layers_of
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.report import PASSES, UPDATE, Moment, Usage

# Where the parts of a step begin on the timeline. These are for drawing: no time is estimated.
_BACKWARD_AT, _UPDATE_AT, _END_AT = 0.3, 0.8, 0.96


class _Stage(NamedTuple):
    """A layer, or a run of parameters outside the layers."""

    places: list[int]  # in `model.parameters()`
    is_layer: bool
    whole_bytes: int  # of its weights, before sharding
    cast_bytes: int  # of the copies that autocast makes of them


class Walk:
    def __init__(self, model: nn.Module, token: TokenBytes, workload: Workload, costs: Costs) -> None:
        self.workload, self.costs = workload, costs
        self.params = list(model.parameters())
        self.sizes = [local_bytes(param, workload.shards) for param in self.params]
        self.gradients = [size * param.requires_grad for size, param in zip(self.sizes, self.params, strict=True)]
        # The pass that is walked is a step's last, which finds the earlier ones' gradients there.
        self.accumulates = workload.grad_accumulation > 1 and not costs.bucket_scratch
        self.resting = Usage(sum(self.sizes), sum(self.gradients) * self.accumulates, costs.state)
        self.tokens, self.token, self.loss = workload.tokens, token, loss_bytes(token, workload)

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
        # The chunked loss makes the head's gradient last, and keeps no copy of the head until then.
        head = getattr(model, "get_output_embeddings", lambda: None)() if workload.chunked_loss else None
        self.late = [place for place, param in enumerate(self.params) if head and param is head.weight]
        self.late_cast_bytes = sum(cast_bytes(self.params[place]) for place in self.late)

    def moments(self, refresh: bool) -> tuple[Moment, ...]:
        scratch = max(self.costs.step_scratch, self.costs.refresh_scratch * refresh)
        idle = self.resting._replace(gradients=0)
        update = idle if self.costs.bucket_scratch else idle._replace(gradients=sum(self.gradients), scratch=scratch)
        return (
            *_spread(list(self._forward()), 0, _BACKWARD_AT),
            *_spread(list(self._backward(refresh)), _BACKWARD_AT, _UPDATE_AT),
            Moment(_UPDATE_AT, UPDATE, update),
            Moment(_END_AT, UPDATE, idle),
        )

    def _kept(self, stage: _Stage) -> float:
        if not stage.is_layer:
            return stage.cast_bytes - self.late_cast_bytes * bool({*self.late} & {*stage.places})
        if self.workload.activation_checkpointing:
            return self.tokens * self.token.layer_input
        return self.tokens * self.token.layer + stage.cast_bytes

    def _at(self, activations: float, gradients: int = 0, scratch: int = 0) -> Usage:
        gradients += self.resting.gradients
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
        held += self.tokens * self.token.outside + self.loss.forward + self.late_cast_bytes
        yield self._at(held, scratch=self._gathered(stage, backward=False))

    def _backward(self, refresh: bool) -> Iterator[Usage]:
        token, tokens = self.token, self.tokens
        held = sum(map(self._kept, self.stages))
        yield self._at(held + tokens * token.outside + self.loss.backward, 0, self._gathered(self.stages[-1], False))

        held += self.loss.until_the_end
        # A tied table gets one of its gradients first, and keeps it until the other arrives.
        self._waiting = sum(self.gradients[place] for place in self.tied.difference(self.late))
        self._bucket = Bucket([gradient_bytes(param) for param in self.params if param.requires_grad])
        for stage in reversed(self.stages):
            working = float(tokens * token.layer_input)
            if stage.is_layer:
                working = tokens * token.layer_backward
                if self.workload.activation_checkpointing:
                    working += tokens * token.layer + stage.cast_bytes
            places = [place for place in reversed(stage.places) if place not in self.late]
            yield max(self._arrivals(places, held + working, self._gathered(stage, True), refresh), key=sum)
            held -= self._kept(stage)

        if any(self.gradients[place] for place in self.late):
            gathered, size = self._gathered(self.stages[0], True), sum(self.gradients[place] for place in self.late)
            self._waiting += size * bool(self.tied.intersection(self.late))
            making = self._at(held + self.loss.at_the_end, self._waiting + size, gathered)
            yield max(making, *self._arrivals(self.late, 0, gathered, refresh), key=sum)

    def _arrivals(self, places: list[int], activations: float, gathered: int, refresh: bool) -> Iterator[Usage]:
        """What is held as each of these gradients arrives, and as each bucket is stepped."""
        yield self._at(activations, self._waiting, gathered)
        for place in filter(self.gradients.__getitem__, places):
            size = self.gradients[place]
            if place in self.tied:  # autograd adds in place only to a gradient that is no view, as the whole loss's is
                yield self._at(activations, self._waiting, gathered + size * (1 if place in self.late else 2))
            else:
                self._waiting += size
                yield self._at(activations, self._waiting, gathered)
            self._waiting -= size * self.accumulates
            if self.costs.bucket_scratch:
                due = self._bucket.add(place, gradient_bytes(self.params[place]))
                ends_layer = self.workload.shards > 1 and place == places[-1]
                for bucket in filter(None, [*due, self._bucket.empty() if ends_layer else []]):
                    yield self._at(activations, self._waiting, gathered + self.costs.bucket_scratch(bucket, refresh))
                    self._waiting -= sum(self.gradients[stepped] for stepped in bucket)


def _spread(usages: list[Usage], start: float, end: float) -> Iterator[Moment]:
    for index, usage in enumerate(usages):
        yield Moment(round(start + (end - start) * index / len(usages), 4), PASSES, usage)
