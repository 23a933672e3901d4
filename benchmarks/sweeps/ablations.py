"""What each of LeanAdamW's defaults is worth in pre-training, and what each further saving of memory costs."""

from dataclasses import replace
from typing import Any

from benchmarks.sweeps.runs import Results, Run, Setting
from benchmarks.sweeps.search import Study, all_of
from benchmarks.sweeps.studies import SMALLEST, lean
from frugal_opt.optimizer.versions import FIRST_RULE

SMALL = Setting(width=64, mlp=172, heads=2, layers=2, vocabulary=512, steps=3200, batch_size=16, mixed_precision="no")
_DEFAULTS = lean(replace(SMALL, steps=800), 0.009)

# These are tried on the small jobs too.
SAFEGUARDS: dict[str, dict[str, Any]] = {
    "The defaults": {},
    '`side="short"`': {"side": "short"},
    "`nesterov=False`": {"nesterov": False},
    "`column_guard=False`": {"column_guard": False},
    "`subset_guard=False`": {"subset_guard": False},
    "`max_step=None`": {"max_step": None},
    "The rule of format version 1": FIRST_RULE,
}
_CHANGES: dict[str, dict[str, Any]] = SAFEGUARDS | {
    "`embedding_lr_scale=1`": {"embedding_lr_scale": 1.0},
    "`scale=1`": {"scale": 1.0},
    "`rank=0.25`": {"rank": 0.25},
    '`projection="random"`': {"projection": "random"},
    '`projection="power", update_gap=40`': {"projection": "power", "update_gap": 40},
    '`on_refresh="reset"`': {"on_refresh": "reset"},
    "`head_momentum=True`": {"head_momentum": True},
}
_SAVINGS: dict[str, dict[str, Any]] = {
    "None: float32 weights under bfloat16 autocast": {},
    "Stepping in backward": {"step_in_backward": True},
    "That, and bfloat16 weights and state": {"step_in_backward": True, "weights_dtype": "bfloat16"},
}


def _on_two_seeds(first: Run, changes: dict[str, dict[str, Any]]) -> Study[dict[str, list[Run]]]:
    runs = {label: first.with_options(**change) for label, change in changes.items()}
    return all_of({label: [run, replace(run, seed=1)] for label, run in runs.items()})


def ablations(results: Results) -> Study[dict[str, list[Run]]]:
    """One change at a time."""
    return _on_two_seeds(_DEFAULTS, _CHANGES)


def savings(results: Results) -> Study[dict[str, list[Run]]]:
    """At the comparison's best rate."""
    return _on_two_seeds(lean(SMALLEST, 0.003), _SAVINGS)
