"""Watches a run: its log, its validations, its best model, a sample reply, and when it must stop."""

import math
import time
from typing import Any

import torch
import transformers

import frugal_opt
from common import ranks, storage
from common.language_models import perplexity
from common.run_folder import RunFolder, is_due
from common.signals import StopRequest

from .models import save_model
from .settings import Settings
from .task import Task

Scores = dict[str, Any]

_VALIDATIONS, _REPLY_TOKENS = 5, 48
_STEPS_A_LINE, _SECONDS_A_LINE = 10, 30


def scores_in(logged: dict[str, Any], task: Task) -> Scores:
    scores = {key[5:]: value for key, value in logged.items() if key.startswith("eval_")}
    scores = {name: value for name, value in scores.items() if not name.endswith(("time", "_per_second"))}
    return scores | ({"perplexity": perplexity(scores["loss"])} if task.score == "perplexity" else {})


def shown(scores: Scores) -> str:
    return ", ".join(f"{name} {math.nan if value is None else value:.4f}" for name, value in scores.items())


def sample_reply(model: Any, task: Task, when: str) -> dict[str, str]:
    """A held-out prompt, and how the model's likeliest reply to it begins. Empty but for chats."""
    if task.end_id is None:
        return {}
    row = min(task.validation, key=lambda row: len(row["labels"]))
    prompt = row["input_ids"][: int((row["labels"] >= 0).nonzero()[0])].long()
    ids, most = prompt[None].to(model.device), min(_REPLY_TOKENS, task.limit - len(prompt))
    options = {"do_sample": False, "use_cache": True, "max_new_tokens": most, "pad_token_id": task.end_id}
    reply = model.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :]
    return {"prompt": task.tokenizer.decode(prompt.tolist())[-300:], when: task.tokenizer.decode(reply.tolist())}


class NoStepsLeft(Exception):
    """Resumed after its last step, Trainer would take one more, and a callback cannot ask it not to."""


class Watcher(transformers.TrainerCallback):
    """It also says when Trainer logs, validates and saves, since a resumed Trainer keeps its checkpoint's periods."""

    def __init__(self, run: RunFolder, task: Task, settings: Settings, stored: dict[str, Any]) -> None:
        self.run, self.task, self.settings, self.stored, self.stop = run, task, settings, stored, StopRequest()
        self.state_bytes, self.steps, self.seconds, self._step_began, self._printed = 0, 0, 0.0, 0.0, time.monotonic()
        self.diverged, self.latest, self.keeps_best = False, Scores(), settings.eval_every != 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Resumed within an epoch on several ranks, Trainer cannot reach the sampler, and would shuffle as in the first.
        kwargs["train_dataloader"].set_epoch(int(state.epoch or 0))
        self.state_bytes = frugal_opt.state_bytes(kwargs["optimizer"])
        first = {"step": 0} | {f"eval_{name}": value for name, value in self.stored["initial_validation"].items()}
        log = "".join(map(storage.to_json, [first, *state.log_history]))
        ranks.on_first(storage.write_text, self.run.path / "metrics.jsonl", log)
        verb = "Resuming" if state.global_step else "Starting"
        print(f"{verb} at step {state.global_step:,} of {state.max_steps:,}", flush=True)
        if state.global_step >= state.max_steps:
            raise NoStepsLeft

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._step_began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps, self.seconds = self.steps + 1, self.seconds + time.perf_counter() - self._step_began
        self.state_bytes = max(self.state_bytes, frugal_opt.state_bytes(kwargs["optimizer"]))
        step, last, every = state.global_step, state.max_steps, self.settings.eval_every
        control.should_evaluate = is_due(step, math.ceil(last / _VALIDATIONS) if every is None else every, last)
        control.should_log, every = True, self.settings.checkpoint_every
        control.should_save = every > 0 and is_due(step, every, last)
        if self.stop.is_set():
            control.should_save = control.should_training_stop = True
        # The loss lags the weights by a step. A sum in 16 bits would overflow.
        sums = (param.detach().sum(dtype=torch.float32) for param in kwargs["model"].parameters())
        if control.should_save and not all(each.isfinite() for each in sums):
            self._diverge(control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs, step = kwargs["logs"], f"Step {state.global_step:,} of {state.max_steps:,}"
        ranks.on_first(self.run.log_metrics, state.log_history[-1])
        is_time = state.global_step % _STEPS_A_LINE == 0 or time.monotonic() > self._printed + _SECONDS_A_LINE
        if "loss" in logs and (is_time or control.should_evaluate):
            names = {"loss": "loss", "grad_norm": "gradient norm", "learning_rate": "rate", "epoch": "epoch"}
            values = ", ".join(f"{words} {logs[key]:.4g}" for key, words in names.items() if key in logs)
            print(f"{step}: {values}, {self.seconds / self.steps:.3g} s a step", flush=True)
            self._printed = time.monotonic()
        if not math.isfinite(logs.get("loss", logs.get("eval_loss", 0.0))):
            self._diverge(control)
        elif "eval_loss" in logs:
            self.latest = scores_in(logs, self.task)
            print(f"{step}: validation {shown(self.latest)}", flush=True)
            if self.best(state).get("step") == state.global_step:
                ranks.on_first(save_model, kwargs["model"], self.task, self.settings, self.run.path / "best", True)

    def best(self, state: Any) -> dict[str, Any]:
        """The step and the scores of the best validation so far: by the task's score, and then by the loss."""
        rows = [row for row in state.log_history if math.isfinite(row.get("eval_loss", math.nan))]
        row = min(rows, key=lambda row: (-row.get(f"eval_{self.task.score}", 0), row["eval_loss"]), default=None)
        return {"step": row["step"], "validation": scores_in(row, self.task)} if row and self.keeps_best else {}

    def _diverge(self, control: Any) -> None:
        self.diverged = control.should_training_stop = True
        control.should_save = control.should_evaluate = False  # it would replace the last sound checkpoint
