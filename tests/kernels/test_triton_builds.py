"""Every kernel is built ahead of time at LLaMA's shapes, exactly as a launch would build it. No GPU is needed."""

import pytest
import torch

from frugal_opt.backends import OLDEST_TRITON

pytest.importorskip("triton", minversion=OLDEST_TRITON)

from frugal_opt.kernels.triton_primitives import DeviceFunction

from frugal_opt.kernels import triton_kernels
from tests.kernels.triton_builds import TARGETS, builds_of, inspect, route_of, tiling_for
from tests.kernels.triton_support import make_job, orthogonal_jobs, sketch_jobs

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# The 1B model's down projection has rows of 5461 values, so they do not begin on 16 bytes.
SHAPES = {"1b-up": (5461, 2048), "1b-down": (2048, 5461), "7b-up": (11008, 4096), "7b-down": (4096, 11008)}
SHARED_MEMORY = {"sm_70": 96 * 1024, "sm_75": 64 * 1024}
SHARED_MEMORY |= {"sm_80": 163 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}
PRODUCTS = (triton_kernels.project_kernel, triton_kernels.partial_project_kernel, triton_kernels.apply_kernel)
PRODUCTS += (triton_kernels.pull_kernel,)
READ_ONLY = (triton_kernels.row_sums_kernel, triton_kernels.partial_norm_kernel)
SMALL = (triton_kernels.sign_floor_kernel, triton_kernels.factor_kernel)
PACKED = {"correction_bits": 4, "is_packed": True}

REPRESENTATIVE = [
    ("adamw", "7b-up", BF16, {}, "gfx942"),
    ("adamw", "1b-up", BF16, {}, "sm_90"),
    ("adam-sn-guarded", "1b-up", BF16, {}, "sm_90"),
    ("adam-sn", "7b-down", F32, {}, "sm_70"),
    ("lean", "7b-up", F16, {"rank": 256, "rounding": "kahan"}, "sm_75"),
    ("lean", "7b-up", F16, {"rank": 256, **PACKED}, "sm_75"),
    ("lean", "7b-down", BF16, {"rank": 256, "correction_bits": 4}, "sm_90"),
    ("lean", "7b-down", BF16, {"rank": 256}, "sm_90"),
    ("galore", "1b-down", BF16, {}, "sm_80"),
    ("frugal-svd", "7b-down", BF16, {"rank": 64}, "gfx942"),
]
CLIPPED = [("lean", "7b-down", BF16, {"rank": 256}, "sm_90"), ("adamw", "7b-up", BF16, {}, "gfx942")]

_DEFAULT_RULES = ["adamw", "momentum", "sign", "rmsprop", "rmsprop-momentum", "rmsprop-sn", "adam-sn", "snsm", "sgdsm"]
_RULES = [*((name, {}) for name in [*_DEFAULT_RULES, "galore"]), ("snsm", {"rank": 0.0625})]
_RULES += [(name, {}) for name in ("frugal-svd", "frugal-columns", "frugal-rows")]
_RULES += [(name, {}) for name in ("rmsprop-sn-guarded", "adam-sn-guarded", "snsm-guarded", "adam-sn-4-bit")]
_RULES += [("lean", {"rank": 0.0625})]
EVERYTHING = [
    *((method, shape, dtype, options) for method, options in _RULES for shape in SHAPES for dtype in (BF16, F32, F16)),
    *(
        (method, shape, BF16, options)
        for method in ("adamw", "snsm", "galore", "lean")
        for shape in ("1b-up", "1b-down")
        for options in ({"rounding": "kahan"}, {"state_dtype": "float32"})
    ),
    *(
        (method, shape, dtype, {"rank": 0.0625} | options)
        for method in ("lean", "rmsprop-sn-guarded")
        for shape in ("7b-up", "7b-down")
        for dtype in (BF16, F16)
        for options in ({"correction_bits": 4}, PACKED, PACKED | {"correction_bits": 8})
    ),
]


def check_builds(method, shape, dtype, options, target, **how):
    check_job(make_job(method, SHAPES[shape], dtype, device="meta", **options), shape, target, **how)


def check_job(job, shape, target, **how):
    for build in builds_of(job, tiling=tiling_for(target), **how):
        report, form = inspect(build, target), build.form
        subject = f"{build.kernel.__name__}: {report}"
        assert report.atomics == 0, subject
        assert report.shared_bytes <= SHARED_MEMORY[target], subject
        if build.kernel in PRODUCTS and form.narrows_operands:
            assert report.matrix_instructions, subject
        if target == "gfx942":
            continue
        assert report.spilled_bytes == 0, subject
        if build.kernel in PRODUCTS and not form.narrows_operands:
            assert not report.matrix_instructions, subject
        if shape != "1b-down" and build.kernel not in SMALL:
            assert report.wide_loads, subject
            # Eight codes, which a thread has for its 16 bytes of the gradient, are a store of half that width.
            assert report.wide_stores or build.kernel in READ_ONLY or form.weight.is_int(), subject
            reads_halves = form.selects or form.vector * form.packed_bits == 16 or form.weight.is_int()  # its scales
            assert reads_halves or not report.halfword_loads, subject


@pytest.mark.parametrize(("method", "shape", "dtype", "options", "target"), REPRESENTATIVE, ids=str)
def test_representative_builds(method, shape, dtype, options, target):
    check_builds(method, shape, dtype, options, target)


@pytest.mark.parametrize(("method", "shape", "dtype", "options", "target"), CLIPPED, ids=str)
def test_representative_builds_that_clip(method, shape, dtype, options, target):
    check_builds(method, shape, dtype, options, target, clips=True)


def sketch_job(shape, dtype, rank=256, **how):
    return sketch_jobs([SHAPES[shape]], dtype, rank, device="meta", **how)[0]


def test_a_sketch():
    check_job(sketch_job("7b-down", BF16), "7b-down", "sm_90", phase="sketch")


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("how", [{}, {"rank": 64}, {"transposed": True, "is_guarded": False}], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("shape", ["1b-down", "7b-up"])
def test_every_sketch(shape, dtype, how, target):
    check_job(sketch_job(shape, dtype, **how), shape, target, phase="sketch")


def test_the_jobs_around_an_orthogonalisation():
    for job in orthogonal_jobs(SHAPES["1b-up"], F32, device="meta"):
        check_job(job, "1b-up", "sm_90")


def test_rows_that_are_not_contiguous_compile():
    job = make_job("adamw", (40, 6, 3, 3), BF16)
    job.weight = job.weight.contiguous(memory_format=torch.channels_last)
    (build,) = builds_of(job)
    assert build.form.inner_dimensions == 2
    assert inspect(build, "sm_90").registers


def test_the_check_of_pipelines_sees_a_tile_that_feeds_a_product_and_a_sum(monkeypatch):
    build = builds_of(make_job("snsm", SHAPES["1b-up"], BF16, device="meta", rank=128))[0]
    monkeypatch.setattr(triton_kernels, "load_again", triton_kernels.load_or_zero)
    for name in ("project_kernel", "_project_block"):  # new objects, or Triton's cache would answer
        monkeypatch.setattr(triton_kernels, name, DeviceFunction(getattr(triton_kernels, name).fn))
    with pytest.raises(AssertionError, match="buffers=2, copies=3"):
        inspect(build._replace(kernel=triton_kernels.project_kernel), "sm_90")


def test_a_wide_matrix_that_is_not_transposed_is_spread_over_a_large_gpu():
    first, second = route_of(make_job("lean", (4096, 14336), BF16, device="meta", rank=256)).programs[:2]
    assert second > first >= 128


@pytest.mark.parametrize("shape", [(1024, 4096), (4096, 4096), (4096, 14336), (14336, 4096)])
def test_one_matrix_that_is_clipped_fills_a_large_gpu(shape):
    assert min(route_of(make_job("lean", shape, BF16, device="meta", rank=256), clips=True).programs[:3]) >= 128


def test_those_hold_every_kernel_and_every_target():
    jobs = [make_job(case[0], SHAPES[case[1]], case[2], device="meta", **case[3]) for case in REPRESENTATIVE]
    built = {build.kernel.__name__ for job in jobs for clips in (False, True) for build in builds_of(job, clips=clips)}
    built |= {build.kernel.__name__ for build in builds_of(sketch_job("7b-down", BF16), "sketch")}
    assert built == {name for name in vars(triton_kernels) if name.endswith("_kernel")}
    assert {case[-1] for case in REPRESENTATIVE} == set(TARGETS)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(("method", "shape", "dtype", "options"), EVERYTHING, ids=str)
def test_every_build(method, shape, dtype, options, target, clips):
    check_builds(method, shape, dtype, options, target, clips=clips)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "bits"), [(BF16, 4), (F32, 4), (BF16, 8), (BF16, 32)], ids=str)
@pytest.mark.parametrize("shape", ["1b-down", "7b-up"])
def test_every_build_around_an_orthogonalisation(shape, dtype, bits, target):
    for job in orthogonal_jobs(SHAPES[shape], dtype, state_bits=bits, device="meta"):
        check_job(job, shape, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("method", ["snsm", "galore", "frugal-svd", "lean"])
def test_tf32_builds(method, shape, target):
    check_builds(method, shape, F32, {}, target, tf32=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("phase", ["project", "apply"])
@pytest.mark.parametrize("shape", ["1b-down", "7b-up"])
@pytest.mark.parametrize("method", ["adam-sn", "snsm", "frugal-svd", "frugal-columns", "lean"])
def test_builds_of_the_phases_apart(method, shape, phase, target):
    for build in builds_of(make_job(method, SHAPES[shape], BF16, device="meta"), phase, tiling_for(target)):
        report = inspect(build, target)
        assert report.shared_bytes <= SHARED_MEMORY[target]
        assert target == "gfx942" or report.spilled_bytes == 0
