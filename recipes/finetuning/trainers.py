"""Where this recipe's Trainer differs from the usual one."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from common.errors import explained
from corpus.batches import stable_hash

from .chat_data import learnt_tokens


class TextTrainer(transformers.Trainer):
    """Every item of a step, which here is an example, counts alike however they fall into passes and ranks.

    Trainer leaves that to any model that takes keywords, and a classifier's passes would then be summed.
    """

    _items_per_validation_example = 0.0

    def _items_in(self, batch: Any) -> int:
        return len(batch["labels"])

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> Any:
        count = torch.tensor(float(sum(map(self._items_in, batch_samples))), device=device)
        return self.accelerator.reduce(count, "mean")  # as the ranks' gradients are

    def compute_loss(self, model: Any, inputs: Any, return_outputs: Any = False, num_items_in_batch: Any = 0) -> Any:
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        if usual := num_items_in_batch if model.training else self._items_per_validation_example:
            loss = loss * (self._items_in(inputs) / usual)
        return (loss, outputs) if return_outputs else loss

    def _load_from_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """The model was built from it."""

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        # On a full disk, torch and safetensors each raise a kind of their own.
        with explained("Cannot write the checkpoint", "Check the disk, then repeat the command with --resume."):
            super()._save_checkpoint(*arguments, **keywords)

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        with torch.random.fork_rng(devices=[]):  # it draws a number, and how often it runs must not change the dropout
            return super().evaluate(*arguments, **keywords)


class _Sampler(torch.utils.data.Sampler[int]):
    """Steps of similar lengths, which spares padding, in the same order after a resume."""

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


class LengthGroupingTrainer(TextTrainer):
    def _get_train_sampler(self, train_dataset: Any = None) -> _Sampler:
        rows: Any = self.train_dataset if train_dataset is None else train_dataset
        batch_size = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return _Sampler([len(row["input_ids"]) for row in rows], batch_size, self.args.seed)


class ChatTrainer(LengthGroupingTrainer):
    """Here the items are the learnt tokens, in the validation too."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.args.per_device_eval_batch_size = 1  # it averages over examples, each of which gets its own weight here
        rows: Any = self.eval_dataset
        self._items_per_validation_example = sum(map(learnt_tokens, rows)) / len(rows)

    def _items_in(self, batch: Any) -> int:
        return learnt_tokens(batch)
