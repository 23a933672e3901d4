"""What the guards are for: a rare gradient takes no long step, and a feature of another scale stalls no layer."""

import pytest
import torch
from core.support import assert_same, build, new_model, noise, parameter, train, weights_of

import frugal_opt
from frugal_opt.stepping.column_guard import GAP

LR = 0.01


def bare_transformer():
    layer = [*[(128, 128)] * 4, (256, 128), (128, 256), (128,)]
    return [parameter(*shape) for shape in [(600, 128), *layer, (600, 128)]]


def longest_steps(backend, **options):
    """Of each parameter, in units of the rate, when one weight gets a gradient after 10,000 steps with next to none."""
    params = bare_transformer()
    optimizer = frugal_opt.LeanAdamW(params, LR, weight_decay=0, backend=backend, **options)
    for state in train(optimizer, 2, factor=1e-6).state.values():
        state["step"].fill_(10_001)
        state["moment_step"].fill_(10_001)
    before = weights_of(optimizer)
    for param in params:
        param.grad.view(-1)[5] = 1.0
    optimizer.step()
    roles = [row.role for row in frugal_opt.describe(optimizer).parameters]
    assert (roles[0], roles[-1], roles.count("matrix")) == ("embedding", "head", 6)
    return [(role, (new - old).abs().max() / LR) for role, new, old in zip(roles, params, before, strict=True)]


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_rare_gradient_takes_a_bounded_step(backend):
    limits = {"matrix": 8, "dense": 8, "embedding": 32, "head": 32}
    assert all(step <= limits[role] for role, step in longest_steps(backend))
    assert all(step > limits[role] for role, step in longest_steps(backend, max_step=None) if role != "dense")


@pytest.mark.parametrize("name", ["AdamSN", "AdamSNSM", "Frugal", "GaLore", "BAdam"])
def test_max_step_bounds_the_papers_classes(name):
    weight = parameter(40, 32)
    train(build(name, [weight], lr=LR, weight_decay=0, max_step=0.1), 1)
    assert (weight - parameter(40, 32)).abs().max().item() == pytest.approx(0.1 * LR, rel=1e-3)


def error_left(name, sizes, **options):
    """The share of a linear map's error that training leaves on the first 8 features, given each feature's size."""
    inputs, truth = noise((256, 32), 1) * sizes, noise((32, 32), 2) / sizes.clamp(min=1) / 6
    weight = torch.nn.Parameter(torch.zeros(32, 32))
    optimizer = getattr(frugal_opt, name)([weight], LR, weight_decay=0, role="matrix", **options)
    for step in range(150):
        optimizer.param_groups[0]["lr"] = LR * (1 - step / 150)
        weight.grad = (weight.detach() - truth) @ (inputs.T @ inputs / len(inputs))
        optimizer.step()
    return (weight - truth)[:, :8].square().sum() / truth[:, :8].square().sum()


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "AdamSNSM"])
def test_a_feature_on_a_far_larger_scale_stalls_no_other(name):
    sizes = torch.tensor([1.0] * 31 + [100.0])
    guard = {} if name == "LeanAdamW" else {"column_guard": True}
    assert error_left(name, sizes, **guard) < 0.1
    assert error_left(name, sizes, column_guard=False) > 0.5


def test_features_that_are_nearly_idle_stall_no_other():
    assert error_left("LeanAdamW", torch.tensor([1.0] * 8 + [1e-12] * 24)) < 0.1


def test_the_first_gradient_that_is_not_zero_is_measured():
    weight = parameter(40, 32)
    optimizer = train(build("LeanAdamW", [weight]), 2, factor=0.0)
    weight.grad = noise((40, 32), 1) * torch.tensor([1.0] * 31 + [1000.0])
    optimizer.step()
    assert optimizer.state[weight]["column_scale"][-1] < 0.002


def test_setting_the_step_to_zero_restarts_the_column_statistics():
    used, fresh = (build("AdamSN", [parameter(40, 32)], column_guard=True) for _ in range(2))
    (state,) = train(used, 2, 1, factor=100.0).state.values()
    state["step"].zero_()
    (expected,) = train(fresh, 1).state.values()
    train(used, 1)
    assert_same(*([each["column_sq"], each["column_scale"]] for each in (state, expected)))


def test_column_statistics_that_overflowed_in_a_cast_start_again():
    (state,) = (optimizer := train(build("LeanAdamW", [parameter(40, 32)]), GAP, factor=100.0)).state.values()
    state.update({name: value.half() for name, value in state.items()})
    assert state["column_sq"].isinf().all()
    train(optimizer, GAP + 1, GAP)
    assert state["column_sq"].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"dtype": torch.float16, "rounding": "kahan"}, {"state_dtype": "8bit"}],
    ids=str,
)
def test_the_scales_are_as_exact_in_any_precision(options):
    if "state_dtype" in options:
        pytest.importorskip("bitsandbytes")

    def scales(dtype=torch.float64, **options):
        params = [parameter(*shape, dtype=dtype) for shape in [(128, 128), (2, 40, 32), (40, 8, 2, 2)]]
        for param in params:  # exact in each dtype, with squares beyond float16's range
            param.grad = (noise(param.shape, 1) * 30).round().mul(64).to(dtype)
        optimizer = frugal_opt.LeanAdamW(params, role="matrix", rank=32, **options)
        optimizer.step()
        assert all(param.isfinite().all() for param in params)
        return [state["column_scale"].float() for state in optimizer.state.values()]

    torch.testing.assert_close(scales(**{"dtype": torch.float32} | options), scales())


@pytest.mark.parametrize("stop", [GAP - 1, GAP, GAP + 1])
def test_a_resume_around_a_measurement(stop):
    optimizer, resumed = train(build("LeanAdamW", model := new_model()), stop), build("LeanAdamW", twin := new_model())
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(*(weights_of(train(each, GAP + 3, stop)) for each in (resumed, optimizer)))
