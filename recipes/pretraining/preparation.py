"""From what the user asked for to a locked run folder and its tokens. Every check comes before any long work."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from common import ranks, storage
from common.errors import InputError, explained
from common.flags import resumed_settings
from common.precision import check_device
from common.run_folder import SETTINGS_VERSION, RunFolder, Summary, installed_versions
from common.settings import with_absolute_paths
from corpus.sources import Source, open_source
from corpus.token_cache import Corpus, tokenize_once
from corpus.tokenization import adds_space, load_tokenizer

from .model import build_skeleton, model_config
from .optimizers import build_optimizer, check_savings, resolve_options, settings_of
from .parallel import check_parallel
from .settings import FREE_ON_RESUME, RunPlan, Settings

_SMALL_MODEL = 20_000_000  # parameters, below which a core for each run is faster than all cores for one at a time


def ended_runs(run: RunFolder, given: dict[str, Any]) -> list[Summary]:
    """The summaries if nothing is left to train, which needs neither the tokens nor the device."""
    if not (run.is_started() and (summary := run.read_summary())):
        return []
    _stored_plan(run, with_absolute_paths(given))  # other settings are still refused
    runs = summary.get("runs", [summary])
    kept = (each["status"] != "failed" and (run.path / each.get("folder", "")).exists() for each in runs)
    return runs if all(kept) else []


@contextmanager
def open_on_all_ranks(run: RunFolder, given: dict[str, Any], resume: bool) -> Iterator[tuple[RunPlan, Corpus]]:
    """Rank 0 prepares the run, and the others check that their machine can take part."""
    with ranks.held_by_first(open_run(run, given, resume)) as (plan, corpus):
        ranks.on_each(check_device, plan.settings.device)
        if cache_dir := with_absolute_paths(given).get("cache_dir"):
            plan = replace(plan, settings=replace(plan.settings, cache_dir=cache_dir))
        yield plan, ranks.on_each(lambda: _tokens_on_this_node(plan) if ranks.rank() else corpus)


@contextmanager
def open_run(run: RunFolder, given: dict[str, Any], resume: bool) -> Iterator[tuple[RunPlan, Corpus]]:
    """Start a run with the `given` settings, or reopen it, and hold its folder."""
    given = with_absolute_paths(given)
    if run.is_resumed(resume, given.keys() - set(FREE_ON_RESUME)):
        with run.locked():
            yield _reopen(run, given)
        return

    (plan, source, tokenizer), existed = _check(given), run.path.exists()
    with run.locked():
        run.check_unused()
        run.write_settings(asdict(plan))  # before tokenizing, so that a run killed there resumes too
        try:
            opened = _tokenize(run, plan, source, tokenizer)
        except InputError:
            run.discard()
            if not existed:
                with suppress(OSError):
                    run.path.rmdir()
            raise
        yield opened


def _check(given: dict[str, Any]) -> tuple[RunPlan, Source, Any]:
    """Try every setting, and fill in the defaults that depend on the machine and the model."""
    settings = Settings(**given)
    if not settings.optimizer:
        raise InputError("--optimizer needs at least one name.")
    check_savings(settings)
    resolved = [(resolve_options(spec, settings), settings_of(spec, settings)) for spec in settings.optimizer]
    for index, spec in enumerate(settings.optimizer):
        if resolved[index] in resolved[:index]:
            raise InputError(f"--optimizer names {spec} twice with the same options.")
    check_parallel(settings, given)
    device = check_device(settings.device)
    storage.check_writable(settings.cache, "--cache-dir")
    source, tokenizer = _open_text(settings)
    config = model_config(settings, tokenizer)
    with explained(f"Cannot build a model from --model {settings.model}"):
        skeleton = build_skeleton(config)
    for spec in settings.optimizer:
        build_optimizer(spec, settings, build_skeleton(config, settings_of(spec, settings).weights_dtype))

    cores = torch.get_num_threads()
    side_by_side = device == "cpu" and not ranks.are_joined() and skeleton.num_parameters() < _SMALL_MODEL
    jobs = settings.jobs or (max(1, cores // (settings.threads or 1)) if side_by_side else 1)
    threads = settings.threads or max(1, cores // min(jobs, len(settings.optimizer)))
    settings = replace(settings, device=device, vocab_size=config["vocab_size"], jobs=jobs, threads=threads)
    return RunPlan(settings, config, installed_versions()), source, tokenizer


def _open_text(settings: Settings, version: int = SETTINGS_VERSION) -> tuple[Source, Any]:
    # Before version 3 a run's tokenizer was trained without blank lines, and its weights are of no use with another.
    source = open_source(settings.data, settings.data_config, settings.text_field, keeps_blank_lines=version >= 3)
    return source, None if settings.tokenizer is None else load_tokenizer(settings.tokenizer)


def _stored_plan(run: RunFolder, given: dict[str, Any]) -> RunPlan:
    with run.stored_settings() as stored:
        plan = RunPlan(Settings(**stored.pop("settings")), **stored)
    for name in ("data", "model", "tokenizer"):
        # A relative path to something since removed still names the same setting.
        if given.get(name) and os.path.abspath(given[name]) == getattr(plan.settings, name):
            given = {**given, name: getattr(plan.settings, name)}
    return replace(plan, settings=resumed_settings(plan.settings, given, FREE_ON_RESUME))


def _reopen(run: RunFolder, given: dict[str, Any]) -> tuple[RunPlan, Corpus]:
    plan = _stored_plan(run, given)
    check_parallel(plan.settings, given)
    check_device(plan.settings.device)
    for name, version in installed_versions().items():
        if plan.versions.get(name) != version:
            print(f"Note: the run began with {name} {plan.versions.get(name)}, and this is {version}.")
    corpus = _cached_tokens(plan)
    return (plan, corpus) if corpus else _tokenize(run, plan, *_open_text(plan.settings, plan.format_version))


def _tokens_on_this_node(plan: RunPlan) -> Corpus:
    """Rank 0's tokens. A node that does not share its cache makes its own copy, once for all its ranks."""
    remedy = "Put --cache-dir on a file system that all nodes share, or give this node the same data."
    try:
        corpus = _cached_tokens(plan) or _tokens(plan, *_open_text(plan.settings, plan.format_version))
    except InputError as error:
        raise InputError(f"{error} {remedy}") from error
    if plan.tokens and plan.tokens["digest"] != corpus.digest:
        raise InputError(f"this node's data gives other tokens than rank 0's. {remedy}")
    return corpus


def _cached_tokens(plan: RunPlan) -> Corpus | None:
    if not (plan.tokens and (cached := plan.settings.cache / plan.tokens["cache_entry"]).exists()):
        return None
    return corpus if (corpus := Corpus.load(cached)).digest == plan.tokens["digest"] else None


def _tokens(plan: RunPlan, source: Source, tokenizer: Any) -> Corpus:
    settings, needed = plan.settings, plan.settings.steps * plan.settings.tokens_per_step
    limits = {"train": needed + 1, "validation": max(settings.eval_tokens, settings.seq_len) + 1}
    return tokenize_once(source, tokenizer, plan.model_config["vocab_size"], limits, settings.cache)


def _tokenize(run: RunFolder, plan: RunPlan, source: Source, tokenizer: Any) -> tuple[RunPlan, Corpus]:
    print(f"Data: {source.description}", flush=True)
    settings, corpus = plan.settings, _tokens(plan, source, tokenizer)
    if plan.tokens and plan.tokens["digest"] != corpus.digest:
        if plan.format_version >= 3 or tokenizer is None or not adds_space(tokenizer):
            problem = f"Cannot resume: {source.name} or the tokenizer has changed since the run began"
            raise InputError(f"{problem}. Restore it, or point --cache-dir at the cache that holds the run's tokens.")
        print("Note: the tokens are not those that the run began with. The data has changed, or this release adds no")
        print("space within a document. The run goes on with them.")
    train, validation = corpus.counts["train"], corpus.counts["validation"]
    if train <= settings.tokens_per_step:
        problem = f"it gives {train:,} training tokens, and one step needs {settings.tokens_per_step + 1:,}"
        raise InputError(f"Too little text in {source.name}: {problem}. Add text, or lower --batch-size or --seq-len.")
    if validation < 2:
        raise InputError(f"Too little text in {source.name} to validate on. Add text, or a validation file beside it.")
    needed = settings.steps * settings.tokens_per_step
    passes = f" The run goes through them {needed / train:.1f} times." if needed > train else ""
    print(f"Tokens: {train:,} for training and {validation:,} for validation.{passes}", flush=True)

    tokens = {"cache_entry": corpus.folder.name, "digest": corpus.digest}
    with run.stored_settings() as stored:  # not `plan`, whose changes on a resume hold for this command alone
        run.write_settings(stored | {"tokens": tokens})
    return replace(plan, tokens=tokens), corpus
