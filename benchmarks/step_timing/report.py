"""Turns results into Markdown, for the terminal and for docs/speed.md."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from frugal_opt.reports.render.text import table

FORMAT_VERSION = 1
PRODUCTS = "two products"

Record = dict[str, Any]


class Target(NamedTuple):
    optimizer: str
    baseline: str
    limit: float
    with_refreshes: bool = True


# By device, dtype and shapes: the setting for which each target is stated.
TARGETS = {
    ("cpu", "float32", "50m"): (
        Target("RMSPropSN", "AdamW-fused", 0.8),
        Target("Frugal", "AdamW-fused", 0.8),
        Target("AdamSN", "AdamW-fused", 1.0),
        Target("Frugal-columns", "AdamW-fused", 1.2),
        Target("AdamSNSM", PRODUCTS, 1.3),
        Target("GaLore", PRODUCTS, 1.3),
        Target("LeanMuon", "Muon", 1.0, with_refreshes=False),
    ),
    ("cuda", "bfloat16", "llama-1b"): (
        Target("LeanAdamW", "AdamW-fused", 1.0, with_refreshes=False),
        Target("Frugal", "AdamW-fused", 1.0, with_refreshes=False),
        Target("AdamSN", "AdamW-fused", 1.0, with_refreshes=False),
        Target("AdamSNSM", "AdamW-fused", 1.5, with_refreshes=False),
        Target("GaLore", "AdamW-fused", 1.5, with_refreshes=False),
        Target("LeanAdamW", "AdamW-fused", 1.25),
        Target("LeanMuon", "Muon", 1.0, with_refreshes=False),
    ),
}


# What benchmarks/host_cost.py measures of LeanAdamW, each with its limit if it has one.
HOST_COSTS = {
    "step": ("An ordinary step on 219 tiny tensors, over fused AdamW's", 1.25),
    "backward": ("What stepping in backward adds to a pass there, over an ordinary step", 2),
    "clipped": ("The same with `max_grad_norm`, over an ordinary step that clips nothing", 2),
    "further": ("torch calls in a refresh step, for each further matrix of a shape", 4),
    "calls": ("torch calls in a refresh step at `{shapes}`", None),
    "waits": ("Waits for the device in it", 0),
    "backward_calls": ("torch calls in that refresh during backward, with clipping", None),
    "backward_waits": ("Waits for the device in it", 0),
    "whole": ("Ten steps with their refresh at `50m`, over default AdamW's", 0.8),
    "products": ("The same, over their two products alone", 1.1),
}


def measured_targets(device: str, dtype: str, run: Record) -> list[Record]:
    """Each target of this setting whose two sides were both timed."""
    timed = _timed(run)
    baselines = {name: record["step"]["ms"] for name, record in timed.items()}
    if "products" in run:
        baselines[PRODUCTS] = run["products"]["ms"]
    rows = []
    for target in TARGETS.get((device, dtype, run["shapes"]), ()):
        if target.optimizer in timed and target.baseline in baselines:
            record = timed[target.optimizer]
            step = record["step"]["ms"]
            ratio = record["in_turns"]["ratio"] if "in_turns" in record else step / baselines[target.baseline]
            ratio *= record["average_ms"] / step if target.with_refreshes else 1
            rows.append(target._asdict() | {"ratio": round(ratio, 3), "met": ratio <= target.limit})
    return rows


def render(results: Record) -> str:
    parts, on_gpu = [_setting(results)], results["device"] == "cuda"
    for run in results["runs"]:
        parts += [
            f"`{run['shapes']}`, {run['parameters'] / 1e6:,.1f} million parameters:",
            (_gpu_times if on_gpu else _times)(run),
        ]
        skipped = [f"{name} ({record['skipped']})" for name, record in run["optimizers"].items() if "skipped" in record]
        if skipped:
            parts.append(f"Skipped: {', '.join(skipped)}.")
        if run["targets"]:
            parts.append(_targets(run))
    return "\n\n".join(parts + [_growth(results["runs"][0], run) for run in results["runs"][1:]])


def render_host_cost(results: Record) -> str:
    rows = []
    for key, (label, limit) in HOST_COSTS.items():
        value = results["host_cost"][key]
        verdict = ["", ""] if limit is None else [str(limit), "yes" if value <= limit else "NO"]
        rows.append([label.format(**results), f"{value:,}" if isinstance(value, int) else f"{value:.2f}", *verdict])
    setting = _setting(results | {"device": "cpu", "dtype": "float32"})
    return f"{setting}\n\n{table(['', 'Measured', 'At most', 'Met'], rows, markdown=True)}"


def render_growth(results: Record) -> str:
    first, *larger = results["runs"]
    return "\n\n".join([_setting(results), *(_growth(first, run) for run in larger)])


def read(path: Path) -> Record:
    results = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(results, dict) or results.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{path} is not in results format {FORMAT_VERSION}. Run the benchmark again to replace it.")
    return results


def merged(stored: Record, new: Record) -> Record:
    """Each measurement stays whole, with its own machine and floor. One goes when `new` has timed all that it has."""
    kept = [each for each in _measurements(stored) if not _subjects(each) <= _subjects(new)]
    first, *later = [*kept, new]
    return first | {"later": later} if later else first


def _measurements(results: Record) -> list[Record]:
    return [{key: value for key, value in results.items() if key != "later"}, *results.get("later", ())]


def _subjects(results: Record) -> set[tuple[str, ...]]:
    setting = results["device"], results["dtype"]
    return {(*setting, run["shapes"], name) for run in results["runs"] for name in _timed(run)}


def render_file(path: Path) -> str:
    """What docs/speed.md shows of stored results."""
    if not path.exists():
        return "Not measured."
    results = read(path)
    if "host_cost" in results:
        return render_host_cost(results)
    return "\n\n".join((render_growth if len(each["runs"]) > 1 else render)(each) for each in _measurements(results))


def _timed(run: Record) -> dict[str, Record]:
    return {name: record for name, record in run["optimizers"].items() if "skipped" not in record}


def _setting(results: Record) -> str:
    machine = results["machine"]
    cpu = f", {machine['cpu_instructions']}, threads: {machine['threads']}" if results["device"] == "cpu" else ""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['processor']}{cpu}, {results['dtype']}. {versions}."


def _times(run: Record) -> str:
    def row(name: str, record: Record) -> list[str]:
        step = record["step"]
        refresh = _ms(max(0.0, record["refresh_step"]["ms"] - step["ms"])) if "gap" in record else ""
        return [
            name,
            ", ".join(record.get("backends", ())),
            _ms(step["ms"]),
            " to ".join(map(_ms, step["quartiles_ms"])),
            refresh,
            str(record.get("gap", "")),
            _ms(record["average_ms"]),
            f"{run['floor']['ms'] / record['average_ms']:.0%}",
        ]

    bare = {"`w += g`, the floor": run["floor"]}
    if "products" in run:
        bare[f"{PRODUCTS}, rank {run['products']['rank']}"] = run["products"]
    records = {name: {"step": step, "average_ms": step["ms"]} for name, step in bare.items()} | _timed(run)
    header = ["", "Backend", "Step, ms", "Quartiles", "A refresh adds, ms", "Gap", "Average, ms", "Floor / average"]
    return table(header, [row(name, record) for name, record in records.items()], markdown=True)


def _gpu_times(run: Record) -> str:
    def cells(timed: Record) -> list[str]:
        return [_ms(timed[key]) if key in timed else "" for key in ("ms", "device_ms", "host_ms")]

    rows = [["`w += g`, the floor", *cells(run["floor"]), *cells({}), "", ""]]
    for name, record in _timed(run).items():
        average = [str(record["gap"]), _ms(record["average_ms"])] if "gap" in record else ["", ""]
        rows.append([name, *cells(record["step"]), *cells(record.get("refresh_step", {})), *average])
    return table(["ms", "Step", "GPU", "Host", "Refresh step", "GPU", "Host", "Gap", "Average"], rows, markdown=True)


def _targets(run: Record) -> str:
    rows = [
        [
            f"{target['optimizer']}, {'average' if target['with_refreshes'] else 'step'}",
            target["baseline"],
            f"{target['ratio']:.2f}",
            f"{target['limit']:.2f}",
            "yes" if target["met"] else "NO",
        ]
        for target in run["targets"]
    ]
    return table(["Target", "Against", "Ratio", "At most", "Met"], rows, markdown=True)


def _growth(small: Record, large: Record) -> str:
    before, after = (
        {"`w += g`, the floor": run["floor"]["ms"]} | {name: each["average_ms"] for name, each in _timed(run).items()}
        for run in (small, large)
    )
    rows = [
        [name, _ms(before[name]), _ms(after[name]), f"{after[name] / before[name]:.1f} x"]
        for name in before
        if name in after
    ]
    growth = f"Time for {large['parameters'] / small['parameters']:.1f} x the parameters"
    return table(
        ["", f"Average at `{small['shapes']}`, ms", f"At `{large['shapes']}`, ms", growth], rows, markdown=True
    )


def _ms(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
