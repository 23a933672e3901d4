"""A list of parameters as inference sees it: weights, each with the vectors that follow it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class Entry(NamedTuple):
    place: int  # in the optimizer
    shape: Shape
    name: str | None = None
    group: int = 0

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
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.group].append(entry)
    return list(groups.values())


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
