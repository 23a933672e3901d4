"""Finds a language model's tables and head, and a recommender's tables, from shapes and names.

A matrix taken for a table or a head may take steps that are far too long, while a table taken for a matrix trains well
enough. So weak evidence finds nothing.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from frugal_opt.layout.weights import Attention, Entry, Weight, attention_at, groups_of, repeating_layers, weights_in
from frugal_opt.specs import Group
from frugal_opt.specs.view import matrix_shape

# Tokens, positions, token types, and one to spare.
_MOST_TABLES = 4

# The weights of the smallest transformer layer: a fused attention's two, and an MLP's two. All have its width.
_ONE_LAYER = 4

# A diffusion transformer's modulation gives up to this many vectors of the model's width.
_WIDEST_MODULATION = 12

# No layer has more outputs than this for each input: Gemma's fused gate and up projection has as many.
_TALLEST_LAYER = 16

# More weights than this write a language model's width. A recommender's towers are shallower.
_DEEP = 8

_LAYER = re.compile(r"(?:^|\.)(?:layers?|blocks?|h)[._]?(\d+)\.")
_HEAD = re.compile(r"(^|\.)(head|output)\.weight$")


def _names(*owners: str) -> re.Pattern[str]:
    # PEFT keeps a trained copy of a module beside the original.
    return re.compile(rf"(^|\.)({'|'.join(owners)})(\.base_layer|\.original_module|\.modules_to_save\.\w+)?\.weight$")


_TABLE_NAME = _names(
    "wte|wpe|shared|emb|embed|embed_in|embed_tokens|embed_positions|relative_attention_bias",
    r"\w*embeddings?|\w*(tok|token|word|pos|position)_emb\w*",
)
_HEAD_NAME = _names(r"lm_head|embed_out|lm_head\.decoder|predictions\.decoder")
_LINEAR_NAME = _names(r"\w*proj|\w*patch\w*|fc\d*|linear\d*|dense|lora_[AB]\.\w+")


def ends_by_shape(entries: Sequence[Entry]) -> dict[int, str]:
    """The places of the tables ("embedding") and of the "head", however small they are."""
    weights = weights_in(entries)
    ends = _from_shapes(weights)
    # A vision tower or an audio encoder may come before the language model.
    if start := _vocabulary_in(weights):
        ends = _from_shapes(weights[start:]) | ends
    groups = groups_of(entries)
    for group in groups if len(groups) > 1 and "head" not in ends.values() else ():
        # Users gather the two ends in a group of their own, before or after the layers.
        own = _from_shapes(weights_in(group))
        if "head" in own.values():
            return ends | own
    tables = [] if ends else _lookup_tables(weights)
    # LoRA's B matrices are as tall, but start as zeros.
    return ends if all(_is_blank(entries[place].param) for place in tables) else dict.fromkeys(tables, "embedding")


def _is_blank(param: Any) -> bool:
    """Two rows tell, since only one can be padding. A subclass may be a shard, on which the ranks would not agree."""
    return type(own := param.detach()) is Tensor and not own.is_meta and not own[-2:].any()


def _lookup_tables(weights: list[Weight]) -> list[int]:
    """A recommender's: several tall weights whose rows no layer reads, of which one comes first."""
    read = {weight.shape[-1] for weight in weights}
    tall = (each for each in weights if len(each.shape) == 2 and each.shape[0] > _TALLEST_LAYER * each.shape[1])
    tables = [weight.place for weight in tall if not weight.has_bias and weight.shape[0] not in read]
    return tables if len(tables) > 1 and tables[0] == weights[0].place else []


def ends_by_name(entries: Sequence[Entry], by_shape: dict[int, str]) -> dict[int, str]:
    """With "matrix" for a linear layer that its shape or a part of its name made a table."""
    ends, names = {}, {entry.name for entry in entries}
    for place, shape, name, *_ in entries:
        if name is None or len(shape) != 2:
            continue
        is_table = _TABLE_NAME.search(name)
        is_linear = _LINEAR_NAME.search(name) or name.removesuffix("weight") + "bias" in names
        if _HEAD_NAME.search(name):
            ends[place] = "head"
        elif is_linear and (is_table or by_shape.get(place) == "embedding"):
            ends[place] = "matrix"
        elif is_table:
            ends[place] = "embedding"
    if "head" not in (by_shape | ends).values() and (head := head_of_last_stage(entries)) is not None:
        ends[head] = "head"
    return ends


def _vocabulary_in(weights: list[Weight]) -> int | None:
    """The index of a weight with a layer after it, and more rows than any but its head has on any side."""
    start = max(range(len(weights)), key=lambda index: weights[index].shape[0], default=0)
    if len(weights) - start <= _ONE_LAYER or 0 in (shape := weights[start].shape):
        return None
    rivals = [weight.shape for weight in weights if max(weight.shape) >= shape[0]]
    is_modulation = shape[0] % shape[1] == 0 and shape[0] <= _WIDEST_MODULATION * shape[1]
    return start if rivals in ([shape], [shape, shape]) and not is_modulation else None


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
    if attention and attention.start:
        # A layer may open with a weight of its own before the attention, such as a modulation.
        layers = _layers_within(weights, attention.start)
        count = layers.start if layers else attention.start
    else:
        count = _count_tables(weights, most, attention)
    # Unless it follows a vocabulary, a square weight may as well project patches or features.
    if weights[0].shape[0] <= width and any(weight.is_square for weight in weights[:count]):
        return {}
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


def _layers_within(weights: list[Weight], latest: int) -> range | None:
    """The longest stack that starts no later than this, and the latest of equals."""
    stacks = [stack for start in range(latest + 1) if (stack := repeating_layers(weights, start))]
    return max(stacks, key=lambda stack: (stack.stop - stack.start, stack.start), default=None)


def _count_tables(weights: list[Weight], most: int, attention: Attention | None) -> int:
    """For a model in which no attention is seen to follow the tables."""
    first, second = weights[:2]
    entries, width = first.shape
    is_gate = [weight.shape for weight in weights[1:3]] == [first.shape, (width, entries)] and not second.vectors
    # What follows a table reads `width` values. After a linear layer it reads `entries`.
    if entries != width and (is_gate or second.shape[1] == entries):
        return 0
    layers = _layers_within(weights, most)
    if layers and any(weight.shape[1:] == (width,) for weight in weights[layers.start : layers.stop]):
        return layers.start
    if attention:
        return 0

    alike = [weight for weight in weights if weight.shape == first.shape]
    if alike[-1] is weights[-1] and second.shape[1:] == (width,):
        # Two such weights and nothing else may be the tables of a matrix factorisation.
        return int(weights[-1].has_bias or (len(alike) == 2 and (len(weights) > 2 or bool(first.vectors))))
    return int(_vocabulary_in(weights) == 0 and sum(weight.shape[0] == width for weight in weights) > _DEEP)


def _find_head(tables: list[Weight], rest: list[Weight], transposed: bool) -> Weight | None:
    """The last weight that is shaped like a table, unless it belongs to a layer."""
    if not tables:
        return None
    shapes = {table.shape for table in tables[:2] if not table.is_square}
    width = tables[0].shape[1]
    # BERT has a two-way classifier after its head.
    end = len(rest) - (len(rest) > 1 and rest[-1].shape == (2, width))
    head = rest[end - 1]
    if head.shape not in shapes or (head.vectors and head.vectors[0].shape == (width,)):
        return None
    closes_mlp = transposed and rest[end - 2].shape == head.shape[::-1] and not rest[end - 2].vectors
    return None if closes_mlp else head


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


def feeds_layers(groups: list[Group]) -> bool:
    """Whether the width of a table or head is a side of four matrices for each embedding.

    Two embeddings, as of tokens and positions, may share their four if those include a square and two wider shapes.
    """
    weights = [
        (group.get("role") or role, matrix_shape(shape)[1:])
        for group in groups
        for role, shape in zip(group["param_roles"], group["param_shapes"], strict=True)
        if len(shape) > 1
    ]
    tables = max(1, sum(role == "embedding" for role, _ in weights))

    def has_layers(width: int) -> bool:
        matrices = [shape for role, shape in weights if role == "matrix" and width in shape]
        is_transformer = (width, width) in matrices and len({shape for shape in matrices if max(shape) > width}) > 1
        return len(matrices) >= _ONE_LAYER * (math.ceil(tables / 2) if is_transformer else tables)

    return any(map(has_layers, {shape[1] for role, shape in weights if role in ("embedding", "head")}))
