"""Each parameter's role and block. They are kept in the groups, so that pickles and checkpoints carry them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from frugal_opt.layout.blocks import EVERY_BLOCK, NO_BLOCK, always_trained, blocks_from_prefixes, infer_blocks
from frugal_opt.layout.roles import Claims, Evidence, Finding, claims_of, decide, guessed_ends
from frugal_opt.layout.weights import Entry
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
    claims = claims_of(entries)
    stored = (pair for group, own in zip(groups, by_group, strict=True) for pair in _stored_roles(group, own, claims))
    claims[Evidence.STORED] = dict(stored)
    roles = [decide(claims, entry.place).role for entry in entries]

    # A table that is too small to compress is "dense", but it still opens the model.
    ends = {place: end for place, end in guessed_ends(claims).items() if roles[place] == "dense"}
    ends |= {place: role for place, role in enumerate(roles) if role in ("embedding", "head")}
    blocks = _blocks(groups, entries, ends) | dict.fromkeys(_always_trained(groups, entries, roles), EVERY_BLOCK)

    for group, own in zip(groups, by_group, strict=True):
        group["param_shapes"] = [entry.shape for entry in own]
        group["param_roles"] = [roles[entry.place] for entry in own]
        group["param_blocks"] = [blocks[entry.place] for entry in own]


def options_of(group: Group) -> tuple[Any, ...]:
    """When these change, the blocks have to be laid out again."""
    return group.get("blocks"), group.get("always_train") and (group["always_train"], group["role"])


def evidence_for(groups: list[Group], from_modules: dict[int, Finding]) -> Iterator[Evidence]:
    """What led to each stored role. Checkpoints have no room for that, so it is sought again, or taken by `id`."""
    claims = claims_of([entry for own in entries_by_group(groups) for entry in own])
    for place, (group, position) in enumerate(members(groups)):
        findings = (from_modules.get(id(group["params"][position])), decide(claims, place))
        agreeing = (each.evidence for each in findings if each and each.role == group["param_roles"][position])
        yield next(agreeing, Evidence.STORED)


def entries_by_group(groups: list[Group]) -> list[list[Entry]]:
    places, by_group = itertools.count(), []
    for number, group in enumerate(groups):
        names = itertools.chain(group.get("param_names", ()), itertools.repeat(None))
        by_group.append([Entry(next(places), tuple(each.shape), next(names), number, each) for each in group["params"]])
    return by_group


def _stored_roles(group: Group, entries: list[Entry], claims: Claims) -> Iterator[tuple[int, str]]:
    """The places and roles that still hold."""
    guesses = [decide(claims, entry.place).role for entry in entries]
    known, shapes = group.get("param_roles", ()), dict(enumerate(group.get("param_shapes", ())))
    # A head that is handed over as a module of its own could not be told from any other linear layer.
    is_lone_head = "param_shapes" not in group and [role for role in guesses if role != "dense"] == ["head"]
    if len(known) > len(guesses) or (is_lone_head and "embedding" not in known):
        return
    for position, (entry, role, guess) in enumerate(zip(entries, known, guesses, strict=False)):
        # A resized parameter may have become large enough to compress, or too small.
        if shapes.get(position, entry.shape) == entry.shape or "dense" not in (role, guess):
            yield entry.place, role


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


def _always_trained(groups: list[Group], entries: list[Entry], inferred: list[str]) -> Iterator[int]:
    """A word has to match in only one of the groups that share the option."""
    roles = [groups[entry.group].get("role") or inferred[entry.place] for entry in entries]
    pools = defaultdict(list)
    for entry in entries:
        pools[_as_tuples(groups[entry.group].get("always_train", ()))].append(entry)
    for wanted, pool in pools.items():
        yield from always_trained(pool, roles, wanted)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
