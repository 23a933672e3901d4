"""Groups parameters into the blocks that BAdam trains one at a time: embeddings, each layer, and the head."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby, pairwise

from frugal_opt.layout.weights import (
    Attention,
    Entry,
    Weight,
    attentions,
    repeating_layers,
    runs,
    vector_groups,
    weights_in,
)

NO_BLOCK = -1
EVERY_BLOCK = -2  # trained in every turn

# A pooler, a transform and two classifiers.
_MOST_HEAD_WEIGHTS = 4
_NAMES_ARE_NEEDED = "A prefix needs the names: pass the model itself or model.named_parameters()."

Keys = dict[int, Hashable]  # a parameter's place -> what identifies its block

_NUMBER = re.compile(r"(?:^|[._])(\d+)(?=\.|$)")


def _starts_with(name: str, prefix: str) -> bool:
    """A prefix matches whole parts of a name, so "layers.1" does not take "layers.10"."""
    return f"{name}.".startswith(prefix.rstrip(".") + ".")


def always_trained(entries: Sequence[Entry], roles: Sequence[str], wanted: Sequence[str]) -> set[int]:
    """The places of the parameters that have one of these words for their role, or as a prefix of their name."""
    places: set[int] = set()
    for word in wanted:
        found = {each.place for each in entries if roles[each.place] == word or _starts_with(each.name or "", word)}
        if not found:
            names = [entry.name for entry in entries if entry.name]
            hint = f"The names look like {names[len(names) // 2]!r}." if names else _NAMES_ARE_NEEDED
            raise ValueError(f"always_train has {word!r}, which is no parameter's role or name prefix. {hint}")
        places |= found
    return places


def blocks_from_prefixes(names: Sequence[str], blocks: Sequence[str | Sequence[str]]) -> list[int]:
    numbers = [NO_BLOCK] * len(names)
    for number, block in enumerate(blocks):
        for prefix in [block] if isinstance(block, str) else block:
            matches = [place for place, name in enumerate(names) if _starts_with(name, prefix)]
            if not matches:
                raise ValueError(
                    f"blocks has the prefix {prefix!r}, which no parameter's name starts with. "
                    f"The names look like {names[len(names) // 2]!r}."
                )
            for place in matches:
                if numbers[place] not in (NO_BLOCK, number):
                    raise ValueError(f"blocks puts {names[place]!r} in two blocks. Give prefixes that do not overlap.")
                numbers[place] = number
    return numbers


def infer_blocks(entries: Sequence[Entry], ends: dict[int, str]) -> list[int]:
    """Each parameter's block, numbered from the model's input to its output."""
    layers = layers_by_name(entries, ends)
    unexplained = [entry for entry in entries if entry.name is None] if layers else entries
    layers |= layers_by_shape(unexplained, ends)

    weights = [weight.place for weight in weights_in(entries)]
    keys: Keys = {place: layers.get(place, ends.get(place, place)) for place in weights}
    last_in_layer = max((place for place in weights if place in layers), default=len(entries))
    tail = [place for place in weights if place > last_in_layer and place not in ends]
    if len(tail) <= _MOST_HEAD_WEIGHTS:
        keys |= dict.fromkeys(tail, "head")
    keys |= layers

    order = sorted(dict.fromkeys(keys.values()), key=lambda key: (key != "embedding") + (key == "head"))
    if not order:
        return [0] * len(entries)
    in_order = [entries[place] for place in weights]
    if nameless := [group for group in vector_groups(entries) if group[0].name is None]:
        opening, stacks = _count_opening_vectors(in_order, layers, ends), _stacks(in_order, layers or keys)
        for group in nameless:
            keys |= _share_out(group[opening:], stacks)
    _place_the_rest(entries, keys, first=order[0])
    number = {key: count for count, key in enumerate(order)}
    return [number[keys[entry.place]] for entry in entries]


def _count_opening_vectors(weights: list[Entry], layers: Keys, ends: dict[int, str]) -> int:
    """How many vectors come before the first layer's: a stem's bias, or the norm after BERT's or OPT's tables."""
    start = next((index for index, weight in enumerate(weights) if weight.place in layers), 0)
    tables = sum(weight.place in ends for weight in weights[:start])
    has_norm = tables > 1 and len(set(weights[start].shape)) == 1
    return start - tables + 2 * has_norm


def _stacks(weights: list[Entry], layers: Keys) -> list[list[Hashable]]:
    """The layers in order, cut where their shapes change, as from an encoder to its decoder."""
    shapes: dict[Hashable, list[tuple[int, ...]]] = {}
    for weight in weights:
        if weight.place in layers:
            shapes.setdefault(layers[weight.place], []).append(weight.shape)
    return [list(stack) for _, stack in groupby(shapes, key=shapes.__getitem__)]


def _share_out(vectors: list[Entry], stacks: list[list[Hashable]]) -> Keys:
    """Deals a nameless group of vectors to the layers. What is left over at either end is not placed."""
    # Each of T5's stacks begins with a table of position biases.
    cuts = [index for index, entry in enumerate(vectors) if entry.is_weight]
    if len(cuts) == len(stacks):
        keys: Keys = {}
        for (start, end), stack in zip(pairwise([*cuts, len(vectors)]), stacks, strict=True):
            keys |= {vectors[start].place: stack[0]} | _deal(vectors[start + 1 : end], stack)
        return keys
    return _deal(vectors, [layer for stack in stacks for layer in stack])


def _deal(vectors: list[Entry], layers: list[Hashable]) -> Keys:
    shapes = [entry.shape for entry in vectors]
    for period in range(len(vectors) // len(layers), 0, -1):
        length = period * len(layers)
        for start in range(min(period, len(vectors) - length) + 1):
            if shapes[start : start + length - period] == shapes[start + period : start + length]:
                return {vectors[start + offset].place: layers[offset // period] for offset in range(length)}
    return {entry.place: layers[offset * len(layers) // len(vectors)] for offset, entry in enumerate(vectors)}


def _place_the_rest(entries: Sequence[Entry], keys: Keys, first: Hashable) -> None:
    """A vector joins the block before it, unless its name puts it closer to another."""
    blocks_under: dict[str, list[Hashable]] = {}
    for entry in entries:
        if entry.is_weight and entry.place in keys:
            for module in _modules_around(entry):
                blocks_under.setdefault(module, []).append(keys[entry.place])

    previous, group = first, None
    for entry in entries:
        if entry.group != group and entry.place + 1 < len(entries) and entries[entry.place + 1].group == entry.group:
            previous = first  # another group of several parameters goes through the model anew
        group = entry.group
        if entry.place not in keys:
            near = next((blocks_under[module] for module in _modules_around(entry) if module in blocks_under), [])
            keys[entry.place] = near[-1] if near and previous not in near else previous
        previous = keys[entry.place]


def _modules_around(entry: Entry) -> list[str]:
    """From the innermost outwards."""
    parts = (entry.name or "").split(".")
    return [".".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


def layers_by_name(entries: Sequence[Entry], ends: dict[int, str]) -> dict[int, Hashable]:
    """A layer is a numbered child of the outermost container whose children resemble each other."""
    names = {entry.place: entry.name for entry in entries if entry.name is not None}
    if len(set(names.values())) < len(names):  # each group has the names of a module of its own
        names = {place: f"group{entries[place].group}.{name}" for place, name in names.items()}
    splits = {
        place: [(name[: match.start(1)], match[1], name[match.end(1) :]) for match in _NUMBER.finditer(name)]
        for place, name in names.items()
    }
    members: dict[str, Counter[str]] = defaultdict(Counter)
    children: dict[str, set[str]] = defaultdict(set)
    for place, options in splits.items():
        for container, child, rest in options if entries[place].is_weight else ():
            children[container].add(child)
            members[container][rest] += 1

    def holds_layers(container: str) -> bool:
        counts = members[container].values()
        if len(children[container]) == sum(counts):  # one weight each: a plain sequence, whose norms are children too
            return False
        return len(children[container]) == 1 or 2 * sum(count for count in counts if count > 1) > sum(counts)

    # A child that holds the token table or the head is a whole model, or a part of a pipeline.
    outer = [place for place in sorted(ends) if place == min(ends) or ends[place] == "head"]
    wrappers = {container for place in outer for container, _, _ in splits.get(place, ())}
    holders = {container for container in children if holds_layers(container) and container not in wrappers}
    layers: dict[int, Hashable] = {}
    for place, options in splits.items():
        candidates = [(box, child) for box, child, _ in options if box in holders and child in children[box]]
        if candidates:
            layers[place] = candidates[0]
    return layers


def layers_by_shape(entries: Sequence[Entry], ends: dict[int, str]) -> dict[int, Hashable]:
    """Each layer's weights, and the norms that come before its first one."""
    weights = weights_in(entries)
    body = [weight for weight in weights if weight.place not in ends]
    before = {weight.place: previous for previous, weight in pairwise(weights)}
    layers: dict[int, Hashable] = {}
    for stack in _stacks_by_shape(body):
        first, last = body[stack[0].start], body[stack[0].stop - 1]
        previous = before.get(first.place)
        opening = sum(entry.place < first.place for entry in entries) if previous is None else len(previous.vectors)
        leading = opening - (previous is not None and previous.has_bias)
        if first.is_square and first.has_bias:  # in BERT's family those are the embeddings' own norm
            leading = 0
        elif len(stack) > 1:  # no more than lie between two layers, less the last weight's bias
            leading = max(0, min(leading, len(last.vectors) - bool(first.vectors)))
        for span in stack:
            place = body[span.start].place
            norms = before[place].vectors[-leading:] if leading and place in before else []
            members = [norm.place for norm in norms] + [body[index].place for index in span]
            layers |= dict.fromkeys(members, ("layer", place))
    return layers


def _stacks_by_shape(body: list[Weight]) -> list[list[range]]:
    """Each layer as a range of `body`, in runs of layers that are built alike."""
    if not body:
        return []
    found, run = attentions(body), repeating_layers(body, 0)
    if run and not any(attention.start >= run.stop for attention in found):
        return [_spans(run)]
    if found and len({weight.shape for weight in body}) > 1:
        # Cross-attention follows self-attention with no MLP between them.
        opening = [found[0], *(this for last, this in pairwise(found) if this.start - last.end >= 2)]
        spans = [range(this.start, following.start) for this, following in pairwise(opening)]
        return [[*spans, range(opening[-1].start, _end_of_last_layer(body, found[-1], spans))]]
    return [_spans(run) for run in runs([weight.shape for weight in body]) if run.step > 1]


def _spans(run: range) -> list[range]:
    return [range(start, start + run.step) for start in run]


def _end_of_last_layer(body: list[Weight], attention: Attention, earlier: list[range]) -> int:
    shapes = [weight.shape for weight in body]
    if earlier:
        start, size = earlier[-1].stop, len(earlier[-1])
        if shapes[start : start + size] == shapes[start - size : start]:
            return start + size
    output = -1 if attention.transposed else -2
    narrowing = [
        index
        for index in range(attention.end, len(body))
        if shapes[index][output] == attention.width and not body[index].is_square
    ]
    return narrowing[-1] + 1 if narrowing else min(len(body), attention.end + 3)
