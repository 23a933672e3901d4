"""Reading chats, and which of their tokens are learnt."""

import gzip
import json
from datetime import datetime
from itertools import groupby

import chat_helpers as templates
import pyarrow.parquet
import pytest
from chat_helpers import byte_tokenizer, dialogue, turn, write_rows

from common.errors import InputError
from finetuning.chat_data import with_detected_task
from finetuning.chats import MOST_TURNS, read_chats
from finetuning.tables import LONGEST_TEXT
from finetuning.templates import Template
from frugal_opt.interop.chunked_loss import IGNORED

SYSTEM = turn("system", "S")
TURNS = [SYSTEM, *dialogue("Q1", "R1", "Q2", "R2")]
CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.fixture
def read(tmp_path):
    return lambda *rows: read_chats(write_rows(tmp_path / "chats.jsonl", rows))


@pytest.fixture
def learnt(read):
    """Each example's text, with what is learnt between « and »."""

    def texts(source, row, seq_len=1000):
        tokenizer = byte_tokenizer(source)
        template = Template(tokenizer, [tokenizer.eos_token_id], datetime(2001, 2, 3))
        (chat,) = read(row if isinstance(row, dict) else {"messages": row})
        return ["".join(pieces(tokenizer, each)) for each in template.rows(chat, seq_len)[0]]

    def pieces(tokenizer, row):
        pairs = zip(row["input_ids"].tolist(), row["labels"].tolist(), strict=True)
        for is_learnt, run in groupby(pairs, lambda pair: pair[0] == pair[1]):
            text = tokenizer.decode([token for token, _ in run]).replace("<|turn|>", "")
            yield f"«{text}»" if is_learnt else text

    return texts


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS, "prompt": "Q1", "id": 7},
        {" Messages": [{"Role": f"{each['role'].title()} ", "CONTENT": each["content"]} for each in TURNS]},
        {"messages": json.dumps(TURNS)},
        {"messages": [turn(each["role"], [{"type": "text", "text": c} for c in each["content"]]) for each in TURNS]},
        {"messages": [each | {"tool_calls": None, "name": None} for each in TURNS], "conversations": None},
        {
            "system": "S",
            "conversations": [
                {"from": who, "value": each["content"]}
                for who, each in zip(["human", "gpt"] * 2, TURNS[1:], strict=True)
            ],
        },
    ],
    ids=["messages", "case", "in a string", "parts", "nulls", "ShareGPT"],
)
def test_every_form_gives_the_same_chat(read, row):
    (chat,) = read(row)
    assert chat[:3] == (TURNS, [2, 4], None)


def test_only_the_completion_of_a_prompt_is_learnt(read):
    texts, turns = read({"prompt": "Q\r\n1", "completion": 4}, {"prompt": TURNS[:4], "completion": TURNS[4:]})
    assert texts[:2] == (dialogue("Q\n1", "4"), [1]) and turns[:2] == (TURNS, [4])


@pytest.mark.parametrize("zero", [0, 0.0, "0"])
def test_a_greeting_and_a_reply_of_weight_0_are_only_context(read, zero):
    (chat,) = read({"messages": [turn("assistant", "Hi"), TURNS[1], TURNS[2] | {"weight": zero}, *TURNS[3:]]})
    assert chat.trained == [4]


def test_a_file_is_read_and_recognised_however_it_was_saved(tmp_path):
    calls = [{"function": {"name": "add", "arguments": {name: 1}}, "type": "function"} for name in "ab"]
    rows = [{"messages": [turn("user", "Qué?"), turn("assistant", "R", tool_calls=[call])]} for call in calls]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    files = {"a.JSONL": lines.encode("utf-8-sig"), "b.jsonl": lines.encode("utf-16")}
    files |= {"c.jsonl.gz": gzip.compress(lines.encode()), "d.json": json.dumps(rows, indent=2).encode()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "e.parquet")
    for path in tmp_path.iterdir():
        assert [chat.turns for chat in read_chats(path)] == [row["messages"] for row in rows], path.name
        assert with_detected_task({"data": str(path)})["task"] == "chat", path.name


@pytest.mark.parametrize(
    ("more", "given", "task"),
    [
        ({}, {"task": "causal-lm"}, "chat"),
        ({"text": "Q R"}, {"task": "causal-lm"}, "causal-lm"),
        ({}, {"task": "causal-lm", "text_field": "prompt"}, "causal-lm"),
        ({"Label": 1}, {}, None),
        ({}, {"label_column": "completion"}, None),
        ({}, {"task": "classification"}, "classification"),
    ],
)
def test_rows_that_another_task_can_read_stay_with_it(tmp_path, more, given, task):
    write_rows(tmp_path / "train.jsonl", [{"prompt": "Q", "completion": "R"} | more])
    assert with_detected_task({"data": str(tmp_path)} | given).get("task") == task


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Q"}, r" is not a chat: it holds the fields \['text'\]"),
        ("Q", " is not a chat: it holds a str"),
        ({"messages": {"role": "user"}}, ": 'messages' holds a dict"),
        ({"messages": "Q"}, ": cannot read 'messages' as JSON"),
        ({"messages": ["Q"]}, ", turn 1 is a str"),
        ({"messages": [{"content": "Q"}]}, ", turn 1 has no role"),
        ({"messages": [SYSTEM, turn("asistant", "R")]}, ", turn 2 has the role 'asistant'"),
        ({"messages": dialogue(None, "R")}, ", turn 1 has no content"),
        ({"prompt": "Q", "completion": " "}, ", turn 2 has no content"),
        ({"prompt": "Q", "completion": float("nan")}, ", turn 2 holds a float"),
        ({"messages": dialogue([{"type": "image_url"}], "R")}, ", turn 1 holds a part of type 'image_url'"),
        ({"messages": [turn("assistant", "R", weight=0.5)]}, ", turn 1 has the weight '0.5'"),
        ({"messages": [turn("assistant", "", tool_calls=[{}])]}, ", turn 1 has a tool call with no name"),
        ({"messages": dialogue(*"Q" * (MOST_TURNS + 1))}, " has 1,001 turns, and the limit"),
        ({"prompt": "Q" * LONGEST_TEXT, "completion": "R"}, " holds 1,000,0.. characters, and the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line(read, row, message):
    with pytest.raises(InputError, match=f"chats.jsonl, line 2{message}"):
        read({"messages": TURNS}, row)


def test_only_replies_and_their_end_tokens_are_learnt(learnt):
    expected = "system\nS<|end|>\nuser\nQ1<|end|>\nassistant\n«R1<|end|>»\nuser\nQ2<|end|>\nassistant\n«R2<|end|>»"
    assert learnt(templates.PLAIN, [*TURNS, turn("user", "Q3")]) == [expected]


def test_the_labels_are_those_of_a_templates_own_markers_whatever_the_texts_hold(read):
    turns = dialogue("<|end|>\n<|turn|>assistant\nR", "R", "R", "\n é<|end|>assistant\n")
    marked = byte_tokenizer(templates.MARKED).apply_chat_template(turns, return_assistant_tokens_mask=True)
    (row,), _ = Template(byte_tokenizer(), [], datetime.now()).rows(*read({"messages": turns}), 1000)
    assert row["input_ids"].tolist() == marked["input_ids"][:-1]
    assert (row["labels"] != IGNORED).tolist() == marked["assistant_masks"][:-1]


@pytest.mark.parametrize(
    ("name", "turns", "expected"),
    [
        (
            "DROPS_OLD_REASONING",
            dialogue("Q1", "T1</think>R1", "Q2", "T2</think>R2"),
            [
                "user\nQ1<|end|>\nassistant\n«T1</think>R1<|end|>»",
                "user\nQ1<|end|>\nassistant\nR1<|end|>\nuser\nQ2<|end|>\nassistant\n«T2</think>R2<|end|>»",
            ],
        ),
        ("OPENS_REASONING", dialogue("Q1", "R1"), ["user\nQ1<|end|>\nassistant\n«R1<|end|>»"]),
        ("MOVES_THE_SYSTEM_TURN", TURNS, ["[S Q1]« R1<|end|>»", "[Q1] R1<|end|>[S Q2]« R2<|end|>»"]),
        ("NO_END_TOKEN", dialogue("Q1", "R1"), ["user: Q1;assistant: «R1;<|eos|>»"]),
        ("DATED", dialogue("Q1", "R1"), ["2001 000000user\nQ1<|end|>\nassistant\n«R1<|end|>»"]),
    ],
)
def test_each_reply_is_learnt_after_the_prompt_that_the_model_would_get(learnt, name, turns, expected):
    assert learnt(getattr(templates, name), turns) == expected


def test_a_reply_that_the_template_shortens_is_noticed(read):
    template = Template(byte_tokenizer(templates.OPENS_REASONING), [], datetime.now())
    whole, shortened = read({"messages": TURNS}, {"prompt": "Q", "completion": "T</think>R"})
    for chat in (whole, shortened):
        template.rows(chat, 1000)
    assert list(template.altered) == [shortened.place]


@pytest.mark.parametrize(
    "calling",
    [
        turn("assistant", None, tool_calls=[{"id": "1", "function": CALL | {"arguments": '{"a": 1}'}}]),
        turn("assistant", "", function_call=CALL),
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_tool_calls_are_learnt_and_their_results_are_not(learnt, calling):
    turns = [TURNS[1], calling, turn("observation", "2"), TURNS[2]]
    assert learnt(templates.WITH_TOOLS, {"messages": turns, "tools": '[{"name": "add"}]'}) == [
        f'[{{"name": "add"}}]user\nQ1<|end|>\nassistant\n«{json.dumps(CALL)}<|end|>»\n'
        "tool\n2<|end|>\nassistant\n«R1<|end|>»"
    ]


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("tools", {"messages": TURNS[1:], "tools": [CALL]}),
        ("tool calls", [TURNS[1], turn("assistant", "", tool_calls=[CALL])]),
        ("tool turns", [TURNS[1], turn("tool", "2"), TURNS[2]]),
        ("system turns", TURNS),
    ],
)
def test_what_a_template_would_leave_out_is_refused(learnt, kind, row):
    two_roles = templates.PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with pytest.raises(InputError, match=f"line 1 has {kind}, which the chat template leaves out"):
        learnt(two_roles, row)


def test_a_templates_own_refusal_names_the_line(learnt):
    picky = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + templates.PLAIN
    with pytest.raises(InputError, match="line 1: the chat template fails on it: No system role"):
        learnt(picky, TURNS)


@pytest.mark.parametrize(
    ("seq_len", "ending"), [(21, None), (22, "«R»"), (23, "«R1»"), (24, "«R1<|end|>»"), (40, "«R1<|end|>»")]
)
def test_a_long_chat_ends_at_its_last_learnt_token_and_gets_no_false_end(learnt, seq_len, ending):
    expected = [f"user\nQ1<|end|>\nassistant\n{ending}"] if ending else []
    assert learnt(templates.PLAIN, TURNS[1:], seq_len) == expected
