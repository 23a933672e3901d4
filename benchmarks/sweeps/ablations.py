"""The ablations behind LeanAdamW's defaults. Each changes one idea in a run of `Candidate`."""

from dataclasses import replace
from typing import Any

from benchmarks.sweeps.runs import Results, Run, Setting
from benchmarks.sweeps.search import Study, all_of

_FIRST = Run(Setting(), "Candidate", 1.7e-3)
_DAMPED = _FIRST.with_options(subspace=0.5)
_FASTER_ENDS = _DAMPED.with_options(embedding=12.0, vector=4.0)
_HIGHER = Run(Setting(), "Candidate", 3e-3, {"update_gap": 40, "subspace": 0.25})
_PLAIN_POWER = _HIGHER.with_options(subspace=0.4, head_rule="subspace", head_subspace=0.2, embedding=8.0, head=8.0)
# The remainder's rate is 1.4 times as high. The subspaces, embedding and head keep theirs, within 5%.
_LONGER_REMAINDER = replace(_PLAIN_POWER, lr=4.2e-3).with_options(
    subspace=0.3, head_subspace=0.15, embedding=6.0, head=6.0
)
DEFAULTS = _PLAIN_POWER.with_options(inertia=1.0, update_gap=10)

# The run before the change, and the change.
_CHANGES: dict[str, tuple[Run, dict[str, Any]]] = {
    "Subspace at half weight, at a rate of 0.0017": (_FIRST, {"subspace": 0.5}),
    "Subspace at a quarter, at a rate of 0.003": (replace(_HIGHER, options={"update_gap": 40}), {"subspace": 0.25}),
    "Remainder at twice the weight": (_FIRST, {"remainder": 2.0}),
    "Remainder at three quarters": (_PLAIN_POWER, {"remainder": 0.75}),
    "Remainder damped along the momentum's columns too": (_PLAIN_POWER, {"other_side": 0.2}),
    "The same, with the remainder at 1.4 x the rate": (_LONGER_REMAINDER, {"other_side": 0.2}),
    "Rank 1/32, from 1/16": (_DAMPED, {"rank": 0.03}),
    "Rank 1/4": (_DAMPED, {"rank": 0.25}),
    "SVD, from a power iteration": (_DAMPED, {"projection": "svd"}),
    "A random subspace": (_DAMPED, {"projection": "random"}),
    "The basis on the inputs, from the short side": (_PLAIN_POWER, {"side": "input"}),
    "A second moment for each output, from the long side": (_PLAIN_POWER, {"shared_by": "output"}),
    "Gap 1, from 10": (_FASTER_ENDS, {"update_gap": 1}),
    "Gap 40": (_DAMPED, {"update_gap": 40}),
    "Tracking every 10 steps, from a power iteration every 40": (_PLAIN_POWER, {"inertia": 1.0, "update_gap": 10}),
    "Momentum reset at a refresh, from carried": (_DAMPED, {"on_refresh": "reset"}),
    "Momentum kept as it is": (_DAMPED, {"on_refresh": "keep"}),
    "Nesterov's momentum": (_DAMPED, {"fresh": 0.3}),
    "beta1 0.8, from 0.9": (_PLAIN_POWER, {"beta1": 0.8}),
    "beta1 0.95": (_PLAIN_POWER, {"beta1": 0.95}),
    "beta2 0.95 for the matrices, from 0.999": (_PLAIN_POWER, {"matrix_beta2": 0.95}),
    "beta2 0.95 for embedding and head": (_PLAIN_POWER, {"token_beta2": 0.95}),
    "A lower rate for matrices with many inputs": (_DAMPED, {"fan_in_power": 1.0}),
    "Embedding and head at 2 x, from 3 x": (_HIGHER, {"embedding": 2.0, "head": 2.0}),
    "Embedding and head at 8 x, from 3 x": (
        _HIGHER.with_options(subspace=0.5, head_rule="subspace", head_subspace=0.25),
        {"embedding": 8.0, "head": 8.0},
    ),
    "A subspace for the head": (_HIGHER, {"head_rule": "subspace"}),
    "The head's subspace at full `scale`, from half": (_PLAIN_POWER, {"head_subspace": 0.4}),
    "A subspace for the embedding too": (_HIGHER.with_options(head_rule="subspace"), {"embedding_rule": "subspace"}),
    "Full momentum on the head (`head_momentum`)": (_PLAIN_POWER, {"head_rule": "momentum"}),
    "Adam on the embedding": (_FASTER_ENDS, {"embedding_rule": "adam"}),
    "Vectors at 3 x": (_PLAIN_POWER, {"vector": 3.0}),
    "SCALE's head: momentum, then each token normalised": (_FASTER_ENDS, {"head_rule": "scale"}),
    "SCALE: that head, and no state for the matrices": (_FIRST, {"scaling": "instant", "head_rule": "scale"}),
    "RACS: second moments for rows and columns": (_FIRST, {"scaling": "rows_and_columns"}),
    "Muon inside the subspace, with the remainder normalised alone": (
        _FASTER_ENDS.with_options(second_moment="remainder", matrix=0.6),
        {"inside": "orthogonal"},
    ),
    "Dion: each direction of the subspace normalised": (_DAMPED, {"inside": "unit"}),
}


def ablations(results: Results) -> Study[dict[str, tuple[Run, Run]]]:
    """The ideas tried for LeanAdamW."""
    return all_of({label: (run, run.with_options(**change)) for label, (run, change) in _CHANGES.items()})
