"""From the settings to plain text, packed into windows of one length."""

import math
from pathlib import Path

import torch

from common.errors import InputError
from corpus.batches import validation_batches
from corpus.discovery import find_files
from corpus.passages import MissingField
from corpus.records import kind_of, read_records
from corpus.sources import open_source
from corpus.token_cache import Corpus, tokenize_once

from .account import SENTENCE, Account, fields_of, texts_in
from .chats import FORMS
from .settings import Settings
from .task import Task

_USUAL_WINDOW = 1024
_FIELDS = ("input_ids", "labels")


class _Windows(torch.utils.data.Dataset):
    """Each begins with `start`. The last one overlaps its neighbour to reach the end of the text."""

    def __init__(self, corpus: Corpus, length: int, start: list[int]) -> None:
        self.corpus, self.length, self.start = corpus, length - len(start), start
        self.count = math.ceil(corpus.counts["train"] / self.length)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids = self.corpus.tokens("train")[: (index + 1) * self.length][-self.length :]
        return dict.fromkeys(_FIELDS, torch.tensor(self.start + ids.tolist()))


def _check_other_fields(data: Path, account: Account) -> None:
    files = find_files(data)
    for path in (path for path in files.train + files.validation if kind_of(path) != "text"):
        for place, record in read_records(path, bool):
            others = {name: [t for t in texts_in(record[name]) if t not in str(record.get("text"))] for name in record}
            account.close(fields_of(others), place, "Move it into 'text'", is_spare=lambda t: not SENTENCE.search(t))


def open_text_task(settings: Settings, is_older: bool = False) -> Task:
    if settings.seq_len == 1:
        raise InputError("--seq-len must be 2 or more for causal-lm.")
    if kind_of(path := Path(str(settings.data))) in ("csv", "tsv") and path.is_file():
        raise InputError(f"{path} is a table. For labels, add --task classification. Save plain text as JSON Lines.")
    try:
        source = open_source(settings.data, settings.data_config, settings.text_field)
    except MissingField as error:
        raise InputError(f"{error} To learn replies instead, give a local file whose rows have {FORMS}.") from error
    if source.streamed and not settings.steps:
        raise InputError(f"{source.name} is streamed, so it has no epochs. Say how long to train with --steps.")
    if not source.streamed and settings.text_field == "text":  # another field is the user's own choice
        _check_other_fields(path, Account(settings.ignore_fields))
    print(f"Data: {source.description}", flush=True)
    task = Task.of(settings)
    if (window := settings.seq_len or min(_USUAL_WINDOW, task.limit)) > task.limit:
        raise InputError(f"--model {settings.model_name} takes at most {task.limit} tokens. Lower --seq-len to that.")
    limits = {"train": settings.steps * settings.batch_size * window, "validation": settings.eval_tokens + 1}
    corpus = tokenize_once(source, task.tokenizer, len(task.tokenizer), limits, settings.cache)
    if corpus.counts["train"] < (settings.seq_len or 2) or corpus.counts["validation"] < 2:
        counts = f"{corpus.counts['train']:,} tokens for training and {corpus.counts['validation']:,} for validation"
        raise InputError(f"Too little text in {source.name}: {counts}. Add text, or lower --seq-len.")
    # The token that LLaMA, Mistral and Gemma see before every text. GPT-2 and Qwen have none.
    start = [first for first in task.tokenizer("a")["input_ids"][:1] if first == task.tokenizer.bos_token_id]
    task.longest, task.digest = min(window, corpus.counts["train"]), corpus.digest
    task.train = _Windows(corpus, task.longest, start)
    # One more window reshuffles all. So a run that takes only a sample keeps its order, as does one that has begun.
    if settings.seq_len and (is_older or 0 < settings.steps * settings.batch_size < len(task.train)):
        task.train.count = corpus.counts["train"] // task.train.length
    windows = validation_batches(corpus, settings.eval_tokens, 1, task.longest - 1)
    task.validation = [dict.fromkeys(_FIELDS, torch.tensor(start + ids.tolist())[: task.longest]) for (ids,) in windows]
    return task
