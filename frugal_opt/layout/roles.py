"""Each parameter's role: from its size, from the ends of the model, and from the modules where there are any."""

import re
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from frugal_opt.layout.ends import find_ends
from frugal_opt.layout.entries import Entry, Shape
from frugal_opt.layout.stages import ends_in_a_layer
from frugal_opt.specs.view import MIN_MATRIX_SIDE, is_stack, matrix_shape

ROLES = ("matrix", "embedding", "head", "dense")

# Biases, gains and decay rates, whatever their shape: fused experts and heads keep theirs in one tensor.
_VECTOR_NAME = re.compile(
    r"(^|\.)((\w+_)?bias(es)?(_\w+|\d+)?|b\d|(\w+_)?(scales?|gain|gamma|beta)|A_log|\w*norm\d*(\.weight)?)$"
)
_NORMS = (nn.LayerNorm, nn.RMSNorm)


def role_of(shape: Shape, end: str | None) -> str:
    batch, rows, columns = matrix_shape(shape)
    if not (Entry(0, shape).is_weight and batch > 0 and min(rows, columns) >= MIN_MATRIX_SIDE):
        return "dense"
    return end or "matrix"


def stacked_vectors(entries: Sequence[Entry]) -> set[int]:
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


def roles_from_module(module: nn.Module) -> dict[nn.Parameter, str]:
    """A table that is tied to the head is an embedding."""
    params = list(module.parameters())
    entries = _entries_of(module)
    guessed = find_ends(entries)
    tables = _weights_of(module, nn.Embedding, nn.EmbeddingBag)
    linear = _weights_of(module, nn.Linear, nn.RNNBase, nn.MultiheadAttention)
    head = _declared_head(module)

    # Guesses stand for modules of the user's own, whose class says nothing.
    ends = {params[place]: end for place, end in guessed.items() if end == "head" or params[place] not in linear}
    ends |= dict.fromkeys(tables, "embedding")
    if head is None and "head" not in ends.values():
        head = _undeclared_head(params, tables)
    if head is not None:
        ends = {param: end for param, end in ends.items() if end != "head"}
        ends.setdefault(head, "head")
    vectors = {params[place] for place in stacked_vectors(entries)} - linear - tables
    vectors |= {param for part in module.modules() if isinstance(part, _NORMS) for param in part.parameters(False)}
    return {param: "dense" if param in vectors else role_of(tuple(param.shape), ends.get(param)) for param in params}


def opens_pipeline(module: nn.Module, roles: list[str]) -> bool:
    """Whether this is a first stage: a table that is tied to nothing, and layers that nothing follows."""
    is_tied = len(list(module.named_parameters(remove_duplicate=False))) > len(roles)
    return "embedding" in roles and not is_tied and ends_in_a_layer(_entries_of(module))


def _entries_of(module: nn.Module) -> list[Entry]:
    return [Entry(place, tuple(param.shape), name) for place, (name, param) in enumerate(module.named_parameters())]


def _weights_of(module: nn.Module, *kinds: type[nn.Module]) -> set[nn.Parameter]:
    owners = (part for part in module.modules() if isinstance(part, kinds))
    return {param for owner in owners for param in owner.parameters(recurse=False) if param.ndim == 2}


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


def _undeclared_head(params: list[nn.Parameter], tables: set[nn.Parameter]) -> nn.Parameter | None:
    """The last matrix, if it gives one value for each entry of the first table and no other matrix is like it."""
    first = next((param for param in params if param in tables), None)
    others = [param for param in params if param.ndim == 2 and param not in tables]
    if first is None or not others or len(others[-1]) != len(first):
        return None
    last = others[-1]
    is_unique = all(other.shape not in (last.shape, last.shape[::-1]) for other in others[:-1])
    return last if is_unique else None
