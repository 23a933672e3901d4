"""Times optimizer steps beside torch's optimizers and any installed peers, on a CPU or a GPU.

python benchmarks/step_time.py --shapes 50m 500m --optimizers AdamW-fused LeanAdamW
python benchmarks/step_time.py --device cuda --dtype bfloat16 --shapes llama-1b
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its compiled kernels come first

from benchmarks.common import pages  # noqa: E402
from benchmarks.step_timing import measure, report  # noqa: E402
from benchmarks.step_timing.contenders import OURS, PEERS  # noqa: E402
from benchmarks.step_timing.shapes import SHAPES  # noqa: E402

PAGE = ROOT / "docs" / "speed.md"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="default: a GPU if there is one")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of weights and gradients")
    add("--shapes", nargs="+", default=["50m"], choices=SHAPES, help="a table for each (default: 50m)")
    add("--optimizers", nargs="+", default=PEERS + OURS, choices=PEERS + OURS, help="default: all")
    add("--seconds", type=float, default=2.0, help="to sample each figure for, beyond three steps (default: 2)")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--update-docs", action="store_true", help="time nothing, and fill docs/speed.md from benchmarks/results/")
    args = parser.parse_args(argv)
    try:
        args.device = torch.empty(0, device=args.device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {args.device} cannot be used: {error}")
    if args.json and args.json.is_dir():
        parser.error(f"--json {args.json} is a folder. Name a file.")
    return args


def page_text() -> str:
    results, names = ROOT / "benchmarks" / "results", r"step_time\.json|host_cost\.json"
    return pages.filled_page(PAGE, lambda name: report.render(report.read(results / name)), names)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.update_docs:
        PAGE.write_text(page_text(), encoding="utf-8")
        return 0
    watch, dtype = measure.Stopwatch(args.device, args.seconds), getattr(torch, args.dtype)
    runs = [measure.time_shapes(shapes, dtype, args.optimizers, watch) for shapes in args.shapes]
    report.publish({"dtype": args.dtype, "runs": runs}, args.device, args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
