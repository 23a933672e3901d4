"""A training step and a validation. The recipe and the sweep both train with these."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

import frugal_opt
from common import ranks
from common.precision import LossScaler
from corpus.batches import stable_hash, training_batch, validation_batches
from corpus.token_cache import Corpus
from frugal_opt.backward.clipping import norm_of

from . import parallel
from .settings import Settings

Loss = Callable[[Any, torch.Tensor, Settings], torch.Tensor]


def mean_loss(model: Any, windows: torch.Tensor, settings: Settings) -> torch.Tensor:
    """Next-token cross-entropy on `windows`: (sequences, length + 1) token ids."""
    is_mixed = settings.mixed_precision != "no"
    dtype = getattr(torch, settings.mixed_precision) if is_mixed else None
    with torch.autocast(windows.device.type, dtype=dtype, enabled=is_mixed):
        inputs, targets = windows[:, :-1], windows[:, 1:]
        if settings.chunked_loss:
            return model(input_ids=inputs, labels=inputs, shift_labels=targets, use_cache=False, skip_logits=True).loss
        logits = model(input_ids=inputs, use_cache=False).logits  # (sequences, length, vocabulary)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def lr_factor(step: int, settings: Settings) -> float:
    """The share of the peak rate at `step`, counted from 1: a linear warm-up, then a cosine decay, in each cycle."""
    length = min(settings.lr_cycle or settings.steps, settings.steps)
    step, warmup = (step - 1) % length + 1, round(settings.warmup_ratio * length)
    if step <= warmup:
        return step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (length - warmup))) / 2
    return settings.final_lr_ratio + (1 - settings.final_lr_ratio) * cosine


class Loop:
    """Make it before loading a checkpoint: it takes the optimizers' rates for the peak ones."""

    def __init__(
        self, model: Any, optimizers: Sequence[Any], settings: Settings, device: torch.device, loss: Loss = mean_loss
    ) -> None:
        self.model, self.optimizers, self.settings, self.device, self.loss = model, optimizers, settings, device, loss
        self.trained = model  # DDP's wrapper takes its place
        self.scaler = LossScaler(device.type, enabled=settings.scales_loss)
        self._peak_rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
        self.in_backward: Any = None
        if settings.step_in_backward:
            (optimizer,), clipping = optimizers, (settings.clip or None, settings.backward_clip)
            count = settings.grad_accumulation if settings.micro_steps else 1
            self.in_backward = frugal_opt.step_in_backward(optimizer, *clipping, micro_batches=count)

    def take_step(self, corpus: Corpus, step: int) -> tuple[float, float]:
        """With the rates, the batch and the dropout of `step`, counted from 1, so that a resumed run repeats them."""
        settings, share = self.settings, (ranks.rank(), ranks.count())
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        for group, peak_rate in zip(groups, self._peak_rates, strict=True):
            group["lr"] = peak_rate * lr_factor(step, settings)
        batch = training_batch(corpus, settings.seed, step - 1, settings.batch_size, settings.seq_len, *share)
        torch.manual_seed(stable_hash(f"{settings.seed}/{step - 1}/{share}"))
        return self.training_step(batch.to(self.device))

    def training_step(self, batch: torch.Tensor) -> tuple[float, float]:
        """On this rank's share of a batch. Returns the whole batch's loss and gradient norm, before clipping."""
        model, settings, scaler, in_backward = self.trained, self.settings, self.scaler, self.in_backward
        total = torch.zeros((), device=batch.device)
        for number, micro_batch in enumerate(batch.tensor_split(settings.grad_accumulation), 1):
            more = number < settings.grad_accumulation and not settings.micro_steps
            with parallel.deferred_sync(model, more), in_backward.accumulate(more) if in_backward else nullcontext():
                loss = self.loss(model, micro_batch, settings) * (len(micro_batch) / settings.batch_size)
                scaler.scale(loss * ranks.count()).backward()  # the ranks' gradients are averaged, and must add up
            total += loss.detach()
        for optimizer in self.optimizers:
            scaler.unscale_(optimizer)
        grad_norm = None if in_backward else clip_gradients(model, settings.clip)
        for optimizer in self.optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad(set_to_none=parallel.strategy(settings) != "ddp")  # DDP's gradients live in its buckets
        scaler.update()
        return ranks.total(total.item()), (in_backward.grad_norm if grad_norm is None else grad_norm).item()

    @torch.no_grad()
    def validation_loss(self, corpus: Corpus) -> float:
        """The mean loss on the same validation windows every time, in batches no larger than training's."""
        model, settings = self.model.eval(), self.settings
        total, sequences = 0.0, 0
        size = settings.batch_size // settings.grad_accumulation
        for windows in validation_batches(corpus, settings.eval_tokens, size, settings.seq_len):
            share = windows[ranks.rank() :: ranks.count()]
            # A rank with no share still runs the model, since the others need its shards.
            loss = self.loss(model, (share if len(share) else windows[:1]).to(self.device), settings)
            total, sequences = total + loss.item() * len(share), sequences + len(windows)
        if parallel.strategy(settings) == "fsdp":
            model.reshard()  # it has kept its outermost weights gathered, for a backward pass
        model.train()
        return ranks.total(total) / sequences


@torch.no_grad()
def clip_gradients(model: torch.nn.Module, limit: float) -> torch.Tensor:
    """Clip to a global norm of `limit`, unless that is 0. Returns the norm before, in float32 whatever the weights."""
    gradients: list[Any] = [param.grad for param in model.parameters() if param.grad is not None]
    is_sharded = hasattr(gradients[0], "to_local")
    gradients = [gradient.to_local() if is_sharded else gradient for gradient in gradients]
    squares = torch.stack([norm_of(gradient) for gradient in gradients]).square().sum()
    if is_sharded:
        squares.fill_(ranks.total(squares.item()))
    norm = squares.sqrt()
    if limit:
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)
    return norm
