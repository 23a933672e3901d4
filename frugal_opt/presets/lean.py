"""The recommended mix."""

import warnings
from typing import Any, ClassVar, Unpack

import torch.distributed as dist
from torch import Tensor, nn

from frugal_opt.layout import entries_by_group, members
from frugal_opt.layout.depth import feeds_layers
from frugal_opt.layout.roles import opens_pipeline
from frugal_opt.layout.stages import ends_in_a_layer
from frugal_opt.optimizer import Params, offers_options
from frugal_opt.options import CommonOptions, RoleOptions
from frugal_opt.presets import Preset
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import Allowed, one_of
from frugal_opt.stepping import boost

_TABLE_STEP = 7.5  # as a multiple of `max_step`


class LeanAdamW(Preset):
    """A drop-in for `torch.optim.AdamW` with about a twentieth of its state.

        matrices            U = (scale * M P^T + R) / (sqrt(v) + eps)
        head                U = (scale / 2 * M P^T + boost * R) / (sqrt(v) + eps)
        embedding           U = boost * G / (sqrt(v) + eps)
        everything else     AdamW

    This is `AdamSNSM` with one v a row, in a small subspace of the inputs that follows the gradient. Columns whose
    gradients stand out are scaled down first, and no weight moves more than `max_step` times lr, or 7.5 times that in
    an embedding or head. The boost is `embedding_lr_scale`. With "auto" it is 1, except early on in a language model's
    table that starts as noise. With no head, as where the two are tied, the embeddings take the head's rule.
    `head_momentum` gives the head full momentum in place of a subspace.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.LeanAdamW(model.parameters(), lr=1e-3)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    _allowed: ClassVar[dict[str, Allowed]] = {"side": one_of("input", "short")}
    _sees_head = False  # among its own parameters, or in a later stage of a pipeline

    @offers_options
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        rank: int | float = 0.0625,
        projection: str = "tracking",
        update_gap: int = 10,
        on_refresh: str = "carry",
        scale: float = 0.4,
        subset: str | int = "auto",
        subset_reduction: str = "mean",
        bias_correction: bool = True,
        embedding_lr_scale: float | str = "auto",
        head_momentum: bool = False,
        side: str = "input",
        nesterov: bool = True,
        column_guard: bool = True,
        subset_guard: bool = True,
        max_step: float | None = 4.0,
        **common: Unpack[CommonOptions],
    ) -> None: ...

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        if role == "dense":
            return RoleOptions.adamw(group)
        parts: dict[str, Any] = {"stateful": "sgdm", "state_free": "sgd", "step_size": "average"}
        if role == "matrix":
            return RoleOptions.of(group, **parts)
        factor, most_boost = group["embedding_lr_scale"], None
        if factor == "auto":
            factor, most_boost = 1.0, boost.MOST if feeds_layers(self.param_groups) else 1
        # A rare token has to make up in one step for all those in which it was absent, so it is held back less.
        limits = {"subset_guard": False, "max_step": group["max_step"] and _TABLE_STEP * group["max_step"]}
        # Scaling the step, and not the rate, leaves the weight decay as it is under AdamW.
        scales = {"state_free_lr_scale": factor, "most_boost": most_boost}
        tokens = parts | limits | scales | {"subset": "row", "side": "right", "is_table": True}
        if role == "embedding" and self._has_head(group):
            return RoleOptions.of(group, projection="empty", **tokens)
        if group["head_momentum"]:
            return RoleOptions.of(group, projection="whole", scale=factor, **tokens)
        # A head's leading directions move every logit at once, so they take shorter steps still.
        return RoleOptions.of(group, scale=group["scale"] / 2, **tokens)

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
                "LeanAdamW sees embeddings and layers but no head, so it takes the embeddings for tied. If this is a "
                "pipeline's first stage, pass its module, or give every stage's groups has_head=True. "
                "has_head=False silences this.",
                stacklevel=2,
            )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sees_head": self._sees_head}
