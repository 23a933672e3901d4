"""Reading chats: every form gives one canonical row, and every field is read, passed over or refused."""

import csv
import gzip
import json

import pyarrow.parquet
import pytest
from chat_helpers import dialogue, turn, write_rows

from common.errors import InputError
from corpus.records import read_records
from finetuning.account import LONGEST_TEXT, Account
from finetuning.chat_data import with_detected_task
from finetuning.chats import MOST_TURNS, is_chat, read_chat

TURNS = [turn("system", "S"), *dialogue("Q1", "R1", "Q2\n\nI", "R2")]
ADD = {"name": "add", "arguments": {"a": 1}}
SCHEMA = {"name": "add", "description": "Adds", "parameters": {"type": "object"}}


def read(row, *ignored):
    return read_chat(("chats.jsonl, line 2", row), Account(ignored))


def said(chat):
    return [{name: value for name, value in each.items() if name != "learnt"} for each in chat.turns]


def sharegpt(*pairs):
    return [{"from": who, "value": value} for who, value in pairs]


SHAREGPT = sharegpt(*zip(["human", "gpt"] * 2, [each["content"] for each in TURNS[1:]], strict=True))
FORMS = {
    "messages": {"messages": TURNS, "prompt": "Q1", "id": 7},
    "case": {" Messages": [{"Role": f"{each['role'].title()} ", "CONTENT": each["content"]} for each in TURNS]},
    "in a string": {"messages": json.dumps(TURNS)},
    "parts": {
        "messages": [each | {"content": [{"type": "text", "text": c} for c in each["content"]]} for each in TURNS]
    },
    "parts under value": {
        "messages": [each | {"content": [{"type": "text", "value": each["content"]}]} for each in TURNS]
    },
    "nulls": {"messages": [each | {"tool_calls": None, "name": None} for each in TURNS], "conversations": None},
    "the system turn twice": {"messages": TURNS, "system": "S"},
    "ShareGPT": {"system": "S", "conversations": SHAREGPT, "tools": "", "images": []},
    "Alpaca": {"system": "S", "history": [["Q1", "R1"]], "instruction": "Q2", "input": "I", "output": "R2"},
    "Alpaca with its text": {
        "system": "S",
        "history": '[["Q1", "R1"]]',
        "instruction": "Q2",
        "input": "I",
        "output": "R2",
        "text": "S\nUser: Q1 Bot: R1\n### Instruction:\nQ2\n### Input:\nI\n### Response:\nR2",
    },
    "Dolly": {"system_prompt": "S", "history": TURNS[1:3], "instruction": "Q2", "context": "I", "response": "R2"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_chat(form):
    chat = read(FORMS[form])
    assert (said(chat), chat.learnt, chat.tools) == (TURNS, [2, 4], None)


def test_only_the_completion_is_learnt_and_the_text_stays_as_it_is():
    assert said(read({"prompt": " Q\r\n\n\n1\ud83d", "completion": 4})) == dialogue(" Q\r\n\n\n1\ufffd", "4")
    assert read({"prompt": TURNS[:4], "completion": TURNS[4:]}).learnt == [4]


CALLING = {
    "OpenAI": [
        turn("assistant", None, tool_calls=[{"id": "7", "function": ADD | {"arguments": '{"a": 1}'}}]),
        turn("tool", "2", tool_call_id="7"),
    ],
    "encoded twice": [
        turn("assistant", "", tool_calls=[ADD | {"id": 7, "arguments": json.dumps('{"a": 1}')}]),
        turn("tool", [{"type": "text", "text": "2"}]),
    ],
    "functions": [turn("assistant", None, function_call=ADD | {"id": "7"}), turn("function", "2", name="add")],
    "ShareGPT": sharegpt(("function_call", json.dumps(ADD | {"id": "7"})), ("observation", "2")),
    "ids beside": [turn("tool_call", json.dumps(ADD), call_id="7"), turn("tool_response", 2, call_id="7")],
    "parts": [turn("assistant", [{"type": "tool_call", "value": json.dumps(ADD | {"id": "7"})}]), turn("tool", "2")],
}


@pytest.mark.parametrize("form", CALLING)
def test_every_form_of_a_call_gives_the_same_turns(form):
    tools = {"functions": [SCHEMA]} if form == "functions" else {"tools": json.dumps([SCHEMA])}
    chat = read({"messages": [TURNS[1], *CALLING[form], TURNS[2]]} | tools)
    assert said(chat)[1:3] == [
        turn("assistant", "", tool_calls=[{"id": "7", "type": "function", "function": ADD}]),
        turn("tool", "2", name="add", tool_call_id="7"),
    ]
    assert (chat.learnt, chat.tools) == ([1, 3], [{"type": "function", "function": SCHEMA}])


def test_calls_join_the_words_before_them_and_results_come_in_their_order():
    calls = [turn("tool_call", json.dumps(ADD | {"id": name})) for name in "ab"]
    results = [turn("tool", name, tool_call_id=name) for name in "ba"]
    _, calling, *rest = read({"messages": [*dialogue("Q", "Let me see."), *calls, *results]}).turns
    assert (calling["content"], [call["id"] for call in calling["tool_calls"]]) == ("Let me see.", ["a", "b"])
    assert [each["content"] for each in rest] == ["a", "b"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [TURNS[1], turn("assistant", "R", reasoning="T")]},
        {"messages": [TURNS[1], turn("assistant", [{"type": "thinking", "thinking": "T"}, {"text": "R"}])]},
        {"question": "Q1", "thinking": "T", "answer": "R"},
    ],
)
def test_reasoning_has_one_name(row):
    assert said(read(row))[1] == turn("assistant", "R", reasoning_content="T")


@pytest.mark.parametrize(
    "switch",
    [{"weight": 0}, {"weight": "0.0"}, {"loss": False}, {"train": False}, {"training": "False"}, {"mask": True}],
    ids=str,
)
def test_a_greeting_and_a_reply_that_is_switched_off_are_only_context(switch):
    assert read({"messages": [turn("assistant", "Hi"), TURNS[1], TURNS[2] | switch, *TURNS[3:]]}).learnt == [4]


MARKS = {"label": False, "Label": "bad", "kto_tag": 0, "is_correct": False, "thumbs_up": False, "rating": "Bad"}


@pytest.mark.parametrize("mark", [{name: value} for name, value in MARKS.items()], ids=str)
def test_a_row_that_is_marked_bad_is_not_learnt(mark):
    assert read({"messages": TURNS} | mark).learnt == []
    assert read({"messages": TURNS} | dict.fromkeys(mark, True)).learnt == [2, 4]


def test_passing_over_all_unknown_fields_keeps_the_switches_that_can_be_read():
    assert read({"messages": [*TURNS[:4], TURNS[4] | {"loss_weight": 0}], "label": "billing"}, "*").learnt == [2]


def test_fields_with_nothing_to_learn_are_named_once_and_the_user_can_name_more(capsys):
    account = Account(["My Notes"])
    row = {"messages": TURNS, "prompt_id": "a1", "source": "the web", "stars": "4.5", "my_notes": "Check this"}
    for line in range(3):
        assert said(read_chat((f"line {line}", row), account)) == TURNS
    account.report()
    assert capsys.readouterr().out == "Fields passed over: 'my_notes', 'prompt_id', 'source', 'stars'\n"
    assert said(read({"messages": [each | {"mood": "Glad"} for each in TURNS], "hint": "Add"}, "*")) == TURNS


def test_a_file_is_read_and_recognised_however_it_was_saved(tmp_path):
    calls = [{"function": {"name": "add", "arguments": {name: 1}}, "type": "function", "id": "1"} for name in "ab"]
    rows = [{"messages": [turn("user", "Qué?"), turn("assistant", "R", tool_calls=[call])]} for call in calls]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    files = {"a.JSONL": lines.encode("utf-8-sig"), "b.jsonl": lines.encode("utf-16")}
    files |= {"c.jsonl.gz": gzip.compress(lines.encode()), "d.json": json.dumps(rows, indent=2).encode()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "e.parquet")
    with (tmp_path / "f.csv").open("w", newline="") as file:
        cells = ([number, json.dumps(row["messages"])] for number, row in enumerate(rows))
        csv.writer(file, delimiter=";").writerows([["My chats"], ["", "Messages"], *cells])
    for path in tmp_path.iterdir():
        chats = [read_chat(record, Account()) for record in read_records(path, is_chat)]
        assert list(map(said, chats)) == [row["messages"] for row in rows], path.name
        assert with_detected_task({"data": str(path)})["task"] == "chat", path.name


@pytest.mark.parametrize(
    ("more", "given", "task"),
    [
        ({}, {"task": "causal-lm"}, "chat"),
        ({"text": "Q R"}, {"task": "causal-lm"}, "causal-lm"),
        ({}, {"task": "causal-lm", "text_field": "prompt"}, "causal-lm"),
        ({"label": True}, {}, "chat"),
        ({"text": "Q R", "Label": 1}, {}, None),
        ({}, {"label_column": "completion"}, None),
        ({}, {"task": "classification"}, "classification"),
    ],
)
def test_rows_that_another_task_can_read_stay_with_it(tmp_path, more, given, task):
    write_rows(tmp_path / "train.jsonl", [{"prompt": "Q", "completion": "R"} | more])
    assert with_detected_task({"data": str(tmp_path)} | given).get("task") == task


def calling(**call):
    return {"messages": [TURNS[1], turn("assistant", "", tool_calls=[call])]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q"}, r" is not a chat: its fields are \['text'\]"),
        ({"messages": {"role": "user"}}, ": 'messages' must be a list"),
        ({"messages": "Q"}, ": cannot read 'messages' as JSON"),
        ({"messages": ["Q"]}, ", turn 1 is a str"),
        ({"messages": [{"content": "Q"}]}, ", turn 1 has no role"),
        ({"messages": [TURNS[0], turn("asistant", "R")]}, ", turn 2 has the role 'asistant'"),
        ({"messages": dialogue(None, "R")}, ", turn 1 has no content"),
        ({"messages": dialogue("Q")}, " has no reply to a user's turn"),
        ({"prompt": "Q", "completion": " "}, ", turn 2 has no content"),
        ({"prompt": "Q", "completion": float("nan")}, " has no reply"),
        ({"question": "Q", "answer": ["this", "or that"]}, ", turn 2 holds a list"),
        ({"messages": TURNS, "documents": [{"text": "D"}]}, " has text in 'documents'.* --ignore-fields documents"),
        ({"messages": TURNS, "source": "a passage " * 30}, " has text in 'source'"),
        ({"prompt": "Q", "completion": "R", "Completion": "Other"}, " has text in 'completion.2'"),
        ({"messages": dialogue([{"text": "Q", "caption": "C"}], "R")}, ", turn 1 has text in 'caption'"),
        ({"prompt": "Q", "chosen": "R", "rejected": "No"}, " has 'chosen'.* preference pairs. TRL's DPOTrainer"),
        ({"messages": TURNS, "images": ["a.png"]}, " has 'images'.* pictures or sound. TRL's SFTTrainer"),
        ({"messages": dialogue([{"type": "image_url"}], "R")}, ", turn 1 has 'image_url'.* TRL"),
        ({"messages": [turn("assistant", "R", weight=0.5)]}, ", turn 1 has 'weight' set to '0.5'"),
        ({"messages": [turn("assistant", "R", mask=1)]}, ", turn 1 has 'mask' set to '1'"),
        ({"messages": TURNS, "label": "toxic"}, " has 'label' set to 'toxic'.* --ignore-fields label"),
        ({"messages": [TURNS[2] | {"train_detail": [{"train": False}]}]}, ", turn 1 has 'train_detail' set to"),
        ({"messages": TURNS, "skip_loss": True}, " has 'skip_loss' set to 'True'"),
        (calling(name="add", loss=False), ", turn 2 has a tool call that is switched off"),
        ({"messages": dialogue("Q", [{"type": "tool_call", "value": ADD, "loss": 0}])}, ", turn 2 holds a part"),
        ({"messages": TURNS, "image_urls": ["a"]}, " has 'image_urls'.* TRL"),
        ({"messages": TURNS, "file_name": "boat.JPG"}, " has text in 'file_name'"),
        ({"messages": TURNS, "source": "这是一段文字。" * 30}, " has text in 'source'"),
        (calling(type="function"), ", turn 2 has a tool call with no name"),
        (calling(name="add", arguments="{1"), ", turn 2: cannot read the arguments of its tool call"),
        ({"messages": dialogue(*"Q" * (MOST_TURNS + 1))}, " has 1,001 turns, and the limit"),
        ({"prompt": "Q" * LONGEST_TEXT, "completion": "R"}, " holds 1,000,... characters, and the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line(row, message):
    with pytest.raises(InputError, match=f"chats.jsonl, line 2{message}"):
        read(row)
