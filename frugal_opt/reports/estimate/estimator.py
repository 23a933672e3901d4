"""Computes a training step's memory from shapes alone."""

import functools

from torch import nn

from frugal_opt.reports.estimate import peers
from frugal_opt.reports.estimate.costs import costs_of
from frugal_opt.reports.estimate.footprint import Costs
from frugal_opt.reports.estimate.llama import plain_llama
from frugal_opt.reports.estimate.skeleton import Skeleton
from frugal_opt.reports.estimate.walk import Walk
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.report import Report, Setup, Step, TensorUsage, Usage, largest_parts, largest_tensors


def load_skeleton(model: str) -> Skeleton:
    from frugal_opt.reports.estimate.traced import Traced

    return plain_llama(model) or Traced(model)


class Estimator:
    """Keeps each dtype's model and each optimizer's costs, since a budget asks about many settings."""

    def __init__(self, skeleton: Skeleton) -> None:
        self.skeleton = skeleton
        self._module, self._costs = functools.cache(self._build), functools.cache(self._find_costs)

    def module(self, workload: Workload, optimizer: str = "") -> nn.Module:
        return self._module(workload.dtype, optimizer == peers.LORA)

    def _build(self, dtype: str, is_adapted: bool) -> nn.Module:
        model = self.skeleton.module(Workload(dtype))
        return peers.with_adapters(model) if is_adapted else model

    def _find_costs(self, optimizer: str, workload: Workload) -> Costs:
        return costs_of(optimizer, self.module(workload, optimizer), workload)

    def allows(self, optimizer: str, workload: Workload) -> bool:
        """Whether these settings would run, and train something."""
        if optimizer in peers.PEERS:
            trains = any(param.requires_grad for param in self.module(workload, optimizer).parameters())
            return trains and not (workload.step_in_backward or workload.state_dtype)
        return not workload.takes_micro_steps or self._costs(optimizer, workload.for_optimizer()).allows_micro_steps

    def estimate(self, optimizer: str, workload: Workload, costs: Costs | None = None) -> Report:
        """An optimizer is credited with no saving that it refuses. `costs` are for one that is not at its defaults."""
        if optimizer in peers.PEERS:
            workload = workload.without_our_savings()
        elif costs is None and not self.allows(optimizer, workload):
            workload = workload._replace(step_in_backward=False)
        model, token = self.module(workload, optimizer), self.skeleton.token_bytes(workload)
        if optimizer == peers.LORA:
            token = peers.adapted_token_bytes(token, model, workload)
        costs = costs or self._costs(optimizer, workload.for_optimizer())
        walk = Walk(model, token, workload, costs)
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
