"""Every setting of a run: its default, its allowed values and its command-line flag."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.flags import FRACTION, NOT_NEGATIVE, POSITIVE, SEED, check_values, setting
from common.optimizer_spec import parse_options, parse_spec
from common.paths import token_cache_folder
from frugal_opt.interop.model_shapes import PRESETS


@dataclass(frozen=True)
class Settings:
    """One field for each flag. None stands for a default that depends on the machine, the model or the tokenizer."""

    optimizer: tuple[str, ...] = setting(
        ("LeanAdamW",),
        "optimizer",
        "AdamW or a class of frugal_opt, with its own options after a colon: AdamSNSM:rank=8,lr=3e-3. "
        "Several are compared on the same batches",
        nargs="+",
        action="extend",
        metavar="NAME[:KEY=VALUE,...]",
    )
    option: tuple[str, ...] = setting(
        (), "optimizer", "options for every optimizer: betas=0.9,0.95", nargs="+", action="extend", metavar="KEY=VALUE"
    )
    lr: float = setting(2e-3, "optimizer", "peak learning rate", POSITIVE)
    weight_decay: float = setting(0.0, "optimizer", "decoupled weight decay", NOT_NEGATIVE)
    backend: str = setting("auto", "optimizer", "backend of frugal_opt's optimizers: auto, torch, triton or cpu")

    model: str = setting("llama-tiny", "model", f"{', '.join(PRESETS)}, or a LLaMA config: file, folder or hub name")
    tokenizer: str | None = setting(
        None, "model", "a Hugging Face tokenizer by name or folder (default: train a BPE on the corpus)", metavar="NAME"
    )
    vocab_size: int | None = setting(
        None, "model", "vocabulary size (default: --tokenizer's, or else the model's)", POSITIVE, type=int
    )

    data: str | None = setting(
        None,
        "data",
        "a file or folder of text, JSON Lines or Parquet, or a hub data set: c4, OWNER/NAME or hf:NAME "
        "(default: this Python's standard library)",
        metavar="PATH",
    )
    data_config: str | None = setting(None, "data", "configuration of a hub data set (C4: en)", metavar="NAME")
    text_field: str = setting("text", "data", "the field or column that holds the text", metavar="NAME")
    cache_dir: str | None = setting(
        None, "data", "where tokens are kept (default: ~/.cache/frugal_opt/tokens)", metavar="DIR"
    )

    steps: int = setting(500, "training", "optimizer steps", POSITIVE)
    batch_size: int = setting(32, "training", "sequences in one optimizer step, over all ranks", POSITIVE)
    seq_len: int = setting(64, "training", "tokens in a sequence", POSITIVE)
    grad_accumulation: int = setting(1, "training", "passes that each rank splits a step into", POSITIVE)
    warmup_ratio: float = setting(0.1, "training", "share of the steps that warm up", FRACTION)
    final_lr_ratio: float = setting(0.1, "training", "share of --lr at which the cosine decay ends", FRACTION)
    lr_cycle: int = setting(0, "training", "steps after which warm-up and decay begin again; 0: never", NOT_NEGATIVE)
    clip: float = setting(1.0, "training", "largest global gradient norm; 0 turns clipping off", NOT_NEGATIVE)
    seed: int = setting(0, "training", "seed of the weights, the batches and the optimizer", SEED)
    eval_every: int = setting(100, "training", "steps between validations; 0: first and last only", NOT_NEGATIVE)
    eval_tokens: int = setting(32_768, "training", "most tokens in a validation", POSITIVE)
    checkpoint_every: int = setting(100, "training", "steps between checkpoints; 0: only on stopping", NOT_NEGATIVE)

    weights_dtype: str = setting(
        "float32", "memory", "dtype of the weights and their gradients", choices=("float32", "bfloat16", "float16")
    )
    rounding: str = setting(
        "auto", "memory", "how a step is rounded into 16 bits", choices=("auto", "stochastic", "kahan", "nearest")
    )
    state_dtype: str | None = setting(
        None, "memory", "dtype of the state (default: follows the weights)", choices=("float32", "bfloat16", "8bit")
    )
    step_in_backward: bool = setting(False, "memory", "update each parameter as its gradient arrives, and free that")
    micro_steps: bool = setting(False, "memory", "step in backward in each pass, and accumulate no gradient")
    backward_clip: str = setting(
        "global",
        "memory",
        "with --step-in-backward, clip by the last step's global norm, or each tensor by its own",
        choices=("global", "tensor"),
    )
    chunked_loss: bool = setting(False, "memory", "compute head and loss in pieces, so the whole logits never exist")
    freeze_inactive: bool = setting(False, "memory", "BAdam computes gradients for its active block alone")
    master_weights: bool = setting(False, "memory", "BAdam trains the active block of a 16-bit model in float32")

    device: str | None = setting(None, "hardware", "cpu, cuda or cuda:N (default: cuda if there is one)")
    parallel: str | None = setting(
        None, "hardware", "under torchrun, replicate the model or shard it (default: ddp)", choices=("ddp", "fsdp")
    )
    cpu_offload: bool = setting(False, "hardware", "with --parallel fsdp, keep weights, gradients and state on the CPU")
    mixed_precision: str = setting(
        "no", "hardware", "compute in this dtype over float32 weights", choices=("no", "bfloat16", "float16")
    )
    activation_checkpointing: bool = setting(False, "hardware", "recompute activations in the backward pass")
    deterministic: bool = setting(False, "hardware", "use only deterministic GPU kernels, for bit-exact reruns")
    jobs: int | None = setting(
        None,
        "hardware",
        "compared runs that train at once (default: one for each core with a small model on a CPU, or else 1)",
        POSITIVE,
        type=int,
    )
    threads: int | None = setting(
        None, "hardware", "CPU threads of a run (default: the cores over --jobs)", POSITIVE, type=int
    )

    def __post_init__(self) -> None:
        check_values(self)
        if self.micro_steps:
            object.__setattr__(self, "step_in_backward", True)

    def given_options(self, spec: str) -> dict[str, Any]:
        """The options after the optimizer's name, over those of --option."""
        shared = {key: value for text in self.option for key, value in parse_options(text).items()}
        return shared | parse_spec(spec)[1]

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def scales_loss(self) -> bool:
        return "float16" in (self.mixed_precision, self.weights_dtype)

    @property
    def cache(self) -> Path:
        return token_cache_folder(self.cache_dir)


# A resumed run may change these. The first three do not touch the result, and the others fit it to other hardware.
FREE_ON_RESUME = (
    "checkpoint_every",
    "cache_dir",
    "jobs",
    "device",
    "parallel",
    "cpu_offload",
    "grad_accumulation",
    "threads",
)
