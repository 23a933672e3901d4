"""Fine-tune a pretrained Hugging Face model through Trainer.

    python recipes/finetune.py --task cola
    python recipes/finetune.py --data reviews.csv --text-column review --label-column stars --out runs/reviews
    python recipes/finetune.py --task causal-lm --data my_text/ --steps 500 --batch-size 8
    python recipes/finetune.py --preset 7b-24gb --model MY_7B_MODEL --data my_text/
    python recipes/finetune.py --resume --out runs/reviews

docs/finetuning.md is the manual.
"""

import math
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from frugal_opt.text import format_bytes

sys.path.insert(0, str(Path(__file__).resolve().parent))  # finds the two packages when this file is imported, too

from finetuning.checkpoints import Publisher, newest_checkpoint, staging_folder
from finetuning.models import with_adapters
from finetuning.settings import FREE_ON_RESUME, Settings
from finetuning.tasks import Task, open_task
from finetuning.training import NoStepsLeft, Watcher, build_trainer, check_optimizer, optimizer_options
from pretraining import storage
from pretraining.cpu_precision import slow_products_note
from pretraining.errors import InputError
from pretraining.flags import parse_flags, resumed_settings, with_preset
from pretraining.memory import PeakMemory
from pretraining.preparation import check_device
from pretraining.run_folder import RunFolder, choose_folder, installed_versions, stopped, unused_folder
from pretraining.settings import with_absolute_paths
from pretraining.signals import deferred_stop
from pretraining.summary import Summary, perplexity

FORMAT_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    """The command line. Returns 0, 1 if the run diverged, 2 for bad input, or 128 plus a signal's number."""
    out = None
    try:
        given = parse_flags(Settings, argv, __doc__)
        resume = given.pop("resume", False)
        out = choose_folder(given.pop("out", None), resume, unused_folder())
        summary = finetune(out, resume=resume, **given)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        return stopped(interruption, out)
    if summary["status"] == "diverged":
        print(f"The loss or a score was not finite after step {summary['steps']}. Lower --lr. The log is in {out}")
        return 1
    scores = ", ".join(f"{name} {value:.4f}" for name, value in summary["validation"].items())
    state, peak = (format_bytes(summary[key]) for key in ("optimizer_state_bytes", "peak_memory_bytes"))
    print(f"\nValidation: {scores}\nOptimizer state {state}, peak memory {peak}\nResults are in {out}")
    if summary["validation"]["loss"] > 2 * (before := summary["initial_validation"]["loss"] or math.inf):
        print(f"Note: the validation loss has more than doubled from {before:.4f}. Lower --lr, or train for less long.")
    return 0


def finetune(out: str | Path, *, resume: bool = False, **given: Any) -> Summary:
    """Train in the folder `out` and return the summary. The keywords are the flags."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("This recipe trains on one device. For several, see docs/distributed.md.")
    run = RunFolder(Path(out).expanduser().absolute())
    settings, stored = settings_for(run, with_absolute_paths(with_preset(given, "finetune")), resume)
    if stored and (summary := run.read_summary()):
        return summary
    check_optimizer(settings)
    if slow := slow_products_note(settings.device, settings.weights_dtype, settings.mixed_precision):
        print(slow)
    memory = PeakMemory(torch.device(check_device(str(settings.device))))
    checkpoints = run.path / "checkpoints"
    with ExitStack() as held:
        newest = None
        if stored:  # a damaged checkpoint shows before any weights are loaded
            held.enter_context(run.locked())
            newest = newest_checkpoint(checkpoints, has_adapters=bool(settings.lora_rank))
        transformers.set_seed(settings.seed)
        task = open_task(settings)
        if stored and stored["data_digest"] != task.digest:
            raise InputError("Cannot resume: the data or the tokenizer has changed since the run began. Restore it.")
        if settings.lora_rank:
            task.model = with_adapters(task.model, settings)

        if not stored:  # bad input leaves no folder behind
            held.enter_context(run.locked())
            run.check_unused()
        trainer = build_trainer(task, settings, held.enter_context(staging_folder(checkpoints)))
        trainer.add_callback(Publisher(checkpoints, newest))
        if not stored:
            stored = {"settings": asdict(settings), "versions": installed_versions(), "data_digest": task.digest}
            stored["initial_validation"] = validate(trainer, task)
            storage.write_json(run.path / "settings.json", stored, FORMAT_VERSION)
        summary = train(trainer, task, settings, run, memory, newest)
        summary["initial_validation"] = stored["initial_validation"]
        run.write_summary(summary)
    return run.read_summary() or summary


def settings_for(run: RunFolder, given: dict[str, Any], resume: bool) -> tuple[Settings, dict[str, Any]]:
    """The settings, and the content of settings.json if the run has begun."""
    if resume and run.is_started():
        path = run.path / "settings.json"
        stored = storage.read_json(path, FORMAT_VERSION)
        if "data_digest" not in stored:
            raise InputError(f"{path} does not hold the settings of a fine-tuning run.")
        return resumed_settings(Settings(**stored["settings"]), given, FREE_ON_RESUME), stored
    if resume:
        run.check_can_start(given.keys() - set(FREE_ON_RESUME))
    run.check_unused()
    settings = Settings(**given)
    device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return replace(settings, device=device, model=settings.model_name), {}


def train(
    trainer: Any, task: Task, settings: Settings, run: RunFolder, memory: PeakMemory, newest: Path | None
) -> Summary:
    """From the newest checkpoint to the end. Then it validates, and writes the model."""
    trained = sum(param.numel() for param in task.model.parameters() if param.requires_grad)
    memory.reset()
    with deferred_stop() as stop:
        watcher = Watcher(stop)
        trainer.add_callback(watcher)
        with suppress(NoStepsLeft):
            trainer.train(resume_from_checkpoint=str(newest) if newest else None)
        storage.write_text(run.path / "metrics.jsonl", "".join(map(storage.to_json, trainer.state.log_history)))
        stop.raise_if_set()
    peak_memory = memory.read()

    validation = {} if watcher.diverged else validate(trainer, task)
    diverged = watcher.diverged or None in validation.values() or not math.isfinite(validation["loss"])
    if not diverged:
        model = task.model.merge_and_unload() if settings.lora_rank else task.model
        if task.use_cache is not None:
            model.config.use_cache = task.use_cache
        with storage.atomic(run.path / "model") as partial:
            model.save_pretrained(partial)
            task.tokenizer.save_pretrained(partial)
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


def validate(trainer: Any, task: Task) -> dict[str, Any]:
    result = trainer.predict(task.validation, metric_key_prefix="eval").metrics  # `evaluate` would add to the log
    scores = {key.removeprefix("eval_"): value for key, value in result.items()}
    scores = {name: value for name, value in scores.items() if not name.endswith(("time", "_per_second"))}
    return scores | ({"perplexity": perplexity(scores["loss"])} if task.score == "perplexity" else {})


if __name__ == "__main__":
    sys.exit(main())
