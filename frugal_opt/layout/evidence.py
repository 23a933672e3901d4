"""The order of evidence for a role. Each kind speaks for some parameters, and the first that speaks decides."""

import enum
from typing import NamedTuple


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
