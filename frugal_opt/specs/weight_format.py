"""How a weight is read, and how its new value is stored."""

from typing import NamedTuple

import torch

KAHAN_BITS = 16


class WeightFormat(NamedTuple):
    """A step reads the weight plus its compensation, and rounds the new value into the two."""

    stochastic: bool = False  # or else the weight is rounded to nearest
    compensation: torch.dtype | None = None  # of the state that keeps what the weight's rounding lost
    bits: int = 0  # of an int8 compensation, which is a correction as in `numerics/correction.py`
    is_packed: bool = False  # the weight is int8 codes, with the state `weight_scale`

    @classmethod
    def of(cls, dtype: torch.dtype, rounding: str, has_master_copy: bool, bits: int, is_packed: bool) -> "WeightFormat":
        """`bits` are those that a packed weight has, or that `rounding="auto"` has chosen to keep."""
        if 0 < bits < KAHAN_BITS:
            return cls(True, torch.int8, bits, is_packed)
        if dtype.itemsize != 2:
            return cls()
        if has_master_copy:  # a float32 compensation and the 16-bit weight add up to exactly the float32 weight
            return cls(compensation=torch.float32)
        if rounding == "kahan" or bits:
            return cls(compensation=torch.bfloat16)
        return cls(stochastic=rounding != "nearest")

    @property
    def is_compensated(self) -> bool:
        return self.compensation is not None


PLAIN = WeightFormat()
