"""The `frugal-opt` command."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import frugal_opt
from frugal_opt.interop.model_shapes import PRESETS
from frugal_opt.reports.estimate import budget
from frugal_opt.reports.estimate.costs import optimizer_names
from frugal_opt.reports.estimate.estimator import Estimator, load_skeleton
from frugal_opt.reports.estimate.workload import DTYPES, Workload
from frugal_opt.reports.render import page, terminal
from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.render.text import table
from frugal_opt.reports.report import Report

_LARGEST_COUNT = 1_000_000_000


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer, 1 or more.")
    if int(text) > _LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"{text} is more than the limit of {_LARGEST_COUNT:,}.")
    return int(text)


def parse_size(text: str) -> int:
    if found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(ib?|b)?|b)", text.strip().lower()):
        base = 1024 if (found[3] or "").startswith("i") else 1000
        if size := round(float(found[1]) * base ** " kmgt".index(found[2] or " ")):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size above zero with a unit, such as 24GB, 24GiB or 500MB.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="frugal-opt", description="Tools for frugal_opt's optimizers.")
    parser.add_argument("--version", action="version", version=f"frugal-opt {frugal_opt.__version__}")
    memory = parser.add_subparsers(dest="command", required=True).add_parser(
        "memory",
        help="estimate what fits, without allocating the model",
        description="Estimates training memory for AdamW and each of frugal_opt's optimizers at its defaults.",
        epilog="example: frugal-opt memory llama-7b --budget 24GB",
    )
    add = memory.add_argument
    add("model", metavar="MODEL", help=f"a preset ({', '.join(PRESETS)}), a config file, a model folder or a hub name")
    add("--dtype", choices=DTYPES, help="of the weights; mixed is float32 under autocast (default: %(default)s)")
    add("--state-dtype", choices=("float32", "bfloat16", "8bit"), help="of moments and bases (default: the weights')")
    add("--step-in-backward", action="store_true", help="as with frugal_opt.step_in_backward")
    add("--activation-checkpointing", action="store_true", help="recompute each layer in the backward pass")
    add("--batch-size", type=_count, metavar="N", help="sequences on each device (default: %(default)s)")
    add("--seq-len", type=_count, metavar="N", help="tokens in a sequence (default: %(default)s)")
    add("--shards", type=_count, metavar="N", help="FSDP2 shards; figures are for one device (default: %(default)s)")
    add("--device", choices=("cuda", "cpu"), help="of the training, which sets scratch space (default: %(default)s)")
    add("--budget", type=parse_size, metavar="SIZE", help="say what fits in this, such as 24GB or 24GiB")
    add("--json", action="store_true", help="print only a JSON list, with one object for each optimizer")
    add("--html", metavar="FILE", help="also write a page with charts")
    memory.set_defaults(**Workload()._asdict())
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _memory(options)
    except (ValueError, ImportError, OSError) as error:
        print(f"frugal-opt: error: {error}", file=sys.stderr)
        return 2
    return 0


def _memory(options: argparse.Namespace) -> None:
    workload = Workload(**{name: getattr(options, name) for name in Workload._fields})
    if workload.state_dtype == "8bit" and workload.shards > 1:
        raise ValueError("8-bit state cannot be sharded. Use --state-dtype bfloat16 with --shards.")
    if options.html is not None:
        page.check_destination(options.html)
        model = Path(options.model).expanduser()
        if Path(options.html).resolve() in (model.resolve(), (model / "config.json").resolve()):
            raise ValueError(f"--html {options.html} would overwrite the model's config. Name another file.")

    estimator = Estimator(load_skeleton(options.model))
    reports = [estimator.estimate(name, workload) for name in optimizer_names()]
    reports[1:] = sorted(reports[1:], key=lambda report: (-report.largest.state, report.name))
    caveats = _caveats(workload)
    found, verdict = [], None
    if options.budget and (options.html is not None or not options.json):
        found = budget.options(estimator, workload)
        verdict = budget.verdict(estimator, found, options.budget)

    if options.json:
        print(json.dumps([_row(report, options.budget) for report in reports], indent=2))
    else:
        print(f"{options.model}: {terminal.heading(reports[0])}. {workload.summary()}\n")
        print(table(*terminal.comparison(reports, options.budget)), end="\n\n")
        print(terminal.LARGEST_NOTE, *caveats, *reports[0].notes, f"AdamW: {advice(reports[0])}", sep="\n")
        if verdict:
            peaks = terminal.peaks_table(budget.peaks_by_setting(found, verdict.budget), budget.LADDER, verdict.budget)
            print(f"\n{peaks}\n\n{verdict.sentence}\n{verdict.code}".rstrip())
    if options.html is not None:
        subtitle = " ".join([workload.summary(), *caveats])
        page.write_page(options.html, reports, f"Training memory of {options.model}", subtitle, verdict)
        print(f"Wrote {options.html}", file=sys.stderr)


def _caveats(workload: Workload) -> list[str]:
    caveats = {
        "At their defaults, PartitionedOptimizer is AdamW and GaLoreAdamW compresses nothing.": True,
        "AdamW's scratch space is that of torch's default on a GPU. With fused=True it has none.": (
            workload.device == "cuda"
        ),
        "torch's AdamW cannot step in backward or change its state's dtype, so its figures are without that.": (
            workload.step_in_backward or workload.state_dtype is not None
        ),
        "Scratch space includes the weights and gradients that FSDP2 gathers.": workload.shards > 1,
        "Leave room for the CUDA context and for fragmentation, which are not counted.": workload.device == "cuda",
    }
    return [caveat for caveat, applies in caveats.items() if applies]


def _row(report: Report, limit: int | None) -> dict[str, Any]:
    largest = report.largest
    return {
        "optimizer": report.name,
        "parameters": report.parameters,
        "weight_bytes": largest.weights,
        "gradient_bytes": largest.gradients,
        "state_bytes": largest.state,
        "activation_bytes": largest.activations,
        "scratch_bytes": largest.scratch,
        "peak_bytes": report.peak_bytes,
    } | ({"fits": report.peak_bytes <= limit} if limit else {})
