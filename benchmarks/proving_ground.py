"""Runs an optimizer through many kinds of job, beside AdamW tuned in each. The same command goes on after a stop.

    python benchmarks/proving_ground.py small-jobs --optimizer AdamSNSM:column_guard=true
    python benchmarks/proving_ground.py --optimizer LeanAdamW:rank=8 --novels DIR --cola DIR
    python benchmarks/proving_ground.py --update-docs

docs/proving-ground.md has the method.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its kernels come first
sys.path.insert(0, str(ROOT / "recipes"))  # first, since the folder of this script has a `common` too

from benchmarks.common.pages import filled_page  # noqa: E402
from benchmarks.proving import micro_batches, muon, small_training, studies, tables  # noqa: E402
from benchmarks.sweeps import command, finetuning  # noqa: E402
from benchmarks.sweeps.command import Report  # noqa: E402
from benchmarks.sweeps.runs import Record  # noqa: E402
from benchmarks.sweeps.search import Study  # noqa: E402
from common.errors import InputError  # noqa: E402
from common.optimizer_spec import parse_spec  # noqa: E402

PAGE = ROOT / "docs" / "proving-ground.md"


def train_small(run: Any, args: argparse.Namespace) -> Record:
    return small_training.train(run)


def reports_for(contender: studies.Contender) -> dict[str, Report]:
    def of(study: Callable[..., Study[Any]], **given: Any) -> Callable[..., Study[Any]]:
        return functools.partial(study, contender=contender, **given)

    def finetuned(study: Callable[..., Study[Any]], **given: Any) -> Report:
        return Report(of(study, **given), tables.finetuning, "finetuning.jsonl")

    return {
        "small-jobs": Report(of(studies.small_jobs), tables.small_jobs, "small_jobs.jsonl", train_small),
        "pretraining": Report(of(studies.pretraining), tables.pretraining),
        "beside-muon": Report(of(muon.beside_muon), tables.beside_muon),
        "smollm2": finetuned(studies.on_text, name="SmolLM2", task=finetuning.SMOLLM2),
        "distilgpt2": finetuned(studies.on_text, name="DistilGPT2", task=finetuning.DISTILGPT2),
        "cola": finetuned(studies.cola),
        "micro-batches": Report(of(micro_batches.pretraining), tables.pretraining),
        "micro-batches-finetuning": finetuned(micro_batches.finetuning),
        "safeguards": Report(studies.safeguards, tables.safeguards, "small_jobs.jsonl", train_small),
    }


PUBLISHED = reports_for(studies.Contender("LeanAdamW", {}))


def published_table(name: str, folder: Path = command.RESULTS) -> str:
    """`name` is a study of LeanAdamW, or OPTIMIZER.STUDY."""
    optimizer, _, study = name.rpartition(".")
    return reports_for(studies.Contender(optimizer or "LeanAdamW", {}))[study].shown(folder)


def update_docs(folder: Path) -> None:
    PAGE.write_text(filled_page(PAGE, lambda name: published_table(name, folder)), encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.parser_for(__doc__, PUBLISHED)
    parser.add_argument(
        "--optimizer", default="LeanAdamW", metavar="NAME[:KEY=VALUE,...]", help="the contender (default: LeanAdamW)"
    )
    args = command.parse(parser, argv, PUBLISHED)
    try:
        contender = studies.Contender(*parse_spec(args.optimizer))
    except InputError as error:
        parser.error(str(error))
    return command.run(args, reports_for(contender), update_docs)


if __name__ == "__main__":
    sys.exit(main())
