"""Measures the peak memory of training beside the peers, each setting in its own process, next to its estimate.

python benchmarks/memory.py
python benchmarks/memory.py --models 194m --settings AdamW-mixed LeanAdamW-backward
python benchmarks/memory.py --models 68m-128k 346m-128k
python benchmarks/memory.py --device cuda --json memory-gpu.json
"""

import argparse
import importlib.util
import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its compiled kernels come first

from benchmarks.common import machine, pages  # noqa: E402
from benchmarks.peak_memory import examples, tables  # noqa: E402
from benchmarks.peak_memory.estimates import estimate  # noqa: E402
from benchmarks.peak_memory.settings import DEFAULT_MODELS, MODELS, SETTINGS, settings_for  # noqa: E402

PAGE = ROOT / "docs" / "memory.md"
RESULTS = ROOT / "benchmarks" / "results" / "memory.json"

# By default glibc keeps freed blocks of up to 32 MiB resident. With this it returns all but the smallest at once.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "16384"}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", default=DEFAULT_MODELS, choices=MODELS, help="default: the first two")
    add("--settings", nargs="+", choices=SETTINGS, metavar="NAME", help=", ".join(SETTINGS))
    add("--device", default="cpu", choices=["cpu", "cuda"], help="on a GPU, the peak is that of torch's allocator")
    add("--json", type=Path, metavar="FILE", help="also write the results there, as they come")
    add("--update-docs", action="store_true", help="measure nothing, and fill docs/memory.md from the kept results")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none.")
    if args.device == "cpu" and platform.libc_ver()[0] != "glibc" and not args.update_docs:
        parser.error("A process's peak is read from /proc, with glibc's allocator. Run this on such a Linux.")
    if args.json and args.json.is_dir():
        parser.error(f"--json {args.json} is a folder. Name a file.")
    return args


def measure(name: str, fields: dict[str, int], device: str) -> dict[str, Any]:
    setting = SETTINGS[name]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")}
    job = json.dumps({"setting": name, "fields": fields, "device": device})
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.peak_memory.worker", job],
        cwd=ROOT,
        env=environment if setting.default_allocator else environment | ALLOCATOR,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return {"error": f"exit status {done.returncode}"}
    expected = estimate(setting, fields, device)
    return json.loads(done.stdout.splitlines()[-1]) | {
        "estimate_bytes": expected.peak_bytes,
        "estimated_state_bytes": expected.largest.state,
    }


def filled_page() -> str:
    parts = tables.by_name(json.loads(RESULTS.read_bytes())) | examples.by_name()
    return pages.filled_page(PAGE, parts.__getitem__)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if args.update_docs:
        PAGE.write_text(filled_page(), "utf-8")
        return 0
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    results: dict[str, Any] = {
        "format_version": tables.FORMAT_VERSION,
        "device": args.device,
        "machine": machine.describe(torch.device(args.device)),
        "allocator": ALLOCATOR,
        "models": {model: MODELS[model] for model in args.models},
        "rows": rows,
    }
    results["machine"]["versions"]["transformers"] = metadata.version("transformers")
    for model in args.models:
        for name in args.settings or settings_for(model):
            package = "bitsandbytes" if SETTINGS[name].state_dtype == "8bit" else SETTINGS[name].package
            if importlib.util.find_spec(package) is None:
                print(f"{model}: {name} is left out, since {package} is not installed", file=sys.stderr)
                continue
            print(f"{model}: {name}", file=sys.stderr, flush=True)
            rows.append({"model": model, "setting": name, **measure(name, MODELS[model], args.device)})
            if args.json:
                args.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print(*tables.by_name(results).values(), sep="\n\n")
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
