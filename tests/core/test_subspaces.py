"""What the oracle takes on trust: the random choices, and the bases of awkward gradients."""

import functools
import math

import pytest
import torch
from core.support import assert_same, noise, parameter, train, weights_of

import frugal_opt
from frugal_opt.projections.bases import hadamard_columns

RANDOM = {"random": "basis", "power": "basis", "columns": "slots", "rows": "slots", "coordinates": "shifts"}
RANDOM |= {"srht": "basis"}


def frugal(params, **options):
    return frugal_opt.Frugal(params, role="matrix", **({"update_gap": 1} | options))


def assert_orthonormal(basis):
    torch.testing.assert_close(basis.mT @ basis, torch.eye(basis.shape[-1]), rtol=0, atol=1e-5)
    assert torch.equal(basis.amax(0), basis.abs().amax(0))


@pytest.mark.parametrize(("projection", "key"), RANDOM.items())
def test_draws_depend_on_seed_parameter_and_step_alone(projection, key):
    def draws(seed, global_seed):
        torch.manual_seed(global_seed)
        params = [parameter(40, 32), parameter(40, 32)]
        optimizer, found = frugal(params, projection=projection, seed=seed), []
        for _ in range(2):
            for param in params:
                param.grad = noise((40, 32), 1)
            optimizer.step()
            found += [tuple(optimizer.state[param][key].flatten().tolist()) for param in params]
        return found

    assert draws(0, global_seed=1) == draws(0, global_seed=2)
    assert len({*draws(0, 1), *draws(1, 1), *draws(-1, 1), *draws(2**40, 1)}) == 16


@pytest.mark.parametrize("shape", [(48, 32), (32, 48), (64, 4)])
@pytest.mark.parametrize("projection", ["columns", "rows", "coordinates"])
def test_random_shares_have_their_size_and_reach_everything(projection, shape):
    weight = parameter(*shape)
    optimizer = frugal([weight], projection=projection, state_free_lr_scale=0, weight_decay=0)
    masks = []
    for step in range(50):
        before = weight.detach().clone()
        train(optimizer, step + 1, step)
        masks.append(weight != before if shape[0] >= shape[1] else (weight != before).T)
    moved = torch.stack(masks)
    assert (moved.sum((1, 2)) == weight.numel() // 4).all()
    assert moved.any(0).all()
    assert torch.equal(moved.any(1), moved.all(1)) == (projection == "columns")
    assert torch.equal(moved.any(2), moved.all(2)) == (projection == "rows")


def hadamard(size):
    """Sylvester's matrix for each factor of 2, and Hartley's for what is left."""
    twos = (size & -size).bit_length() - 1
    fourier = torch.fft.fft(torch.eye(size >> twos, dtype=torch.float64))
    factors = [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * twos + [(fourier.real - fourier.imag).contiguous()]
    return functools.reduce(torch.kron, factors) / size**0.5


@pytest.mark.parametrize("size", [1, 2, 7, 33, 40, 64])
def test_a_hadamard_matrix_of_any_size_is_orthonormal_and_flat(size):
    matrix = hadamard_columns(size, torch.arange(size), torch.float64)
    torch.testing.assert_close(matrix, hadamard(size))
    torch.testing.assert_close(matrix.T @ matrix, torch.eye(size, dtype=torch.float64))
    assert matrix.square().max() <= 2 / size


def test_an_srht_basis_is_columns_of_the_hadamard_matrix_with_random_signs():
    weight = parameter(70, 64)
    basis = train(frugal([weight], projection="srht", rank=6), 1).state[weight]["basis"].double()

    def likeness(vectors):
        return (hadamard(64).T @ vectors).abs().amax(0)

    assert_orthonormal(basis.float())
    assert (likeness(basis) < 0.7).all()
    # In the product of two columns the signs cancel, which leaves another column.
    torch.testing.assert_close(likeness(8 * basis * basis[:, :1]), torch.ones(6, dtype=torch.float64))


def test_a_random_block_order_visits_each_once_a_lap():
    def order(seed):
        params = [parameter(8, 8) for _ in range(6)]
        optimizer = frugal(
            params, density=1 / 6, block_order="random", seed=seed, state_free_lr_scale=0, weight_decay=0
        )
        for step in range(12):
            before = weights_of(optimizer)
            train(optimizer, step + 1, step)
            yield from (place for place in range(6) if not torch.equal(params[place], before[place]))

    visited = list(order(0))
    assert sorted(visited[:6]) == sorted(visited[6:]) == list(range(6))
    assert visited == list(order(0)) != list(order(1))


def test_the_first_power_basis_is_near_the_top_singular_vectors():
    left, _, right = torch.linalg.svd(noise((48, 32), 1), full_matrices=False)
    weight = parameter(48, 32)
    weight.grad = left * torch.tensor([4.0] * 4 + [1.0] * 28) @ right
    optimizer = frugal([weight], projection="power", rank=4)
    optimizer.step()
    basis = optimizer.state[weight]["basis"]
    torch.testing.assert_close(basis @ basis.T, right[:4].T @ right[:4], rtol=0, atol=2e-3)


@pytest.mark.parametrize("size", [1e-30, 1.0, 9e7, 1e30])
def test_a_tracking_basis_turns_halfway_whatever_the_gradients_size(size):
    weight = parameter(4000, 2)
    optimizer = frugal_opt.GaLore([weight], projection="tracking", rank=1, update_gap=1, role="matrix")
    for angle in (0.0, 1.0):
        weight.grad = size * torch.tensor([math.cos(angle), math.sin(angle)]).repeat(4000, 1)
        optimizer.step()
    torch.testing.assert_close(optimizer.state[weight]["basis"][:, 0], torch.tensor([math.cos(0.5), math.sin(0.5)]))


AWKWARD = {
    "rank one": noise((40, 1), 1) * noise((1, 32), 2),
    "constant": torch.ones(40, 32),
    "one entry": torch.zeros(40, 32).index_put_((torch.tensor(3), torch.tensor(5)), torch.tensor(1.0)),
    "equal singular values": torch.eye(40, 32),
    "subnormal": 1e-42 * noise((40, 32), 1),
    "huge": 1e37 * noise((40, 32), 1),
    "graded": noise((40, 32), 1) * torch.logspace(15, -15, 32),
}


@pytest.mark.parametrize("side", ["short", "long", "both"])
@pytest.mark.parametrize("projection", ["svd", "power", "tracking", "random"])
def test_bases_are_orthonormal_whatever_the_gradient(projection, side):
    weight = parameter(40, 32)
    optimizer = frugal_opt.GaLore([weight], projection=projection, side=side, update_gap=1, on_refresh="carry")
    for grad in AWKWARD.values():
        weight.grad = grad
        optimizer.step()
        assert_orthonormal(optimizer.state[weight]["basis"])
        if side == "both":
            assert_orthonormal(optimizer.state[weight]["row_basis"])
        assert weight.isfinite().all()


@pytest.mark.parametrize("projection", ["svd", "power"])
@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_the_basis_does_not_depend_on_the_gradients_size(projection, factor):
    bases = []
    for size in (1.0, factor):
        weight = parameter(40, 32)
        bases.append(train(frugal([weight], projection=projection), 1, factor=size).state[weight]["basis"])
    torch.testing.assert_close(*bases, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("projection", ["svd", "power"])
def test_no_sign_step_on_a_remainder_that_is_rounding(projection, dtype):
    def stepped(free_scale):
        weight = parameter(40, 32, dtype=dtype)
        weight.grad = (noise((40, 2), 1) @ noise((2, 32), 2)).to(dtype)
        frugal([weight], lr=0.1, projection=projection, state_free_lr_scale=free_scale).step()
        return weight

    assert_same(stepped(1.0), stepped(0.0))
