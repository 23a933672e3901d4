"""A step's scalars as every kernel reads them."""

import ctypes
import functools

from frugal_opt.specs.scalars import StepScalars


class Scalars(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_float) for name in StepScalars._fields)


@functools.lru_cache(maxsize=64)
def packed(scalars: StepScalars) -> Scalars:
    return Scalars(*scalars)
