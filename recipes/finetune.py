"""Fine-tune a pretrained Hugging Face model through Trainer.

    python recipes/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out runs/chat
    python recipes/finetune.py --task cola
    python recipes/finetune.py --data reviews.csv --text-column review --label-column stars --out runs/reviews
    python recipes/finetune.py --task causal-lm --data my_text/ --steps 500 --batch-size 8
    python recipes/finetune.py --preset 7b-24gb --model MY_7B_MODEL --data my_text/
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
from pathlib import Path
from typing import Any

import torch
import transformers

from frugal_opt.foreign.older_torch import let_load_take_numbered_cpus
from frugal_opt.reports.render.text import format_bytes

sys.path.insert(0, str(Path(__file__).resolve().parent))  # finds the recipes' packages when this file is imported, too

from common import ranks, storage
from common.command_line import run_command
from common.devices import check_device
from common.errors import InputError
from common.flags import resumed_settings, with_preset
from common.memory import PeakMemory
from common.nodes import check_nodes
from common.paths import with_absolute_paths
from common.perplexity import perplexity
from common.precision import slow_products_note
from common.run_folder import RunFolder, Summary, installed_versions
from common.signals import deferred_stop
from finetuning.chat_data import with_detected_task
from finetuning.checkpoints import Publisher, newest_checkpoint
from finetuning.models import freeze, with_adapters
from finetuning.settings import CHAT, FREE_ON_RESUME, LANGUAGE_MODELLING, Settings
from finetuning.tasks import Task, open_task
from finetuning.training import NoStepsLeft, Watcher, build_trainer, check_optimizer, check_ranks, optimizer_options


def main(argv: Sequence[str] | None = None, program: str | None = None) -> int:
    """The command line. Returns 0, 1 if the run diverged, 2 for bad input, or 128 plus a signal's number."""
    with ranks.joined(), redirect_stdout(io.StringIO() if ranks.rank() else sys.stdout):
        return run_command(finetune_and_report, Settings, argv, __doc__, program)


def finetune_and_report(out: Path, **flags: Any) -> int:
    summary = finetune(out, **flags)
    if summary["status"] == "diverged":
        print(f"The loss or a score was not finite after step {summary['steps']}. Lower --lr. The log is in {out}")
        return 1
    print(f"\nBefore training: {shown(summary['initial_validation'])}\nValidation: {shown(summary['validation'])}")
    state, peak = (format_bytes(summary[key]) for key in ("optimizer_state_bytes", "peak_memory_bytes"))
    print(f"Optimizer state {state}, peak memory {peak}\nResults are in {out}")
    if summary["validation"]["loss"] > 2 * (before := summary["initial_validation"]["loss"] or math.inf):
        print(f"Note: the validation loss has more than doubled from {before:.4f}. Lower --lr, or train for less long.")
    return 0


def shown(scores: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {math.nan if value is None else value:.4f}" for name, value in scores.items())


def finetune(out: str | Path, *, resume: bool = False, **given: Any) -> Summary:
    """Train in the folder `out` and return the summary. The keywords are the flags."""
    with ranks.joined():
        return start_or_resume(RunFolder(Path(out).expanduser().absolute()), given, resume)


def start_or_resume(run: RunFolder, given: dict[str, Any], resume: bool) -> Summary:
    """Every rank runs this, and rank 0 writes."""
    check_nodes(run, given, resume)
    settings, stored = ranks.on_first(settings_for, run, given, resume)
    if stored and (summary := ranks.on_first(run.read_summary)):
        return summary
    ranks.on_each(check_optimizer, settings)
    ranks.on_each(check_ranks, settings, stored.get("ranks", 1) if stored else None)
    if slow := slow_products_note(settings.device, settings.weights_dtype, settings.mixed_precision):
        print(slow)
    device = torch.device(ranks.on_each(check_device, settings.device))
    let_load_take_numbered_cpus()
    if device.type == "cuda" and ranks.are_joined():
        torch.cuda.set_device(ranks.rank_on_node())
    memory = PeakMemory(device)
    checkpoints = run.path / "checkpoints"
    with ExitStack() as held:
        newest = None
        if stored:  # a damaged checkpoint shows before any weights are loaded
            held.enter_context(ranks.held_by_first(run.locked()))
            newest = ranks.on_first(newest_checkpoint, checkpoints, has_adapters=bool(settings.lora_rank))
        transformers.set_seed(settings.seed)
        began = datetime.fromisoformat(stored["began"]) if "began" in stored else ranks.on_first(datetime.now)
        task = ranks.on_each(open_task, settings, began)
        ranks.on_each(check_data, task, stored, ranks.on_first(str, task.digest))
        if settings.lora_rank:
            task.model = with_adapters(task.model, settings)
        ranks.on_each(freeze, task.model, settings.freeze)

        if not stored:  # bad input leaves no folder behind
            held.enter_context(ranks.held_by_first(run.locked()))
            ranks.on_first(run.check_unused)
        # Trainer writes beside the checkpoints, so that a save that is cut short never stands among them.
        staging = held.enter_context(ranks.held_by_first(storage.staging(checkpoints)))
        trainer = ranks.on_each(build_trainer, task, settings, staging)
        trainer.add_callback(Publisher(checkpoints, newest))
        if not stored:
            stored = {"settings": asdict(settings), "versions": installed_versions(), "data_digest": task.digest}
            stored |= {
                "began": began.isoformat(),
                "ranks": ranks.count(),
                "initial_validation": validate(trainer, task),
            }
            ranks.on_first(run.write_settings, stored)
        elif newest is None:
            validate(trainer, task)  # it draws a random number, and a run that starts again must repeat its dropout
        summary = train(trainer, task, settings, run, memory, newest)
        return ranks.on_first(run.write_summary, summary | {"initial_validation": stored["initial_validation"]})


def check_data(task: Task, stored: dict[str, Any], first_digest: str) -> None:
    if stored and stored.get("data_digest") != task.digest:
        raise InputError("Cannot resume: the data or the tokenizer has changed since the run began. Restore it.")
    if task.digest != first_digest:
        raise InputError("the data or the tokenizer differs from rank 0's. Give every node the same files.")


def settings_for(run: RunFolder, flags: dict[str, Any], resume: bool) -> tuple[Settings, dict[str, Any]]:
    """The settings, and the content of settings.json if the run has begun."""
    given = with_absolute_paths(with_preset(flags, "finetune"))
    if run.is_resumed(resume, given.keys() - set(FREE_ON_RESUME)):
        with run.stored_settings() as stored:
            settings = Settings(**stored["settings"])
        # A setting that the preset has gained since the run began is no contradiction.
        given = {name: value for name, value in given.items() if name in flags or name in stored["settings"]}
        if (settings.task, given.get("task")) == (CHAT, LANGUAGE_MODELLING):  # the data was found to be chats
            del given["task"]
        settings = resumed_settings(settings, given, FREE_ON_RESUME)
        return settings, stored
    settings = Settings(**with_detected_task(given))
    return replace(settings, device=check_device(settings.device), model=settings.model_name), {}


def train(
    trainer: Any, task: Task, settings: Settings, run: RunFolder, memory: PeakMemory, newest: Path | None
) -> Summary:
    """From the newest checkpoint to the end. Then it validates, and writes the model."""
    trained = sum(param.numel() for param in task.model.parameters() if param.requires_grad)
    if ranks.are_joined():  # after a validation accelerate would leave out DDP, and each rank would train alone
        vars(task.model).pop("_is_accelerate_prepared", None)
    memory.reset()
    with deferred_stop() as stop:
        watcher = Watcher(stop)
        trainer.add_callback(watcher)
        with suppress(NoStepsLeft):
            trainer.train(resume_from_checkpoint=str(newest) if newest else None)
        log = "".join(map(storage.to_json, trainer.state.log_history))
        ranks.on_first(storage.write_text, run.path / "metrics.jsonl", log)
        stop.raise_if_set()
    peak_memory = ranks.largest(memory.read())

    validation = {} if watcher.diverged else validate(trainer, task)
    diverged = watcher.diverged or None in validation.values() or not math.isfinite(validation["loss"])
    if not diverged:
        ranks.on_first(write_model, task, settings, run.path / "model")
    name, options = optimizer_options(settings)
    return {
        "status": "diverged" if diverged else "finished",
        "optimizer": name,
        "options": options,
        "trained_parameters": trained,
        "steps": trainer.state.global_step,
        "score": task.score,
        "validation": validation,
        "optimizer_state_bytes": watcher.state_bytes,
        "peak_memory_bytes": peak_memory,
        "seconds_per_step": watcher.seconds / watcher.steps if watcher.steps else None,
    }


def write_model(task: Task, settings: Settings, folder: Path) -> None:
    model = task.model.merge_and_unload() if settings.lora_rank else task.model
    if task.use_cache is not None:
        model.config.use_cache = task.use_cache
    with storage.atomic(folder) as partial:
        model.save_pretrained(partial)
        task.tokenizer.save_pretrained(partial)


def validate(trainer: Any, task: Task) -> dict[str, Any]:
    result = trainer.predict(task.validation, metric_key_prefix="eval").metrics  # `evaluate` would add to the log
    scores = {key.removeprefix("eval_"): value for key, value in result.items()}
    scores = {name: value for name, value in scores.items() if not name.endswith(("time", "_per_second"))}
    return scores | ({"perplexity": perplexity(scores["loss"])} if task.score == "perplexity" else {})


if __name__ == "__main__":
    sys.exit(main())
