"""Tests the Triton kernels on this machine's GPU, and times the step beside fused AdamW and torch's Muon.

python benchmarks/gpu_check.py

It needs torch, triton and pytest, and runs from a checkout with nothing installed. The most important parts come first,
and the results are saved after each. Whatever is still running when the time is up is stopped and reported as such.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

from benchmarks.step_timing import report  # noqa: E402
from frugal_opt.reports.render.text import table  # noqa: E402

TEST_FILES = ("tests/kernels/test_triton_steps.py", "tests/kernels/test_triton_optimizers.py")
REPEATS = "repeats_bit_for_bit"
OPTIMIZERS = ("AdamW-fused", "LeanAdamW", "Frugal", "AdamSN", "AdamSNSM", "GaLore")
FORMAT_VERSION = 2

# One part may take this share of the time, so that one that hangs leaves some to the others.
_LARGEST_SHARE = 0.5

_BENCHMARK = """
import sys
from benchmarks import step_time
from frugal_opt.kernels import triton_tiles

with triton_tiles.using(sys.argv[1]):
    sys.exit(step_time.main(sys.argv[2:]))
"""


class Tests(NamedTuple):
    keywords: str


class Timing(NamedTuple):
    flags: tuple[str, ...]
    tiling: str = "default"
    optimizers: tuple[str, ...] = OPTIMIZERS


PARTS: dict[str, Tests | Timing] = {
    "repeats": Tests(REPEATS),
    "bfloat16": Timing(("--dtype", "bfloat16")),
    "muon": Timing(("--dtype", "bfloat16"), optimizers=("Muon", "LeanMuon")),
    "tests": Tests(f"not {REPEATS}"),
    "float32": Timing(("--dtype", "float32", "--no-svd")),
    "tf32": Timing(("--dtype", "float32", "--tf32", "--no-svd")),
    "small-tiles": Timing(("--dtype", "bfloat16", "--no-svd"), "small"),
    "large-tiles": Timing(("--dtype", "bfloat16", "--no-svd"), "large"),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu-check"), help="a new folder for the results (default: gpu-check)")
    add("--shapes", default="llama-1b", help="as in step_time.py (default: llama-1b, which needs about 24 GB)")
    add("--minutes", type=float, default=9.5, help="for the whole check (default: 9.5)")
    add("--parts", nargs="+", default=list(PARTS), choices=PARTS, help="default: all, in this order")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. Without one, `pytest tests/kernels` interprets and compiles the kernels.")
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"--out {args.out} is in use. Name a new or empty folder.")
    args.out = args.out.resolve()
    return args


def run_together(commands: Sequence[Sequence[str]], log: Path, deadline: float) -> str:
    """Each has its own process, since after a fault in a kernel a process cannot use its GPU again."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "2", "PYTHONUNBUFFERED": "1"}
    outputs = [tempfile.TemporaryFile() for _ in commands]  # noqa: SIM115
    processes = [
        subprocess.Popen([sys.executable, *command], cwd=ROOT, env=environment, stdout=output, stderr=output)
        for command, output in zip(commands, outputs, strict=True)
    ]
    outcomes = set()
    for process, output in zip(processes, outputs, strict=True):
        try:
            outcomes.add("failed" if process.wait(max(0.0, deadline - time.monotonic())) else "passed")
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            outcomes.add("out of time")
        with output, log.open("ab") as saved:
            output.seek(0)
            saved.write(output.read())
    return min(outcomes, key=["failed", "out of time", "passed"].index)


def worker_count() -> int:
    """Compiling takes most of the tests' time, on one core each. A test may hold 5 GB of the GPU, and one holds 13."""
    return max(1, min(12, (os.cpu_count() or 1) - 1, int(torch.cuda.mem_get_info()[0] // (6 * 2**30))))


def run_tests(part: Tests, log: Path, scratch: Path, deadline: float) -> str:
    pytest, listing = ["-m", "pytest", "-q", "-p", "no:cacheprovider"], scratch / "listing"
    outcome = run_together([[*pytest, "--collect-only", "-k", part.keywords, *TEST_FILES]], listing, deadline)
    lines = listing.read_text(encoding="utf-8").splitlines()
    names = [line for line in lines if line.startswith("tests/") and "::" in line]
    if outcome != "passed":
        with log.open("a", encoding="utf-8") as saved:
            print(*lines, sep="\n", file=saved)
        return outcome
    workers = min(worker_count(), len(names))
    commands = [[*pytest, "-rfEs", "--tb=short", *names[index::workers]] for index in range(workers)]
    return run_together(commands, log, deadline)


def run_timing(part: Timing, shapes: str, log: Path, scratch: Path, deadline: float) -> tuple[str, dict[str, Any]]:
    stored = scratch / "results.json"
    flags = [*part.flags, "--shapes", shapes, "--seconds", "0.5", "--json", str(stored)]
    flags += ["--optimizers", *part.optimizers]
    outcome = run_together([["-c", _BENCHMARK, part.tiling, *flags]], log, deadline)
    if outcome != "passed":
        return outcome, {}
    results = report.read(stored)
    if any(record.get("backends", ["triton"]) != ["triton"] for record in results["runs"][0]["optimizers"].values()):
        outcome = "did not use the Triton kernels"
    return outcome, results


def save(summary: dict[str, Any], out: Path) -> str:
    outcomes = table(["Part", "Outcome"], list(summary["outcomes"].items()), markdown=True)
    timings = (f"## {name}\n\n{report.render(results)}" for name, results in summary["timings"].items())
    text = "\n\n".join([outcomes, *timings]) + "\n"
    (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
    (out / "report.md").write_text(text, encoding="utf-8")
    return text


def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    args = parse(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    outcomes = dict.fromkeys(args.parts, "not reached")
    summary: dict[str, Any] = {"format_version": FORMAT_VERSION, "outcomes": outcomes, "timings": {}}
    for name in args.parts:
        save(summary, args.out)
        now, part = time.monotonic(), PARTS[name]
        deadline = min(began + 60 * args.minutes, now + 60 * args.minutes * _LARGEST_SHARE)
        if now >= deadline:
            break
        with tempfile.TemporaryDirectory() as scratch:
            if isinstance(part, Tests):
                outcomes[name] = run_tests(part, args.out / "tests.log", Path(scratch), deadline)
            else:
                log = args.out / "timing.log"
                outcomes[name], results = run_timing(part, args.shapes, log, Path(scratch), deadline)
                summary["timings"] |= {name: results} if results else {}
        print(f"{name}: {outcomes[name]}, after {time.monotonic() - now:.0f} s", flush=True)
    print("", save(summary, args.out), f"The results and logs are in {args.out}", sep="\n")
    return int(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
