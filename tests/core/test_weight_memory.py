"""Weights that no step could update rightly: those that share memory, and float8 ones."""

import itertools
import random
from unittest import mock

import pytest
import torch
from core.support import assert_same, build, noise, parameter, train, weights_of
from torch import nn

import frugal_opt
from frugal_opt.optimizer import overlap

SHARED = {
    "expanded": lambda flat: [flat[:32].expand(40, 32)],
    "sliding window": lambda flat: [flat.as_strided((40, 32), (16, 1))],
    "the same": lambda flat: [flat.view(64, 64), flat.view(64, 64)],
    "transposed": lambda flat: [flat.view(64, 64), flat.view(64, 64).T],
    "one element": lambda flat: [flat[:100], flat[99:]],
    "one column": lambda flat: [flat.view(64, 64)[:, :33], flat.view(64, 64)[:, 32:]],
    "other storage": lambda flat: [flat, torch.from_dlpack(flat[7:9])],
}
APART = {
    "end to end": lambda flat: flat.view(2, 64, 32).unbind(),
    "column blocks": lambda flat: flat.view(64, 64).chunk(2, dim=1),
    "alternating": lambda flat: [flat[::2].view(64, 32), flat[1::2].view(64, 32)],
    "tiles": lambda flat: [tile for rows in flat.view(64, 64).chunk(2) for tile in rows.chunk(2, dim=1)],
    "woven": lambda flat: [flat.as_strided((3, 2), (2, 3))],
    "empty": lambda flat: [flat, flat[5:5], flat[:0].expand(3, 0)],
}


def views(cut):
    return [nn.Parameter(view) for view in cut(noise((4096,), 0).clone())]


@pytest.mark.parametrize("case", SHARED)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_shared_memory_is_refused_before_any_weight_moves(case, backend):
    params = views(SHARED[case])
    with pytest.raises(ValueError, match=r"parameter 0.*clone\(\)"):
        frugal_opt.LeanAdamW(params, backend=backend)

    later = [nn.Parameter(param.detach().clone()) for param in params]
    optimizer = frugal_opt.LeanAdamW([{"params": [param]} for param in (parameter(8), *later)], backend=backend)
    for param, view in zip(later, params, strict=True):
        param.data = view.data
    before = weights_of(optimizer)
    with pytest.raises(ValueError, match=r"parameter 1.*clone\(\)"):
        train(optimizer, 1)
    assert_same(weights_of(optimizer), before)


@pytest.mark.parametrize("case", APART)
def test_views_that_share_no_element_train_as_their_copies(case):
    params = views(APART[case])
    copies = [nn.Parameter(param.detach().clone()) for param in params]
    torch.testing.assert_close(*(weights_of(train(build("LeanAdamW", each), 3)) for each in (params, copies)))


def test_an_alias_is_refused_once_it_is_unfrozen():
    weight = parameter(40, 32)
    alias = nn.Parameter(weight.data, requires_grad=False)
    optimizer = train(frugal_opt.LeanAdamW([weight, alias]), 1)
    alias.requires_grad_()
    with pytest.raises(ValueError, match="overlaps"):
        train(optimizer, 2, 1)


def test_the_search_agrees_with_listing_every_element():
    draw, flat, verdicts = random.Random(0), torch.arange(200), set()
    for _ in range(500):
        tensors = [
            flat.as_strided(draw.choices((1, 2, 3), k=2), draw.choices((0, 1, 2, 3, 4, 8, 12), k=2), draw.randrange(24))
            for _ in range(draw.randint(1, 3))
        ]
        elements = list(itertools.chain(*(tensor.flatten().tolist() for tensor in tensors)))
        verdicts.add(is_apart := overlap.find(tensors) is None)
        assert is_apart == (len(set(elements)) == len(elements))
    assert verdicts == {True, False}


def test_only_the_first_step_searches_and_only_once():
    optimizer = frugal_opt.LeanAdamW([parameter(40, 32) for _ in range(3)])
    frugal_opt.step_in_backward(optimizer)
    with mock.patch.object(overlap, "find", wraps=overlap.find) as find:
        for _ in range(3):
            sum(param.sum() for param in optimizer.param_groups[0]["params"]).backward()
            optimizer.step()
    assert find.call_count == 1


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_float8_weights_are_refused_unless_frozen(dtype, backend):
    weight, small = parameter(40, 32), parameter(40, 32, dtype=dtype)
    with pytest.raises(ValueError, match=r"parameter 1.*float8.*freeze it"):
        frugal_opt.LeanAdamW([weight, small], backend=backend)

    optimizer = frugal_opt.LeanAdamW([weight, small.requires_grad_(False)], backend=backend)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    before = weight.detach().clone()
    assert not torch.equal(before, parameter(40, 32))
    small.requires_grad_().grad = weight.grad.to(dtype)
    with pytest.raises(RuntimeError, match=r"parameter 1.*float8.*freeze it"):
        optimizer.step()
    assert torch.equal(weight, before)
