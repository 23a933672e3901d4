"""How a weight is read, and how its new value is stored."""

from typing import NamedTuple

import torch


class WeightFormat(NamedTuple):
    """A step reads the weight plus its compensation, and rounds the new value into the weight and then the rest."""

    stochastic: bool = False  # or else the weight is rounded to nearest
    compensation: torch.dtype | None = None  # of the state that keeps what the weight's rounding lost

    @classmethod
    def of(cls, dtype: torch.dtype, rounding: str, has_master_copy: bool) -> "WeightFormat":
        if dtype.itemsize != 2:
            return cls()
        if has_master_copy:  # a float32 compensation and the 16-bit weight add up to exactly the float32 weight
            return cls(compensation=torch.float32)
        if rounding == "kahan" or (rounding == "auto" and dtype == torch.float16):
            return cls(compensation=torch.bfloat16)
        return cls(stochastic=dtype == torch.bfloat16 and rounding != "nearest")

    @property
    def is_compensated(self) -> bool:
        return self.compensation is not None


PLAIN = WeightFormat()
