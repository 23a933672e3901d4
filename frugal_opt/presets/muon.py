"""Muon with its momentum in 4 bits, and LeanAdamW's rules for all that is no layer's matrix."""

import inspect
from typing import ClassVar

from torch import Tensor
from typing_extensions import Unpack

from frugal_opt.optimizer import Params
from frugal_opt.options import UNCOMPRESSED, CommonOptions, RoleOptions
from frugal_opt.presets.ends import WithLeanEnds
from frugal_opt.presets.lean import LeanAdamW
from frugal_opt.specs import Group
from frugal_opt.specs.allowed import NOT_NEGATIVE, Allowed, either, one_of
from frugal_opt.stepping import boost

_AUTOMATIC = {"update_rms": 0.25, "boost": boost.OF_TRAINED}
_OF_THE_ENDS = {
    name: option.default
    for name, option in inspect.signature(LeanAdamW).parameters.items()
    if option.kind is option.KEYWORD_ONLY and name not in ("embedding_lr_scale", "head_momentum")
}


class LeanMuon(WithLeanEnds):
    """Muon as a drop-in for `torch.optim.AdamW`, at AdamW's rate, in about half a byte of state a parameter.

        matrices            M = b1 M + (1 - b1) G
                            U = update_rms * sqrt(long side) * NewtonSchulz(b1 M + (1 - b1) G)
        embedding, head     as in LeanAdamW
        everything else     AdamW

    M is kept in `state_bits` bits and rounded stochastically. A fused matrix is orthogonalised in its parts. A weight
    whose gradient is zero takes no step, and a column of large inputs takes short ones for as long as they overshoot.
    With `betas=(0, b2)` no parameter has any momentum. A group with the key `use_muon=False` gets AdamW.

    Args:
        state_bits: `None` is not allowed here.
        update_rms: `"auto"` gives 0.25, and up to 5 times that early in fine-tuning. See docs/methods.md#the-boost.

    Example:
        >>> model = torch.nn.Linear(64, 64)
        >>> optimizer = frugal_opt.LeanMuon(model.parameters(), lr=1e-3)
        >>> model(torch.ones(64)).sum().backward()
        >>> optimizer.step()
    """

    _allowed: ClassVar[dict[str, Allowed]] = {
        "state_bits": one_of(4, 8, 32),
        "update_rms": either(NOT_NEGATIVE, one_of("auto")),
    }
    _group_keys = ("use_muon",)

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        state_bits: int = 4,
        update_rms: float | str = "auto",
        nesterov: bool = True,
        column_guard: bool = True,
        embedding_lr_scale: float | str = "auto",
        head_momentum: bool = False,
        **common: Unpack[CommonOptions],
    ) -> None:
        own: Group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        own |= dict(state_bits=state_bits, update_rms=update_rms, nesterov=nesterov, column_guard=column_guard)
        own |= dict(embedding_lr_scale=embedding_lr_scale, head_momentum=head_momentum)
        self._set_up(params, own, common)

    def _role(self, group: Group, position: int) -> str:
        return super()._role(group, position) if group.get("use_muon", True) else "dense"

    def _options_for(self, group: Group, role: str) -> RoleOptions:
        has_momentum = bool(group["betas"][0])
        if role == "matrix":
            rule: Group = {"projection": "whole", "stateful": "sgdm"} if has_momentum else {"projection": "empty"}
            rule |= _AUTOMATIC if group["update_rms"] == "auto" else {}
            return RoleOptions.of(
                group, state_free="sgd", bias_correction=False, orthogonalize=True, keeps_boost=True, **rule
            )
        if role != "dense":
            return self._options_for_end(group | _OF_THE_ENDS | UNCOMPRESSED, role, has_momentum)
        if has_momentum:
            return RoleOptions.adamw(group)
        return RoleOptions.adamw(group, projection="empty", state_free="sgd", step_size="average", subset=1)
