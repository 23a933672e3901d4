"""Every setting of a fine-tuning run: its default, its allowed values and its command-line flag."""

import codecs
from dataclasses import dataclass

from common.errors import InputError
from common.flags import FRACTION, NOT_NEGATIVE, POSITIVE, SEED, check_values, flag, setting

from .glue import TASKS

LANGUAGE_MODELLING = "causal-lm"
CHAT = "chat"
FREE_ON_RESUME = ("checkpoint_every", "eval_every", "report_to", "cache_dir", "device")

_HALVES = ("bfloat16", "float16")
_FOR_SOME_DATA = {
    **dict.fromkeys(("validation", "encoding", "ignore_fields"), ("labelled files", "chats")),
    **dict.fromkeys(("text_column", "label_column"), ("labelled files",)),
    **dict.fromkeys(("chat_template", "skip_invalid"), ("chats",)),
    **dict.fromkeys(("text_field", "data_config"), (LANGUAGE_MODELLING,)),
    "labels": ("labelled files", "GLUE from the hub"),
}
_DEFAULT_MODELS = {LANGUAGE_MODELLING: "distilbert/distilgpt2", CHAT: "HuggingFaceTB/SmolLM2-135M-Instruct"}


@dataclass(frozen=True)
class Settings:
    task: str = setting(
        "classification",
        "task",
        "what to learn. Chats are recognised without it. A GLUE task sets columns and score, and needs no --data",
        choices=("classification", "regression", LANGUAGE_MODELLING, CHAT, *TASKS),
        type=str.lower,
    )
    model: str | None = setting(
        None, "task", "a hub name or folder (default: DistilBERT, DistilGPT2 or SmolLM2, by task)", metavar="NAME"
    )
    chat_template: str | None = setting(
        None, "task", "a Jinja file, or a model to take it from (default: --model's own)", metavar="NAME"
    )

    data: str | None = setting(
        None,
        "data",
        "a file or folder of CSV, TSV, JSON Lines or Parquet. For causal-lm, what pretrain_llama.py takes",
        metavar="PATH",
    )
    validation: tuple[str, ...] = setting(
        (), "data", "files to validate on (default: found by name, or a tenth held out)", nargs="+", metavar="FILE"
    )
    text_column: tuple[str, ...] = setting(
        (),
        "data",
        "the text's column, or two for a pair: names, or numbers from 1 if there is no header (default: by name)",
        nargs="+",
        metavar="COLUMN",
    )
    label_column: str | None = setting(None, "data", "the label's column, likewise", metavar="COLUMN")
    labels: tuple[str, ...] = setting(
        (), "data", "every label, in the order of the outputs (default: those in training)", nargs="+", metavar="LABEL"
    )
    ignore_fields: tuple[str, ...] = setting(
        (), "data", "fields that the model need not see; '*': all that are not known", nargs="+", metavar="NAME"
    )
    skip_invalid: bool = setting(False, "data", "leave out the chats that would stop the run, and count them")
    encoding: str | None = setting(None, "data", "of files that are not Unicode, such as cp1252", metavar="NAME")
    text_field: str = setting("text", "data", "for causal-lm, the field that holds the text", metavar="NAME")
    data_config: str | None = setting(None, "data", "for causal-lm, a hub data set's configuration", metavar="NAME")
    cache_dir: str | None = setting(None, "data", "for causal-lm, where tokens are kept", metavar="DIR")

    optimizer: str = setting(
        "LeanAdamW",
        "optimizer",
        "AdamW or a class of frugal_opt, with its options after a colon: AdamSNSM:rank=8",
        metavar="NAME[:KEY=VALUE,...]",
    )
    lr: float = setting(5e-5, "optimizer", "peak learning rate", POSITIVE)
    weight_decay: float = setting(0.0, "optimizer", "decoupled weight decay, except on biases and norms", NOT_NEGATIVE)
    lora_rank: int = setting(0, "optimizer", "train LoRA adapters of this rank; 0: every weight", NOT_NEGATIVE)
    freeze: tuple[str, ...] = setting(
        (), "optimizer", "parts of the names of parameters not to train: embeddings layer.0", nargs="+", metavar="NAME"
    )

    epochs: float = setting(1.0, "training", "passes over the data", POSITIVE)
    steps: int = setting(0, "training", "optimizer steps, in place of --epochs", NOT_NEGATIVE)
    batch_size: int = setting(32, "training", "examples in one optimizer step", POSITIVE)
    seq_len: int | None = setting(
        None, "training", "cut examples at this many tokens (default: cut nothing)", POSITIVE, type=int
    )
    grad_accumulation: int | None = setting(
        None, "training", "passes that a step is split into (default: as few as fit)", POSITIVE, type=int
    )
    warmup_ratio: float = setting(0.1, "training", "share of the steps that warm up, before a linear decay", FRACTION)
    clip: float = setting(1.0, "training", "largest global gradient norm; 0 turns clipping off", NOT_NEGATIVE)
    seed: int = setting(0, "training", "seed of new weights, the examples' order, dropout and the optimizer", SEED)
    eval_tokens: int = setting(32_768, "training", "for causal-lm and chats, the tokens in a validation", POSITIVE)
    eval_every: int | None = setting(
        None, "training", "steps between validations; 0: first and last (default: five a run)", NOT_NEGATIVE, type=int
    )
    report_to: tuple[str, ...] = setting((), "training", "Trainer's loggers: tensorboard wandb", nargs="+")
    checkpoint_every: int = setting(500, "training", "steps between checkpoints; 0: only on stopping", NOT_NEGATIVE)

    device: str | None = setting(None, "hardware", "(default: cuda if there is one)", choices=("cpu", "cuda"))
    weights_dtype: str = setting("float32", "hardware", "of weights and gradients", choices=("float32", *_HALVES))
    mixed_precision: str = setting("no", "hardware", "compute in this over float32 weights", choices=("no", *_HALVES))
    step_in_backward: bool = setting(False, "hardware", "update each parameter as its gradient arrives, and free that")
    micro_steps: bool = setting(False, "hardware", "step in backward in each pass, as --step-in-backward does")
    activation_checkpointing: bool = setting(False, "hardware", "recompute activations in the backward pass")
    chunked_loss: bool = setting(False, "hardware", "compute a language model's loss in pieces, to hold no logits")

    def __post_init__(self) -> None:
        check_values(self)
        if self.weights_dtype != "float32" and self.mixed_precision not in ("no", self.weights_dtype):
            raise InputError(f"{self.weights_dtype} weights cannot go with --mixed-precision {self.mixed_precision}.")
        if self.micro_steps:
            object.__setattr__(self, "step_in_backward", True)
        if self.model == "":
            raise InputError("Name the pretrained model with --model: a hub name or a folder.")
        if self.data is None and self.task not in TASKS:
            raise InputError(f"--task {self.task} needs --data. Only a GLUE task, such as --task cola, does not.")
        if len(self.text_column) > 2:
            raise InputError(f"--text-column takes one column or two, not {len(self.text_column)}.")
        if self.labels and self.is_regression:
            raise InputError(f"--labels has no meaning with --task {self.task}. Leave it out.")
        labelled = "labelled files" if self.data else "GLUE from the hub"
        data = {CHAT: "chats", LANGUAGE_MODELLING: LANGUAGE_MODELLING}.get(self.task, labelled)
        for name, kinds in _FOR_SOME_DATA.items():
            if getattr(self, name) != getattr(Settings, name) and data not in kinds:
                problem = f"{flag(name)} is only for {' and '.join(kinds)}, and not for {data}"
                raise InputError(f"{problem}. Leave it out, or change --task.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown. Excel on Windows often writes cp1252.") from None

    @property
    def is_regression(self) -> bool:
        return self.task in ("regression", "stsb")

    @property
    def generates(self) -> bool:
        return self.task in (CHAT, LANGUAGE_MODELLING)

    @property
    def scales_loss(self) -> bool:
        return "float16" in (self.mixed_precision, self.weights_dtype)

    @property
    def model_name(self) -> str:
        return self.model or _DEFAULT_MODELS.get(self.task, "distilbert/distilbert-base-uncased")
