"""convert takes over an AdamW run."""

import copy
import functools

import pytest
import torch
from core.support import (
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

STEPS = 4


def trained_adamw(params, **options):
    return train(torch.optim.AdamW(params, **{"lr": 3e-3, "betas": (0.8, 0.95)} | options), STEPS)


def split_by_decay(named):
    named = list(named)
    return [
        {"params": [item for item in named if item[1].ndim > 1]},
        {"params": [item for item in named if item[1].ndim == 1]},
    ]


def without_names(groups):
    return [group | {"params": [param for _, param in group["params"]]} for group in groups]


def assert_has_adamws_moments(optimizer, adamw):
    assert optimizer.state.keys() == adamw.state.keys()
    for param, state in adamw.state.items():
        for name in ("exp_avg", "exp_avg_sq"):
            assert_same(optimizer.state[param][name], state[name])


def sample_loss(model, step, size=64):
    """Each token has three likely successors, so the loss has a floor and the gradients stay noisy."""
    generator = torch.Generator().manual_seed(step)
    tokens, choices = torch.randint(50, (size,), generator=generator), torch.randint(3, (size,), generator=generator)
    return nn.functional.cross_entropy(model(tokens), (7 * tokens + 11 * choices) % 50)


def held_out_losses(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        sample_loss(model, step).backward()
        optimizer.step()
        with torch.no_grad():
            losses.append(sample_loss(model, -1, size=1024).item())
    return losses


@functools.cache
def run_of_adamw():
    model = new_model()
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-3)
    loss = held_out_losses(model, adamw, range(200))[-1]
    return model, adamw.state_dict(), loss


@every_variant
def test_the_loss_does_not_jump(name, options):
    model, state_dict, loss = copy.deepcopy(run_of_adamw())
    assert loss < 1.5  # from 3.9
    optimizer = build(name, model, **options)
    for group in optimizer.param_groups:
        group.update({gap: 200 for gap in ("update_gap", "update_proj_gap") if gap in group})
    frugal_opt.convert(state_dict, optimizer)
    losses = held_out_losses(model, optimizer, range(200, 215))
    assert max(losses) < 1.01 * loss
    assert losses[-1] < loss


@pytest.mark.parametrize(("name", "options"), [("LeanAdamW", {"embedding_lr_scale": 8.0}), ("RMSPropSN", {})], ids=str)
def test_longer_steps_than_adamws_jump_only_without_converting(name, options):
    def highest_loss(converts):
        model, state_dict, loss = copy.deepcopy(run_of_adamw())
        optimizer = getattr(frugal_opt, name)(model, **options)
        if converts:
            frugal_opt.convert(state_dict, optimizer)
        return max(held_out_losses(model, optimizer, range(200, 215))) / loss

    assert highest_loss(converts=True) < 1.01
    assert highest_loss(converts=False) > 1.02


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gives_state_that_saves_resumes_and_shares_nothing(name, options, dtype):
    model = new_model(dtype)
    adamw = trained_adamw(model.parameters())
    source, optimizer = snapshot(adamw), build(name, model, **options)
    frugal_opt.convert(adamw.state_dict(), optimizer)
    assert frugal_opt.state_bytes(optimizer) == frugal_opt.describe(optimizer).state_bytes
    assert {int(state["step"]) for state in optimizer.state.values()} == {STEPS}

    twin = build(name, copy.deepcopy(model), **options)
    twin.load_state_dict(through_disk(optimizer.state_dict()))
    assert_same(snapshot(train(optimizer, 3)), snapshot(train(twin, 3)))
    assert all(weight.isfinite().all() for weight in weights_of(optimizer))
    assert_same(adamw.state_dict()["state"], source["state"])


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PartitionedOptimizer", {}),
        ("AdamSN", {"subset": 1}),
        ("AdamSNSM", {"rank": 1.0, "subset": 1}),
        ("AdamSNSM", {"rank": 1.0, "subset": 1, "projection": "power"}),
        ("Frugal", {"density": 1.0}),
        ("Frugal", {"density": 1.0, "projection": "coordinates"}),
        ("GaLore", {"rank": 1.0, "scale": 1.0, "projection": "topk"}),
    ],
)
def test_goes_on_as_adamw_would_where_nothing_is_compressed(name, options, maximize):
    model = new_model(torch.float64)
    adamw = trained_adamw(model.parameters(), maximize=maximize, weight_decay=0.3, eps=1e-3)
    optimizer = getattr(frugal_opt, name)(copy.deepcopy(model), **options)
    frugal_opt.convert(adamw, optimizer)
    torch.testing.assert_close(*(weights_of(train(each, 8, STEPS)) for each in (optimizer, adamw)))


@pytest.mark.parametrize("shape", [(48, 32), (32, 48)])
def test_momentum_is_projected_on_its_top_directions_and_second_moments_are_pooled(shape):
    weight = parameter(*shape, dtype=torch.float64)
    adamw, optimizer = trained_adamw([weight]), frugal_opt.AdamSNSM([weight], rank=4)
    frugal_opt.convert(adamw, optimizer)
    first, second = (adamw.state[weight][name] for name in ("exp_avg", "exp_avg_sq"))
    first, second = (first, second) if shape[0] > shape[1] else (first.T, second.T)
    left, values, right = torch.linalg.svd(first)
    state = optimizer.state[weight]
    torch.testing.assert_close(state["exp_avg"] @ state["basis"].T, left[:, :4] * values[:4] @ right[:4])
    torch.testing.assert_close(state["subset_sq"], second.mean(1))


@pytest.mark.parametrize(
    ("options", "pool"),
    [
        ({"subset": "column"}, lambda second: second.mean(0)),
        ({"subset": "tensor", "subset_reduction": "sum"}, lambda second: second.sum()[None]),
        ({"subset": 7}, lambda second: torch.stack([run.mean() for run in second.flatten().split(7)])),
    ],
)
@pytest.mark.parametrize("name", ["RMSPropSN", "AdaGradSN"])
def test_a_class_without_momentum_gets_the_corrected_moment_with_damping(name, options, pool):
    weight = parameter(48, 32, dtype=torch.float64)
    adamw, optimizer = trained_adamw([weight]), getattr(frugal_opt, name)([weight], **options)
    frugal_opt.convert(adamw, optimizer)
    corrected = adamw.state[weight]["exp_avg_sq"] / (1 - 0.95**STEPS)
    torch.testing.assert_close(optimizer.state[weight]["subset_sq"], pool(corrected) * (1 + 0.8) / (1 - 0.8))


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "AdamSNSM"])
@pytest.mark.parametrize("small", [1.0, 1e-12], ids=["one large column", "most columns idle"])
def test_the_guard_starts_as_a_run_on_the_same_gradients_has_it(name, small):
    weights, options = [parameter(48, 32, dtype=torch.float64) for _ in range(2)], {"column_guard": True}
    adamw, (converted, own) = torch.optim.AdamW(weights[:1]), (build(name, [each], **options) for each in weights)
    for weight in weights:
        weight.grad = weight.detach() * torch.tensor([100.0] + [small] * 31)
    for _ in range(25):
        adamw.step()
        own.step()
    frugal_opt.convert(adamw, converted)
    assert converted.state[weights[0]]["column_scale"][0] < 0.02
    for key in ("column_sq", "subset_sq") if name == "LeanAdamW" else ():
        own.state[weights[1]][key] *= (1 + 0.9) / (1 - 0.9)  # for its small subspace
    for key in ("column_sq", "column_scale", "subset_sq"):
        torch.testing.assert_close(converted.state[weights[0]][key], own.state[weights[1]][key], rtol=1e-6, atol=0)


def test_a_low_rank_second_moment_is_no_less_than_its_momentum_implies():
    weight = parameter(48, 32, dtype=torch.float64)
    adamw, optimizer = torch.optim.AdamW([weight]), frugal_opt.GaLore([weight], rank=1)
    weight.grad = torch.outer(weight[:, 0], weight[0]).detach()
    adamw.step()
    frugal_opt.convert(adamw, optimizer)
    state = optimizer.state[weight]
    torch.testing.assert_close(state["exp_avg_sq"], 0.001 * (weight.grad @ state["basis"]).square())


def test_into_8_bit_state():
    pytest.importorskip("bitsandbytes")
    weight = parameter(256, 128)
    adamw = trained_adamw([weight])
    moves = []
    for state_dtype in ("8bit", None):
        twin = nn.Parameter(weight.detach().clone())
        optimizer = frugal_opt.GaLore([twin], state_dtype=state_dtype)
        frugal_opt.convert(adamw, optimizer)
        moves.append(weights_of(train(optimizer, STEPS + 1, STEPS))[0] - weight)
    assert 0 < (moves[0] - moves[1]).norm() < 0.05 * moves[1].norm()


def test_a_weight_whose_momentum_is_zero_chooses_its_subspace_at_the_next_step():
    weight = parameter(48, 32)
    adamw, optimizer = train(torch.optim.AdamW([weight]), 2, factor=0.0), frugal_opt.GaLore([weight], rank=4)
    frugal_opt.convert(adamw, optimizer)
    basis = train(optimizer, 1).state[weight]["basis"]
    torch.testing.assert_close(basis.T @ basis, torch.eye(4))


@every_class
def test_the_schedule_goes_on(name):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    model = new_model()
    adamw = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.8, 0.95))
    theirs = schedule(adamw)
    train(adamw, 1)
    theirs.step()
    optimizer = build(name, model, lr=0.5)
    ours = schedule(optimizer)
    frugal_opt.convert(adamw.state_dict(), optimizer)
    ours.load_state_dict(theirs.state_dict())
    for each, scheduler in ((adamw, theirs), (optimizer, ours)):
        train(each, 1)
        scheduler.step()
    expected = {"lr": adamw.param_groups[0]["lr"], "initial_lr": 3e-3}
    group = optimizer.param_groups[0]
    expected |= {
        key: value for key, value in {"betas": (0.8, 0.95), "momentum": 0.8, "alpha": 0.95}.items() if key in group
    }
    assert {key: group[key] for key in expected} == expected


def test_other_groups_are_matched_by_identity_in_a_live_optimizer():
    model = new_model()
    adamw = trained_adamw(list(model.parameters())[::-1])
    optimizer = frugal_opt.PartitionedOptimizer(model)
    frugal_opt.convert(adamw, optimizer)
    assert_has_adamws_moments(optimizer, adamw)


def test_other_groups_are_matched_by_name_through_wrappers():
    model = new_model()
    adamw = trained_adamw(split_by_decay(reversed(list(model.named_parameters("module._orig_mod")))))
    optimizer = frugal_opt.PartitionedOptimizer(model)
    frugal_opt.convert(through_disk(adamw.state_dict()), optimizer)
    assert_has_adamws_moments(optimizer, adamw)


def test_a_distributed_checkpoints_state_dict():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = new_model()
    adamw = trained_adamw(list(model.parameters())[::-1])
    optimizer = frugal_opt.PartitionedOptimizer(model)
    frugal_opt.convert(get_optimizer_state_dict(model, adamw), optimizer)
    assert_has_adamws_moments(optimizer, adamw)


def test_other_groups_are_matched_by_shape_where_that_is_certain():
    model = new_model()
    model.embed.requires_grad_(False)
    groups = without_names(split_by_decay(item for item in model.named_parameters() if item[1].requires_grad))
    groups[1]["weight_decay"] = 0.0
    adamw, optimizer = trained_adamw(groups), frugal_opt.PartitionedOptimizer(model, weight_decay=0.2)
    with pytest.warns(UserWarning, match="different weight_decay"):
        frugal_opt.convert(adamw.state_dict(), optimizer)
    assert_has_adamws_moments(optimizer, adamw)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]) == (3e-3, 0.2)


def test_badam_keeps_the_active_blocks_moments_and_its_freezing():
    model = new_model()
    adamw, optimizer = trained_adamw(model.parameters()), frugal_opt.BAdam(model, freeze_inactive=True)
    frugal_opt.convert(adamw.state_dict(), optimizer)
    assert [name for name, param in model.named_parameters() if param.requires_grad] == ["head.weight"]
    assert_same(optimizer.state[model.head.weight]["exp_avg"], adamw.state[model.head.weight]["exp_avg"])


def regrouped(saved):
    group = saved["param_groups"][0]
    saved["param_groups"] = [group | {"params": group["params"][:4]}, group | {"params": group["params"][4:]}]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (regrouped, "no telling which state belongs to parameter 'embed.weight'"),
        (lambda saved: saved.pop("state"), "needs a torch.optim.AdamW"),
        (lambda saved: saved["param_groups"][0].pop("betas"), "not an AdamW checkpoint"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "state for 1 parameters of shape"),
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda saved: saved["param_groups"][0].update(decoupled_weight_decay=False), "coupled weight decay"),
        (lambda saved: saved["param_groups"][0].update(format_version=1), "load_state_dict"),
        (lambda saved: saved["param_groups"][0].update(lr=-1.0), "lr=-1.0"),
        (lambda saved: saved["state"][7].pop("exp_avg_sq"), "not an AdamW checkpoint"),
        (lambda saved: saved["state"][7].update(exp_avg=torch.ones(50, 4)), "does not fit parameter 'head.weight'"),
        (lambda saved: saved["state"][7]["exp_avg_sq"].fill_(torch.nan), "'head.weight'.*not finite"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(spoil, message):
    saved = trained_adamw(new_model().parameters()).state_dict()
    spoil(saved)
    optimizer = train(build("LeanAdamW", new_model()), 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        frugal_opt.convert(saved, optimizer)
    assert_same(snapshot(optimizer), before)


def test_state_for_a_name_that_we_lack():
    model = new_model()
    saved = trained_adamw(model.named_parameters()).state_dict()
    with pytest.raises(ValueError, match=r"state for 'head\.weight'"):
        frugal_opt.convert(saved, frugal_opt.LeanAdamW(list(model.named_parameters())[:-1]))


def test_loading_it_directly_points_here():
    model = new_model()
    with pytest.raises(ValueError, match=r"frugal_opt\.convert"):
        frugal_opt.LeanAdamW(model).load_state_dict(trained_adamw(model.parameters()).state_dict())
