"""What the commands that run studies share: their flags, their lock and their messages."""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from benchmarks.sweeps import finetuning, training
from benchmarks.sweeps.runner import run_all
from benchmarks.sweeps.runs import Record, Results, Run
from benchmarks.sweeps.search import Study, advance

RESULTS = Path(__file__).resolve().parent.parent / "results"


def train_language_model(run: Any, args: argparse.Namespace) -> Record:
    data: Any = vars(args).get(_corpus_of(run) or "")
    return training.train(run, data, not args.no_compile) if isinstance(run, Run) else finetuning.train(run, data)


class Report(NamedTuple):
    study: Callable[[Results], Study[Any]]
    table: Callable[[Results, Any], str]
    file: str = "pretraining.jsonl"
    train: Callable[..., Record] = train_language_model

    def shown(self, folder: Path) -> str:
        results = Results(folder / self.file)
        missing, found = advance(self.study(results), results)
        return "Not measured." if missing else self.table(results, found)


def parser_for(description: str | None, studies: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(studies)} (default: all)")
    add("--novels", type=Path, metavar="DIR", help="the text to train on, in any form that the recipes read")
    add("--cola", type=Path, metavar="DIR", help="CoLA's TSV files")
    add("--results", type=Path, default=RESULTS, metavar="DIR", help="runs found there are not repeated")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="one-thread runs at once (default: the cores)")
    add("--no-compile", action="store_true", help="do without torch.compile, which needs a C++ compiler")
    add("--update-docs", action="store_true", help="train nothing, and fill the page in docs/ from the results")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None, studies: Collection[str]) -> argparse.Namespace:
    args = parser.parse_args(argv)
    if unknown := [name for name in args.studies if name not in studies]:
        parser.error(f"{unknown[0]} is no study. Choose from {', '.join(studies)}.")
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more.")
    return args


def _corpus_of(run: Any) -> str | None:
    return run.setting.corpus if isinstance(run, Run) else getattr(run, "corpus", None)


def _complete(name: str, report: Report, args: argparse.Namespace) -> list[str]:
    """Makes the runs that a study lacks. Returns a message for each that failed."""
    results = Results(args.results / report.file)

    def wanted() -> list[Any]:
        missing = advance(report.study(results), results)[0]
        for corpus, path in (("novels", args.novels), ("cola", args.cola)):
            if corpus in map(_corpus_of, missing) and not (path and path.exists()):
                raise ValueError(f"The study {name} needs --{corpus}, with a file or folder that exists.")
        return missing

    return run_all(results, wanted, functools.partial(report.train, args=args), args.jobs)


def run(args: argparse.Namespace, reports: Mapping[str, Report], update_docs: Callable[[Path], None]) -> int:
    """Returns the exit status."""
    failures = []
    try:
        if args.update_docs:
            update_docs(args.results)
            return 0
        args.results.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(args.results / ".lock", timeout=0):
            for name in args.studies or reports:
                failures += _complete(name, reports[name], args)
                print(f"\n{name}\n\n{reports[name].shown(args.results)}\n", flush=True)
    except filelock.Timeout:
        print(f"error: Another sweep is writing to {args.results}. Stop it, or change --results.", file=sys.stderr)
        return 2
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from here.", file=sys.stderr)
        return 130
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    return 1 if failures else 0
