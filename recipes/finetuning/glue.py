"""GLUE's tasks: their columns on the hub and in the original files, and the score that each is known by."""

from typing import Any, NamedTuple

from common.errors import explained

HUB_NAME = "nyu-mll/glue"


class Task(NamedTuple):
    score: str
    layouts: tuple[tuple[str, ...], ...]  # each is the text columns and then the label's. The first is the hub's.
    labels: tuple[tuple[str, ...], ...] = (("0", "1"),)  # each way to spell them, in the hub's order
    validation_split: str = "validation"
    spare_files: tuple[str, ...] = ()  # named like validation data in the task's folder, and not that split


_PAIR = ("sentence1", "sentence2", "label")
_ENTAILMENT = (("0", "1"), ("entailment", "not_entailment"))
_INFERENCE = (("premise", "hypothesis", "label"), ("sentence1", "sentence2", "gold_label"))
_RELATIONS = (("0", "1", "2"), ("entailment", "neutral", "contradiction"))
TASKS = {
    "cola": Task("matthews_correlation", (("sentence", "label"), ("4", "2"))),
    "sst2": Task("accuracy", (("sentence", "label"),)),
    "mrpc": Task("f1", (_PAIR, ("#1 String", "#2 String", "Quality")), spare_files=("dev_ids.tsv",)),
    "qqp": Task("f1", (("question1", "question2", "label"), ("question1", "question2", "is_duplicate"))),
    "stsb": Task("pearson_correlation", (_PAIR, ("sentence1", "sentence2", "score"))),
    "mnli": Task("accuracy", _INFERENCE, _RELATIONS, "validation_matched", ("dev_mismatched.tsv",)),
    "qnli": Task("accuracy", (("question", "sentence", "label"),), _ENTAILMENT),
    "rte": Task("accuracy", (_PAIR,), _ENTAILMENT),
    "wnli": Task("accuracy", (_PAIR,)),
}


def load_splits(task: str) -> list[Any]:
    """The records of the training and of the validation split. The test split has no labels."""
    import datasets

    with explained(f"Cannot load {task} from the hub's {HUB_NAME}", "For a local copy, name its folder with --data."):
        splits, names = datasets.load_dataset(HUB_NAME, task), ("train", TASKS[task].validation_split)
        return [[(f"{task}, {name} row {at}", row) for at, row in enumerate(splits[name], 1)] for name in names]
