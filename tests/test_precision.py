"""16-bit weights and small state: stochastic rounding, Kahan compensation and 8-bit moments."""

import copy
import functools
import io
import sys

import pytest
import torch

import frugal_opt
from frugal_opt.numerics import correction, quantization, rounding

CLASSES = [name for name in frugal_opt.__all__ if name[0].isupper()]
backends = pytest.mark.parametrize("backend", ["torch", "auto"])


def ones(dtype, shape=(96, 96)):
    return torch.nn.Parameter(torch.ones(shape, dtype=dtype))


def whole(weight, optimizer):
    kept = optimizer.state[weight].get("compensation", torch.zeros(0))
    if kept.numel() and kept.dtype == torch.int8:
        return correction.join(correction.Parts(weight.detach(), kept), 4).double()
    return weight.detach().double() + (kept if kept.numel() else 0)


@functools.cache
def mean_move(name, dtype, gradient=1.0, **options):
    """How far 100 steps, each far below the spacing of 16-bit numbers near 1, move the mean weight."""
    weight = ones(dtype)
    optimizer = getattr(frugal_opt, name)([weight], **({"lr": 1e-4, "weight_decay": 0.0} | options))
    start = copy.deepcopy(optimizer)  # a correction starts at random
    (twin,) = start.param_groups[0]["params"]
    twin.grad, start.param_groups[0]["weight_decay"] = torch.zeros_like(twin), 0.0
    start.step()
    for _ in range(100):
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    return (whole(twin, start) - whole(weight, optimizer)).mean().item()


@backends
@pytest.mark.parametrize("name", CLASSES)
def test_tiny_updates_move_bfloat16_weights_as_they_move_float32(name, backend):
    expected = mean_move(name, torch.float32, backend=backend)
    assert expected > 0
    for how in ("auto", "stochastic"):
        assert mean_move(name, torch.bfloat16, rounding=how, backend=backend) == pytest.approx(expected, rel=0.05)


@backends
def test_weight_decay_survives_bfloat16(backend):
    move = mean_move("LeanAdamW", torch.bfloat16, gradient=0.0, lr=1e-3, weight_decay=0.1, backend=backend)
    assert move == pytest.approx(1 - (1 - 1e-4) ** 100, rel=0.05)


@backends
def test_rounding_to_nearest_loses_them(backend):
    assert mean_move("AdamSN", torch.bfloat16, rounding="nearest", backend=backend) == 0


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CLASSES)
def test_kahan_compensation_keeps_them(name, dtype, backend):
    move = mean_move(name, dtype, rounding="kahan", backend=backend)
    assert move == pytest.approx(mean_move(name, torch.float32), rel=0.005)


@pytest.mark.parametrize("option", ["freeze_inactive", "master_weights"])
@pytest.mark.parametrize("name", CLASSES)
def test_only_badam_takes_its_own_savings(name, option):
    if name == "BAdam":
        assert frugal_opt.BAdam([ones(torch.bfloat16)], **{option: True}).defaults[option]
    else:
        with pytest.raises(TypeError, match=option):
            getattr(frugal_opt, name)([ones(torch.bfloat16)], **{option: True})


@pytest.mark.parametrize("name", CLASSES)
def test_float16_weights_keep_them_by_default(name):
    move = mean_move(name, torch.float32)
    noise = (move * 2**-15) ** 0.5 / 96  # the standard error of stochastic rounding to the correction's levels
    assert mean_move(name, torch.float16) == pytest.approx(move, abs=4 * noise)


@pytest.mark.parametrize("name", ["LeanAdamW", "BAdam"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_run_of_version_2_goes_on_with_a_correction(name, dtype):
    old, new = (getattr(frugal_opt, name)([ones(dtype)], rounding=each) for each in ("nearest", "auto"))
    feed(old, old.param_groups[0]["params"][0], range(2))
    saved = old.state_dict()
    saved["param_groups"][0] |= {"rounding": "auto", "format_version": 2}
    new.load_state_dict(saved)
    feed(new, weight := new.param_groups[0]["params"][0], range(1))
    assert new.state[weight]["step"] == 3 and new.state[weight]["compensation"].any()


def test_float16_rounds_stochastically_with_no_bits():
    move = mean_move("LeanAdamW", torch.float16, rounding="stochastic")
    assert move == pytest.approx(mean_move("LeanAdamW", torch.float32), rel=0.02)


@backends
@pytest.mark.parametrize("state_dtype", [None, "8bit"])
def test_a_second_moment_decays_at_beta2(state_dtype, backend):
    if state_dtype:
        pytest.importorskip("bitsandbytes")
    weight = ones(torch.bfloat16, (4096,))
    optimizer = frugal_opt.LeanAdamW([weight], lr=1e-6, state_dtype=state_dtype, backend=backend)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    # One entry a block keeps its size, so that the others cannot decay through the block's scale alone.
    weight.grad.zero_()[:: quantization.BLOCK_SIZE] = 0.001**0.5
    for _ in range(300):
        optimizer.step()
    second = optimizer._param_table.entries[0].read("exp_avg_sq").float()
    assert second[weight.grad == 0].mean().item() == pytest.approx(0.001 * 0.999**300, rel=0.02)


def test_the_noise_is_uniform_and_uncorrelated():
    def draw(key, name="weight"):
        return rounding.noise((1, 512, 512), (0, 0, 0), key, name, torch.device("cpu"))[0] / 65536

    def correlation(first, second):
        return torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1].abs()

    noise = draw(1)
    assert (torch.histc(noise, 16, 0, 1) / noise.numel() - 1 / 16).abs().max() < 0.003
    assert correlation(noise, draw(2)) < 0.02
    assert correlation(noise, draw(1, "exp_avg")) < 0.02
    assert correlation(noise[:, ::2], noise[:, 1::2]) < 0.15  # 256 independent pairs of columns


def test_rounding_keeps_exact_and_special_values():
    payload_nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    values = torch.cat([torch.tensor([0.0, -1.5, torch.inf, -torch.inf]), payload_nan]).repeat(1, 50, 1)
    torch.testing.assert_close(
        rounding.round_stochastically(values, (0, 0, 0), 7, "weight"), values, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("weights", "option", "expected"),
    [
        (torch.float32, None, torch.float32),
        (torch.bfloat16, None, torch.bfloat16),
        (torch.float16, None, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, "float32", torch.float32),
        (torch.float32, "8bit", torch.uint8),
    ],
)
def test_state_dtype(weights, option, expected):
    if option == "8bit":
        pytest.importorskip("bitsandbytes")
    weight = ones(weights, (256, 128))
    optimizer = frugal_opt.AdamSNSM([weight], state_dtype=option, rounding="nearest")
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    state = optimizer.state[weight]
    assert (state["exp_avg"].dtype, state["basis"].dtype, state["subset_sq"].dtype) == (
        expected,
        expected,
        torch.float32,
    )
    assert frugal_opt.state_bytes(optimizer) == frugal_opt.describe(optimizer).state_bytes


def feed(optimizer, weight, steps, scale=1.0):
    for step in steps:
        gradient = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
        # A clear spectrum, so that rounding the state does not change which subspace is chosen.
        weight.grad = (scale * gradient * 0.97 ** torch.arange(weight.shape[1])).to(weight.dtype)
        optimizer.step()


def small_state_run(name, steps, state_dtype, saved=None, scale=1.0):
    pytest.importorskip("bitsandbytes")
    weight = torch.nn.Parameter(torch.zeros(301, 128) if saved is None else saved["weight"])
    options = {"rank": 0.25, "update_gap": 3} if name.endswith(("SM", "GaLore", "LeanAdamW")) else {}
    optimizer = getattr(frugal_opt, name)([weight], state_dtype=state_dtype, **options)
    if saved is not None:
        optimizer.load_state_dict(saved["optimizer"])
    feed(optimizer, weight, steps, scale)
    return weight, optimizer


@pytest.mark.parametrize("state_dtype", ["bfloat16", "8bit"])
@pytest.mark.parametrize("name", CLASSES)
def test_small_state_follows_float32_and_resumes_bit_for_bit(name, state_dtype):
    exact, _ = small_state_run(name, range(6), None)
    unbroken, _ = small_state_run(name, range(6), state_dtype)
    assert (unbroken - exact).norm() <= 0.1 * exact.norm()

    weight, optimizer = small_state_run(name, range(2), state_dtype)
    file = io.BytesIO()
    torch.save({"weight": weight.detach(), "optimizer": optimizer.state_dict()}, file)
    file.seek(0)
    resumed, _ = small_state_run(name, range(2, 6), state_dtype, torch.load(file, weights_only=True))
    assert torch.equal(resumed, unbroken)


@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e30])
@pytest.mark.parametrize("name", ["LeanAdamW", "GaLore", "BAdam"])
def test_eight_bit_state_takes_extreme_gradients(name, scale):
    weight, _ = small_state_run(name, range(4), "8bit", scale=scale)
    assert weight.abs().max() < 1


def test_eight_bit_state_is_a_quarter_of_float32():
    sizes = [frugal_opt.state_bytes(small_state_run("BAdam", range(1), dtype)[1]) for dtype in ("8bit", None)]
    assert sizes[0] / sizes[1] == pytest.approx(0.25, abs=0.005)


def test_eight_bit_state_names_its_missing_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    quantization.bitsandbytes.cache_clear()
    with pytest.raises(ImportError, match="pip install bitsandbytes"):
        frugal_opt.LeanAdamW([ones(torch.float32)], state_dtype="8bit")


def test_the_noise_follows_the_seed_and_not_the_global_generator():
    def run(seed, global_seed):
        weight = ones(torch.bfloat16)
        with torch.random.fork_rng():
            torch.manual_seed(global_seed)
            feed(frugal_opt.AdamSN([weight], seed=seed), weight, range(2))
        return weight

    assert torch.equal(run(0, 1), run(0, 2))
    assert not torch.equal(run(0, 1), run(1, 1))
