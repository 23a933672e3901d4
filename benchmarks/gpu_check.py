"""Measures the README's claims on this machine's GPU.

python benchmarks/gpu_check.py

It runs from a checkout with torch, Triton and transformers, and needs no network. Each part stops within nine minutes,
and each row is saved as it comes. `frugal-opt check`, or `python -m frugal_opt check`, tests the kernels themselves.
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))
sys.path.insert(0, str(ROOT / "recipes"))  # first, since the folder of this script has a `common` too

from benchmarks.common import pages  # noqa: E402
from benchmarks.on_gpu import costs, quality  # noqa: E402
from benchmarks.on_gpu.run import FAILURE, Run  # noqa: E402
from frugal_opt.check import device_named, machine_of  # noqa: E402
from frugal_opt.reports.render.text import table  # noqa: E402

PAGE, RESULTS = ROOT / "docs" / "speed.md", ROOT / "benchmarks" / "results" / "gpu.json"
FORMAT_VERSION = 3
PARTS: dict[str, Callable[[Run], Iterable[dict[str, Any]]]] = {
    "preset": costs.preset,
    "steps-1b": functools.partial(costs.steps, "llama-1b"),
    "steps-8b": functools.partial(costs.steps, "llama-3-8b"),
    "quality": quality.compare,
}
_SECONDS = 8.5 * 60


def read(path: Path) -> dict[str, Any]:
    stored = json.loads(path.read_text("utf-8")) if path.exists() else {"format_version": FORMAT_VERSION, "parts": {}}
    if not isinstance(stored, dict) or stored.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"it holds no results of format {FORMAT_VERSION}")
    return stored


def render(parts: dict[str, Any]) -> str:
    def cell(value: Any) -> str:
        return f"{value:,.2f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value

    texts = []
    for name, part in parts.items():
        header = [*dict.fromkeys(key for row in sorted(part["rows"], key=len, reverse=True) for key in row)]
        rows = [[cell(row.get(key, "")) for key in header] for row in part["rows"]]
        texts += [f"`{name}`, on {part['machine']}:", table(header, rows, markdown=True)]
    return "\n\n".join(texts) or "No GPU has been measured yet."


def filled_page() -> str:
    return pages.filled_page(PAGE, lambda name: render(read(RESULTS.with_name(name))["parts"]), r"gpu\.json")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", default=list(PARTS), choices=PARTS, help="default: all, the most valuable first")
    add("--json", type=Path, help="the results, whose other parts are kept (default: benchmarks/results/gpu.json)")
    add("--device", type=device_named, help="default: cuda")
    add("--toy", action="store_true", help="run each part on a tiny model, to see that it works")
    add("--update-docs", action="store_true", help="only fill docs/speed.md from the stored results")
    args = parser.parse_args(argv)
    if args.update_docs:
        PAGE.write_text(filled_page(), "utf-8")
        return 0
    if not args.device and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the parts without one, pass --device cpu --toy --json FILE.")
    device, path = args.device or torch.device("cuda", 0), args.json or RESULTS
    if path == RESULTS and (args.toy or device.type != "cuda"):
        parser.error("The manual's results are those of a GPU at full size. Name another file with --json.")
    try:
        stored = read(path)
        path.write_text(json.dumps(stored), "utf-8")
    except (OSError, ValueError) as error:
        parser.error(f"Cannot keep the results in {path}: {error}. Name another file with --json.")

    for name in args.parts:
        rows: list[dict[str, Any]] = []
        stored["parts"][name] = {"machine": machine_of(device), "rows": rows}
        for row in PARTS[name](Run(device, args.toy, time.monotonic() + _SECONDS)):
            rows.append(row)
            path.write_text(json.dumps(stored, indent=1) + "\n", "utf-8")
        print(render({name: stored["parts"][name]}), end="\n\n", flush=True)
    return int(any(FAILURE in row for name in args.parts for row in stored["parts"][name]["rows"]))


if __name__ == "__main__":
    sys.exit(main())
