"""Every patch of another library: where it goes, and why nothing gentler will do. Callers bring the replacement."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

# It returns False, and changes nothing, if someone else has since patched the same place.
Undo = Callable[[], bool]


class Target(NamedTuple):
    module: str
    path: str
    reason: str


_CLIP_GRAD = "torch.nn.utils.clip_grad"
_DCP = "torch.distributed.checkpoint"
_DDP = "torch.nn.parallel"
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

TARGETS = {
    # While a handle of `step_in_backward` lives.
    "scale": Target("torch.amp", "GradScaler.scale", "weights would move by scaled gradients"),
    "ddp_buckets": Target(_DDP, "DistributedDataParallel._ddp_init_helper", "it allocates all gradients"),
    "fsdp_layer": Target(_FSDP, "FSDPParamGroup.post_backward", "no hook shows that a layer's gradients are all there"),
    "reentrant": Target("torch.utils.checkpoint", "CheckpointFunction.forward", "no graph shows what a segment reads"),
    "non_reentrant": Target("torch.utils.checkpoint", "_checkpoint_hook", "no graph shows what it reads detached"),
    "clip_norm": Target(_CLIP_GRAD, "_clip_grads_with_norm_", "it would silently clip nothing"),
    "clip_value": Target(_CLIP_GRAD, "clip_grad_value_", "it would silently clip nothing"),
    "accelerate_clip": Target("accelerate", "Accelerator.clip_grad_norm_", "with no gradients it never calls torch's"),
    "accelerate_prepare": Target("accelerate", "Accelerator.prepare", "it may swap the optimizer's parameters"),
    # Then too, and while `BAdam(freeze_inactive=True)` has frozen blocks.
    "ddp_forward": Target(_DDP, "DistributedDataParallel._pre_forward", "its averaging would miss gradients"),
    # From when an optimizer's state dict may be a template, until its next step. Other optimizers' state passes.
    "dcp_plan": Target(f"{_DCP}.default_planner", "DefaultLoadPlanner.create_local_plan", "it refuses an older folder"),
    "dcp_unflatten": Target(f"{_DCP}.state_dict", "_unflatten_optim_state_dict", "it looks up today's keys"),
    "dcp_flatten": Target(f"{_DCP}.state_dict", "_flatten_state_dict", "its broadcast needs today's keys and shapes"),
}


def owner_of(name: str) -> Any:
    """What holds the target, or None while its library is not imported."""
    owner = sys.modules.get(TARGETS[name].module)
    for part in TARGETS[name].path.split(".")[:-1]:
        owner = getattr(owner, part, None)
    return owner


def exists(name: str) -> bool:
    return hasattr(owner_of(name), TARGETS[name].path.rpartition(".")[2])


def wrap(name: str, around: Callable[..., Any], instance: Any = None) -> Undo:
    """Turns each call of the target into `around(original, *args, **kwargs)`: everywhere, or for one instance."""
    owner, attribute = owner_of(name) if instance is None else instance, TARGETS[name].path.rpartition(".")[2]
    if TARGETS[name].module == _CLIP_GRAD and len(cells := getattr(owner, attribute).__closure__ or ()) == 1:
        # Their decorator's closure holds the body. A patch there also reaches those who imported them by name.
        owner, attribute = next(iter(cells)), "cell_contents"
    original = getattr(owner, attribute)
    replacement = functools.wraps(original, updated=())(lambda *args, **kwargs: around(original, *args, **kwargs))
    # A cell has no dict, and an instance may have the attribute from its class alone.
    stored = getattr(owner, "__dict__", {attribute: original}).get(attribute)
    setattr(owner, attribute, staticmethod(replacement) if isinstance(stored, staticmethod) else replacement)

    def undo() -> bool:
        if getattr(owner, attribute) is not replacement:
            return False
        if stored is None:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, stored)
        return True

    return undo


class Shared:
    """Wrappers that are in place until each of their holders has released them, or is gone."""

    _instances: ClassVar[list["Shared"]] = []

    def __init__(self, **arounds: Callable[..., Any]) -> None:
        self._arounds = arounds
        self._holders: dict[int, weakref.finalize] = {}
        self._undo: dict[str, Undo] = {}
        self._instances.append(self)

    def holders(self) -> list[Any]:
        return [alive[0] for each in [*self._holders.values()] if (alive := each.peek())]

    def hold(self, holder: object) -> None:
        """A library that has not been imported is left for the next call."""
        if id(holder) not in self._holders:
            self._holders[id(holder)] = weakref.finalize(holder, self._forget, id(holder))
        for name in self._arounds.keys() - self._undo.keys():
            if exists(name):
                self._undo[name] = wrap(name, self._arounds[name])

    def release(self, holder: object) -> None:
        self._forget(id(holder))

    def _forget(self, key: int) -> None:
        if finalizer := self._holders.pop(key, None):
            finalizer.detach()  # a tensor with a weak reference cannot be packed
        # A wrapper that lies under another has to stay until that one has gone.
        for each in (self, *self._instances):
            if each._undo and not each._holders:
                each._undo = {name: undo for name, undo in each._undo.items() if not undo()}
