"""Every kernel against the float64 reference."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from frugal_opt.backends import OLDEST_TRITON
from frugal_opt.backends.job import product_jobs, square_jobs

pytest.importorskip("triton", minversion=OLDEST_TRITON)

from frugal_opt.backends import reference
from frugal_opt.backends.job import Signature
from frugal_opt.kernels import triton_backend, triton_tiles
from frugal_opt.specs.view import View
from tests.kernels.few_bits import assert_codes_agree
from tests.kernels.triton_support import (
    DEVICE,
    EXACT,
    GUARDED,
    METHODS,
    SCALARS,
    assert_same_bits,
    check,
    clone,
    in_phases,
    make_job,
    matmul_precision,
    orthogonal_jobs,
    written,
)

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# One of each path through the kernels.
PATHS = ["adamw", "adam-sn", "snsm", "frugal-svd", "frugal-columns", "adam-sn-guarded", "snsm-guarded"]
PATHS += ["adam-sn-4-bit"]


@pytest.fixture
def gpu_tiles():
    with triton_tiles.using("default"):
        yield


@pytest.fixture
def tf32():
    with matmul_precision("tf32"):
        yield


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_every_rule_tall_and_wide(method, dtype):
    check([make_job(method, (70, 41), dtype), make_job(method, (32, 72), dtype, seed=1)], triton_backend.step)


@pytest.mark.parametrize("method", [*PATHS, "rmsprop"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (F16, {}),
        (F16, {"state_dtype": "float32", "rounding": "kahan"}),
        (BF16, {"state_dtype": "float32"}),
        (BF16, {"rounding": "kahan"}),
        (BF16, {"rounding": "nearest"}),
        (BF16, {"master_weights": True}),
        (F32, {"state_dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_every_precision(method, dtype, options):
    check([make_job(method, (32, 72), dtype, **options)], triton_backend.step)


@pytest.mark.parametrize("method", ["adamw", "snsm"])
@pytest.mark.parametrize(("weight", "grad"), [(BF16, F32), (F32, BF16), (F16, F32), (F32, F16)], ids=str)
def test_a_gradient_of_another_dtype(method, weight, grad):
    job = make_job(method, (72, 32), weight)
    job.grad = job.grad.to(grad)
    check([job], triton_backend.step)


@pytest.mark.parametrize("method", ["snsm", "frugal-svd", "lean"])
def test_tf32_follows_torch(method, request):
    exact = make_job(method, (72, 32))
    rounded = clone(exact)
    triton_backend.step([exact])
    request.getfixturevalue("tf32")
    check([rounded, make_job(method, (41, 70))], triton_backend.step)
    assert torch.version.hip or not torch.equal(exact.weight, rounded.weight)


@pytest.mark.usefixtures("gpu_tiles")
@pytest.mark.parametrize("method", [*PATHS, "frugal-coordinates", "lean"])
def test_tiles_that_overhang_in_a_stack(method):
    tall = (2, 131, 70) if METHODS[method].projection == "svd" else (2, 37, 33)
    check([make_job(method, shape, BF16) for shape in [tall, (2, 35, 264)]], triton_backend.step)


@pytest.mark.parametrize(
    ("method", "shape", "rank"), [("snsm", (272, 264), 264), ("galore", (150, 171), 139), ("lean", (136, 144), 136)]
)
def test_a_rank_of_several_blocks(method, shape, rank):
    with triton_tiles.using("default"):
        check([make_job(method, shape, BF16, rank=rank)], triton_backend.step)


def test_rows_of_several_tiles():
    with triton_tiles.using("default"):
        jobs = [make_job(method, (5, 2056), BF16, subset="row") for method in ("adam-sn", "adam-sn-guarded")]
        check([*jobs, make_job("sign", (19, 520))], triton_backend.step)


@pytest.mark.parametrize("method", [*PATHS, "momentum", "rmsprop", "snsm-columns"])
def test_the_bound_the_subset_guard_and_nesterovs_term_on_every_path(method):
    jobs = [make_job(method, (70, 41)), make_job(method, (32, 72))]
    before = [job.weight.clone() for job in jobs]
    for job in jobs:
        job.scalars = GUARDED._replace(max_step=0.9)
    check(jobs, triton_backend.step)
    for job, old in zip(jobs, before, strict=True):
        steps = (old * job.scalars.decay - job.weight).abs() / job.scalars.lr
        assert 0.02 < ((steps - 0.9).abs() < 1e-5).float().mean() < 0.95


@pytest.mark.parametrize("method", ["adam-sn-guarded", "snsm-guarded"])
@pytest.mark.parametrize(("dtype", "power"), [(F32, 1), (BF16, 1), (BF16, 0.5), (F16, 0.5)], ids=str)
def test_columns_of_very_unequal_scale(method, dtype, power):
    """At power 1 every column counts alike in v, and at 0.5 in L."""
    jobs = [make_job(method, shape, dtype) for shape in [(70, 41), (32, 72)]]
    for job in jobs:
        scales = job.state["column_scale"]
        scales.copy_(torch.logspace(-12, 0, len(scales)))
        job.view.of(job.grad).copy_(job.view.of(job.grad).float().clamp(-5, 5) * 0.01 / scales**power)
        job.state["exp_avg"].zero_()
        job.state["subset_sq"].zero_()
        job.scalars = GUARDED._replace(eps=1e-8, max_step=math.inf)
    check(jobs, triton_backend.step)


@pytest.mark.parametrize("bits", [4, 8, 32])
@pytest.mark.parametrize(("dtype", "operand_dtype"), [(F32, BF16), (BF16, BF16), (F16, BF16), (BF16, F32)], ids=str)
def test_the_jobs_around_an_orthogonalisation(dtype, operand_dtype, bits):
    for job in orthogonal_jobs((2, 33, 67), dtype, operand_dtype, bits):
        check([job], triton_backend.step)


@pytest.mark.usefixtures("gpu_tiles")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("subset", [None, "row", "column"])
def test_packed_rows_of_any_length_on_a_shard(subset, bits):
    options = {"subset": subset, "step_size": "average"} if subset else {}
    shapes = [(3, 1089), (3, 64), (3, 15), (1, 130)]
    jobs = [make_job("momentum", shape, state_bits=bits, **options) for shape in shapes]
    for job in jobs:
        job.view = job.view._replace(start=(7, 2**31 - 64, 2**32 - 64))
        job.state["exp_avg_scale"][0, 0] = job.grad[0, :64] = 0
    check(jobs, triton_backend.step)
    assert not any(job.state["exp_avg"][0, : 8 * bits].any() for job in jobs)


def test_the_sign_floor_of_a_long_matrix():
    job = make_job("frugal-svd", (1100, 32), BF16)
    job.grad[1030:] *= 20  # these rows alone raise the others' floor
    check([job], triton_backend.step)


@pytest.mark.usefixtures("gpu_tiles")
@pytest.mark.parametrize("method", PATHS)
def test_unusual_shapes(method):
    shapes = [(), (5,), (1, 37), (37, 1), (150, 3), (3, 150), (8, 3, 3, 3), (12, 5, 3)]
    check([make_job(method, shape, rank=1) for shape in shapes], triton_backend.step)


def _every_other(tensor):
    wide = tensor.new_zeros(*(2 * size + 1 for size in tensor.shape))
    return wide[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def _padded(tensor):
    return torch.nn.functional.pad(tensor, (8, 8))[..., 8:-8]


def _misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _reversed_order(tensor):
    order = list(range(tensor.ndim))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def _channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _as_it_is(tensor):
    return tensor


LAYOUTS = {
    "transposed weight": ((32, 72), _reversed_order, _as_it_is),
    "transposed gradient": ((72, 32), _as_it_is, _reversed_order),
    "slices of rows": ((32, 72), _padded, _padded),
    "a bucket's view": ((72, 32), _as_it_is, _misaligned),
    "channels last": ((40, 6, 3, 3), _channels_last, _channels_last),
    "channels last, 3-D": ((80, 4, 2, 3, 2), _channels_last, _every_other),
    "permuted stack": ((2, 40, 32), _every_other, _reversed_order),
    "one row, expanded": ((72, 32), _as_it_is, lambda grad: grad[:1].expand_as(grad)),
    "one value, expanded": ((32, 72), _as_it_is, lambda grad: grad[:1, :1].expand_as(grad)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["adam-sn", "snsm", "frugal-columns"])
def test_any_strides(method, layout):
    shape, lay_weight, lay_grad = LAYOUTS[layout]
    job = make_job(method, shape, BF16)
    job.weight, job.grad = lay_weight(job.weight), lay_grad(job.grad)
    storage = torch.empty(0, dtype=BF16, device=DEVICE).set_(job.weight.untyped_storage())
    gaps = torch.ones_like(storage, dtype=torch.bool)
    gaps.as_strided(shape, job.weight.stride(), job.weight.storage_offset()).fill_(False)
    check([job], triton_backend.step)
    assert not storage[gaps].any()


@pytest.mark.usefixtures("gpu_tiles")
@pytest.mark.parametrize("method", PATHS)
def test_nothing_beyond_a_tensor_is_written_or_enters_a_result(method):
    jobs, margins = [make_job(method, (70, 41), BF16), make_job(method, (32, 72), BF16)], []

    def fenced(tensor):
        fence = tensor.new_full((tensor.numel() + 8192,), torch.nan if tensor.is_floating_point() else -1)
        margins.extend((margin, margin.clone()) for margin in (fence[:4096], fence[-4096:]))
        return fence[4096:-4096].view(tensor.shape).copy_(tensor)

    for job in jobs:
        job.weight, job.grad = fenced(job.weight), fenced(job.grad)
        job.state = {name: fenced(tensor) for name, tensor in job.state.items()}
    check(jobs, triton_backend.step)
    assert all(torch.equal(margin.view(torch.uint8), before.view(torch.uint8)) for margin, before in margins)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((72, 32), (2**25 + 64, 1)),
        ((32, 72), (2**26 + 2**23, 1)),
        ((32, 72), (1, 2**25 + 64)),
        ((2, 72, 32), (2**31 + 64, 32, 1)),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["adam-sn", "snsm"])
def test_offsets_past_2_to_the_31(method, shape, strides):
    job = make_job(method, shape, BF16)
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    assert last > 2**31
    try:
        memory = torch.empty(last + 8192, dtype=BF16, device=DEVICE)  # a CPU maps only the pages that are touched
    except RuntimeError:
        pytest.skip("needs 5 GB of address space")
    job.weight = memory.as_strided(shape, strides).copy_(job.weight)
    job.grad = memory.as_strided(shape, strides, 4096).copy_(job.grad)
    check([job], triton_backend.step)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**31 + 4096,), (2**16 + 1, 2**15)], ids=str)
def test_more_than_2_to_the_31_elements(shape):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB")
    job = make_job("momentum", shape, BF16, device="meta")
    job.weight, job.grad = torch.zeros(shape, dtype=BF16, device=DEVICE), torch.ones(shape, dtype=BF16, device=DEVICE)
    job.state = {"exp_avg": torch.zeros_like(job.weight)}
    job.scalars = SCALARS._replace(lr=1.0, beta1=0.5, gain1=0.5, scale=1.0, correction1=1.0)
    triton_backend.step([job])
    assert [float(value) for value in job.weight.aminmax()] == [-0.5, -0.5]
    assert [float(value) for value in job.state["exp_avg"].aminmax()] == [0.5, 0.5]


@pytest.mark.parametrize(
    "method",
    [*PATHS, "rmsprop-sn", "galore", "snsm-columns", "frugal-svd-sn", "frugal-columns-sgd", "frugal-coordinates"],
)
def test_the_phases_apart(method):
    check([make_job(method, (70, 41)), make_job(method, (2, 32, 72), BF16)], in_phases)


@pytest.mark.parametrize("method", ["snsm", "lean", "snsm-columns", "frugal-coordinates", "frugal-svd-sn"])
def test_a_shard_of_the_columns_gives_its_share_of_the_sums(method):
    whole = make_job(method, (72, 40))
    state = whole.state | {
        name: tensor[16:].clone() for name, tensor in whole.state.items() if name in ("basis", "slots", "column_scale")
    }
    view = View((1, 72, 24), False, (0, 0, 16), whole.view.whole)
    job = replace(whole, weight=whole.weight[:, 16:], grad=whole.grad[:, 16:], state=state, view=view)
    sums = triton_backend.project(job)
    torch.testing.assert_close(list(sums), list(reference.project(job)))
    addresses = [tensor.data_ptr() for tensor in sums if tensor is not None]
    assert len(set(addresses)) == len(addresses)  # each is reduced in place

    direction = reference.update(clone(whole), reference.project(whole))
    expected = clone(job)
    reference.apply(expected, direction)
    triton_backend.apply(job, direction)
    torch.testing.assert_close(job.weight, expected.weight)


@pytest.mark.usefixtures("gpu_tiles")
@pytest.mark.parametrize("shape", [(2, 70, 41), (2, 40, 264)], ids=str)
@pytest.mark.parametrize(
    ("method", "options", "names"),
    [
        ("momentum", {}, ["weight", "exp_avg"]),
        ("momentum", {"rounding": "kahan"}, ["weight", "exp_avg", "compensation"]),
        ("momentum", {"rounding": "nearest"}, ["weight", "exp_avg"]),
        ("adamw", {}, ["exp_avg", "exp_avg_sq"]),
        ("rmsprop", {}, ["subset_sq"]),
        ("frugal-columns", {"stateful": "sgdm"}, ["weight", "exp_avg"]),
        ("frugal-coordinates", {}, ["exp_avg", "exp_avg_sq"]),
        ("frugal-svd-lion", {"state_free": None}, ["weight", "exp_avg"]),
        ("galore", {}, ["exp_avg", "exp_avg_sq"]),
    ],
    ids=str,
)
def test_rounding_has_exactly_the_noise_of_the_torch_backend(method, options, names, shape):
    job = make_job(method, shape, BF16, **options)
    job.scalars, job.moment_start = EXACT, (3, 2**32 - 9, 5)
    job.view = job.view._replace(start=(7, 2**31 - 20, 2**32 - 11))
    if "basis" in job.state:
        job.grad = (job.grad * 16).round() / 16
        job.state["basis"] = (job.state["basis"] * 8).round() / 8
    expected = clone(job)
    reference.step([expected])
    triton_backend.step([job])
    for name in names:
        assert torch.equal(written(job)[name], written(expected)[name]), name


def test_the_noise_of_moments_wider_than_a_block():
    job = make_job("sgdsm", (144, 136), BF16, rank=136)
    job.scalars, job.grad = EXACT, (job.grad * 16).round() / 16
    job.state["basis"] = (job.state["basis"] * 16).round() / 16
    expected = clone(job)
    reference.step([expected])
    with triton_tiles.using("default"):
        triton_backend.step([job])
    assert torch.equal(job.state["exp_avg"], expected.state["exp_avg"])


def test_a_direction_beyond_the_range_of_float16():
    job = make_job("snsm", (72, 32), F16)
    job.grad = (job.state["basis"][:, 0].sign() * 6e4).to(F16).expand(72, 32).contiguous()
    assert reference.update(clone(job), reference.project(job)).delta.abs().max() > 65504
    check([job], triton_backend.step)


@pytest.mark.parametrize("run", [triton_backend.step, in_phases], ids=["fused", "phases"])
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "rounded_float32"),
    [(F32, None, False), (F32, None, True), (BF16, None, False), (BF16, "float32", False), (F16, "float32", False)],
    ids=str,
)
def test_a_remainder_that_is_only_rounding_takes_no_step(dtype, state_dtype, rounded_float32, run, request):
    if rounded_float32:
        request.getfixturevalue("tf32")
    job = make_job("frugal-svd", (200, 64), dtype, state_dtype=state_dtype)
    job.state.get("compensation", torch.zeros(())).zero_()  # or it would move the weights
    low = torch.randn(200, 16, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    job.grad = (low @ job.state["basis"].double().cpu().T).to(job.grad)
    job.scalars = SCALARS._replace(scale=0.0, decay=1.0)
    before = job.weight.clone()
    run([job])
    assert (job.weight != before).float().mean() <= (1e-3 if dtype == BF16 else 0)


@pytest.mark.parametrize("method", [*PATHS, "sign", "galore", "rmsprop"])
def test_extreme_gradients_do_as_in_the_torch_backend(method):
    jobs = [make_job(method, (72, 32), BF16) for _ in range(5)]
    for job, scale in zip(jobs, (0.0, 1e-30, 1e30), strict=False):
        job.grad *= scale
    jobs[3].grad[5, 7], jobs[4].grad[5, 7] = torch.nan, torch.inf
    expected = [clone(job) for job in jobs]
    reference.step(expected)
    triton_backend.step(jobs)
    assert all(job.weight.isfinite().all() for job in jobs[:3])
    for job, other in zip(jobs, expected, strict=True):
        for name, tensor in written(job).items():
            assert torch.equal(tensor.isfinite(), written(other)[name].isfinite()), name
        if job.rule.packed_bits:
            assert_codes_agree(job.state["exp_avg"], other.state["exp_avg"], job.rule.packed_bits)


def test_jobs_keep_their_own_numbers_and_do_not_depend_on_their_neighbours(monkeypatch):
    cases = itertools.product(["adamw", "snsm", "frugal-svd-sn"], [(72, 32), (300, 32), (32, 72), (40, 32), (80, 32)])
    jobs = [make_job(method, shape, BF16, seed) for seed, (method, shape) in enumerate(cases)]
    for index, job in enumerate(jobs):
        job.scalars = SCALARS._replace(lr=0.01 * (index - 4.5), correction1=1 / (index + 1))
    alone, in_waves = [clone(job) for job in jobs], [clone(job) for job in jobs]
    check(jobs, triton_backend.step)
    for job in alone:
        triton_backend.step([job])
    monkeypatch.setattr(triton_backend, "SCRATCH_BYTES", 4096)
    triton_backend.step(in_waves)
    for job, single, waved in zip(jobs, alone, in_waves, strict=True):
        assert_same_bits(job, single)
        assert_same_bits(job, waved)


@pytest.mark.parametrize(
    ("method", "dtype", "options", "reason"),
    [
        ("adamw", torch.float64, {}, "float64"),
        ("galore", F32, {"side": "both"}, "both sides"),
        ("snsm", F32, {"subset": "column"}, "across the projected side"),
        ("adam-sn", F32, {"subset": "tensor"}, "whole tensors"),
        ("adam-sn", F32, {"subset": 16}, "runs"),
        ("snsm-columns", F32, {"column_guard": True}, "guarded columns"),
        ("lean", F32, {"projection": "coordinates"}, "guarded coordinates"),
    ],
)
def test_what_has_no_kernel_gives_its_reason(method, dtype, options, reason):
    job = make_job(method, (72, 32), dtype, device="meta", **options)
    dtypes = tuple((name, tensor.dtype) for name, tensor in job.state.items())
    assert reason in triton_backend.unsupported(Signature(job.rule, DEVICE, dtype, dtype, dtypes))


@pytest.mark.parametrize("run", [triton_backend.step, in_phases, reference.step], ids=["fused", "phases", "torch"])
@pytest.mark.parametrize("method", [*PATHS, "rmsprop"])
def test_a_skipped_job_writes_nothing_and_its_neighbour_steps(method, run):
    skipped = [make_job(method, (72, 32)), make_job(method, (32, 72), BF16, rounding="kahan")]
    taken, plain = make_job(method, (72, 32), seed=1), make_job(method, (72, 32), seed=1)
    taken.skip = torch.tensor(False, device=DEVICE)
    for job in skipped:
        job.grad[3, 5], job.skip = torch.nan, torch.tensor(True, device=DEVICE)
    before = [clone(job) for job in skipped]
    run([*skipped, taken])
    run([plain])
    for job, expected in zip([*skipped, taken], [*before, plain], strict=True):
        assert_same_bits(job, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "ieee"), (F32, "tf32"), (F32, "ieee")], ids=str)
@pytest.mark.parametrize(
    ("method", "rank"),
    [("lean", 128), ("snsm", 128), ("snsm", 512), ("frugal-svd", 128), ("adam-sn", None), ("adam-sn-4-bit", None)],
)
def test_a_large_step_repeats_bit_for_bit(method, rank, dtype, precision):
    """A race shows only when the whole GPU is busy, and then only now and then."""
    shapes = [(5461, 2048), (2048, 5461), (2048, 5504)]
    starts = [make_job(method, shape, dtype, rank=rank) for shape in shapes] * 4
    first, differing = None, torch.zeros((), dtype=torch.int64, device=DEVICE)
    with matmul_precision(precision):
        for _ in range(100):
            jobs = [clone(job) for job in starts]
            triton_backend.step(jobs)
            results = [tensor for job in jobs for tensor in written(job).values()]
            first = first or results[: len(results) // 4] * 4
            differing += sum((result != expected).sum() for result, expected in zip(results, first, strict=True))
    assert int(differing) == 0


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(70, 41), (2, 32, 72)], ids=str)
def test_products_and_row_squares_of_many_matrices(shape, transposed, dtype):
    generator, view = torch.Generator().manual_seed(0), View.unsharded(shape, transposed)
    tensors = [torch.randn(shape, generator=generator).to(DEVICE, dtype) for _ in range(3)]
    tensors[1] = _reversed_order(tensors[1])
    factors = torch.randn(3 * view.shape[0], view.shape[2], 9, generator=generator).to(DEVICE, dtype).float()
    matrices = torch.cat([view.of(tensor) for tensor in tensors]).double()
    products = triton_backend.project(*product_jobs(tensors, view, factors.chunk(3))).low
    squares = triton_backend.project(*square_jobs(tensors, view)).subset_squares
    torch.testing.assert_close(products, (matrices @ factors.double()).float())
    torch.testing.assert_close(squares, matrices.square().sum(2).float())
