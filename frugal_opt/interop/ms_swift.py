"""The plugin for ms-swift. Importing it lets `optimizer` name one of frugal_opt's classes. This imports swift."""

from typing import Any

from swift.callbacks import TrainerCallback, callbacks_map
from swift.optimizers import OptimizerCallback, optimizers_map

from frugal_opt.compat import wrappers
from frugal_opt.interop import by_name
from frugal_opt.interop.trainer import configure_trainer
from frugal_opt.presets import CLASSES

_CALLBACK = "frugal_opt"
_ONE_RATE = "Remove it: every module gets `learning_rate`."
# What only ms-swift's own optimizers read.
_UNUSED = {
    "aligner_lr": _ONE_RATE,
    "vit_lr": _ONE_RATE,
    "lorap_lr_ratio": "Remove it: both halves of an adapter get `learning_rate`.",
    "optim": "Remove it: `optimizer` names the class.",
    "optim_target_modules": "Remove it: the class finds each parameter's role by itself.",
    "use_galore": "Remove it, and write `optimizer: GaLore` with its options in `optim_args`.",
}


class _Optimizer(OptimizerCallback):
    """ms-swift makes this before Trainer's constructor has run, which is too early to configure it."""

    def __init__(self, args: Any, trainer: Any) -> None:
        super().__init__(args, trainer)
        if _CALLBACK not in args.callbacks:
            args.callbacks.append(_CALLBACK)


class _Configure(TrainerCallback):
    def on_init_end(self, args: Any, *rest: Any, **kwargs: Any) -> None:
        if wrappers.is_kind_of(self.trainer, "PPOTrainer"):
            raise ValueError("PPO trains in a loop of its own, which frugal_opt cannot set up. Use GRPO or DPO.")
        given = _settings(args, self.trainer.model)
        by_name.check_configuration(args.optimizer, args.optim_args, {key: _UNUSED[key] for key in given})
        configure_trainer(self.trainer, args.optimizer)


def _settings(args: Any, model: Any) -> list[str]:
    """The keys in `_UNUSED` that are set."""
    adapter = next(iter(getattr(model, "peft_config", {}).values()), None)
    values = {key: getattr(adapter if key == "lorap_lr_ratio" else args, key, None) for key in _UNUSED}
    if args.optim in ("adamw_torch", "adamw_torch_fused"):  # the defaults
        del values["optim"]
    return [key for key, value in values.items() if value is not None and value is not False]


callbacks_map[_CALLBACK] = _Configure
# A name that its table lacks is a bare KeyError. So it gets ours as `lean_adamw` too, and we answer for its own.
_SPELLINGS = {(name[:at] + "_" + name[at:]).lstrip("_") for name in CLASSES for at in range(len(name))}
optimizers_map.update(dict.fromkeys((*optimizers_map, *_SPELLINGS, *map(str.lower, _SPELLINGS)), _Optimizer))
