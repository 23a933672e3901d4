"""The migrations that the docs show, against the packages themselves."""

import pytest
import torch
from frameworks.setting import llama, moved, plain_loop, weights

import frugal_opt


def change(model, start):
    return torch.cat([(after - before).flatten() for after, before in zip(weights(model), start, strict=True)])


def galore_groups(model, **options):
    named = list(model.named_parameters())
    projected = [param for name, param in named if "_proj" in name]
    rest = [param for name, param in named if "_proj" not in name]
    return [{"params": rest}, {"params": projected, "rank": 4, "scale": 0.5, "proj_type": "std"} | options]


def run_galore(package, steps, group, **options):
    model = llama()
    start = weights(model)
    optimizer = package.GaLoreAdamW(galore_groups(model, **group), lr=1e-2, no_deprecation_warning=True, **options)
    plain_loop(model, optimizer, range(steps))
    return change(model, start)


@pytest.mark.parametrize("proj_type", ["std", "reverse_std", "left", "right", "full"])
@pytest.mark.parametrize("options", [{}, {"correct_bias": False, "betas": (0.8, 0.9)}, {"weight_decay": 0.01}], ids=str)
def test_galore_torch_takes_the_same_steps_in_one_subspace(proj_type, options):
    theirs, ours = (
        run_galore(package, 4, {"proj_type": proj_type, "update_proj_gap": 50}, **options)
        for package in (pytest.importorskip("galore_torch"), frugal_opt)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_galore_torch_changes_subspace_at_the_same_steps():
    """The sign of a singular vector is arbitrary, and momentum that is kept depends on it. So there is none here."""
    theirs, ours = (
        run_galore(package, 5, {"update_proj_gap": 2}, betas=(0.0, 0.999))
        for package in (pytest.importorskip("galore_torch"), frugal_opt)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_galore_torch_checkpoint_is_refused():
    galore_torch, model = pytest.importorskip("galore_torch"), llama()
    theirs = galore_torch.GaLoreAdamW(galore_groups(model, update_proj_gap=2), no_deprecation_warning=True)
    plain_loop(model, theirs, range(1))
    ours = frugal_opt.GaLoreAdamW(galore_groups(model))
    with pytest.raises(ValueError, match="not written by frugal_opt"):
        ours.load_state_dict(theirs.state_dict())
    with pytest.raises(ValueError, match=r"must come from torch\.optim\.AdamW"):
        frugal_opt.convert(theirs.state_dict(), ours)


LAYERS = [["model.layers.0."], ["model.layers.1."]]


@pytest.mark.parametrize(
    ("their_options", "our_options"),
    [
        ({}, {"blocks": ["model.layers.0", "model.layers.1"]}),
        ({"block_prefix_list": LAYERS, "switch_mode": "ascending"}, {"blocks": LAYERS, "block_order": "ascending"}),
        (
            {"include_embedding": True, "include_lm_head": True},
            {"blocks": ["model.embed_tokens", *LAYERS, ["model.norm", "lm_head"]]},
        ),
    ],
)
def test_badam_trains_the_same_blocks_to_the_same_weights(their_options, our_options):
    badam = pytest.importorskip("badam")
    their_model, our_model = llama(), llama()
    base = torch.optim.AdamW(their_model.parameters(), lr=1e-2)
    named = list(their_model.named_parameters())
    theirs = badam.BlockOptimizer(base, named, switch_block_every=3, verbose=0, **their_options)
    ours = frugal_opt.BAdam(our_model, lr=1e-2, update_gap=3, freeze_inactive=True, master_weights=True, **our_options)
    ours.param_groups[0]["block_age"] = 1  # that package's very first block gets one step less
    for step in range(10):
        changed = []
        for model, optimizer in ((their_model, theirs), (our_model, ours)):
            before = weights(model)
            plain_loop(model, optimizer, [step])
            changed.append(moved(model, since=before))
        assert changed[0] == changed[1], step
    start = weights(llama())
    assert (change(our_model, start) - change(their_model, start)).norm() < 1e-3 * change(their_model, start).norm()


def test_badams_ratio_variant_takes_the_same_steps_on_the_transpose():
    badam = pytest.importorskip("badam")
    rows, columns = torch.nn.Parameter(torch.zeros(40, 32)), torch.nn.Parameter(torch.zeros(32, 40))
    shared, no_tables = {"lr": 1e-2, "update_ratio": 0.25}, {"include_embedding": True, "include_lm_head": True}
    theirs = badam.BlockOptimizerRatio([{"params": [rows]}], [("weight", rows)], switch_every=3, **shared, **no_tables)
    ours = frugal_opt.BAdam([columns], update_gap=3, block_order="ascending", weight_decay=0, **shared)
    for step in range(14):
        grad = torch.randn(40, 32, generator=torch.Generator().manual_seed(step))
        for optimizer, weight in ((theirs, rows), (ours, columns.T)):
            (weight * grad).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert (columns.T - rows).norm() < 1e-3 * rows.norm()


def test_badams_active_modules_are_trained_alike_until_the_first_switch():
    badam = pytest.importorskip("badam")
    their_model, our_model = llama(), llama()
    base, named = torch.optim.AdamW(their_model.parameters(), lr=1e-2), list(their_model.named_parameters())
    theirs = badam.BlockOptimizer(base, named, block_prefix_list=LAYERS, active_modules=["lm_head"], verbose=0)
    plain_loop(their_model, theirs, range(3))
    plain_loop(our_model, frugal_opt.BAdam(our_model, lr=1e-2, blocks=LAYERS, always_train=["lm_head"]), range(3))
    start = weights(llama())
    assert (change(our_model, start) - change(their_model, start)).norm() < 1e-3 * change(their_model, start).norm()
