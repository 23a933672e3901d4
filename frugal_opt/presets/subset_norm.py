"""Subset-Norm (arXiv 2411.07120): each subset of a matrix shares one second moment."""

from torch import Tensor
from typing_extensions import Unpack

from frugal_opt.optimizer import Params
from frugal_opt.options import CommonOptions, RoleOptions
from frugal_opt.presets import MATRIX_AND_HEAD, Preset
from frugal_opt.specs import Group


class AdamSN(Preset):
    """Adam with one second moment a subset, which halves its state.

        M = b1 M + (1 - b1) G
        v = b2 v + (1 - b2) mean(G ** 2 over the subset)
        U = M / (sqrt(v) + eps)                  M and v bias-corrected

    Layer matrices and the head are compressed. The rest gets AdamW. `state_bits` keeps M in 4 or 8 bits.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.AdamSN(model.parameters(), lr=1e-3)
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
        subset: str | int = "auto",
        subset_reduction: str = "mean",
        bias_correction: bool = True,
        column_guard: bool = False,
        subset_guard: bool = False,
        max_step: float | None = None,
        state_bits: int | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, subset=subset)
        own |= dict(subset_reduction=subset_reduction, bias_correction=bias_correction, column_guard=column_guard)
        own |= dict(subset_guard=subset_guard, max_step=max_step, state_bits=state_bits)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        if role not in MATRIX_AND_HEAD:
            return RoleOptions.adamw(group)
        return RoleOptions.of(group, projection="whole", stateful="sgdm", step_size="average")


class RMSPropSN(Preset):
    """RMSProp with one second moment a subset: almost no state.

        v = alpha v + (1 - alpha) mean(G ** 2 over the subset)
        U = G / (sqrt(v) + eps)

    Layer matrices and the head are compressed. The rest gets one subset per coordinate. Weight decay is decoupled.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.RMSPropSN(model.parameters(), lr=1e-3)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        alpha: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        subset: str | int = "auto",
        subset_reduction: str = "mean",
        column_guard: bool = False,
        subset_guard: bool = False,
        max_step: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, subset=subset)
        own |= dict(subset_reduction=subset_reduction, column_guard=column_guard, subset_guard=subset_guard)
        own |= dict(max_step=max_step)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        return RoleOptions.of(
            group,
            projection="empty",
            state_free="sgd",
            step_size="average",
            subset=group["subset"] if role in MATRIX_AND_HEAD else 1,
            betas=(0.0, group["alpha"]),
            bias_correction=False,
        )


class AdaGradSN(Preset):
    """AdaGrad with one running sum a subset. With `subset="tensor"` it is AdaGrad-Norm.

        v = v + mean(G ** 2 over the subset)
        U = G / (sqrt(v) + eps)

    Layer matrices and the head are compressed. The rest gets one subset per coordinate. Weight decay is decoupled.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.AdaGradSN(model.parameters(), lr=1e-3)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        subset: str | int = "auto",
        subset_reduction: str = "mean",
        column_guard: bool = False,
        max_step: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, eps=eps, weight_decay=weight_decay, subset=subset, subset_reduction=subset_reduction)
        own |= dict(column_guard=column_guard, max_step=max_step)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        subset = group["subset"] if role in MATRIX_AND_HEAD else 1
        return RoleOptions.of(group, projection="empty", state_free="sgd", step_size="sum", subset=subset)
