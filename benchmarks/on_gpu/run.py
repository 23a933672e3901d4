"""What a part's measurements share: the card, the time that is left, and a failure's way into the results."""

import contextlib
import gc
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

Row = dict[str, Any]

FAILURE = "Failure"


class Run(NamedTuple):
    device: torch.device
    is_toy: bool
    deadline: float

    def steps(self, count: int) -> Iterator[int]:
        for step in range(count):
            if time.monotonic() > self.deadline:
                raise TimeoutError("out of time")
            yield step

    def row(self, label: str, measure: Callable[..., Row], *arguments: Any) -> Row:
        self._empty()
        try:
            return {"": label} | measure(*arguments, self)
        except Exception as error:  # the other rows are still worth the card's time
            traceback.print_exc()
            return {"": label, FAILURE: "out of memory" if isinstance(error, torch.OutOfMemoryError) else repr(error)}

    @contextlib.contextmanager
    def capped(self, size: int | None) -> Iterator[None]:
        """As on a card of that size, which must also hold the context and the libraries' code."""
        if size is None or self.device.type != "cuda":
            yield
            return
        self._empty()
        free, total = torch.cuda.mem_get_info(self.device)
        context = total - free - torch.cuda.memory_reserved(self.device)
        torch.cuda.set_per_process_memory_fraction(max(0.0, min(1.0, (size - context) / total)), self.device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, self.device)

    def _empty(self) -> None:
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self.device)
