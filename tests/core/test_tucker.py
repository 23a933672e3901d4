"""`tucker=True` keeps the promises of the other rules, on the tensors of more than two dimensions that it is for."""

import copy
import math

import pytest
import torch
from core.support import GAP, assert_same, build, give_gradients, noise, parameter, snapshot, through_disk, train
from torch import nn

import frugal_opt


def start(dtype=torch.float32, **options):
    params = [parameter(*shape, dtype=dtype) for shape in [(40, 36, 3, 3), (3, 40, 32), (33, 16, 5)]]
    return params, build("GaLore", params, **{"tucker": True, "rank": 24, "on_refresh": "carry"} | options)


def test_the_moments_are_a_core_and_each_mode_has_a_basis():
    params, optimizer = start(rank=8)
    description, state = frugal_opt.describe(optimizer), train(optimizer, 1).state[params[0]]
    shapes = {name: value.shape for name, value in state.items() if value.ndim}
    bases = {"mode0_basis": (40, 8), "mode1_basis": (36, 8), "mode2_basis": (3, 3), "mode3_basis": (3, 3)}
    assert shapes == {"exp_avg": (8, 8, 3, 3), "exp_avg_sq": (8, 8, 3, 3), **bases}
    assert description.parameters[0].method == "Adam in rank 8 x 8 x 3 x 3 (svd)"
    assert description.state_bytes == frugal_opt.state_bytes(optimizer)


@pytest.mark.parametrize("name", ["GaLore", "GaLoreAdamW"])
def test_it_is_off_by_default_and_leaves_matrices_alone(name):
    kernel, plain, other = parameter(40, 8, 3, 3), parameter(32, 40), parameter(32, 40)
    assert train(build(name, [plain, kernel], rank=4), 3).state[kernel]["exp_avg"].shape == (72, 4)
    train(build(name, [other], rank=4, tucker=True), 3)
    assert_same(other, plain)


@pytest.mark.parametrize("projection", ["columns", "whole"])
def test_it_needs_a_basis(projection):
    with pytest.raises(ValueError, match=r"tucker=True.*'svd'"):
        frugal_opt.PartitionedOptimizer([parameter(4)], projection=projection, tucker=True)


def test_a_gradient_of_low_rank_lies_in_the_subspace_across_pieces():
    sizes = (96, 80, 9, 9)
    grad = torch.einsum("abcd,ia,jb,kc,ld->ijkl", noise((2,) * 4, 9), *(noise((size, 2), 1) for size in sizes))
    weight = nn.Parameter(torch.zeros(sizes))
    weight.grad = grad / grad.abs().max()
    options = {"projection": "svd", "rank": 2, "stateful": "sgdm", "state_free": None, "tucker": True}
    frugal_opt.PartitionedOptimizer([weight], lr=1.0, **options).step()
    torch.testing.assert_close(weight, -weight.grad)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "8bit"])
def test_resuming_before_at_and_after_a_refresh(kind):
    if kind == "8bit":
        pytest.importorskip("bitsandbytes")
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    _, unbroken = start(dtype, state_dtype=kind)
    saved = [through_disk(snapshot(train(unbroken, step + 1, step))) for step in range(2 * GAP + 1)]
    for step in range(GAP + 1):
        params, resumed = start(dtype, tucker=False)
        for param, weight in zip(params, saved[step].pop("weights"), strict=True):
            param.data.copy_(weight)
        resumed.load_state_dict(saved[step])
        assert_same(snapshot(train(resumed, 2 * GAP + 1, step + 1)), saved[-1])


@pytest.mark.parametrize("factor", [0.0, 1e-40, 1e-20, 1e20, 5e37])
def test_a_finite_gradient_leaves_the_weights_finite(factor):
    params, optimizer = start()
    train(train(optimizer, 1), GAP + 2, 1, factor)
    assert all(param.isfinite().all() for param in params)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_never_becomes_a_basis(poison):
    params, optimizer = start()
    before = copy.deepcopy(train(optimizer, GAP).state[params[0]])
    give_gradients(optimizer, GAP)
    params[0].grad[1, 2, 0, 1] = poison
    optimizer.step()
    for mode in range(4):
        assert_same(optimizer.state[params[0]][f"mode{mode}_basis"], before[f"mode{mode}_basis"])


def test_stepping_in_backward():
    def run(in_backward):
        params, optimizer = start(step_in_backward=in_backward)
        for step in range(GAP + 1):
            sum((param * noise(param.shape, step)).square().sum() for param in params).backward()
            assert all(param.grad is None for param in params) == in_backward
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert_same(run(True), run(False))


def test_adamws_momentum_is_converted():
    params, optimizer = start(rank=100)  # which drops nothing
    adamw = train(torch.optim.AdamW(params), 2)
    frugal_opt.convert(adamw, optimizer)
    state = optimizer.state[params[0]]
    expanded = torch.einsum("abcd,ia,jb,kc,ld->ijkl", state["exp_avg"], *(state[f"mode{n}_basis"] for n in range(4)))
    torch.testing.assert_close(expanded, adamw.state[params[0]]["exp_avg"])
    assert (state["exp_avg_sq"] > 0).all()
