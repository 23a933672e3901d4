"""The hardware and versions that a result belongs to."""

import contextlib
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import frugal_opt

_PEERS = ("triton", "galore-torch", "bitsandbytes")


def describe(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": torch.__version__, "frugal-opt": frugal_opt.__version__}
    for name in _PEERS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {
        "processor": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


def _cpu_name() -> str:
    with contextlib.suppress(OSError, KeyError):
        lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
        fields = {key.strip(): value.strip() for key, _, value in lines}
        return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()
