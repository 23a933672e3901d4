"""Compares the optimizers' training quality on a CPU. Stop it at any time: the same command goes on from there.

    python benchmarks/sweep.py --novels DIR --cola DIR --results my_results/
    python benchmarks/sweep.py comparison --novels DIR --results my_results/
    python benchmarks/sweep.py --update-docs

docs/results.md has the method.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its kernels come first
sys.path.insert(0, str(ROOT / "recipes"))  # first, since the folder of this script has a `common` too

from benchmarks.common.pages import filled_page  # noqa: E402
from benchmarks.sweeps import ablations, finetuning, plots, studies, tables, training  # noqa: E402
from benchmarks.sweeps.runner import run_all  # noqa: E402
from benchmarks.sweeps.runs import Record, Results, Run  # noqa: E402
from benchmarks.sweeps.search import Study, advance  # noqa: E402

RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "results.md"


class Report(NamedTuple):
    study: Callable[[Results], Study[Any]]
    table: Callable[[Results, Any], str]
    file: str = "pretraining.jsonl"


STUDIES = {
    "comparison": Report(studies.comparison, tables.comparison),
    "targets": Report(studies.targets, tables.targets),
    "standard-library": Report(studies.standard_library, tables.standard_library),
    "half-the-tokens": Report(studies.half_the_tokens, tables.half_the_tokens),
    "large": Report(studies.large, tables.large),
    "ablations": Report(ablations.ablations, tables.ablations),
    "cola": Report(finetuning.cola, tables.finetuned, "finetuning.jsonl"),
    "language-model": Report(finetuning.language_model, tables.finetuned, "finetuning.jsonl"),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(STUDIES)} (default: all)")
    add("--novels", type=Path, metavar="DIR", help="the text to train on, in any form that the recipes read")
    add("--cola", type=Path, metavar="DIR", help="CoLA's TSV files")
    add("--results", type=Path, default=RESULTS, metavar="DIR", help="runs found there are not repeated")
    add("--jobs", type=int, default=os.cpu_count(), metavar="N", help="one-thread runs at once (default: the cores)")
    add("--no-compile", action="store_true", help="do without torch.compile, which needs a C++ compiler")
    add("--update-docs", action="store_true", help="train nothing, and fill docs/results.md and its plots")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.studies if name not in STUDIES]:
        parser.error(f"{unknown[0]} is no study. Choose from {', '.join(STUDIES)}.")
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more.")
    return args


def table_of(name: str, folder: Path) -> str:
    report = STUDIES[name]
    results = Results(folder / report.file)
    missing, found = advance(report.study(results), results)
    return "Not measured." if missing else report.table(results, found)


def update_docs(folder: Path) -> None:
    PAGE.write_text(filled_page(PAGE, lambda name: table_of(name, folder)), encoding="utf-8")
    results = Results(folder / STUDIES["comparison"].file)
    if entries := advance(studies.comparison(results), results)[1]:
        plots.draw_all(results, entries, PAGE.parent / "images")


def corpus_of(run: Any) -> str:
    return run.setting.corpus if isinstance(run, Run) else run.corpus


def train(run: Any, args: argparse.Namespace) -> Record:
    data: Any = vars(args).get(corpus_of(run))
    return training.train(run, data, not args.no_compile) if isinstance(run, Run) else finetuning.train(run, data)


def complete(name: str, args: argparse.Namespace) -> list[str]:
    """Makes the runs that a study lacks. Returns a message for each that failed."""
    results = Results(args.results / STUDIES[name].file)

    def wanted() -> list[Any]:
        missing = advance(STUDIES[name].study(results), results)[0]
        for corpus in {*map(corpus_of, missing)} - {"stdlib"}:
            if not (path := getattr(args, corpus)) or not path.exists():
                raise ValueError(f"The study {name} needs --{corpus}, with a file or folder that exists.")
        return missing

    return run_all(results, wanted, functools.partial(train, args=args), args.jobs)


def main(argv: Sequence[str] | None = None) -> int:
    args, failures = parse(argv), []
    try:
        if args.update_docs:
            update_docs(args.results)
            return 0
        args.results.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(args.results / ".lock", timeout=0):
            for name in args.studies or STUDIES:
                failures += complete(name, args)
                print(f"\n{name}\n\n{table_of(name, args.results)}\n", flush=True)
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


if __name__ == "__main__":
    sys.exit(main())
