"""From a chat to texts and the replies in them, by the model's own chat template.

Few templates mark the assistant's words. So each reply is found as what the template adds to the prompt that asks for
it. Where a later prompt rewrites the earlier turns, as by dropping their reasoning, a new example begins. Every reply
is then learnt after the very text that the model would be given.
"""

import json
import re
from bisect import bisect
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from common.errors import InputError, explained

from .chats import Chat, Turn

QUESTION: Turn = {"role": "user", "content": "Why?"}
REMEDY = "Correct the row, or name another template with --chat-template."

_MARK = "~zqmark~"
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


class Text(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # where each begins and ends


class Template:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int], now: datetime) -> None:
        """`now` stands in for the clock, since some templates write the date and a run may resume on another day."""
        self.tokenizer, self.now, self._wants_parts = tokenizer, now, False
        try:  # those of some models that see take no bare text
            self._wants_parts = _MARK not in self._trial(_MARK)
        except InputError:
            self._wants_parts = True
        _, found, closing = self._trial(_MARK).rpartition(_MARK)
        if not found:
            raise InputError("The chat template leaves out the assistant's text. Name another with --chat-template.")
        self.end_id, self._surplus, self._missing = self._end_of_turn(closing, stop_ids)
        self._drops_thoughts = _MARK not in self._trial(f"<think>{_MARK}</think>So.")

    def _trial(self, reply: str) -> str:
        return self.render(Chat([], "a trial chat"), [QUESTION, {"role": "assistant", "content": reply}])

    def _end_of_turn(self, closing: str, stop_ids: Collection[int]) -> tuple[int, str, str]:
        """The token that ends a reply, the text that the template writes after it, and what it fails to write."""
        ids, offsets = self.tokens(closing)
        added = [number for number, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()]
        for wanted in (stop_ids, added):
            for number, (_, end) in zip(ids, offsets, strict=True):
                if number in wanted:
                    return number, closing[len(closing[:end].rstrip()) :], ""
        if self.tokenizer.eos_token is None:
            raise InputError("Neither the chat template nor the tokenizer has an end token. Choose another --model.")
        return self.tokenizer.eos_token_id, "", self.tokenizer.eos_token

    def texts(self, chat: Chat) -> list[Text]:
        """Of a chat that has a reply to learn."""
        learnt = chat.learnt
        *earlier, (text, replies) = self._in_one_text(chat, learnt) or self._reply_by_reply(chat, learnt)
        if len(rest := chat.turns[learnt[-1] :]) > 1:  # turns that no learnt reply follows
            near = Chat([QUESTION, *rest], chat.place, options=chat.options)
            whole = self.render(near, near.turns)
            text += whole[_shared(whole, "".join(self._prompt_and_reply(near, 1))) :]
        return [*earlier, Text(text, replies)]

    def _in_one_text(self, chat: Chat, learnt: list[int]) -> list[Text]:
        """In linear time: each reply is written after the one before alone, and the sum must be the whole chat."""
        if len(learnt) < 3:
            return []
        with suppress(InputError):  # the template may need more of the chat
            pieces = list(self._prompt_and_reply(chat, learnt[0]))
            for previous, number in pairwise(learnt):
                near = Chat([QUESTION, *chat.turns[previous : number + 1]], chat.place, options=chat.options)
                before = "".join(self._prompt_and_reply(near, 1))
                prompt, reply = self._prompt_and_reply(near, len(near.turns) - 1)
                if not prompt.startswith(before):
                    return []
                pieces += [prompt[len(before) :], reply]
            if (text := "".join(pieces)) == "".join(self._prompt_and_reply(chat, learnt[-1])):
                ends = list(accumulate(map(len, pieces)))
                return [Text(text, list(zip(ends[::2], ends[1::2], strict=True)))]
        return []

    def _reply_by_reply(self, chat: Chat, learnt: list[int]) -> list[Text]:
        texts: list[Text] = []
        for number in learnt:
            prompt, reply = self._prompt_and_reply(chat, number)
            earlier = texts.pop().replies if texts and prompt.startswith(texts[-1].text) else []
            texts.append(Text(prompt + reply, [*earlier, (len(prompt), len(prompt + reply))]))
        return texts

    def _prompt_and_reply(self, chat: Chat, number: int) -> tuple[str, str]:
        *earlier, last, reply = chat.turns[: number + 1]
        if self._drops_thoughts:  # even from the last reply, as DeepSeek-R1's does. So it is not shown their end.
            reply = reply | {"content": reply["content"].replace("</think>", "</zqthink>")}
        asking, answering = self.render(chat, [*earlier, last], True), self.render(chat, [*earlier, last, reply])
        prompt = asking
        if not answering.startswith(prompt):
            # The prompt has text that goes once the reply is there, such as an opened <think>, or a system turn that
            # moves to the last question. A mark at the end of the previous turn lines the two up.
            marked = [*earlier, last | {"content": last["content"] + _MARK}]
            _, in_prompt, asking = self.render(chat, marked, True).rpartition(_MARK)
            _, in_whole, answering = self.render(chat, [*marked, reply]).rpartition(_MARK)
            if not (in_prompt and in_whole):
                raise InputError(f"{chat.place}: cannot tell where the chat template begins a reply. {REMEDY}")
        shared = _shared(asking, answering)
        written = answering[shared:].replace("</zqthink>", "</think>")
        return prompt.removesuffix(asking[shared:]), written.removesuffix(self._surplus) + self._missing

    def render(self, chat: Chat, turns: list[Turn], asks: bool = False) -> str:
        with explained(f"{chat.place}: the chat template fails on it", REMEDY):
            source = self.tokenizer.get_chat_template(tools=chat.tools)
            source = _CLOCK.sub(lambda call: json.dumps(self.now.strftime(call[2])), source)
            # gpt-oss has another name for the reasoning.
            turns = [t | {"thinking": t["reasoning_content"]} if "reasoning_content" in t else t for t in turns]
            if self._wants_parts:
                turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
            own = {"tools": chat.tools, "chat_template": source, "add_generation_prompt": asks, "tokenize": False}
            return self.tokenizer.apply_chat_template(turns, **{**chat.options, **own})

    def tokens(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], encoded["offset_mapping"]


def _shared(first: str, second: str) -> int:
    """The length of their common beginning."""
    return bisect(range(len(first)), False, key=lambda at: not second.startswith(first[: at + 1]))
