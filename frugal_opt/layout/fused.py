"""Recognises a matrix that holds several side by side: query, key and value, or gate and up."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from frugal_opt.layout.weights import Entry, Shape, weights_in
from frugal_opt.specs.view import is_stack

_ATTENTION = re.compile(r"(^|[._])(w?qkv\w*|query_key_value|c_attn|in_proj_weight|w_pack)(\.weight)?$", re.IGNORECASE)
_GATED = re.compile(r"(^|[._])(gate_up\w*|w12|w13)(\.weight)?$")
# GPT-NeoX, BLOOM, Falcon and InternLM keep each head's parts together, in a layer of this name.
_BY_HEAD = ("query_key_value", "wqkv")


class Parts(NamedTuple):
    """The outputs are `repeats` runs, in each of which every part has its size."""

    sizes: tuple[int, ...]
    are_columns: bool = False  # the matrix is stored as (in, out)
    repeats: int = 1

    def views(self, tensor: Tensor, dim: int) -> tuple[Tensor, ...]:
        """Each part, with (repeats, size) in the place of `dim`. What follows the last run is left out."""
        runs = tensor.narrow(dim, 0, self.repeats * sum(self.sizes)).unflatten(dim, (self.repeats, -1))
        return runs.split(self.sizes, dim + 1)


def head_sizes_in(module: nn.Module) -> dict[Shape, int]:
    """By the shape of each weight whose parts lie head by head. Only the module knows that."""
    found = {}
    for owner in module.modules():
        size = getattr(owner, "head_dim", getattr(owner, "head_size", None))
        for layer in (getattr(owner, name, None) for name in _BY_HEAD):
            if isinstance(layer, nn.Linear) and isinstance(size, int):
                found[tuple(layer.weight.shape)] = size
    return found


def parts_of(entries: Sequence[Entry], head_sizes: Mapping[Shape, int]) -> dict[int, Parts]:
    """By place. A wrong guess costs little, since any split of the outputs gives a sound step."""
    weights, names = weights_in(entries), {entry.name for entry in entries}
    shapes = [(), *(weight.shape for weight in weights), (), (), ()]
    found = {}
    for at, (place, shape, _) in enumerate(weights):
        if len(shape) == 2 or is_stack(shape):
            name = entries[place].name or ""
            near = (other[-2:] if other and other[:-2] == shape[:-2] else (0, 0) for other in shapes[at : at + 5])
            parts = _recognised(name, len(shape) == 3, *near)
            if parts and len(parts.sizes) == 3:
                found[place] = _in_runs(parts, head_sizes.get(shape))
            elif parts:  # gpt-oss, whose experts have biases, alternates gate and up
                found[place] = _in_runs(parts, 1 if parts.are_columns and f"{name}_bias" in names else None)
    return found


def _recognised(name: str, is_stacked: bool, before: Shape, own: Shape, *after: Shape) -> Parts | None:
    (rows, columns), (width, outputs), square = own, sorted(own), (min(own),) * 2
    if _ATTENTION.search(name):
        return _attention(own, after[0], before)
    # The next weight gives the width back from a third or a half of these outputs, and no other reads them all.
    if after[0][0] == columns and (columns, rows) not in after:
        if rows == 3 * after[0][1]:
            return Parts((after[0][1],) * 3)
        if rows == 2 * after[0][1] and (is_stacked or after[0] != square):
            return Parts((after[0][1],) * 2)
    if is_stacked and after[0] == (columns / 2, rows):
        return Parts((columns // 2,) * 2, are_columns=True)
    if _GATED.search(name):
        return None if outputs % 2 else Parts((outputs // 2,) * 2, are_columns=rows < columns)
    # The others take a whole layer to tell from ordinary ones: GPT-2's, and those with fewer keys than queries.
    if rows < columns:
        is_gpt2 = columns == 3 * width and after[0] == square and _is_mlp(width, after[1][::-1], after[2][::-1])
        return _attention(own) if is_gpt2 else None
    is_before_output = after[0] == square and _is_mlp(width, *after[1:])
    is_after_output = before == square and _is_mlp(width, *after[:2]) and after[0] != own
    return _attention(own) if (is_before_output or is_after_output) and not name else None


def _is_mlp(width: int, up: Shape, down: Shape) -> bool:
    return up[1] == down[0] == width < up[0] and up[0] in (down[1], 2 * down[1])


def _attention(own: Shape, *neighbours: Shape) -> Parts | None:
    """Its output layer reads as many values as there are queries. Keys and values may be fewer."""
    are_columns, (width, outputs) = own[0] < own[1], sorted(own)
    upright = (other[::-1] if are_columns else other for other in neighbours)
    for queries in (*(inputs for size, inputs in upright if size == width), width):
        if queries < outputs <= 3 * queries and (outputs - queries) % 2 == 0:
            return Parts((queries, *[(outputs - queries) // 2] * 2), are_columns)
    return None


def _in_runs(parts: Parts, last_size: int | None) -> Parts:
    repeats = parts.sizes[-1] // last_size if last_size else 0
    if not repeats or any(size % repeats for size in parts.sizes):
        return parts
    return parts._replace(sizes=tuple(size // repeats for size in parts.sizes), repeats=repeats)
