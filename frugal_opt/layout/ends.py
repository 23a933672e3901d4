"""Finds the two ends of a language model, its tables and its head, from shapes and names.

A layer matrix taken for a table would lose its momentum, while a table taken for a matrix trains well enough. So a
weight is called a table only on evidence that the model is a language model.
"""

import re
from collections.abc import Sequence

from frugal_opt.layout.attention import Attention, attention_at
from frugal_opt.layout.entries import Entry, Weight, groups_of, weights_in
from frugal_opt.layout.repeats import repeating_layers
from frugal_opt.layout.stages import head_of_last_stage

# Tokens, positions, token types, and one to spare.
_MOST_TABLES = 4

# No MLP widens by more than this, so a taller first weight is a table even in a model that shows no layers.
_WIDEST_MLP = 4


def _names(*owners: str) -> re.Pattern[str]:
    # PEFT keeps a trained copy of a module beside the original.
    return re.compile(rf"(^|\.)({'|'.join(owners)})(\.base_layer|\.original_module|\.modules_to_save\.\w+)?\.weight$")


_TABLE_NAME = _names(
    "wte|wpe|shared|emb|embed|embed_in|embed_tokens|embed_positions|relative_attention_bias",
    r"\w*embeddings?|\w*(tok|token|word|pos|position)_emb\w*",
)
_HEAD_NAME = _names(r"lm_head|embed_out|lm_head\.decoder|predictions\.decoder")
_LINEAR_NAME = _names(r"\w*proj|fc\d*|linear\d*|dense|lora_[AB]\.\w+")


def ends_by_shape(entries: Sequence[Entry]) -> dict[int, str]:
    """The places of the tables ("embedding") and of the "head", however small they are."""
    ends = _from_shapes(weights_in(entries))
    groups = groups_of(entries)
    for group in groups if len(groups) > 1 and "head" not in ends.values() else ():
        # Users gather the two ends in a group of their own, before or after the layers.
        own = _from_shapes(weights_in(group))
        if "head" in own.values():
            return ends | own
    return ends


def ends_by_name(entries: Sequence[Entry], by_shape: dict[int, str]) -> dict[int, str]:
    """With "matrix" for a linear layer that its shape made a table."""
    ends = {}
    for place, shape, name, _ in entries:
        if name is None or len(shape) != 2:
            continue
        if _TABLE_NAME.search(name):
            ends[place] = "embedding"
        elif _HEAD_NAME.search(name):
            ends[place] = "head"
        elif _LINEAR_NAME.search(name) and by_shape.get(place) == "embedding":
            ends[place] = "matrix"
    if "head" not in (by_shape | ends).values() and (head := head_of_last_stage(entries)) is not None:
        ends[head] = "head"
    return ends


def _from_shapes(weights: list[Weight]) -> dict[int, str]:
    if len(weights) < 2 or len(weights[0].shape) != 2:
        return {}
    width = weights[0].shape[1]
    most = 0
    while most < min(_MOST_TABLES, len(weights) - 1) and _may_be_table(weights[most], width):
        most += 1
    if not most:
        return {}

    attention = _first_attention(weights, most)
    count = attention.start if attention and attention.start else _count_tables(weights, most, attention)
    ends = {weight.place: "embedding" for weight in weights[:count]}
    if head := _find_head(weights[:count], weights[count:], transposed=bool(attention and attention.transposed)):
        ends[head.place] = "head"
    return ends


def _may_be_table(weight: Weight, width: int) -> bool:
    return weight.shape[1:] == (width,) and not weight.has_bias


def _first_attention(weights: list[Weight], latest: int) -> Attention | None:
    for start in range(latest + 1):
        attention = attention_at(weights, start)
        if attention and attention.width == weights[0].shape[1]:
            squares = next((count for count, each in enumerate(weights[start:]) if not each.is_square), 0)
            # Square tables come before the four projections. With more squares than that, the MLP is square too.
            if squares in (5, 6) and start + squares - 4 <= latest:
                return attention_at(weights, start + squares - 4) or attention
            return attention
    return None


def _count_tables(weights: list[Weight], most: int, attention: Attention | None) -> int:
    """For a model in which no attention is seen to follow the tables."""
    first, second = weights[:2]
    entries, width = first.shape
    is_gate = [weight.shape for weight in weights[1:3]] == [first.shape, (width, entries)] and not second.vectors
    # What follows a table reads `width` values. After a linear layer it reads `entries`.
    if entries != width and (is_gate or second.shape[1] == entries):
        return 0
    stacks = [stack for start in range(most + 1) if (stack := repeating_layers(weights, start))]
    if stacks and any(weight.shape[1] == width for weight in weights[1:]):
        return max(stacks, key=lambda stack: stack.length).start
    if attention or first.is_square or second.shape[1:] != (width,):
        return 0

    alike = [weight for weight in weights if weight.shape == first.shape]
    has_vectors, is_tall = any(weight.vectors for weight in weights), entries > _WIDEST_MLP * width
    if alike[-1] is weights[-1]:
        return int(weights[-1].has_bias or (len(alike) == 2 and (len(weights) > 2 or has_vectors or is_tall)))
    return int(len(alike) == 1 and has_vectors and is_tall)


def _find_head(tables: list[Weight], rest: list[Weight], transposed: bool) -> Weight | None:
    """The last weight that is shaped like a table, unless it belongs to a layer or to BERT's pooler."""
    if not tables:
        return None
    shapes = {tables[0].shape, *(table.shape for table in tables[:2] if not table.is_square)}
    width = tables[0].shape[1]
    # BERT has a two-way classifier after its head.
    end = len(rest) - (len(rest) > 1 and rest[-1].shape == (2, width))
    head = rest[end - 1]
    if head.shape not in shapes or (head.vectors and head.vectors[0].shape == (width,)):
        return None
    closes_mlp = transposed and rest[end - 2].shape == head.shape[::-1] and not rest[end - 2].vectors
    is_pooler = head.is_square and len(tables) > 2  # only BERT's family has a third table, of token types
    return None if closes_mlp or is_pooler else head
