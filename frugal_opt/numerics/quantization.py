"""8-bit state, through bitsandbytes' block-wise quantisation."""

import contextlib
import functools
from collections.abc import Iterator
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
    with _ordered_with_default_stream(blocks.device):
        nearest, details = bitsandbytes().quantize_blockwise(blocks.view(-1), code=levels, blocksize=BLOCK_SIZE)
    if noise_key is not None:
        _dither(name, nearest.view(blocks.shape), blocks, details.absmax.view(1, -1, 1), levels, noise_key)
    for stored, new in ((codes.view(-1), nearest[: len(flat)]), (scales, details.absmax)):
        stored.copy_(new if skip is None else torch.where(skip, stored, new))


@contextlib.contextmanager
def _ordered_with_default_stream(device: torch.device) -> Iterator[None]:
    """bitsandbytes quantises on the default stream, whichever is current."""
    if device.type != "cuda":
        yield
        return
    current, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    default.wait_stream(current)
    yield
    current.wait_stream(default)


def _dither(name: str, codes: Tensor, blocks: Tensor, scales: Tensor, levels: Tensor, noise_key: int) -> None:
    """Moves codes to the level beyond the value at random. Otherwise a slow average would never leave its level."""
    for piece in pieces(blocks):
        nearest = codes[piece].int()
        level = levels[nearest]
        error = blocks[piece] / scales[piece].clamp(min=torch.finfo(torch.float32).tiny) - level
        beyond = (nearest + error.sign().int()).clamp_(0, len(levels) - 1)
        draws = noise(error.shape, (0, piece[1].start, 0), noise_key, name, error.device)
        codes[piece] = torch.where(draws * (levels[beyond] - level).abs_() < error.abs_() * 65536, beyond, nearest)
