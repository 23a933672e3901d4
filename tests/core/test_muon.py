"""LeanMuon against torch's Muon, its state, and the two parts that it brought: products and packed momentum."""

import pytest
import torch
from core.support import assert_same, new_model, noise, parameter, snapshot, train, weights_of

import frugal_opt
from benchmarks.communication import llama_parameters
from frugal_opt.numerics import newton_schulz, packing, rounding
from frugal_opt.optimizer import param_table_of
from frugal_opt.stepping import orthogonal

LIKE_TORCH = {"state_bits": 32, "update_rms": 0.2, "column_guard": False}
CPU = torch.device("cpu")


def distance(actual, expected):
    return float((actual.double() - expected).norm() / expected.double().norm())


def exactly(matrix):
    """What the iteration does to the singular values, in float64."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def steps_of(grad, steps=1, **options):
    weight = torch.nn.Parameter(torch.zeros_like(grad))
    optimizer = frugal_opt.LeanMuon([weight], lr=1.0, weight_decay=0, **options)
    for _ in range(steps):
        weight.grad = grad
        optimizer.step()
    return -weight.detach()


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("shape", [(48, 48), (96, 32), (32, 96)], ids=str)
@pytest.mark.needs_torch("2.9", "torch.optim.Muon")
def test_in_32_bits_it_is_torchs_muon(shape, nesterov, float32_products):
    ours, theirs = parameter(*shape), parameter(*shape)
    shared = {"lr": 0.02, "weight_decay": 0.1, "nesterov": nesterov}
    lean = train(frugal_opt.LeanMuon([ours], betas=(0.95, 0.999), **LIKE_TORCH, **shared), 6)
    muon = train(torch.optim.Muon([theirs], momentum=0.95, adjust_lr_fn="match_rms_adamw", **shared), 6)
    torch.testing.assert_close(lean.state[ours]["exp_avg"], muon.state[theirs]["momentum_buffer"])
    decayed = parameter(*shape).detach() * (1 - 0.02 * 0.1) ** 6
    # torch multiplies in bfloat16, which alone puts it 1 to 2% from the exact iteration.
    assert distance(ours.detach() - decayed, theirs.detach() - decayed) < 0.02


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.06), (torch.float32, 1e-4)], ids=str)
@pytest.mark.parametrize("shape", [(40, 40), (100, 32), (32, 100)], ids=str)
def test_either_form_of_the_products_is_the_iteration(shape, dtype, tolerance):
    """bfloat16 is 2 to 5% off, which is little beside the 30% by which the iteration itself misses 1."""
    matrix = noise(shape, 1).to(dtype, copy=True)
    expected = exactly(matrix)
    newton_schulz.orthogonalize_([matrix], [1e-8])
    assert distance(matrix, expected) < tolerance


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 5])
def test_rounding_in_the_gram_matrix_makes_no_direction_grow(rank, dtype):
    """Few directions, on few entries, put the largest errors into the Gram matrix."""
    matrices = [
        (noise((32, rank), seed) ** power @ noise((rank, 96), seed + 1) ** power).to(dtype)
        for seed in range(20)
        for power in (1, 5)
    ]
    newton_schulz.orthogonalize_(matrices, [1e-8] * len(matrices))
    assert torch.linalg.matrix_norm(torch.stack(matrices).float(), 2).max() < 1.3


@pytest.mark.parametrize("factor", [1e-25, 1e30])
def test_the_step_does_not_depend_on_the_gradients_size(factor, float32_products):
    grad = noise((64, 32), 1)
    options = {"eps": 0, "column_guard": False}
    torch.testing.assert_close(steps_of(grad * factor, **options), steps_of(grad, **options), rtol=0, atol=1e-4)


def test_a_gradient_far_below_eps_takes_next_to_no_step():
    assert steps_of(1e-18 * noise((64, 32), 1)).abs().max() < 1e-6


@pytest.mark.parametrize("shape", [(64, 64), (32, 160), (160, 32), (3, 96, 32), (48, 16, 3, 3)], ids=str)
def test_a_step_has_about_the_stated_root_mean_square(shape):
    """The iteration leaves each singular value between 0.68 and 1.2."""
    assert 0.68 * 0.25 < steps_of(noise(shape, 1)).square().mean().sqrt() < 1.2 * 0.25


@pytest.mark.parametrize(
    ("shape", "as_matrices"),
    [((40, 8, 3, 3), (1, 40, 72)), ((40, 16, 3), (1, 40, 48)), ((3, 48, 32), (3, 48, 32)), ((96, 32), (1, 96, 32))],
    ids=["convolution", "1-D convolution", "stacked experts", "fused qkv"],
)
def test_what_counts_as_one_matrix(shape, as_matrices, float32_products):
    grad = noise(shape, 1)
    expected = torch.stack([exactly(matrix) for matrix in grad.view(as_matrices)]) * 0.25 * max(as_matrices[1:]) ** 0.5
    assert distance(steps_of(grad, column_guard=False).view(as_matrices), expected) < 1e-4


def test_a_column_of_large_inputs_takes_short_steps_and_costs_the_others_nothing():
    grad = noise((64, 48), 1).clone()
    grad[:, 0] *= 1000
    sizes = steps_of(grad, steps=5).square().mean(0).sqrt() / 5
    assert sizes[0] < 0.001 and sizes[1:].min() > 0.15


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_result_does_not_depend_on_which_matrices_step_together(dtype):
    def run(together):
        params = [parameter(*shape, dtype=dtype) for shape in [(48, 32)] * 11 + [(32, 48), (2, 48, 32), (200, 190)]]
        optimizer = frugal_opt.LeanMuon(params, role="matrix")
        for step in range(2):
            for first in range(0, len(params), together):
                optimizer.zero_grad()
                for place, param in list(enumerate(params))[first : first + together]:
                    param.grad = noise(param.shape, 100 * step + place).to(dtype)
                optimizer.step()
        return snapshot(optimizer)

    assert_same(run(1), run(14))
    assert_same(run(3), run(14))


def test_like_matrices_share_their_products(monkeypatch):
    shapes, iterate = [], newton_schulz._iterate
    monkeypatch.setattr(newton_schulz, "_iterate", lambda batch: shapes.append(batch.shape) or iterate(batch))
    params = [parameter(*shape) for _ in range(8) for shape in ((48, 32), (32, 32))]
    train(frugal_opt.LeanMuon(params, role="matrix"), 1)
    assert sorted(shapes) == [(8, 32, 32), (8, 48, 32)]


def test_the_operands_of_a_wave_are_no_larger_than_the_largest_matrix():
    optimizer = frugal_opt.LeanMuon(llama_parameters("llama-1b", "meta").parameters())
    entries = [entry for entry in param_table_of(optimizer, "test").entries if entry.plan.rule.orthogonal]
    waves = list(orthogonal.waves(entries))
    assert sorted(at for wave in waves for at in wave) == list(range(7 * 24))
    assert max(sum(entries[at].param.numel() for at in wave) for wave in waves) == 2048 * 5461


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({}, 0.5, 0.55), ({"state_bits": 8}, 0.95, 1.0), ({"state_bits": 32}, 3.6, 3.7), ({"betas": (0, 0.99)}, 0, 0.005)],
    ids=str,
)
def test_bytes_a_parameter_at_llama_1b(options, least, most):
    params = llama_parameters("llama-1b", "meta")
    held = frugal_opt.describe(frugal_opt.LeanMuon(params.parameters(), **options)).state_bytes
    assert least < held / sum(param.numel() for param in params) <= most


def test_with_a_first_beta_of_zero_no_parameter_has_momentum():
    optimizer = train(frugal_opt.LeanMuon(new_model(), betas=(0.0, 0.99)), 2)
    assert not [name for state in optimizer.state.values() for name in state if name.startswith(("exp_avg", "basis"))]
    optimizer.param_groups[0]["betas"] = (0.9, 0.99)
    with pytest.raises(RuntimeError, match="shapes the state"):
        train(optimizer, 1)


@pytest.mark.parametrize("options", [{}, {"head_momentum": True, "embedding_lr_scale": 2.0}], ids=str)
def test_all_but_the_matrices_step_as_under_leanadamw(options):
    muon, adamw = (train(cls(new_model(), **options), 12) for cls in (frugal_opt.LeanMuon, frugal_opt.LeanAdamW))
    roles = [row.role for row in frugal_opt.describe(muon).parameters]
    alike = [torch.equal(*pair) for pair in zip(weights_of(muon), weights_of(adamw), strict=True)]
    assert alike == [role != "matrix" for role in roles] and {"embedding", "head", "dense"} < set(roles)


def test_describe_names_both_parts():
    (row,) = frugal_opt.describe(frugal_opt.LeanMuon([parameter(40, 32)])).parameters
    assert row.method == "Nesterov, orthogonalised, column guard, 4-bit momentum"


def test_the_stored_layout():
    values = torch.zeros(2, 67)
    values[0, :3], values[0, 64:], values[1, 1] = torch.tensor([14.0, -14, 2]), torch.tensor([-1.0, 0, 7]), -7
    codes, scales = packing.pack(values, torch.tensor(2**15), 4)
    assert codes.shape == (2, 34) and scales.tolist() == [[2, 1], [1, 0]]
    assert codes.view(torch.uint8)[0, [0, 1, 32, 33]].tolist() == [0x97, 0x01, 0x0F, 0x07]
    assert torch.equal(packing.unpack(codes, scales, 67, 4), values)


@pytest.mark.parametrize("bits", [4, 8])
def test_packing_has_no_bias_even_beside_an_outlier(bits):
    values, draws = noise((1, 1, 100), 1).clone(), 4000
    values[..., 7] = 30
    codes, scales = packing.pack(
        values.expand(draws, 1, 100), rounding.noise((draws, 1, 100), (0, 0, 0), 5, "exp_avg", CPU), bits
    )
    errors = (packing.unpack(codes, scales, 100, bits) - values) / scales.repeat_interleave(64, -1)[..., :100]
    assert errors.abs().max() < 1 and errors.mean(0).abs().max() < 4 * 0.5 / draws**0.5


@pytest.mark.parametrize("shape", [(4100, 131), (131, 4100)], ids=str)
def test_packed_momentum_larger_than_one_piece(shape):
    """The wide one is stepped transposed, so its pieces cut the stored rows."""
    weight = parameter(*shape)
    state = train(frugal_opt.AdamSN([weight], role="matrix", state_bits=4, backend="torch"), 1).state[weight]
    momentum = packing.unpack(state["exp_avg"], state["exp_avg_scale"], shape[1], 4)
    levels = state["exp_avg_scale"].repeat_interleave(64, 1)[:, : shape[1]]
    unit = state["subset_sq"].sqrt() if shape[0] < shape[1] else 1  # its blocks span several second moments
    assert ((momentum - 0.1 * weight.grad / unit).abs() <= 1.001 * levels).all()


def test_state_bits_needs_full_size_momentum():
    with pytest.raises(ValueError, match=r"state_bits=4.*projection='svd'.*state_dtype"):
        frugal_opt.PartitionedOptimizer([parameter(40, 32)], projection="svd", state_bits=4)


def test_a_group_that_asks_for_no_muon_gets_adamw():
    ours, theirs = new_model(), new_model()
    train(frugal_opt.LeanMuon([{"params": ours.parameters(), "use_muon": False}]), 3)
    train(torch.optim.AdamW(theirs.parameters()), 3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("LeanAdamW", "use_muon", True),
        ("LeanMuon", "is_muon", False),
        ("LeanMuon", "ns_steps", 3),
        ("LeanMuon", "momentum", 0.9),
        ("AdamSN", "wd", 0),
    ],
)
def test_a_key_of_another_optimizer_is_refused_also_in_mid_run(name, key, value):
    with pytest.raises(ValueError, match=key):
        getattr(frugal_opt, name)([{"params": [parameter(40, 32)], key: value}])
    optimizer = train(getattr(frugal_opt, name)([parameter(40, 32)]), 1)
    optimizer.param_groups[0][key] = value
    for _ in range(2):
        with pytest.raises(ValueError, match=key):
            train(optimizer, 1)


@pytest.mark.parametrize("large", [2, 24])
def test_it_learns_when_most_inputs_are_small(large):
    sizes, truth = torch.where(torch.arange(64) < large, 1, 1e-4), noise((64, 48), 0) / 5
    layer = torch.nn.Linear(64, 48, bias=False)
    optimizer = frugal_opt.LeanMuon(layer.parameters(), 2e-2, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
    for step in range(300):
        inputs = noise((128, 64), step % 20) * sizes
        (loss := torch.nn.functional.mse_loss(layer(inputs), inputs @ truth)).backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    assert loss < 1e-4
