"""From the settings to chats as training and validation examples."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from common.errors import InputError
from corpus import tokenization
from corpus.batches import shuffled_index
from corpus.discovery import find_files, list_names
from corpus.readers import first_record, open_text
from frugal_opt.interop.chunked_loss import IGNORED

from .chats import SUPPORTED, Chat, chat_kind_of, is_chat, read_chats
from .examples import HOLD_OUT_EVERY, LABEL_COLUMNS, data_files
from .settings import CHAT, LANGUAGE_MODELLING, Settings
from .templates import Row, Template


class ChatData(NamedTuple):
    train: list[Row]
    validation: list[Row]
    end_id: int  # of the token that ends a reply
    digest: str


def with_detected_task(given: dict[str, Any]) -> dict[str, Any]:
    """Chats need no --task. A row that also has a text, or a label, is read for that unless --task chat is given."""
    task = given.get("task")
    if task not in (None, LANGUAGE_MODELLING) or given.get("label_column") or not given.get("data"):
        return given
    others = {given.get("text_field", "text")} if task else set(LABEL_COLUMNS)
    with suppress(InputError):  # the task's own reader names the fault
        path = find_files(Path(given["data"]), chat_kind_of).train[0]
        record = first_record(path, given.get("encoding"))
        if is_chat(record) and not others & {name if task else name.strip().casefold() for name in record}:
            return given | {"task": CHAT}
    return given


def read_all(settings: Settings) -> tuple[list[Chat], list[Chat]]:
    train_files, validation_files = data_files(settings, chat_kind_of, SUPPORTED)
    train, validation = (
        [chat for path in paths for chat in read_chats(path, settings.encoding)]
        for paths in (train_files, validation_files)
    )
    held_out = f"validation on {list_names(validation_files)}" if validation else "some held out for validation"
    print(f"Data: {len(train):,} chats in {list_names(train_files)}, {held_out}", flush=True)
    return train, validation


def encode_all(train: list[Chat], validation: list[Chat], template: Template, settings: Settings) -> ChatData:
    training = _encoded(train, template, settings.seq_len)
    candidates = _encoded(validation, template, settings.seq_len) if validation else training
    if not validation and len(training) < 2:
        raise InputError(f"{settings.data} has one chat to learn from, which leaves none to validate on. Add chats.")
    _note(list(template.altered), "have a reply that the chat template shortens or changes")

    held, tokens = set(), 0
    for index in range(len(candidates) if validation else math.ceil(len(candidates) / HOLD_OUT_EVERY)):
        if tokens >= settings.eval_tokens:
            break
        held.add(chosen := shuffled_index(index, len(candidates), "held out"))  # the same whatever --seed is
        tokens += sum(len(row["labels"]) for row in candidates[chosen])
    train_rows = [row for index, rows in enumerate(training) if validation or index not in held for row in rows]
    validation_rows = [row for index in sorted(held) for row in candidates[index]]

    digest = hashlib.sha256(str(len(train_rows)).encode())
    for row in train_rows + validation_rows:
        digest.update(row["input_ids"].numpy().tobytes() + row["labels"].numpy().tobytes())
    every, learnt = sum(len(row["labels"]) for row in train_rows), sum(map(trained_tokens, train_rows))
    first = train_rows[0]["labels"]
    examples = f"{len(train_rows):,} examples, and validating on {len(validation_rows):,}"
    print(f"Training on {learnt:,} of {every:,} tokens in {examples}.")
    print(f"Learnt in the first: {template.tokenizer.decode(first[first != IGNORED][:60].tolist())!r}", flush=True)
    return ChatData(train_rows, validation_rows, template.end_id, digest.hexdigest())


def _encoded(chats: list[Chat], template: Template, seq_len: int) -> list[list[Row]]:
    """The examples of each chat that has any."""
    kept, cut, too_long = [], list[str](), list[str]()
    for chat in chats:
        rows, is_cut = template.rows(chat, seq_len)
        kept += [rows] if rows else []
        if is_cut:
            (cut if rows else too_long).append(chat.place)
    _note([chat.place for chat in chats if not chat.trained], "have no reply to learn, and are left out")
    _note(cut, f"are longer than --seq-len {seq_len}, and end there")
    _note(too_long, f"have no reply within --seq-len {seq_len}, and are left out")
    if not kept:
        remedy = "Raise --seq-len." if too_long else "Each needs an assistant's turn after a user's."
        raise InputError(f"No chat from {chats[0].place} on has a token to learn. {remedy}")
    return kept


def _note(places: Sequence[str], fault: str) -> None:
    if places:
        print(f"Note: {len(places):,} of the chats {fault}. The first is {places[0]}.")


def open_template(tokenizer: Any, settings: Settings, now: datetime) -> Template:
    """--chat-template becomes the tokenizer's own, so the saved model keeps it."""
    if (name := settings.chat_template) and Path(name).is_file():
        with open_text(Path(name)) as file:
            tokenizer.chat_template = file.read()
    elif name:
        tokenizer.chat_template = tokenization.load_tokenizer(name, "--chat-template").chat_template
    if not tokenizer.chat_template:
        raise InputError(
            f"{name or settings.model_name} has no chat template. Take the model's instruction-tuned version, or "
            "give --chat-template the name of that version or a Jinja file."
        )
    if not tokenizer.is_fast:
        raise InputError(f"--model {settings.model_name} has no tokenizer.json, which chats need. Choose another.")
    stop_ids = [tokenizer.eos_token_id]
    with suppress(OSError):  # not every model has this file
        stop_ids += _stop_ids(transformers.GenerationConfig.from_pretrained(settings.model_name))
    return Template(tokenizer, stop_ids, now)


def stop_generating_at(model: Any, end_id: int) -> None:
    """A base model's own end token may not be the template's."""
    if end_id not in (stop_ids := _stop_ids(model.generation_config)):
        model.generation_config.eos_token_id = [*stop_ids, end_id]


def _stop_ids(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def trained_tokens(row: Row) -> int:
    return int((row["labels"] != IGNORED).sum())


def padded(rows: list[Row]) -> Row:
    """On the right, where no trained token can see the padding, so any token serves for it."""

    def pad(tensors: list[torch.Tensor], value: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value).long()

    ids = [row["input_ids"] for row in rows]
    labels = pad([row["labels"] for row in rows], IGNORED)
    return {"input_ids": pad(ids, 0), "attention_mask": pad(list(map(torch.ones_like, ids)), 0), "labels": labels}
