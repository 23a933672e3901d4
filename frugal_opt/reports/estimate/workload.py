"""The settings that an estimate is made for."""

from typing import NamedTuple

import torch

DTYPES = ("float32", "mixed", "bfloat16", "float16")


def headroom_for(budget: int, device: str) -> int:
    """For the CUDA context and fragmentation. It is a rule of thumb, and no measurement."""
    return round(min(1e9 + 0.05 * budget, budget / 4)) if device == "cuda" else 0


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
    lora_rank: int = 0
    pack_weights: bool = False
    lr: float = 1e-5  # with the passes, it decides whether 16-bit weights keep a correction

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32 if self.dtype == "mixed" else getattr(torch, self.dtype)

    @property
    def micro_batches(self) -> int:
        return self.grad_accumulation if self.step_in_backward else 1

    def without_our_savings(self) -> "Workload":
        return self._replace(step_in_backward=False, state_dtype=None, pack_weights=False)

    def keeping(self, *names: str) -> "Workload":
        """With all other fields at their defaults, as the key of a cache."""
        return Workload(**{name: getattr(self, name) for name in names})

    def savings(self) -> list[str]:
        chosen = {
            "mixed precision" if self.dtype == "mixed" else f"{self.dtype} weights": True,
            "packed weights": self.pack_weights,
            f"{self.state_dtype} state": self.state_dtype is not None,
            "step in backward": self.step_in_backward,
            "activation checkpointing": self.activation_checkpointing,
            "chunked loss": self.chunked_loss,
        }
        return [name for name, is_on in chosen.items() if is_on]

    def batch(self) -> str:
        passes = f"{self.grad_accumulation} passes of " if self.grad_accumulation > 1 else ""
        return f"{passes}{self.batch_size} x {self.seq_len} tokens"
