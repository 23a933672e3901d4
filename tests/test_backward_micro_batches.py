"""`step_in_backward(micro_batches=k)`: each pass takes a part of the step, and the options stay the whole step's."""

import copy
import math

import pytest
import torch
from core.support import (
    NAMES,
    assert_same,
    build,
    every_class,
    new_model,
    noise,
    parameter,
    snapshot,
    takes,
    through_disk,
    weights_of,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import frugal_opt

K = 3
every_class_that_can = pytest.mark.parametrize("name", [name for name in NAMES if name != "LeanMuon"])


def loss_of(model, number, forward=None):
    tokens = torch.randint(50, (12,), generator=torch.Generator().manual_seed(number))
    return nn.functional.cross_entropy((forward or model)(tokens), tokens.roll(1))


def train(model, optimizer, steps, passes=K, forward=None):
    for step in steps:
        for index in range(passes):
            (loss_of(model, step * passes + index, forward) / passes).backward()
            assert all(param.grad is None for param in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


def give(params, grads):
    """One backward pass."""
    torch.autograd.backward(params, grads)


def for_a_small_batch(name):
    """The options under which ordinary steps on each undivided loss equal the micro-steps of a class's own."""
    defaults = build(name, [parameter(2)]).defaults
    rate, eps = {"SGDSM": (1 / K, 0), "AdaGradSN": (1, K), "AdaGradSNSM": (1, K)}.get(name, (K**-0.5, K**0.5))
    options = {"lr": 1e-2 * rate, "eps": 1e-4 * eps, "betas": [beta ** (1 / K) for beta in defaults.get("betas", ())]}
    options |= {beta: defaults.get(beta, 0) ** (1 / K) for beta in ("momentum", "alpha")}
    if name == "PartitionedOptimizer":  # its remainder takes SGD's steps, beside Adam's
        options["state_free_lr_scale"] = K**-0.5
    return {option: value for option, value in options.items() if takes(name, option)}


@every_class_that_can
def test_equals_small_steps_with_rescaled_options(name):
    shared = {gap: 100 for gap in ("update_gap", "update_proj_gap") if takes(name, gap)} | {"weight_decay": 0.0}
    shared |= {"column_guard": False} if takes(name, "column_guard") else {}  # it keeps the pace of whole steps
    ours, theirs = new_model(torch.float64), new_model(torch.float64)
    optimizer = build(name, ours, lr=1e-2, **shared, **({"eps": 1e-4} if takes(name, "eps") else {}))
    frugal_opt.step_in_backward(optimizer, micro_batches=K)
    train(ours, optimizer, range(3))

    small = build(name, theirs, **shared, **for_a_small_batch(name))
    for number in range(3 * K):
        loss_of(theirs, number).backward()
        small.step()
        small.zero_grad()
    torch.testing.assert_close(weights_of(optimizer), weights_of(small), rtol=1e-7, atol=1e-9)
    assert not torch.equal(ours.head.weight, new_model(torch.float64).head.weight)


@pytest.mark.parametrize("name", ["LeanAdamW", "Frugal", "AdaGradSNSM"])
def test_the_kernels_agree_with_torch(name):
    ends = []
    for backend in ("auto", "torch"):
        model = new_model()
        optimizer = build(name, model, backend=backend, lr=1e-3)
        frugal_opt.step_in_backward(optimizer, micro_batches=K)
        ends.append(train(model, optimizer, range(1))["weights"])
    torch.testing.assert_close(*ends)


@every_class_that_can
def test_options_counts_and_turns_are_those_of_whole_steps(name):
    def run(passes):
        model = new_model()
        optimizer = build(name, model)
        frugal_opt.step_in_backward(optimizer, micro_batches=passes)
        before = optimizer.state_dict()["param_groups"]
        with model.head.weight.register_hook(lambda _: seen.append(optimizer.param_groups[0]["lr"])):
            saved = train(model, optimizer, range(5), passes)
        assert set(seen) <= {before[0]["lr"]}
        counts = [{key: value for key, value in state.items() if not value.ndim} for state in saved["state"].values()]
        return saved["param_groups"], counts

    seen = []
    assert_same(run(K), run(1))


def test_the_state_has_the_scale_that_accumulation_gives_it():
    """So a checkpoint, AdamW's too, goes on with any number of micro-batches."""
    mean, states = 0.1 * noise((50_000,), 0), []
    for passes in (1, 8):
        param = parameter(50_000)
        optimizer = frugal_opt.LeanAdamW([param], betas=(0.9, 0.9))
        frugal_opt.step_in_backward(optimizer, micro_batches=passes)
        generator = torch.Generator().manual_seed(1)
        for _ in range(10):
            for part in ((mean + 3 * torch.randn(8, 50_000, generator=generator)) / 8).view(passes, -1, 50_000):
                give([param], [part.sum(0)])
            optimizer.step()
        states.append(optimizer.state[param])
    whole, split = ([state["exp_avg"].norm().item(), state["exp_avg_sq"].mean().item()] for state in states)
    assert split == pytest.approx(whole, rel=0.02)


def test_decay_is_the_whole_steps_even_where_a_part_of_it_would_round_away():
    ours, theirs = parameter(100), parameter(100)
    optimizer, adamw = (
        cls([param], lr=1e-5, weight_decay=0.05)
        for cls, param in ((frugal_opt.LeanAdamW, ours), (torch.optim.AdamW, theirs))
    )
    frugal_opt.step_in_backward(optimizer, micro_batches=32)
    for _ in range(32):
        give([ours], [torch.zeros(100)])
    theirs.grad = torch.zeros(100)
    adamw.step()
    assert torch.equal(ours, theirs) and not torch.equal(ours, parameter(100))


def test_each_pass_rounds_with_noise_of_its_own():
    param = nn.Parameter(torch.ones(20_000, dtype=torch.bfloat16))
    optimizer = frugal_opt.SGDSM([param], lr=2**-8, momentum=0.0, rounding="stochastic")  # one unit in the last place
    frugal_opt.step_in_backward(optimizer, micro_batches=4)
    for _ in range(4):
        give([param], [torch.full_like(param, 1 / 4)])
    assert (param == 1).float().mean() == pytest.approx(0.75**4, abs=0.02)


@pytest.mark.parametrize("shared", [0.0, 0.3, 1.0])
def test_the_norm_is_that_of_the_accumulated_gradient(shared):
    params = [parameter(40), parameter(300, 200), nn.Parameter(torch.zeros(256, 128).T)]
    optimizer = frugal_opt.LeanAdamW(params)
    handle = frugal_opt.step_in_backward(optimizer, micro_batches=8)
    passes = [
        [shared * noise(param.shape, 0) + (1 - shared) * noise(param.shape, seed) for param in params]
        for seed in range(1, 9)
    ]
    for grads in passes:
        give(params, [grad.clone() for grad in grads])
    optimizer.step()
    exact = nn.utils.get_total_norm([sum(grads) for grads in zip(*passes, strict=True)])
    assert handle.grad_norm.item() == pytest.approx(exact.item(), rel=0.02)


@pytest.mark.parametrize("are_alike", [False, True])
def test_a_clipped_step_has_the_length_that_accumulation_gives_it(are_alike):
    param = parameter(2000)
    optimizer = frugal_opt.SGDSM([param], lr=1.0, momentum=0.0)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=0.5, micro_batches=4)
    for step in range(3):
        before = param.detach().clone()
        for index in range(4):
            give([param], [noise((2000,), 0 if are_alike else 4 * step + index) / 4])
        optimizer.step()
    assert (param - before).norm().item() == pytest.approx(0.5, rel=0.05)


@pytest.mark.parametrize("clip", ["global", "tensor"])
def test_a_spike_in_one_micro_batch_is_held_back_and_a_nan_is_skipped(clip):
    param = parameter(2000)
    optimizer = frugal_opt.SGDSM([param], lr=1.0, momentum=0.0)
    handle = frugal_opt.step_in_backward(optimizer, 1.0, clip, micro_batches=4)
    lengths = []
    for factor in (1e6, math.nan, 1e-3, 1e-3):
        before = param.detach().clone()
        give([param], [factor * noise((2000,), 1)])
        lengths.append((param - before).norm().item())
    optimizer.step()
    assert lengths == pytest.approx([1 / 2, 0, *[1e-3 * noise((2000,), 1).norm().item()] * 2], rel=1e-3)
    assert handle.skipped == 1 and not handle.grad_norm.isfinite()


@every_class
def test_resumes_bit_for_bit(name):
    def start():
        model = new_model(torch.bfloat16)
        optimizer = build(name, model)
        frugal_opt.step_in_backward(optimizer, max_grad_norm=0.1, micro_batches=2)
        return model, optimizer

    if name == "LeanMuon":
        with pytest.raises(ValueError, match=r"orthogonalised.*LeanAdamW"):
            start()
        return
    unbroken, resumed = start(), start()
    train(*unbroken, range(1), 2)
    for saved, fresh in zip(unbroken, resumed, strict=True):
        fresh.load_state_dict(through_disk(saved.state_dict()))
    assert_same(train(*resumed, range(1, 3), 2), train(*unbroken, range(1, 3), 2))


def test_a_short_group_is_a_share_of_a_step_or_a_whole_one():
    param = nn.Parameter(torch.zeros(1))
    optimizer = frugal_opt.SGDSM([param], lr=1.0, momentum=0.0)
    handle = frugal_opt.step_in_backward(optimizer, micro_batches=4)
    for count, passes, end in ((4, 2, -0.5), (4, 4, -1.5), (2, 2, -2.5), (1, 1, -3.5)):
        handle.micro_batches = count
        for _ in range(passes):
            (param.sum() / count).backward()
        optimizer.step()
        assert (param.item(), handle.grad_norm.item()) == pytest.approx((end, passes / count))
    assert optimizer.state[param]["step"] == 4


def with_a_rare_parameter(name, used_in, steps, in_backward=True, saved=None):
    """Of 16 passes, the second matrix takes part in those that `used_in(step)` names."""
    params = [nn.Parameter(torch.zeros(48, 48)) for _ in range(2)]
    options = {"projection": "columns"} if name == "Frugal" else {}
    optimizer = getattr(frugal_opt, name)(params, lr=1e-3, weight_decay=0.0, **options)
    if in_backward:
        frugal_opt.step_in_backward(optimizer, micro_batches=16)
    if saved:
        optimizer.load_state_dict(through_disk(saved.state_dict()))
        for param, weight in zip(params, weights_of(saved), strict=True):
            param.data.copy_(weight)
    grad = noise((48, 48), 0) / 16
    for step in steps:
        for index in range(16):
            used = params if index in used_in(step) else params[:1]
            give(used, [grad.clone() for _ in used])
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "Frugal", "SGDSM"])
@pytest.mark.parametrize("used_in", [lambda _: [0], lambda _: [15], lambda step: [7 * step % 16]])
def test_a_parameter_that_one_pass_uses_moves_as_far_as_under_accumulation(name, used_in):
    ours, exact = (with_a_rare_parameter(name, used_in, range(12), mode) for mode in (True, False))
    assert weights_of(ours)[1].norm().item() == pytest.approx(weights_of(exact)[1].norm().item(), rel=0.15)
    assert [state["step"] for state in ours.state.values()] == [12, 12]


def test_the_passes_that_a_parameter_has_sat_out_survive_a_checkpoint():
    def run(steps, saved=None):
        return with_a_rare_parameter("LeanAdamW", lambda _: [3], steps, saved=saved)

    assert_same(snapshot(run([1], saved=run([0]))), snapshot(run([0, 1])))


def test_a_weight_that_reentrant_segments_share_steps_in_every_pass():
    ends = []
    for wrap in (lambda layer, x: layer(x), lambda layer, x: checkpoint(layer, x, use_reentrant=True)):
        model = new_model()
        optimizer = build("LeanAdamW", model)
        frugal_opt.step_in_backward(optimizer, micro_batches=K)

        def forward(tokens, model=model, wrap=wrap):
            first, second = model.layers
            return model.head(wrap(first, wrap(second, wrap(first, model.embed(tokens)))))

        ends.append(train(model, optimizer, range(2), forward=forward))
    assert_same(*ends)


def test_passes_under_accumulate_join_the_next_micro_batch():
    ends = []
    for is_split in (False, True):
        param = parameter(8)
        optimizer = frugal_opt.LeanAdamW([param])
        handle = frugal_opt.step_in_backward(optimizer, micro_batches=2)
        for seed in (1, 2):
            with handle.accumulate():
                give([param], [noise((8,), seed) * (is_split / 2)])
            give([param], [noise((8,), seed) * (1 - is_split / 2)])
        optimizer.step()
        ends.append(snapshot(optimizer))
    assert_same(*ends)


def test_one_pass_too_many_is_refused_and_the_step_can_still_end():
    model = new_model()
    optimizer = build("LeanAdamW", model)
    handle = frugal_opt.step_in_backward(optimizer, micro_batches=2)
    loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match="cannot change within a step"):
        handle.micro_batches = 3
    with pytest.raises(RuntimeError, match="pass max_grad_norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    loss_of(model, 1).backward()
    before = weights_of(optimizer)
    with pytest.raises(RuntimeError, match="micro_batches=2, and this is one backward pass more"):
        loss_of(model, 2).backward()
    optimizer.step()
    assert_same(weights_of(optimizer), before)
    train(model, optimizer, range(1), 2)
    assert (handle.micro_batches, copy.deepcopy(handle).micro_batches) == (2, 1)


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "2", None])
def test_a_count_that_is_none_is_refused(count):
    with pytest.raises(ValueError, match="whole number, 1 or more"):
        frugal_opt.step_in_backward(build("LeanAdamW", new_model()), micro_batches=count)


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [
        ("Frugal", {"stateful": "lion"}, "stateful='adam'"),
        ("BAdam", {"state_dtype": "8bit"}, "state_dtype='bfloat16'"),
        ("AdamSN", {"state_bits": 4}, "state_bits=32"),
        ("LeanAdamW", {"state_dtype": "bfloat16", "rounding": "nearest"}, "rounding='auto'"),
    ],
)
def test_what_is_unsound_in_micro_steps_is_refused_before_a_weight_moves(name, options, remedy):
    params = [parameter(128, 128) for _ in range(5)]
    with pytest.raises(ValueError, match=rf"{remedy}.*handle\.accumulate"):
        frugal_opt.step_in_backward(build(name, params[:4], **options), micro_batches=2)

    optimizer = build(name, params[:4])
    frugal_opt.step_in_backward(optimizer, micro_batches=2)
    optimizer.add_param_group({"params": params[4:], **options})
    with pytest.raises(ValueError, match=remedy):
        sum(param.sum() for param in params).backward()
    assert_same(weights_of(optimizer), [parameter(128, 128).detach()] * 5)
