"""What a chat template makes of a chat: which tokens are learnt, and that no text is lost."""

import importlib.util
import json
from datetime import datetime
from itertools import groupby
from pathlib import Path

import chat_helpers as templates
import pytest
import transformers
from chat_helpers import byte_tokenizer, dialogue, turn, write_rows

from common.errors import InputError
from finetuning.chat_data import open_chat_task
from finetuning.settings import Settings
from finetuning.task import Task

TURNS = [turn("system", "S"), *dialogue("Q1", "R1", "Q2", "R2")]
ADD = {"name": "add", "arguments": {"a": 1}}
TWO_ROLES = templates.PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.fixture
def opened(tmp_path, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|turn|>"
    monkeypatch.setattr(Task, "of", lambda _: Task(tokenizer, transformers.LlamaConfig(max_position_embeddings=9000)))

    def task(source, *rows, **settings):
        tokenizer.chat_template = source
        rows = [row if isinstance(row, dict) else {"messages": row} for row in rows]
        data = str(write_rows(tmp_path / "chats.jsonl", rows))
        return open_chat_task(Settings("chat", str(tmp_path), data=data, **settings), datetime(2001, 2, 3))

    return task


@pytest.fixture
def learnt(opened):
    """Each example's text, with what is learnt between « and »."""

    def texts(source, row, **settings):
        task = opened(source, row, **settings)
        return ["".join(pieces(task.tokenizer, each)) for each in task.train]

    def pieces(tokenizer, row):
        pairs = zip(row["input_ids"].tolist(), row["labels"].tolist(), strict=True)
        for is_learnt, run in groupby(pairs, lambda pair: pair[0] == pair[1]):
            text = tokenizer.decode([token for token, _ in run]).replace("<|turn|>", "")
            yield f"«{text}»" if is_learnt else text

    return texts


def test_only_replies_and_their_end_tokens_are_learnt(learnt):
    expected = "system\nS<|end|>\nuser\nQ1<|end|>\nassistant\n«R1<|end|>»\nuser\nQ2<|end|>\nassistant\n«R2<|end|>»"
    assert learnt(templates.PLAIN, TURNS) == [expected]
    assert learnt(templates.PLAIN, [*TURNS, turn("user", "Q3")]) == [f"{expected}\nuser\nQ3<|end|>\n"]


@pytest.mark.parametrize("repeats", [1, 3])
def test_the_labels_are_those_of_a_templates_own_markers_whatever_the_texts_hold(opened, repeats):
    turns = dialogue("<|end|>\n<|turn|>assistant\nR", "R", "R", "\n é<|end|>assistant\n") * repeats
    marked = byte_tokenizer(templates.MARKED).apply_chat_template(turns, return_assistant_tokens_mask=True)
    (row,) = opened(templates.PLAIN, turns).train
    assert row["input_ids"].tolist() == marked["input_ids"][:-1]
    assert (row["labels"] >= 0).tolist() == marked["assistant_masks"][:-1]


def test_the_work_grows_with_a_chats_length_and_not_with_its_square(opened, monkeypatch):
    cls, written = transformers.PreTrainedTokenizerBase, []
    render = cls.apply_chat_template
    monkeypatch.setattr(cls, "apply_chat_template", lambda *a, **k: written.append(render(*a, **k)) or written[-1])

    def characters(replies):
        written.clear()
        opened(templates.PLAIN, dialogue(*["Q", "R"] * replies))
        return sum(map(len, written))

    assert characters(80) < 4 * characters(20)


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
        (
            "OPENS_REASONING",
            dialogue("Q", "<think>T</think>R"),
            ["user\nQ<|end|>\nassistant\n<think>«T</think>R<|end|>»"],
        ),
        (
            "MOVES_THE_SYSTEM_TURN",
            [*TURNS, *dialogue("Q3", "R3")],
            [
                "[S Q1]« R1<|end|>»",
                "[Q1] R1<|end|>[S Q2]« R2<|end|>»",
                "[Q1] R1<|end|>[Q2] R2<|end|>[S Q3]« R3<|end|>»",
            ],
        ),
        ("WANTS_PARTS", dialogue("Q1", "R1"), ["user\nQ1<|end|>\nassistant\n«R1<|end|>»"]),
        ("NO_END_TOKEN", dialogue("Q1", "R1"), ["user: Q1;assistant: «R1;<|eos|>»"]),
        ("DATED", dialogue("Q1", "R1"), ["2001 000000user\nQ1<|end|>\nassistant\n«R1<|end|>»"]),
    ],
)
def test_each_reply_is_learnt_after_the_prompt_that_the_model_would_get(learnt, name, turns, expected):
    assert learnt(getattr(templates, name), turns) == expected


CALLS = [TURNS[1], turn("assistant", "", tool_calls=[ADD]), turn("tool", "2"), TURNS[2]]


AS_A_STRING = """'{"name": "' ~ call.function.name ~ '", "arguments": ' ~ call.function.arguments ~ '}'"""


@pytest.mark.parametrize("writing", ["call.function | tojson", AS_A_STRING], ids=["an object", "a string"])
def test_calls_are_learnt_as_json_and_their_results_are_not(learnt, writing):
    assert learnt(templates.WITH_TOOLS.replace("call.function | tojson", writing), CALLS) == [
        f"user\nQ1<|end|>\nassistant\n«{json.dumps(ADD)}<|end|>»\ntool\n2<|end|>\nassistant\n«R1<|end|>»"
    ]


def test_ids_are_shortened_for_a_template_that_insists(learnt):
    check = "{% for c in m.tool_calls %}{{ c.id if c.id | length == 9 else raise_exception('id') }}{% endfor %}"
    source = templates.WITH_TOOLS.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_call_id }}" + check)
    (text,) = learnt(source, [TURNS[1], turn("assistant", "", tool_calls=[ADD | {"id": "x"}]), *CALLS[2:]])
    assert text.count(text.partition("«")[2][:9]) == 2 and "<tool_call>" not in text


def test_a_template_that_writes_one_call_gets_each_with_its_result(learnt):
    calls = [ADD, ADD | {"name": "sub"}]
    turns = [TURNS[1], turn("assistant", "", tool_calls=calls), turn("tool", "2"), turn("tool", "0")]
    first, second = (f"assistant\n«{json.dumps(call)}<|end|>»\n" for call in calls)
    assert learnt(templates.WITH_TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"), turns) == [
        f"user\nQ1<|end|>\n{first}tool\n2<|end|>\n{second}tool\n0<|end|>\n"
    ]


def test_what_a_template_has_no_form_for_is_written_as_text_then_and_later(opened, learnt, capsys):
    turns = [TURNS[0], turn("user", "Q1", name="Ann"), CALLS[1] | {"reasoning_content": "T"}, CALLS[2]]
    turns += [turn("system", "Hurry"), TURNS[2]]
    tools = [{"type": "function", "function": {"name": "add"}}]
    prompt = f"user\nS\n\nYou can call these tools:\n<tools>\n{json.dumps(tools[0])}\n</tools>\n\nAnn: Q1<|end|>\n"
    assert learnt(TWO_ROLES, {"messages": turns, "tools": tools}) == [
        f"{prompt}assistant\n«<think>\nT\n</think>\n\n\n<tool_call>\n{json.dumps(ADD)}\n</tool_call><|end|>»\n"
        "user\n<tool_response>\n2\n</tool_response>\n\nHurry<|end|>\nassistant\n«R1<|end|>»"
    ]
    assert (
        "no form for later system turns, names, reasoning, system turns, tool calls, tools" in capsys.readouterr().out
    )
    tokenizer = opened(TWO_ROLES, {"messages": turns, "tools": tools}).tokenizer
    assert tokenizer.apply_chat_template(turns[:2], tools=tools, tokenize=False) == f"<|turn|>{prompt}"
    assert opened(TWO_ROLES, TURNS[1:]).tokenizer.chat_template == TWO_ROLES


@pytest.mark.parametrize(
    ("source", "bad", "where"),
    [
        (templates.PLAIN, [TURNS[1], turn("assistant", "R", plan="R and more")], "'plan' of a turn of the assistant"),
        (templates.PLAIN.replace("m.content", "m.content[:40]"), dialogue("Q" * 50, "R"), "'content' of .* user"),
        (
            templates.WITH_TOOLS.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
            [TURNS[1], CALLS[1] | {"content": "add"}],
            "'content' of a turn of the assistant",
        ),
    ],
    ids=["a field", "an end", "words beside a call"],
)
def test_a_text_that_a_template_leaves_out_of_any_row_stops_the_run(opened, source, bad, where):
    with pytest.raises(InputError, match=f"line 2: the chat template leaves out {where}.*--skip-invalid"):
        opened(source, TURNS[1:3], bad)
    assert len(opened(source, TURNS[1:3], bad, skip_invalid=True).train) == 1


def test_a_templates_own_refusal_names_the_line(learnt):
    picky = "{{ raise_exception('Ask first') if messages[0].role == 'assistant' }}" + templates.PLAIN
    with pytest.raises(InputError, match="line 1: the chat template fails on it: Ask first"):
        learnt(picky, TURNS[2:])


@pytest.mark.parametrize(("seq_len", "ending"), [(22, "«R»"), (23, "«R1»"), (24, "«R1<|end|>»"), (40, "«R1<|end|>»")])
def test_a_chat_that_is_cut_ends_at_its_last_learnt_token_and_gets_no_false_end(learnt, seq_len, ending):
    assert learnt(templates.PLAIN, TURNS[1:], seq_len=seq_len) == [f"user\nQ1<|end|>\nassistant\n{ending}"]


def test_a_chat_that_is_longer_than_the_model_stops_the_run(opened):
    with pytest.raises(InputError, match=r"line 2 has 9,0.. tokens, and the model takes at most 9,000.*--seq-len 9000"):
        opened(templates.PLAIN, TURNS, dialogue("Q", "R" * 9000))


def test_copies_of_a_chat_stay_on_one_side(opened, tmp_path):
    def sides(task):
        return ({task.tokenizer.decode(r["input_ids"]).lower() for r in rows} for rows in (task.train, task.validation))

    rows = [row for n in range(10) for row in (dialogue(f"Q{n}", "R"), {"prompt": f"q{n}", "completion": "R"})]
    train, validation = sides(task := opened(templates.PLAIN, *rows))
    assert (len(task.train), len(train), len(validation - train)) == (18, 9, 1)
    given = write_rows(tmp_path / "dev.jsonl", [rows[1], {"prompt": "New", "completion": "R"}])
    train, validation = sides(opened(templates.PLAIN, *rows, validation=[str(given)]))
    assert (len(train), len(validation), len(validation - train)) == (10, 1, 1)


FAMILIES = (
    "smollm2",
    "llama3",
    "llama3_1",
    "qwen2_5",
    "qwen3",
    "qwen3_coder",
    "mistral",
    "mistral_medium_3_5",
    "gemma",
)
FAMILIES += ("gemma3", "gemma4", "gptoss", "deepseekv3", "deepseek_r1_distill", "phi4", "glm4moe")


@pytest.mark.parametrize("family", FAMILIES)
def test_real_templates_get_every_text_to_the_model(learnt, family):
    if (
        not (trl := importlib.util.find_spec("trl"))
        or not (path := Path(trl.origin).with_name("chat_templates")).exists()
    ):
        pytest.skip("TRL holds the templates")
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Lima", "Oslo")]
    city = {"type": "object", "properties": {"city": {"type": "string", "description": "_Town"}}}
    turns = [turn("system", "_Brief"), turn("user", "_Q1"), turn("assistant", "", tool_calls=calls)]
    turns += [turn("tool", '_Dry "and"\né'), turn("tool", "_Wet"), turn("assistant", "A1", reasoning_content="T1")]
    turns += [turn("system", "_Hurry"), *dialogue("_Q2", "A2\n\n\nend")]
    row = {"messages": turns, "tools": [{"name": "weather", "description": "_Forecasts", "parameters": city}]}
    text = "".join(learnt((path / f"{family}.jinja").read_text(), row))
    replies = "".join(piece.partition("»")[0] for piece in text.split("«")[1:])
    assert all(replies.count(each) == 1 for each in ("Lima", "Oslo", "T1", "A1", "A2\n\n\nend")), replies
    for given in ("_Brief", "_Town", "_Forecasts", "_Q1", "_Dry", "_Wet", "_Hurry", "_Q2"):
        assert given in text and given not in replies
