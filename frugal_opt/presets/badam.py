"""BAdam (arXiv 2404.02827): block coordinate descent with Adam."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from typing_extensions import Unpack

from frugal_opt.compat import ddp, wrappers
from frugal_opt.layout.blocks import EVERY_BLOCK
from frugal_opt.optimizer import Params
from frugal_opt.options import CommonOptions, RoleOptions
from frugal_opt.presets import Preset
from frugal_opt.specs import Group
from frugal_opt.stepping import freezing


class BAdam(Preset):
    """Trains one block with AdamW for `update_gap` steps, then frees its state and starts the next.

        U = adam(G) in the active block. Every other parameter stays as it is, with no weight decay.

    The blocks are the embeddings, each layer and the head, or the name prefixes in `blocks`. A parameter that is in
    no block, or whose role is in `exclude`, is never trained. `freeze_inactive` also saves the other blocks'
    gradients and their share of the backward pass. `master_weights` keeps the active block of a 16-bit model in
    float32.

    Args:
        on_refresh: Here a block that leaves loses its moments in any case. `"keep"` and `"carry"` both keep those of
            whatever stays active.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.BAdam(model.parameters(), lr=1e-3)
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
        update_gap: int = 50,
        block_order: str = "descending",
        on_refresh: str = "reset",
        blocks: Iterable[str | Iterable[str]] | None = None,
        exclude: Iterable[str] = (),
        freeze_inactive: bool = False,
        master_weights: bool = False,
        max_step: float | None = None,
        always_train: Iterable[str] = (),
        update_ratio: float | None = None,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        own |= dict(update_gap=update_gap, block_order=block_order, on_refresh=on_refresh, blocks=blocks)
        own |= dict(exclude=exclude, freeze_inactive=freeze_inactive, master_weights=master_weights, max_step=max_step)
        own |= dict(always_train=always_train, update_ratio=update_ratio)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        if group["update_ratio"] is None:
            return RoleOptions.of(group, projection="layers")
        if role == "dense":
            return RoleOptions.of(group)
        if role in group["exclude"]:
            return RoleOptions.of(group, projection="empty")
        ratio = float(group["update_ratio"])
        # Moments that stayed in their place would serve other columns. And decay acts on the resting columns too.
        on_refresh = "reset" if group["on_refresh"] == "reset" else "carry"
        decay = ratio * group["weight_decay"]
        return RoleOptions.of(group, projection="cycle", rank=ratio, on_refresh=on_refresh, weight_decay=decay)

    def _group_of(self, module: nn.Module) -> Group:
        if self.defaults["freeze_inactive"] and ddp.wrappers_in(module):  # other wrappers show in their forward pass
            raise RuntimeError(freezing.NEEDS_ONE_RANK)
        return super()._group_of(module)

    def _role(self, group: Group, position: int) -> str:
        is_whole = group["update_ratio"] and group["param_blocks"][position] == EVERY_BLOCK
        return "dense" if is_whole else super()._role(group, position)


def unfreeze(optimizer: Any) -> None:
    """Ends `BAdam(freeze_inactive=True)`: every parameter that it froze asks for gradients again.

    Args:
        optimizer: That optimizer, or the model where the optimizer is no longer at hand.
    """
    if isinstance(optimizer, nn.Module):
        freezing.thaw_marked(optimizer.parameters())
        return
    groups = wrappers.unwrap(optimizer).param_groups
    freezing.thaw(groups)
    for group in groups:
        if "freeze_inactive" in group:
            group["freeze_inactive"] = False
    freezing.thaw_turned_off(groups)
