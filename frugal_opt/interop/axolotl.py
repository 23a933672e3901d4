"""The plugin for Axolotl: `plugins: [frugal_opt.interop.axolotl.Plugin]`. This imports axolotl."""

from typing import Any

from axolotl.integrations.base import BasePlugin

from frugal_opt.interop import by_name
from frugal_opt.interop.trainer import configure_trainer

_EMBEDDING = "Remove it. LeanAdamW and LeanMuon take a ratio as embedding_lr_scale in `optim_args`."
# What only Axolotl's own optimizers read.
_UNUSED = {
    "embedding_lr": _EMBEDDING,
    "embedding_lr_scale": _EMBEDDING,
    "loraplus_lr_ratio": "Remove it: both halves of an adapter get `learning_rate`.",
    "lr_groups": "Remove it: every module gets `learning_rate`.",
    "optim_target_modules": "Remove it: the class finds each parameter's role by itself.",
    "relora": "Remove it: ReLoRA resets only AdamW's kind of state.",
}


class Plugin(BasePlugin):
    """Lets `optimizer` name one of frugal_opt's classes, with its options and `step_in_backward` in `optim_args`."""

    def register(self, cfg: dict[str, Any]) -> None:
        """Finds mistakes before the model and the data are loaded."""
        written = cfg.get("optim_args")
        if isinstance(written, dict):  # Axolotl hands it to Trainer in this form
            written = ",".join(f"{key}={value}" for key, value in written.items())
        unused = {key: way for key, way in _UNUSED.items() if cfg.get(key)}
        by_name.check_configuration(cfg.get("optimizer"), written, unused)

    def get_training_args(self, cfg: Any) -> dict[str, str]:
        """TrainingArguments would refuse our name. The optimizer named here is never built."""
        return {"optim": "adamw_torch"}

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        configure_trainer(trainer, cfg.optimizer)
