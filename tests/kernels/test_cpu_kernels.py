"""Every compiled variant that this CPU can run, job by job against the torch backend."""

import dataclasses
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from frugal_opt.backends import reference
from frugal_opt.backends.job import Job, product_jobs, square_jobs
from frugal_opt.kernels import cpu_backend, cpu_build, cpu_library
from frugal_opt.options import StateOptions
from frugal_opt.plan import make_plan
from frugal_opt.specs.scalars import StepScalars
from frugal_opt.specs.view import View
from tests.kernels.few_bits import assert_codes_agree, halves, packed_momentum

F32, BF16 = torch.float32, torch.bfloat16
SCALARS = StepScalars(0.02, 0.99, 0.9, 0.1, 0.95, 0.05, 1e-3, 0.4, 0.3, 0.7, 0.0, 0.6, 0.8, 0.2, 0.5, 0.0, math.inf, 0)
# The guard raises some rows' denominators and not others, and the bound cuts some elements and not others.
GUARDED = SCALARS._replace(nesterov_scale=0.3, subset_guard=1.9, max_step=0.7, masks_zeros=1)

SUBSET_NORM = {"step_size": "average"}
GUARD = {"column_guard": True, **SUBSET_NORM}
MOMENTUM = {"stateful": "sgdm", "state_free": "sgd"}
RULES = {
    "adamw": {},
    "lion": {"stateful": "lion"},
    "momentum": {"stateful": "sgdm"},
    "momentum-elements": {"stateful": "sgdm", "subset": 1, **SUBSET_NORM},
    "adam-sn": {"stateful": "sgdm", **SUBSET_NORM},
    "rmsprop": {"projection": "empty", "state_free": "sgd", "subset": 1, **SUBSET_NORM},
    "rmsprop-sn": {"projection": "empty", "state_free": "sgd", **SUBSET_NORM},
    "rmsprop-sn-column-sum": {
        "projection": "empty",
        "state_free": "sgd",
        "subset": "column",
        "subset_reduction": "sum",
        **SUBSET_NORM,
    },
    "sign": {"projection": "empty", "state_free": "sign"},
    "sgd-sm": {"projection": "svd", **MOMENTUM},
    "adam-snsm": {"projection": "svd", **MOMENTUM, **SUBSET_NORM},
    "adam-snsm-elements": {"projection": "svd", "subset": 1, **MOMENTUM, **SUBSET_NORM},
    "galore": {"projection": "svd"},
    "galore-long": {"projection": "svd", "side": "long"},
    "frugal-svd": {"projection": "svd", "state_free": "sign"},
    "frugal-svd-lion": {"projection": "svd", "stateful": "lion", "state_free": "sgd"},
    "frugal-columns": {"projection": "columns", "state_free": "sign"},
    "frugal-rows": {"projection": "rows", "state_free": "sign"},
    "galore-columns": {"projection": "columns"},
    "adam-snsm-columns": {"projection": "topk", **MOMENTUM, **SUBSET_NORM},
    "rmsprop-sn-guarded": {"projection": "empty", "state_free": "sgd", **GUARD},
    "adam-sn-guarded": {"stateful": "sgdm", **GUARD},
    "adam-snsm-guarded": {"projection": "svd", **MOMENTUM, **GUARD},
    "lean": {"projection": "svd", "side": "input", **MOMENTUM, **GUARD},
    "adam-sn-4-bit": {"stateful": "sgdm", "state_bits": 4, **GUARD},
    "adam-sn-4-bit-elements": {"stateful": "sgdm", "state_bits": 4, "subset": 1, **SUBSET_NORM},
    "adamw-8-bit": {"state_bits": 8},
}
FAMILIES = ["adamw", "rmsprop", "adam-sn", "adam-snsm", "frugal-svd", "frugal-columns"]
FAMILIES += ["adam-sn-guarded", "adam-snsm-guarded", "adam-sn-4-bit"]
# Past one block and one stretch of the products in each direction, and never a whole number of vectors.
SHAPES = [(301, 277), (277, 301), (3, 37, 45), (40, 5, 3, 3)]
STORAGE = {
    "bfloat16": (BF16, {}),
    "nearest": (BF16, {"rounding": "nearest"}),
    "kahan": (BF16, {"rounding": "kahan"}),
    "master-weights": (BF16, {"master_weights": True}),
    "float32-state": (BF16, {"state_dtype": "float32"}),
    "bfloat16-state": (F32, {"state_dtype": "bfloat16"}),
}


@pytest.fixture(scope="module")
def variants():
    return cpu_library.load_variants()


@pytest.fixture(params=cpu_build.VARIANTS)
def variant(request, variants, monkeypatch):
    if request.param not in variants:
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setattr(cpu_library, "best_variant", lambda: variants[request.param])


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setattr(cpu_backend, "_PARALLEL_SIZE", 0)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


def make_job(rule, shape, dtype=F32, seed=0, **options):
    """A job in mid-run, on a shard that begins away from the origin."""
    plan = make_plan(StateOptions(**RULES[rule] | options), shape, dtype)
    generator = torch.Generator().manual_seed(seed)
    state = {}
    for name, spec in plan.tensors.items():
        values = torch.randn(spec.shape, generator=generator)
        if name == "basis":
            values = torch.linalg.qr(values).Q
        elif name == "slots":
            chosen = values.argsort(-1) < plan.rule.rank
            values = torch.where(chosen, chosen.cumsum(-1) - 1, plan.rule.rank)
        elif name == "column_scale":  # half are 1, as for the columns below the median
            values = values.exp().clamp(max=1)
        elif name.endswith("_sq"):
            values = values.square() + 0.1
        elif name == "compensation":
            values *= 1e-3
        state[name] = values.to(spec.dtype).contiguous()
    state |= packed_momentum(plan, generator) if plan.rule.packed_bits else {}
    weight, grad = (torch.randn(shape, generator=generator).to(dtype) for _ in range(2))
    view = plan.view._replace(start=(2, 1001, 77))
    scalars = GUARDED if plan.rule.column_guard else SCALARS
    if plan.rule.column_guard and plan.rule.clips_rows:  # some rows to clip, and weights to mask
        plan.view.of(grad)[:, ::3] *= 16
        grad.view(-1)[::7] = 0
        plan.view.of(grad)[:, 1::5] = 0
    return Job(weight, grad, state, plan.rule, view, scalars, 0xFEDCBA98 + seed, (2, 1001, 5))


def copied(job, convert=torch.clone):
    state = {name: convert(tensor) for name, tensor in job.state.items()}
    return dataclasses.replace(job, weight=convert(job.weight), grad=convert(job.grad), state=state)


def tensors(job):
    return {"weight": job.weight, "grad": job.grad, **job.state}


def stepped(backend, job, convert=torch.clone):
    job = copied(job, convert)
    backend.step([job])
    return tensors(job)


def assert_identical(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def beside_the_codes(job, got, wanted):
    """Compares packed momentum, and returns what is left to compare."""
    if job.rule.packed_bits:
        assert_codes_agree(got.pop("exp_avg"), wanted.pop("exp_avg"), job.rule.packed_bits)
    return got, wanted


def assert_matches_float64(job):
    wanted = stepped(reference, job, lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.clone())
    got, wanted = beside_the_codes(job, stepped(cpu_backend, job), wanted)
    torch.testing.assert_close(got, wanted, rtol=2e-6, atol=2e-6, check_dtype=False)


def assert_rounds_alike(job):
    """Arithmetic in another order tips a rare value's rounding. Other noise would tip a third of them."""
    got, wanted = beside_the_codes(job, stepped(cpu_backend, job), stepped(reference, job))
    if "compensation" in got:
        exact = [each["weight"].double() + each["compensation"].double() for each in (got, wanted)]
        torch.testing.assert_close(*exact, rtol=2**-14 if got["compensation"].dtype == BF16 else 2e-6, atol=2e-6)
        if got.pop("compensation").dtype == BF16:  # it holds the last bits of float32, where the two may differ
            assert (exact[0] != exact[1]).float().mean() < 0.1
    for name, tensor in got.items():
        torch.testing.assert_close(tensor, wanted[name], rtol=2**-7 if tensor.dtype == BF16 else 2e-6, atol=2e-6)
        if tensor.dtype == BF16:
            assert (tensor != wanted[name]).sum() <= 2 + tensor.numel() // 1000, name


@pytest.mark.parametrize("rule", RULES)
def test_float32_matches_float64(variant, rule):
    for shape in SHAPES:
        assert_matches_float64(make_job(rule, shape))


@pytest.mark.parametrize("rule", RULES)
def test_bfloat16_takes_the_reference_noise(variant, rule):
    for shape in [(211, 70), (70, 275), (3, 37, 45)]:
        assert_rounds_alike(make_job(rule, shape, BF16))


def test_the_bound_the_subset_guard_and_nesterovs_term_under_every_rule(variant):
    for rule in RULES:
        for shape in [(67, 41), (41, 67)]:
            job = make_job(rule, shape)
            for bound in (math.inf, 0.05):  # what the bound cuts says nothing of the other two
                job.scalars = GUARDED._replace(max_step=bound)
                assert_matches_float64(job)
            steps = (job.weight * job.scalars.decay - stepped(cpu_backend, job)["weight"]).abs() / job.scalars.lr
            assert ((steps - 0.05).abs() < 1e-4).float().mean() > 0.1, rule


@pytest.mark.parametrize(("rule", "power"), [("adam-sn-guarded", 1), ("adam-snsm-guarded", 0.5), ("lean", 0.5)])
def test_columns_of_very_unequal_scale(variant, rule, power):
    """At power 1 every column counts alike in v, and at 0.5 in L."""
    for shape in [(301, 277), (277, 301)]:
        job = make_job(rule, shape)
        scales = job.state["column_scale"]
        job.view.of(job.grad).div_(scales.copy_(torch.logspace(-12, 0, len(scales))) ** power)
        assert_matches_float64(job)


def test_a_skipped_job_writes_nothing_and_its_neighbour_steps():
    for rule in FAMILIES:
        skipped, taken = make_job(rule, (41, 67)), make_job(rule, (67, 41))
        wanted = [tensors(copied(skipped)), stepped(cpu_backend, taken)]
        skipped.skip, taken.skip = torch.tensor(True), torch.tensor(False)
        cpu_backend.step([skipped, taken])
        assert_identical([tensors(skipped), tensors(taken)], wanted)


@pytest.mark.parametrize("storage", STORAGE)
def test_every_way_of_storing(variant, storage):
    dtype, options = STORAGE[storage]
    for rule in FAMILIES:
        for shape in [(67, 41), (41, 67)]:
            assert_rounds_alike(make_job(rule, shape, dtype, **options))


@pytest.mark.parametrize("storage", ["bfloat16", "nearest", "kahan"])
@pytest.mark.parametrize("transposed", [False, True])
def test_rounding_is_bit_for_bit_where_the_arithmetic_is_exact(variant, storage, transposed):
    job = make_job("momentum", (2, 35, 16400), BF16, **STORAGE[storage][1])
    job.scalars = SCALARS._replace(lr=2**-7, decay=1.0, beta1=0.5, gain1=0.5, correction1=1.0, scale=1.0)
    if transposed:
        job.view = job.view._replace(shape=(2, 16400, 35), transposed=True)
    assert_identical(stepped(cpu_backend, job), stepped(reference, job))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("subset", [None, "row", "column"])
def test_codes_are_bit_for_bit_where_the_arithmetic_is_exact(variant, subset, bits):
    """The longest rows span two blocks of a thread, and those of 1100 two strips of columns."""
    subsets = {"subset": subset, **SUBSET_NORM} if subset else {}
    for shape in [(3, 16451), (2, 33, 1100), (9, 1), (9, 63), (9, 64), (9, 65)]:
        job = make_job("momentum", shape, state_bits=bits, **subsets)
        job.scalars = SCALARS._replace(beta1=0.5, gain1=0.5)
        job.state["exp_avg_scale"][..., :4, :] = 0
        for row, factor in enumerate((0, 1e-30, 2e37)):
            job.grad[..., row, :] *= factor
        got, wanted = stepped(cpu_backend, job), stepped(reference, job)
        assert_identical(*([each["exp_avg"], each["exp_avg_scale"]] for each in (got, wanted)))


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_the_jobs_around_an_orthogonalisation(variant, bits):
    for dtype, operand_dtype in itertools.product((F32, BF16), repeat=2):
        for shape in [(7, 1091), (3, 37, 45)]:
            job = make_job("momentum", shape, dtype, orthogonalize=True, column_guard=True, state_bits=bits)
            for half in halves(job, operand_dtype):
                assert_rounds_alike(half)


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_scale"])
def test_packed_momentum_of_another_size_never_reaches_the_kernels(name):
    job = make_job("adam-sn-4-bit", (50, 40))
    job.state[name] = job.state[name][1:]
    with pytest.raises(RuntimeError, match=f"{name} of"):
        cpu_backend.step([job])


def test_float32_gradient_of_a_bfloat16_weight(variant):
    for rule in FAMILIES:
        job = make_job(rule, (67, 41), BF16)
        job.grad = job.grad.float() * 1.001
        assert_rounds_alike(job)


@pytest.mark.parametrize("shape", [(), (1,), (40_001,), (1, 70), (70, 1), (2, 1100), (5, 1, 1)], ids=str)
def test_thin_shapes(variant, shape):
    for rule in RULES:
        if shape != (40_001,) or rule in ("adamw", "adam-sn", "rmsprop", "sign"):
            assert_matches_float64(make_job(rule, shape, density=0.6))


@pytest.mark.parametrize("rank", [1, 17, 33, 49, 64, 130, 140])
def test_every_width_of_the_last_panel(variant, rank):
    for shape in [(150, 140), (140, 150)]:
        assert_matches_float64(make_job("adam-snsm", shape, rank=rank))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(RULES)), st.integers(1, 300), st.integers(1, 300), st.integers(1, 80), st.booleans())
def test_any_size(rule, rows, columns, rank, bfloat16):
    job = make_job(rule, (rows, columns), BF16 if bfloat16 else F32, rank=rank)
    (assert_rounds_alike if bfloat16 else assert_matches_float64)(job)


def embedded(tensor, layout):
    """The same values with other strides, and the buffer of sevens that they lie in."""
    shape = tensor.shape
    if layout == "transposed":
        buffer = tensor.new_full((*shape[:-2], shape[-1], shape[-2]), 7)
        part = buffer.mT
    elif layout == "permuted":
        buffer = tensor.new_full((shape[0], *shape[2:], shape[1]), 7)
        part = buffer.movedim(-1, 1)
    else:
        step = 2 if layout == "stepped" else 1
        buffer = tensor.new_full([step * size + 2 for size in shape], 7)
        part = buffer[(slice(1, -1, step),) * len(shape)]
    return part.copy_(tensor), buffer


@pytest.mark.parametrize("layout", ["transposed", "permuted", "sliced", "stepped"])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_strides_change_no_bit_and_no_neighbour(variant, layout, dtype):
    for rule in FAMILIES:
        for shape in [(67, 41), (41, 67), (3, 37, 45), (40, 5, 3, 3)]:
            job = make_job(rule, shape, dtype)
            wanted = stepped(cpu_backend, job)
            (job.weight, buffer), (job.grad, _) = embedded(job.weight, layout), embedded(job.grad, layout)
            cpu_backend.step([job])
            assert_identical(tensors(job), wanted)
            job.weight.fill_(7)
            assert (buffer == 7).all()


def test_an_expanded_gradient():
    for rule in FAMILIES:
        job = make_job(rule, (41, 67))
        job.grad = job.grad[:, :1].expand(41, 67)
        wanted = stepped(cpu_backend, job, lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        cpu_backend.step([job])
        assert_identical(tensors(job), wanted)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_alignment_changes_no_bit_and_nothing_is_written_out_of_bounds(variant, dtype):
    buffers = []

    def shifted(tensor):
        buffers.append(tensor.new_full((tensor.numel() + 40,), 7))
        return buffers[-1][3:-37].view(tensor.shape).copy_(tensor)

    for rule in FAMILIES:
        for shape in [(67, 41), (41, 67)]:
            job = make_job(rule, shape, dtype)
            assert_identical(stepped(cpu_backend, job, shifted), stepped(cpu_backend, job))
    assert all((buffer[:3] == 7).all() and (buffer[-37:] == 7).all() for buffer in buffers)


def test_rows_more_than_2_to_the_31_elements_apart(tmp_path):
    far = 2**31 + 64
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(2 * (far + 64))
    memory = torch.from_file(str(tmp_path / "sparse"), shared=True, size=far + 64, dtype=BF16)
    for rule in FAMILIES:
        job = make_job(rule, (2, 64), BF16, rank=1)
        wanted = stepped(cpu_backend, job)
        job.weight = memory.as_strided((2, 64), (far, 1)).copy_(job.weight)
        cpu_backend.step([job])
        assert_identical(tensors(job), wanted)


def mixed_jobs():
    shapes = [(530, 270), (270, 530), (5, 37, 45)]
    return [make_job(rule, shape, dtype) for shape in shapes for dtype in (F32, BF16) for rule in FAMILIES]


@pytest.mark.parametrize("pool", ["openmp", "own"])
def test_threads_and_batching_change_no_bit(set_threads, monkeypatch, pool):
    if pool == "own":
        monkeypatch.setattr(cpu_library, "openmp_parallel", lambda: None)
    jobs = mixed_jobs()
    set_threads(1)
    wanted = [stepped(cpu_backend, job) for job in jobs]
    for count in (2, 7):
        set_threads(count)
        copies = [copied(job) for job in jobs]
        cpu_backend.step(copies)
        assert_identical([tensors(job) for job in copies], wanted)


def test_scratch_space_is_enough_and_its_old_contents_do_not_matter(variant, set_threads, monkeypatch):
    set_threads(1)
    jobs, buffers = mixed_jobs(), []

    def results(byte):
        def filled(size, **options):
            buffers.append((torch.full((size + 4096,), byte, **options), byte))
            return buffers[-1][0][:size]

        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", filled)
            return [stepped(cpu_backend, job) for job in jobs]

    assert_identical(results(0xFF), results(0))  # 0xFFFFFFFF is a NaN
    assert len(buffers) == 2 * len(jobs) and all((buffer[-4096:] == byte).all() for buffer, byte in buffers)


def test_every_thread_follows_flush_denormal(set_threads):
    job = make_job("momentum", (2048, 1024))
    job.grad.zero_()
    job.state["exp_avg"].fill_(1e-40)
    set_threads(3)
    assert stepped(cpu_backend, job)["exp_avg"].view(torch.int32).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        cpu_backend.step([job])
    finally:
        torch.set_flush_denormal(False)
    assert not job.state["exp_avg"].view(torch.int32).any()


def test_avx2_and_avx512_agree_bit_for_bit(variants, monkeypatch):
    if "avx512" not in variants:
        pytest.skip("this CPU cannot run avx512")
    jobs, results = mixed_jobs(), []
    for name in ("avx2", "avx512"):
        monkeypatch.setattr(cpu_library, "best_variant", lambda name=name: variants[name])
        results.append([stepped(cpu_backend, job) for job in jobs])
    assert_identical(*results)


@pytest.mark.parametrize("rule", RULES)
def test_each_pass_alone(variant, rule):
    for shape in [(211, 70), (70, 275), (3, 37, 45)]:
        job = make_job(rule, shape)
        sums = cpu_backend.project(job)
        torch.testing.assert_close(sums, reference.project(job), rtol=1e-5, atol=1e-5)
        direction, twin = reference.update(job, sums), copied(job)
        cpu_backend.apply(job, direction)
        reference.apply(twin, direction)
        torch.testing.assert_close(*beside_the_codes(job, tensors(job), tensors(twin)), rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e33, 0.0], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_nan_and_inf_reach_what_they_reach_in_the_reference(variant, value, dtype):
    for rule in RULES:
        for shape in [(45, 37), (37, 45)]:
            job = make_job(rule, shape, dtype)
            job.grad[3, 5] = job.grad[-1, -1] = job.weight[7, 7] = value
            got, wanted = beside_the_codes(job, stepped(cpu_backend, job), stepped(reference, job))
            for name in got:
                for test in (torch.isnan, torch.isposinf, torch.isneginf):
                    assert torch.equal(test(got[name]), test(wanted[name])), (rule, shape, name)
            tolerance = 2**-7 if dtype == BF16 else 1e-4
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=1e-5, equal_nan=True)


def test_no_payload_turns_a_nan_into_a_number(variant):
    job = make_job("momentum", (8, 40), BF16)
    job.grad = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(F32).repeat(8, 20)
    got = stepped(cpu_backend, job)
    assert got["weight"].isnan().all() and got["exp_avg"].isnan().all()


@pytest.mark.parametrize("shape", [(1100, 900), (900, 1100)], ids=str)
def test_a_remainder_of_rounding_noise_takes_no_sign_step(variant, shape):
    job = make_job("frugal-svd", shape, rank=8)
    inside = torch.randn(1100, 8, generator=torch.Generator().manual_seed(1)) @ job.state["basis"].T
    job.grad = (inside.T if job.view.transposed else inside).contiguous()
    job.scalars = SCALARS._replace(scale=0.0, decay=1.0)
    assert torch.equal(stepped(cpu_backend, job)["weight"], job.weight)


@pytest.mark.parametrize("slot", [10, 1000, -1])
def test_a_slot_outside_the_moments_selects_nothing(slot):
    for shape in [(50, 40), (40, 50)]:
        job = make_job("frugal-columns", shape)
        job.state["slots"].fill_(job.rule.rank)
        wanted = stepped(reference, job)["weight"]
        job.state["slots"].fill_(slot)
        torch.testing.assert_close(stepped(cpu_backend, job)["weight"], wanted)


def _freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("exp_avg", lambda tensor: tensor[1:], "exp_avg of 500 elements"),
        ("exp_avg", lambda tensor: tensor.T, "contiguous exp_avg"),
        ("basis", torch.Tensor.half, "basis.*float16"),
        ("subset_sq", torch.Tensor.bfloat16, "subset_sq.*bfloat16"),
        ("column_scale", lambda tensor: tensor[1:], "column_scale of 40 elements"),
        ("grad", lambda tensor: tensor[1:], "gradient of 2000 elements"),
        ("weight", _freed, "no memory of its own"),
    ],
)
def test_a_tensor_that_does_not_fit_never_reaches_the_kernels(name, spoil, message):
    sound, job = make_job("adamw", (50, 40)), make_job("lean", (50, 40))
    before = sound.weight.clone()
    if name in job.state:
        job.state[name] = spoil(job.state[name])
    else:
        setattr(job, name, spoil(getattr(job, name)))
    with pytest.raises(RuntimeError, match=message):
        cpu_backend.step([sound, job])
    assert torch.equal(sound.weight, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(300, 41), (2, 32, 72), (40, 6, 3, 3)], ids=str)
def test_products_and_row_squares_of_many_matrices(shape, transposed, dtype, set_threads):
    set_threads(3)
    generator, view = torch.Generator().manual_seed(0), View.unsharded(shape, transposed)
    tensors = [torch.randn(shape, generator=generator).to(dtype) for _ in range(3)]
    tensors[1] = tensors[1].mT.contiguous().mT
    factors = torch.randn(3 * view.shape[0], view.shape[2], 9, generator=generator) / 8
    matrices = torch.cat([view.of(tensor) for tensor in tensors]).double()
    for backend in (cpu_backend, reference):
        products = backend.project(*product_jobs(tensors, view, factors.chunk(3))).low
        squares = backend.project(*square_jobs(tensors, view)).subset_squares
        torch.testing.assert_close(products, (matrices @ factors.double()).float())
        torch.testing.assert_close(squares, matrices.square().sum(2).float())


def with_clip(job, unscale=0.5):
    """The gradient comes 8 times as large. Unscaling takes back a half, and the cap the rest."""
    clip = torch.tensor([unscale, job.grad.double().norm(), 0, 1, 0], dtype=F32)
    return dataclasses.replace(copied(job), grad=8 * job.grad, clip=clip)


@pytest.mark.parametrize("rule", RULES)
def test_a_clipped_step_is_that_of_the_clipped_gradient(variant, rule):
    for shape, dtype in zip(SHAPES, itertools.cycle([F32, BF16])):
        job = make_job(rule, shape, dtype)
        cpu_backend.step([clipped := with_clip(job)])
        assert clipped.clip[-1] == pytest.approx(4 * job.grad.double().norm().item(), rel=1e-6)
        exact = with_clip(job)
        exact.clip[1] = clipped.clip[-1] / 4  # the factor is then a power of two, which rounds nothing
        cpu_backend.step([exact])
        assert_identical(tensors(exact), stepped(cpu_backend, job) | {"grad": 8 * job.grad})


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_gradient_that_is_not_finite_writes_nothing_and_threads_change_no_clipped_bit(set_threads, value):
    jobs, results = mixed_jobs(), []
    for count in (1, 7):
        set_threads(count)
        clipped = [*map(with_clip, jobs)]
        for spoiled in clipped[::4]:
            spoiled.grad.view(-1)[-1] = value
        cpu_backend.step(clipped)
        for job, spoiled in zip(jobs[::4], clipped[::4], strict=True):
            assert_identical(tensors(spoiled) | {"grad": job.grad}, tensors(job))
        results.append([tensors(job) | {"clip": job.clip} for at, job in enumerate(clipped) if at % 4])
    assert_identical(*results)
