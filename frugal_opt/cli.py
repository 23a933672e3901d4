"""The `frugal-opt` command."""

import argparse
import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import frugal_opt
from frugal_opt.interop.model_shapes import PRESETS, PUBLISHED
from frugal_opt.launcher import COMMANDS, run_command
from frugal_opt.reports.estimate import verdict
from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.workload import DTYPES, Workload, headroom_for
from frugal_opt.reports.render import page, terminal
from frugal_opt.reports.render.text import format_budget, format_bytes
from frugal_opt.reports.report import Budget, Report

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


def _card_size(text: str) -> int:
    """A card that is sold as 24GB has 24 GiB."""
    parse_size(text)  # so that an error quotes what was typed
    return parse_size(re.sub(r"gb?\s*$", "GiB", text, flags=re.IGNORECASE))


def _size_or_zero(text: str) -> int:
    return 0 if re.fullmatch(r"0+(\.0*)? *([kmgt]i?)?b?", text.strip().lower()) else parse_size(text)


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above zero, such as 1e-5.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="frugal-opt", description="Tools for frugal_opt's optimizers.")
    parser.add_argument("--version", action="version", version=f"frugal-opt {frugal_opt.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command, (_, purpose) in COMMANDS.items():
        commands.add_parser(command, help=purpose, add_help=False)  # listed here, and parsed by its own module
    memory = commands.add_parser(
        "memory",
        help="estimate what fits, without allocating the model",
        description="Estimates training memory for frugal_opt's optimizers, AdamW, 8-bit AdamW, LoRA and QLoRA. "
        "With a budget and no model, it lists the largest known models that fit.",
        epilog="example: frugal-opt memory llama-3-8b --seq-len 2048 --budget 24GB",
    )
    add, names = memory.add_argument, ", ".join([*PUBLISHED, *PRESETS])
    add("model", nargs="?", metavar="MODEL", help=f"a config file, a model folder, a hub name, or one of {names}")
    add("--budget", type=_card_size, metavar="SIZE", help="say what fits in this. As on a card, 24GB is 24 GiB")
    add("--headroom", type=_size_or_zero, metavar="SIZE", help="of the budget, to keep free (default: 1GB and 5%%)")
    add("--lr", type=_rate, help="the peak rate. At a low one, 16-bit weights keep more bits (default: %(default)s)")
    add("--batch-size", type=_count, metavar="N", help="sequences in one pass on each device (default: %(default)s)")
    add("--grad-accumulation", type=_count, metavar="N", help="passes in one step (default: %(default)s)")
    add("--seq-len", type=_count, metavar="N", help="tokens in a sequence (default: %(default)s)")
    add("--dtype", choices=DTYPES, help="of the weights; mixed is float32 under autocast (default: %(default)s)")
    add("--pack-weights", action="store_true", help="as with frugal_opt.pack_weights, in a byte and a half each")
    add("--state-dtype", choices=("float32", "bfloat16", "8bit"), help="of moments and bases (default: the weights')")
    add("--step-in-backward", action="store_true", help="as with frugal_opt.step_in_backward, and its micro_batches")
    add("--activation-checkpointing", action="store_true", help="recompute each layer in the backward pass")
    add("--chunked-loss", action="store_true", help="as with frugal_opt.chunk_loss, so the whole logits never exist")
    add("--shards", type=_count, metavar="N", help="FSDP2 shards; figures are for one device (default: %(default)s)")
    add("--device", choices=("cuda", "cpu"), help="of the training, which sets scratch space (default: %(default)s)")
    add("--backend", choices=("auto", "torch"), help="torch is for where the kernels cannot run (default: %(default)s)")
    add("--all", action="store_true", help="also print every class, what each saving gives, and the assumptions")
    add("--json", action="store_true", help="print only a JSON list, with one object for AdamW and for each class")
    add("--html", metavar="FILE", help="also write a page with charts")
    memory.set_defaults(**Workload()._asdict())
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in COMMANDS:
        return run_command(arguments[0], arguments[1:])
    options = _parser().parse_args(arguments)
    try:
        _memory(options)
    except (ValueError, ImportError, OSError) as error:
        print(f"frugal-opt: error: {error}", file=sys.stderr)
        return 2
    return 0


def _memory(options: argparse.Namespace) -> None:
    workload = Workload(**{name: getattr(options, name) for name in Workload._fields})
    if workload.batch_size * workload.seq_len > _LARGEST_COUNT:
        raise ValueError(f"--batch-size times --seq-len is more than the limit of {_LARGEST_COUNT:,} tokens.")
    if workload.pack_weights and workload.shards > 1:
        raise ValueError("Packed weights cannot be sharded. Leave out --pack-weights or --shards.")
    if workload.state_dtype == "8bit" and workload.shards > 1:
        raise ValueError("8-bit state cannot be sharded. Use --state-dtype bfloat16 with --shards.")
    if workload.state_dtype == "8bit" and workload.micro_batches > 1:
        raise ValueError("8-bit state cannot step in backward over several passes. Use --state-dtype bfloat16.")
    budget = _budget(options)
    if options.model is None:
        if budget is None or options.html is not None:
            raise ValueError("Name a model. Or give --budget, and no --html, to list the largest known ones that fit.")
        return _list_models(workload, budget, options.json)
    if options.html is not None:
        page.check_destination(options.html)
        model = Path(os.path.expanduser(options.model))
        if Path(options.html).resolve() in (model.resolve(), (model / "config.json").resolve()):
            raise ValueError(f"--html {options.html} would overwrite the model's config. Name another file.")

    estimator = Estimator(options.model)
    if workload.chunked_loss and not estimator.can_chunk_loss:
        raise ValueError(f"--chunked-loss cannot compute the loss of {estimator.model_class}. Leave it out.")
    if options.json:
        reports = verdict.every_class(estimator, workload)
        print(json.dumps([_row(report, budget, estimator.left_out) for report in reports], indent=2))
        if options.html is None:
            return
    found = verdict.find(estimator, workload, budget)
    if not options.json:
        print(terminal.estimate_text(options.model, found, everything=options.all))
    if options.html is not None:
        page.write_estimate(options.html, found, f"Training memory of {options.model}")
        print(f"Wrote {options.html}", file=sys.stderr)


def _list_models(workload: Workload, budget: Budget, as_json: bool) -> None:
    found = verdict.largest_that_fit(workload, budget.usable)
    job = f"{format_budget(budget.total)}, with a step of {workload.batch()}"
    if as_json:
        print(json.dumps([{"model": name} | _row(row.report, budget, ()) for name, row in found.items()], indent=2))
    elif found:
        print(f"The largest known model of each family that {verdict.RECOMMENDED} trains in {job}:\n")
        print(f"{terminal.peaks([*found.values()], budget, [*found])}\n\nName one for the lines to paste.")
    else:
        print(f"No known model fits {job}. Try a smaller --seq-len, or name your own model.")


def _budget(options: argparse.Namespace) -> Budget | None:
    if options.headroom is None:
        return options.budget and Budget(options.budget, headroom_for(options.budget, options.device))
    if options.headroom >= (options.budget or 0):
        raise ValueError(f"--headroom {format_bytes(options.headroom)} is a part of --budget. Give a larger budget.")
    return Budget(options.budget, options.headroom)


def _row(report: Report, budget: Budget | None, left_out: tuple[str, ...]) -> dict[str, Any]:
    largest = report.largest
    row = {
        "optimizer": report.name,
        "parameters": report.parameters,
        "weight_bytes": largest.weights,
        "gradient_bytes": largest.gradients,
        "state_bytes": largest.state,
        "activation_bytes": largest.activations,
        "scratch_bytes": largest.scratch,
        "peak_bytes": report.peak_bytes,
        "left_out": left_out,
    }
    if budget:
        for name, limit in (("fits", budget.total), ("fits_with_headroom", budget.usable)):
            row[name] = report.peak_bytes <= limit and (None if left_out else True)
    return row
