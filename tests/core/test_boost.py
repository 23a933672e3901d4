"""Longer first steps go to a table that starts as noise and feeds layers, and to a trained matrix under LeanMuon."""

import pytest
import torch
from core.support import assert_same, noise, parameter, through_disk, train, weights_of

import frugal_opt

LR, TOKENS = 1e-3, 600


def language_model(width=128, layers=1):
    layer = [*[(width, width)] * 4, (2 * width, width), (width, 2 * width), (width,)]
    return [parameter(*shape) for shape in [(TOKENS, width), *layer * layers, (TOKENS, width)]]


def lean(params, **options):
    ends = {0: "embedding", len(params) - 1: "head"}
    groups = [{"params": [param], "role": ends.get(place)} for place, param in enumerate(params)]
    return frugal_opt.LeanAdamW(groups, LR, weight_decay=0, max_step=None, **options)


def as_if_trained(params):
    for table in (params[0], params[-1]):
        table.data += noise((TOKENS, 1), 1)  # a direction that the tokens share
    return params


def moves(params, step, **options):
    """Of every parameter in one step, with the run's count moved on to `step`."""
    optimizer = train(lean(params, **options), 1)
    for state in optimizer.state.values():
        state["step"].fill_(step - 1)
    for param in params:  # the boost is not measured again
        param.data.zero_()
    return weights_of(train(optimizer, 2, 1))


@pytest.mark.parametrize("head_momentum", [False, True])
@pytest.mark.parametrize(
    ("width", "step", "boost"), [(64, 2, 4), (128, 200, 8), (256, 2, 8), (128, 800, 4), (128, 20_000, 1)]
)
def test_the_boost_follows_the_width_and_fades(width, step, boost, head_momentum):
    auto, fixed = (
        moves(language_model(width), step, embedding_lr_scale=scale, head_momentum=head_momentum)
        for scale in ("auto", boost)
    )
    torch.testing.assert_close(auto, fixed, rtol=0, atol=1e-4 * LR)


@pytest.mark.parametrize("make", [lambda: as_if_trained(language_model()), lambda: language_model(layers=0)])
def test_a_trained_table_and_one_that_feeds_no_layers_get_none(make):
    assert_same(moves(make(), 2), moves(make(), 2, embedding_lr_scale=1))


def test_a_table_that_began_with_a_number_gets_none_later():
    optimizer = train(lean(params := language_model(), embedding_lr_scale=1), 1)
    for group in optimizer.param_groups:
        group["embedding_lr_scale"] = "auto"
    assert int(train(optimizer, 2, 1).state[params[0]]["boost"]) == 1


def test_a_resumed_run_keeps_the_boost_that_its_first_step_found():
    saver, params = train(lean(language_model()), 1), as_if_trained(language_model())
    resumed = lean(params)
    resumed.load_state_dict(through_disk(saver.state_dict()))
    assert [int(train(resumed, 2, 1).state[params[place]]["boost"]) for place in (0, -1)] == [8, 8]
    assert "boost 8" in frugal_opt.describe(resumed).parameters[0].method


def test_a_run_taken_over_from_adamw_gets_none():
    params = language_model()
    optimizer = lean(params)
    frugal_opt.convert(train(torch.optim.AdamW(params), 1), optimizer)
    assert [int(train(optimizer, 2, 1).state[params[place]]["boost"]) for place in (0, -1)] == [1, 1]


def sinusoids(order):
    angles = torch.arange(TOKENS)[:, None] * torch.logspace(0, -4, 64)
    both = torch.stack([angles.sin(), angles.cos()], 1)
    return (both if order == "halves" else both.mT).flatten(1)


TABLES = {
    "normal": (lambda table: table, 8),
    "uniform": (lambda table: torch.erf(table / 2**0.5) * 1e-3, 8),
    "with a padding row": (lambda table: table * (torch.arange(TOKENS) > 0)[:, None], 8),
    "sinusoids in halves": (lambda _: sinusoids("halves"), 1),
    "sinusoids in pairs": (lambda _: sinusoids("pairs"), 1),
    "shuffled sinusoids": (lambda _: sinusoids("halves")[noise((TOKENS,), 1).argsort()], 1),
    "smooth": (lambda table: table + table.roll(1, 0) / 2, 1),
    "whitened": (lambda table: torch.linalg.qr(table).Q, 1),
    "rows of many lengths": (lambda table: table * noise((TOKENS, 1), 1).mul(0.4).exp(), 1),
    "columns of many lengths": (lambda table: table * noise((128,), 1).mul(0.2).exp(), 1),
    "zeros": (torch.zeros_like, 1),
}


@pytest.mark.parametrize("kind", TABLES)
def test_only_independent_draws_are_noise(kind):
    (change, boost), params = TABLES[kind], language_model()
    params[0].data = change(params[0].data).contiguous()
    assert frugal_opt.describe(lean(params)).parameters[0].remainder_rate == pytest.approx(boost * LR)


@pytest.mark.parametrize("cls", [frugal_opt.LeanAdamW, frugal_opt.LeanMuon])
@pytest.mark.parametrize("how", ["group", "schedule"])
@pytest.mark.parametrize("factor", [8, 0.5])
def test_a_table_that_has_a_rate_of_its_own_gets_none(cls, how, factor):
    def run(**options):
        embedding, *layers, head = language_model()
        own = {"lr": factor * LR} if how == "group" else {}
        optimizer = cls([{"params": [embedding, head], **own}, {"params": layers}], LR, **options)
        ramps = [lambda step: step * (factor if how == "schedule" else 1), lambda step: step]  # both begin at zero
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, ramps)
        for step in range(3):
            train(optimizer, step + 1, step)
            schedule.step()
        return weights_of(optimizer)

    assert_same(run(), run(embedding_lr_scale=1))


def muons_move(weight, step=1, **options):
    """The root mean square of that step, in units of the rate."""
    optimizer = frugal_opt.LeanMuon([weight], LR, weight_decay=0, role="matrix", **options)
    if step > 1:
        train(optimizer, 1).state[weight]["step"].fill_(step - 1)
    before = weight.detach().clone()
    return float((weights_of(train(optimizer, 2, 1))[0] - before).square().mean().sqrt() / LR)


MATRICES = {
    "normal": (lambda matrix: matrix, 1),
    "positive": (lambda matrix: torch.erf(matrix) + 1, 1),
    "heavy tails": (lambda matrix: matrix**3, 1),
    "orthogonal": (lambda matrix: torch.linalg.qr(matrix).Q, 1),
    "zeros": (torch.zeros_like, 1),
    "constant": (lambda matrix: torch.full_like(matrix, 0.1), 1),
    "rows of many lengths": (lambda matrix: matrix * noise((128, 1), 1).mul(0.25).exp(), 5),
    "columns of many lengths": (lambda matrix: matrix * noise((96,), 1).mul(0.25).exp(), 5),
}


@pytest.mark.parametrize("kind", MATRICES)
def test_leanmuon_boosts_only_a_trained_matrix(kind):
    change, boost = MATRICES[kind]
    auto, fixed = (torch.nn.Parameter(change(noise((128, 96), 2)).contiguous()) for _ in range(2))
    assert frugal_opt.describe(frugal_opt.LeanMuon([auto], LR)).parameters[0].rate == boost * LR / 4
    assert muons_move(auto) == pytest.approx(boost * muons_move(fixed, update_rms=0.25), rel=0.01)


@pytest.mark.parametrize(("step", "boost"), [(200, 5), (800, 2.5), (6000, 1)])
def test_leanmuons_boost_fades(step, boost):
    auto, fixed = (torch.nn.Parameter(noise((128, 96), 2) * noise((96,), 1)) for _ in range(2))
    assert muons_move(auto, step) == pytest.approx(boost * muons_move(fixed, step, update_rms=0.25), rel=0.01)


def test_a_pretraining_run_of_leanmuon_gets_no_boost_by_resuming():
    saver, weight = train(frugal_opt.LeanMuon([parameter(128, 96)]), 1), parameter(128, 96)
    weight.data *= noise((96,), 1)
    resumed = frugal_opt.LeanMuon([weight])
    resumed.load_state_dict(through_disk(saver.state_dict()))
    assert int(train(resumed, 2, 1).state[weight]["boost"]) == 1


@pytest.mark.parametrize(("first", "then"), [(0.25, "auto"), ("auto", 0.25)])
def test_a_number_for_update_rms_at_any_time_means_no_boost(first, then):
    optimizer = frugal_opt.LeanMuon([torch.nn.Parameter(noise((128, 96), 2) * noise((96,), 1))], LR, update_rms=first)
    train(optimizer, 1).param_groups[0]["update_rms"] = then
    assert frugal_opt.describe(train(optimizer, 2, 1)).parameters[0].rate == LR / 4


def test_describing_a_matrix_keeps_no_copy_of_it():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        frugal_opt.describe(frugal_opt.LeanMuon([parameter(128, 96)]))
    assert not saved


def test_weights_with_no_values_get_none():
    weight = torch.zeros(64, 64, device="meta", requires_grad=True)
    optimizer, weight.grad = frugal_opt.LeanMuon([weight]), torch.zeros_like(weight)
    optimizer.step()
    assert optimizer.state[weight]["boost"] == 1
