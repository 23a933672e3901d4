"""Each parameter's role and block. They are kept in the groups, so that pickles and checkpoints carry them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from frugal_opt.layout.blocks import NO_BLOCK, blocks_from_prefixes, infer_blocks
from frugal_opt.layout.ends import find_ends
from frugal_opt.layout.entries import Entry
from frugal_opt.layout.roles import role_of, stacked_vectors
from frugal_opt.specs import Group

# One entry a parameter, beside torch's own `params` and `param_names`.
LAYOUT_KEYS = ("param_shapes", "param_roles", "param_blocks")


def label(group: Group, position: int, index: int) -> str:
    """How a message names a parameter."""
    names = group.get("param_names", ())
    name = repr(names[position]) if position < len(names) else index
    return f"parameter {name} (shape {tuple(group['params'][position].shape)})"


def is_current(group: Group) -> bool:
    return [param.shape for param in group["params"]] == group.get("param_shapes")


def members(groups: list[Group]) -> Iterator[tuple[Group, int]]:
    """Each parameter as (group, position), in the optimizer's order."""
    for group in groups:
        for position in range(len(group["params"])):
            yield group, position


def lay_out(groups: list[Group]) -> None:
    """Infers roles for the parameters that lack them, and blocks for all. If it raises, it has changed nothing."""
    by_group = entries_by_group(groups)
    entries = [entry for own in by_group for entry in own]
    ends = find_ends(entries)
    known = ends | dict.fromkeys(stacked_vectors(entries), "dense")
    roles = [role for group, own in zip(groups, by_group, strict=True) for role in _roles(group, own, known)]

    # A table that is too small to compress is "dense", but it still opens the model.
    ends = {place: end for place, end in ends.items() if roles[place] == "dense"}
    ends |= {place: role for place, role in enumerate(roles) if role in ("embedding", "head")}
    blocks = _blocks(groups, entries, ends)

    for group, own in zip(groups, by_group, strict=True):
        group["param_shapes"] = [entry.shape for entry in own]
        group["param_roles"] = [roles[entry.place] for entry in own]
        group["param_blocks"] = [blocks[entry.place] for entry in own]


def entries_by_group(groups: list[Group]) -> list[list[Entry]]:
    places, by_group = itertools.count(), []
    for number, group in enumerate(groups):
        names = itertools.chain(group.get("param_names", ()), itertools.repeat(None))
        by_group.append([Entry(next(places), tuple(param.shape), next(names), number) for param in group["params"]])
    return by_group


def _roles(group: Group, entries: list[Entry], ends: dict[int, str]) -> list[str]:
    """Roles that a module gave, or that training has begun with, stay."""
    guesses = [role_of(entry.shape, ends.get(entry.place)) for entry in entries]
    known = list(group.get("param_roles", ()))
    # A head that is handed over as a module of its own could not be told from any other linear layer.
    is_lone_head = "param_shapes" not in group and [role for role in guesses if role != "dense"] == ["head"]
    if len(known) > len(guesses) or (is_lone_head and "embedding" not in known):
        return guesses
    # A resized parameter may have become large enough to compress, or too small.
    before = group.get("param_shapes", ())
    resized = {place for place, (shape, entry) in enumerate(zip(before, entries, strict=False)) if shape != entry.shape}
    kept = [
        guess if place in resized and "dense" in (role, guess) else role
        for place, (role, guess) in enumerate(zip(known, guesses, strict=False))
    ]
    return kept + guesses[len(known) :]


def _blocks(groups: list[Group], entries: list[Entry], ends: dict[int, str]) -> dict[int, int]:
    """Groups with the same `blocks` option share their blocks. Those of other groups are numbered after them."""
    pools = defaultdict(list)
    for entry in entries:
        pools[_as_tuples(groups[entry.group].get("blocks"))].append(entry)
    blocks: dict[int, int] = {}
    first = 0
    for prefixes, pool in pools.items():
        names = [entry.name for entry in pool if entry.name is not None]
        if prefixes is None:
            inferred = infer_blocks(entries, ends)
            numbers = [inferred[entry.place] for entry in pool]
        elif len(names) < len(pool):
            raise ValueError(
                f"blocks={prefixes!r} needs the parameters' names. Pass the model itself or model.named_parameters()."
            )
        else:
            numbers = blocks_from_prefixes(names, prefixes)
        for entry, number in zip(pool, numbers, strict=True):
            blocks[entry.place] = number if number == NO_BLOCK else first + number
        first += max(numbers) + 1
    return blocks


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
