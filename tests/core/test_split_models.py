"""A model that is spread over several optimizers: the stages of a pipeline, or one optimizer a parameter."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from core.support import assert_same, build, new_model, noise, parameter, through_disk
from core.support import train as train_on_noise
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import frugal_opt

FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
PARTS = ["embed", "layer0", "layer1", "layer2", "layer3", "output"]


def stage(start, stop):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(32, 40), nn.Linear(40, 32)) for _ in range(4)]
        parts = [nn.Embedding(50, 32), *layers, nn.Linear(32, 50, bias=False)]
    return nn.ModuleDict(list(zip(PARTS, parts, strict=True))[start:stop])


def train(model, optimizer, steps):
    for step in steps:
        for name, param in model.named_parameters():
            param.grad = noise(param.shape, 10000 * step + sum(name.encode())) if param.requires_grad else None
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def methods(optimizer):
    return {row.name: (row.role, row.method) for row in frugal_opt.describe(optimizer).parameters}


@pytest.mark.parametrize("cut", [2, 3, 4])
def test_stages_give_each_parameter_the_whole_models_rule(cut):
    first, last = (frugal_opt.LeanAdamW(stage(*ends)) for ends in ((0, cut), (cut, 6)))
    assert methods(first) | methods(last) == methods(frugal_opt.LeanAdamW(stage(0, 6)))
    assert methods(pickle.loads(pickle.dumps(first))) == methods(first)


def test_a_model_with_no_head_of_its_own_keeps_the_tied_rule():
    tied, classifier, normed = stage(0, 6), stage(0, 3), stage(0, 3)
    tied.output.weight = tied.embed.weight
    classifier["layer9"] = nn.Sequential(nn.Linear(32, 3))
    normed["norm"] = nn.LayerNorm(32)
    for model in (tied, classifier, normed):
        assert "Nesterov" in methods(frugal_opt.LeanAdamW(model))["embed.weight"][1]


def test_has_head_gives_a_lone_table_the_untied_rule():
    table = stage(0, 1)
    alone = frugal_opt.LeanAdamW([{"params": table, "has_head": True}])
    assert methods(alone).items() <= methods(frugal_opt.LeanAdamW(stage(0, 6))).items()


def test_a_checkpoint_brings_its_embeddings_rule():
    model = stage(0, 3)
    for has_head in ({}, {"has_head": False}):
        saved = train(model, frugal_opt.LeanAdamW([{"params": model, **has_head}]), range(1))
        for params in (model, model.named_parameters(), model.parameters()):
            optimizer = frugal_opt.LeanAdamW(params)
            optimizer.load_state_dict(through_disk(saved.state_dict()))
            assert methods(optimizer) == methods(saved)


def save_stages(name, cut, folder, **options):
    """One checkpoint of both stages, as their ranks would write it."""
    stages, merged = [], {"model": {}, "optimizer": {}}
    for model in (stage(0, cut), stage(cut, 6)):
        stages.append((model, train(model, build(name, model, **options), range(3))))
        for part, saved in zip(merged.values(), get_state_dict(*stages[-1], options=FLAT), strict=True):
            part.update(saved)
    dcp.save(merged, checkpoint_id=folder)
    return stages


def load_stage(name, ends, folder, prepare, **options):
    model = stage(*ends)
    optimizer = build(name, model, **options)
    if prepare:
        frugal_opt.prepare_load(optimizer, folder)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=FLAT), strict=True))
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"], options=FLAT)
    return model, optimizer


@pytest.mark.parametrize(("name", "options"), [("Frugal", {}), ("BAdam", {}), ("BAdam", {"freeze_inactive": True})])
def test_block_methods_resume_under_the_same_split(tmp_path, name, options):
    for unbroken, ends in zip(save_stages(name, 3, tmp_path, **options), ((0, 3), (3, 6)), strict=True):
        resumed = load_stage(name, ends, tmp_path, prepare=True, **options)
        for run in (unbroken, resumed):
            train(*run, range(3, 7))
        assert_same(resumed[0].state_dict(), unbroken[0].state_dict())


@pytest.mark.parametrize(("name", "prepare"), [("LeanAdamW", False), ("LeanAdamW", True), ("GaLore", False)])
def test_resuming_under_another_split_is_the_unbroken_run(tmp_path, name, prepare):
    expected = {}
    for model, optimizer in save_stages(name, 3, tmp_path):
        train(model, optimizer, range(3, 6))
        expected |= model.state_dict()
    for ends in [(0, 2), (2, 6), (0, 4), (4, 6), (1, 3), (0, 6)]:
        model, optimizer = load_stage(name, ends, tmp_path, prepare)
        assert train(model, optimizer, range(3, 6)).param_groups[0]["param_names"] == list(model.state_dict())
        assert_same(dict(model.state_dict()), {key: expected[key] for key in model.state_dict()})


@pytest.mark.parametrize(("name", "options"), [("Frugal", {}), ("BAdam", {"freeze_inactive": True})])
def test_block_methods_take_their_state_into_another_split(tmp_path, name, options):
    stored = {
        key: optimizer.state[param]
        for model, optimizer in save_stages(name, 3, tmp_path, **options)
        for key, param in model.named_parameters()
    }
    for ends in [(0, 4), (4, 6), (0, 6)]:
        model, optimizer = load_stage(name, ends, tmp_path, prepare=True, **options)
        for key, param in model.named_parameters():
            assert_same(optimizer.state[param], stored[key])
        before = copy.deepcopy(model)
        train(model, optimizer, range(3, 15))
        assert not any(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize("prepare", [False, True])
def test_a_first_stage_that_was_saved_with_the_tied_rule_loads(tmp_path, prepare):
    model = stage(0, 3)
    optimizer = train(model, frugal_opt.LeanAdamW(model.named_parameters()), range(3))
    weights, state = get_state_dict(model, optimizer, options=FLAT)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    resumed, loaded = load_stage("LeanAdamW", (0, 3), tmp_path, prepare)
    assert "basis" in loaded.state[resumed.embed.weight]
    assert_same(loaded.state[resumed.embed.weight], optimizer.state[model.embed.weight])


def test_one_optimizer_a_parameter_warns_where_nothing_can_take_turns():
    with pytest.warns(UserWarning, match=r"density=0\.25 selects none.*projection='columns'"):
        frugal_opt.Frugal([parameter(40, 32)])
    with pytest.warns(UserWarning, match="AdamW's whole state"):
        frugal_opt.BAdam([parameter(40, 32)])


@pytest.mark.filterwarnings("error")
def test_the_remedies_for_one_optimizer_a_parameter_hold_state_and_do_not_warn():
    assert frugal_opt.state_bytes(train_on_noise(frugal_opt.Frugal([parameter(40, 32)], projection="columns"), 1)) > 0
    assert frugal_opt.state_bytes(train_on_noise(frugal_opt.Frugal(new_model()), 1)) > 0
    assert frugal_opt.state_bytes(train_on_noise(frugal_opt.Frugal([parameter(40, 32)], density=0), 1)) == 0
