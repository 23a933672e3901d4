"""Measures the README's claims on this machine's GPU.

python benchmarks/gpu_check.py

It runs from a checkout with torch, Triton and transformers, and needs no network. Each part stops within nine minutes,
and each row is saved as it comes. A row fails if one of its kernels fails the test that precedes its first use.
`frugal-opt check`, or `python -m frugal_opt check`, tests every kernel at length.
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
from benchmarks.on_gpu import FAILURE, Run, preset, steps  # noqa: E402
from frugal_opt.check import machine_of  # noqa: E402

PAGE, RESULTS = ROOT / "docs" / "speed.md", ROOT / "benchmarks" / "results" / "gpu.json"
PARTS: dict[str, Callable[[Run], Iterable[dict[str, Any]]]] = {
    "preset": preset,
    "steps-1b": functools.partial(steps, "llama-1b"),
    "steps-8b": functools.partial(steps, "llama-3-8b"),
}
_SECONDS = 8.5 * 60


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())["parts"] if path.exists() else {}


def render(parts: dict[str, Any]) -> str:
    def cell(value: Any) -> str:
        return f"{value:,.2f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value

    texts = []
    for name, part in parts.items():
        rows = [{title: cell(value) for title, value in row.items()} for row in part["rows"]]
        texts += [f"`{name}`, on {part['machine']}:", pages.table_of(rows)]
    return "\n\n".join(texts) or "No GPU has been measured yet."


def filled_page() -> str:
    return pages.filled_page(PAGE, lambda _: render(read(RESULTS)), r"gpu\.json")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--parts", nargs="+", default=list(PARTS), choices=PARTS, help="default: all, the most valuable first")
    add("--json", type=Path, default=RESULTS, help="whose other parts are kept (default: benchmarks/results/gpu.json)")
    add(
        "--toy",
        action="store_true",
        help="run each part on a tiny model, and if need be on the CPU, to see that it works",
    )
    add("--update-docs", action="store_true", help="only fill docs/speed.md from the stored results")
    args = parser.parse_args(argv)
    if args.update_docs:
        PAGE.write_text(filled_page(), "utf-8")
        return 0
    device, path = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu"), args.json
    if device.type != "cuda" and not args.toy:
        parser.error("torch sees no GPU. To try the parts without one, pass --toy --json FILE.")
    if path == RESULTS and args.toy:
        parser.error("The manual's results are those at full size. Name another file with --json.")
    try:
        parts = read(path)
        path.write_text(json.dumps({"parts": parts}), "utf-8")
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"Cannot keep the results in {path}: {error!r}. Name another file with --json.")

    for name in args.parts:
        parts[name] = {"machine": machine_of(device), "rows": []}
        for row in PARTS[name](Run(device, args.toy, time.monotonic() + _SECONDS)):
            parts[name]["rows"].append(row)
            path.write_text(json.dumps({"parts": parts}, indent=1) + "\n", "utf-8")
        print(render({name: parts[name]}), end="\n\n", flush=True)
    return int(any(FAILURE in row for name in args.parts for row in parts[name]["rows"]))


if __name__ == "__main__":
    sys.exit(main())
