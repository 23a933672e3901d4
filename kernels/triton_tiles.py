"""Tile sizes. They are fixed: an autotuner would rerun an in-place kernel on the live weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    rows: int
    columns: int
    rank: int = 0
    warps: int = 4
    stages: int = 1

    def swapped(self) -> "Tile":
        return self._replace(rows=self.columns, columns=self.rows)


class Tiling(NamedTuple):
    """Tiles for each kernel's lightest use. `triton_routes` halves them where more must fit in registers."""

    # Stored rows by stored columns:
    elementwise: Tile
    selection: Tile
    row_norm: Tile
    row_sums: Tile
    apply: Tile
    apply_high_rank: Tile
    # The view's rows by the columns of one turn of the loop:
    project: Tile
    fits_registers: bool = True
    has_matrix_instructions: bool = True


TILINGS = {
    "default": Tiling(
        elementwise=Tile(16, 256),
        selection=Tile(32, 64),
        row_norm=Tile(4, 1024),
        row_sums=Tile(64, 64),
        apply=Tile(64, 128, 64, warps=8, stages=2),
        apply_high_rank=Tile(128, 128, 32, warps=8, stages=4),
        project=Tile(128, 64, 128, warps=8, stages=3),
    ),
    # The interpreter pays for each operation, and little for its size.
    "interpreter": Tiling._make([*[Tile(256, 128, 64)] * 7, False, True]),
}
# Triton uses none on these cards, so narrow operands would gain nothing.
TILINGS["before sm_80"] = TILINGS["default"]._replace(has_matrix_instructions=False)

_chosen: str | None = None


def current_tiling(device: torch.device) -> str:
    return _chosen or _tiling_for(device)


@functools.cache
def _tiling_for(device: torch.device) -> str:
    if device.type != "cuda":
        return "interpreter"
    return "default" if torch.version.hip or torch.cuda.get_device_capability(device) >= (8, 0) else "before sm_80"


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    """For tests."""
    global _chosen
    if name not in TILINGS:
        raise ValueError(f"There is no tiling {name!r}. Choose from {', '.join(TILINGS)}.")
    previous, _chosen = _chosen, name
    try:
        yield
    finally:
        _chosen = previous
