"""Any shape steps, and no gradient that is finite makes a weight that is not."""

import math

import pytest
import torch
from core.oracle import BASES
from core.support import (
    GAP,
    LOW_RANK,
    NAMES,
    assert_same,
    build,
    every_variant,
    give_gradients,
    new_model,
    noise,
    parameter,
    params_of,
    snapshot,
    takes,
    through_disk,
    train,
    weights_of,
)
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import frugal_opt

ODD_SHAPES = [
    *[(), (1,), (5,), (0,), (0, 40), (40, 0), (0, 32, 32), (2, 0, 3), (1, 1), (1, 40), (40, 1), (2, 3), (33, 32)],
    *[(32, 33), (1, 33, 32), (32, 32, 1), (33, 11, 3), (3, 33, 32), (33, 4, 3, 3), (32, 1, 3, 3), (32, 4, 2, 2, 2)],
]


def assert_finite(optimizer):
    assert all(param.isfinite().all() for param in params_of(optimizer))


@every_variant
@pytest.mark.parametrize("role", [None, "matrix", "head"])
def test_odd_shapes(name, options, role):
    optimizer = build(name, [parameter(*shape) for shape in ODD_SHAPES], role=role, weight_decay=0, **options)
    before = weights_of(optimizer)
    assert_finite(train(optimizer, 3))
    moved = [not torch.equal(*pair) for pair in zip(weights_of(optimizer), before, strict=True) if pair[0].numel()]
    assert any(moved) if name == "BAdam" else all(moved)
    assert frugal_opt.describe(optimizer).state_bytes == frugal_opt.state_bytes(optimizer)


LAYOUTS = {
    "transposed": ((40, 32), lambda tensor: tensor.T.contiguous().T),
    "sliced": ((32, 40), lambda tensor: tensor.repeat_interleave(2, 1)[:, ::2]),
    "offset": ((40, 32), lambda tensor: torch.nn.functional.pad(tensor, (3, 2, 1, 0))[1:, 3:-2]),
    "channels last": ((40, 8, 2, 2), lambda tensor: tensor.contiguous(memory_format=torch.channels_last)),
    "permuted stack": ((2, 40, 32), lambda tensor: tensor.permute(2, 0, 1).contiguous().permute(1, 2, 0)),
    "strided vector": ((9,), lambda tensor: tensor.repeat_interleave(2)[::2]),
}


@every_variant
@pytest.mark.parametrize("strided", ["weight", "gradient", "both"])
def test_strides_change_nothing(name, options, strided):
    plain = [parameter(*shape) for shape, _ in LAYOUTS.values()]
    others = [parameter(*shape) for shape, _ in LAYOUTS.values()]
    for param, (_, arrange) in zip(others, LAYOUTS.values(), strict=True):
        param.data = param.data if strided == "gradient" else arrange(param.data)
    places = [(param.data_ptr(), param.stride()) for param in others]
    expected, optimizer = train(build(name, plain, **options), 3), build(name, others, **options)
    for step in range(3):
        give_gradients(optimizer, step)
        for param, (_, arrange) in zip(others, LAYOUTS.values(), strict=True):
            param.grad = param.grad if strided == "weight" else arrange(param.grad)
        optimizer.step()
    torch.testing.assert_close(weights_of(optimizer), weights_of(expected), rtol=0, atol=1e-5)
    assert places == [(param.data_ptr(), param.stride()) for param in others]


@every_variant
def test_the_expanded_gradient_of_a_sum(name, options):
    weights = []
    for grad in (torch.ones(40, 32), torch.ones(()).expand(40, 32)):
        weights.append(parameter(40, 32))
        weights[-1].grad = grad
        build(name, weights[-1:], **options, **({"eps": 1e-3} if takes(name, "eps") else {})).step()
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("name", ["AdamSN", "LeanAdamW", "Frugal"])
def test_a_matrix_larger_than_one_piece_steps_like_its_parts(name):
    """Each row's step depends on that row and the subspace alone, so copies of a matrix step as it does."""
    options = {"projection": "topk", "rank": 4} if takes(name, "rank") else {}
    small, large = parameter(64, 32), torch.nn.Parameter(parameter(64, 32).detach().repeat(300, 1))
    optimizer = build(name, [small, large], role="matrix", **options)
    for step in range(3):
        small.grad = noise((64, 32), step)
        large.grad = small.grad.repeat(300, 1)
        optimizer.step()
    torch.testing.assert_close(large, small.repeat(300, 1))


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_extreme_gradients_leave_the_weights_finite(name, options, dtype):
    def rank_one(grad):
        return grad[:, :1] * grad[:1] if grad.ndim == 2 else grad

    def largest(grad):
        return grad.sign() * torch.finfo(dtype).max

    kinds = [torch.zeros_like, rank_one, torch.ones_like, largest]
    kinds += [lambda grad, factor=factor: grad * factor for factor in (1e-40, 1e-20, 1e20, 1e36)]
    for kind in kinds:
        params = [parameter(40, 32, dtype=dtype), parameter(32, 40, dtype=dtype), parameter(8, dtype=dtype)]
        optimizer = build(name, params, **options)
        for step in range(GAP + 2):
            give_gradients(optimizer, step)
            for param in params if step != 1 else ():
                param.grad = kind(param.grad)
            optimizer.step()
            assert_finite(optimizer)


@every_variant
def test_zero_gradients_move_nothing(name, options):
    optimizer = build(name, new_model(), weight_decay=0, **options, **({"eps": 0} if takes(name, "eps") else {}))
    before = weights_of(optimizer)
    assert_same(weights_of(train(optimizer, GAP + 1, factor=0.0)), before)


@every_variant
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_never_raise_and_never_become_a_basis(name, options, poison):
    def subspaces():
        keys = ("basis", "row_basis", "slots", "shifts")
        return {key: value.clone() for key, value in optimizer.state[victim].items() if key in keys}

    victim, bystander = parameter(40, 32), parameter(40, 32)
    optimizer = build(name, [victim, bystander], **options)
    for step in range(2 * GAP + 1):
        give_gradients(optimizer, step)
        before = subspaces()
        if poisoned := step in (0, GAP + 1):
            victim.grad[3, 5] = poison
        optimizer.step()
        assert all(tensor.isfinite().all() for tensor in subspaces().values())
        if poisoned and step:
            assert_same(subspaces(), before)
    assert bystander.isfinite().all()
    assert all(tensor.any() for tensor in subspaces().values())


SIDES = st.sampled_from([0, 1, 2, 3, 7, 31, 32, 33, 48])
SHAPES = st.one_of(st.tuples(SIDES, SIDES), st.lists(SIDES, max_size=4).map(tuple)).filter(
    lambda shape: math.prod(shape) < 10_000
)
OPTIONS = {
    "rank": st.sampled_from([1, 2, 5, 1000, 0.01, 0.5, 1.0]),
    "density": st.sampled_from([0, 0.01, 0.3, 0.99, 1]),
    "projection": st.sampled_from(LOW_RANK),
    "side": st.sampled_from(["short", "long", "input", "both"]),
    "proj_type": st.sampled_from(["std", "reverse_std", "left", "right", "full"]),
    "update_gap": st.integers(1, 3),
    "on_refresh": st.sampled_from(["reset", "keep", "carry"]),
    "block_order": st.sampled_from(["descending", "ascending", "random", "mirror"]),
    "stateful": st.sampled_from(["adam", "sgdm", "lion"]),
    "state_free": st.sampled_from(["sign", "sgd"]),
    "step_size": st.sampled_from([None, "average", "sum"]),
    "subset": st.sampled_from(["auto", "row", "column", "tensor", 1, 3, 10**6]),
    "subset_reduction": st.sampled_from(["mean", "sum"]),
    "betas": st.sampled_from([(0.0, 0.0), (0.9, 0.999)]),
    "bias_correction": st.booleans(),
    "head_momentum": st.booleans(),
    "nesterov": st.booleans(),
    "column_guard": st.booleans(),
    "subset_guard": st.booleans(),
    "max_step": st.sampled_from([None, 0.5]),
    "orthogonalize": st.booleans(),
    "tucker": st.booleans(),
    "update_ratio": st.sampled_from([None, None, 0.01, 0.3, 1]),
    "state_bits": st.sampled_from([4, 8, 32]),
}
MORE_PROJECTIONS = {
    "Frugal": ["blocks", "rows", "coordinates", "cycle"],
    "PartitionedOptimizer": ["whole", "empty", "blocks", "layers", "rows", "coordinates", "cycle"],
}


@st.composite
def options_for(draw, name):
    options = draw(st.fixed_dictionaries({key: values for key, values in OPTIONS.items() if takes(name, key)}))
    if name in MORE_PROJECTIONS:
        options["projection"] = draw(st.sampled_from([options["projection"], *MORE_PROJECTIONS[name]]))
        if options["projection"] in ("whole", "empty", "blocks", "layers") or draw(st.booleans()):
            options["rank"] = None
    if "side" in options and options["projection"] not in BASES:
        options["side"] = "short"
        options |= {"tucker": False} if "tucker" in options else {}
    if name == "LeanAdamW" and options["side"] != "short":
        options["side"] = "input"
    if name == "PartitionedOptimizer":
        if options["projection"] not in ("whole", "blocks", "layers"):
            options["state_bits"] = None
        options["nesterov"] &= options["stateful"] == "sgdm"
        if not options["step_size"] or options["state_free"] == "sign":
            options["column_guard"] = options["subset_guard"] = False
    return options | {"role": draw(st.sampled_from([None, "matrix", "embedding", "head"]))}


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=12, phases=[Phase.generate], derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_shapes_under_any_options_step_are_described_and_resume(name, data):
    shapes, options = data.draw(st.lists(SHAPES, min_size=1, max_size=4)), data.draw(options_for(name))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
    original, resumed = (build(name, [parameter(*shape, dtype=dtype) for shape in shapes], **options) for _ in range(2))
    train(original, 2)
    assert frugal_opt.describe(original).state_bytes == frugal_opt.state_bytes(original)
    for param, weight in zip(params_of(resumed), weights_of(original), strict=True):
        param.data.copy_(weight)
    resumed.load_state_dict(through_disk(original.state_dict()))
    assert_same(snapshot(train(resumed, 4, 2)), snapshot(train(original, 4, 2)))
    assert_finite(original)
