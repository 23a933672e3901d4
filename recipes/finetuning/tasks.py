"""What a task hands to Trainer: a model, two data sets and a way to score."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import transformers

from common.errors import InputError
from common.paths import token_cache_folder
from corpus.batches import validation_batches
from corpus.readers import SUPPORTED, MissingField
from corpus.sources import Source, open_source
from corpus.token_cache import Corpus, tokenize_once

from . import chat_data, glue, scores
from .chats import FORMS
from .encoding import encode
from .examples import load_examples
from .labels import check_numbers, class_names, label_name, number_of
from .models import check_length, in_the_models_order, load_language_model, load_model, load_tokenizer
from .settings import CHAT, LANGUAGE_MODELLING, Settings
from .tables import Example, kind_of


@dataclass
class Task:
    model: Any
    tokenizer: Any
    train: Any
    validation: Any
    collator: Callable[..., Any]
    score: str  # the one that the task is known by
    digest: str  # of the data, which a resumed run must find unchanged
    compute_metrics: Callable[[Any], dict[str, float]] | None = None

    def __post_init__(self) -> None:
        self.use_cache = getattr(self.model.config, "use_cache", None)  # Trainer turns it off in the model's config


def open_task(settings: Settings, began: datetime | None = None) -> Task:
    """Checks the data before it loads any weights. `began` is the time that a chat template sees."""
    if settings.task == CHAT:
        return _chatting(settings, began or datetime.now())
    return _language_modelling(settings) if settings.task == LANGUAGE_MODELLING else _labelled(settings)


def _chatting(settings: Settings, began: datetime) -> Task:
    chats = chat_data.read_all(settings)
    tokenizer = load_tokenizer(settings)
    data = chat_data.encode_all(*chats, chat_data.open_template(tokenizer, settings, began), settings)
    model = load_language_model(settings)
    check_length(model, tokenizer, max(len(row["input_ids"]) for row in data.train + data.validation), settings)
    chat_data.stop_generating_at(model, data.end_id)
    return Task(model, tokenizer, data.train, data.validation, chat_data.padded, "perplexity", data.digest)


def _labelled(settings: Settings) -> Task:
    splits = load_examples(settings)
    if settings.is_regression:
        check_numbers(splits.train, splits.validation, settings)
    names = ["value"] if settings.is_regression else class_names(splits.train, splits.validation, settings)
    print(f"Data: {splits.description}. {len(splits.train):,} training and {len(splits.validation):,} validation rows.")
    *texts, label = splits.train[0].columns
    print(f"Columns: {' and '.join(map(repr, texts))} for the text, {label!r} for the label")
    if not settings.is_regression:
        counts = Counter(label_name(example.label) for example in splits.train)
        print("Labels:", ", ".join(f"{name!r} ({counts[name]:,})" for name in names[:20]), flush=True)

    tokenizer = load_tokenizer(settings)
    if tokenizer.pad_token is None:  # as in models that generate text
        tokenizer.pad_token = tokenizer.eos_token
    model = load_model(
        transformers.AutoModelForSequenceClassification,
        settings,
        num_labels=len(names),
        problem_type="regression" if settings.is_regression else "single_label_classification",
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,  # a head for another number of labels is replaced
    )
    names = names if settings.labels else in_the_models_order(names, model.config)
    ids = {name: number for number, name in enumerate(names)}
    model.config.id2label, model.config.label2id = dict(enumerate(names)), ids
    train, validation = (_encoded(examples, ids, tokenizer, settings) for examples in (splits.train, splits.validation))
    check_length(model, tokenizer, max(len(row["input_ids"]) for row in train + validation), settings)

    def compute_metrics(result: Any) -> dict[str, float]:
        outputs = result.predictions[0] if isinstance(result.predictions, tuple) else result.predictions
        score = scores.regression_scores if settings.is_regression else scores.classification_scores
        return score(outputs, result.label_ids)

    usual = "pearson_correlation" if settings.is_regression else "accuracy"
    score = glue.TASKS[settings.task].score if settings.task in glue.TASKS else usual
    digest = hashlib.sha256(json.dumps([names, train, validation]).encode()).hexdigest()
    validation.sort(key=lambda row: len(row["input_ids"]))  # spares padding
    collator = transformers.DataCollatorWithPadding(tokenizer)
    return Task(model, tokenizer, train, validation, collator, score, digest, compute_metrics)


def _encoded(examples: list[Example], ids: dict[str, int], tokenizer: Any, settings: Settings) -> list[dict[str, Any]]:
    targets = (number_of(each) if settings.is_regression else ids[label_name(each.label)] for each in examples)
    encoded = encode([example.texts for example in examples], tokenizer, settings.seq_len)
    rows: list[dict[str, Any]] = [row | {"labels": target} for row, target in zip(encoded, targets, strict=True)]
    if cut := sum(len(row["input_ids"]) >= settings.seq_len for row in rows):
        print(f"Note: {cut:,} of {len(rows):,} texts reach --seq-len {settings.seq_len}, and end there.")
    return rows


class _Windows(torch.utils.data.Dataset):
    """The training tokens, cut into examples of one length that each begin with `start`."""

    def __init__(self, corpus: Corpus, length: int, start: list[int]) -> None:
        self.corpus, self.length, self.start = corpus, length - len(start), start

    def __len__(self) -> int:
        return self.corpus.counts["train"] // self.length

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids = self.corpus.tokens("train")[index * self.length : (index + 1) * self.length]
        return _predicting_itself(self.start + ids.tolist())


def _predicting_itself(ids: list[int]) -> dict[str, torch.Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.tensor(ids))


def _start_of_text(tokenizer: Any) -> list[int]:
    """The token that LLaMA, Mistral and Gemma see before every text. GPT-2 and Qwen have none."""
    first = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def _open_text(settings: Settings) -> Source:
    path = Path(str(settings.data))
    if path.is_file() and kind_of(path) in ("csv", "tsv"):
        raise InputError(f"{path} is a table, and causal-lm reads {SUPPORTED}. For labels, add --task classification.")
    try:
        return open_source(settings.data, settings.data_config, settings.text_field)
    except MissingField as error:
        raise InputError(f"{error} To learn replies instead, give a local file whose rows have {FORMS}.") from error


def _language_modelling(settings: Settings) -> Task:
    if settings.seq_len < 2:
        raise InputError("--seq-len must be 2 or more for causal-lm.")
    source = _open_text(settings)
    if source.streamed and not settings.steps:
        raise InputError(f"{source.name} is streamed, so it has no epochs. Say how long to train with --steps.")
    print(f"Data: {source.describe()}", flush=True)
    tokenizer = load_tokenizer(settings)
    limits = {"train": settings.steps * settings.batch_size * settings.seq_len, "validation": settings.eval_tokens + 1}
    corpus = tokenize_once(source, tokenizer, len(tokenizer), limits, token_cache_folder(settings.cache_dir))
    if corpus.counts["train"] < settings.seq_len or corpus.counts["validation"] < 2:
        raise InputError(
            f"Too little text in {source.name}: {corpus.counts['train']:,} tokens for training and "
            f"{corpus.counts['validation']:,} for validation. Add text, or lower --seq-len."
        )
    start = _start_of_text(tokenizer)
    windows = validation_batches(corpus, settings.eval_tokens, 1, settings.seq_len - 1)
    validation = [_predicting_itself((start + window.tolist())[: settings.seq_len]) for (window,) in windows]
    model = load_language_model(settings)
    check_length(model, tokenizer, settings.seq_len, settings)
    train = _Windows(corpus, settings.seq_len, start)
    return Task(model, tokenizer, train, validation, transformers.default_data_collator, "perplexity", corpus.digest)
