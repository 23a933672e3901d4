"""The models and the optimizers that are measured."""

import importlib
from typing import Any, NamedTuple

from torch import nn

import frugal_opt
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.reports.estimate.workload import Workload

# Three steps with this gap are the first subspace, an ordinary step and a refresh.
STEPS, UPDATE_GAP = 3, 2


def llama(width: int, mlp: int, layers: int, vocabulary: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": width // 64}


MODELS = {
    "19m": llama(512, 1376, 4, 6_656),
    "194m": llama(768, 2048, 24, 16_000),
    "llama-350m": PRESETS["llama-350m"],
    # With the chunked loss, a piece of logits sets the first one's peak, and the head's gradient the second's.
    "68m-128k": llama(256, 896, 2, 128_256),
    "346m-128k": llama(1280, 2560, 1, 128_256),
}
DEFAULT_MODELS = ["19m", "194m"]
LARGE_VOCABULARIES = ["68m-128k", "346m-128k"]


class Setting(NamedTuple):
    optimizer: str
    dtype: str = "bfloat16"
    state_dtype: str | None = None
    step_in_backward: bool = False
    package: str = "frugal_opt"
    default_allocator: bool = False
    whole_products: bool = False  # even on a CPU that first makes a bfloat16 product in float32
    seq_len: int = 16
    activation_checkpointing: bool = False
    chunked_loss: bool = False
    micro_batches: int = 1

    def workload(self, device: str) -> Workload:
        shared = {name: value for name, value in self._asdict().items() if name in Workload._fields}
        return Workload(**shared, grad_accumulation=self.micro_batches, device=device)


_OPTIMIZERS = {
    "AdamW-mixed": Setting("AdamW", "mixed", package="torch"),
    "AdamW": Setting("AdamW", package="torch"),
    "Adafactor": Setting("Adafactor", package="torch"),
    "bitsandbytes-8bit": Setting("AdamW8bit", package="bitsandbytes"),
    "galore-torch": Setting("GaLoreAdamW", package="galore_torch"),
    "AdamSN": Setting("AdamSN"),
    "GaLore": Setting("GaLore"),
    "GaLore-8bit": Setting("GaLore", state_dtype="8bit"),
    "Frugal": Setting("Frugal"),
    "AdamSNSM": Setting("AdamSNSM"),
    "BAdam": Setting("BAdam"),
    "LeanAdamW": Setting("LeanAdamW"),
    "LeanAdamW-backward": Setting("LeanAdamW", step_in_backward=True),
    "LeanAdamW-backward-default-allocator": Setting("LeanAdamW", step_in_backward=True, default_allocator=True),
    "LeanAdamW-backward-untuned": Setting(
        "LeanAdamW", step_in_backward=True, default_allocator=True, whole_products=True
    ),
}

_FINE_TUNING = Setting("LeanAdamW", step_in_backward=True, seq_len=256, activation_checkpointing=True)
_LOSSES = {
    "whole-loss": _FINE_TUNING,
    "chunked-loss": _FINE_TUNING._replace(chunked_loss=True),
    "chunked-loss-2-passes": _FINE_TUNING._replace(chunked_loss=True, micro_batches=2),
}
SETTINGS = _OPTIMIZERS | _LOSSES


def settings_for(model: str) -> list[str]:
    return list(_LOSSES if model in LARGE_VOCABULARIES else _OPTIMIZERS)


def is_projected(name: str) -> bool:
    """The layers' matrices, as galore-torch's users select them."""
    return name.endswith("_proj.weight")


def galore_rank(model: nn.Module) -> int:
    """A quarter of the width, which is what `frugal_opt.GaLore` takes by default."""
    return next(model.parameters()).shape[1] // 4


def build_optimizer(setting: Setting, model: nn.Module) -> Any:
    package = importlib.import_module(setting.package)
    if setting.package in ("torch", "bitsandbytes"):
        return getattr(package.optim, setting.optimizer)(model.parameters())
    if setting.package == "galore_torch":
        named = list(model.named_parameters())
        low_rank = {"rank": galore_rank(model), "update_proj_gap": UPDATE_GAP, "scale": 0.25, "proj_type": "std"}
        groups = [
            {"params": [param for name, param in named if not is_projected(name)]},
            {"params": [param for name, param in named if is_projected(name)], **low_rank},
        ]
        return package.GaLoreAdamW(groups, no_deprecation_warning=True)

    gap = {} if setting.optimizer == "AdamSN" else {"update_gap": UPDATE_GAP}
    optimizer = getattr(frugal_opt, setting.optimizer)(model, state_dtype=setting.state_dtype, **gap)
    if setting.step_in_backward:
        frugal_opt.step_in_backward(optimizer, micro_batches=setting.micro_batches)
    return optimizer
