"""Batches of similar length, which spares padding, and batches that come in the same order after a resume."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from corpus.batches import stable_hash

from .checkpoints import ResumingTrainer


class _Sampler(torch.utils.data.Sampler[int]):
    def __init__(self, lengths: list[int], batch_size: int, seed: int) -> None:
        self.lengths, self.batch_size, self.seed, self.epoch = lengths, batch_size, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(stable_hash(f"{self.seed}/{self.epoch}"))
        order = get_length_grouped_indices(self.lengths, self.batch_size, generator=generator)
        batches = [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]
        # They come sorted by length. The last may be short, so it stays last.
        shuffled = [*torch.randperm(len(batches) - 1, generator=generator).tolist(), -1]
        return (index for number in shuffled for index in batches[number])


class ResumedEpoch(transformers.TrainerCallback):
    """Resumed within an epoch on several ranks, Trainer cannot reach the sampler, and would shuffle as in the first."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["train_dataloader"].set_epoch(int(state.epoch or 0))


class LengthGroupingTrainer(ResumingTrainer):
    def _get_train_sampler(self, train_dataset: Any = None) -> _Sampler:
        rows: Any = self.train_dataset if train_dataset is None else train_dataset
        batch_size = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return _Sampler([len(row["input_ids"]) for row in rows], batch_size, self.args.seed)
