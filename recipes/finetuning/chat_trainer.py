"""A Trainer in which every trained token counts alike, however the chats fall into micro-batches and ranks."""

from typing import Any

from frugal_opt.interop.chunked_loss import IGNORED

from .chat_data import trained_tokens
from .sampling import LengthGroupingTrainer


class ChatTrainer(LengthGroupingTrainer):
    """Trainer's own weighting needs a model that takes `num_items_in_batch`, and does not reach the validation."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.model_accepts_loss_kwargs = self.args.average_tokens_across_devices = True  # so it counts a step's tokens
        self.args.per_device_eval_batch_size = 1  # it averages over examples, each of which gets its own weight here
        rows: Any = self.eval_dataset
        self._tokens_per_validation_example = sum(map(trained_tokens, rows)) / len(rows)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**inputs)
        # The ranks' gradients are averaged.
        usual = num_items_in_batch / self.args.world_size if model.training else self._tokens_per_validation_example
        loss = outputs.loss * ((inputs["labels"] != IGNORED).sum() / usual)
        return (loss, outputs) if return_outputs else loss
