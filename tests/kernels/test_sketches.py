"""Each backend's sketch of a gradient, against the formula in float64."""

import pytest
import torch

from frugal_opt import backends
from frugal_opt.backends import OLDEST_TRITON

pytest.importorskip("triton", minversion=OLDEST_TRITON)

from frugal_opt.kernels import triton_tiles
from tests.kernels.triton_support import DEVICE, check_sketch, operand_error, sketch_jobs

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def check(backend, *arguments, **how):
    jobs = sketch_jobs(*arguments, **how, device=DEVICE if backend == "triton" else "cpu")
    check_sketch(jobs, backends.load(backend).sketch(*jobs), operand_error(jobs[0]) * (backend == "triton"))


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(300, 41), (2, 32, 72)], ids=str)
@pytest.mark.parametrize(
    ("backend", "dtype"), [("torch", F16), ("cpu", F32), ("cpu", BF16), ("triton", F32), ("triton", F16)], ids=str
)
def test_many_matrices(backend, dtype, shape, transposed, is_guarded):
    check(backend, [shape] * 3, dtype, 9, transposed, is_guarded)


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
def test_a_gradient_whose_square_is_out_of_range(backend, size):
    check(backend, [(40, 32)], F32, 4, size=size)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_several_of_a_cards_tiles_each_way(dtype, transposed):
    with triton_tiles.using("default"):
        check("triton", [(2, 136, 200)] * 2, dtype, 136, transposed)
