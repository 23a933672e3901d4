"""Loads the compiled CPU kernels, and runs them on torch's own threads."""

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import c_int64, c_uint, c_uint64, c_void_p

import frugal_opt.kernels.cpu_build as cpu_build
import torch
from frugal_opt.kernels.cpu_jobs import JOB_BYTES

from frugal_opt.backends.job import BackendUnavailableError


class Variant(ctypes.Structure):
    """The kernels for one instruction set. See cpu/steps.cpp."""

    _fields_ = (
        ("scratch_bytes", ctypes.CFUNCTYPE(c_int64, c_void_p, c_int64, c_int64)),
        ("begin", ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_int64, c_int64, c_void_p)),
        ("work", ctypes.CFUNCTYPE(None, c_void_p)),
    )


def load_variants() -> dict[str, Variant]:
    """The variants that this CPU can run, fastest first."""
    path = cpu_build.LIBRARY
    remedy = f"Build them with `{cpu_build.COMMAND}`, which needs GCC or Clang."
    if not path.exists():
        raise BackendUnavailableError(f"The CPU kernels were not compiled when frugal_opt was installed. {remedy}")
    try:
        library = ctypes.CDLL(str(path))
        library.frugal_source_digest.restype = c_uint64
        library.frugal_job_bytes.restype = c_int64
        library.frugal_variant.restype = ctypes.POINTER(Variant)
    except (OSError, AttributeError) as error:
        raise BackendUnavailableError(f"The CPU kernels cannot be loaded: {error}. {remedy}") from error
    if library.frugal_source_digest() != cpu_build.source_digest() or library.frugal_job_bytes() != JOB_BYTES:
        raise BackendUnavailableError(f"The CPU kernels in {path} come from another version of frugal_opt. {remedy}")
    found = {name: library.frugal_variant(name.encode()) for name in cpu_build.VARIANTS}
    return {name: variant.contents for name, variant in found.items() if variant}


@functools.cache
def best_variant() -> Variant:
    """Like torch's own kernels, it goes no higher than ATEN_CPU_CAPABILITY says."""
    variants = load_variants()
    passed_over = {"DEFAULT": ("avx512", "avx2"), "AVX2": ("avx512",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    return next(variant for name, variant in variants.items() if name not in passed_over)


@functools.cache
def openmp_parallel() -> Callable[..., None] | None:
    """The entry to torch's own OpenMP runtime. Threads of ours would compete with its spinning ones."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # the search covers the libraries that torch links
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = (c_void_p, c_void_p, c_uint, c_uint), None
    return parallel


def run(jobs: ctypes.Array, passes: list[int], threads: int) -> None:
    variant = best_variant()
    # From torch's allocator, so that memory profiles count it, and a failure comes before anything is written.
    scratch = torch.empty(variant.scratch_bytes(jobs, len(jobs), threads), dtype=torch.uint8, device="cpu")
    for each in passes:
        variant.begin(jobs, len(jobs), threads, each, scratch.data_ptr())
        if threads == 1:
            variant.work(scratch.data_ptr())
        elif parallel := openmp_parallel():
            parallel(ctypes.cast(variant.work, c_void_p), scratch.data_ptr(), threads, 0)
        else:
            _on_new_threads(functools.partial(variant.work, scratch.data_ptr()), threads)


def _on_new_threads(work: Callable[[], None], threads: int) -> None:
    """Returns or raises only when no thread uses the caller's tensors any more, even after Ctrl-C."""
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(threading.Thread(target=work))
            helpers[-1].start()
    finally:
        try:
            work()
        finally:
            for helper in helpers:
                if helper.ident is not None:
                    helper.join()
