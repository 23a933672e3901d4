"""A model's parameters on the meta device, and what its forward pass keeps for each token."""

from typing import NamedTuple, Protocol

from torch import nn

from frugal_opt.reports.estimate.workload import Workload


class TokenBytes(NamedTuple):
    layer: float  # what one layer keeps for the backward pass
    layer_input: int  # what it keeps under activation checkpointing
    layer_backward: int  # what its backward pass holds for a moment, on top
    for_weights: int  # what it keeps for its weights' gradients alone
    outside: float  # kept outside the layers, without the next
    logits: float  # kept by the whole loss: the log-probabilities, and the result of a soft cap
    vocabulary: int
    width: int


class Skeleton(Protocol):
    notes: list[str]

    @property
    def model_class(self) -> str:
        """The name of the class in transformers that loads it."""

    @property
    def can_chunk_loss(self) -> bool: ...

    def module(self, workload: Workload) -> nn.Module:
        """On the meta device, in the workload's dtype."""

    def token_bytes(self, workload: Workload) -> TokenBytes: ...


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules: one list for a decoder, two for an encoder and a decoder."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [layer for child in module.children() for layer in layers_of(child)]
