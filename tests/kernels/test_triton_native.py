"""The GPU path with no GPU: Triton's compiler, loader and launcher over a stand-in driver, which emulates the PTX."""

import contextlib
import ctypes
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from frugal_opt.backends import OLDEST_TRITON

pytest.importorskip("triton", minversion=OLDEST_TRITON)
pytest.importorskip("numpy")

import triton
from triton.backends.nvidia import driver as nvidia

from frugal_opt.backends import proof, reference
from frugal_opt.backends.job import BackendUnavailableError
from frugal_opt.kernels import triton_backend, triton_runtime, triton_tiles
from tests.kernels import triton_ptx
from tests.kernels.triton_builds import request_of, route_of
from tests.kernels.triton_support import (
    EXACT,
    METHODS,
    assert_same_bits,
    check,
    check_sketch,
    clone,
    in_phases,
    make_job,
    matmul_precision,
    operand_error,
    orthogonal_jobs,
    sketch_jobs,
    written,
)

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
STREAM = 0x5700

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on this machine's GPU"),
    pytest.mark.skipif(
        not shutil.which("gcc") or not Path(sysconfig.get_path("include"), "Python.h").exists(),
        reason="Triton's launcher needs gcc and Python's headers",
    ),
]


class StandIn(TorchDispatchMode):
    """GPU 1 of a machine whose current device is GPU 0. It sees each tensor that a step allocates."""

    def __init__(self, library):
        super().__init__()
        self.capability, self.current_device = (9, 0), 0
        self.kernels, self.tensors, self.launches, self.error = [], [], [], None
        self.shared_memory_limit = ctypes.c_int.in_dll(library, "shared_memory_limit")
        self.shared_memory_limit.value = 227 * 1024
        types = (ctypes.c_void_p, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int, ctypes.c_int)
        self.callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(self.launch)
        ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(self.callback, ctypes.c_void_p).value

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.tensors.append(result)
        return result

    @contextlib.contextmanager
    def device(self, device):
        previous, self.current_device = self.current_device, device.index
        yield
        self.current_device = previous

    def launch(self, function, programs, threads, shared_bytes, stream, *parameters):
        try:
            assert (self.current_device, stream) == (1, STREAM + 1)
            assert shared_bytes <= self.shared_memory_limit.value
            (kernel,) = (kernel for kernel in self.kernels if kernel.function == function)
            self.launches.append(kernel)
            storages = [tensor.untyped_storage() for tensor in self.tensors]
            regions = {(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages}
            triton_ptx.run(kernel.asm["ptx"], programs, threads, shared_bytes, [*parameters, 0, 0], regions)
        except Exception as error:  # it cannot pass through C
            self.error = error
        return int(self.error is not None)

    def run(self, jobs, how=triton_backend.step):
        self.tensors = [tensor for job in jobs for tensor in (job.grad, *written(job).values())]
        try:
            with self:
                how(jobs)
        finally:
            if isinstance(self.error, triton_ptx.UnknownInstructionError):
                pytest.skip(f"this Triton emits what the emulator lacks: {self.error}")
            if self.error:
                raise self.error


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source, headers = Path(__file__).with_name("triton_stand_in.c"), Path(nvidia.__file__).with_name("include")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{headers}", source, "-o", path], check=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nvidia, "library_dirs", lambda: [str(path.parent)])
        yield ctypes.CDLL(str(path))


@pytest.fixture
def gpu(library, monkeypatch):
    gpu, driver, compile_for = StandIn(library), nvidia.CudaDriver(), triton_runtime.compile_for
    driver.get_current_device = lambda: gpu.current_device
    driver.get_current_stream = lambda device: STREAM + device
    driver.get_device_capability = lambda device: gpu.capability
    runtime = triton_runtime.Gpu(torch.device("cuda", 1))

    def recording(*arguments):
        gpu.kernels.append(compile_for(*arguments))
        return gpu.kernels[-1]

    class Pinned:
        def __init__(self, tensor):
            self.tensor = tensor

        def to(self, device, non_blocking):
            assert (device, non_blocking, gpu.current_device) == (runtime.device, True, 1)
            return self.tensor.clone()

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton_runtime, "compile_for", recording)
    monkeypatch.setattr(triton_backend, "runtime_for", lambda device: runtime)
    monkeypatch.setattr(torch.cuda, "device", gpu.device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: Pinned(tensor))
    getattr(triton.compiler.compiler.max_shared_mem, "cache_clear", lambda: None)()
    with triton_tiles.using("default"):
        yield gpu
    for kernel in gpu.kernels:
        kernel.module = None  # or it would be unloaded later, through a driver that is gone


@pytest.mark.parametrize(
    ("method", "shapes", "options", "capability"),
    [
        ("adamw", [(24, 264), (9, 24), (2, 32, 40)], {}, (9, 0)),
        ("adam-sn-guarded", [(40, 32)], {}, (9, 0)),
        ("snsm", [(136, 136), (200, 136)], {"rank": 128}, (9, 0)),
        ("lean", [(136, 200), (2, 128, 136)], {"rank": 128}, (9, 0)),
        ("galore", [(264, 267)], {"rank": 256}, (8, 0)),
    ],
    ids=str,
)
def test_compiled_kernels_take_the_float64_step(gpu, method, shapes, options, capability):
    gpu.capability = capability
    check([make_job(method, shape, BF16, seed, **options) for seed, shape in enumerate(shapes)], gpu.run)
    assert 1 <= len(gpu.launches) <= 2
    assert gpu.current_device == 0


def test_the_compiled_jobs_around_an_orthogonalisation(gpu):
    for job in orthogonal_jobs((11, 328), F32):
        check([job], gpu.run)


@pytest.mark.parametrize(
    ("dtype", "capability", "transposed"),
    [
        (BF16, (9, 0), False),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(F16, (8, 0), True), (F32, (8, 0), False)]),
    ],
    ids=str,
)
def test_a_compiled_sketch(gpu, dtype, capability, transposed):
    gpu.capability, found = capability, []
    jobs = sketch_jobs([(136, 200)] * 2, dtype, 136, transposed)
    gpu.run(jobs, lambda jobs: found.append(triton_backend.sketch(*jobs)))
    check_sketch(jobs, found[0], operand_error(jobs[0]))
    assert len(gpu.launches) == 2


def test_compiled_rounding_has_the_noise_of_the_torch_backend(gpu):
    job = make_job("adamw", (24, 264), BF16)
    job.scalars, job.view = EXACT._replace(scale=0.0, decay=0.75), job.view._replace(start=(7, 2**31 - 20, 2**32 - 11))
    expected = clone(job)
    reference.step([expected])
    gpu.run([job])
    assert_same_bits(job, expected)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize(
    ("method", "dtype", "capability", "tiling"),
    [
        ("lean", F16, (7, 5), "before sm_80"),
        *(
            pytest.param(name, F16, (7, 0), "before sm_80", marks=pytest.mark.slow)
            for name in ("adam-sn-4-bit", "galore")
        ),
        *(pytest.param(name, BF16, (9, 0), "default", marks=pytest.mark.slow) for name in ("lean", "frugal-svd")),
    ],
    ids=str,
)
def test_the_kernels_of_a_large_matrix_prove_themselves_on_a_small_one(gpu, method, dtype, capability, tiling, clips):
    gpu.capability, errors = capability, []
    job = make_job(method, (11008, 4096), dtype, device="meta", rank=256, rounding="kahan")
    pipeline = route_of(job, tiling=tiling, clips=clips).pipeline
    kernel = triton_backend._kernel(request_of(job, tiling=tiling, clips=clips), pipeline, torch.device("cpu"))
    problem = kernel.problem((40, 72, 24))
    gpu.run([problem], lambda _: errors.append(proof.error_of(kernel, problem)))
    assert errors[0] <= 1 and len(gpu.launches) == len(pipeline.builds)


def test_a_gpu_with_little_shared_memory_gets_fewer_stages(gpu):
    gpu.shared_memory_limit.value = 64 * 1024
    check([make_job("snsm", (136, 128), BF16, rank=120)], gpu.run)
    assert gpu.launches[0].metadata.num_stages < gpu.kernels[0].metadata.num_stages


def test_a_gpu_with_too_little_is_refused_before_any_launch(gpu):
    gpu.shared_memory_limit.value = 1024
    with pytest.raises(BackendUnavailableError, match="shared memory"):
        gpu.run([make_job("adamw", (24, 264), BF16), make_job("snsm", (136, 128), BF16, rank=120)])
    assert not gpu.launches


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "capability"), [(BF16, (9, 0)), (F32, (8, 0))], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_every_rule_compiled(gpu, method, dtype, capability):
    gpu.capability = capability
    check([make_job(method, shape, dtype) for shape in [(2, 72, 32), (35, 77)]], gpu.run)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "options", "tf32"),
    [
        (BF16, {"rank": 256}, False),
        (BF16, {"rank": 139, "rounding": "kahan"}, False),
        (F16, {"rank": 64, "rounding": "kahan"}, False),
        (BF16, {"rank": 128, "state_dtype": "float32"}, False),
        (F32, {"rank": 128}, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["snsm", "frugal-svd", "snsm-guarded", "lean"])
def test_every_product_compiled(gpu, method, dtype, options, tf32, capability):
    gpu.capability = capability
    # Close to full rank, too much of a remainder is rounding noise for its sign to be checked.
    side = 392 if method == "frugal-svd" and options["rank"] == 256 else 264
    shapes = [(side + 8, side), (side, side + 8), (side, side + 3)]
    with matmul_precision("tf32" if tf32 else "ieee"):
        check([make_job(method, shape, dtype, **options) for shape in shapes], gpu.run)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adam-sn", "snsm", "frugal-svd", "frugal-columns", "lean"])
def test_strides_and_the_phases_apart_compiled(gpu, method):
    jobs = [make_job(method, shape, BF16) for shape in [(40, 6, 3, 3), (72, 32), (150, 3), (1, 40)]]
    jobs[0].weight = jobs[0].weight.contiguous(memory_format=torch.channels_last)
    jobs[1].grad = jobs[1].grad[:1].expand(72, 32)
    check(jobs[:2], lambda jobs: gpu.run(jobs, in_phases))
    check(jobs, gpu.run)
