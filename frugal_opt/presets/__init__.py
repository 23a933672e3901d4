"""The named optimizers. Each is a signature, its equations, and a choice of parts for each role."""

from typing import ClassVar

from frugal_opt.optimizer import PartitionedOptimizer
from frugal_opt.specs.allowed import Allowed

MATRIX_AND_HEAD = ("matrix", "head")


class Preset(PartitionedOptimizer):
    _allowed: ClassVar[dict[str, Allowed]] = {}
