"""Stepping in backward through gradients that are huge, zero, rare or not finite."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from core.support import assert_same, build, every_variant, new_model, noise, snapshot, through_disk
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import frugal_opt
from frugal_opt.stepping import column_guard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

NORM_KEY = "last_grad_norm"
SIZES = (1.0, 0.5, 0.1, 0.01)  # of each tensor's gradient


def backward(params, step, factors):
    """Drawn gradients whose norm is about the factor. A factor of None leaves the tensor out."""
    terms = [
        (param * noise(param.shape, 100 * step + place).to(param.dtype)).sum() * (factor / param.numel() ** 0.5)
        for place, (param, factor) in enumerate(zip(params, factors, strict=True))
        if factor is not None and param.requires_grad
    ]
    sum(terms).backward()


def step_lengths(factors_at, steps, usual=1.0, sgd=False, exact=False, clip="global"):
    """(steps, tensors). With `sgd`, a step's length is the clipped gradient's norm."""
    params = [nn.Parameter(torch.zeros(16, 16, dtype=torch.float64)) for _ in SIZES]
    rule = {"projection": "empty", "lr": 1.0} if sgd else {}
    optimizer = frugal_opt.PartitionedOptimizer(params, weight_decay=0.0, **rule)
    if not exact:
        frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0, clip=clip)
    lengths = []
    for step in range(steps):
        before = torch.stack(params).detach()
        factors = zip(factors_at.get(step, [1] * 4), SIZES, strict=True)
        backward(params, step, [factor and factor * size * usual for factor, size in factors])
        if exact:
            nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        lengths.append((torch.stack(params).detach() - before).norm(dim=(1, 2)))
    return torch.stack(lengths)


SPIKE, ZERO = [1000] * 4, [0] * 4
ABSENT = {step: [1, 1, 1, None] for step in range(10)}
SPIKES = {
    "in every tensor": {10: SPIKE},
    "in the smallest tensor": {10: [1, 1, 1, 1000]},
    "on the second step": {1: SPIKE},
    "after zero gradients": {8: ZERO, 9: ZERO, 10: SPIKE},
    "after a NaN": {9: [1, math.nan, 1, 1], 10: SPIKE},
    "twice running": {9: SPIKE, 10: SPIKE},
}


@pytest.mark.parametrize(("spike", "usual"), [*((spike, 1.0) for spike in SPIKES), ("in every tensor", 30.0)])
def test_steps_are_of_their_usual_length_50_steps_after_a_spike(spike, usual):
    end = max(SPIKES[spike]) + 51
    spiked, calm = (step_lengths(factors, end, usual)[-5:].mean(0) for factors in (SPIKES[spike], {}))
    # A spike passes at up to 3 times the usual. Two of those among 60 steps leave sqrt(60 / 76) = 0.89.
    assert ((spiked / calm - 1).abs() < 0.15).all()


@pytest.mark.parametrize("usual", [0.01, 1.0, 30.0])
def test_a_spike_is_cut_near_to_where_exact_clipping_cuts_it_and_the_next_step_is_whole(usual):
    ours, exact = (step_lengths({5: SPIKE}, 7, usual, sgd=True, exact=exact) for exact in (False, True))
    assert (ours[5] < 3.5 * exact[5]).all()
    assert (ours[5] > 0.8 * exact[5]).all()
    torch.testing.assert_close(ours[6], exact[6], rtol=0.15, atol=0)


@pytest.mark.parametrize("before", [{}, ABSENT, {step: [1, 1, 1, 0] for step in range(10)}], ids=["run", "none", "0"])
def test_a_spike_in_a_first_gradient(before):
    at = len(before)
    lengths = step_lengths(before | {at: [1, 1, 1, 1e5]}, at + 1, sgd=True)
    assert lengths[at, 3] == pytest.approx(1.0)  # what exact clipping leaves of it


def test_a_first_step_is_bounded_however_many_tensors_there_are():
    params = [nn.Parameter(torch.zeros(4)) for _ in range(100)]
    optimizer = frugal_opt.PartitionedOptimizer(params, lr=1.0, projection="empty")
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    backward(params, 0, [1000] * 100)
    assert torch.stack(params).norm().item() == pytest.approx(3.0)


def test_clipping_by_tensor_stops_a_spike_and_remembers_nothing():
    spiked, calm = (step_lengths(factors, 3, sgd=True, clip="tensor") for factors in ({1: SPIKE}, {}))
    torch.testing.assert_close(spiked[1], torch.ones(4, dtype=torch.float64))
    torch.testing.assert_close(spiked[2], calm[2])


@pytest.mark.parametrize("idle", [None, 0, 1e-4])
def test_a_rarely_active_tensor_gets_its_whole_gradient(idle):
    factors = {step: [1, 1, 1 if step % 20 == 19 else idle, 1] for step in range(60)}
    ours, exact = (step_lengths(factors, 60, 0.5, sgd=True, exact=exact)[39::20] for exact in (False, True))
    torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("factors", [SPIKE, [1, 1, 1, 1000]])
def test_a_lasting_rise_is_followed_from_its_third_step(factors):
    rise = dict.fromkeys(range(3, 7), factors)
    ours, exact = (step_lengths(rise, 7, sgd=True, exact=exact)[5:] for exact in (False, True))
    torch.testing.assert_close(ours, exact, rtol=0.15, atol=0)


def test_each_of_badams_blocks_is_guarded_and_trains():
    model = new_model()
    params = list(model.parameters())
    optimizer = frugal_opt.BAdam(model, update_gap=3, freeze_inactive=True)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    for step in range(15):
        backward(params, step, [1000 if step % 3 == 0 else 1] * len(params))  # on each block's first step
        if step % 3 == 0:
            moments = [optimizer.state[param]["exp_avg"] for param in params if param.requires_grad]
            assert 0.5 < nn.utils.get_total_norm(moments) / (1 - 0.9) < 3.01
        optimizer.step()
    assert not any(map(torch.equal, params, new_model().parameters()))


def test_a_bucket_of_several_dtypes_is_clipped_as_each_would_be_alone(bucket_bytes):
    results = []
    for bound in (0, 2**20):
        bucket_bytes(bound)
        model = new_model()
        model.head.double(), model.embed.bfloat16()
        optimizer = build("AdamSN", model)
        handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
        for step, factors in enumerate([[1] * 8, [1000, 1, math.inf, 0, 1, 1000, 1, 1000]]):
            backward(list(model.parameters()), step, factors)
            optimizer.step()
        assert handle.skipped == 1
        results.append(snapshot(optimizer))
    assert_same(*results)


def tensors_of(optimizer, param):
    state = [value for value in optimizer.state[param].values() if torch.is_tensor(value) and value.ndim]
    return [tensor.detach().clone() for tensor in (param, *state)]


def assert_skips(name, options, dtype=torch.float32, bad=math.nan, in_step=False, **clipping):
    model = new_model(dtype)
    params, optimizer = list(model.parameters()), build(name, model, **options)
    handle = frugal_opt.step_in_backward(optimizer, **clipping)
    for step in range(6):
        spoiled = params[1::2] if step in (2, 4) else []
        before = [tensors_of(optimizer, param) for param in spoiled], snapshot(optimizer)["weights"]
        hooks = [param.register_hook(lambda grad: grad.index_fill(-1, torch.tensor(3), bad)) for param in spoiled]
        with handle.accumulate(in_step):
            backward(params, step, [1] * len(params))
        optimizer.step()
        assert_same([tensors_of(optimizer, param) for param in spoiled], before[0])
        assert handle.grad_norm.isfinite() == (not spoiled)
        assert name == "BAdam" or not any(map(torch.equal, params[::2], before[1][::2]))
        for hook in hooks:
            hook.remove()
    assert handle.skipped == 2
    assert all(tensor.isfinite().all() for param in params for tensor in tensors_of(optimizer, param))


@every_variant
def test_a_nan_gradient_changes_neither_its_weight_nor_its_state(name, options):
    assert_skips(name, options, max_grad_norm=1.0)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("in_step", [False, True])
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1.0, "clip": "tensor"}], ids=str)
def test_an_infinite_gradient_is_skipped_on_every_path(backend, in_step, clipping):
    assert_skips("LeanAdamW", {"backend": backend}, torch.bfloat16, -math.inf, in_step, **clipping)


@pytest.mark.parametrize("options", [{"state_dtype": "8bit"}, {"rounding": "kahan"}], ids=str)
def test_other_state_is_kept_too(options):
    if "state_dtype" in options:
        pytest.importorskip("bitsandbytes")
    assert_skips("LeanAdamW", options, torch.bfloat16, max_grad_norm=1.0)


@pytest.mark.parametrize("bad", [math.nan, 1e19], ids=["NaN in one expert", "only the norm overflows"])
def test_a_skipped_step_leaves_the_column_statistics_alone(bad):
    params = [torch.nn.Parameter(torch.zeros(2, 40, 32)) for _ in range(2)]
    optimizer = frugal_opt.AdamSN(params, role="matrix", column_guard=True)
    handle = frugal_opt.step_in_backward(optimizer)
    for step in range(column_guard.GAP):
        backward(params, step, [1, 1])
        optimizer.step()
    before = tensors_of(optimizer, params[0]), optimizer.state[params[1]]["column_sq"].clone()
    params[0].register_hook(lambda grad: grad.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(bad)))
    backward(params, column_guard.GAP, [1, 1])
    optimizer.step()
    assert handle.skipped == 1
    assert_same(tensors_of(optimizer, params[0]), before[0])
    assert (optimizer.state[params[1]]["column_sq"] != before[1]).all()


def started(name="LeanAdamW", **clipping):
    model = new_model()
    optimizer = build(name, model)
    return model, optimizer, frugal_opt.step_in_backward(optimizer, **{"max_grad_norm": 1.0} | clipping)


def train(model, optimizer, factors, start=0):
    for step, factor in enumerate(factors, start):
        backward(list(model.parameters()), step, [factor] * 7 + [1])
        optimizer.step()
    return snapshot(optimizer)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_leaves_the_remembered_norms_alone(bad):
    model, optimizer, _ = started()
    remembered = train(model, optimizer, [1, 2])["param_groups"][0][NORM_KEY]
    assert min(remembered) > 0
    assert train(model, optimizer, [bad])["param_groups"][0][NORM_KEY] == remembered


def test_a_first_gradient_that_is_not_finite():
    model, optimizer, handle = started()
    weights = train(model, optimizer, [math.nan, 1, 1])["weights"]
    assert handle.skipped == 1
    assert all(weight.isfinite().all() for weight in weights)
    assert not any(map(torch.equal, weights, new_model().parameters()))


def resumed_from(model, optimizer, route, folder, edit=lambda saved: None, has_handle=True):
    twin, twin_optimizer, handle = started()
    if not has_handle:
        handle.remove()
    if route == "torch.save":
        saved = through_disk(optimizer.state_dict())
        edit(saved)
        twin.load_state_dict(model.state_dict())
        twin_optimizer.load_state_dict(saved)
        return twin, twin_optimizer, handle
    options = StateDictOptions(flatten_optimizer_state_dict=route == "flattened")
    weights, state = get_state_dict(model, optimizer, options=options)
    edit(state)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    loaded = dict(zip(("model", "optimizer"), get_state_dict(twin, twin_optimizer, options=options), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        twin, twin_optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"], options=options
    )
    return twin, twin_optimizer, handle


every_route = pytest.mark.parametrize("route", ["torch.save", "distributed", "flattened"])


@every_route
def test_what_a_handle_remembers_loads_before_there_is_a_handle(route, tmp_path):
    def run(model, optimizer):
        backward(list(model.parameters()), 0, [1] * 8)
        backward(list(model.parameters()), 1, [1] * 7 + [None])
        optimizer.step()
        return snapshot(optimizer)

    model, optimizer, _ = started(micro_batches=2)
    run(model, optimizer)
    twin, twin_optimizer, _ = resumed_from(model, optimizer, route, tmp_path, has_handle=False)
    frugal_opt.step_in_backward(twin_optimizer, max_grad_norm=1.0, micro_batches=2)
    assert_same(run(twin, twin_optimizer), run(model, optimizer))


@every_route
def test_resuming_between_two_spikes(route, tmp_path):
    model, optimizer, _ = started()
    train(model, optimizer, [1, 2, 1000])
    twin, twin_optimizer, _ = resumed_from(model, optimizer, route, tmp_path)
    assert_same(train(twin, twin_optimizer, [1000, 1, 1], 3), train(model, optimizer, [1000, 1, 1], 3))


@every_route
@pytest.mark.parametrize("norm", [2.5, math.nan, None])
def test_a_checkpoint_that_holds_only_the_last_norm_loads(route, norm, tmp_path):
    def as_released(saved):
        holder = saved["param_groups"][0] if "param_groups" in saved else saved
        holder.update({key: norm for key in holder if key.endswith(NORM_KEY)})

    model, optimizer, _ = started()
    train(model, optimizer, [1])
    assert optimizer.param_groups[0].keys() - build("LeanAdamW", model).param_groups[0].keys() == {NORM_KEY}
    twin, twin_optimizer, handle = resumed_from(model, optimizer, route, tmp_path, as_released)
    assert handle.grad_norm == (2.5 if norm == 2.5 else None)
    weights = train(twin, twin_optimizer, [1000, 1])["weights"]
    assert all(weight.isfinite().all() for weight in weights)
    assert not any(map(torch.equal, weights, model.parameters()))


@pytest.mark.parametrize("clipping", [{"clip": "tensor"}, {"max_grad_norm": None}], ids=str)
def test_the_other_modes_add_no_key_that_a_checkpoint_could_lack(clipping):
    model, optimizer, _ = started(**clipping)
    assert train(model, optimizer, [1])["param_groups"][0].keys() == build("LeanAdamW", model).param_groups[0].keys()


@pytest.mark.parametrize("damaged", [[1.0, math.nan, 1.0], [1.0], "1.0", [1.0, -1.0]], ids=str)
def test_damaged_norms_are_refused_and_nothing_is_loaded(damaged):
    model, optimizer, _ = started()
    train(model, optimizer, [1])
    saved = through_disk(optimizer.state_dict())
    saved["param_groups"][0][NORM_KEY] = damaged
    before = train(model, optimizer, [1])
    with pytest.raises(ValueError, match=f"damaged.*{NORM_KEY}"):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_a_group_added_later_is_guarded_and_the_others_keep_their_history():
    model = new_model()
    optimizer = frugal_opt.PartitionedOptimizer(model.layers, lr=1.0, weight_decay=0.0, projection="empty")
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    backward(list(model.layers.parameters()), 0, [1e-3, 1, 1, 1, 1, 1])
    optimizer.step()
    optimizer.add_param_group({"params": model.head.parameters()})
    before = snapshot(optimizer)["weights"]
    backward([*model.layers.parameters(), model.head.weight], 1, [1000] * 7)
    lengths = [(new - old).norm() for new, old in zip(snapshot(optimizer)["weights"], before, strict=True)]
    assert 0 < lengths[0] < 3e-3
    assert lengths[-1].item() == pytest.approx(1.0)
