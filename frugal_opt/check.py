"""Compares the compiled kernels with the torch backend, repeats them to find races, and times a step."""

import argparse
import copy
import importlib.util
import platform
import re
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import frugal_opt
from frugal_opt.backends import problems, proof
from frugal_opt.interop.model_shapes import PRESETS, PUBLISHED
from frugal_opt.packed_weight import PackedWeight
from frugal_opt.presets import CLASSES
from frugal_opt.reports.estimate.models import Llama, Shapes
from frugal_opt.reports.render.text import table

_MODELS, _DTYPES = PRESETS | PUBLISHED, ("bfloat16", "float16", "float32")
# Rows, columns and rank. A GPU's problem fills a large card several times over, and a CPU's is shared among threads.
_SIZES = {"cuda": (2056, 2120, 264), "cpu": (136, 264, 40)}
_REPEATS = {"cuda": 100, "cpu": 5}
# Rounding sets two backends' steps apart by some hundredths, and a job that goes astray by its whole length.
_CLASS_TOLERANCE = 0.1
_LR = 0.02
_REPEATED = re.compile(r"([kvo]|gate)_proj|layernorm")
_TIMED_LAYERS, _TIMED_STEPS = 4, 10

Named = list[tuple[str, nn.Parameter]]
Row = tuple[list[str], bool]  # its cells, and whether it passed


class Setting(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    model: str


def half_dtype(device: torch.device) -> torch.dtype:
    is_old = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if is_old else torch.bfloat16


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Until the device is done with it."""
    module = torch.get_device_module(device.type)
    module.synchronize(device)
    began = time.perf_counter()
    work()
    module.synchronize(device)
    return time.perf_counter() - began


def machine_of(device: torch.device) -> str:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, frugal_opt {frugal_opt.__version__}"
    details = f"{torch.get_num_threads()} threads"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        details = f"sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        if importlib.util.find_spec("triton"):
            versions += f", Triton {importlib.import_module('triton').__version__}"
    return f"{proof.name_of(device)}, {details}, {platform.platform()}, {versions}"


def llama_shapes(sizes: Shapes) -> dict[str, tuple[int, ...]]:
    return {name: (*param.shape,) for name, param in Llama(sizes, torch.float32).named_parameters()}


def random_parameters(shapes: dict[str, tuple[int, ...]], device: torch.device, dtype: torch.dtype) -> Named:
    """Seeded weights, each with a gradient of full rank."""
    generator = torch.Generator(device).manual_seed(0)
    named = [(name, nn.Parameter(torch.empty(shape, dtype=dtype, device=device))) for name, shape in shapes.items()]
    for _, param in named:
        param.detach().normal_(std=0.02, generator=generator)
        param.grad = torch.empty_like(param).normal_(generator=generator)
    return named


def _parameters(setting: Setting, layers: int, is_whole: bool) -> Named:
    """A LLaMA's. Unless it `is_whole`, a layer has each shape of matrix once and the vocabulary is small."""
    width, mlp, words = (_MODELS[setting.model][name] for name in ("hidden_size", "intermediate_size", "vocab_size"))
    shapes = llama_shapes(Shapes(width, mlp, 1, layers, min(words, 32_000 if is_whole else 4 * width)))
    shapes = {name: shape for name, shape in shapes.items() if is_whole or not _REPEATED.search(name)}
    return random_parameters(shapes, setting.device, setting.dtype)


def _classes(setting: Setting) -> Iterator[Row]:
    """Each kernel proves itself as it is first launched. Beyond that, this shows that each job reaches its tensors."""
    for name in CLASSES:
        yield _compared(name, _parameters(setting, layers=2, is_whole=False), name)
    for name in [name for name in CLASSES if name.startswith("Lean")]:
        if setting.dtype != torch.float32:
            yield _compared(name, _parameters(setting, layers=1, is_whole=False), f"{name}, corrected", first_lr=1e-5)
        yield _compared(name, [*map(_packed, _parameters(setting, layers=1, is_whole=False))], f"{name}, packed")


def _packed(named: tuple[str, nn.Parameter]) -> tuple[str, nn.Parameter]:
    name, param = named
    packed = nn.Parameter(PackedWeight.of(param, 4)) if param.ndim == 2 else param
    packed.grad = param.grad
    return name, packed


def _compared(name: str, named: Named, label: str, first_lr: float = _LR) -> Row:
    chosen = CLASSES[name]
    optimizer = chosen(named, lr=first_lr)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = _LR
    twins = copy.deepcopy(named)
    twin = chosen(twins)
    twin.load_state_dict(optimizer.state_dict())
    twin.param_groups[0]["backend"] = "torch"
    starts = [param.detach().clone() for _, param in named]
    for (_, param), (_, other) in zip(named, twins, strict=True):
        param.grad = other.grad = param.grad.roll(1, -1)  # type: ignore[union-attr]
    optimizer.step()
    twin.step()
    errors = [
        (param - other).float().norm() / (other - start).float().norm().clamp(min=1e-30)
        for (_, param), (_, other), start in zip(named, twins, starts, strict=True)
    ]
    error = torch.stack(errors).max().item()
    if name == "LeanAdamW":  # only its refreshes have kernels, and the others' take long
        optimizer.param_groups[0]["update_gap"] = 2
        optimizer.step()
    used = sorted({row.backend for row in frugal_opt.describe(optimizer).parameters} - {"-"})
    is_fused = not any(backend.startswith("torch") for backend in used)
    return [label, "; ".join(used), f"{error:.4f}"], is_fused and error <= _CLASS_TOLERANCE


def _kernels(setting: Setting) -> Iterator[Row]:
    device = setting.device
    for kernel, failure in [*proof.verdicts.values()]:
        if failure:
            yield [str(kernel), "failed at first use", ""], False
            continue
        job = kernel.problem(_SIZES[device.type])
        error, job = proof.error_of(kernel, job), problems.copied(job, device)
        runs = (proof.results_of(kernel.run, kernel.phase, job, device) for _ in range(_REPEATS[device.type] + 1))
        first = next(runs)
        unequal = sum(not all(map(torch.equal, first.values(), results.values())) for results in runs)
        yield [str(kernel), f"{error:.2f}", f"{unequal} of {_REPEATS[device.type]}"], error <= 1 and not unequal


def _times(setting: Setting) -> Iterator[Row]:
    named, times = _parameters(setting, _TIMED_LAYERS, is_whole=True), []
    count = sum(param.numel() for _, param in named)
    classes: list[Any] = [torch.optim.AdamW, frugal_opt.LeanAdamW, frugal_opt.LeanMuon]
    for chosen in classes:
        optimizer = chosen(named, lr=1e-5, fused=True)
        times.append(statistics.median(seconds_of(optimizer.step, setting.device) for _ in range(_TIMED_STEPS)))
        yield [chosen.__name__, f"{count:,}", f"{1000 * times[-1]:.2f}", f"{times[-1] / times[0]:.2f}"], True


_PARTS = {
    _classes: ["Class", "Backend", "Error / step"],
    _kernels: ["Kernel", "Error / bound", "Repeats that differ"],
    _times: ["Ordinary step", "Parameters", "ms", "/ fused AdamW"],
}


def _report(setting: Setting) -> Iterator[tuple[str, bool]]:
    proof.verdicts.clear()
    yield f"## {str(setting.dtype).removeprefix('torch.')} weights, at the widths of {setting.model}", True
    for part, header in _PARTS.items():
        rows, fault = [], ""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                for cells, passed in part(setting):
                    rows.append([*cells, "yes" if passed else "NO"])
            except Exception:  # it belongs in the report
                fault = traceback.format_exc()
        yield table([*header, "Passed"], rows, markdown=True), all(row[-1] == "yes" for row in rows)
        for text in [*(str(warning.message) for warning in caught if warning.category is RuntimeWarning), fault]:
            if text:
                yield f"```\n{text.strip()}\n```", text != fault


def _device(name: str) -> torch.device:
    kind, _, index = name.lower().partition(":")
    if kind == "cuda" and (index or "0") in map(str, range(torch.cuda.device_count())):
        return torch.device("cuda", int(index or 0))
    if name.lower() == "cpu":
        return torch.device("cpu")
    raise argparse.ArgumentTypeError(
        f"{name!r} is not cpu, or one of the {torch.cuda.device_count()} GPUs that torch sees."
    )


def main(arguments: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(prog, description=__doc__)
    add, usual = parser.add_argument, "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", type=_device, default=usual, help="cpu, cuda or cuda:N (default: %(default)s)")
    add("--dtype", choices=_DTYPES, help="of the weights (default: a GPU's 16 bits, or float32)")
    add("--model", choices=_MODELS, metavar="NAME", help="whose widths (default: llama-1b, or llama-60m on a CPU)")
    add("--out", type=Path, default="frugal-opt-check.md", metavar="FILE", help="the report (default: %(default)s)")
    options = parser.parse_args(arguments)
    device = options.device
    dtype, model = (half_dtype(device), "llama-1b") if device.type == "cuda" else (torch.float32, "llama-60m")
    setting = Setting(device, getattr(torch, options.dtype) if options.dtype else dtype, options.model or model)
    try:
        file = options.out.expanduser().open("w", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot write {options.out}: {error.strerror}. Name another file with --out.")

    def say(text: str) -> None:
        """At once, so that a kernel that takes the process down leaves a report."""
        for stream in (file, None):
            print(text, end="\n\n", file=stream, flush=True)

    with file:
        began, has_passed = time.monotonic(), True
        say(f"# frugal-opt check\n\nOn {machine_of(device)}.")
        for text, passed in _report(setting):
            say(text)
            has_passed &= passed
        say(f"{'Passed' if has_passed else 'FAILED'}, in {time.monotonic() - began:.0f} s.")
    print(f"The report is in {options.out}.")
    return 0 if has_passed else 1
