"""Stores the results of step_time.py and host_cost.py, and turns them into Markdown."""

import json
from itertools import starmap
from pathlib import Path

import torch

from benchmarks.common import machine, pages
from benchmarks.step_timing.measure import Record

HOST_COSTS = {
    "step": "An ordinary step on 219 tiny tensors, over fused AdamW's",
    "backward": "What stepping in backward adds to a pass there, over an ordinary step",
    "clipped": "The same with `max_grad_norm`, over an ordinary step that clips nothing",
    "step_launches": "Launches on a GPU for Llama-3-8B in bfloat16: an ordinary step",
    "refresh_launches": "A step with a refresh",
    "pass_launches": "A step in backward, with clipping",
    "refresh_in_pass_launches": "That step with a refresh",
}


def publish(measured: Record, device: torch.device, path: Path | None) -> None:
    results = {"machine": machine.describe(device)} | measured
    print(render(results))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def render(results: Record) -> str:
    table = _host_costs(results) if "host_cost" in results else _times(results)
    host = results["machine"]
    cpu = f"{host['processor']}, {host['cpu_instructions']}, threads: {host['threads']}"
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    return f"{table}\n\n{cpu}, {results['dtype']}. {versions}."


def _host_costs(results: Record) -> str:
    costs = {key: f"{cost:,}" if isinstance(cost, int) else f"{cost:.2f}" for key, cost in results["host_cost"].items()}
    return pages.table_of([{"": label, "Measured": costs[key]} for key, label in HOST_COSTS.items()])


def _times(run: Record) -> str:
    fused = run["optimizers"].get("AdamW-fused", {}).get("average_ms")

    def cells(name: str, record: Record) -> dict[str, str]:
        step, refresh, average = record.get("step", {}), record.get("refresh_step", {}), record.get("average_ms")
        return {
            f"`{run['shapes']}`, ms": name,
            "Backend": ", ".join(record.get("backends", ())),
            "Step": _ms(step.get("ms")),
            "Quartiles": " to ".join(map(_ms, step.get("quartiles_ms", ()))),
            "A refresh adds": _ms(max(0.0, refresh["ms"] - step["ms"]) if refresh else None),
            "Gap": str(record.get("gap", "")),
            "Average": _ms(average),
            "Over fused AdamW": f"{average / fused:.2f}" if average and fused else "",
            "Skipped": record.get("skipped", ""),
        }

    return pages.table_of([cells("`w += g`", {"step": run["floor"]}), *starmap(cells, run["optimizers"].items())])


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
