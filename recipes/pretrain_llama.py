"""Pre-train a LLaMA with one optimizer, or compare several on the same batches.

    python recipes/pretrain_llama.py --optimizer AdamW LeanAdamW
    python recipes/pretrain_llama.py --optimizer AdamSNSM:rank=8 --data my_text/ --steps 2000 --out runs/first
    python recipes/pretrain_llama.py --resume --out runs/first
    python recipes/pretrain_llama.py --preset c4-60m-frugal
    torchrun --nproc-per-node 8 recipes/pretrain_llama.py --model llama-7b --parallel fsdp --out runs/large

docs/pretraining.md is the manual.
"""

import math
import os
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler announces each start and stop

import torch
from tqdm import tqdm

import frugal_opt

sys.path.insert(0, str(Path(__file__).resolve().parent))  # finds `pretraining` when this file is imported, too

from pretraining import parallel, ranks
from pretraining.batches import stable_hash, training_batch, validation_batches
from pretraining.checkpoints import restore_checkpoint, save_checkpoint
from pretraining.comparison import compare
from pretraining.cpu_precision import slow_products_note
from pretraining.errors import InputError
from pretraining.flags import parse_flags, with_preset
from pretraining.gradients import LossScaler, clip_gradients
from pretraining.memory import PeakMemory
from pretraining.memory_page import measure_memory, write_run_page
from pretraining.model import build_skeleton, checkpoint_activations, export_model, materialise
from pretraining.nodes import open_on_all_ranks
from pretraining.optimizers import build_optimizer, lr_factor
from pretraining.plots import plot_loss
from pretraining.run_folder import Plan, RunFolder, choose_folder, stopped, unused_folder
from pretraining.savings import savings_notes, settings_of
from pretraining.settings import Settings
from pretraining.signals import deferred_stop
from pretraining.summary import Summary, divergence, format_perplexity, format_table, perplexity, summarise
from pretraining.token_cache import Corpus


def main(argv: Sequence[str] | None = None) -> int:
    """The command line. Returns 0, 1 if a run diverged or failed, 2 for bad input, or 128 plus a signal's number."""
    with ranks.joined():
        out, speaks = None, ranks.rank_on_node() == 0
        try:
            given = ranks.on_each(parse_flags, Settings, argv, __doc__)
            resume = given.pop("resume", False)
            out = ranks.on_each(choose_folder, given.pop("out", None), resume, ranks.on_first(unused_folder))
            summaries = pretrain(out, resume=resume, **given)
        except InputError as error:
            if speaks or not isinstance(error, ranks.SharedError):
                print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt as interruption:
            return stopped(interruption, out, speaks)
        say(f"\n{format_table(summaries)}\nResults are in {out}")
        return 0 if all(summary["status"] == "finished" for summary in summaries) else 1


def pretrain(out: str | Path, *, resume: bool = False, **settings: Any) -> list[Summary]:
    """Train in the folder `out` and return a summary for each optimizer. The keywords are the flags."""
    run, settings = RunFolder(Path(out).expanduser().absolute()), with_preset(settings, "pretrain")
    with ranks.joined(), open_on_all_ranks(run, settings, resume) as (plan, corpus):
        if len(plan.settings.optimizer) > 1:
            return compare(train, run, plan, corpus)
        return [train(run, plan, corpus)]


def train(run: RunFolder, plan: Plan, corpus: Corpus, bar_position: int = 0) -> Summary:
    """Train one optimizer, from the run's newest checkpoint to its end. Every rank runs this, and rank 0 writes."""
    if (summary := ranks.on_first(run.read_summary)) is not None:
        return summary
    (spec,) = plan.settings.optimizer
    settings = settings_of(spec, plan.settings)
    device, strategy = set_up_device(settings), parallel.strategy(settings)

    model = build_skeleton(plan.model_config, settings.weights_dtype)
    parameters = model.num_parameters()
    # A trial on another skeleton imports the optimizer's code, which must not count as the run's memory.
    ranks.on_each(build_optimizer, spec, settings, build_skeleton(plan.model_config))
    if settings.activation_checkpointing:
        checkpoint_activations(model)
    if strategy == "fsdp":
        parallel.shard(model, settings, device)
    memory = PeakMemory(device)
    materialise(model, settings.seed, device, offload=parallel.is_offloaded(settings))

    optimizer = ranks.on_each(build_optimizer, spec, settings, model)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    scaler = LossScaler(device.type, enabled=settings.scales_loss)
    in_backward = None
    if settings.step_in_backward:
        in_backward = frugal_opt.step_in_backward(optimizer, settings.clip or None, settings.backward_clip)
    if isinstance(optimizer, frugal_opt.PartitionedOptimizer):
        ranks.on_first(run.write_description, f"{frugal_opt.describe(optimizer)}\n")

    progress = restore_checkpoint(run, model, optimizer, scaler)
    trained = parallel.replicate(model, device) if strategy == "ddp" else model
    memory.reset()
    resumed = f", resuming after step {progress.step}" if progress.step else ""
    say(f"{spec}: {parameters:,} parameters on {parallel.place(settings)}{resumed}")
    for note in savings_notes(spec, plan.settings):
        say(f"{spec} {note}.")
    if slow := slow_products_note(settings.device, settings.weights_dtype, settings.mixed_precision):
        say(slow)
    earlier, progress.layout = progress.layout, parallel.layout(settings)
    if earlier not in (None, progress.layout):
        say(f"Note: the run was on {earlier}, and goes on with {progress.layout}. Sums will round differently.")

    def take_step() -> tuple[float, float]:
        share = (ranks.rank(), ranks.count())
        batch = training_batch(corpus, settings.seed, progress.step, settings.batch_size, settings.seq_len, *share)
        torch.manual_seed(stable_hash(f"{settings.seed}/{progress.step}/{share}"))  # dropout repeats after a resume
        return training_step(trained, optimizer, scaler, in_backward, batch.to(device), settings)

    def validate() -> dict[str, Any]:
        progress.validation_loss = validation_loss(model, corpus, settings, device)
        result = perplexity(progress.validation_loss)
        say(f"{spec}: step {progress.step} of {settings.steps}, validation perplexity {format_perplexity(result)}")
        return {"validation_loss": progress.validation_loss, "validation_perplexity": result}

    if progress.step == 0:
        ranks.on_first(run.log_metrics, {"step": 0, "tokens": 0, **validate()})
        progress.initial_loss = progress.validation_loss

    diverged, saved_step = None, progress.step
    hidden = True if ranks.rank() else None  # None shows the bar on a terminal only
    bar = tqdm(
        desc=spec, initial=progress.step, total=settings.steps, position=bar_position, leave=False, disable=hidden
    )
    with deferred_stop() as stop, bar:
        for step in range(progress.step + 1, settings.steps + 1):
            started = time.perf_counter()
            for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * lr_factor(step, settings)
            loss, grad_norm = take_step()
            progress.training_seconds += time.perf_counter() - started
            progress.step = step
            # A block method's state changes from step to step.
            state_bytes = ranks.largest(frugal_opt.state_bytes(optimizer))
            progress.optimizer_state_bytes = max(progress.optimizer_state_bytes, state_bytes)

            metrics = {"step": step, "tokens": step * settings.tokens_per_step, "loss": loss, "grad_norm": grad_norm}
            metrics["lr"] = optimizer.param_groups[0]["lr"]
            # In float16 an overflowing gradient is routine: the scaler skips that step.
            if not math.isfinite(loss) or not (math.isfinite(grad_norm) or scaler.is_enabled()):
                diverged, progress.validation_loss = f"the loss or its gradient was not finite at step {step}", None
            elif is_due(step, settings.eval_every, settings):
                metrics |= validate()
            ranks.on_first(run.log_metrics, metrics)
            progress.peak_memory_bytes = max(progress.peak_memory_bytes, ranks.largest(memory.read()))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if diverged:
                break
            if stop.is_set() or is_due(step, settings.checkpoint_every, settings):
                save_checkpoint(run, progress, saved_step, model, optimizer, scaler)
                saved_step = step
                stop.raise_if_set()
                memory.reset()

    diverged = diverged or divergence(progress)
    summary = summarise(plan.settings, progress, parameters, diverged)
    if not diverged:
        ranks.on_first(export_model, plan.model_config, parallel.whole_weights(model), corpus, run.path / "model")
    ranks.on_first(lambda: plot_loss(run.read_metrics(), summary, run.path / "loss.png"))
    ranks.on_first(write_run_page, run, measure_memory(model, optimizer, take_step, summary["label"]), settings)
    if in_backward:
        in_backward.remove()
    ranks.on_first(run.write_summary, summary)
    return ranks.on_first(run.read_summary) or summary


def training_step(
    model: Any, optimizer: Any, scaler: LossScaler, in_backward: Any, batch: torch.Tensor, settings: Settings
) -> tuple[float, float]:
    """One step on this rank's share of a batch. Returns the whole batch's loss and gradient norm, before clipping."""
    total = torch.zeros((), device=batch.device)
    for number, micro_batch in enumerate(batch.tensor_split(settings.grad_accumulation), 1):
        more = number < settings.grad_accumulation
        with parallel.deferred_sync(model, more), in_backward.accumulate(more) if in_backward else nullcontext():
            loss = mean_loss(model, micro_batch, settings) * (len(micro_batch) / settings.batch_size)
            scaler.scale(loss * ranks.count()).backward()  # the ranks' gradients are averaged, and these must add up
        total += loss.detach()
    if in_backward:  # the weights have moved already
        optimizer.step()
        grad_norm = in_backward.grad_norm
    else:
        scaler.unscale_(optimizer)
        grad_norm = clip_gradients(model, settings.clip)
        scaler.step(optimizer)
        scaler.update()
    optimizer.zero_grad(set_to_none=parallel.strategy(settings) != "ddp")  # DDP's gradients live in its buckets
    return ranks.total(total.item()), grad_norm.item()


def mean_loss(model: Any, windows: torch.Tensor, settings: Settings) -> torch.Tensor:
    """Next-token cross-entropy on `windows`: (sequences, length + 1) token ids."""
    is_mixed = settings.mixed_precision != "no"
    dtype = getattr(torch, settings.mixed_precision) if is_mixed else None
    with torch.autocast(windows.device.type, dtype=dtype, enabled=is_mixed):
        logits = model(input_ids=windows[:, :-1], use_cache=False).logits  # (sequences, length, vocabulary)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


@torch.no_grad()
def validation_loss(model: Any, corpus: Corpus, settings: Settings, device: torch.device) -> float:
    """The mean loss on the same validation windows every time, in batches no larger than training's."""
    model.eval()
    total, sequences = 0.0, 0
    size = settings.batch_size // settings.grad_accumulation
    for windows in validation_batches(corpus, settings.eval_tokens, size, settings.seq_len):
        share = windows[ranks.rank() :: ranks.count()]
        # A rank with no share still runs the model, since the others need its shards.
        total += mean_loss(model, (share if len(share) else windows[:1]).to(device), settings).item() * len(share)
        sequences += len(windows)
    if parallel.strategy(settings) == "fsdp":
        model.reshard()  # it has kept its outermost weights gathered, for a backward pass
    model.train()
    return ranks.total(total) / sequences


def set_up_device(settings: Settings) -> torch.device:
    # The number of threads changes the order of sums, so a resumed run keeps the one it began with.
    torch.set_num_threads(settings.threads or torch.get_num_threads())
    if settings.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    device = torch.device(settings.device or "cpu")
    if device.type == "cuda":
        device = torch.device("cuda", device.index or ranks.rank_on_node())
        torch.cuda.set_device(device)
    return device


def is_due(step: int, every: int, settings: Settings) -> bool:
    return step == settings.steps or (every > 0 and step % every == 0)


def say(message: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
