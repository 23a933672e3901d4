"""Times optimizer steps on a CPU, beside torch's optimizers and any installed peers. gpu_check.py is for a GPU.

python benchmarks/step_time.py --shapes llama-60m --optimizers AdamW-fused LeanAdamW
"""

import argparse
import gc
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its compiled kernels come first

from benchmarks.common import pages  # noqa: E402
from benchmarks.step_timing import contenders, measure, report  # noqa: E402
from frugal_opt.check import Named, llama_shapes, random_parameters  # noqa: E402
from frugal_opt.interop.model_shapes import PRESETS  # noqa: E402
from frugal_opt.reports.estimate.models import Shapes  # noqa: E402

PAGE, RESULTS = ROOT / "docs" / "speed.md", ROOT / "benchmarks" / "results"
SHAPES = {"50m": Shapes(1024, 2736, 16, 4, vocab_size=1)} | {name: Shapes(**sizes) for name, sizes in PRESETS.items()}
_LR = 1e-5  # small enough that the weights stay ordinary numbers under a gradient that never changes


def shapes_of(name: str) -> dict[str, tuple[int, ...]]:
    """`50m` is its layers alone. A tiny embedding would be the block that BAdam is timed on."""
    return {key: shape for key, shape in llama_shapes(SHAPES[name]).items() if name != "50m" or "layers." in key}


def time_optimizer(name: str, named: Named, watch: measure.Stopwatch) -> measure.Record:
    print(name, file=sys.stderr, flush=True)
    gc.collect()  # of the optimizer before
    try:
        optimizers = contenders.build(name, named, _LR)
    except (ImportError, AttributeError) as error:  # a peer, or torch's Muon, is not installed
        return {"skipped": str(error)}
    return measure.time_steps(lambda: [each.step() for each in optimizers], optimizers[0], watch)


def page_text() -> str:
    names = r"step_time\.json|host_cost\.json"
    return pages.filled_page(PAGE, lambda name: report.render(json.loads((RESULTS / name).read_bytes())), names)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, names = parser.add_argument, contenders.PEERS + contenders.OURS
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of weights and gradients")
    add("--shapes", default="50m", choices=SHAPES, help="default: 50m")
    add("--optimizers", nargs="+", default=names, choices=names, help="default: all")
    add("--seconds", type=float, default=2.0, help="to sample each figure for, beyond three steps (default: 2)")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--update-docs", action="store_true", help="time nothing, and fill docs/speed.md from benchmarks/results/")
    args = parser.parse_args(argv)
    if args.update_docs:
        PAGE.write_text(page_text(), encoding="utf-8")
        return
    watch = measure.Stopwatch(torch.device("cpu"), args.seconds)
    named: Any = random_parameters(shapes_of(args.shapes), watch.device, getattr(torch, args.dtype))
    weights, grads = [param.detach() for _, param in named], [param.grad for _, param in named]
    floor = watch.sample(lambda: torch._foreach_add_(weights, grads, alpha=_LR))  # the least that a step can move
    times = {name: time_optimizer(name, named, watch) for name in args.optimizers}
    results = {"dtype": args.dtype, "shapes": args.shapes, "floor": floor, "optimizers": times}
    report.publish(results, watch.device, args.json)


if __name__ == "__main__":
    main()
