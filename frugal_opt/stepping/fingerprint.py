"""Tells whether the tensors that kernels are pointed at still lie as they did, without keeping any of them alive."""

from itertools import chain, compress
from typing import Any

from torch import Tensor

from frugal_opt import sharding
from frugal_opt.stepping import counters


class Fingerprint:
    """Of some parameters' weights, gradients and states. Each step checks all of them, so every read counts."""

    def __init__(self, params: list[Tensor], states: dict[Tensor, dict[str, Any]]) -> None:
        self._params, self._is_sharded = params, any(map(sharding.is_sharded, params))
        # A smaller tensor may have been given a freed one's address. A count's memory is never freed.
        self._is_sized = [name not in counters.NAMES for param in params for name in states[param]]
        self._marks = self._take(states)

    def holds(self, states: dict[Tensor, dict[str, Any]]) -> bool:
        return self._marks == self._take(states)

    def _take(self, states: Any) -> object:
        weights, placements = self._params, None
        try:
            grads: list[Any] = [weight.grad for weight in weights]
            own = [*map(states.get, weights)]
            values = [*chain.from_iterable(map(dict.values, own))]
            # Another view of the same memory is another object.
            entries = [*chain.from_iterable(own)], [*map(id, large := [*compress(values, self._is_sized)])]
            if self._is_sharded:
                placements = [getattr(grad, "placements", None) for grad in grads]
                weights, grads, values, large = (
                    [*map(sharding.local, each)] for each in (weights, grads, values, large)
                )
            both = weights + grads
            strides = all(map(Tensor.is_contiguous, both)) or [*map(Tensor.stride, both)]
            places = [*map(Tensor.data_ptr, weights + values)], [tensor.nbytes for tensor in grads + large]
            return entries, places, strides, placements, [grad.dtype for grad in grads], any(map(Tensor.is_neg, grads))
        except (AttributeError, TypeError, RuntimeError):  # no state, a number in it, or a sparse gradient
            return object()
