"""Sees to it that a template writes every text of a chat. Many pass over what they do not know, without a word."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product, takewhile
from pathlib import Path
from typing import Any

from common.errors import InputError

from .chats import Chat, Turn
from .templates import QUESTION, Template

_NUMBERED = re.compile(r"~zq(\d+)~")
_READ_BY_TEMPLATES = re.compile(r"(</?think>|</?tool_response>|/(?:no_)?think\b)")
_NO_TEXT = ("role", "type", "id", "tool_call_id")

_ARGUMENTS = {"city": "Lima"}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": _ARGUMENTS}}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": _SCHEMA}}]
_SYSTEM, _REPLY = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "So.", "learnt": True}
_CALLING = _REPLY | {"content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Dry", "name": "weather", "tool_call_id": "call_1"}
# A chat for each thing that is written as plain text where a template has no form for it.
_TRIALS = {
    "system turns": Chat([_SYSTEM, QUESTION, _REPLY], ""),
    "later system turns": Chat([QUESTION, _REPLY, _SYSTEM, QUESTION, _REPLY], ""),
    "names": Chat([QUESTION | {"name": "Ann"}, _REPLY], ""),
    "reasoning": Chat([QUESTION, _REPLY | {"reasoning_content": "Hm."}], ""),
    "tools": Chat([QUESTION, _REPLY], "", _TOOLS),
    "tool calls": Chat([QUESTION, _CALLING, _RESULT, _REPLY], "", _TOOLS),
}


def check_written(chat: Chat, template: Template) -> None:
    """Each text gets a numbered mark, and must stand whole behind that mark in what the template writes."""
    texts: list[tuple[str, str]] = []

    def marked(value: Any, where: str, is_text: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: marked(each, where, is_text, name) for name, each in value.items()}
        if isinstance(value, list):
            return [marked(each, where, is_text, key) for each in value]
        if not (isinstance(value, str) and is_text(key)):
            return value
        pieces = _READ_BY_TEMPLATES.split(value)
        for at in (at for at in range(0, len(pieces), 2) if pieces[at].strip()):
            texts.append((where, pieces[at].strip()))
            pieces[at] = f"~zq{len(texts) - 1}~{pieces[at]}"
        return "".join(pieces)

    def marked_turn(turn: Turn) -> Turn:
        own = turn.keys() - {*_NO_TEXT, *["name"] * (turn["role"] == "tool")}
        where = f"of a turn of the {turn['role']}"
        return turn | {name: marked(turn[name], f"{name!r} {where}", lambda key: key not in _NO_TEXT) for name in own}

    tools = marked(chat.tools, "'tools'", ("name", "description").__contains__)
    written: dict[int, list[str]] = {}
    for text, _ in template.texts(chat._replace(turns=list(map(marked_turn, chat.turns)), tools=tools)):
        _, *pieces = _NUMBERED.split(text)
        for number, following in zip(pieces[::2], pieces[1::2], strict=True):
            written.setdefault(int(number), []).append(following)
    for number, (where, text) in enumerate(texts):
        escaped = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
        spellings = tuple("".join(each.split()) for each in (text, *(each[1:-1] for each in escaped)))
        if not any("".join(following.split()).startswith(spellings) for following in written.get(number, ())):
            remedy = "Move it into another turn, pass over it with --ignore-fields, or name another --chat-template."
            raise InputError(f"{chat.place}: the chat template leaves out {where}, in {text[:40]!r}. {remedy}")


class Fitting:
    """Tries what a template can write, and gives it each chat in the form that it takes."""

    def __init__(self, template: Template) -> None:
        self._template, self._takes_several = template, True
        self._as_text = [kind for kind, chat in _TRIALS.items() if kind != "tool calls" and not self._writes(chat)]
        calling = _TRIALS["tool calls"]._replace(tools=None if "tools" in self._as_text else _TOOLS)
        for self._short_ids, self._strings in product((False, True), repeat=2):
            if self._writes(self.fitted(calling)):
                several = [QUESTION, _CALLING | {"tool_calls": [_CALL, _CALL | {"id": "call_2"}]}]
                self._takes_several = self._writes(self.fitted(calling._replace(turns=several)))
                return
        self._short_ids = self._strings = False
        self._as_text.append("tool calls")

    def _writes(self, chat: Chat) -> bool:
        with suppress(InputError):
            check_written(chat, self._template)
            return str(_ARGUMENTS) not in self._template.render(chat, chat.turns)  # as if it had been given a string
        return False

    def extend_template(self, chats: list[Chat]) -> list[str]:
        """Makes the tokenizer's template write what these chats hold, and returns what it had no form for.

        The saved model keeps that template, so it is later prompted as it was trained.
        """
        needed = sorted({kind for chat in chats for kind in _kinds_in(chat)} & {*self._as_text})
        if needed not in ([], ["reasoning"]):  # which no prompt holds
            tokenizer = self._template.tokenizer
            start = f"{{%- set as_text = {self._as_text} -%}}\n{Path(__file__).with_name('as_text.jinja').read_text()}"
            own = tokenizer.chat_template
            tokenizer.chat_template = {k: start + v for k, v in own.items()} if isinstance(own, dict) else start + own
        return needed

    def fitted(self, chat: Chat) -> Chat:
        turns = chat.turns if self._takes_several else list(_one_call_a_turn(chat.turns))
        return chat._replace(turns=list(map(self._fitted_turn, turns)))

    def _fitted_turn(self, turn: Turn) -> Turn:
        def short(call_id: str) -> str:  # Mistral's templates insist on nine letters or digits
            return hashlib.sha256(call_id.encode()).hexdigest()[:9] if self._short_ids else call_id

        def fitted(call: dict[str, Any]) -> dict[str, Any]:
            string = {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            return call | {"id": short(call["id"]), "function": call["function"] | (string if self._strings else {})}

        if "reasoning_content" in turn and "reasoning" in self._as_text:
            turn = dict(turn)
            turn["content"] = f"<think>\n{turn.pop('reasoning_content')}\n</think>\n\n{turn['content']}"
        if "tool_calls" in turn:
            return turn | {"tool_calls": list(map(fitted, turn["tool_calls"]))}
        return turn | {"tool_call_id": short(turn["tool_call_id"])} if "tool_call_id" in turn else turn


def _kinds_in(chat: Chat) -> Iterator[str]:
    yield from ["tools"] * bool(chat.tools)
    for at, turn in enumerate(chat.turns):
        yield from ["later system turns" if at else "system turns"] * (turn["role"] == "system")
        yield from ["tool calls"] * ("tool_calls" in turn or turn["role"] == "tool")
        yield from ["names"] * ("name" in turn and turn["role"] != "tool")
        yield from ["reasoning"] * ("reasoning_content" in turn)


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each call is then followed by its own result. Calls that share a result stay together."""
    waiting = enumerate(turns)
    for at, turn in waiting:
        calls = turn.get("tool_calls", [])
        results = list(takewhile(lambda each: each["role"] == "tool", turns[at + 1 : at + 1 + len(calls)]))
        if len(calls) < 2 or len(results) not in (0, len(calls)):
            yield turn
            continue
        for number, call in enumerate(calls):
            bare = {"role": "assistant", "content": "", "learnt": turn.get("learnt")}
            yield (bare if number else turn) | {"tool_calls": [call]}
            yield from (result for _, result in islice(waiting, bool(results)))
