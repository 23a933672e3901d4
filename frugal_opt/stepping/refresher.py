"""Decides which subspaces are chosen anew, and how."""

from frugal_opt.stepping import batched_refresh, counters, dispatch, refresh
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.entry import ParamEntry


class Refresher:
    """A refresh in a batch does not wait to learn whether its gradient was of use. The next step reads that."""

    def __init__(self) -> None:
        self._unconfirmed: dict[int, batched_refresh.Outcome] = {}  # by a parameter's id

    def refresh(self, context: StepContext, places: list[int]) -> None:
        """Ages the subspaces of the entries at these places, and renews those that are due."""
        entries, micro_steps = context.entries, context.micro_steps
        if self._unconfirmed:
            self.confirm([entries[at] for at in places if not micro_steps[at].earlier])
        together: list[int] = []
        alone: list[int] = []
        for at in places:
            if micro_steps[at].earlier:
                continue
            entry = entries[at]
            age = entry.prepared.subspace_age
            steps, gap = age.value // 1, entry.options.step.update_gap
            if 0 < steps < gap:
                age.value = steps + 1
                continue
            if not steps and not entry.prepared.moment_step.value and "subset_sq" in entry.plan.tensors:
                entry.prepared.step.value = 0  # with no subspace yet, v is as new as the moments
            is_routine = steps == gap and batched_refresh.can_take(entry)
            (together if is_routine else alone).append(at)
        if together or alone:
            context.clip_now(together + alone)
            due, budget = [*zip(entries, context.grads, strict=True)], dispatch.budget_for(entries)
            self._unconfirmed |= batched_refresh.refresh([due[at] for at in together], budget)
            if alone:
                refresh.refresh([due[at] for at in alone], budget)

    def confirm(self, entries: list[ParamEntry]) -> None:
        """Takes back the count of a refresh that came to nothing, so that the next step makes up for it."""
        for entry in entries if self._unconfirmed else ():
            outcome = self._unconfirmed.pop(id(entry.param), None)
            if outcome and not outcome.is_done and entry.state.get("subspace_age") == 1:
                counters.write(entry.state, "subspace_age", entry.options.step.update_gap + 1)
