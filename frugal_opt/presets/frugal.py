"""FRUGAL (arXiv 2411.07837): a state-full rule in a moving subspace, and a state-free one outside it."""

from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from frugal_opt.optimizer import Params
from frugal_opt.options import CommonOptions, RoleOptions
from frugal_opt.presets import Preset
from frugal_opt.projections import LOW_RANK
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import OPTIONAL_RANK, Allowed, one_of


class Frugal(Preset):
    """Adam on a share of each step's gradient, and signSGD on the remainder.

        L = down(G)
        U = up(stateful(L)) + state_free_lr_scale * state_free(G - up(L))

    `density` is the state-full share: of the matrices with `projection="blocks"`, and otherwise of each matrix, where
    `rank` may take its place. Layer matrices are compressed. The rest gets AdamW.

    Args:
        projection: Also `"rows"`, `"coordinates"`, columns in turn (`"cycle"`) and whole matrices in turn
            (`"blocks"`).

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.Frugal(model.parameters(), lr=1e-3, projection="columns")
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    _allowed: ClassVar[dict[str, Allowed]] = {"projection": one_of("blocks", *LOW_RANK), "rank": OPTIONAL_RANK}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        density: float = 0.25,
        rank: int | float | None = None,
        projection: str = "blocks",
        update_gap: int = 200,
        on_refresh: str = "reset",
        block_order: str = "descending",
        stateful: str = "adam",
        state_free: str = "sign",
        state_free_lr_scale: float = 1.0,
        bias_correction: bool = True,
        max_step: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, density=density)
        own |= dict(rank=rank, projection=projection, update_gap=update_gap, on_refresh=on_refresh)
        own |= dict(block_order=block_order, stateful=stateful, state_free=state_free)
        own |= dict(state_free_lr_scale=state_free_lr_scale, bias_correction=bias_correction, max_step=max_step)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        return RoleOptions.of(group) if role == "matrix" else RoleOptions.adamw(group)
