"""The named optimizers. Each is a signature, its equations, and a choice of parts for each role."""

from typing import Any, ClassVar

from frugal_opt.optimizer import PartitionedOptimizer, option_help
from frugal_opt.specs.allowed import Allowed

MATRIX_AND_HEAD = ("matrix", "head")
CLASSES: dict[str, type[PartitionedOptimizer]] = {"PartitionedOptimizer": PartitionedOptimizer}


class Preset(PartitionedOptimizer):
    _allowed: ClassVar[dict[str, Allowed]] = {}

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__.startswith(__name__) and "__init__" in vars(cls):  # a user's subclass keeps its docstring
            option_help.complete_docstring(cls)
            CLASSES[cls.__name__] = cls
