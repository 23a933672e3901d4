"""The CPU backend as the optimizers use it: when it is chosen, what it loads, and what it allocates."""

import copy
import ctypes
import functools
import os
import shutil
import subprocess
import sys

import pytest
import torch
from frugal_opt.kernels.packed_scalars import Scalars
from torch import nn

import frugal_opt
from frugal_opt import backends
from frugal_opt.backends.job import BackendUnavailableError
from frugal_opt.kernels import cpu_build, cpu_jobs, cpu_library

CLASSES = [name for name in frugal_opt.__all__ if isinstance(getattr(frugal_opt, name), type)]
FORMS = [
    *((name, {}) for name in CLASSES),
    ("LeanMuon", {"state_bits": 32}),
    ("LeanMuon", {"betas": (0.0, 0.99)}),
    ("AdamSN", {"state_bits": 4}),
    *(("Frugal", {"projection": projection}) for projection in ("columns", "rows", "svd", "power", "random", "topk")),
    ("GaLoreAdamW", {"rank": 8}),
    *((name, {"column_guard": True, "subset_guard": True, "max_step": 1.5}) for name in ("AdamSN", "AdamSNSM")),
    ("LeanAdamW", {"head_momentum": True}),
]


def make_model(dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {"embed_tokens": (90, 40), "up_proj": (70, 40), "norm": (40,), "down_proj": (40, 70), "lm_head": (90, 40)}
    return [(f"{name}.weight", nn.Parameter(torch.randn(shape).to(dtype))) for name, shape in shapes.items()]


def train(named, optimizer, steps=range(5)):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for _, param in named:
            param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        optimizer.step()
    return [param.detach() for _, param in named]


def build(name, named, **options):
    optimizer = getattr(frugal_opt, name)(named, lr=0.01, weight_decay=0.1, **options)
    for group in optimizer.param_groups:
        group.update({key: 2 for key in ("update_gap", "update_proj_gap") if key in group})
    return optimizer


@pytest.fixture
def fresh_choices(monkeypatch):
    """Forgets the loaded library and what "auto" has decided, before and after."""
    monkeypatch.setattr(backends, "_given_up", set())
    monkeypatch.setattr(cpu_library, "best_variant", functools.cache(cpu_library.best_variant.__wrapped__))
    backends.choose.cache_clear()
    yield
    backends.choose.cache_clear()


@pytest.mark.parametrize(("name", "options"), FORMS, ids=str)
def test_auto_takes_it_and_it_follows_the_torch_backend(name, options, float32_products):
    results = {}
    for backend in ("auto", "cpu", "torch"):
        named = make_model()
        results[backend] = train(named, build(name, named, backend=backend, **options))
    torch.testing.assert_close(results["auto"], results["cpu"], rtol=0, atol=0)
    torch.testing.assert_close(results["cpu"], results["torch"], rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize(("name", "options"), FORMS, ids=str)
def test_bfloat16_resumes_bit_for_bit(name, options):
    named = make_model(torch.bfloat16)
    optimizer = build(name, named, backend="cpu", **options)
    train(named, optimizer, range(3))
    other = copy.deepcopy(named)
    resumed = build(name, other, backend="cpu", **options)
    resumed.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(train(other, resumed, range(3, 6)), train(named, optimizer, range(3, 6)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options", "dtype", "reason"),
    [
        ("AdamSN", {}, torch.float64, "its weight is torch.float64"),
        ("AdamSN", {"rounding": "kahan"}, torch.float16, "its weight is torch.float16"),
        ("AdamSN", {"subset": "tensor"}, torch.float32, "its subsets are the whole tensor"),
        ("AdamSN", {"subset": 7}, torch.float32, "its subsets are runs"),
        ("AdamSNSM", {"subset": "column"}, torch.float32, "its subsets cross"),
        ("AdamSNSM", {"projection": "topk", "column_guard": True}, torch.float32, "it selects guarded columns"),
        ("Frugal", {"projection": "coordinates"}, torch.float32, "its subspace is coordinates"),
        ("GaLore", {"side": "both"}, torch.float32, "its subspace is two-sided"),
    ],
)
def test_what_has_no_kernel_is_named(name, options, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        build(name, make_model(dtype), backend="cpu", **options)
    named = make_model(dtype)
    optimizer = build(name, named, **options)
    assert all(weight.isfinite().all() for weight in train(named, optimizer, range(1)))
    assert reason in str(frugal_opt.describe(optimizer))


@pytest.mark.parametrize("fault", ["missing", "damaged", "stale sources", "another struct"])
def test_an_unusable_library_warns_once_or_raises_with_the_remedy(fault, fresh_choices, monkeypatch, tmp_path):
    if fault == "stale sources":
        monkeypatch.setattr(cpu_build, "SOURCES", shutil.copytree(cpu_build.SOURCES, tmp_path / "cpu"))
        with open(tmp_path / "cpu" / "rules.h", "a") as source:
            source.write("// newer\n")
    elif fault == "another struct":
        monkeypatch.setattr(cpu_library, "JOB_BYTES", cpu_library.JOB_BYTES + 8)
    else:
        monkeypatch.setattr(cpu_build, "LIBRARY", tmp_path / "library.so")
        if fault == "damaged":
            cpu_build.LIBRARY.write_bytes(b"not a library")

    with pytest.raises(BackendUnavailableError, match=cpu_build.COMMAND):
        build("LeanAdamW", make_model(), backend="cpu")
    named, twin = make_model(), make_model()
    with pytest.warns(RuntimeWarning, match=cpu_build.COMMAND) as caught:
        weights = train(named, build("LeanAdamW", named))
    assert len(caught) == 1
    torch.testing.assert_close(weights, train(twin, build("LeanAdamW", twin, backend="torch")), rtol=0, atol=0)


@pytest.mark.parametrize(("capability", "name"), [("DEFAULT", "portable"), ("AVX2", "avx2"), ("AVX512", "avx512")])
def test_the_variant_follows_torchs_cpu_capability(capability, name, fresh_choices, monkeypatch):
    variants = cpu_library.load_variants()
    if name not in variants:
        pytest.skip(f"this CPU cannot run {name}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert ctypes.addressof(cpu_library.best_variant()) == ctypes.addressof(variants[name])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_it_shares_torchs_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        param = nn.Parameter(torch.ones(1024, 1024))
        param.grad = param.detach().sin()  # starts torch's pool
        optimizer = frugal_opt.AdamSN([param], backend="cpu")
        threads = set(os.listdir("/proc/self/task"))
        optimizer.step()
        assert cpu_library.openmp_parallel() is not None
        assert set(os.listdir("/proc/self/task")) <= threads
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("shape", [(8192, 1024), (1024, 8192)], ids=str)
def test_a_step_allocates_nothing_near_the_size_of_a_weight(shape):
    param = nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    for name, options in [("LeanAdamW", {"projection": "random"}), ("AdamSN", {}), ("Frugal", {"projection": "rows"})]:
        optimizer = getattr(frugal_opt, name)([param], role="matrix", backend="cpu", **options)
        optimizer.step()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            optimizer.step()
        allocated = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
        assert 0 < allocated < param.nbytes * torch.get_num_threads() / 3, name


def test_a_failed_build_says_why_and_keeps_the_old_library(tmp_path, monkeypatch):
    library = tmp_path / "library.so"
    library.write_bytes(b"old")
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(cpu_build.BuildError, match="absent"):
        cpu_build.build(library)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(cpu_build.BuildError, match="Install GCC or Clang"):
        cpu_build.build(library)
    assert list(tmp_path.iterdir()) == [library] and library.read_bytes() == b"old"


def test_the_struct_of_the_kernels_is_the_one_that_python_fills(tmp_path):
    def fields(struct, prefix="", start=0):
        for name, kind in struct._fields_:
            offset = start + getattr(struct, name).offset
            if issubclass(kind, ctypes.Structure):
                yield from fields(kind, f"{prefix}{name}.", offset)
            else:
                yield prefix + name, offset, ctypes.sizeof(kind), kind in (ctypes.c_float, ctypes.c_double)

    lines = ["#include <cstddef>", "#include <type_traits>", '#include "job.h"', "extern Job job;"]
    for path, offset, size, is_float in fields(cpu_jobs.PackedJob):
        kind = f"std::is_floating_point_v<decltype(job.{path})> == {int(is_float)}"
        lines.append(f"static_assert(offsetof(Job, {path}) == {offset} && sizeof job.{path} == {size} && {kind});")
    lines += [f"static_assert(offsetof(Scalars, {name}) == {offset});" for name, offset, _, _ in fields(Scalars)]
    (tmp_path / "check.cpp").write_text("\n".join(lines))
    flags = ["-std=c++17", "-fsyntax-only", f"-I{cpu_build.SOURCES}", cpu_build.scalars_definition()]
    subprocess.run([*cpu_build._compiler(), *flags, tmp_path / "check.cpp"], check=True)
    assert len(lines) > 50
