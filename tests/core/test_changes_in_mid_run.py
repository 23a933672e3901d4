"""Runs change as they go: groups are added, layers frozen, options tuned and models cast."""

import sys

import pytest
import torch
from core.support import (
    GAP,
    assert_same,
    build,
    every_class,
    every_variant,
    new_model,
    parameter,
    snapshot,
    through_disk,
    train,
    weights_of,
)

import frugal_opt

LAP = 6 * GAP


def assert_trains(optimizer, params, start):
    before = [param.detach().clone() for param in params]
    train(optimizer, start + LAP, start)
    assert not any(map(torch.equal, params, before))
    assert all(weight.isfinite().all() for weight in weights_of(optimizer))


def assert_resumes(optimizer, twin):
    for weight, param in zip(weights_of(optimizer), (p for g in twin.param_groups for p in g["params"]), strict=True):
        param.data.copy_(weight)
    twin.load_state_dict(through_disk(optimizer.state_dict()))
    assert_same(weights_of(train(twin, 3)), weights_of(train(optimizer, 3)))


@every_class
@pytest.mark.parametrize("when", [0, 1, GAP + 1])
def test_add_param_group(name, when):
    def start():
        return build(name, new_model(), weight_decay=0)

    def added():
        return {"params": [parameter(40, 32), parameter(32, 40), parameter(32)], "lr": 0.01}

    optimizer, twin = train(start(), when), start()
    optimizer.add_param_group(added())
    twin.add_param_group(added())
    assert_resumes(optimizer, twin)
    assert_trains(optimizer, optimizer.param_groups[1]["params"], when)


@every_class
def test_a_frozen_parameter_costs_nothing_and_trains_once_unfrozen(name):
    model = new_model()
    late = [*model.layers[1].requires_grad_(False).parameters(), model.head.requires_grad_(False).weight]
    before = [param.clone() for param in late]
    optimizer = train(build(name, model.parameters(), weight_decay=0.1), GAP + 1)
    assert_same(late, before)
    assert not any(optimizer.state.get(param) for param in late)
    model.requires_grad_(True)
    assert_resumes(optimizer, build(name, new_model().parameters()))
    assert_trains(optimizer, list(model.parameters()), GAP + 1)


@every_class
def test_freezing_in_mid_run(name):
    model, twin = new_model(), new_model()
    optimizer = train(build(name, model), 1)
    for each in (model, twin):
        each.layers[1].requires_grad_(False)
    frozen = list(model.layers[1].parameters())
    before = [param.clone() for param in frozen]
    assert_trains(optimizer, list(model.layers[0].parameters()), 1)
    assert_same(frozen, before)
    assert_resumes(optimizer, build(name, twin))


@pytest.mark.parametrize("name", ["Frugal", "BAdam"])
def test_a_checkpoint_loads_before_the_model_is_frozen_as_it_was(name):
    model = new_model()
    model.layers[1].requires_grad_(False)
    optimizer, twin = train(build(name, model), GAP + 1), new_model()
    twin.load_state_dict(model.state_dict())
    resumed = build(name, twin)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    twin.layers[1].requires_grad_(False)
    assert_same(weights_of(train(resumed, 3)), weights_of(train(optimizer, 3)))


@every_class
def test_frozen_integer_parameters_are_let_through(name):
    quantized = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.uint8), requires_grad=False)
    weight = parameter(40, 32)
    optimizer = build(name, [quantized, weight])
    weight.grad = torch.ones(40, 32)
    optimizer.step()
    assert not torch.equal(weight, parameter(40, 32))
    assert frugal_opt.describe(optimizer).state_bytes == frugal_opt.state_bytes(optimizer)


@every_class
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_model_cast_before_the_first_step(name, dtype):
    model = new_model()
    optimizer = build(name, model)
    model.to(dtype)
    assert_same(snapshot(train(optimizer, 3)), snapshot(train(build(name, new_model(dtype)), 3)))


@every_variant
def test_a_model_cast_in_mid_run_takes_its_state_along(name, options):
    model = new_model()
    optimizer = train(build(name, model, **options), 1)
    model.double()
    expected = weights_of(train(build(name, new_model(), **options), 4))
    torch.testing.assert_close(weights_of(train(optimizer, 4, 1)), expected, rtol=0, atol=1e-4, check_dtype=False)
    assert frugal_opt.describe(optimizer).state_bytes == frugal_opt.state_bytes(optimizer)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Frugal", {"block_order": "ascending"}),
        ("Frugal", {"seed": 1, "block_order": "random"}),
        ("Frugal", {"update_gap": 1}),
        ("BAdam", {"block_order": "mirror"}),
        ("BAdam", {"update_gap": 1}),
        ("AdamSNSM", {"projection": "power"}),
        ("LeanAdamW", {"backend": "torch"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("groups", [slice(None), slice(1)], ids=["all groups", "one group"])
def test_options_that_do_not_shape_the_state(name, change, groups):
    params = list(new_model().parameters())
    optimizer = train(build(name, [{"params": params[:4]}, {"params": params[4:]}], weight_decay=0), 1)
    for group in optimizer.param_groups[groups]:
        group.update(change)
    assert_trains(optimizer, params, 1)


@pytest.mark.parametrize(
    ("name", "change"),
    [("AdamSNSM", {"rank": 3}), ("AdamSN", {"subset": "tensor"}), ("AdamSN", {"column_guard": True})],
    ids=str,
)
def test_options_that_shape_the_state_raise_and_the_remedy_works(name, change):
    model = new_model()
    optimizer = train(build(name, model), 1)
    optimizer.param_groups[0].update(change)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"layers\.0\.0\.weight.*del optimizer\.state"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    optimizer.state.clear()
    assert_trains(optimizer, list(model.parameters()), 1)


@pytest.mark.parametrize(
    ("option", "value"),
    [("amsgrad", True), ("on_refresh", "Reset"), ("update_gap", 0), ("projection", "SVD"), ("betas", (1.0, 0.9))],
)
def test_a_bad_value_set_in_mid_run_raises_before_anything_moves(option, value):
    optimizer = train(build("AdamSNSM", new_model()), 1)
    optimizer.param_groups[0][option] = value
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=option):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_a_resized_embedding_raises_and_the_remedy_works():
    model = new_model()
    optimizer = train(build("LeanAdamW", model.parameters()), 1)
    model.embed.weight.data = torch.zeros(60, 32)
    with pytest.raises(RuntimeError, match=r"parameter 0.*del optimizer\.state"):
        train(optimizer, 2, 1)
    del optimizer.state[model.embed.weight]
    assert_trains(optimizer, [model.embed.weight], 1)
    assert frugal_opt.describe(optimizer).parameters[0].role == "embedding"


@every_class
def test_parameters_appended_to_a_group(name):
    optimizer = train(build(name, new_model().parameters(), weight_decay=0), 1)
    optimizer.param_groups[0]["params"].append(parameter(40, 32))
    assert_trains(optimizer, optimizer.param_groups[0]["params"], 1)
    assert frugal_opt.describe(optimizer).parameters[7].role == "head"


def three_layers():
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(3)))


def test_blocks_changed_in_mid_run_are_followed():
    optimizer = frugal_opt.BAdam(three_layers())
    optimizer.param_groups[0]["blocks"] = [["0", "1"]]
    assert [row.block for row in frugal_opt.describe(optimizer).parameters] == [0, 0, None]


def test_a_group_appended_by_hand_points_to_add_param_group():
    optimizer = frugal_opt.LeanAdamW(three_layers())
    optimizer.param_groups.append({**optimizer.defaults, "params": [torch.zeros(1)]})
    with pytest.raises(ValueError, match="add_param_group"):
        optimizer.step()


def test_options_that_train_nothing_warn():
    with pytest.warns(UserWarning, match="no parameter to train"):
        frugal_opt.BAdam(three_layers(), role="head", exclude=["head"])


def add_layers(optimizer, count):
    for number in range(count):
        optimizer.add_param_group({"params": [(f"layers.{number}.weight", parameter(32, 32))], "lr": 0.01})
    return optimizer


@pytest.mark.parametrize(("name", "options"), [("LeanAdamW", {}), ("BAdam", {"freeze_inactive": True})])
def test_adding_groups_takes_linear_time(name, options):
    def calls(count):
        optimizer, events = build(name, [("embed.weight", parameter(50, 32))], **options), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            add_layers(optimizer, count).state_dict()
        finally:
            sys.setprofile(None)
        return len(events)

    _, few, more, most = map(calls, (20, 50, 100, 200))  # the first fills the caches
    assert most - more < 2.2 * (more - few)


@pytest.mark.parametrize(("name", "options"), [("LeanAdamW", {}), ("Frugal", {}), ("BAdam", {"freeze_inactive": True})])
def test_many_added_groups_train_as_if_given_at_once(name, options):
    added = add_layers(build(name, [("embed.weight", parameter(50, 32))], **options), 20)
    given = add_layers(torch.optim.AdamW([("embed.weight", parameter(50, 32))]), 20).param_groups
    given = [{key: group[key] for key in ("params", "param_names", "lr")} for group in given]
    with pytest.raises(ValueError, match="more than one parameter group"):
        added.add_param_group({"params": added.param_groups[-1]["params"]})
    assert_same(snapshot(train(added, 3)), snapshot(train(build(name, given, **options), 3)))


def test_turning_freezing_off_lets_every_block_take_its_turn():
    params = [parameter(40, 32) for _ in range(3)]
    optimizer = frugal_opt.BAdam(params, update_gap=1, freeze_inactive=True)
    params[-1].sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["freeze_inactive"] = False
    optimizer.step()
    assert all(param.requires_grad for param in params)


def test_an_option_that_the_class_lacks_is_refused_in_mid_run_too():
    optimizer = train(frugal_opt.AdamSN([parameter(40, 32)]), 1)
    optimizer.param_groups[0]["scale"] = 0.0
    with pytest.raises(ValueError, match="AdamSN has no option scale"):
        train(optimizer, 2, 1)


def test_frozen_blocks_keep_the_same_bits_whether_or_not_the_run_was_resumed():
    def state_bytes(is_resumed):
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(3)))
        optimizer = frugal_opt.BAdam(model, lr=1e-2, update_gap=2, freeze_inactive=True)
        for _ in range(6):
            model(torch.ones(64, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 1e-5
            if is_resumed:
                optimizer.load_state_dict(through_disk(optimizer.state_dict()))
        return frugal_opt.state_bytes(optimizer)

    assert state_bytes(is_resumed=True) == state_bytes(is_resumed=False)
