"""Fine-tune a pretrained Hugging Face model through Trainer.

    python recipes/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out runs/chat
    python recipes/finetune.py --task cola
    python recipes/finetune.py --data reviews.csv --text-column review --label-column stars --out runs/reviews
    python recipes/finetune.py --task causal-lm --data my_text/ --steps 500 --batch-size 8
    python recipes/finetune.py --preset 7b-24gb --model MY_7B_MODEL --data chats.jsonl
    torchrun --nproc-per-node 2 recipes/finetune.py --preset 7b-24gb --model MY_7B_MODEL --data my_text/
    python recipes/finetune.py --resume --out runs/reviews

docs/finetuning.md is the manual.
"""

import io
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from frugal_opt.compat.older_torch import let_load_take_numbered_cpus
from frugal_opt.reports.render.text import format_bytes

sys.path.insert(0, str(Path(__file__).resolve().parent))  # finds the recipes' packages when this file is imported, too

from common import ranks, storage
from common.command_line import run_command
from common.errors import InputError, explained
from common.flags import resumed_settings, with_preset
from common.memory import PeakMemory
from common.nodes import check_nodes
from common.plots import plot_loss
from common.precision import check_device, slow_products_note
from common.run_folder import RunFolder, Summary, installed_versions
from common.settings import with_absolute_paths
from common.signals import deferred_stop
from finetuning.chat_data import open_chat_task, with_detected_task
from finetuning.checkpoints import Publisher, newest_checkpoint
from finetuning.labelled_data import open_labelled_task
from finetuning.models import load_model, save_result
from finetuning.settings import CHAT, FREE_ON_RESUME, LANGUAGE_MODELLING, Settings
from finetuning.task import Task
from finetuning.text_data import open_text_task
from finetuning.training import TO_FIT, build_trainer, check_training, optimizer_options, with_passes
from finetuning.watching import NoStepsLeft, Watcher, sample_reply, scores_in, shown


def main(argv: Sequence[str] | None = None, program: str | None = None) -> int:
    """The command line. Returns 0, 1 if the run diverged, 2 for bad input, or 128 plus a signal's number."""
    with ranks.joined(), redirect_stdout(io.StringIO() if ranks.rank() else sys.stdout):
        return run_command(finetune_and_report, Settings, argv, __doc__, program)


def finetune_and_report(out: Path, **flags: Any) -> int:
    summary = finetune(out, **flags)
    if summary["status"] == "diverged":
        remedy = "Lower --lr. In float16, a model may also overflow where it would not in bfloat16"
        print(f"The loss or a score was not finite after step {summary['steps']}. {remedy}. The log is in {out}")
        return 1
    print(f"\nBefore training: {shown(summary['initial_validation'])}\nValidation: {shown(summary['validation'])}")
    if best := summary.get("best"):
        print(f"Best, after step {best['step']:,}: {shown(best['validation'])}")
    for name, text in summary.get("sample", {}).items():
        print(f"{'A held-out prompt ends' if name == 'prompt' else f'Its reply {name} training'}: {text!r}")
    state, peak = (format_bytes(summary[key]) for key in ("optimizer_state_bytes", "peak_memory_bytes"))
    print(f"Optimizer state {state}, peak memory {peak}\nResults are in {out}")
    if skipped := summary.get("skipped_steps"):
        print(
            f"Note: gradients overflowed in {skipped:,} of the steps, and were not learnt from. bfloat16 avoids that."
        )
    if summary["validation"]["loss"] > 2 * (before := summary["initial_validation"]["loss"] or math.inf):
        print(f"Note: the validation loss has more than doubled from {before:.4f}. Lower --lr, or train for less long.")
    return 0


def finetune(out: str | Path, *, resume: bool = False, **given: Any) -> Summary:
    """Train in the folder `out` and return the summary. The keywords are the flags."""
    with ranks.joined(), explained("A pass does not fit", TO_FIT, torch.OutOfMemoryError):
        return start_or_resume(RunFolder(Path(out).expanduser().absolute()), given, resume)


def start_or_resume(run: RunFolder, given: dict[str, Any], resume: bool) -> Summary:
    """Every rank runs this, and rank 0 writes. All that can be checked is, before any weights are loaded."""
    check_nodes(run, given, resume)
    settings, stored = ranks.on_first(settings_for, run, given, resume)
    if stored and (summary := ranks.on_first(run.read_summary)):
        return summary
    ranks.on_each(check_training, settings, stored.get("ranks", 1) if stored else None)
    device = torch.device(ranks.on_each(check_device, settings.device))
    if slow := slow_products_note(settings.device, settings.weights_dtype, settings.mixed_precision):
        print(slow)
    let_load_take_numbered_cpus()
    if device.type == "cuda" and ranks.are_joined():
        torch.cuda.set_device(ranks.rank_on_node())
    memory, checkpoints, newest = PeakMemory(device), run.path / "checkpoints", None
    with ExitStack() as held:
        if stored:
            held.enter_context(ranks.held_by_first(run.locked()))
            newest = ranks.on_first(newest_checkpoint, checkpoints, has_adapters=bool(settings.lora_rank))
        began = datetime.fromisoformat(stored["began"]) if "began" in stored else ranks.on_first(datetime.now)
        is_older = bool(stored) and stored["format_version"] < 3
        openers: Any = {CHAT: partial(open_chat_task, now=began)}
        openers[LANGUAGE_MODELLING] = partial(open_text_task, is_older=is_older)
        task = ranks.on_each(openers.get(settings.task, open_labelled_task), settings)
        task.is_older = is_older
        ranks.on_each(check_data, task, stored, ranks.on_first(str, task.digest))
        settings = ranks.on_first(with_passes, settings, task, is_resumed=bool(stored))
        transformers.set_seed(settings.seed)
        model, base_digest = ranks.on_each(load_model, task, settings, newest)
        if stored.get("base_digest", base_digest) != base_digest:
            raise InputError(f"Cannot resume: the weights of {settings.model_name} have changed. Restore them.")

        if not stored:  # bad input leaves no folder behind
            held.enter_context(ranks.held_by_first(run.locked()))
            ranks.on_first(run.check_unused)
        # Trainer writes beside the checkpoints, so that a save that is cut short never stands among them.
        staging = held.enter_context(ranks.held_by_first(storage.staging(checkpoints)))
        trainer = ranks.on_each(build_trainer, model, task, settings, staging)
        trainer.add_callback(Publisher(checkpoints, newest))
        # It draws a random number, so a run that starts again validates again, to repeat its dropout.
        initial = None if newest else validate(trainer, task)
        if not stored:
            stored = {"settings": asdict(settings), "versions": installed_versions(), "began": began.isoformat()}
            stored |= {"data_digest": task.digest, "base_digest": base_digest, "ranks": ranks.count()}
            stored |= {"initial_validation": initial, "sample": sample_reply(model, task, "before")}
            ranks.on_first(run.write_settings, stored)
        trainer.add_callback(watcher := Watcher(run, task, settings, stored))
        return ranks.on_first(run.write_summary, train(trainer, watcher, memory, newest))


def settings_for(run: RunFolder, flags: dict[str, Any], resume: bool) -> tuple[Settings, dict[str, Any]]:
    """The settings, and the content of settings.json if the run has begun."""
    given = with_absolute_paths(with_preset(flags, "finetune"))
    if not run.is_resumed(resume, given.keys() - set(FREE_ON_RESUME)):
        settings = Settings(**with_detected_task(given))
        return replace(settings, device=check_device(settings.device), model=settings.model_name), {}
    with run.stored_settings() as stored:
        settings = Settings(**stored["settings"])
    # A setting that the preset has gained since the run began is no contradiction.
    given = {name: value for name, value in given.items() if name in flags or name in stored["settings"]}
    if (settings.task, given.get("task")) == (CHAT, LANGUAGE_MODELLING):  # the data was found to be chats
        del given["task"]
    settings = resumed_settings(settings, given, FREE_ON_RESUME)
    if stored["format_version"] < 3 and settings.data:
        settings = replace(settings, ignore_fields=("*",), skip_invalid=settings.task == CHAT)  # as it began
    return settings, stored


def check_data(task: Task, stored: dict[str, Any], first_digest: str) -> None:
    if task.digest != first_digest:
        raise InputError("the data or the tokenizer differs from rank 0's. Give every node the same files.")
    if stored and stored.get("data_digest") != task.digest:
        if not task.is_older:
            raise InputError("Cannot resume: the data or the tokenizer has changed since the run began. Restore it.")
        print("Note: the examples are not those that the run began with. The data has changed, or this release reads")
        print("more of it. The run goes on with them, and may have trained on some that it now validates on.")


def train(trainer: Any, watcher: Watcher, memory: PeakMemory, newest: Path | None) -> Summary:
    """From the newest checkpoint to the end. Then it writes the model."""
    model, run, task, settings, stored = trainer.model, watcher.run, watcher.task, watcher.settings, watcher.stored
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    if ranks.are_joined():  # after a validation accelerate would leave out DDP, and each rank would train alone
        vars(model).pop("_is_accelerate_prepared", None)
    memory.reset()
    with deferred_stop() as watcher.stop:
        with suppress(NoStepsLeft):
            trainer.train(resume_from_checkpoint=str(newest) if newest else None)
        peak_memory = ranks.largest(memory.read())
        ranks.on_first(lambda: plot_loss(run.read_metrics(), "step", "eval_loss", run.path.name, run.path / "loss.png"))
        if trainer.state.global_step < trainer.state.max_steps:  # or there may be no checkpoint to go on from
            watcher.stop.raise_if_set()
        validation = {} if watcher.diverged else watcher.latest or validate(trainer, task)
        is_sound = not watcher.diverged and None not in validation.values() and math.isfinite(validation["loss"])
        sample = stored.get("sample", {}) | (sample_reply(model, task, "after") if is_sound else {})
        if is_sound:
            ranks.on_first(save_result, model, task, settings, run.path)
    norms = [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]
    name, options = optimizer_options(settings)
    return {
        "status": "finished" if is_sound else "diverged",
        "optimizer": name,
        "options": options,
        "trained_parameters": trained,
        "steps": trainer.state.global_step,
        "skipped_steps": sum(not math.isfinite(norm) for norm in norms),
        "score": task.score,
        "initial_validation": stored["initial_validation"],
        "validation": validation,
        "best": watcher.best(trainer.state),
        "sample": sample,
        "optimizer_state_bytes": watcher.state_bytes,
        "peak_memory_bytes": peak_memory,
        "seconds_per_step": watcher.seconds / watcher.steps if watcher.steps else None,
    }


def validate(trainer: Any, task: Task) -> dict[str, Any]:
    return scores_in(trainer.predict(task.validation, metric_key_prefix="eval").metrics, task)  # which logs nothing


if __name__ == "__main__":
    sys.exit(main())
