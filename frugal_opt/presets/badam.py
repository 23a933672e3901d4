"""BAdam (arXiv 2404.02827): block coordinate descent with Adam."""

from collections.abc import Iterable
from typing import Any, Unpack

from torch import Tensor, nn

from frugal_opt import freezing, wrappers
from frugal_opt.layout import Group
from frugal_opt.method import Method
from frugal_opt.optimizer import Params
from frugal_opt.options import CommonOptions
from frugal_opt.presets import Preset


class BAdam(Preset):
    """Trains one block with AdamW for `update_gap` steps, then frees its state and starts the next.

        U = adam(G) in the active block. Every other parameter stays as it is, with no weight decay.

    The blocks are the embeddings, each layer and the head, or the name prefixes in `blocks`. A parameter that is in
    no block, or whose role is in `exclude`, is never trained. `freeze_inactive` also saves the other blocks'
    gradients and their share of the backward pass. `master_weights` keeps the active block of a 16-bit model in
    float32.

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
        **common: Unpack[CommonOptions],
    ) -> None:
        self._set_up(
            params,
            common,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            update_gap=update_gap,
            block_order=block_order,
            on_refresh=on_refresh,
            blocks=blocks,
            exclude=exclude,
            freeze_inactive=freeze_inactive,
            master_weights=master_weights,
        )

    def _method(self, group: Group, role: str) -> Method:
        return Method.of(group, projection="layers")


def unfreeze(optimizer: Any) -> None:
    """Ends `BAdam(freeze_inactive=True)`: every parameter that it froze asks for gradients again.

    Where that optimizer is no longer at hand, pass the model.
    """
    if isinstance(optimizer, nn.Module):
        freezing.release_marked(optimizer.parameters())
        return
    groups = wrappers.unwrap(optimizer).param_groups
    freezing.release(groups)
    for group in groups:
        if "freeze_inactive" in group:
            group["freeze_inactive"] = False
