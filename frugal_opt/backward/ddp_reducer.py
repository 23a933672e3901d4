"""Averages the gradients of DDP's replicas a bucket at a time, while the backward pass goes on.

The ranks need not get their gradients in one order, nor the same ones. Whenever a bucket's worth has arrived they hold
a round, in which each tells what it has and what it may yet get. What one has and none awaits is averaged, with zeros
from those that lack it. A rank whose pass is over awaits nothing, and joins rounds until every pass is over. So all
ranks step the same gradients in the same batches, and an absent gradient holds up no other.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from frugal_opt.backward.buckets import bound_for
from frugal_opt.backward.gradients import gradient_bytes, hook_gradient, own_gradient
from frugal_opt.compat import ddp
from frugal_opt.compat.older_torch import gradient_dtype
from frugal_opt.numerics import lockstep

# More than this share of the trained bytes, as in a head's gradient, is not left pending beside the next bucket.
_SHARE_PENDING = 1 / 32

_OUT_OF_STEP = (
    "step_in_backward found the ranks at different points of training: one has left out a backward pass or a call of "
    "optimizer.step(), or has given a pass up after an exception. Every rank must make the same calls. To drop a batch "
    "on one rank, multiply its loss by 0."
)
_TWO_GROUPS = (
    "step_in_backward cannot average one optimizer's gradients over two process groups. Give the parameters of each "
    "DistributedDataParallel an optimizer and a handle of their own."
)

_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _PendingReduce:
    def __init__(self, params: list[Any], group: Any) -> None:
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros_like(param, dtype=gradient_dtype(param))
        grads = [own_gradient(param).detach() for param in params]
        self._lies_in_place = len(grads) == 1 and grads[0].is_contiguous()
        self.params = params
        self.buffer = grads[0] if self._lies_in_place else torch.cat([grad.reshape(-1) for grad in grads])
        self.work = dist.all_reduce(self.buffer.div_(group.size()), group=group, async_op=True)

    @torch.no_grad()
    def wait(self) -> list[Any]:
        self.work.wait()  # on a GPU only the stream waits
        if not self._lies_in_place:
            grads = [param.grad for param in self.params]
            parts = self.buffer.split([grad.numel() for grad in grads])
            torch._foreach_copy_(grads, [part.view(grad.shape) for part, grad in zip(parts, grads, strict=True)])
        return self.params


class DDPReducer:
    """It serves all the parameters of its wrappers, also those of another optimizer. Sets and dicts go by their ids."""

    def __init__(self, on_gradient: Callable[[Tensor], None]) -> None:
        self._on_gradient = on_gradient
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._params: dict[int, Any] = {}  # in the same order on every rank
        self._undo: list[Callable[[], object]] = []
        self._pending: list[_PendingReduce] = []
        self._steps = 0
        self.open_step()

    def __contains__(self, key: int) -> bool:
        return key in self._params and bool(self._wrappers)

    @property
    def served(self) -> int:
        return len(self._params) if self._wrappers else 0

    @property
    def is_deferred(self) -> bool:
        """Under `no_sync`."""
        return bool(self._params) and not all(wrapper.require_backward_grad_sync for wrapper in self._wrappers)

    def adopt(self, wrapper: Any) -> None:
        """If it cannot be served, this raises and changes nothing."""
        if wrapper in self._wrappers:
            return
        ddp.check(wrapper)
        if any(other.process_group is not wrapper.process_group for other in self._wrappers):
            raise RuntimeError(_TWO_GROUPS)
        self._group, self._host_group = wrapper.process_group, _host_group_for(wrapper.process_group)
        ddp.take(wrapper)
        self._wrappers.add(wrapper)
        params = [param for param in ddp.params_of(wrapper) if id(param) not in self._params]
        params = [param for param in params if param.is_floating_point()]
        self._params.update(zip(map(id, params), params, strict=True))
        self._undo += [hook_gradient(param, self._on_gradient, self) for param in params]
        self._undo.append(weakref.finalize(self, ddp.give_back, self._wrappers))
        trained = sum(gradient_bytes(param) for param in self._params.values() if param.requires_grad)
        self._bound = bound_for(trained)
        self._most_pending = max(2 * self._bound, _SHARE_PENDING * trained)

    def release(self) -> None:
        for undo in self._undo:
            undo()
        self._wrappers, self._params, self._undo = weakref.WeakSet(), {}, []

    def open_step(self) -> None:
        for pending in self._pending:  # of a pass that was cut short
            pending.work.wait()
        self._pending, self._steps, self._rounds = [], self._steps + 1, 0
        self._open_pass()

    def _open_pass(self) -> None:
        self._arrived: set[int] = set()
        self._sent: set[int] = set()
        self._fresh_bytes = 0
        self.is_due = False  # whether a gradient has come since the last average

    def add(self, param: Tensor, size: int, stream: Any) -> Iterator[list[Any]]:
        self._arrived.add(id(param))
        self._fresh_bytes, self.is_due = self._fresh_bytes + size, True
        if self._fresh_bytes > self._bound:
            yield from self._hold_round(is_over=False)

    def drain(self) -> Iterator[list[Any]]:
        if self.is_due and self._wrappers:
            self._arrived = {key for key, param in self._params.items() if param.grad is not None} - self._sent
            while not (yield from self._hold_round(is_over=True)):
                pass
            yield self._wait()
        self._open_pass()

    def _hold_round(self, is_over: bool) -> Generator[list[Any], None, bool]:
        """Yields what has become an average, and returns whether the pass is over on every rank."""
        yield self._wait()
        has = [key in self._arrived for key in self._params]
        awaits = [not (is_over or here) for here in has]
        moment = [self._steps, self._rounds]
        told = torch.tensor([*has, *awaits, not is_over, *moment, *(-count for count in moment)], device="cpu")
        dist.all_reduce(told, dist.ReduceOp.MAX, self._host_group)
        *heard, goes_on, last_step, last_round, first_step, first_round = told.tolist()
        if last_step + first_step or last_round + first_round:
            raise RuntimeError(_OUT_OF_STEP)
        self._rounds, self._fresh_bytes = self._rounds + 1, 0

        ready = [key for at, key in enumerate(self._params) if heard[at] and not heard[len(has) + at]]
        self._arrived.difference_update(ready)
        self._sent.update(ready)
        for params in self._batches([self._params[key] for key in ready]):
            self._pending.append(_PendingReduce(params, self._group))
            if sum(pending.buffer.nbytes for pending in self._pending) > self._most_pending:
                yield self._wait()
        return not goes_on

    def _batches(self, params: list[Any]) -> Iterator[list[Any]]:
        """Small gradients of one kind share a buffer. A large one is averaged where it lies."""
        alike: dict[Any, list[Any]] = defaultdict(list)
        for param in params:
            alike[param.device, gradient_dtype(param)].append(param)
        for members in alike.values():
            sized = ((param, gradient_bytes(param)) for param in sorted(members, key=gradient_bytes))
            yield from lockstep.waves(sized, self._bound)

    def _wait(self) -> list[Any]:
        return [param for _ in range(len(self._pending)) for param in self._pending.pop(0).wait()]


def _host_group_for(group: Any) -> Any:
    """The same ranks, for tensors on the CPU. Reading a round's result from a GPU would make the host wait for it."""
    if "cpu:" in dist.get_backend_config(group):
        return group
    if group not in _host_groups:
        members, is_part = dist.get_process_group_ranks(group), group is not dist.group.WORLD
        _host_groups[group] = dist.new_group(members, backend="gloo", use_local_synchronization=is_part)
    return _host_groups[group]
