"""From what the user asked for to a locked run folder and its tokens. Every check comes before any long work."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from common import ranks, storage
from common.devices import check_device
from common.errors import InputError, explained
from common.flags import resumed_settings
from common.paths import with_absolute_paths
from common.run_folder import SETTINGS_VERSION, RunFolder, installed_versions
from corpus.sources import Source, open_source
from corpus.token_cache import Corpus, tokenize_once
from corpus.tokenization import load_tokenizer

from .model import build_skeleton, model_config
from .optimizers import build_optimizer, resolve_options
from .parallel import check_parallel
from .plan import RunPlan
from .savings import check_savings, settings_of
from .settings import FREE_ON_RESUME, Settings

# Below this many parameters, one core for each run is faster than all cores for one run after another.
_SMALL_MODEL = 20_000_000


@contextmanager
def open_run(run: RunFolder, given: dict[str, Any], resume: bool) -> Iterator[tuple[RunPlan, Corpus]]:
    """Start a run with the `given` settings, or reopen it, and hold its folder."""
    given = with_absolute_paths(given)
    if run.is_resumed(resume, given.keys() - set(FREE_ON_RESUME)):
        with run.locked():
            yield _reopen(run, given)
        return

    plan, source, tokenizer = _check(given)
    existed = run.path.exists()
    with run.locked():
        run.check_unused()
        # Stored before tokenizing, so that a run killed there resumes too.
        run.write_settings(asdict(plan))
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


def _reopen(run: RunFolder, given: dict[str, Any]) -> tuple[RunPlan, Corpus]:
    plan = RunPlan.read(run)
    for name in ("data", "model", "tokenizer"):
        # A relative path to something since removed still names the same setting.
        if given.get(name) and os.path.abspath(given[name]) == getattr(plan.settings, name):
            given = {**given, name: getattr(plan.settings, name)}
    plan = replace(plan, settings=resumed_settings(plan.settings, given, FREE_ON_RESUME))
    check_parallel(plan.settings, given)
    check_device(plan.settings.device)
    for name, version in installed_versions().items():
        if plan.versions.get(name) != version:
            print(f"Note: the run began with {name} {plan.versions.get(name)}, and this is {version}.")
    if corpus := _cached_tokens(plan):
        return plan, corpus
    return _tokenize(run, plan, *_open_text(plan.settings, plan.format_version))


def tokens_on_this_node(plan: RunPlan) -> Corpus:
    """Rank 0's tokens. A node that does not share its cache makes its own copy, once for all its ranks."""
    if corpus := _cached_tokens(plan):
        return corpus
    remedy = "Put --cache-dir on a file system that all nodes share, or give this node the same data."
    try:
        corpus = _tokens(plan, *_open_text(plan.settings, plan.format_version))
    except InputError as error:
        raise InputError(f"{error} {remedy}") from error
    if plan.tokens and plan.tokens["digest"] != corpus.digest:
        raise InputError(f"this node's data gives other tokens than rank 0's. {remedy}")
    return corpus


def _cached_tokens(plan: RunPlan) -> Corpus | None:
    if plan.tokens and (cached := plan.settings.cache / plan.tokens["cache_entry"]).exists():
        corpus = Corpus.load(cached)
        if corpus.digest == plan.tokens["digest"]:
            return corpus
    return None


def _tokens(plan: RunPlan, source: Source, tokenizer: Any) -> Corpus:
    settings = plan.settings
    needed = settings.steps * settings.tokens_per_step
    limits = {"train": needed + 1, "validation": max(settings.eval_tokens, settings.seq_len) + 1}
    return tokenize_once(source, tokenizer, plan.model_config["vocab_size"], limits, settings.cache)


def _tokenize(run: RunFolder, plan: RunPlan, source: Source, tokenizer: Any) -> tuple[RunPlan, Corpus]:
    settings = plan.settings
    print(f"Data: {source.describe()}", flush=True)
    corpus = _tokens(plan, source, tokenizer)

    if plan.tokens and plan.tokens["digest"] != corpus.digest:
        raise InputError(
            f"Cannot resume: {source.name} or the tokenizer has changed since the run began, and the run's tokens are "
            f"not in {settings.cache}. Restore the data, or point --cache-dir at the old cache."
        )
    train, validation = corpus.counts["train"], corpus.counts["validation"]
    if train <= settings.tokens_per_step:
        raise InputError(
            f"Too little text in {source.name}: it gives {train:,} training tokens, and one step needs "
            f"{settings.tokens_per_step + 1:,}. Add text, or lower --batch-size or --seq-len."
        )
    if validation < 2:
        raise InputError(f"Too little text in {source.name} to validate on. Add text, or a validation file beside it.")
    needed = settings.steps * settings.tokens_per_step
    passes = f" The run passes over them {needed / train:.1f} times." if needed > train else ""
    print(f"Tokens: {train:,} for training and {validation:,} for validation.{passes}", flush=True)

    plan = replace(plan, tokens={"cache_entry": corpus.folder.name, "digest": corpus.digest})
    run.write_settings(asdict(plan))
    return plan, corpus
