"""One step of some parameters: count it, and hand the jobs to the backends, between the refreshes that are due."""

import functools

import torch

from frugal_opt import sharding
from frugal_opt.backends import replicas
from frugal_opt.stepping import boost, counting, dispatch, orthogonal
from frugal_opt.stepping.context import StepContext
from frugal_opt.stepping.job_cache import PackedJobs
from frugal_opt.stepping.refresher import Refresher


def step(context: StepContext, jobs: PackedJobs, refresher: Refresher) -> None:
    context = context.select(jobs.moving)
    context.grads = [param.grad if jobs.has_plain_grads else sharding.local_grad(param) for param in jobs.params]  # type: ignore[misc]
    to_measure, to_refresh = refresher.before_step(context, jobs.guarded, jobs.low_rank)
    context.scalars = counting.count_step(context)
    for at in jobs.boosted:
        context.scalars[at] = boost.boosted(context.entries[at], context.scalars[at])
    for at in jobs.noisy:  # each micro-step has noise of its own
        context.noise_keys[at] = context.entries[at].random_key(-context.micro_steps[at].earlier) >> 32

    for backend, places, repeat in jobs.repeaters:
        inputs = context.select(places).inputs
        backend.attempt(functools.partial(repeat, inputs), instead=functools.partial(_step_uncached, context, places))
    if jobs.uncached:
        _step_uncached(context, jobs.uncached)
    if to_measure or to_refresh:
        refresher.after_step(context, to_measure, to_refresh)
    torch.autograd.graph.increment_version(jobs.params)
    replicas.confirm()


def _step_uncached(context: StepContext, places: list[int]) -> None:
    """For jobs that have to be made anew in each step."""
    context.clip_now(places)  # where a kernel has failed
    context = context.select(places)
    entries, budget = context.entries, dispatch.budget_for(context.entries)
    dispatch.run(
        ((entry, context.job(at)) for at, entry in enumerate(entries) if not entry.plan.rule.orthogonal), budget
    )
    if places := [at for at, entry in enumerate(entries) if entry.plan.rule.orthogonal]:
        orthogonal.step(context.select(places), budget)
