"""The peak memory of training, without what the libraries take by being loaded."""

import contextlib
import ctypes
import gc
import re
import sys
from pathlib import Path

import psutil
import torch


class PeakMemory:
    """Make one before building the model.

    On a GPU it reads torch's allocator. On a CPU it is the process's largest resident size above its size at the start.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        gc.collect()
        _release_freed_memory()
        on_gpu = device.type == "cuda"
        self.baseline = torch.cuda.memory_allocated(device) if on_gpu else _resident_bytes() - _mapped_file_bytes()

    def reset(self) -> None:
        """Forget what tokenizing and loading a checkpoint took. A CPU's peak can be reset on Linux only."""
        _release_freed_memory()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        elif sys.platform == "linux":
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def read(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) - self.baseline
        return max(0, _peak_resident_bytes() - _mapped_file_bytes() - self.baseline)


def _resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def _mapped_file_bytes() -> int:
    """Mostly the libraries' code, which is paged in as training first calls it. Linux alone reports this."""
    return getattr(psutil.Process().memory_info(), "shared", 0)


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Not getrusage: on Linux a process inherits its parent's peak there.
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else _resident_bytes()


def _release_freed_memory() -> None:
    """glibc keeps freed memory resident, and training would reuse it without being charged."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
