"""Newton-Schulz on a CPU, where it computes half of each symmetric product."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from frugal_opt.numerics import newton_schulz


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def orthogonalized(matrix):
    newton_schulz.orthogonalize_([result := matrix.clone()], [1e-8])
    return result


@pytest.fixture
def small_strips(monkeypatch):
    monkeypatch.setattr(newton_schulz, "batch_values", lambda device: 1)
    monkeypatch.setattr(newton_schulz, "_LEAST_SIDE_FOR_STRIPS", 1)
    monkeypatch.setattr(newton_schulz, "_STRIP_UNIT", 4)


@pytest.mark.parametrize("shape", [(32, 32), (37, 45), (45, 37), (37, 100), (100, 37), (3, 9)], ids=str)
def test_strips_change_nothing_but_rounding(shape, request):
    matrix = normal(*shape).double()
    whole = orthogonalized(matrix)
    request.getfixturevalue("small_strips")
    torch.testing.assert_close(orthogonalized(matrix), whole, rtol=0, atol=1e-11)


@pytest.mark.usefixtures("small_strips")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_mirrored_rounding_errors_make_no_direction_grow(dtype):
    """Few directions, on few entries, put the largest errors into the Gram matrix."""
    for seed in range(12):
        rank, power = 1 + seed % 3, 1 + seed % 2 * 4
        matrix = normal(32, rank, seed=seed) ** power @ normal(rank, 96, seed=seed + 1) ** power
        assert torch.linalg.matrix_norm(orthogonalized(matrix.to(dtype)).float(), 2) < 1.25


def test_a_large_square_takes_nine_sixteenths_of_its_symmetric_products(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LEAST_SIDE_FOR_STRIPS", 256)
    monkeypatch.setattr(newton_schulz, "_STRIP_UNIT", 32)
    with FlopCounterMode(display=False) as counter:
        orthogonalized(normal(256, 256))
    assert counter.get_total_flops() == 5 * (1 + 2 * 9 / 16) * 2 * 256**3


def test_the_operations_of_a_layer_are_those_in_the_manual():
    width = 3072
    shapes = [(width, width)] * 4 + [(width * 8 // 3, width)] * 2 + [(width, width * 8 // 3)]
    with FlopCounterMode(display=False) as counter:
        for shape in shapes:
            newton_schulz._iterate(torch.empty(1, *shape, dtype=torch.bfloat16, device="meta"))
    assert counter.get_total_flops() == 282 * width**3
