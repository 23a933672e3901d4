"""The pre-training settings again, against torch's Muon with two-rate AdamW on embedding, head and vectors."""

from dataclasses import replace

from benchmarks.proving.studies import Contender, Match, Matches, by_label, played, pretraining
from benchmarks.sweeps.runs import Results, Run
from benchmarks.sweeps.search import Study, descend, rate, step_of


def _against_muon(results: Results, match: Match) -> Study[Match]:
    """Muon's rate is searched, and embedding and head keep tuned AdamW's. The contender gets Muon's rate alone."""

    def muon(adamw: Run, step: int) -> Run:
        return replace(adamw, optimizer="Muon", lr=rate(step), options={"ends_lr": adamw.lr} | adamw.options)

    first = match.baseline[0]
    (best,) = yield from descend(results, lambda step: muon(first, step), step_of(match.contender[0].lr) + 1)
    ours = [replace(run, lr=rate(best)) for run in match.contender]
    return (yield from played([muon(run, best) for run in match.baseline], ours))


def beside_muon(results: Results, contender: Contender) -> Study[Matches]:
    matches = yield from pretraining(results, contender)
    return (yield from by_label(results, {label: _against_muon(results, each) for label, each in matches.items()}))
