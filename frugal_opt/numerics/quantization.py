"""8-bit state, in bitsandbytes' block-wise format."""

import functools
from types import ModuleType

import torch
from torch import Tensor

from frugal_opt.numerics.rounding import noise
from frugal_opt.specs.view import pieces

BLOCK_SIZE = 256
MIN_QUANTIZED_SIZE = 4096
SCALE_SUFFIX = "_absmax"

_LIMIT = 1e37


@functools.cache
def bitsandbytes() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise ImportError(
            "state_dtype='8bit' needs bitsandbytes. Install it with `pip install bitsandbytes`, "
            "or use state_dtype='bfloat16'."
        ) from error
    return functional


def _is_second_moment(name: str) -> bool:
    """Second moments are stored as their roots, which doubles the range that eight bits cover."""
    return name.endswith("_sq")


@functools.cache
def _levels(signed: bool, device: torch.device) -> Tensor:
    return bitsandbytes().create_dynamic_map(signed=signed).to(device)


def dequantize(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    levels = _levels(not _is_second_moment(name), codes.device)
    values = bitsandbytes().dequantize_blockwise(codes.view(-1), absmax=scales, code=levels, blocksize=BLOCK_SIZE)
    return (values.square_() if _is_second_moment(name) else values).view(codes.shape)


def quantize(
    name: str, value: Tensor, codes: Tensor, scales: Tensor, noise_key: int | None, skip: Tensor | None = None
) -> None:
    """Writes `value` into `codes` and `scales`: without bias if there is a key, or else to the nearest level."""
    levels = _levels(not _is_second_moment(name), codes.device)
    flat = value.float().flatten()
    flat = (flat.sqrt() if _is_second_moment(name) else flat).nan_to_num(0.0, _LIMIT, -_LIMIT)
    blocks = torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK_SIZE)).view(1, -1, BLOCK_SIZE)
    peaks, new = blocks.abs().amax(2, keepdim=True), torch.empty_like(blocks, dtype=torch.uint8)
    # On a CPU, bitsandbytes' own search misses by several levels near zero, and gives zero itself another value.
    for piece in pieces(blocks):
        shares = blocks[piece] / peaks[piece].clamp(min=torch.finfo(torch.float32).tiny)
        below = torch.bucketize(shares, levels[1:-1], right=True, out_int32=True)
        way_up = shares.sub_(levels[below]).div_(levels.diff()[below]).mul_(65536)
        # Under rounding to nearest, a slow average would never leave its level.
        draws = (
            32768 if noise_key is None else noise(shares.shape, (0, piece[1].start, 0), noise_key, name, flat.device)
        )
        new[piece] = below.add_(way_up > draws)
    for stored, value in ((codes.view(-1), new.view(-1)[: len(flat)]), (scales, peaks.view(-1))):
        stored.copy_(value if skip is None else torch.where(skip, stored, value))
