"""Compares the optimizers' training quality on a CPU. Stop it at any time: the same command goes on from there.

    python benchmarks/sweep.py --novels DIR --cola DIR --results my_results/
    python benchmarks/sweep.py comparison --novels DIR --results my_results/
    python benchmarks/sweep.py --update-docs

docs/results.md has the method.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its kernels come first
sys.path.insert(0, str(ROOT / "recipes"))  # first, since the folder of this script has a `common` too

from benchmarks.common.pages import filled_page  # noqa: E402
from benchmarks.sweeps import ablations, command, finetuning, plots, studies, tables  # noqa: E402
from benchmarks.sweeps.command import Report  # noqa: E402
from benchmarks.sweeps.runs import Results  # noqa: E402
from benchmarks.sweeps.search import advance  # noqa: E402

PAGE = ROOT / "docs" / "results.md"
STUDIES = {
    "comparison": Report(studies.comparison, tables.comparison),
    "targets": Report(studies.targets, tables.targets),
    "standard-library": Report(studies.standard_library, tables.standard_library),
    "half-the-tokens": Report(studies.half_the_tokens, tables.half_the_tokens),
    "large": Report(studies.large, tables.large),
    "ablations": Report(ablations.ablations, tables.ablations),
    "savings": Report(ablations.savings, tables.ablations),
    "cola": Report(finetuning.cola, tables.finetuned, "finetuning.jsonl"),
    "language-model": Report(finetuning.language_model, tables.finetuned, "finetuning.jsonl"),
}


def update_docs(folder: Path) -> None:
    PAGE.write_text(filled_page(PAGE, lambda name: STUDIES[name].shown(folder)), encoding="utf-8")
    results = Results(folder / STUDIES["comparison"].file)
    if entries := advance(studies.comparison(results), results)[1]:
        plots.draw_all(results, entries, PAGE.parent / "images")


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(command.parse(command.parser_for(__doc__, STUDIES), argv, STUDIES), STUDIES, update_docs)


if __name__ == "__main__":
    sys.exit(main())
