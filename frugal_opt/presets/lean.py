"""The recommended mix."""

from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from frugal_opt.optimizer import Params
from frugal_opt.options import CommonOptions, RoleOptions
from frugal_opt.presets.ends import PARTS, WithLeanEnds
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import Allowed, one_of


class LeanAdamW(WithLeanEnds):
    """A drop-in for `torch.optim.AdamW` with about a twentieth of its state.

        matrices            U = (scale * M P^T + R) / (sqrt(v) + eps)
        head                U = (scale / 2 * M P^T + boost * R) / (sqrt(v) + eps)
        embedding           U = boost * G / (sqrt(v) + eps)
        everything else     AdamW

    This is `AdamSNSM` with Nesterov's M and one v a row, in a small subspace of the inputs that follows the gradient.
    Columns whose gradients stand out are scaled to the others' size first. A weight whose gradient is zero takes no
    step, and none moves more than `max_step` times lr, or 7.5 times that in an embedding or head. The boost is
    `embedding_lr_scale`. With "auto" it is 1, except early on in a language model's table that starts as noise and has
    the layers' rate. With no head, as where the two are tied, the embeddings take the head's rule.

    Args:
        side: Only `"input"` and `"short"` are allowed here.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.LeanAdamW(model.parameters(), lr=1e-3)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    _allowed: ClassVar[dict[str, Allowed]] = {"side": one_of("input", "short")}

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
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, rank=rank)
        own |= dict(projection=projection, update_gap=update_gap, on_refresh=on_refresh, scale=scale, subset=subset)
        own |= dict(subset_reduction=subset_reduction, bias_correction=bias_correction)
        own |= dict(embedding_lr_scale=embedding_lr_scale, head_momentum=head_momentum, side=side, nesterov=nesterov)
        own |= dict(column_guard=column_guard, subset_guard=subset_guard, max_step=max_step)
        self._set_up(params, own, common)

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        if role == "dense":
            return RoleOptions.adamw(group)
        return RoleOptions.of(group, **PARTS) if role == "matrix" else self._options_for_end(group, role)
