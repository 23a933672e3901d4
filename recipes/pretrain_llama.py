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
from pathlib import Path
from typing import Any

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or torch's profiler announces each start and stop

import torch
from tqdm import tqdm

import frugal_opt

sys.path.insert(0, str(Path(__file__).resolve().parent))  # finds the recipes' packages when this file is imported, too

from common import ranks
from common.command_line import run_command
from common.flags import with_preset
from common.language_models import checkpoint_activations, perplexity
from common.memory import PeakMemory
from common.nodes import check_nodes
from common.plots import plot_loss
from common.precision import slow_products_note
from common.run_folder import RunFolder, Summary, is_due
from common.signals import deferred_stop
from corpus.token_cache import Corpus
from pretraining import parallel
from pretraining.checkpoints import restore_checkpoint, save_checkpoint
from pretraining.comparison import compare
from pretraining.loop import Loop
from pretraining.memory_page import measure_memory, write_run_page
from pretraining.model import build_skeleton, export_model, materialise
from pretraining.optimizers import build_optimizer, savings_notes, settings_of
from pretraining.preparation import ended_runs, open_on_all_ranks
from pretraining.settings import RunPlan, Settings
from pretraining.summary import divergence, format_perplexity, format_table, summarise


def main(argv: Sequence[str] | None = None, program: str | None = None) -> int:
    """The command line. Returns 0, 1 if a run diverged or failed, 2 for bad input, or 128 plus a signal's number."""
    with ranks.joined():
        return run_command(pretrain_and_report, Settings, argv, __doc__, program)


def pretrain_and_report(out: Path, **flags: Any) -> int:
    summaries = pretrain(out, **flags)
    say(f"\n{format_table(summaries)}\nResults are in {out}")
    return 0 if all(summary["status"] == "finished" for summary in summaries) else 1


def pretrain(out: str | Path, *, resume: bool = False, **settings: Any) -> list[Summary]:
    """Train in the folder `out` and return a summary for each optimizer. The keywords are the flags."""
    run, settings = RunFolder(Path(out).expanduser().absolute()), with_preset(settings, "pretrain")
    with ranks.joined():
        check_nodes(run, settings, resume)
        if resume and (ended := ranks.on_first(ended_runs, run, settings)):
            return ended
        with open_on_all_ranks(run, settings, resume) as (plan, corpus):
            if len(plan.settings.optimizer) > 1:
                return compare(train, run, plan, corpus)
            return [train(run, plan, corpus)]


def train(run: RunFolder, plan: RunPlan, corpus: Corpus, slot: int = 0) -> Summary:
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
    if settings.chunked_loss:
        frugal_opt.chunk_loss(model)
    if strategy == "fsdp":
        parallel.shard(model, settings, device)
    memory = PeakMemory(device)
    materialise(model, settings.seed, device, offload=parallel.is_offloaded(settings))

    optimizer = ranks.on_each(build_optimizer, spec, settings, model)
    loop = Loop(model, [optimizer], settings, device)
    if isinstance(optimizer, frugal_opt.PartitionedOptimizer):
        ranks.on_first(run.write_description, f"{frugal_opt.describe(optimizer)}\n")

    progress = restore_checkpoint(run, model, optimizer, loop.scaler)
    loop.trained = parallel.replicate(model, settings, device) if strategy == "ddp" else model
    memory.reset()
    resumed = f", resuming after step {progress.step}" if progress.step else ""
    say(f"{spec}: {parameters:,} parameters on {parallel.place(settings)}{resumed}")
    for note in savings_notes(spec, plan.settings):
        say(f"{spec} {note}.")
    if slow := slow_products_note(settings.device, settings.weights_dtype, settings.mixed_precision):
        say(slow)
    earlier, progress.layout = progress.layout, parallel.layout(settings)
    if earlier not in (None, progress.layout):
        effect = "Sums will round differently"
        effect += ", and with --micro-steps other passes give other updates" if settings.micro_steps else ""
        say(f"Note: the run was on {earlier}, and goes on with {progress.layout}. {effect}.")

    def validate() -> dict[str, Any]:
        progress.validation_loss = loop.validation_loss(corpus)
        result = perplexity(progress.validation_loss)
        say(f"{spec}: step {progress.step} of {settings.steps}, validation perplexity {format_perplexity(result)}")
        return {"validation_loss": progress.validation_loss, "validation_perplexity": result}

    if progress.step == 0:
        ranks.on_first(run.log_metrics, {"step": 0, "tokens": 0, **validate()})
        progress.initial_loss = progress.validation_loss

    diverged, saved_step = None, progress.step
    hidden = True if ranks.rank() else None  # None shows the bar on a terminal only
    bar = tqdm(desc=spec, initial=progress.step, total=settings.steps, position=slot, leave=False, disable=hidden)
    with deferred_stop() as stop, bar:
        for step in range(progress.step + 1, settings.steps + 1):
            started = time.perf_counter()
            loss, grad_norm = loop.take_step(corpus, step)
            progress.training_seconds += time.perf_counter() - started
            progress.step = step
            # A block method's state changes from step to step.
            state_bytes = ranks.largest(frugal_opt.state_bytes(optimizer))
            progress.optimizer_state_bytes = max(progress.optimizer_state_bytes, state_bytes)

            metrics = {"step": step, "tokens": step * settings.tokens_per_step, "loss": loss, "grad_norm": grad_norm}
            metrics["lr"] = optimizer.param_groups[0]["lr"]
            # In float16 an overflowing gradient is routine: the scaler skips that step.
            if not math.isfinite(loss) or not (math.isfinite(grad_norm) or loop.scaler.is_enabled()):
                diverged, progress.validation_loss = f"the loss or its gradient was not finite at step {step}", None
            elif is_due(step, settings.eval_every, settings.steps):
                metrics |= validate()
            ranks.on_first(run.log_metrics, metrics)
            progress.peak_memory_bytes = max(progress.peak_memory_bytes, ranks.largest(memory.read()))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if diverged:
                break
            if stop.is_set() or is_due(step, settings.checkpoint_every, settings.steps):
                save_checkpoint(run, progress, saved_step, model, optimizer, loop.scaler)
                saved_step = step
                stop.raise_if_set()
                memory.reset()

    diverged = diverged or divergence(progress)
    summary = summarise(plan.settings, progress, parameters, diverged)
    if not diverged:
        ranks.on_first(export_model, plan.model_config, parallel.whole_weights(model), corpus, run.path / "model")
    outcome = "diverged" if diverged else f"validation perplexity {format_perplexity(summary['validation_perplexity'])}"
    title = f"{summary['label']}: {outcome}"
    ranks.on_first(lambda: plot_loss(run.read_metrics(), "tokens", "validation_loss", title, run.path / "loss.png"))
    report = measure_memory(model, optimizer, lambda: loop.take_step(corpus, progress.step), summary["label"])
    ranks.on_first(write_run_page, run, report, settings)
    if loop.in_backward:
        loop.in_backward.remove()
    return ranks.on_first(run.write_summary, summary)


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


def say(message: str) -> None:
    if ranks.rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
