"""A checkpoint goes on bit for bit, or is refused with nothing lost."""

import copy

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
from torch import nn

import frugal_opt


def resume(name, checkpoint, dtype=torch.float32, **options):
    model = new_model(dtype)
    optimizer = build(name, model.parameters(), **options)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return optimizer


def save(model, optimizer):
    return through_disk({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_before_at_and_after_a_change_of_subspace(name, options, dtype):
    model, last = new_model(dtype), 2 * GAP + 1
    unbroken = build(name, model.parameters(), lr=0.01, seed=7, **options)
    checkpoints = []
    for step in range(GAP + 2):
        checkpoints.append(save(model, unbroken))
        train(unbroken, step + 1, step)
    expected = snapshot(train(unbroken, last, GAP + 2))
    for step, checkpoint in enumerate(checkpoints):
        # Built without the options, which the checkpoint has to bring.
        assert_same(snapshot(train(resume(name, checkpoint, dtype), last, step)), expected)


def test_large_indices_and_counts_survive_bfloat16():
    def start():
        return frugal_opt.Frugal([parameter(1200, 32, dtype=torch.bfloat16)], projection="rows", density=0.9)

    saved = through_disk(train(start(), 1).state_dict())
    saved["state"][0]["step"] = torch.tensor(1001.0)
    assert 1001 in saved["state"][0]["slots"]
    optimizer = start()
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), saved)


@every_variant
def test_a_checkpoint_is_plain_values_and_is_not_aliased(name, options):
    def is_plain(value):
        if type(value) in (list, tuple):
            return all(map(is_plain, value))
        return value is None or type(value) in (bool, int, float, str)

    saved = train(build(name, new_model(), **options), 3).state_dict()
    assert all(is_plain(value) for group in saved["param_groups"] for value in group.values())
    assert all(type(value) is torch.Tensor for state in saved["state"].values() for value in state.values())
    assert all(group["format_version"] == 4 for group in saved["param_groups"])
    before, optimizer = copy.deepcopy(saved), build(name, new_model())
    optimizer.load_state_dict(saved)
    train(optimizer, 5, 3)
    assert_same(saved, before)


@every_class
def test_rolling_back_to_an_earlier_checkpoint(name):
    model = new_model()
    optimizer = build(name, model)
    for step in (0, 1):
        checkpoint = save(model, train(optimizer, step))
        expected = snapshot(train(optimizer, 5, step))
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        assert_same(snapshot(train(optimizer, 5, step)), expected)


@every_class
def test_loading_its_own_live_state_changes_nothing(name):
    optimizer = train(build(name, new_model()), 3)
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(snapshot(optimizer), before)


@every_class
def test_missing_options_are_filled_in(name):
    saved = through_disk(train(build(name, new_model()), 1).state_dict())
    for option in ("weight_decay", "maximize", "seed"):
        del saved["param_groups"][0][option]
    optimizer = build(name, new_model(), weight_decay=0.3)
    optimizer.load_state_dict(saved)
    assert train(optimizer, 2, 1).param_groups[0]["weight_decay"] == 0.3


def test_the_backend_belongs_to_the_process():
    saved = train(frugal_opt.LeanAdamW(new_model(), backend="torch"), 1).state_dict()
    optimizer = frugal_opt.LeanAdamW(new_model())
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["backend"] == "auto"


def test_each_group_gets_its_rate_back_where_the_default_is_one_tensor():
    def start(lr):
        return frugal_opt.LeanAdamW([{"params": [parameter(4)]}, {"params": [parameter(4)]}], lr=lr)

    saved = start(0.5).state_dict()
    saved["param_groups"][1]["lr"] = 0.25
    optimizer = start(torch.tensor(0.5))
    optimizer.load_state_dict(saved)
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 0.25]


@every_class
def test_resume_with_a_scheduler(name):
    def run(model, steps, checkpoint=None):
        optimizer = build(name, model.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        for part, saved in zip((model, optimizer, schedule), checkpoint or (), strict=False):
            part.load_state_dict(saved)
        for step in steps:
            train(optimizer, step + 1, step)
            schedule.step()
        return through_disk([part.state_dict() for part in (model, optimizer, schedule)])

    assert_same(run(new_model(), range(3, 5), run(new_model(), range(3))), run(new_model(), range(5)))


@every_class
@pytest.mark.parametrize(("saved_in", "loaded_in"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_resume_in_another_dtype(name, saved_in, loaded_in):
    model = new_model(saved_in)
    original = train(build(name, model.parameters()), 1)
    resumed = train(resume(name, save(model, original), loaded_in), 3, 1)
    torch.testing.assert_close(
        weights_of(resumed), weights_of(train(original, 3, 1)), rtol=0, atol=0.02, check_dtype=False
    )


def assert_refused(optimizer, saved, message):
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def with_head(head):
    model = new_model()
    model.head = head
    return model


@every_class
def test_checkpoints_of_something_else_are_refused(name):
    def saved_by(params, cls=name):
        return train(build(cls, params, lr=0.123), 1).state_dict()

    optimizer = train(build(name, new_model()), 3)
    named = list(new_model().named_parameters())
    swapped = [named[0], *named[4:7], *named[1:4], named[7]]
    for saved, message in [
        (saved_by(with_head(nn.Linear(32, 51, bias=False))), r"head\.weight.*\(51, 32\)"),
        (saved_by(with_head(nn.Linear(50, 32, bias=False))), r"head\.weight.*\(32, 50\)"),
        (saved_by(with_head(nn.Identity())), r"lacks.*head\.weight"),
        (saved_by(with_head(nn.Linear(32, 50))), "8 parameters.* 9"),
        (saved_by(swapped), r"layers\.0\.0\.weight.*order"),
        (saved_by([{"params": named[:2]}, {"params": named[2:]}]), "2 parameter groups"),
        (saved_by(new_model(), "AdamSN" if name != "AdamSN" else "GaLore"), "saved by"),
        (train(torch.optim.AdamW(new_model().parameters()), 1).state_dict(), "not written by frugal_opt"),
        (new_model().state_dict(), "not an optimizer's state dict"),
    ]:
        assert_refused(optimizer, saved, message)


def _cut(saved):
    state = saved["state"][7]
    key = next(key for key, value in state.items() if value.ndim)
    state[key] = state[key][:-1]


DAMAGE = {
    "short tensor": (_cut, r"head\.weight"),
    "missing counter": (lambda saved: saved["state"][7].pop("step"), r"head\.weight"),
    "extra tensor": (lambda saved: saved["state"][7].update(other=torch.ones(1)), r"head\.weight"),
    "counter is text": (lambda saved: saved["state"][7].update(step="many"), r"head\.weight"),
    "negative counter": (lambda saved: saved["state"][7].update(step=-1, moment_step=-1), r"head\.weight"),
    "keys are text": (lambda saved: saved.update(state={str(k): v for k, v in saved["state"].items()}), "'0'"),
    "later version": (lambda saved: saved["param_groups"][0].update(format_version=99), "version 99"),
    "NaN moment": (lambda saved: saved["state"][7]["exp_avg"][0].fill_(torch.nan), "'exp_avg' holds NaN"),
    "infinite moment": (lambda saved: saved["state"][7]["exp_avg"][0].fill_(-torch.inf), "holds an infinity"),
    "negative cursor": (lambda saved: saved["param_groups"][0].update(block_age=-1), "'block_age' is -1"),
    "short roles": (lambda saved: saved["param_groups"][0]["param_roles"].pop(), "'param_roles' has 7 entries"),
    "unknown role": (lambda saved: saved["param_groups"][0].update(param_roles=["table"] * 8), "not all roles"),
    "bad option": (lambda saved: saved["param_groups"][0].update(lr=-1.0), "lr=-1.0"),
}


@pytest.mark.parametrize("name", ["LeanAdamW", "Frugal", "BAdam"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_checkpoints_are_refused(name, damage):
    spoil, message = DAMAGE[damage]
    saved = through_disk(train(build(name, new_model(), lr=0.123), 1).state_dict())
    spoil(saved)
    assert_refused(train(build(name, new_model()), 3), saved, message)


def test_indices_out_of_range_are_refused():
    def start():
        return train(frugal_opt.Frugal([("proj", parameter(40, 32))], projection="columns"), 1)

    saved = start().state_dict()
    saved["state"][0]["slots"][3] = 1000
    assert_refused(start(), saved, "proj")


@pytest.mark.parametrize(
    ("options", "name", "value", "message"),
    [
        ({}, "basis", torch.nan, "'basis' holds NaN"),
        ({}, "basis", 3.0, "no unit vector"),
        ({"side": "both"}, "row_basis", torch.inf, "no unit vector"),
        ({}, "exp_avg_sq", -1.0, "a negative value"),
        ({"step_size": "sum"}, "subset_sq", torch.nan, "'subset_sq' holds NaN"),
        ({"projection": "columns"}, "slots", 0, "rising order"),
        ({"step_size": "sum", "column_guard": True}, "column_sq", -1.0, "'column_sq' holds a negative value"),
        ({"step_size": "sum", "column_guard": True}, "column_scale", torch.nan, "'column_scale' holds NaN"),
        ({"step_size": "sum", "column_guard": True}, "column_scale", -2.0, "a negative value"),
    ],
)
def test_values_that_no_run_makes_are_refused(options, name, value, message):
    def start():
        return train(build("PartitionedOptimizer", [parameter(40, 32)], **options), 1)

    saved = start().state_dict()
    saved["state"][0][name][-2:] = value
    assert_refused(start(), saved, message)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda states: states[0]["boost"].fill_(1000), "embed.weight.*'boost' is above 8"),
        (lambda states: states[0]["boost"].fill_(torch.nan), "embed.weight.*'boost' is nan"),
        (lambda states: states[0].pop("boost"), "embed.weight.*boost"),
        (lambda states: states[1].pop("column_scale"), "layers.0.0.weight.*column_scale"),
    ],
)
def test_a_damaged_boost_or_guard_is_refused(spoil, message):
    saved = through_disk(train(build("LeanAdamW", new_model()), 1).state_dict())
    spoil(saved["state"])
    assert_refused(train(build("LeanAdamW", new_model()), 3), saved, message)


def test_a_second_moment_that_overflowed_loads():
    saved = train(frugal_opt.LeanAdamW(new_model()), 1, factor=1e30).state_dict()
    assert saved["state"][1]["subset_sq"].isinf().all()
    optimizer = frugal_opt.LeanAdamW(new_model())
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict(), saved)


@pytest.mark.parametrize("saved_as", [None, "", "module."])
@pytest.mark.parametrize("is_named", [False, True])
def test_names_are_loaded_as_torch_loads_them(saved_as, is_named):
    def names_after_load(cls):
        model = new_model()
        saved = cls(model.parameters() if saved_as is None else model.named_parameters(saved_as[:-1])).state_dict()
        optimizer = cls(model.named_parameters() if is_named else model.parameters())
        optimizer.load_state_dict(saved)
        return optimizer.param_groups[0].get("param_names")

    assert names_after_load(frugal_opt.LeanAdamW) == names_after_load(torch.optim.AdamW)
