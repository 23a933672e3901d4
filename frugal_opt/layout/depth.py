"""Tells the tables at the ends of a deep stack of layers from tables that are most of the model, as a recommender's."""

import math

from frugal_opt.specs import Group
from frugal_opt.specs.view import matrix_shape

# A transformer's layer has at least this many matrices of its width. Of a tower's, the first and the last have it.
_ONE_LAYER = 4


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
