"""The bytes that an optimizer holds on one device, and a tensor's share of that device."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Costs(NamedTuple):
    """The lists follow `model.parameters()`."""

    state: int
    states: list[int]
    step_scratch: int
    refresh_scratch: int = 0
    # Where it steps in the backward pass: what the parameters at these places need together, in a step or a refresh.
    bucket_scratch: Callable[[list[int], bool], int] | None = None
    allows_micro_steps: bool = False


def local_size(shape: Sequence[int], shards: int, dim: int | None = 0) -> int:
    """The values on the first shard, which is the fullest."""
    return math.prod(-(-size // shards) if place == dim else size for place, size in enumerate(shape))


def local_bytes(param: Tensor, shards: int) -> int:
    return local_size(param.shape, shards) * param.element_size()
