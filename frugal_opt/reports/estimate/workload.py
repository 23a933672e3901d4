"""The settings that an estimate is made for."""

from typing import NamedTuple

import torch

DTYPES = ("float32", "mixed", "bfloat16", "float16")


class Workload(NamedTuple):
    dtype: str = "float32"  # "mixed" is float32 weights under bfloat16 autocast
    state_dtype: str | None = None
    step_in_backward: bool = False
    activation_checkpointing: bool = False
    batch_size: int = 1  # on each device
    seq_len: int = 1024
    shards: int = 1
    device: str = "cuda"

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == "mixed" else getattr(torch, self.dtype)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == "mixed" else self.weight_dtype

    def savings(self) -> list[str]:
        chosen = {
            "mixed precision" if self.dtype == "mixed" else f"{self.dtype} weights": True,
            f"{self.state_dtype} state": self.state_dtype is not None,
            "step in backward": self.step_in_backward,
            "activation checkpointing": self.activation_checkpointing,
        }
        return [name for name, is_on in chosen.items() if is_on]

    def summary(self) -> str:
        shards = f" On each of {self.shards} shards." if self.shards > 1 else ""
        return f"Batch {self.batch_size} x {self.seq_len} tokens, {', '.join(self.savings())}.{shards}"
