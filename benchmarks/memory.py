"""Measures the peak memory of training beside its estimate: by optimizer, and by family of model.

python benchmarks/memory.py --json benchmarks/results/memory.json
python benchmarks/memory.py --settings AdamW-mixed LeanAdamW-backward --families --device cuda
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its compiled kernels come first

import frugal_opt  # noqa: E402
from benchmarks.common import machine, pages  # noqa: E402
from benchmarks.memory_worker import MODELS, SETTINGS, build_model, take_steps  # noqa: E402
from frugal_opt import cli  # noqa: E402
from frugal_opt.reports.estimate import estimate_peak  # noqa: E402
from frugal_opt.reports.estimate.workload import Workload  # noqa: E402
from frugal_opt.reports.render.text import table  # noqa: E402

PAGE, RESULTS = ROOT / "docs" / "memory.md", ROOT / "benchmarks" / "results" / "memory.json"
EXAMPLE = "memory llama-3-8b --seq-len 2048 --grad-accumulation 8 --budget 24GB"
# By default glibc keeps freed blocks of up to 32 MiB resident. With this it returns all but the smallest at once.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "16384"}

_TEXT = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6, "head_dim": 32}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
_LATENT |= {"head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 2, "n_group": 2, "topk_group": 1}
_TOWER = {"hidden_size": 64, "intermediate_size": 128}
_ROTATION = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}}
_QWEN_VL = {"text_config": _TEXT | _ROTATION, "vision_config": _TOWER | {"depth": 2, "out_hidden_size": 128}}

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _TEXT,
    "qwen3": _TEXT,
    "qwen3_moe": _TEXT | _EXPERTS | {"num_experts": 8},
    "mixtral": _TEXT | {"num_local_experts": 4},
    "gpt_oss": _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _TEXT | _EXPERTS | _LATENT | {"n_routed_experts": 8},
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": 128},
        "vision_config": _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2},
    },
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_vl": _QWEN_VL,
}
_PLAIN = Workload(batch_size=2, seq_len=512, lr=1e-3)
_LEAN = _PLAIN._replace(step_in_backward=True, activation_checkpointing=True, chunked_loss=True)
WORKLOADS = {
    f"{dtype}{savings}": workload._replace(dtype=dtype)
    for savings, workload in {"": _PLAIN, ", every saving": _LEAN}.items()
    for dtype in ("float32", "bfloat16")
}


def _estimate(config: Any, optimizer: str, workload: Workload) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return {"estimate_bytes": estimate_peak(folder, optimizer, {}, **workload._asdict())[0]}


def measure_process(model: str, name: str, device: str) -> dict[str, int]:
    setting, command = SETTINGS[name], [sys.executable, "-m", "benchmarks.memory_worker", model, name, device]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | (_ALLOCATOR if setting.is_tuned else {}))
    row, optimizer = json.loads(output.splitlines()[-1]), setting.optimizer.replace("AdamW8bit", "8-bit AdamW")
    if name in ("Adafactor", "galore-torch") or setting.ddp is not None:
        return row
    return row | _estimate(
        transformers.LlamaConfig.from_dict(MODELS[model]), optimizer, setting.workload._replace(device=device)
    )


def profile_family(family: str, workload: Workload) -> dict[str, int]:
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    optimizer = frugal_opt.LeanAdamW(model := build_model(config, workload), workload.lr)
    if workload.step_in_backward:
        frugal_opt.step_in_backward(optimizer)
    with frugal_opt.profile(model, optimizer, force_refresh=True, quiet=True) as measured:
        take_steps(model, optimizer, workload, 2)
    return {"peak_bytes": measured.peak_bytes} | _estimate(config, "LeanAdamW", workload)


def _table(corner: str, rows: dict[str, dict[str, Any]]) -> str:
    def cell(row: dict[str, int]) -> str:
        peak = f"{row['peak_bytes'] / row.get('parameters', 1e6):.2f}"
        return peak + (f" ({row['estimate_bytes'] / row['peak_bytes'] - 1:+.1%})" if "estimate_bytes" in row else "")

    lines = [[f"`{name}`", *map(cell, cells.values())] for name, cells in rows.items()]
    return table([corner, *next(iter(rows.values()), {})], lines, markdown=True)


def tables(results: dict[str, Any]) -> dict[str, str]:
    where = "Measured on {processor}, with frugal_opt {versions[frugal-opt]} and torch {versions[torch]}."
    found = {
        part: _table(unit, results[part]) for part, unit in (("optimizers", "Bytes a parameter"), ("families", "MB"))
    }
    return {"machine": where.format(**results["machine"])} | found


def filled_page() -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said:
        cli.main(EXAMPLE.split())
    verdict = "\n\n".join(said.getvalue().split("\n\n")[1:3])
    parts = tables(json.loads(RESULTS.read_bytes())) | {"verdict": f"```text\n{verdict}\n```"}
    return pages.filled_page(PAGE, parts.__getitem__)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["194m"], choices=MODELS)
    for flag, names in {"--settings": [*SETTINGS], "--families": [*FAMILIES]}.items():
        parser.add_argument(flag, nargs="*", default=names, choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="a CPU needs Linux and glibc")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the results to that file, as they come")
    parser.add_argument("--update-docs", action="store_true", help="only fill docs/memory.md from the kept results")
    args = parser.parse_args(argv)
    if args.update_docs:
        PAGE.write_text(filled_page(), "utf-8")
        return
    results: dict[str, Any] = {"optimizers": {}, "families": {}}
    results |= json.loads(args.json.read_bytes()) if args.json and args.json.exists() else {}
    results["machine"] = machine.describe(torch.device(args.device))

    def keep(part: str, name: str, cells: dict[str, Any]) -> None:
        results[part][name] = results[part].get(name, {}) | cells
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n", "utf-8")

    for name in args.settings:
        keep("optimizers", name, {model: measure_process(model, name, args.device) for model in args.models})
    workloads = {name: each._replace(device=args.device) for name, each in WORKLOADS.items()}
    for family in args.families:
        keep("families", family, {name: profile_family(family, each) for name, each in workloads.items()})
    print(*tables(results).values(), sep="\n\n")


if __name__ == "__main__":
    main()
