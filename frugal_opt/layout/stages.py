"""Recognises the stages of a pipeline, each of which shows an optimizer only one end of the model."""

import re
from collections.abc import Sequence

from frugal_opt.layout.entries import Entry

_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)[._]?(\d+)\.")
_HEAD = re.compile(r"(^|\.)(head|output)\.weight$")


def ends_in_a_layer(entries: Sequence[Entry]) -> bool:
    """Whether nothing follows the layers. A whole model has a final norm, a pooler or a classifier there."""
    rest = [entry for entry in entries if "emb" not in (entry.name or "") and entry.place]
    if not rest:
        return False
    if all(entry.name for entry in rest):
        width = entries[0].shape[-1:]
        in_layers = all(_LAYER.search(entry.name or "") for entry in rest)
        return in_layers and all(size in rest[-1].shape for size in width)
    shapes = [entry.shape for entry in rest]
    periods = (period for period in range(2, len(shapes) // 2 + 1) if len(shapes) % period == 0)
    return any(shapes[period:] == shapes[:-period] for period in periods)


def head_of_last_stage(entries: Sequence[Entry]) -> int | None:
    """With no table beside it, only the layers' numbers tell a head of a common name from a classifier."""
    layers = {entry.place: int(match[1]) for entry in entries if (match := _LAYER.search(entry.name or ""))}
    outside = {entry.name: entry for entry in entries if entry.name and entry.place not in layers}
    if not min(layers.values(), default=0) or any("emb" in name for name in outside):
        return None
    for name, entry in outside.items():
        if _HEAD.search(name) and len(entry.shape) == 2 and name.removesuffix("weight") + "bias" not in outside:
            return entry.place
    return None
