"""The settings that an estimate is made for."""

from typing import NamedTuple

import torch

DTYPES = ("float32", "mixed", "bfloat16", "float16")


class Workload(NamedTuple):
    dtype: str = "float32"  # "mixed" is float32 weights under bfloat16 autocast
    state_dtype: str | None = None
    step_in_backward: bool = False
    activation_checkpointing: bool = False
    batch_size: int = 1  # of one pass, on each device
    seq_len: int = 1024
    shards: int = 1
    device: str = "cuda"
    grad_accumulation: int = 1  # passes in a step
    chunked_loss: bool = False
    backend: str = "auto"

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == "mixed" else getattr(torch, self.dtype)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == "mixed" else self.weight_dtype

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def takes_micro_steps(self) -> bool:
        return self.step_in_backward and self.grad_accumulation > 1

    def without_our_savings(self) -> "Workload":
        return self._replace(step_in_backward=False, state_dtype=None)

    def for_optimizer(self) -> "Workload":
        """Without all that leaves an optimizer's state and scratch space as they are."""
        return self._replace(
            activation_checkpointing=False, batch_size=1, seq_len=1, grad_accumulation=1, chunked_loss=False
        )

    def savings(self) -> list[str]:
        chosen = {
            "mixed precision" if self.dtype == "mixed" else f"{self.dtype} weights": True,
            f"{self.state_dtype} state": self.state_dtype is not None,
            "step in backward": self.step_in_backward,
            "activation checkpointing": self.activation_checkpointing,
            "chunked loss": self.chunked_loss,
        }
        return [name for name, is_on in chosen.items() if is_on]

    def batch(self) -> str:
        passes = f"{self.grad_accumulation} passes of " if self.grad_accumulation > 1 else ""
        return f"{passes}{self.batch_size} x {self.seq_len} tokens"

    def summary(self) -> str:
        shards = f" on each of {self.shards} shards" if self.shards > 1 else ""
        return f"A step of {self.batch()}{shards}."
