"""Groups parameters into the blocks that BAdam trains one at a time: embeddings, each layer, and the head."""

from collections.abc import Hashable, Sequence
from itertools import groupby, pairwise

from frugal_opt.layout.entries import Entry, vector_groups, weights_in
from frugal_opt.layout.layers import layers_by_name, layers_by_shape

NO_BLOCK = -1
EVERY_BLOCK = -2  # trained in every turn

# A pooler, a transform and two classifiers.
_MOST_HEAD_WEIGHTS = 4
_NAMES_ARE_NEEDED = "A prefix needs the names: pass the model itself or model.named_parameters()."

Keys = dict[int, Hashable]  # a parameter's place -> what identifies its block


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
