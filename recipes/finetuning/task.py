"""All that is known of a run before any weights are loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from common.errors import InputError, explained
from corpus.tokenization import load_tokenizer
from frugal_opt.reports.estimate.config_checks import checked_fields

from .settings import Settings


@dataclass
class Task:
    tokenizer: Any
    config: Any
    train: Any = ()
    validation: Any = ()
    longest: int = 0  # tokens in an example
    digest: str = ""  # of the data, which a resumed run must find unchanged
    score: str = "perplexity"  # the one that the task is known by
    collator: Callable[..., Any] = transformers.default_data_collator
    compute_metrics: Callable[[Any], dict[str, float]] | None = None
    end_id: int | None = None  # for chats, the token that ends a reply
    control_ids: Sequence[int] = ()  # and all the control tokens that they hold
    is_older: bool = False  # than version 3 of the settings: its checkpoint has the parameters and schedule of then
    has_new_template: bool = False  # not the pretrained model's own

    @classmethod
    def of(cls, settings: Settings) -> "Task":
        """With no data yet."""
        name = settings.model_name
        # Loading even the tokenizer builds the config, however many layers it has.
        if (path := Path(name, "config.json")).is_file():
            with explained("Cannot use --model", kinds=ValueError):
                checked_fields(str(path))
        tokenizer = load_tokenizer(name, "--model")
        with explained(f"Cannot read the config of --model {name}"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if settings.generates and not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size"):
            raise InputError(f"--model {name} is an encoder, which sees the tokens that it should predict.")
        return cls(tokenizer, config)

    @property
    def limit(self) -> int:
        """The most tokens that the model takes."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None) or 0
        return min(positions if positions > 0 else 2**31, self.tokenizer.model_max_length)

    def count_in(self, length: int, place: str) -> None:
        if length > self.limit:
            remedy = f"Split it, choose another --model, or cut every example there with --seq-len {self.limit}."
            raise InputError(f"{place} has {length:,} tokens, and the model takes at most {self.limit:,}. {remedy}")
        self.longest = max(self.longest, length)
