"""Reads chats in OpenAI's form, in ShareGPT's and as prompts with completions, into the form that templates take."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import InputError
from corpus.readers import clean

from .tables import LONGEST_TEXT, kind_of, read_records

SUPPORTED = "JSON Lines or a JSON list (.jsonl, .ndjson, .json), their .gz, or Parquet"
# Each reply is rendered with all that comes before it, so the time grows with the square of this.
MOST_TURNS = 1_000
FORMS = "'messages', 'conversations', or 'prompt' with 'completion'"

_TURN_LISTS = ("messages", "conversations", "conversation")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_TURN = '{"role": "user", "content": "..."}'

Turn = dict[str, Any]


class Chat(NamedTuple):
    turns: list[Turn]
    trained: list[int]  # the numbers of the turns to learn, from 0
    tools: list[Any] | None
    place: str  # the file and the line, for messages


def chat_kind_of(path: Path) -> str | None:
    return kind if (kind := kind_of(path)) in ("json", "parquet") else None


def is_chat(record: Any) -> bool:
    fields = _fields(record) if isinstance(record, Mapping) else {}
    return any(name in fields for name in _TURN_LISTS) or fields.keys() >= {"prompt", "completion"}


def read_chats(path: Path, encoding: str | None = None) -> list[Chat]:
    if not chat_kind_of(path):
        raise InputError(f"{path}: chats are read from {SUPPORTED}. Save the file as one of those.")
    records = read_records(path, encoding)
    if kind_of(path) == "parquet":
        records = ((place, _without_nulls(record)) for place, record in records)
    if not (chats := [_chat(record, place) for place, record in records]):
        raise InputError(f"{path} has no rows. Add chats, or leave the file out.")
    return chats


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the fields of all the others, so one tool's call would get another's arguments."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name).strip().casefold(): value for name, value in record.items() if value is not None}


def _chat(record: Any, place: str) -> Chat:
    if not is_chat(record):
        found = (
            f"the fields {list(_fields(record))[:20]}" if isinstance(record, Mapping) else f"a {type(record).__name__}"
        )
        raise InputError(f"{place} is not a chat: it holds {found}. It needs {FORMS}. Correct the row, or delete it.")
    fields = _fields(record)
    if name := next((name for name in _TURN_LISTS if name in fields), None):
        context, rest = [], _list(fields[name], name, place)
    else:
        context, rest = _as_turns(fields["prompt"], "user"), _as_turns(fields["completion"], "assistant")
    given = [*context, *rest]
    if len(given) > MOST_TURNS:
        raise InputError(f"{place} has {len(given):,} turns, and the limit is {MOST_TURNS:,}. Split the chat.")
    turns = [_turn(turn, f"{place}, turn {number}") for number, turn in enumerate(given, 1)]
    is_wanted = [turn.pop("weight") and number >= len(context) for number, turn in enumerate(turns)]
    if fields.get("system") and not any(turn["role"] == "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": _text(fields["system"], f"{place}, 'system'")})
        is_wanted.insert(0, False)
    tools = _list(fields.get("tools") or [], "tools", place) or None
    if (size := len(json.dumps([turns, tools], ensure_ascii=False, default=str))) > LONGEST_TEXT:
        raise InputError(f"{place} holds {size:,} characters, and the limit is {LONGEST_TEXT:,}. Split the chat.")
    # A greeting before the user has spoken answers nothing, and many templates cannot ask for one.
    first = next((number for number, turn in enumerate(turns) if turn["role"] == "user"), len(turns))
    trained = [at for at in range(first, len(turns)) if is_wanted[at] and turns[at]["role"] == "assistant"]
    return Chat(turns, trained, tools, place)


def _as_turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is one turn's content, or a list of turns."""
    are_turns = isinstance(value, list) and any(isinstance(each, Mapping) and "type" not in each for each in value)
    return value if are_turns else [{"role": role, "content": value}]


def _turn(given: Any, place: str) -> Turn:
    if not isinstance(given, Mapping):
        raise InputError(f"{place} is a {type(given).__name__}. Write each turn as {_TURN}.")
    turn = _fields(given)  # a template may read any other field, such as `name` or `reasoning_content`
    speaker = turn.pop("role", turn.pop("from", None))
    if (spelling := str(speaker).strip().casefold()) not in _ROLES:
        problem = "no role" if speaker is None else f"the role {str(speaker)[:40]!r}"
        raise InputError(f"{place} has {problem}. Use one of {', '.join(_SPELLINGS)}, as in {_TURN}.")
    content, calls = turn.pop("content", turn.pop("value", None)), turn.pop("tool_calls", None)
    if spelling == "function_call":
        content, calls = None, content
    elif "function_call" in turn:
        calls = turn.pop("function_call")
    if calls := _parsed(calls or [], "its tool call", place):
        turn["tool_calls"] = [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    role, text = _ROLES[spelling], "" if content is None else _text(content, place)
    if not calls and (content is None or (role == "assistant" and not text.strip())):
        raise InputError(f"{place} has no content. Fill it in, or delete the turn.")
    if (weight := turn.get("weight", 1)) not in (0, 1, "0", "1"):
        raise InputError(f"{place} has the weight {str(weight)[:40]!r}. Use 1 to learn a reply, or 0 not to.")
    return turn | {"role": role, "content": text, "weight": int(weight)}


def _text(content: Any, place: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        fields = _fields(part) if isinstance(part, Mapping) else {"text": part}
        if not isinstance(text := fields.get("text"), str | int | float) or isinstance(text, bool) or text != text:
            kind = f"a part of type {str(fields['type'])[:40]!r}" if "type" in fields else f"a {type(part).__name__}"
            raise InputError(f"{place} holds {kind}, and only text can be trained on. Write it as text, or delete it.")
        texts.append(str(text))
    return clean("".join(texts))


def _call(given: Any, place: str) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON in a string, and templates want them as an object."""
    call = _fields(given) if isinstance(given, Mapping) else {}
    if "function" not in call:
        call = {"function": call}
    if not isinstance(function := call["function"], Mapping) or not function.get("name"):
        raise InputError(f'{place} has a tool call with no name. Write it as {{"name": "...", "arguments": {{...}}}}.')
    arguments = _parsed(function.get("arguments") or {}, "the arguments of its tool call", place)
    return call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _list(value: Any, name: str, place: str) -> list[Any]:
    if not isinstance(value := _parsed(value, repr(name), place), list):
        raise InputError(f"{place}: {name!r} holds a {type(value).__name__}. It must be a list.")
    return value


def _parsed(value: Any, what: str, place: str) -> Any:
    """Many data sets keep nested values as JSON in a string."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: cannot read {what} as JSON ({error}). Correct the row, or delete it.") from error
