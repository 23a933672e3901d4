"""Compares optimizers' training quality on a CPU. Stop it at any time: the same command goes on from there.

    python benchmarks/sweep.py --novels DIR --dictionary FILE --wordnet FILE --cola DIR
    python benchmarks/sweep.py small-jobs --optimizer AdamSNSM:column_guard=true --results my_runs.jsonl
    python benchmarks/sweep.py --update-docs

docs/results.md has the method.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import filelock
import joblib

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its kernels come first
sys.path.insert(0, str(ROOT / "recipes"))  # first, since the folder of this script has a `common` too

from benchmarks.common.pages import filled_page  # noqa: E402
from benchmarks.sweeps import plot, training  # noqa: E402
from benchmarks.sweeps.runs import Missing, Results  # noqa: E402
from benchmarks.sweeps.studies import COMPARISON, STUDIES, Study  # noqa: E402
from benchmarks.sweeps.tables import Listed  # noqa: E402

PAGE = ROOT / "docs" / "results.md"
RESULTS = ROOT / "benchmarks" / "results" / "runs.jsonl"
_CORPORA = {
    "novels": "the text to train on, in any form that the recipes read",
    "dictionary": "GCIDE, or other text whose passages repeat their own rare words",
    "wordnet": "WordNet, or a second such text",
    "cola": "CoLA's TSV files",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(STUDIES)} (default: all)")
    add("--optimizer", action="append", metavar="NAME[:KEY=VALUE,...]", help="in place of a study's own; repeatable")
    for corpus, content in _CORPORA.items():
        add(f"--{corpus}", type=Path, metavar="PATH", help=content)
    add("--results", type=Path, default=RESULTS, metavar="FILE", help="runs found there are not repeated")
    add("--jobs", type=int, default=-1, metavar="N", help="one-thread runs at once (default: one for each core)")
    add("--no-compile", action="store_true", help="do without torch.compile, which needs a C++ compiler")
    add("--update-docs", action="store_true", help="train nothing, and fill docs/results.md from the results")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.studies if name not in STUDIES]:
        parser.error(f"{unknown[0]} is no study. Choose from {', '.join(STUDIES)}.")
    return args


def completed(study: Study, results: Results, args: argparse.Namespace) -> str:
    """Makes the runs that the study's table lacks, and stores each as it ends."""
    corpora = {corpus: getattr(args, corpus) for corpus in _CORPORA}
    while True:
        try:
            return study.table(results)
        except Missing as missing:
            jobs = [(run, corpora.get(run.job.get("corpus", ""))) for run in missing.runs]
        for run, data in jobs:
            if run.job.get("corpus") in corpora and not (data and data.exists()):
                raise ValueError(f"This study needs --{run.job['corpus']}, with a file or folder that exists.")
        calls = [joblib.delayed(training.train)(run, data, not args.no_compile) for run, data in jobs]
        for run, outcome in joblib.Parallel(args.jobs, batch_size=1, return_as="generator_unordered")(calls):
            results.add(run, outcome)
            print(f"{run}: {outcome['score']}, after {outcome['seconds']} s", flush=True)


def page_for(results: Results) -> str:
    return filled_page(PAGE, lambda name: results.newest(STUDIES[name].table))


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        with filelock.FileLock(args.results.with_name(".lock"), timeout=0):
            results = Results(args.results)
            if args.update_docs:
                PAGE.write_text(page_for(results), encoding="utf-8")
                plot.draw(results.newest(COMPARISON.found), PAGE.parent / "images" / "perplexity-state.png")
                return 0
            for name in args.studies or STUDIES:
                study = STUDIES[name]
                if args.optimizer and not isinstance(study, Listed):
                    study = replace(study, optimizers=tuple(args.optimizer))
                print(f"\n{name}\n\n{completed(study, results, args)}\n", flush=True)
    except filelock.Timeout:
        print(f"error: Another sweep writes to {args.results.parent}. Stop it, or change --results.", file=sys.stderr)
        return 2
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
