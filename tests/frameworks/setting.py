"""The tiny LLaMA and the data that the framework tests share."""

import inspect

import pytest
import torch
from core.support import GAP, NAMES

import frugal_opt

STEPS, SAVED_AT = 6, 3


def classes(*quick):
    """Every class. Those that are not named run only with --slow."""
    assert set(quick) <= set(NAMES)
    cases = [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
    return pytest.mark.parametrize("name", cases)


def options_for(name):
    """Subspaces and blocks change before and after the checkpoint, and every class compresses something."""
    taken = inspect.signature(getattr(frugal_opt, name)).parameters
    compressing = {"GaLoreAdamW": {"rank": 4}, "PartitionedOptimizer": {"projection": "power"}}.get(name, {})
    return {gap: GAP for gap in ("update_gap", "update_proj_gap") if gap in taken} | compressing


def new_optimizer(name, params, **options):
    return getattr(frugal_opt, name)(params, **options_for(name) | options)


def llama(**config):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes | config, num_attention_heads=2, use_cache=False)
    )


def batch(step, size=2):
    tokens = torch.randint(64, (size, 8), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens, "labels": tokens}


def examples(count=32):
    return [{key: value[0] for key, value in batch(index, size=1).items()} for index in range(count)]


def plain_loop(model, optimizer, steps):
    for step in steps:
        model(**batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    return [param.detach().clone() for param in model.parameters()]


def moved(model, since):
    """The names of the parameters that differ from `since`."""
    pairs = zip(model.named_parameters(), since, strict=True)
    return [name for (name, param), before in pairs if not torch.equal(param, before)]
