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
    """Make one before building the model. It reads torch's allocator on a GPU, and the resident size on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        gc.collect()
        self.reset()
        self.baseline = torch.cuda.memory_allocated(device) if self.on_gpu else _unmapped(peak=False)

    def reset(self) -> None:
        """Forget what tokenizing and loading a checkpoint took. A CPU's peak can be reset on Linux only."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        elif sys.platform == "linux":
            with contextlib.suppress(AttributeError):  # glibc keeps freed memory, which training would reuse unseen
                ctypes.CDLL(None).malloc_trim(0)
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def read(self) -> int:
        peak = torch.cuda.max_memory_allocated(self.device) if self.on_gpu else _unmapped(peak=True)
        return max(0, peak - self.baseline)


def _unmapped(peak: bool) -> int:
    """The resident size without mapped files, which are mostly code that is paged in as training first calls it."""
    info = psutil.Process().memory_info()
    size = getattr(info, "peak_wset", info.rss) if peak else info.rss  # Windows's
    if peak and sys.platform == "darwin":
        import resource

        size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    elif peak and sys.platform == "linux":  # not getrusage, where a process inherits its parent's peak
        found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        size = int(found[1]) * 1024 if found else size
    return size - getattr(info, "shared", 0)
