"""Says how far a run has come, also in a log file, where there is no progress bar."""

from typing import Any

import transformers


class Progress(transformers.TrainerCallback):
    """It stands in for Trainer's PrinterCallback, whose lines have no step and wait in the output's buffer."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        verb = "Resuming" if state.global_step else "Starting"
        print(f"{verb} at step {state.global_step:,} of {state.max_steps:,}", flush=True)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.disable_tqdm and "loss" in (logs := kwargs["logs"]):
            shown = {"loss": "loss", "grad_norm": "gradient norm", "learning_rate": "rate", "epoch": "epoch"}
            values = ", ".join(f"{words} {logs[key]:.4g}" for key, words in shown.items() if key in logs)
            print(f"Step {state.global_step:,} of {state.max_steps:,}: {values}", flush=True)
