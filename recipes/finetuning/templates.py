"""From a chat to tokens and labels, by the model's own chat template.

Few templates mark the assistant's words. So each reply is found as what the template adds to the prompt that asks for
it. Where a later prompt rewrites the earlier turns, as by dropping their reasoning, a new example begins. Every reply
is then learnt after the very text that the model would be given.
"""

import json
import re
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any

import torch

from common.errors import InputError, explained
from frugal_opt.interop.chunked_loss import IGNORED

from .chats import Chat, Turn

Row = dict[str, torch.Tensor]

_MARK = "\ue000mark\ue000"
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_REMEDY = "Correct the row, or name another template with --chat-template."


class Template:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], now: datetime) -> None:
        """`now` stands in for the clock, since some templates write the date and a run may resume on another day."""
        self.tokenizer, self.now = tokenizer, now
        self.altered: dict[str, None] = {}  # the places of chats whose replies the template does not write whole
        self._shown: set[str] = set()
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        _, found, closing = self._render(Chat(turns, [], None, "a trial chat"), turns).rpartition(_MARK)
        if not found:
            raise InputError("The chat template leaves out the assistant's text. Name another with --chat-template.")
        self.end_id, self._surplus, self._missing = self._end_of_turn(closing, stop_ids)

    def _end_of_turn(self, closing: str, stop_ids: Collection[int]) -> tuple[int, str, str]:
        """The token that ends a reply, the text that the template writes after it, and what it fails to write."""
        ids, offsets = self._tokens(closing)
        added = [number for number, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()]
        for wanted in (stop_ids, added):
            for number, (_, end) in zip(ids, offsets, strict=True):
                if number in wanted:
                    return number, closing[len(closing[:end].rstrip()) :], ""
        if self.tokenizer.eos_token is None:
            raise InputError("Neither the chat template nor the tokenizer has an end token. Choose another --model.")
        return self.tokenizer.eos_token_id, "", self.tokenizer.eos_token

    def rows(self, chat: Chat, seq_len: int) -> tuple[list[Row], bool]:
        """The examples that have a token to learn, and whether `seq_len` cut any off."""
        self._check_nothing_is_dropped(chat)
        rows, is_cut = [], False
        for text, spans in self._texts(chat):
            ids, offsets = self._tokens(text)
            is_cut = is_cut or len(ids) > seq_len
            starts, ends = torch.tensor(offsets[:seq_len]).T[:, :, None]
            is_trained = ((ends > torch.tensor(spans)[:, 0]) & (starts < torch.tensor(spans)[:, 1])).any(1)
            is_trained[0] = False  # nothing predicts it
            if not is_trained.any():
                break
            length = int(is_trained.nonzero()[-1]) + 1
            kept = torch.tensor(ids[:length], dtype=torch.int32)
            rows.append({"input_ids": kept, "labels": kept.where(is_trained[:length], IGNORED)})
        return rows, is_cut

    def _texts(self, chat: Chat) -> Iterator[tuple[str, list[tuple[int, int]]]]:
        """Each example's text, and where its replies begin and end."""
        text = ""
        spans: list[tuple[int, int]] = []
        for number in chat.trained:
            prompt, reply = self._prompt_and_reply(chat, number)
            reply = reply.removesuffix(self._surplus) + self._missing
            if "".join(chat.turns[number]["content"].split()) not in "".join((prompt + reply).split()):
                self.altered[chat.place] = None
            if not prompt.startswith(text):
                yield text, spans
                spans = []
            text = prompt + reply
            spans.append((len(prompt), len(text)))
        if spans:
            yield text, spans

    def _prompt_and_reply(self, chat: Chat, number: int) -> tuple[str, str]:
        *earlier, last, reply = chat.turns[: number + 1]
        prompt = self._render(chat, [*earlier, last], asks=True)
        if (whole := self._render(chat, [*earlier, last, reply])).startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The prompt has text that goes once the reply is there, such as an opened <think>, or a system turn that
        # moves to the last question. A mark at the end of the previous turn lines the two up.
        marked = [*earlier, _marked(last)]
        _, in_prompt, asking = self._render(chat, marked, asks=True).rpartition(_MARK)
        _, in_whole, answering = self._render(chat, [*marked, reply]).rpartition(_MARK)
        if not (in_prompt and in_whole):
            raise InputError(f"{chat.place}: cannot tell where the chat template begins a reply. {_REMEDY}")
        shared = next(at for at in range(len(asking), -1, -1) if answering.startswith(asking[:at]))
        return prompt.removesuffix(asking[shared:]), answering[shared:]

    def _check_nothing_is_dropped(self, chat: Chat) -> None:
        """Many templates pass over what they do not know. Each kind of thing is tried once, where it first comes."""
        if not chat.trained:
            return
        turns = chat.turns[: chat.trained[-1] + 1]
        if chat.tools and "tools" not in self._shown:
            self._expect_change("tools", chat, turns, chat._replace(tools=None), turns)
        for number, turn in enumerate(turns):
            upto = turns[: next(at for at in chat.trained if at >= number) + 1]
            if turn["role"] in ("system", "tool") and (kind := f"{turn['role']} turns") not in self._shown:
                self._expect_change(
                    kind, chat, upto[:-1], chat, [*upto[:number], _marked(turn), *upto[number + 1 : -1]]
                )
            if "tool_calls" in turn and "tool calls" not in self._shown:
                silent = {name: value for name, value in turn.items() if name != "tool_calls"}
                self._expect_change("tool calls", chat, turns[: number + 1], chat, [*turns[:number], silent])

    def _expect_change(self, kind: str, chat: Chat, turns: list[Turn], other: Chat, other_turns: list[Turn]) -> None:
        if self._render(chat, turns) == self._render(other, other_turns):
            raise InputError(
                f"{chat.place} has {kind}, which the chat template leaves out. Write them into the text of a user's "
                "or an assistant's turn, or name another template with --chat-template."
            )
        self._shown.add(kind)

    def _render(self, chat: Chat, turns: list[Turn], asks: bool = False) -> str:
        with explained(f"{chat.place}: the chat template fails on it", _REMEDY):
            source = self.tokenizer.get_chat_template(tools=chat.tools)
            source = _CLOCK.sub(lambda call: json.dumps(self.now.strftime(call[2])), source)
            return self.tokenizer.apply_chat_template(
                turns, tools=chat.tools, chat_template=source, add_generation_prompt=asks, tokenize=False
            )

    def _tokens(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], encoded["offset_mapping"]


def _marked(turn: Turn) -> Turn:
    return turn | {"content": turn["content"] + _MARK}
