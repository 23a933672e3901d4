"""Times optimizer steps beside torch's optimizers and any installed peers, on a CPU or a GPU.

python benchmarks/step_time.py
python benchmarks/step_time.py --shapes 50m 500m --optimizers AdamW-fused LeanAdamW
python benchmarks/step_time.py --optimizers Muon LeanMuon --json results.json --merge
python benchmarks/step_time.py --device cuda --dtype bfloat16 --shapes llama-1b
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its compiled kernels come first

from benchmarks.common import defaults, machine, pages  # noqa: E402
from benchmarks.step_timing import measure, report  # noqa: E402
from benchmarks.step_timing.contenders import CONTENDERS  # noqa: E402
from benchmarks.step_timing.shapes import SHAPES, make_parameters  # noqa: E402

PAGE = ROOT / "docs" / "speed.md"
RESULTS = ROOT / "benchmarks" / "results"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: a GPU if there is one")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of weights and gradients")
    add("--tf32", action="store_true", help="allow TF32 in float32 products on a GPU")
    add("--no-svd", action="store_true", help="do not time our SVD refreshes, which take seconds each")
    add("--shapes", nargs="+", default=["50m"], choices=SHAPES, help="several show how time grows (default: 50m)")
    add("--optimizers", nargs="+", default=list(CONTENDERS), choices=CONTENDERS, help="default: all")
    add("--seconds", type=float, default=2.0, help="to sample each figure for, beyond three steps (default: 2)")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--merge", action="store_true", help="keep the earlier results in that file that were not all timed again")
    add("--update-docs", action="store_true", help="time nothing, and fill docs/speed.md from benchmarks/results/")
    args = parser.parse_args(argv)
    try:
        args.device = torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {args.device} cannot be used: {error}")
    if args.json and args.json.is_dir():
        parser.error(f"--json {args.json} is a folder. Name a file.")
    if args.merge and not args.json:
        parser.error("--merge needs --json FILE.")
    try:
        args.stored = report.read(args.json) if args.merge and args.json.exists() else None
    except (OSError, ValueError) as error:
        parser.error(f"--merge cannot read {args.json}: {error}")
    if args.stored and "runs" not in args.stored:
        parser.error(f"--merge cannot add to {args.json}, which holds another benchmark's results.")
    return args


def time_shapes(shapes: str, args: argparse.Namespace) -> measure.Record:
    named = make_parameters(shapes, args.device, getattr(torch, args.dtype))
    watch = measure.Stopwatch(args.device, args.seconds)
    run: measure.Record = {
        "shapes": shapes,
        "parameters": sum(param.numel() for _, param in named),
        "floor": measure.time_floor(named, watch),
        "optimizers": {},
    }
    for name in args.optimizers:
        print(f"{shapes}: {name}", file=sys.stderr, flush=True)
        if CONTENDERS[name].svd and "products" not in run:
            run["products"] = measure.time_products(named, watch)
        run["optimizers"][name] = measure.time_contender(CONTENDERS[name], named, watch, svd=not args.no_svd)
    timed = {name for name, record in run["optimizers"].items() if "skipped" not in record}
    for target in report.TARGETS.get((args.device.type, args.dtype, shapes), ()):
        if args.device.type == "cpu" and {target.optimizer, target.baseline} <= timed:
            pair = (CONTENDERS[target.optimizer], CONTENDERS[target.baseline])
            run["optimizers"][target.optimizer]["in_turns"] = measure.time_in_turns(*pair, named, watch)
    return run | {"targets": report.measured_targets(args.device.type, args.dtype, run)}


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.update_docs:
        PAGE.write_text(pages.filled_page(PAGE, lambda name: report.render_file(RESULTS / name)), encoding="utf-8")
        return 0
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    if args.tf32:
        torch.set_float32_matmul_precision("high")
    results = {
        "format_version": report.FORMAT_VERSION,
        "device": args.device.type,
        "dtype": args.dtype + (" with TF32" if args.tf32 else ""),
        "machine": machine.describe(args.device),
        "defaults": defaults.own_defaults(),
        "runs": [time_shapes(shapes, args) for shapes in args.shapes],
    }
    print(report.render(results))
    if args.json:
        results = report.merged(args.stored, results) if args.stored else results
        args.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
