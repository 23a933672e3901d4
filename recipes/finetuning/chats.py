"""Turns a record of any chat form into the one form that templates take, which is OpenAI's."""

import json
import re
from collections.abc import Collection, Mapping
from itertools import count, groupby
from typing import Any, NamedTuple

from common.errors import InputError, explained
from corpus.records import Record, encodable

from .account import LONGEST_TEXT, Account, field_name, fields_of, texts_in

MOST_TURNS = 1_000
FORMS = "'messages', 'conversations', 'prompt' with 'completion', or 'instruction' with 'output'"

# Each thing's names, in the order in which they are looked for.
_TURN_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem")
_INPUTS = ("input", "context")
_COMPLETIONS = ("completion", "output", "response", "solution", "answer")
_CONTENTS = ("content", "value", "text", "parts", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call", "tool_call")
_CALL_IDS = ("tool_call_id", "call_id", "id")
_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", *_CALLS),
    "tool": ("tool", "observation", "function", "ipython", "tool_response", "tool_result", "function_response"),
}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}
_LEARNT_IF = re.compile(r"(loss_)?weight|loss(_mask|_scale)?|train(ing|able)?|label|kto_tag|correct|good|thumbs_up")
_LEFT_IF = re.compile(r"mask(ed)?|bad|thumbs_down|skip|ignore|exclude")
_MAY_SWITCH = re.compile(r"(^|_)(loss|train|training|learn|mask|desirable|preferred)(_|$)")
_YES = {"1", "1.0", "true", "yes", "good", "desirable"}
_BAD = {"bad", "undesirable", "incorrect", "rejected", "thumbs_down"}
_NO = {"0", "0.0", "-1", "false", "no", *_BAD}
_PAIRS = {"chosen", "rejected", "chosen_response", "rejected_response", "rejected_messages", "non_preferred_output"}
_ENDINGS = ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
_MEDIA = {name + end for name in ("image", "img", "picture", "photo", "video", "audio") for end in _ENDINGS}
_TURN = '{"role": "user", "content": "..."}'

Turn = dict[str, Any]  # as OpenAI's, and `learnt` in a reply to learn


class Chat(NamedTuple):
    turns: list[Turn]
    place: str  # the file and the line, for messages
    tools: list[Any] | None = None
    options: Mapping[str, Any] = {}  # the template's own variables

    @property
    def learnt(self) -> list[int]:
        return [number for number, turn in enumerate(self.turns) if turn.get("learnt")]


def is_chat(names: Collection[Any]) -> bool:
    """Preference pairs count too, so that they get the right message."""
    has = set(map(field_name, names)).intersection
    return bool(has([*_TURN_LISTS, *_PAIRS]) or (has([*_PROMPTS, *_INPUTS]) and has(_COMPLETIONS)))


def read_chat(record: Record, account: Account) -> Chat:
    """Every field is read, passed over in `account` or refused."""
    place, row = record
    fields = {name: value for name, value in account.fields(row).items() if value not in ("", [], {})}
    _refuse_other_kinds(fields, place)
    if not is_chat(row):
        raise InputError(f"{place} is not a chat: its fields are {list(row)[:20]}. It needs {FORMS}.")
    is_wanted = _is_switched_on(fields, place, account)
    given = []
    for each in _list(fields, ("history",), place):  # Alpaca's is pairs of a question and a reply
        is_pair = isinstance(each, list) and len(each) == 2
        given += [{"role": "user", "content": each[0]}, {"role": "gpt", "content": each[1]}] if is_pair else [each]
    given += _list(fields, _TURN_LISTS, place) or _from_prompt(fields, place)
    if len(given) > MOST_TURNS:
        raise InputError(f"{place} has {len(given):,} turns, and the limit is {MOST_TURNS:,}. Split the chat.")
    turns = _with_calls_joined([_turn(turn, f"{place}, turn {at}", account) for at, turn in enumerate(given, 1)])
    if (system := _take(fields, ("system", "system_prompt", "system_message"))) is not None:
        turn = _turn({"role": "system", "content": system}, f"{place}, 'system'", account)
        turns = turns if turn in turns[:1] else [turn, *turns]

    # A greeting before the user has spoken answers nothing, and many templates cannot ask for one.
    first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), len(turns))
    if all(turn["role"] != "assistant" for turn in turns[first:]):
        raise InputError(f"{place} has no reply to a user's turn. Add one, or delete the row.")
    for turn in turns[:first] if is_wanted else turns:
        turn.pop("learnt", None)
    tools = [_tool(tool, place) for tool in _list(fields, ("tools",), place) + _list(fields, ("functions",), place)]
    options = _parsed(fields.pop("chat_template_kwargs", {}), "'chat_template_kwargs'", place, dict)
    with explained(f"{place} is nested too deeply", "Correct the row.", RecursionError):
        content = json.dumps([turns, tools], ensure_ascii=False, default=str)
    if len(content) > LONGEST_TEXT:
        raise InputError(f"{place} holds {len(content):,} characters, and the limit is {LONGEST_TEXT:,}. Split it.")
    turns, tools = json.loads(encodable(content))

    # Many data sets repeat a turn in a field of its own, or the whole chat as one text.
    said, whole, at = "\n\n".join(turn["content"] for turn in turns), str(fields.get("text", "")).strip(), 0
    is_whole = all((at := whole.find(word, at)) >= 0 for word in said.split())
    copies = {*_ROLES, whole * is_whole, *(turn["content"].strip() for turn in turns)}
    account.close(fields, place, "Move it into a turn", is_spare=lambda text: text in copies or text in said)
    return Chat(turns, place, tools or None, options)


def _refuse_other_kinds(fields: Mapping[str, Any], place: str) -> None:
    for names, kind, trainer in ((_PAIRS, "preference pairs", "DPO"), (_MEDIA, "pictures or sound", "SFT")):
        if found := [name for name, value in fields.items() if name in names and value not in ("", [])]:
            remedy = f"TRL's {trainer}Trainer can, and frugal_opt.configure_trainer gives it these optimizers."
            raise InputError(f"{place} has {found[0]!r}, and this recipe cannot train on {kind}. {remedy}")


def _take(fields: dict[str, Any], names: Collection[str]) -> Any:
    """Removes the first of `names` that is there, and returns its value."""
    return next((fields.pop(name) for name in names if name in fields), None)


def _is_switched_on(fields: dict[str, Any], place: str, account: Account) -> bool:
    is_on = _BAD.isdisjoint(field_name(fields.get(name)) for name in ("rating", "quality", "status"))
    for name, value in list(fields.items()):
        learns, leaves = (names.fullmatch(name.removeprefix("is_")) for names in (_LEARNT_IF, _LEFT_IF))
        if not (learns or leaves or (_MAY_SWITCH.search(name) and not any(texts_in(value)))):
            continue
        word = field_name(fields.pop(name))
        # Some tools write a mask of 1 for what they learn, and others for what they leave.
        if (learns or leaves) and word in (("true", "false") if name == "mask" else _YES | _NO):
            is_on &= word in (_NO if leaves else _YES)
        elif not account.ignores(name):
            remedy = f"Say whether a reply is learnt with 'loss' as true or false, or add --ignore-fields {name}."
            raise InputError(f"{place} has {name!r} set to {str(value)[:40]!r}. {remedy}")
    return is_on


def _from_prompt(fields: dict[str, Any], place: str) -> list[Any]:
    """A prompt or a completion is one turn's content, or a list of turns. Only the completion is learnt."""

    def as_turns(value: Any, role: str) -> list[Any]:
        are_turns = isinstance(value, list) and all(isinstance(each, Mapping) and "type" not in each for each in value)
        return value if are_turns else [{"role": role, "content": value}]

    asked = [value for value in (_take(fields, _PROMPTS), *(fields.pop(n, None) for n in _INPUTS)) if value is not None]
    if (completion := _take(fields, _COMPLETIONS)) is None or not asked:
        raise InputError(f"{place} has no {'reply' if asked else 'prompt'}. Fill it in, or delete the row.")
    if len(asked) > 1:  # as parts, which are joined
        asked = [[{"type": "text", "text": text} for each in asked for text in ("\n\n", each)][1:]]
    *replies, last = as_turns(completion, "assistant")
    reasoning = {name: fields.pop(name) for name in _REASONING if name in fields and name not in last}
    return [*({**turn, "learnt": False} for turn in as_turns(asked[0], "user")), *replies, {**last, **reasoning}]


def _turn(given: Any, place: str, account: Account) -> Turn:
    if not isinstance(given, Mapping):
        raise InputError(f"{place} is a {type(given).__name__}. Write each turn as {_TURN}.")
    _refuse_other_kinds(fields := account.fields(given), place)
    if (spelling := field_name(speaker := _take(fields, ("role", "from", "speaker")))) not in _ROLES:
        problem = "no role" if speaker is None else f"the role {str(speaker)[:40]!r}"
        raise InputError(f"{place} has {problem}. Use one of {', '.join(_SPELLINGS)}, as in {_TURN}.")
    role, content = _ROLES[spelling], _take(fields, _CONTENTS)
    is_wanted = _is_switched_on(fields, place, account) & fields.pop("learnt", True)
    parts = {"text": [], "thought": [_take(fields, _REASONING) or ""], "call": [fields.pop(n, 0) for n in _CALLS]}
    are_parts = isinstance(content, list) and all(isinstance(part, Mapping) for part in content)
    if spelling in _CALLS:
        parts["call"].append(content)
    elif are_parts and (role != "tool" or {part.get("type") for part in content} & {"text", *_MEDIA}):
        for kind, value in (_part(part, place, account) for part in content):
            parts[kind].append(value)
    elif content is not None:
        is_data = role == "tool" and not isinstance(content, str)
        parts["text"].append(json.dumps(content, ensure_ascii=False, default=str) if is_data else content)

    turn: Turn = {"role": role, "content": _text(parts["text"], place)}
    if thought := _text(parts["thought"], place).strip():
        turn["reasoning_content"] = thought
    listed = [_parsed(calls, "its tool call", place, list | dict) for calls in parts["call"] if calls]
    if calls := [call for each in listed for call in (each if isinstance(each, list) else [each])]:
        call_id = _take(fields, _CALL_IDS) if spelling in _CALLS and len(calls) == 1 else None
        turn["tool_calls"] = [_call(call, call_id, place, account) for call in calls]
    elif content is None or (role == "assistant" and is_wanted and not turn["content"].strip()):
        raise InputError(f"{place} has no content. Fill it in, or delete the turn.")
    if role == "assistant":
        turn |= {"learnt": is_wanted, "is_call": spelling in _CALLS}
    elif name := fields.pop("name", None):
        turn["name"] = str(name)
    if role == "tool" and (call_id := _take(fields, _CALL_IDS)) is not None:
        turn["tool_call_id"] = str(call_id)
    # A template may read any other field, and the run stops if it does not.
    return account.unread(fields, is_spare=lambda text: text in (thought, turn["content"].strip())) | turn


def _part(given: Mapping[str, Any], place: str, account: Account) -> tuple[str, Any]:
    """Its kind, which is text, thought or call, and its value."""
    fields = fields_of(given)
    kind = str(fields.pop("type", "text")).removeprefix("input_").removeprefix("output_")
    _refuse_other_kinds(fields | {kind: True}, place)
    if (is_on := _is_switched_on(fields, place, account)) and kind in (*_CALLS, "tool_use"):
        return "call", _take(fields, _CONTENTS) or fields
    if kind not in ("text", "refusal", *_REASONING) or not is_on:
        raise InputError(f"{place} holds a part of type {kind[:40]!r} that cannot be learnt. Rewrite it, or delete it.")
    value = _take(fields, (*_CONTENTS, *_REASONING))
    account.close(fields, place, "Move it into the part's text")
    return "thought" if kind in _REASONING else "text", value


def _text(values: list[Any], place: str) -> str:
    for value in values:
        if not isinstance(value, str | int | float) or isinstance(value, bool):
            raise InputError(f"{place} holds a {type(value).__name__} where a text should be. Write it as one text.")
    return "".join(map(str, values))


def _call(given: Any, call_id: Any, place: str, account: Account) -> dict[str, Any]:
    call = fields_of(_parsed(given, "its tool call", place, dict))
    call |= fields_of(_parsed(call.pop("function", {}), "its tool call", place, dict))
    if not (name := call.pop("name", None)):
        raise InputError(f'{place} has a tool call with no name. Write it as {{"name": "...", "arguments": {{...}}}}.')
    given = _take(call, ("arguments", "parameters", "args", "input")) or {}
    function = {"name": str(name), "arguments": _parsed(given, "the arguments of its tool call", place, dict)}
    call_id, _ = _take(call, _CALL_IDS) or call_id, call.pop("type", None)
    if not _is_switched_on(call, place, account):
        raise InputError(f"{place} has a tool call that is switched off. Switch off its whole turn, or delete it.")
    account.close(call, place, "Move it into the call's arguments")
    return {"type": "function", "function": function} | ({} if call_id is None else {"id": str(call_id)})


def _with_calls_joined(given: list[Turn]) -> list[Turn]:
    """Calls that stand as turns of their own join the reply before them. Each result gets its call's id and name."""
    turns: list[Turn] = []
    calls: dict[str, str] = {}  # the last turn's, in order
    numbers = count(1)
    for is_result, group in groupby(given, lambda turn: turn["role"] == "tool"):
        if is_result:
            results = list(group)
            for result, call_id in zip(results, calls, strict=False):
                result.setdefault("tool_call_id", call_id)
            order = {call_id: at for at, call_id in enumerate(calls)}  # few templates write the ids
            for result in sorted(results, key=lambda turn: order.get(turn.get("tool_call_id", ""), len(order))):
                name = calls.get(result.get("tool_call_id", ""))
                turns.append(({"name": name} if name else {}) | result)
            continue
        for turn in group:
            for call in turn.get("tool_calls", ()):
                call.setdefault("id", f"call{next(numbers):05}")
            is_bare = turn.pop("is_call", False) and turn.keys() == {"role", "content", "tool_calls", "learnt"}
            if is_bare and turns and turns[-1].get("learnt") == turn["learnt"] and turns[-1]["role"] == "assistant":
                turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])
            else:
                turns.append(turn)
        calls = {call["id"]: call["function"]["name"] for call in turns[-1].get("tool_calls", ())}
    return turns


def _tool(given: Any, place: str) -> dict[str, Any]:
    """The older `functions`, and ShareGPT's tools, lack the wrapping that templates expect."""
    tool = _parsed(given, "a tool", place, dict)
    function = {name: each for name, each in tool.items() if name != "type"}
    return {"type": "function", "function": function} if "name" in tool and "function" not in tool else tool


def _list(fields: dict[str, Any], names: Collection[str], place: str) -> list[Any]:
    name = next((name for name in names if name in fields), "")
    return _parsed(fields.pop(name), repr(name), place, list) if name else []


def _parsed(value: Any, what: str, place: str, kind: Any) -> Any:
    """Many data sets keep nested values as JSON in a string, and some encode that once more."""
    with explained(f"{place}: cannot read {what} as JSON", "Correct the row.", (ValueError, RecursionError)):
        while isinstance(value, str):
            value = json.loads(value, strict=False)
    if not isinstance(value, kind):
        raise InputError(f"{place}: {what} must be {'a list' if kind is list else 'an object'}, not {value!r:.40}.")
    return value
