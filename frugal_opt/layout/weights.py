"""A list of parameters as inference sees it: weights with the vectors after them, and the patterns in their shapes."""

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

Shape = tuple[int, ...]

# No layer has more matrices than this, and the limit keeps the search fast for thousands of parameters.
_LONGEST_PERIOD = 1024


class Entry(NamedTuple):
    place: int  # in the optimizer
    shape: Shape
    name: str | None
    group: int
    param: Any

    @property
    def is_weight(self) -> bool:
        """False for biases and norms, and for a class token or learned positions, which have a batch dimension of 1."""
        return len(self.shape) > 1 and not (len(self.shape) == 3 and self.shape[0] == 1)


class Weight(NamedTuple):
    place: int
    shape: Shape
    vectors: list[Entry]  # those between it and the next weight

    @property
    def is_square(self) -> bool:
        return len(self.shape) == 2 and self.shape[0] == self.shape[1]

    @property
    def has_bias(self) -> bool:
        if self.is_square and len(self.vectors) % 2 == 0:  # a LayerNorm's pair has the shape of a bias too
            return False
        return bool(self.vectors) and self.vectors[0].shape == self.shape[:1]


def groups_of(entries: Sequence[Entry]) -> list[list[Entry]]:
    return [list(group) for _, group in groupby(entries, lambda entry: entry.group)]


def vector_groups(entries: Sequence[Entry]) -> list[list[Entry]]:
    """The groups that gather vectors from all over the model, as the one exempt from weight decay does.

    They may hold a few weights too: T5's position biases are tables.
    """
    groups = groups_of(entries)
    if len(groups) < 2:
        return []

    all_weights = sum(entry.is_weight for entry in entries)

    def gathers(group: list[Entry]) -> bool:
        weights = sum(entry.is_weight for entry in group)
        if weights and len(entries) - all_weights > len(group) - weights:  # other groups have vectors too
            return False
        return len(group) > 1 and 4 * weights < len(group) and weights < all_weights / 2

    return [group for group in groups if gathers(group)]


def weights_in(entries: Sequence[Entry]) -> list[Weight]:
    """The weights in the model's order. A group of gathered vectors says nothing about it, and is left out."""
    apart = {group[0].group for group in vector_groups(entries)}
    weights: list[Weight] = []
    for entry in entries:
        if entry.group in apart:
            continue
        if entry.is_weight:
            weights.append(Weight(entry.place, entry.shape, []))
        elif weights:
            weights[-1].vectors.append(entry)
    return weights


def longest_run(items: Sequence[Hashable], start: int) -> range:
    """Where each repeat begins, of the pattern from `start` that covers most. If nothing repeats, it is one item."""
    best = range(start, start + 1)
    for period in range(1, min((len(items) - start) // 2, _LONGEST_PERIOD) + 1):
        if period <= (best.stop - start) // 2 and period % best.step == 0:
            continue  # a multiple of the best period ends where that does
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        run = range(start, end - (end - start) % period, period)
        if len(run) > 1 and run.stop > best.stop:
            best = run
    return best


def runs(items: Sequence[Hashable]) -> list[range]:
    """Cuts all of `items` into runs, from the front."""
    found: list[range] = []
    while (start := found[-1].stop if found else 0) < len(items):
        found.append(longest_run(items, start))
    return found


def repeating_layers(weights: Sequence[Weight], start: int) -> range | None:
    """The layers of several weights each that begin here and make up most of the model, if there are any."""
    fewest = min((len(weight.vectors) for weight in weights[start:-1]), default=0)
    shapes = [weight.shape for weight in weights]
    # Where all matrices are alike, only the norms between them show the layers.
    for items in (shapes, [(weight.shape, len(weight.vectors) > fewest) for weight in weights]):
        run = longest_run(items, start)
        if run.step > 1 and 2 * (run.stop - start) > len(weights):
            return run
    return None


class Attention(NamedTuple):
    start: int
    end: int
    width: int
    transposed: bool = False  # GPT-2 stores its weights as (in, out)


def attention_at(weights: Sequence[Weight], start: int) -> Attention | None:
    """The attention that begins with this weight, if one does."""
    # A table with 3 * width entries, and the square query after it, look like a fused attention.
    return _separate(weights, start) or (None if _separate(weights, start + 1) else _fused(weights, start))


def _separate(weights: Sequence[Weight], start: int) -> Attention | None:
    four = weights[start : start + 4]
    if len(four) < 4 or any(len(weight.shape) != 2 for weight in four):
        return None
    query, key, value, output = four
    fits = key.shape == value.shape and key.shape[1] == query.shape[1] and output.shape == query.shape[::-1]
    if not fits or key.shape[0] > query.shape[0] or len({len(weight.vectors) for weight in four[:3]}) > 1:
        return None
    return Attention(start, start + 4, query.shape[1])


def _fused(weights: Sequence[Weight], start: int) -> Attention | None:
    shapes = [weight.shape for weight in weights[start : start + 2]]
    if len(shapes) < 2 or len(shapes[1]) != 2:
        return None
    width, inner = shapes[1]
    if shapes[0] == (3 * inner, width):
        return Attention(start, start + 2, width)
    if shapes[0] == (width, 3 * width) and inner == width:
        return Attention(start, start + 2, width, transposed=True)
    return None


def attentions(weights: Sequence[Weight]) -> list[Attention]:
    found: list[Attention] = []
    start = 0
    while start < len(weights):
        attention = attention_at(weights, start)
        if attention and (not found or attention.transposed == found[0].transposed):
            found.append(attention)
            start = attention.end
        else:
            start += 1
    return found
