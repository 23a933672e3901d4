"""From the settings to texts with labels, as training and validation examples."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import transformers

from common.errors import InputError
from corpus.tokenization import batched

from . import glue
from .account import Account
from .labels import output_names, scores_of, target_of
from .settings import Settings
from .splits import data_files, shuffled_groups
from .tables import LAYOUTS, Example, Layout, from_records, read_table
from .task import Task

_BATCH_CHARACTERS = 100_000
_LONG_CHARACTERS_PER_TOKEN = 16
_SPARE_TOKENS = 16  # a text that ends in mid-word can end in other tokens


def open_labelled_task(settings: Settings) -> Task:
    train, validation = load_examples(settings)
    *texts, label = train[0].columns
    print(f"{len(train):,} training and {len(validation):,} validation rows.")
    print(f"Columns: {' and '.join(map(repr, texts))} for the text, {label!r} for the label")
    names, task = output_names(train, validation, settings), Task.of(settings)
    config, tokenizer = task.config, task.tokenizer
    # A classifier that already has these labels keeps its head, so each must keep its output.
    outputs = {str(name).casefold(): number for number, name in (config.id2label or {}).items()}
    if not settings.labels and outputs.keys() == {name.casefold() for name in names}:
        names.sort(key=lambda name: outputs[name.casefold()])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # models that generate text have none
    config.id2label, config.label2id = dict(enumerate(names)), {name: number for number, name in enumerate(names)}
    config.pad_token_id = tokenizer.pad_token_id
    config.problem_type = "regression" if settings.is_regression else "single_label_classification"

    task.train, task.validation = (_encoded(examples, task, settings) for examples in (train, validation))
    task.digest = hashlib.sha256(json.dumps([names, task.train, task.validation]).encode()).hexdigest()
    task.validation.sort(key=lambda row: len(row["input_ids"]))  # spares padding
    usual = "pearson_correlation" if settings.is_regression else "accuracy"
    task.score = glue.TASKS[settings.task].score if settings.task in glue.TASKS else usual
    task.collator, task.compute_metrics = transformers.DataCollatorWithPadding(tokenizer), scores_of
    return task


def load_examples(settings: Settings) -> tuple[list[Example], list[Example]]:
    layouts = _layouts(settings)
    if settings.data is None:
        train, validation = (from_records(each, layouts, Account("*")) for each in glue.load_splits(settings.task))
        return train, validation

    files, is_guessed = data_files(settings), not (settings.text_column or settings.task in glue.TASKS)
    print(f"Data: {files.describe('a tenth held out')}")
    account = Account(settings.ignore_fields if is_guessed else "*")
    train, validation = (
        [example for path in paths for example in read_table(path, layouts, account, settings.encoding)]
        for paths in (files.train, files.validation)
    )
    account.report()
    for example in train + validation:
        if len(example.texts) != len(train[0].texts):
            raise InputError(f"{example.place} and {train[0].place} differ in their text columns. Give --text-column.")
    if validation:
        return train, validation
    held = {index for group in shuffled_groups((each.texts for each in train), True) for index in group}
    if len(held) == len(train):
        raise InputError(f"{files.train[0]} has one text, which leaves none to validate on. Add examples.")
    if not settings.is_regression:  # a class is never held out whole
        trained = {target_of(example, settings) for index, example in enumerate(train) if index not in held}
        needed = {train[index].texts for index in held if target_of(train[index], settings) not in trained}
        held = {index for index in held if train[index].texts not in needed} or held
    return [each for index, each in enumerate(train) if index not in held], [train[index] for index in sorted(held)]


def _layouts(settings: Settings) -> list[Layout]:
    usual = glue.TASKS[settings.task].layouts if settings.task in glue.TASKS else LAYOUTS
    chosen = [(*(settings.text_column or layout[:-1]), settings.label_column or layout[-1]) for layout in usual]
    layouts = [each for each in dict.fromkeys(chosen) if len(set(each)) == len(each)]
    if not (layouts := [each for each in layouts if len(set(map(str.isdecimal, each))) == 1 and "0" not in each]):
        raise InputError("--text-column and --label-column must differ, and all be names or all be numbers from 1.")
    return layouts


def _encoded(examples: list[Example], task: Task, settings: Settings) -> list[dict[str, Any]]:
    rows = []
    encoded = encode([example.texts for example in examples], task.tokenizer, settings.seq_len)
    for example, row in zip(examples, encoded, strict=True):
        task.count_in(len(row["input_ids"]), example.place)
        target = target_of(example, settings)
        rows.append(row | {"labels": target if settings.is_regression else task.config.label2id[target]})
    if cut := sum(len(row["input_ids"]) == settings.seq_len for row in rows):
        print(f"Note: {cut:,} of {len(rows):,} texts reach --seq-len {settings.seq_len}, and end there.")
    return rows


def encode(rows: list[tuple[str, ...]], tokenizer: Any, seq_len: int | None) -> Iterator[dict[str, Any]]:
    """Each row is one text or a pair. A tokenizer's result holds all that it cut off, so none is kept for long."""
    for batch in batched(rows, lambda texts: sum(map(len, texts)), _BATCH_CHARACTERS):
        shortened = (_shortened(texts, tokenizer, seq_len) if seq_len else texts for texts in batch)
        columns = [list(column) for column in zip(*shortened, strict=True)]
        cutting = {"truncation": bool(seq_len), "max_length": seq_len, "verbose": False}
        encoded = tokenizer(*columns, split_special_tokens=True, **cutting)
        yield from ({key: encoded[key][row] for key in encoded} for row in range(len(batch)))


def _shortened(texts: tuple[str, ...], tokenizer: Any, seq_len: int) -> tuple[str, ...]:
    """A pair that truncates to the same tokens.

    Rust's tokenizers join every piece cut off one text with every piece of the other: 5 GB for two texts of 80 kB.
    """
    if len(texts) == 1 or not tokenizer.is_fast or max(map(len, texts)) <= _LONG_CHARACTERS_PER_TOKEN * seq_len:
        return texts
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
    offsets = [tokenizer(text, verbose=False, **options)["offset_mapping"] for text in texts]
    # The longer text gets the odd token, so it must stay the longer.
    longer = 0 if len(offsets[0]) > len(offsets[1]) else 1
    shortened = list(texts)
    for index, (text, spans) in enumerate(zip(texts, offsets, strict=True)):
        if len(spans) > (kept := seq_len + _SPARE_TOKENS * (1 + (index == longer))):
            is_left = tokenizer.truncation_side == "left"
            shortened[index] = text[spans[-kept][0] :] if is_left else text[: spans[kept - 1][1]]
    return tuple(shortened)
