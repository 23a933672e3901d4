"""Which 16-bit weights keep a correction by default, and what it is worth."""

import copy

import pytest
import torch
from torch import nn

import frugal_opt

BF16, F16 = torch.bfloat16, torch.float16
CLASSES = [name for name in frugal_opt.__all__ if name[0].isupper()]


def matrix(spread=0.017, dtype=BF16, shape=(64, 64)):
    return nn.Parameter((torch.randn(shape, generator=torch.Generator().manual_seed(0)) * spread).bfloat16().to(dtype))


def step(optimizer, count=1, passes=1, first=0):
    for number in range(first * passes, (first + count) * passes):
        for param in (param for group in optimizer.param_groups for param in group["params"] if param.requires_grad):
            steady, noise = (
                torch.randn(param.shape, generator=torch.Generator().manual_seed(each)) for each in (-1, number)
            )
            (param * (steady + 10 * noise).to(param.dtype)).sum().backward()
        if (number + 1) % passes == 0:
            optimizer.step()
            optimizer.zero_grad()


def keeps_bits(optimizer):
    """`describe` tells before the first step what the state shows after it."""
    foreseen = frugal_opt.describe(optimizer)
    step(optimizer)
    assert foreseen.state_bytes == frugal_opt.state_bytes(optimizer)
    return "4 correction bits" in foreseen.parameters[0].method


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(
    ("spread", "lr", "passes", "expected"),
    [(0.017, 1e-5, 1, True), (0.02, 3e-4, 1, False), (0.2, 3e-4, 1, True), (0.02, 3e-4, 32, True), (0, 1e-5, 1, True)],
)
def test_the_choice_follows_the_rate_the_weights_and_the_micro_batches(dtype, spread, lr, passes, expected):
    optimizer = frugal_opt.LeanAdamW([matrix(spread, dtype)], lr, step_in_backward={"micro_batches": passes})
    assert keeps_bits(optimizer) == expected


def test_stochastic_rounding_keeps_no_bits_and_a_correction_half_a_byte():
    sizes = [
        frugal_opt.describe(frugal_opt.LeanAdamW([matrix()], 1e-5, rounding=each)) for each in ("stochastic", "auto")
    ]
    assert sizes[1].state_bytes - sizes[0].state_bytes == 64 * 64 / 2


@pytest.mark.parametrize("warm_up", ["by hand", "LinearLR", "OneCycleLR"])
def test_a_warm_up_is_not_taken_for_a_small_rate(warm_up):
    optimizer = frugal_opt.LeanAdamW([matrix()], 1e-6 if warm_up == "OneCycleLR" else 1e-3)
    if warm_up == "by hand":
        optimizer.param_groups[0]["lr"] = 1e-6
    elif warm_up == "LinearLR":
        torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3)
    else:
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 100)
    assert not keeps_bits(optimizer)


def error_after(name, dtype, shape, spread=0.017, **options):
    ends = []
    for own in (torch.float32, dtype):
        weight = matrix(spread, own, shape)
        weight.data += len(shape) == 1
        weight.data = weight.data.bfloat16().to(own)
        step(getattr(frugal_opt, name)([weight], 1e-5, weight_decay=0, **options), 300)
        ends.append(weight.detach().float())
    return (ends[1] - ends[0]).std()


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize(("name", "shape"), [("LeanAdamW", (64, 64)), ("LeanAdamW", (4096,)), ("AdamSN", (40, 99))])
def test_a_correction_takes_most_of_the_noise_away(name, shape, backend):
    errors = [error_after(name, BF16, shape, rounding=each, backend=backend) for each in ("auto", "stochastic")]
    assert errors[0] < 0.4 * errors[1]


@pytest.mark.parametrize("name", CLASSES)
def test_a_run_resumes_bit_for_bit_into_an_optimizer_that_would_choose_otherwise(name):
    def built(weights, lr):
        gap = {"update_gap": 2} if name in ("BAdam", "Frugal") else {}
        return getattr(frugal_opt, name)(weights, lr, **gap)

    weights = [matrix(shape=shape) for shape in ((64, 64), (33, 65), (64, 40), (48, 48), (48,))]
    step(optimizer := built(weights, 1e-5), 3)
    twins = copy.deepcopy(weights)
    (resumed := built(twins, 1e-2)).load_state_dict(optimizer.state_dict())
    for each in (optimizer, resumed):
        step(each, 4, first=3)
    assert all(map(torch.equal, weights, twins))
    assert all(state["compensation"].numel() for state in resumed.state.values())  # also in a block that rests


def test_a_zeroed_weight_stays_zero_whatever_its_correction_was():
    step(optimizer := frugal_opt.LeanAdamW([weight := matrix()], 1e-5), 5)
    weight.data.zero_()
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    assert not weight.any()


def test_a_cast_in_mid_run_drops_the_correction_or_adds_it():
    step(optimizer := frugal_opt.LeanAdamW([weight := matrix()], 1e-5), 2)
    for dtype in (torch.float32, BF16):
        weight.data = weight.data.to(dtype)
        step(optimizer)
        assert ("compensation" in optimizer.state[weight]) == (dtype == BF16)
    assert optimizer.state[weight]["step"] == 4


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_weights_show_all_of_a_change_that_is_far_below_their_spacing(dtype):
    start, optimizer = (
        (weight := matrix(0.2, dtype, (256, 256))).float(),
        frugal_opt.AdamSN([weight], 1e-5, weight_decay=0),
    )
    for _ in range(5):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert (start - weight.float()).mean().item() == pytest.approx(5e-5, rel=0.06)


def test_the_rate_is_that_of_a_converted_run_or_of_a_schedule_over_a_rate_of_one():
    step(adamw := torch.optim.AdamW([weight := matrix()], 1e-5))
    frugal_opt.convert(adamw.state_dict(), converted := frugal_opt.LeanAdamW([weight]))
    torch.optim.lr_scheduler.LambdaLR(scheduled := frugal_opt.LeanAdamW([matrix()], 1.0), lambda step: 1e-5)
    assert keeps_bits(converted) and keeps_bits(scheduled)
