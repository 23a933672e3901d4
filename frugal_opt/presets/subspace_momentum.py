"""Subspace-Momentum (arXiv 2411.07120): momentum in a low-rank subspace, and plain SGD on the remainder."""

from torch import Tensor
from typing_extensions import Unpack

from frugal_opt.optimizer import Params
from frugal_opt.options import CommonOptions, RoleOptions
from frugal_opt.presets import MATRIX_AND_HEAD, Preset
from frugal_opt.specs import Group


class AdamSNSM(Preset):
    """Subspace-Momentum with Subset-Norm's moving average.

        M = b1 M + (1 - b1) G P
        v = b2 v + (1 - b2) mean(G ** 2 over the subset)
        U = (M P^T + G - G P P^T) / (sqrt(v) + eps)          M and v bias-corrected

    Layer matrices and the head are compressed. The rest gets AdamW.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.AdamSNSM(model.parameters(), lr=1e-3, rank=8)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        rank: int | float = 0.25,
        projection: str = "svd",
        update_gap: int = 200,
        on_refresh: str = "reset",
        subset: str | int = "auto",
        subset_reduction: str = "mean",
        bias_correction: bool = True,
        column_guard: bool = False,
        subset_guard: bool = False,
        max_step: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, rank=rank)
        own |= dict(projection=projection, update_gap=update_gap, on_refresh=on_refresh, subset=subset)
        own |= dict(subset_reduction=subset_reduction, bias_correction=bias_correction, column_guard=column_guard)
        own |= dict(subset_guard=subset_guard, max_step=max_step)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        if role not in MATRIX_AND_HEAD:
            return RoleOptions.adamw(group)
        return RoleOptions.of(group, stateful="sgdm", state_free="sgd", step_size="average")


class AdaGradSNSM(Preset):
    """Subspace-Momentum with Subset-Norm's running sum.

        M = momentum M + (1 - momentum) G P
        v = v + mean(G ** 2 over the subset)
        U = (M P^T + G - G P P^T) / (sqrt(v) + eps)

    Layer matrices and the head are compressed. The rest gets full momentum and one subset per coordinate.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.AdaGradSNSM(model.parameters(), lr=1e-3, rank=8)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        *,
        momentum: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        rank: int | float = 0.25,
        projection: str = "svd",
        update_gap: int = 200,
        on_refresh: str = "reset",
        subset: str | int = "auto",
        subset_reduction: str = "mean",
        column_guard: bool = False,
        max_step: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, momentum=momentum, eps=eps, weight_decay=weight_decay, rank=rank)
        own |= dict(projection=projection, update_gap=update_gap, on_refresh=on_refresh, subset=subset)
        own |= dict(subset_reduction=subset_reduction, column_guard=column_guard, max_step=max_step)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        return _uncorrected(group, role, step_size="sum")


class SGDSM(Preset):
    """SGD with momentum in a subspace.

        M = momentum M + (1 - momentum) G P
        U = M P^T + G - G P P^T

    Layer matrices and the head are compressed. The rest gets full momentum. Weight decay is decoupled.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.SGDSM(model.parameters(), lr=1e-3, rank=8)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        *,
        weight_decay: float = 0.0,
        rank: int | float = 0.25,
        projection: str = "svd",
        update_gap: int = 200,
        on_refresh: str = "reset",
        max_step: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, rank=rank, projection=projection)
        own |= dict(update_gap=update_gap, on_refresh=on_refresh, max_step=max_step)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        return _uncorrected(group, role, step_size=None)


def _uncorrected(group: Group, role: str, step_size: str | None) -> RoleOptions:
    in_full = {} if role in MATRIX_AND_HEAD else {"projection": "whole", "subset": 1}
    return RoleOptions.of(
        group,
        stateful="sgdm",
        state_free="sgd",
        step_size=step_size,
        betas=(group["momentum"], 0.0),
        bias_correction=False,
        **in_full,
    )
