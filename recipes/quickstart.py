"""Measures the peak memory and the perplexity of LeanAdamW beside AdamW's, in a few minutes on a CPU.

    python recipes/quickstart.py

It trains on Python's standard library, downloads nothing, and needs 3 GB of memory and, for a moment, of disk.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

sys.path.insert(0, str(Path(__file__).resolve().parent))  # finds the recipes' packages when this file is imported, too

from common import storage
from common.command_line import unused_folder
from common.errors import InputError
from common.plots import figure_at
from common.run_folder import RunFolder, Summary
from frugal_opt.reports.render.text import format_bytes, table
from pretrain_llama import pretrain
from pretraining.summary import format_perplexity

_BOTH: dict[str, Any] = {"device": "cpu", "vocab_size": 1024, "checkpoint_every": 0}
# Two steps reach the peak. On so few tokens it holds next to no activations, which no optimizer changes.
MEMORY = _BOTH | {"model": "llama-130m", "steps": 2, "batch_size": 1, "seq_len": 16, "eval_tokens": 16, "lr": 1e-4}
_MEMORY_RUNS = {
    "AdamW": "AdamW",
    "LeanAdamW": "LeanAdamW",
    "LeanAdamW, stepping in backward, bfloat16": "LeanAdamW:step_in_backward=true,weights_dtype=bfloat16",
}
# The setting "Standard library" of docs/results.md, and the rates that its search found for AdamW.
QUALITY = _BOTH | {"model": "llama-tiny", "steps": 600, "eval_tokens": 16_384}
_QUALITY_RUNS = {
    "AdamW, tuned over two rates and beta2": "AdamW:lr=0.0052,embedding_lr_scale=5.2,betas=0.9,0.95",
    "LeanAdamW at AdamW's best single rate": "LeanAdamW:lr=0.003",
}


def _train(out: Path, runs: dict[str, str], settings: dict[str, Any]) -> dict[str, Summary]:
    summaries = dict(zip(runs, pretrain(out, optimizer=list(runs.values()), **settings), strict=True))
    for label, summary in summaries.items():
        if summary["status"] != "finished":
            raise InputError(f"The run of {label} {summary['status']}: {summary['reason']}")
    return summaries


def compare_memory(out: Path) -> str:
    with tempfile.TemporaryDirectory(dir=out) as folder:  # the checkpoints are large, and of no use
        runs = _train(Path(folder), _MEMORY_RUNS, MEMORY | {"jobs": 2})
        shutil.copy(Path(folder, "memory.html"), out)
    peaks = [run["peak_memory_bytes"] for run in runs.values()]
    with figure_at(out / "peaks.png", 10, 1.8) as figure:
        axes = figure.subplots()
        axes.bar_label(axes.barh(list(runs), peaks, color=["C0", "C1", "C2"]), [*map(format_bytes, peaks)], padding=3)
        axes.set(xticks=[], xlim=(0, 1.15 * max(peaks)), ylim=(len(runs) - 0.5, -0.5))
        axes.spines["bottom"].set_visible(False)
    ratios = [f"{peaks[0] / max(peak, 1):.1f}" for peak in peaks]
    return _table(runs, {"Peak memory": list(map(format_bytes, peaks)), "Times less": ratios})


def compare_quality(out: Path) -> str:
    runs = _train(out / "perplexity", _QUALITY_RUNS, QUALITY)
    return _table(runs, {"Perplexity": [format_perplexity(run["validation_perplexity"]) for run in runs.values()]})


def _table(runs: dict[str, Summary], columns: dict[str, list[str]]) -> str:
    size = f"A LLaMA of {next(iter(runs.values()))['parameters'] / 1e6:.2g} million parameters"
    states = [format_bytes(run["optimizer_state_bytes"]) for run in runs.values()]
    return table([size, "State", *columns], list(zip(runs, states, *columns.values(), strict=True)), markdown=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, metavar="DIR", help="a new folder for the results (default: in runs/)")
    out = (parser.parse_args(argv).out or unused_folder()).expanduser()
    try:
        RunFolder(out).check_unused()
        out.mkdir(parents=True, exist_ok=True)
        memory = compare_memory(out)
        print(f"\n{memory}\n\nNext comes the perplexity, which takes longer.\n", flush=True)
        quality = compare_quality(out)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    page = jinja2.Template(Path(__file__).with_suffix(".html").read_text(), autoescape=True)
    storage.write_text(out / "index.html", page.render(memory=memory, quality=quality))
    print(f"\n{memory}\n\n{quality}\n\nThe plots are in {out / 'index.html'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
