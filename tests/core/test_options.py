"""A bad option raises where it is given, and names the option, its value and what is allowed."""

import inspect
import re

import numpy as np
import pytest
import torch
from core.support import (
    NAMES,
    assert_same,
    build,
    every_class,
    new_model,
    parameter,
    snapshot,
    takes,
    through_disk,
    train,
    weights_of,
)

import frugal_opt

NAN, INF = float("nan"), float("inf")
COMMON = {
    "maximize": ["yes", None],
    "seed": [1.5, "0", None],
    "backend": ["cuda", None],
    "role": ["matrices"],
    "state_dtype": ["int4", torch.int64],
    "rounding": ["up"],
    "capturable": [True],
    "differentiable": [True],
}
BAD = COMMON | {
    "lr": [-1e-3, NAN, INF, "1e-3", None, torch.ones(2)],
    "betas": [(1.0, 0.9), (0.9, -0.1), (0.9,), 0.9, (0.9, NAN), (0.9, 0.9, 0.9)],
    "eps": [-1e-8, NAN],
    "weight_decay": [-0.1, None],
    "amsgrad": [True],
    "momentum": [1.0, -0.1],
    "alpha": [1.5],
    "rank": [0, -1, 1.5, 0.0, "8", True, NAN],
    "density": [-0.1, 1.1, "half"],
    "projection": ["SVD", None],
    "side": ["left"],
    "proj_type": ["short"],
    "update_gap": [0, -5, 2.5, None],
    "update_proj_gap": [0],
    "on_refresh": ["restart"],
    "block_order": ["up"],
    "blocks": [[], [3], "layers"],
    "exclude": [["lm_head"]],
    "always_train": [[""], [3], None, [["head"]]],
    "update_ratio": [0, 1.5, "half", True],
    "tucker": [1],
    "compress": [["all"]],
    "stateful": ["adamw"],
    "state_free": ["signsgd"],
    "state_free_lr_scale": [-1.0],
    "scale": [-1.0, INF],
    "step_size": ["mean"],
    "subset": ["rows", 0, 2.5, True],
    "subset_reduction": ["max"],
    "bias_correction": ["no"],
    "embedding_lr_scale": [-1.0, "fresh"],
    "nesterov": ["yes"],
    "column_guard": [0.5],
    "subset_guard": [2.0],
    "max_step": [0, -1.0, INF, NAN, "4"],
    "head_momentum": [0.9],
}


@every_class
def test_bad_values(name):
    optimizer = build(name, [parameter(4)])
    before = snapshot(optimizer)
    for option, values in BAD.items():
        for value in values if option in COMMON or takes(name, option) else ():
            message = re.escape(f"{option}={value!r}") + ".*must be"
            with pytest.raises(ValueError, match=message):
                build(name, [parameter(4)], **{option: value})
            with pytest.raises(ValueError, match=message):
                build(name, [{"params": [parameter(4)], option: value}])
            with pytest.raises(ValueError, match=message):
                optimizer.add_param_group({"params": [parameter(4)], option: value})
    assert_same(snapshot(optimizer), before)


@every_class
@pytest.mark.parametrize(("typo", "meant"), [("weight_decy", "weight_decay"), ("maximise", "maximize"), ("LR", "lr")])
def test_misspelt_options(name, typo, meant):
    message = f"{name}.*{typo}.*{meant}"
    with pytest.raises(TypeError, match=message):
        build(name, [parameter(4)], **{typo: 0.1})
    with pytest.raises(ValueError, match=message):
        build(name, [{"params": [parameter(4)], typo: 0.1}])


@pytest.mark.parametrize(("given", "meant"), [("momentum", "betas"), ("learning_rate", "lr")])
def test_another_optimizers_name_for_an_option_points_to_ours(given, meant):
    with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
        build("LeanMuon", [parameter(4)], **{given: 0.9})


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("AdamSN", "rank"),
        ("GaLore", "update_proj_gap"),
        ("GaLoreAdamW", "update_gap"),
        ("SGDSM", "betas"),
        ("SGDSM", "nesterov"),
        ("SGDSM", "dampening"),
        ("RMSPropSN", "centered"),
        ("AdaGradSN", "lr_decay"),
        ("LeanAdamW", "learning_rate"),
    ],
)
def test_options_that_would_be_ignored(name, key):
    with pytest.raises(TypeError, match=key):
        build(name, [parameter(4)], **{key: 1})
    with pytest.raises(ValueError, match=key):
        build(name, [{"params": [parameter(4)], key: 1}])


@every_class
def test_a_group_may_carry_the_users_own_keys(name):
    own = {"name": "body", "lr_scale": 0.5, "layer_id": 3, "group_name": "x", "is_last_layer": True, "wd_mult": 1.0}
    (group,) = train(build(name, [{"params": [parameter(4)], **own}]), 1).param_groups
    assert own.items() <= group.items()


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "PartitionedOptimizer"])
@pytest.mark.parametrize("value", [True, None, [2.0]], ids=str)
def test_keys_that_the_core_uses_inside_are_still_the_users_own(name, value):
    own = {"boost": value, "is_table": value} | ({} if takes(name, "nesterov") else {"nesterov": False})
    optimizer, plain = (build(name, [{"params": new_model().parameters(), **keys}]) for keys in (own, {}))
    assert_same(snapshot(train(optimizer, 3))["state"], snapshot(train(plain, 3))["state"])
    assert_same(weights_of(optimizer), weights_of(plain))


@pytest.mark.parametrize("name", [name for name in NAMES if takes(name, "amsgrad")])
def test_takes_the_groups_of_an_adamw(name):
    groups = torch.optim.AdamW(new_model().parameters(), lr=0.01).param_groups
    assert_same(weights_of(train(build(name, groups), 3)), weights_of(train(build(name, new_model(), lr=0.01), 3)))


@every_class
def test_takes_the_groups_of_its_own_kind(name):
    groups = build(name, new_model()).param_groups
    assert_same(weights_of(train(build(name, groups), 3)), weights_of(train(build(name, new_model()), 3)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Frugal", {"rank": 8}, "rank=8.*'blocks'"),
        ("GaLore", {"side": "both", "projection": "topk"}, "side='both'.*'topk'"),
        ("PartitionedOptimizer", {"projection": "empty", "state_free": None}, "train nothing"),
        ("PartitionedOptimizer", {"column_guard": True}, "needs a step_size"),
        ("PartitionedOptimizer", {"subset_guard": True, "step_size": "sum", "state_free": "sign"}, "no state_free"),
        ("PartitionedOptimizer", {"nesterov": True}, "nesterov=True.*'adam'"),
        ("BAdam", {"blocks": ["layer.0"]}, "'layer.0'"),
        ("BAdam", {"blocks": ["layers", "layers.0"]}, "two blocks"),
    ],
)
def test_bad_combinations(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(frugal_opt, name)(new_model(), **options)


def test_options_as_config_files_and_sweeps_give_them():
    options = {"lr": np.float32(0.5), "betas": [np.float64(0.5), 0], "rank": np.int64(4), "weight_decay": 0}
    options |= {"eps": torch.tensor(0.25), "seed": np.int32(3), "maximize": np.True_}
    (group,) = through_disk(train(frugal_opt.AdamSNSM(new_model(), **options), 1).state_dict())["param_groups"]
    assert [group[option] for option in options] == [0.5, (0.5, 0), 4, 0, 0.25, 3, True]


@pytest.mark.parametrize("kind", [list, iter, set], ids=["list", "iterator", "set"])
def test_any_iterable_serves_as_a_list(kind):
    blocks = (kind([f"layers.{layer}"]) for layer in range(2))
    (group,) = frugal_opt.BAdam(new_model(), blocks=blocks, exclude=kind(["head"])).param_groups
    assert (group["blocks"], group["exclude"]) == ((("layers.0",), ("layers.1",)), ("head",))


def test_each_group_follows_its_own_options():
    choices = [{"projection": "svd", "rank": 3, "lr": 0.1}, {"stateful": "lion"}, {"projection": "empty"}]
    together = frugal_opt.PartitionedOptimizer([{"params": [parameter(40, 32)], **each} for each in choices])
    train(together, 1)
    for group, options in zip(together.param_groups, choices, strict=True):
        alone = parameter(40, 32)
        alone.grad = group["params"][0].grad
        frugal_opt.PartitionedOptimizer([alone], **options).step()
        assert_same(group["params"], [alone])


@every_class
def test_each_argument_reaches_the_defaults_under_its_own_name(name, monkeypatch):
    cls, found = getattr(frugal_opt, name), {}
    monkeypatch.setattr(cls, "_set_up", lambda self, params, defaults, common: found.update(defaults))
    _, *names, _ = inspect.signature(cls).parameters
    cls([], **{name: name for name in names})
    assert found == {name: name for name in names if name != "no_deprecation_warning"}
