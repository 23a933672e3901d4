"""From the settings to chats as training and validation examples."""

import hashlib
import json
import math
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers

from common.errors import InputError
from corpus.discovery import find_files
from corpus.records import kind_of, open_text, read_records
from corpus.tokenization import load_tokenizer
from frugal_opt.interop.chunked_loss import IGNORED

from .account import Account, field_name
from .chats import Chat, is_chat, read_chat
from .completeness import Fitting, check_written
from .settings import CHAT, LANGUAGE_MODELLING, Settings
from .splits import KINDS, check_exists, data_files, shuffled_groups
from .tables import LAYOUTS, match
from .task import Task
from .templates import Template, Text

Row = dict[str, torch.Tensor]
Encoded = tuple[bytes, list[Row]]  # a chat's identity, and its examples

_FILES_LOOKED_AT = 10


def with_detected_task(given: dict[str, Any]) -> dict[str, Any]:
    """Chats need no --task. A row that the task can read as it is stays with it, unless --task chat is given."""
    task, has_columns = given.get("task"), any(map(given.get, ("text_column", "label_column", "labels")))
    if task not in (None, LANGUAGE_MODELLING) or has_columns or not given.get("data"):
        return given
    data, ignored = Path(given["data"]), {*map(field_name, given.get("ignore_fields", ()))}
    # Without chats these flags would be refused, and that error would hide the fault in the data.
    needs_chats = any(map(given.get, ("chat_template", "skip_invalid", *(("validation", "encoding") if task else ()))))
    if needs_chats:
        check_exists(data, "--data")
    # The task's own reader names a fault, but that of plain text would only say that it takes no table.
    with nullcontext() if data.is_file() and (task or needs_chats) else suppress(InputError):
        paths = [path for path in find_files(data, KINDS).train if kind_of(path) in KINDS]
        for path in paths[:_FILES_LOOKED_AT]:
            for _, record in islice(read_records(path, is_chat, given.get("encoding"), refuse=lambda error: None), 1):
                names = [name for name in record if field_name(name) not in ignored]
                if is_chat(names) and not (given.get("text_field", "text") in names if task else match(names, LAYOUTS)):
                    return given | {"task": CHAT}
    return given


def open_chat_task(settings: Settings, now: datetime) -> Task:
    """`now` is the time that the template sees."""
    files, account = data_files(settings), Account(settings.ignore_fields, settings.skip_invalid)
    splits = [_read(paths, settings, account) for paths in (files.train, files.validation)]
    print(f"Data: {len(splits[0]):,} chats in {files.describe('a tenth held out')}", flush=True)
    task = Task.of(settings)
    template = _open_template(task.tokenizer, settings, now)
    fitting = Fitting(template)
    if kinds := fitting.extend_template(splits[0] + splits[1]):
        print(f"Note: the chat template has no form for {', '.join(kinds)}. It now writes them as plain text.")
    task.has_new_template = bool(kinds or settings.chat_template)

    def encoded(chat: Chat) -> Encoded:
        return _identity(chat), _rows(fitting.fitted(chat), template, task, settings.seq_len, account)

    train, validation = ([each for each in account.each(encoded, chats) if each[1]] for chats in splits)
    account.report()
    if not train or (files.validation and not validation):
        remedy = "Raise --seq-len, or see the notes above" if settings.seq_len else "See the notes above"
        raise InputError(f"No {'validation ' * bool(train)}chat in {settings.data} has a token to learn. {remedy}.")
    task.train, task.validation = _split(train, validation, settings.eval_tokens)

    digest, present = hashlib.sha256(str(len(task.train)).encode()), set()
    for row in task.train + task.validation:
        digest.update(row["input_ids"].numpy().tobytes() + row["labels"].numpy().tobytes())
        present.update(row["input_ids"].tolist())
    if max(present) >= (size := getattr(task.config.get_text_config(), "vocab_size", math.inf)):
        problem = (
            f"has no embedding for the token {task.tokenizer.decode([max(present)])!r}, since it has only {size:,}"
        )
        raise InputError(f"--model {settings.model_name} {problem}. Save it after resize_token_embeddings.")
    task.digest, task.collator, task.end_id = digest.hexdigest(), padded, template.end_id
    task.control_ids = sorted(present & task.tokenizer.added_tokens_decoder.keys() | {template.end_id})
    every, learnt = sum(len(row["labels"]) for row in task.train), sum(map(learnt_tokens, task.train))
    examples = f"{len(task.train):,} examples, and validating on {len(task.validation):,}"
    print(f"The loss counts {learnt:,} of {every:,} tokens in {examples}.")
    first = task.train[0]["labels"]
    print(f"In the first it counts: {task.tokenizer.decode(first[first != IGNORED][:60].tolist())!r}", flush=True)
    return task


def _read(paths: list[Path], settings: Settings, account: Account) -> list[Chat]:
    chats = []
    for path in paths:
        if not (records := list(read_records(path, is_chat, settings.encoding, refuse=account.refuse))):
            raise InputError(f"{path} has no rows that can be read. Add chats, or leave the file out.")
        chats += account.each(lambda record: read_chat(record, account), records)
    return chats


def _open_template(tokenizer: Any, settings: Settings, now: datetime) -> Template:
    """--chat-template becomes the tokenizer's own, so the saved model keeps it."""
    if (name := settings.chat_template) and Path(name).is_file():
        with open_text(Path(name)) as file:
            tokenizer.chat_template = file.read()
    elif name:
        tokenizer.chat_template = load_tokenizer(name, "--chat-template").chat_template
    if not tokenizer.chat_template:
        remedy = "Take the model's instruction-tuned version, or give --chat-template its name or a Jinja file."
        raise InputError(f"{name or settings.model_name} has no chat template. {remedy}")
    if not tokenizer.is_fast:
        raise InputError(f"--model {settings.model_name} has no tokenizer.json, which chats need. Choose another.")
    ids = [tokenizer.eos_token_id]
    with suppress(OSError):  # not every model has this file
        ids += stop_ids(transformers.GenerationConfig.from_pretrained(settings.model_name))
    return Template(tokenizer, ids, now)


def stop_ids(generation_config: Any) -> list[int]:
    ids = generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def _identity(chat: Chat) -> bytes:
    """The same for copies that differ only in their form, ids, spacing or case."""
    said = [[turn["content"].split(), [call["function"] for call in turn.get("tool_calls", ())]] for turn in chat.turns]
    return hashlib.sha256(json.dumps(said, sort_keys=True, ensure_ascii=False).casefold().encode()).digest()


def _rows(chat: Chat, template: Template, task: Task, seq_len: int | None, account: Account) -> list[Row]:
    if not chat.learnt:
        account.note("are marked as not to be learnt, and are left out", chat.place)
        return []
    check_written(chat, template)
    rows, lengths = [], []
    for text in template.texts(chat):
        ids, labels = _labelled(text, template)
        lengths.append(len(ids))
        if len(learnt := (labels[:seq_len] != IGNORED).nonzero()):
            end = int(learnt[-1]) + 1 if len(ids) > (seq_len or len(ids)) else len(ids)
            task.count_in(end, chat.place)
            rows.append({"input_ids": ids[:end], "labels": labels[:end]})
    if seq_len and max(lengths) > seq_len:
        fact = "are longer than --seq-len {}, and end there" if rows else "have no reply within --seq-len {}"
        account.note(fact.format(seq_len), chat.place)
    return rows


def _labelled(text: Text, template: Template) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, and as labels those of the tokens that overlap a reply."""
    tokens, offsets = template.tokens(text.text)
    ids, (starts, ends) = torch.tensor(tokens, dtype=torch.int32), torch.tensor(offsets).T.contiguous()
    reply_starts, reply_ends = torch.tensor(text.replies).T.contiguous()
    is_learnt = torch.searchsorted(reply_starts, ends) > torch.searchsorted(reply_ends, starts, right=True)
    is_learnt[0] = False  # nothing predicts it
    return ids, ids.where(is_learnt, IGNORED)


def _split(train: list[Encoded], validation: list[Encoded], most_tokens: int) -> tuple[list[Row], list[Row]]:
    """A chat's copies stay on its side."""
    trained = {identity for identity, _ in train}
    candidates = [each for each in validation if each[0] not in trained] or validation or train
    held, tokens = list[int](), 0
    for group in shuffled_groups((identity for identity, _ in candidates), is_held_out=not validation):
        if tokens < most_tokens:
            held += group
            tokens += sum(len(row["labels"]) for index in group for row in candidates[index][1])
    apart = {candidates[index][0] for index in held}
    kept = train if validation else [each for each in train if each[0] not in apart] or train
    if any(identity in apart for identity, _ in kept):
        print("Note: every validation chat is also trained on, so its score says little. Add other chats.")
    return [row for _, rows in kept for row in rows], [row for index in sorted(held) for row in candidates[index][1]]


def learnt_tokens(row: Row) -> int:
    return int((row["labels"] != IGNORED).sum())


def padded(rows: list[Row]) -> Row:
    """On the right, where no learnt token can see the padding, so any token serves for it."""
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids, labels = ([row[name].long() for row in rows] for name in ("input_ids", "labels"))
    mask = pad(list(map(torch.ones_like, ids)))
    return {"input_ids": pad(ids), "attention_mask": mask, "labels": pad(labels, padding_value=IGNORED)}
