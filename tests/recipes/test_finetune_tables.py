import csv
import gzip
import io
import json
import math

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from transformers import EvalPrediction

from common.errors import InputError
from finetuning import glue, labels
from finetuning.labelled_data import load_examples, open_labelled_task
from finetuning.settings import Settings

ROWS = [
    ("Plain", "1"),
    ('She said "no", twice; really', "0"),
    ('"An open quote', "1"),
    ("Two\nlines, café", "0"),
    ("NA", "1"),
    ("007", "0"),
]


def delimited(rows, delimiter=",", header=("text", "label"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


def records(rows=ROWS):
    return [{"id": index, "text": text, "label": int(label)} for index, (text, label) in enumerate(rows)]


def json_lines(rows=ROWS):
    return "".join(json.dumps(record) + "\n" for record in records(rows))


def load(tmp_path, name, content, **settings):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    settings = Settings(data=str(path), validation=[str(path)], **settings)
    return load_examples(settings), settings


def class_names(splits, settings):
    return labels.output_names(*splits, settings)


def scores(outputs, targets):
    return labels.scores_of(EvalPrediction(outputs, targets))


def rows_in(splits):
    return [(*example.texts, example.label) for example in splits[0]]


SAVED = {
    "plain.csv": delimited(ROWS),
    "excel.CSV": "\ufeff" + delimited(ROWS).replace("\n", "\r\n") + ",\r\n,\r\n",
    "old mac.csv": delimited(ROWS).replace("\n", "\r"),
    "semicolons.csv": delimited(ROWS, ";"),
    "hint.csv": "sep=;\n" + delimited(ROWS, ";"),
    "title.csv": "Exported on Monday\n\n" + delimited(ROWS),
    "quoted.csv": delimited(ROWS, quoting=csv.QUOTE_ALL),
    "index.csv": delimited([(index, *row) for index, row in enumerate(ROWS)], header=("", " Text", "LABEL ")),
    "joined.csv": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
    "tabs.csv": delimited(ROWS, "\t"),
    "pandas.tsv": delimited(ROWS, "\t"),
    "unicode.txt": delimited(ROWS, "\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(delimited(ROWS).encode()),
    "lines.jsonl": "\ufeff" + json_lines().replace("\n", "\r\n\r\n"),
    "list.json": json.dumps(records(), indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert rows_in(load(tmp_path, name, SAVED[name])[0]) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records()), sink := io.BytesIO())
    assert rows_in(load(tmp_path, "rows.parquet", sink.getvalue())[0]) == ROWS


def test_another_encoding_is_asked_for_and_not_guessed(tmp_path):
    content = delimited(ROWS).encode("cp1252")
    with pytest.raises(InputError, match=r"ansi\.csv is not UTF-8.*--encoding cp1252"):
        load(tmp_path, "ansi.csv", content)
    assert rows_in(load(tmp_path, "ansi.csv", content, encoding="cp1252")[0]) == ROWS


@pytest.mark.parametrize("settings", [{"task": "cola"}, {"text_column": "4", "label_column": "2"}])
def test_a_tsv_with_no_header_and_no_quoting_keeps_its_quotes(tmp_path, settings):
    rows = [('"An open quote', "1"), ("Between, them", "0"), ('and its end"', "1"), ('"Whole"', "0")]
    content = "".join(f"src\t{label}\t\t{text}\n" for text, label in rows)
    assert rows_in(load(tmp_path, "train.tsv", content, **settings)[0]) == rows


@pytest.mark.parametrize(
    ("task", "layout"),
    [(task, layout) for task in glue.TASKS for layout in glue.TASKS[task].layouts if layout[0] != "4"],
)
def test_each_glue_task_finds_its_columns(tmp_path, task, layout):
    row = ("one", "two", "1")[-len(layout) :]
    content = delimited([(9, *reversed(row))], "\t", header=("index", *reversed(layout)))
    assert rows_in(load(tmp_path, "train.tsv", content, task=task)[0]) == [row]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,stars\nfine,1\n", r"a\.csv, line 2 has no column 'label'\. Its columns: 'text', 'stars'"),
        ("a.csv", "body;label\nfine;1\n", r"a\.csv, line 2 has no column 'text'\. Its columns: 'body', 'label'"),
        ("a.csv", "My export\ntext,stars\nfine,1\n", r"no column 'label'\. Its columns: 'text', 'stars'"),
        ("a.csv", "My export,\ntext,stars\nfine,1\n", r"no column 'label'\. Its columns: 'text', 'stars'"),
        ("a.csv", "text,label,note\nfine,1,\ngood, but long,0,\n", r"a\.csv, line 3 has 4 cells"),
        ("a.tsv", 'text\tlabel\n"open\t1\t\nmiddle\t0\nshut"\t1\nmore\t0\n', "line 2: a quote opens here .* line 4"),
        *(
            ("a.csv", f"text,label\nx,1\ny,0\nz,{mark}\n", "line 4 has the label .* marks a missing value")
            for mark in ("NA", "#N/A", "NULL", "nan", "#REF!")
        ),
        ("a.jsonl", json_lines() + '{"text": "x"}', r"a\.jsonl, line 7 has no column 'label'"),
        ("a.csv", "", r"a\.csv has no rows"),
        ("a.csv", ",\n,\n", r"a\.csv has no rows"),
        ("a.csv", "text,label\n\n", r"a\.csv has no rows"),
        ("a.json", "[]", r"a\.json has no rows"),
        ("a.csv", "text,label\nfine,1\nunmarked,\n", r"a\.csv, line 3 has no label"),
        ("a.csv", "text,label\nfine,1\nwell, fine,0\n", r"a\.csv, line 3 has 3 cells"),
        ("a.csv", "id,text,label\n1,fine,1\nTotal,,1\n", r"a\.csv, line 3 has no text"),
        ("a.csv", "text,label\nx,good\ny,bad\nz,good.\n", r"line 4 has the label 'good\.'"),
        ("a.csv", "text,label\nfine,1\nalone\n", r"a\.csv, line 3 has 1 cells"),
        ("a.csv", 'text,label\nfine,1\n"open,0\nmore,1\n', r"a\.csv, line 3: a quoted cell does not end"),
        ("a.jsonl", '{"text": null, "label": 1}', r"a\.jsonl, line 1 has nothing in column 'text'"),
        ("a.jsonl", '{"text": "x", "label": [1, 2]}', r"a\.jsonl, line 1: column 'label' holds a list"),
        ("a.jsonl", json_lines() + "{oops}", r"a\.jsonl, line 7 is not JSON"),
        ("a.parquet", "not parquet", r"Cannot read .*a\.parquet as Parquet"),
        ("a.csv", "text,label\nx,1\ny,1\n", r"a\.csv: the training rows have only the label '1'"),
        ("a.csv", "text,label\nx,Good\ny,bad\nz,good\n", r"a\.csv, line 4 has the label 'good', and .*line 2"),
        ("a.csv", delimited([("x", index / 7) for index in range(30)]), "30 different labels.*--task regression"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        class_names(*load(tmp_path, name, content))


@pytest.mark.parametrize("line", [0, 2, 4])
def test_a_spare_tab_does_not_make_a_tsv_quoted(tmp_path, line):
    rows = [('"open', "1"), ("middle", "0"), ('shut"', "1"), ("more", "0")]
    lines = ["\t".join(row) + "\t" * (number == line) for number, row in enumerate([("text", "label"), *rows])]
    assert rows_in(load(tmp_path, "a.tsv", "\n".join(lines))[0]) == rows


@pytest.mark.parametrize("header", [("text", "label"), ("label", "text")])
def test_a_quoted_tsv_keeps_tabs_and_line_breaks(tmp_path, header):
    rows = [("def f():\n\treturn 1", "1"), ("a\tb", "0"), ("plain", "1")]
    content = delimited([row if header[0] == "text" else row[::-1] for row in rows], "\t", header)
    assert rows_in(load(tmp_path, "a.tsv", content)[0]) == rows


@pytest.mark.parametrize("content", ["text,label\nx,1,\ny,0\n", "text,label,note\nx,1,,\ny,0,seen,\n"])
def test_a_delimiter_may_end_a_line(tmp_path, content):
    assert rows_in(load(tmp_path, "a.csv", content)[0]) == [("x", "1"), ("y", "0")]


def test_a_glue_task_knows_its_labels(tmp_path):
    with pytest.raises(InputError, match=r"line 4 has the unknown label '-1'. The labels are '0', '1'"):
        class_names(*load(tmp_path, "a.csv", "sentence,label\nx,1\ny,0\nz,-1\n", task="sst2"))
    words = load(tmp_path, "a.csv", "premise,hypothesis,label\nx,y,neutral\ny,x,entailment\n", task="mnli")
    assert class_names(*words) == ["entailment", "neutral", "contradiction"]


@pytest.mark.parametrize(
    "own", [{"task": "rte"}, {"labels": ["0", "1"]}, {"task": "stsb"}, {"task": "regression"}], ids=str
)
def test_training_rows_with_one_label_are_refused(tmp_path, own):
    (tmp_path / "train.csv").write_text("sentence1,sentence2,label\nx,y,1\ny,x,1\n")
    (tmp_path / "dev.csv").write_text("sentence1,sentence2,label\nx,y,0\ny,x,1\n")
    with pytest.raises(InputError, match="the training rows have only the label '1'"):
        open_labelled_task(Settings(data=str(tmp_path), **own))


@pytest.mark.parametrize(("task", "spare"), [("mrpc", "dev_ids.tsv"), ("mnli", "dev_mismatched.tsv")])
def test_a_glue_folder_validates_on_the_hubs_split(tmp_path, task, spare):
    for name in ("train.tsv", "dev.tsv", spare):
        (tmp_path / name).write_text(delimited([("x", "y", 1)], "\t", ("sentence1", "sentence2", "gold_label")))
    assert len(load_examples(Settings(task, data=str(tmp_path), label_column="gold_label"))[1]) == 1


def test_an_unlabelled_file_in_a_folder_can_be_left_out(tmp_path):
    (tmp_path / "train.csv").write_text(delimited(ROWS))
    (tmp_path / "test.csv").write_text("id,text\n1,fine\n")
    with pytest.raises(InputError, match=r"test\.csv, line 2 has no column 'label'.*name the others with --data"):
        load_examples(Settings(data=str(tmp_path)))


def test_a_lone_label_is_pointed_out_and_never_held_out(tmp_path, capsys):
    for lone in range(50):
        rows = [(index, "pso" if index == lone else ("pos", "neg")[index % 2]) for index in range(50)]
        (path := tmp_path / "all.csv").write_text(delimited(rows))
        settings = Settings(data=str(path))
        assert class_names(load_examples(settings), settings) == ["neg", "pos", "pso"]
        assert f"line {lone + 2} has the label 'pso'" in capsys.readouterr().out


def test_a_header_is_not_taken_for_an_example(tmp_path):
    with pytest.raises(InputError, match="line 1 looks like a header"):
        load(tmp_path, "a.csv", delimited(ROWS), text_column="1", label_column="2")


def test_an_unknown_label_names_its_file_and_line(tmp_path):
    (tmp_path / "train.csv").write_text(delimited(ROWS))
    (tmp_path / "dev.csv").write_text(delimited([("a", "0"), ("b", "2")]))
    settings = Settings(data=str(tmp_path))
    with pytest.raises(InputError, match=r"dev\.csv, line 3 has the unknown label '2'.* are '0', '1'"):
        class_names(load_examples(settings), settings)
    listed = Settings(data=str(tmp_path), labels=["2", "1", "0"])
    assert class_names(load_examples(listed), listed) == ["2", "1", "0"]


@pytest.mark.parametrize(
    ("labels", "names"),
    [(["10", "2", "2.0", " 2", "-1"], ["-1", "2", "10"]), (["TRUE", "true", "False"], ["false", "true"])],
)
def test_labels_are_sorted_and_spreadsheet_spellings_agree(tmp_path, labels, names):
    assert class_names(*load(tmp_path, "a.csv", delimited([("x", label) for label in labels]))) == names


def test_regression_needs_numbers(tmp_path):
    splits, settings = load(tmp_path, "a.csv", "text;score\nx;3.5\ny;3,5\n", task="regression")
    assert labels.target_of(splits[0][0], settings) == 3.5
    with pytest.raises(InputError, match="line 3 has the label '3,5'"):
        class_names(splits, settings)


def test_a_folder_is_split_by_name_and_its_copies_are_left_out(tmp_path):
    (tmp_path / "original").mkdir()
    for name, count in {"train.tsv": 6, "dev_a.tsv": 1, "dev_b.tsv": 2, "test.tsv": 3, "original/train.tsv": 4}.items():
        (tmp_path / name).write_text(delimited(ROWS[:count], "\t"))
    splits = load_examples(Settings(data=str(tmp_path)))
    assert list(map(len, splits)) == [6, 3]


def test_a_tenth_is_held_out_with_its_copies_whatever_the_seed(tmp_path):
    (path := tmp_path / "all.csv").write_text(delimited([(index, index // 25) for index in range(50)] * 2))
    first, second = (load_examples(Settings(data=str(path), seed=seed)) for seed in (0, 1))
    assert first == second
    assert [len({example.texts for example in split}) for split in first] == [45, 5]


@pytest.mark.parametrize("title", ["Not what I hoped for", "和我想的不一样"])
def test_sentences_in_a_column_that_was_not_chosen_are_not_dropped_unasked(tmp_path, capsys, title):
    content = f"id,title,text,label\n1,Short,Fine,1\n2,{title},Poor,0\n"
    with pytest.raises(InputError, match=r"line 3 has text in 'title'.*--text-column.*--ignore-fields title"):
        load(tmp_path, "a.csv", content)
    for own in ({"ignore_fields": ["title"]}, {"text_column": ["text"]}):
        assert rows_in(load(tmp_path, "a.csv", content, **own)[0]) == [("Fine", "1"), ("Poor", "0")]
        assert "'title'" in capsys.readouterr().out.partition("Fields passed over")[2]


def test_scores_have_their_textbook_values():
    targets, predictions = np.array([1] * 8 + [0] * 4), np.array([1] * 6 + [0] * 2 + [1] + [0] * 3)
    assert scores(np.eye(2)[predictions], targets) == pytest.approx(
        {"accuracy": 9 / 12, "f1": 12 / 15, "matthews_correlation": (6 * 3 - 1 * 2) / math.sqrt(7 * 8 * 4 * 5)}
    )
    assert scores(np.eye(2)[[1] * 12], targets)["matthews_correlation"] == 0
    assert scores(np.array([[1.0], [2], [2], [7]]), np.array([1.0, 2, 3, 4])) == pytest.approx(
        {"pearson_correlation": 9 / math.sqrt(22 * 5), "spearman_correlation": 4.5 / math.sqrt(4.5 * 5)}
    )


def test_f1_of_several_classes_is_the_mean_over_those_that_occur():
    found = scores(np.eye(4)[[0, 0, 1, 2]], np.array([0, 1, 1, 1]))
    assert found["f1"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("outputs", "targets"), [([0, 0], [0, 1]), ([0, 1], [0, 0]), ([0, 0], [0, 0]), ([0], [0])])
def test_what_is_constant_scores_zero_without_a_warning(outputs, targets):
    classified = scores(np.eye(2)[outputs], np.array(targets))
    assert (classified["f1"], classified["matthews_correlation"]) == (0, 0)
    assert list(scores(np.array(outputs), np.array(targets)).values()) == [0, 0]


def test_an_output_that_is_not_finite_gives_no_correlation():
    found = scores(np.array([1, math.nan, 3]), np.arange(3.0))
    assert math.isnan(found["pearson_correlation"])
