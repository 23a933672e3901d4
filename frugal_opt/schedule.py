"""Which parameters hold state now, for the methods that give whole matrices or layers their turn.

Groups with the same schedule share one rotation. Its cursor, `block_turn` and `block_age`, lies in each of them.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from frugal_opt import randomness
from frugal_opt.layout import Group
from frugal_opt.layout.blocks import NO_BLOCK
from frugal_opt.method import Method

BLOCK_ORDERS = ("descending", "ascending", "random", "mirror")


class Member(NamedTuple):
    """A parameter that takes turns."""

    place: int  # in the optimizer
    group: Group
    position: int
    role: str
    method: Method


class Rotation(NamedTuple):
    members: list[Member]
    units: dict[int, list[int]]  # block or matrix -> the places of its parameters
    width: int
    order: str
    seed: int
    gap: int

    @property
    def turn(self) -> int:
        return self.members[0].group["block_turn"]

    def active(self, turn: int) -> set[int]:
        units = sorted(self.units)
        chosen = window(len(units), self.width, turn, self.order, self.seed)
        return {place for index in chosen for place in self.units[units[index]]}

    def idle_reason(self) -> str | None:
        """Why taking turns comes to nothing, as in an optimizer that holds one parameter."""
        structure, count = self.members[0].method.structure, len(self.units)
        if structure.projection == "layers" and count == 1 and sum(map(len, self.units.values())) == 1:
            return (
                "This optimizer's only block is one parameter, so it is always active and keeps AdamW's whole state. "
                "Blocks take turns within one optimizer: give it the whole model."
            )
        if count and structure.density and not self.width:
            return (
                f"density={structure.density} selects none of this optimizer's {count} matrices, so they only get the "
                "state-free rule. Give one optimizer the whole model, raise density, or pass projection='columns'."
            )
        return None

    def count_step(self) -> bool:
        """Returns whether the window has moved."""
        turns, age = divmod(min(self.members[0].group["block_age"] + 1, self.gap), self.gap)
        cursor = {"block_turn": self.turn + turns, "block_age": age}
        for group in {id(member.group): member.group for member in self.members}.values():
            group.update(cursor)
        return bool(turns)


@functools.lru_cache(maxsize=64)
def window(count: int, width: int, turn: int, order: str, seed: int) -> tuple[int, ...]:
    """The window moves by its own width and wraps around. A random order is drawn anew for each lap."""
    if not count:
        return ()
    lap, first = divmod(turn * width, count)
    sequence = list(range(count))
    if order == "descending":
        sequence.reverse()
    elif order == "mirror":
        sequence = [count - 1 - index // 2 if index % 2 else index // 2 for index in sequence]
    elif order == "random":
        sequence = randomness.permutation(count, seed, lap).tolist()
    return tuple(sequence[(first + offset) % count] for offset in range(width))


def rotations(members: Iterable[Member], is_trained: Callable[[Member], bool]) -> list[Rotation]:
    pools: dict[tuple[bool, float, str, int, int], list[Member]] = defaultdict(list)
    for member in members:
        structure, tuning = member.method
        by_layer = structure.projection == "layers"
        density = 0 if by_layer else structure.density
        pools[by_layer, density, tuning.block_order, tuning.seed, tuning.update_gap].append(member)

    found = []
    for (by_layer, density, order, seed, gap), pool in pools.items():
        trained = [member for member in pool if is_trained(member)]
        units = _layers(trained) if by_layer else {member.place: [member.place] for member in trained}
        found.append(Rotation(pool, units, 1 if by_layer else round(density * len(units)), order, seed, gap))
    return found


def _layers(members: list[Member]) -> dict[int, list[int]]:
    blocks: dict[int, list[Member]] = defaultdict(list)
    for member in members:
        blocks[member.group["param_blocks"][member.position]].append(member)
    blocks.pop(NO_BLOCK, None)

    units = {}
    for number, block in blocks.items():
        kept = [member for member in block if member.role not in member.group.get("exclude", ())]
        # The norm that is left of BERT's excluded embeddings is not worth a turn.
        if len(kept) == len(block) or any(member.role != "dense" for member in kept):
            units[number] = [member.place for member in kept]
    return units
