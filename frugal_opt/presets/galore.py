"""GaLore (arXiv 2403.03507): Adam in a low-rank subspace, with the remainder dropped."""

from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from frugal_opt.optimizer import Params
from frugal_opt.options import CommonOptions, RoleOptions
from frugal_opt.presets import Preset
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import OPTIONAL_RANK, Allowed

_SIDES = {"std": "short", "reverse_std": "long", "left": "left", "right": "right", "full": "both"}


class GaLore(Preset):
    """Adam on the projected gradient.

        U = scale * adam(G P) P^T

    `side` projects the short side, the long side or both. Layer matrices are compressed. The rest gets AdamW.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.GaLore(model.parameters(), lr=1e-3, rank=8)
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
        on_refresh: str = "keep",
        scale: float = 0.25,
        side: str = "short",
        bias_correction: bool = True,
        max_step: float | None = None,
        tucker: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, rank=rank)
        own |= dict(projection=projection, update_gap=update_gap, on_refresh=on_refresh, scale=scale, side=side)
        own |= dict(bias_correction=bias_correction, max_step=max_step, tucker=tucker)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        return RoleOptions.of(group) if role == "matrix" else RoleOptions.adamw(group)


class GaLoreAdamW(Preset):
    """`GaLore` under the names and defaults of the galore-torch package, so that only the import changes.

    The matrices of a group that has a `rank` are projected, whatever their role. Every other parameter gets Adam.
    As in that package, `eps` is added before the second moment's bias is corrected.

    Args:
        rank: With `None`, the group is not projected.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.GaLoreAdamW(model.parameters(), lr=1e-3, rank=8)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    _allowed: ClassVar[dict[str, Allowed]] = {"rank": OPTIONAL_RANK}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        *,
        rank: int | float | None = None,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: str = "std",
        tucker: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correct_bias=correct_bias, rank=rank)
        own |= dict(update_proj_gap=update_proj_gap, scale=scale, proj_type=proj_type, tucker=tucker)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        adam = {"bias_correction": group["correct_bias"], "eps_before_correction": True}
        if role == "dense" or group["rank"] is None:
            return RoleOptions.adamw(group, **adam)
        side = _SIDES[group["proj_type"]]
        return RoleOptions.of(
            group, projection="svd", side=side, update_gap=group["update_proj_gap"], on_refresh="keep", **adam
        )

    def _role(self, group: Group, position: int) -> str:
        role = super()._role(group, position)
        thin_matrix = role == "dense" and not group["role"] and len(group["param_shapes"][position]) > 1
        return "matrix" if thin_matrix and group["rank"] is not None else role
