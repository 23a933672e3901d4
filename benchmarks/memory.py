"""Measures the peak memory of training on a CPU, beside its estimate. It needs Linux and glibc.

python benchmarks/memory.py --json benchmarks/results/memory.json
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.testing._internal.distributed.fake_pg
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its compiled kernels come first
sys.path.insert(0, str(ROOT / "recipes"))  # first, since the folder of this script has a `common` too

import frugal_opt  # noqa: E402
from benchmarks.common import machine, pages  # noqa: E402
from benchmarks.common.models import random_llama, random_loss  # noqa: E402
from benchmarks.step_timing import contenders  # noqa: E402
from common.memory import PeakMemory  # noqa: E402
from frugal_opt import cli  # noqa: E402
from frugal_opt.interop.model_shapes import LLAMA_SIZES  # noqa: E402
from frugal_opt.reports.estimate import estimate_peak  # noqa: E402
from frugal_opt.reports.estimate.workload import Workload  # noqa: E402
from frugal_opt.reports.render.text import table  # noqa: E402

PAGE, RESULTS = ROOT / "docs" / "memory.md", ROOT / "benchmarks" / "results" / "memory.json"
EXAMPLE = "memory llama-3-8b --seq-len 2048 --grad-accumulation 8 --budget 24GB"
MODEL, SIZES = "194m", dict(zip(LLAMA_SIZES, (768, 2048, 12, 24), strict=True), vocab_size=16_000)
# By default glibc keeps freed blocks of up to 32 MiB resident. With this it returns all but the smallest at once.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "16384"}
_PLAIN = Workload("bfloat16", seq_len=16, device="cpu", lr=1e-3)
_IN_BACKWARD = _PLAIN._replace(step_in_backward=True)
_PACKED = _IN_BACKWARD._replace(lr=1e-5, pack_weights=True)


class Setting(NamedTuple):
    optimizer: str
    workload: Workload = _PLAIN
    is_tuned: bool = True
    ddp: dict[str, Any] | None = None


SETTINGS = {
    "AdamW-mixed": Setting("AdamW", _PLAIN._replace(dtype="mixed")),
    **{name: Setting(name) for name in ("AdamW", "Adafactor", "galore-torch")},
    "bitsandbytes-8bit": Setting("bitsandbytes"),
    **{name: Setting(name) for name in ("AdamSN", "GaLore", "Frugal", "AdamSNSM", "BAdam", "LeanMuon", "LeanAdamW")},
    "LeanAdamW-backward": Setting("LeanAdamW", _IN_BACKWARD),
    "LeanAdamW-backward-low-rate": Setting("LeanAdamW", _IN_BACKWARD._replace(lr=1e-5)),
    "LeanAdamW-backward-packed": Setting("LeanAdamW", _PACKED),
    "LeanAdamW-8b-16gb": Setting("LeanAdamW", _PACKED._replace(activation_checkpointing=True, chunked_loss=True)),
    "LeanAdamW-backward-untuned": Setting("LeanAdamW", _IN_BACKWARD, is_tuned=False),
    "LeanAdamW-DDP": Setting("LeanAdamW", ddp={}),
    "LeanAdamW-DDP-bucket-view": Setting("LeanAdamW", ddp={"gradient_as_bucket_view": True}),
    "LeanAdamW-DDP-backward": Setting("LeanAdamW", _IN_BACKWARD, ddp={}),
}


class ProductsByRows(TorchDispatchMode):
    """With no bfloat16 kernel, torch makes a whole product in float32 first, which triples a gradient for a moment."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
            return operation(*args, **kwargs or {})
        left, right = args
        product = left.new_empty(len(left), right.shape[1])
        for rows, out in zip(left.split(256), product.split(256), strict=True):
            torch.mm(rows, right, out=out)
        return product


def _train(setting: Setting, sizes: dict[str, int]) -> int:
    workload, model = setting.workload, random_llama(sizes, setting.workload)
    (optimizer,) = contenders.build(setting.optimizer, [*model.named_parameters()], workload.lr)
    contenders.set_gap(optimizer, 2)  # so three steps are the first subspace, an ordinary step and a refresh
    if workload.step_in_backward:
        frugal_opt.step_in_backward(optimizer)
    if setting.ddp is not None:
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=False, **setting.ddp)
    by_rows = workload.step_in_backward and setting.is_tuned and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for _ in range(3):
        loss = random_loss(model, sizes["vocab_size"], workload)
        with ProductsByRows() if by_rows else contextlib.nullcontext():
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if not loss.isfinite():
        raise RuntimeError("The loss is not finite, so the steps that were measured are not real ones.")
    return sum(param.numel() for param in model.parameters())


def _measure(setting: Setting, sizes: dict[str, int]) -> dict[str, int]:
    torch.set_num_threads(1)
    if setting.ddp is not None:  # DDP's own buckets need a real group, and ours a second rank
        backend, ranks = ("fake", 2) if setting.workload.step_in_backward else ("gloo", 1)
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=ranks)
    # This pages in the libraries' code, and has them compile the matrix products that they keep for each shape.
    _train(setting, sizes | {"num_hidden_layers": 1})
    peak = PeakMemory(torch.device("cpu"))
    return {"parameters": _train(setting, sizes), "peak_bytes": peak.read()}


def measure_process(name: str) -> dict[str, int]:
    setting, fresh = SETTINGS[name], multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, _ALLOCATOR if setting.is_tuned else {}), ProcessPoolExecutor(1, fresh) as pool:
        row = pool.submit(_measure, setting, SIZES).result()
    if name in ("Adafactor", "galore-torch") or setting.ddp is not None:
        return row
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SIZES))
        optimizer = setting.optimizer.replace("bitsandbytes", "8-bit AdamW")
        return row | {"estimate_bytes": estimate_peak(folder, optimizer, {}, **setting.workload._asdict())[0]}


def tables(results: dict[str, Any]) -> dict[str, str]:
    def cell(row: dict[str, int]) -> str:
        peak = f"{row['peak_bytes'] / row['parameters']:.2f}"
        return peak + (f" ({row['estimate_bytes'] / row['peak_bytes'] - 1:+.1%})" if "estimate_bytes" in row else "")

    where = "Measured on {processor}, with frugal_opt {versions[frugal-opt]} and torch {versions[torch]}."
    rows = [[f"`{name}`", cell(by_model[MODEL])] for name, by_model in results["optimizers"].items()]
    figures = table(["Bytes a parameter", MODEL], rows, markdown=True)
    return {"machine": where.format(**results["machine"]), "optimizers": figures}


def filled_page() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said:
        cli.main(EXAMPLE.split())
    verdict = "\n\n".join(said.getvalue().split("\n\n")[1:3])
    parts = tables(json.loads(RESULTS.read_bytes())) | {"verdict": f"```text\n{verdict}\n```"}
    return pages.filled_page(PAGE, parts.__getitem__)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--settings", nargs="+", default=SETTINGS, choices=SETTINGS, help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the results to that file, as they come")
    parser.add_argument("--update-docs", action="store_true", help="only fill docs/memory.md from the kept results")
    args = parser.parse_args(argv)
    if args.update_docs:
        PAGE.write_text(filled_page(), "utf-8")
        return
    kept = json.loads(args.json.read_bytes())["optimizers"] if args.json and args.json.exists() else {}
    results = {"optimizers": kept, "machine": machine.describe(torch.device("cpu"))}
    for name in args.settings:
        kept[name] = {MODEL: measure_process(name)}
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    print(*tables(results).values(), sep="\n\n")


if __name__ == "__main__":
    main()
