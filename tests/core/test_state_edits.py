"""Code that was written to edit AdamW's state and gradients."""

import pytest
import torch
from core.support import (
    assert_same,
    build,
    every_variant,
    give_gradients,
    new_model,
    noise,
    parameter,
    snapshot,
    train,
    weights_of,
)

import frugal_opt

EDITS = {
    "to": lambda value: value.to("cpu", copy=True),
    "double": lambda value: value.double() if value.ndim else value.long(),
    "item": lambda value: value if value.ndim else value.item(),
}


@pytest.mark.parametrize("name", ["LeanAdamW", "Frugal", "BAdam"])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("through_state_dict", [False, True])
def test_a_loop_over_every_value_changes_no_step(name, edit, through_state_dict):
    optimizer = train(build(name, new_model()), 3)
    saved = optimizer.state_dict()
    for state in (saved["state"] if through_state_dict else optimizer.state).values():
        state.update({key: EDITS[edit](value) for key, value in state.items()})
    if through_state_dict:
        optimizer.load_state_dict(saved)
    assert_same(snapshot(train(optimizer, 5, 3)), snapshot(train(build(name, new_model()), 5)))


@every_variant
@pytest.mark.parametrize("first_gradient", [0.0, 1.0])
def test_zeroing_every_value_is_a_fresh_start(name, options, first_gradient):
    zeroed, cleared = (train(build(name, new_model(), **options), 3) for _ in range(2))
    for state in zeroed.state.values():
        for value in state.values():
            if first_gradient == 0 or value.is_floating_point():
                value.zero_()
    cleared.state.clear()
    for optimizer in (zeroed, cleared):
        train(train(optimizer, 4, 3, factor=first_gradient), 6, 4)
    assert_same(weights_of(zeroed), weights_of(cleared))


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "AdamSNSM"])
def test_zeroing_all_but_the_step_takes_no_long_steps(name):
    zeroed, cleared = (train(build(name, [parameter(40, 32)]), 3) for _ in range(2))
    (state,) = zeroed.state.values()
    for key in state.keys() - {"step"}:
        state[key].zero_()
    cleared.state.clear()
    assert_same(weights_of(train(zeroed, 6, 3)), weights_of(train(cleared, 6, 3)))


def test_a_count_goes_on_beyond_float32():
    optimizer = train(build("LeanAdamW", [parameter(40, 32)]), 1)
    (state,) = optimizer.state.values()
    state["step"].fill_(2**24 - 1)
    optimizer.load_state_dict(train(optimizer, 4).state_dict())
    assert [state["step"].item() for state in optimizer.state.values()] == [2**24 + 3]


def reset_by_name(optimizer, step):
    for state in optimizer.state.values():
        state["step"] = torch.tensor(step)
        for key in state.keys() & {"exp_avg", "exp_avg_sq"}:
            state[key].zero_()
    return optimizer


@pytest.mark.parametrize("step", [0.0, 2.0, 100.0])
def test_a_reset_by_adamws_names_gives_adamws_steps(step):
    ours, theirs = (
        train(reset_by_name(train(cls([parameter(40)]), 5), step), 8, 5)
        for cls in (frugal_opt.LeanAdamW, torch.optim.AdamW)
    )
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["AdamSN", "AdamSNSM", "GaLore"])
def test_a_reset_by_adamws_names_restarts_the_state_that_it_does_not_name(name):
    def start(weight):
        options = {} if name == "AdamSN" else {"update_gap": 100}
        return build(name, [torch.nn.Parameter(weight)], **options)

    def repeat_one_gradient(optimizer):
        for _ in range(3):
            train(optimizer, 1)
        return optimizer

    reset = reset_by_name(repeat_one_gradient(start(torch.zeros(40, 32))), 0.0)
    fresh = start(*weights_of(reset))
    assert_same(weights_of(repeat_one_gradient(reset)), weights_of(repeat_one_gradient(fresh)))


def test_a_count_that_is_none_raises_before_anything_moves():
    optimizer = train(build("LeanAdamW", new_model()), 1)
    before = weights_of(optimizer)
    list(optimizer.state.values())[-1]["step"] = -1
    with pytest.raises(RuntimeError, match=r"head\.weight.*no count"):
        train(optimizer, 2, 1)
    assert_same(weights_of(optimizer), before)


@pytest.mark.parametrize("remedy", [None, "hook", "columns"])
def test_under_a_papers_basis_pruned_weights_stay_zero_only_with_a_remedy(remedy):
    weight, mask = parameter(40, 32), noise((40, 32), 1) > 0
    weight.data.mul_(mask)
    optimizer = build("AdamSNSM", [weight], projection="columns" if remedy == "columns" else "svd")
    if remedy == "hook":
        optimizer.register_step_post_hook(lambda *_: weight.data.mul_(mask))
    for step in range(3):
        give_gradients(optimizer, step)
        weight.grad.mul_(mask)
        optimizer.step()
    assert weight[~mask].any() == (remedy is None)
    assert (weight != parameter(40, 32))[mask].all()
