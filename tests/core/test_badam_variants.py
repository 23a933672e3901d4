"""BAdam's `always_train` and `update_ratio`."""

import math
import pickle

import pytest
import torch
from core.support import GAP, assert_same, build, new_model, parameter, snapshot, through_disk, train, weights_of

import frugal_opt

SAVINGS = {"freeze_inactive": True, "master_weights": True}


def asking(model):
    return {".".join(name.split(".")[:2]) for name, param in model.named_parameters() if param.requires_grad}


@pytest.mark.parametrize(
    "options", [{}, {"freeze_inactive": True}, {"update_ratio": 0.3}, {"exclude": "head"}], ids=str
)
def test_what_is_always_trained_gets_adamw_without_a_break(options):
    model, twin = new_model(), new_model()
    train(build("BAdam", model, always_train=["head", "layers.0.2"], **options), 3 * GAP + 1)
    train(torch.optim.AdamW(twin.parameters()), 3 * GAP + 1)
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        is_always = name.startswith(("head", "layers.0.2")) or ("update_ratio" in options and ours.ndim == 1)
        assert torch.allclose(ours, theirs, rtol=0, atol=1e-6) == is_always


def test_it_asks_for_gradients_beside_each_block_and_takes_no_turn():
    model = new_model()
    optimizer = build("BAdam", model, always_train="head", freeze_inactive=True)
    for block in ("layers.1", "layers.0", "embed.weight", "layers.1"):
        assert asking(model) == {block, "head.weight"}
        train(optimizer, GAP)
    description = frugal_opt.describe(optimizer)
    assert (description.parameters[-1].block, description.parameters[-1].method) == (None, "every turn: Adam")
    assert description.state_bytes == frugal_opt.state_bytes(optimizer)


def test_a_role_needs_no_names_and_a_prefix_no_block():
    model = new_model()
    build("BAdam", model.parameters(), always_train="embedding", freeze_inactive=True)
    assert asking(model) == {"embed.weight", "head.weight"}
    model = new_model()
    build("BAdam", model, blocks=["layers.0", "layers.1"], always_train="embed", freeze_inactive=True)
    assert asking(model) == {"embed.weight", "layers.1"}


def test_a_word_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match=r"always_train has 'layer'.*look like 'layers\."):
        build("BAdam", new_model(), always_train=["head", "layer"])
    with pytest.raises(ValueError, match=r"'layers\.0'.*named_parameters"):
        build("BAdam", new_model().parameters(), always_train="layers.0")


def test_it_may_change_in_mid_run():
    model = new_model()
    optimizer = train(build("BAdam", model), 1)
    optimizer.param_groups[0]["always_train"] = ["embed"]
    assert train(optimizer, 2 * GAP + 1, 1).state[model.embed.weight]["moment_step"] == 2 * GAP


@pytest.mark.parametrize("options", [{}, SAVINGS, {"update_ratio": 0.3, "master_weights": True}], ids=str)
def test_resuming_and_stepping_in_backward_change_nothing(options):
    def run(is_resumed, in_backward):
        model = new_model(torch.bfloat16)
        optimizer = build("BAdam", model, always_train="head", step_in_backward=in_backward, **options)
        for _ in range(2 * GAP + 1):
            model.loss().backward()
            optimizer.step()
            optimizer.zero_grad()
            if is_resumed:  # into an optimizer that learns the options from the checkpoint
                weights, saved = through_disk([model.state_dict(), optimizer.state_dict()])
                optimizer = build("BAdam", model := new_model(torch.bfloat16))
                model.load_state_dict(weights)
                optimizer.load_state_dict(saved)
        return snapshot(optimizer)

    expected = run(False, False)
    assert expected["state"][7]["moment_step"] == 2 * GAP + 1
    assert_same(run(True, False), expected)
    assert_same(run(False, True), expected)


def test_its_float32_copy_outlasts_the_turns():
    model = new_model(torch.bfloat16)
    master = [torch.nn.Parameter(param.detach().float()) for param in model.parameters()]
    optimizer, adamw = build("BAdam", model, lr=1e-4, always_train="head", **SAVINGS), torch.optim.AdamW(master, 1e-4)
    for step in range(3 * GAP):
        train(optimizer, step + 1, step)
        master[-1].grad = model.head.weight.grad.float()
        adamw.step()
    whole = model.head.weight.float() + optimizer.state[model.head.weight]["compensation"]
    torch.testing.assert_close(whole, master[-1], rtol=0, atol=3e-7)


@pytest.mark.parametrize("order", ["descending", "random"])
@pytest.mark.parametrize("ratio", [0.01, 0.25, 0.3, 0.6, 1])
def test_any_lap_of_turns_trains_every_entry_of_every_matrix(ratio, order):
    params = [parameter(*shape) for shape in [(48, 32), (32, 50), (2, 32, 33), (32, 4, 3, 3)]]
    optimizer = build("BAdam", params, update_ratio=ratio, block_order=order, update_gap=1, weight_decay=0)
    widths = [(columns, max(1, round(ratio * columns))) for columns in (32, 50, 33, 36)]
    history = [weights_of(train(optimizer, step + 1, step)) for step in range(math.ceil(50 / widths[1][1]) + 3)]
    for weights, (columns, width) in zip(zip(*history, strict=True), widths, strict=True):
        moved = torch.stack(weights).diff(dim=0).flatten(1) != 0
        assert (moved.sum(1) == width * moved.shape[1] // columns).all()
        assert moved.unfold(0, math.ceil(columns / width), 1).any(2).all()


def test_a_random_order_follows_the_seed_and_the_parameter():
    def shares(seed):
        params = [parameter(32, 40), parameter(32, 40)]
        optimizer = train(build("BAdam", params, update_ratio=0.25, block_order="random", seed=seed), 1)
        return [tuple(optimizer.state[param]["slots"].tolist()) for param in params]

    assert shares(0) == shares(0)
    assert len({*shares(0), *shares(1)}) == 4


def test_a_ratio_of_one_that_keeps_its_moments_is_adamw():
    ours = train(build("BAdam", new_model(), update_ratio=1, on_refresh="keep"), 5)
    theirs = train(torch.optim.AdamW(new_model().parameters()), 5)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=0, atol=1e-6)


def test_a_ratio_leaves_excluded_roles_as_they_are():
    model = new_model()
    optimizer = train(build("BAdam", model, update_ratio=0.25, exclude=["embedding", "head"]), GAP + 1)
    same = [torch.equal(*pair) for pair in zip(model.parameters(), new_model().parameters(), strict=True)]
    assert same == [True, *[False] * 6, True]
    assert frugal_opt.state_bytes(optimizer) == frugal_opt.describe(optimizer).state_bytes


@pytest.mark.parametrize("options", [{"freeze_inactive": True}, {"blocks": ["layers.0"]}], ids=str)
def test_a_ratio_has_no_blocks_of_parameters(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}=.*update_ratio.*Leave it out"):
        build("BAdam", new_model(), update_ratio=0.1, **options)


def test_a_pickle_that_lacks_the_options_goes_on():
    optimizer = train(build("BAdam", new_model()), 1)
    twin = pickle.loads(pickle.dumps(optimizer))
    for options in (twin.defaults, *twin.param_groups):
        del options["always_train"], options["update_ratio"]
    twin.param_groups[0]["format_version"] = 2
    assert_same(snapshot(train(pickle.loads(pickle.dumps(twin)), 3, 1)), snapshot(train(optimizer, 3, 1)))
