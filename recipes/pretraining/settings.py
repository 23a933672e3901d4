"""All that defines a pre-training run: each setting with its default and its flag, and what follows from them."""

from dataclasses import dataclass
from typing import Any

from common.flags import FRACTION, NOT_NEGATIVE, POSITIVE, setting
from common.optimizer_spec import parse_options, parse_spec
from common.run_folder import SETTINGS_VERSION
from common.settings import SharedSettings
from frugal_opt.interop.model_shapes import PRESETS

_HARDWARE = ("jobs", "device", "parallel", "cpu_offload", "grad_accumulation", "threads")
FREE_ON_RESUME = ("checkpoint_every", "cache_dir", *_HARDWARE)

_OPTIMIZERS = "AdamW or a class of frugal_opt, with its own options: AdamSNSM:rank=8,lr=3e-3. Several are compared"
_DATA = "a file, a folder, or a hub data set: c4, OWNER/NAME or hf:NAME (default: this Python's standard library)"
_ROUNDINGS, _STATE_DTYPES = ("auto", "stochastic", "kahan", "nearest"), ("float32", "bfloat16", "8bit")


@dataclass(frozen=True)
class Settings(SharedSettings):
    optimizer: tuple[str, ...] = setting(("LeanAdamW",), "optimizer", _OPTIMIZERS, action="extend")
    option: tuple[str, ...] = setting((), "optimizer", "for all: betas=0.9,0.95", action="extend", metavar="KEY=VALUE")
    lr: float = setting(2e-3, "optimizer", "peak learning rate", POSITIVE)
    backend: str = setting("auto", "optimizer", "backend of frugal_opt's optimizers: auto, torch, triton or cpu")

    model: str = setting("llama-tiny", "model", f"{', '.join(PRESETS)}, or a LLaMA config: file, folder or hub name")
    tokenizer: str | None = setting(None, "model", "a Hugging Face name or folder (default: train a BPE on the text)")
    vocab_size: int | None = setting(None, "model", "(default: --tokenizer's, or else the model's)", POSITIVE)
    data: str | None = setting(None, "data", _DATA, metavar="PATH")

    steps: int = setting(500, "training", "optimizer steps", POSITIVE)
    seq_len: int = setting(64, "training", "tokens in a sequence", POSITIVE)
    grad_accumulation: int = setting(1, "training", "passes that each rank splits a step into", POSITIVE)
    final_lr_ratio: float = setting(0.1, "training", "share of --lr at which the cosine decay ends", FRACTION)
    lr_cycle: int = setting(0, "training", "steps after which warm-up and decay begin again; 0: never", NOT_NEGATIVE)
    eval_every: int = setting(100, "training", "steps between validations; 0: first and last only", NOT_NEGATIVE)
    checkpoint_every: int = setting(100, "training", "steps between checkpoints; 0: only on stopping", NOT_NEGATIVE)

    rounding: str = setting("auto", "memory", "how a step is rounded into 16 bits", choices=_ROUNDINGS)
    state_dtype: str | None = setting(None, "memory", "(default: follows the weights)", choices=_STATE_DTYPES)
    backward_clip: str = setting("global", "memory", "the norm to clip by in backward", choices=("global", "tensor"))
    freeze_inactive: bool = setting(False, "memory", "BAdam computes gradients for its active block alone")
    master_weights: bool = setting(False, "memory", "BAdam trains the active block of a 16-bit model in float32")

    device: str | None = setting(None, "hardware", "cpu, cuda or cuda:N (default: cuda if there is one)")
    parallel: str | None = setting(None, "hardware", "under torchrun (default: ddp)", choices=("ddp", "fsdp"))
    cpu_offload: bool = setting(False, "hardware", "with --parallel fsdp, keep weights, gradients and state on the CPU")
    deterministic: bool = setting(False, "hardware", "use only deterministic GPU kernels, for bit-exact reruns")
    jobs: int | None = setting(None, "hardware", "compared runs at once (default: 1, or more if small)", POSITIVE)
    threads: int | None = setting(None, "hardware", "CPU threads of a run (default: the cores over --jobs)", POSITIVE)

    def given_options(self, spec: str) -> dict[str, Any]:
        """The options after the optimizer's name, over those of --option."""
        shared = {key: value for text in self.option for key, value in parse_options(text).items()}
        return shared | parse_spec(spec)[1]

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len


@dataclass(frozen=True)
class RunPlan:
    """The content of settings.json."""

    settings: Settings
    model_config: dict[str, Any]
    versions: dict[str, str]
    tokens: dict[str, str] | None = None  # the cache entry and the digest of its tokens, once there are any
    format_version: int = SETTINGS_VERSION
