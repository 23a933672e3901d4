"""Builds the kernels that a job would launch, for a GPU that need not be there, and reads the result."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from frugal_opt.kernels.triton_routes import Request, choose_kernels
from frugal_opt.kernels.triton_runtime import compile_for
from frugal_opt.kernels.triton_table import STATE_NAMES
from triton.backends.compiler import GPUTarget

from tests.kernels.triton_rings import rings_of

TARGETS = {
    "sm_70": GPUTarget("cuda", 70, 32),
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Report(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    matrix_instructions: int
    wide_loads: int  # of 16 bytes
    halfword_loads: int
    wide_stores: int
    atomics: int


def request_of(job, phase="step", tiling="default", tf32=False, clips=False):
    dtypes = tuple(job.state[name].dtype if name in job.state else None for name in STATE_NAMES)
    weight, grad = job.weight, job.grad
    layout = (weight.shape, weight.stride(), grad.stride(), weight.dtype, grad.dtype, dtypes, True, True)
    return Request(phase, tiling, tf32, job.rule, job.view, job.moment_start, *layout, clips)


def route_of(job, *args, **how):
    return choose_kernels(*request_of(job, *args, **how))


def tiling_for(target):
    return "before sm_80" if target in ("sm_70", "sm_75") else "default"


def builds_of(job, *args, **how):
    return route_of(job, *args, **how).pipeline.builds


def inspect(build, target):
    """Every build that any test looks at must also be free of races in its pipeline."""
    compiled = compile_for(build, TARGETS[target])
    if target.startswith("sm"):
        assert_sound_pipeline(compiled)
    return _inspect_amd(compiled) if target.startswith("gfx") else _inspect_nvidia(compiled)


def assert_sound_pipeline(compiled):
    overrun = [ring for ring in rings_of(compiled.asm["ttgir"]) if ring.is_overrun]
    assert not overrun, f"{compiled.name} copies into buffers that a product still reads: {overrun}"


def _inspect_nvidia(compiled):
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    registers, stack, local = (int(re.search(rf"\b{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    patterns = (
        r"\b(?:mma\.sync|wgmma\.mma_async)",
        r"ld\.global\S*\.(?:v4\.b32|v2\.b64)|cp\.async\.c[ag]\.shared\.global[^;]*, (?:0x10|16)\b",
        r"ld\.global\S*\.[bu]16",
        r"st\.global\S*\.(?:v4\.b32|v2\.b64)",
        r"\b(?:atom|red)\.",
    )
    counts = (len(re.findall(pattern, compiled.asm["ptx"])) for pattern in patterns)
    return Report(registers, stack + local, compiled.metadata.shared, *counts)


def _inspect_amd(compiled):
    code = compiled.asm["amdgcn"]
    registers, spilled = (
        int(re.search(rf"\.{name}:\s+(\d+)", code)[1]) for name in ("vgpr_count", "private_segment_fixed_size")
    )
    patterns = ("v_mfma", "_load_dwordx4", "_load_(?:ushort|short_d16)", "_store_dwordx4", "_atomic_")
    return Report(registers, spilled, compiled.metadata.shared, *(len(re.findall(p, code)) for p in patterns))
