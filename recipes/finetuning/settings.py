"""The settings of a fine-tuning run: each one's default, its allowed values and its command-line flag."""

import codecs
from dataclasses import dataclass

from common.errors import InputError, explained
from common.flags import NOT_NEGATIVE, POSITIVE, flag, setting
from common.settings import SharedSettings

from .glue import TASKS

LANGUAGE_MODELLING, CHAT = "causal-lm", "chat"
FREE_ON_RESUME = ("checkpoint_every", "eval_every", "report_to", "cache_dir", "device")

_TASKS = ("classification", "regression", LANGUAGE_MODELLING, CHAT, *TASKS)
_FOR_SOME_DATA = {
    **dict.fromkeys(("validation", "encoding"), ("labelled files", "chats")),
    **dict.fromkeys(("text_column", "label_column"), ("labelled files",)),
    **dict.fromkeys(("chat_template", "skip_invalid"), ("chats",)),
    **dict.fromkeys(("text_field", "data_config"), (LANGUAGE_MODELLING,)),
    "labels": ("labelled files", "GLUE from the hub"),
}
_DEFAULT_MODELS = {LANGUAGE_MODELLING: "distilbert/distilgpt2", CHAT: "HuggingFaceTB/SmolLM2-135M-Instruct"}


@dataclass(frozen=True)
class Settings(SharedSettings):
    task: str = setting("classification", "task", "chats are recognised without it", choices=_TASKS, type=str.lower)
    model: str | None = setting(None, "task", "a hub name or folder (default: DistilBERT, DistilGPT2 or SmolLM2)")
    chat_template: str | None = setting(None, "task", "a Jinja file, or a model to take it from (default: --model's)")

    data: str | None = setting(None, "data", "a file or folder of JSON, Parquet, CSV, TSV or text", metavar="PATH")
    validation: tuple[str, ...] = setting((), "data", "(default: found by name, or a tenth held out)", metavar="FILE")
    text_column: tuple[str, ...] = setting((), "data", "one, or two for a pair: names, or numbers with no header")
    label_column: str | None = setting(None, "data", "the label's column, likewise (default: found by name)")
    labels: tuple[str, ...] = setting((), "data", "all, in the order of the outputs (default: those in training)")
    ignore_fields: tuple[str, ...] = setting((), "data", "fields that the model need not see; '*': all unknown ones")
    skip_invalid: bool = setting(False, "data", "leave out the chats that would stop the run, and count them")
    encoding: str | None = setting(None, "data", "of files that are not Unicode, such as cp1252")

    optimizer: str = setting("LeanAdamW", "optimizer", "AdamW or a class of frugal_opt, with options: AdamSNSM:rank=8")
    lr: float = setting(5e-5, "optimizer", "peak learning rate", POSITIVE)
    lora_rank: int = setting(0, "optimizer", "train LoRA adapters of this rank; 0: every weight", NOT_NEGATIVE)
    freeze: tuple[str, ...] = setting((), "optimizer", "parts of parameters' names not to train: embeddings layer.0")

    epochs: float = setting(1.0, "training", "times through the data", POSITIVE)
    steps: int = setting(0, "training", "optimizer steps, in place of --epochs", NOT_NEGATIVE)
    seq_len: int | None = setting(None, "training", "cut examples at this many tokens (default: cut nothing)", POSITIVE)
    grad_accumulation: int | None = setting(None, "training", "passes in a step (default: as few as fit)", POSITIVE)
    eval_every: int | None = setting(None, "training", "steps between validations (default: a fifth)", NOT_NEGATIVE)
    checkpoint_every: int = setting(500, "training", "steps between checkpoints; 0: only on stopping", NOT_NEGATIVE)
    report_to: tuple[str, ...] = setting((), "training", "loggers that Trainer knows, such as tensorboard and wandb")
    pack_weights: bool = setting(False, "memory", "keep the matrices in a byte and a half a weight")
    device: str | None = setting(None, "hardware", "(default: cuda if there is one)", choices=("cpu", "cuda"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_precision()
        if self.pack_weights and (self.lora_rank or self.optimizer.partition(":")[0].strip().lower() == "adamw"):
            raise InputError("AdamW and --lora-rank cannot train packed weights. Add --no-pack-weights.")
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
                raise InputError(f"{flag(name)} is only for {' and '.join(kinds)}, and not for {data}. Check --task.")
        with explained("Cannot use --encoding", "Excel on Windows often writes cp1252.", LookupError):
            codecs.lookup(self.encoding or "utf-8")

    @property
    def is_regression(self) -> bool:
        return self.task in ("regression", "stsb")

    @property
    def generates(self) -> bool:
        return self.task in (CHAT, LANGUAGE_MODELLING)

    @property
    def model_name(self) -> str:
        return self.model or _DEFAULT_MODELS.get(self.task, "distilbert/distilbert-base-uncased")
