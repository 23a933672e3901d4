"""Gathers the evidence for each parameter's role, from shapes, names and modules. The strongest kind decides."""

import enum
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torch import nn

from frugal_opt.layout.ends import ends_by_name, ends_by_shape, ends_in_a_layer
from frugal_opt.layout.weights import Entry
from frugal_opt.specs.view import MIN_MATRIX_SIDE, is_stack, matrix_shape

ROLES = ("matrix", "embedding", "head", "dense")

# Biases, gains and decay rates, whatever their shape: fused experts and heads keep theirs in one tensor.
_VECTOR_NAME = re.compile(
    r"(^|\.)((\w+_)?bias(es)?(_\w+|\d+)?|b\d|(\w+_)?(scales?|gain|gamma|beta)|A_log|\w*norm\d*(\.weight)?)$"
)


class Evidence(str, enum.Enum):
    """From the strongest to the weakest. The values are what `describe` shows."""

    OPTION = "option"  # the group's `role`, or GaLoreAdamW's `rank`
    STORED = "stored role"  # what a module or a checkpoint gave, or training has begun with
    SIZE = "size"  # too small to compress
    NORM_CLASS = "norm class"
    STACKED_VECTORS = "stacked vectors"
    EMBEDDING_CLASS = "embedding class"  # so a table that is tied to the head is an embedding
    DECLARED_HEAD = "declared head"
    VOCABULARY = "vocabulary size"  # of the last matrix, in a module that shows no other head
    LINEAR_CLASS = "linear class"  # no table, whatever its name or shape suggests
    NAME = "name"
    SHAPES = "shapes"
    DEFAULT = "default"


class Finding(NamedTuple):
    role: str
    evidence: Evidence


Claims = dict[Evidence, dict[int, str]]  # the role that each kind gives to a parameter's place


def decide(claims: Claims, place: int) -> Finding:
    findings = (Finding(claims[kind][place], kind) for kind in Evidence if place in claims.get(kind, ()))
    return next(findings, Finding("matrix", Evidence.DEFAULT))


def claims_of(entries: Sequence[Entry]) -> Claims:
    """What shapes and names say."""
    by_shape = ends_by_shape(entries)
    return {
        Evidence.SIZE: {entry.place: "dense" for entry in entries if _is_too_small(entry)},
        Evidence.STACKED_VECTORS: dict.fromkeys(_stacked_vectors(entries), "dense"),
        Evidence.NAME: ends_by_name(entries, by_shape),
        Evidence.SHAPES: by_shape,
    }


def guessed_ends(claims: Claims) -> dict[int, str]:
    """The tables and the head, however small they are."""
    return {place: end for place, end in (claims[Evidence.SHAPES] | claims[Evidence.NAME]).items() if end != "matrix"}


def _is_too_small(entry: Entry) -> bool:
    batch, rows, columns = matrix_shape(entry.shape)
    return not (entry.is_weight and batch > 0 and min(rows, columns) >= MIN_MATRIX_SIDE)


def _stacked_vectors(entries: Sequence[Entry]) -> set[int]:
    """The places of the parameters that may have a matrix's shape, but whose rows have nothing in common."""
    found = {entry.place for entry in entries if entry.name and _VECTOR_NAME.search(entry.name)}
    found |= {entry.place for entry in entries if len(entry.shape) == 3 and entry.shape[1] == 1}
    # A router may follow one stack of experts. Only biases follow two in a row.
    following = {
        entry.place
        for stack, entry in pairwise(entries)
        if entry.name is None and is_stack(stack.shape) and entry.shape in (stack.shape[:2], stack.shape[::2])
    }
    return found | {place for place in following if following & {place - 2, place + 2}}


def findings_in(module: nn.Module) -> list[Finding]:
    """In the order of its parameters. Guesses stand for modules of the user's own, whose class says nothing."""
    places = {param: place for place, param in enumerate(module.parameters())}
    entries = _entries_of(module)

    def owned_by(*kinds: type[nn.Module]) -> set[int]:
        owners = (part for part in module.modules() if isinstance(part, kinds))
        return {places[param] for owner in owners for param in owner.parameters(recurse=False)}

    matrices = {entry.place for entry in entries if len(entry.shape) == 2}
    tables = matrices & owned_by(nn.Embedding, nn.EmbeddingBag)
    linear = matrices & owned_by(nn.Linear, nn.RNNBase, nn.MultiheadAttention)
    claims = claims_of(entries)
    guesses = {place: end for place, end in guessed_ends(claims).items() if place not in tables}
    seeming_tables = {place for place, end in guesses.items() if end == "embedding"}
    claims |= {
        Evidence.NORM_CLASS: dict.fromkeys(owned_by(nn.LayerNorm, nn.RMSNorm), "dense"),
        Evidence.STACKED_VECTORS: dict.fromkeys(claims[Evidence.STACKED_VECTORS].keys() - linear - tables, "dense"),
        Evidence.EMBEDDING_CLASS: dict.fromkeys(tables, "embedding"),
        Evidence.LINEAR_CLASS: dict.fromkeys(seeming_tables & linear, "matrix"),
    }
    seeming_heads = guesses.keys() - seeming_tables
    if (declared := _declared_head(module)) is not None:
        kind, head = Evidence.DECLARED_HEAD, places.get(declared)
        claims[kind] = dict.fromkeys(seeming_heads, "matrix")
    else:
        kind, head = Evidence.VOCABULARY, None if seeming_heads else _undeclared_head(entries, tables)
    if head is not None and head not in seeming_tables - linear:  # it may be tied to a table of the user's own class
        claims.setdefault(kind, {})[head] = "head"
    return [decide(claims, entry.place) for entry in entries]


def opens_pipeline(module: nn.Module, roles: list[str]) -> bool:
    """Whether this is a first stage: a table that is tied to nothing, and layers that nothing follows."""
    is_tied = len(list(module.named_parameters(remove_duplicate=False))) > len(roles)
    return "embedding" in roles and not is_tied and ends_in_a_layer(_entries_of(module))


def _entries_of(module: nn.Module) -> list[Entry]:
    return [Entry(at, tuple(param.shape), name, 0, param) for at, (name, param) in enumerate(module.named_parameters())]


def _declared_head(module: nn.Module) -> nn.Parameter | None:
    """What a transformers model says its head is, also from inside DDP or a wrapper of the user's own."""
    for part in module.modules():
        if callable(getattr(type(part), "get_output_embeddings", None)):
            try:
                head = part.get_output_embeddings()  # type: ignore[operator]
            except (NotImplementedError, AttributeError):
                continue
            if isinstance(weight := getattr(head, "weight", None), nn.Parameter):
                return weight
    return None


def _undeclared_head(entries: list[Entry], tables: set[int]) -> int | None:
    """The last matrix, if it gives one value for each entry of the first table and no other matrix is like it."""
    others = [entry for entry in entries if len(entry.shape) == 2 and entry.place not in tables]
    if not tables or not others or others[-1].shape[0] != entries[min(tables)].shape[0]:
        return None
    last = others.pop()
    return None if any(other.shape in (last.shape, last.shape[::-1]) for other in others) else last.place
