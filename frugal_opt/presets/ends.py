"""What the lean classes give a model's two ends, the embedding and the head."""

import warnings
from typing import Any

import torch.distributed as dist
from torch import nn

from frugal_opt.layout import entries_by_group, members
from frugal_opt.layout.ends import ends_in_a_layer, feeds_layers
from frugal_opt.layout.roles import opens_pipeline
from frugal_opt.options import Boost, RoleOptions
from frugal_opt.presets import Preset
from frugal_opt.specs import Group
from frugal_opt.stepping import boost

_TABLE_STEP = 7.5  # as a multiple of `max_step`
# Momentum in a subspace, SGD on the rest, and a shared step size.
PARTS: dict[str, Any] = {"stateful": "sgdm", "state_free": "sgd", "step_size": "average", "masks_zeros": True}


class WithLeanEnds(Preset):
    _sees_head = False  # among its own parameters, or in a later stage of a pipeline

    def _options_for_end(self, group: Group, role: str, has_momentum: bool = True) -> RoleOptions:
        """`group` has LeanAdamW's options. It may be a copy."""
        factor, automatic = group["embedding_lr_scale"], None
        if factor == "auto":
            # With no layers in sight it starts none, but keeps one from a run that was split in another way.
            factor, automatic = 1.0, boost.OF_TABLES if feeds_layers(self.param_groups) else Boost(1, is_for_noise=True)
        # A rare token has to make up in one step for all those in which it was absent, so it is held back less.
        limits = {"subset_guard": False, "max_step": group["max_step"] and _TABLE_STEP * group["max_step"]}
        # Scaling the step, and not the rate, leaves the weight decay as it is under AdamW.
        scales = {"state_free_lr_scale": factor, "boost": automatic, "layer_groups": self._layer_groups()}
        tokens = PARTS | limits | scales | {"subset": "row", "side": "right", "keeps_boost": True}
        if not has_momentum or (role == "embedding" and self._has_head(group)):
            return RoleOptions.of(group, projection="empty", **tokens)
        if group["head_momentum"]:
            return RoleOptions.of(group, projection="whole", scale=factor, **tokens)
        # A head's leading directions move every logit at once, so they take shorter steps still.
        return RoleOptions.of(group, scale=group["scale"] / 2, **tokens)

    def _layer_groups(self) -> tuple[Group, ...]:
        groups = self.param_groups
        return tuple(each for each in groups if "matrix" in ([each["role"]] if each["role"] else each["param_roles"]))

    def _group_of(self, module: nn.Module) -> Group:
        group = super()._group_of(module)
        self._sees_head = self._sees_head or opens_pipeline(module, group["param_roles"])
        return group

    def _has_head(self, group: Group) -> bool:
        """A group without one says so for good, so that a head added later does not reshape the embeddings' state.

        Other groups carry no note, since a flattened checkpoint must have the same keys under any split into stages.
        """
        if "has_head" not in group and not self._sees_head:
            self._sees_head = any(self._role(*member) == "head" for member in members(self.param_groups))
            if not self._sees_head:
                self._go_without_head()
        return group.get("has_head", self._sees_head)

    def _go_without_head(self) -> None:
        for group, position in members(self.param_groups):
            if self._role(group, position) == "embedding":
                group.setdefault("has_head", False)
        entries = [entry for own in entries_by_group(self.param_groups) for entry in own]
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and ends_in_a_layer(entries):
            warnings.warn(
                f"{type(self).__name__} sees embeddings and layers but no head, so it takes the embeddings for tied. "
                "If this is a pipeline's first stage, pass its module, or give every stage's groups has_head=True. "
                "has_head=False silences this.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sees_head": self._sees_head}
