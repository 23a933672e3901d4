"""Right kernels pass their proof. A false alarm would turn them off for every user."""

from dataclasses import replace

import pytest
import torch

from frugal_opt.backends import OLDEST_TRITON, proof

pytest.importorskip("triton", minversion=OLDEST_TRITON)

from frugal_opt.kernels import triton_backend
from tests.kernels.triton_support import METHODS, in_phases, make_job, matmul_precision

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
SAMPLE = [("lean", BF16, "sm_90"), ("adam-sn-4-bit", F16, "sm_75")]
SETTINGS = [(BF16, "sm_90"), (F16, "sm_90"), (F32, "sm_90"), (F16, "sm_75")]
EVERYTHING = [
    pytest.param(method, *setting, marks=pytest.mark.slow)
    for method in METHODS
    for setting in SETTINGS
    if (method, *setting) not in SAMPLE
]


@pytest.mark.parametrize(("method", "dtype", "card"), [*SAMPLE, *EVERYTHING], ids=str)
def test_a_right_kernel_passes(cuda, method, dtype, card):
    cuda(card, interpreted=True)
    job = make_job(method, (40, 6, 3, 3), dtype, device="cuda", **({"rounding": "kahan"} if dtype == F16 else {}))
    job.weight = job.weight.contiguous(memory_format=torch.channels_last)
    torch.cuda.set_sync_debug_mode("error")
    with matmul_precision("tf32"):
        triton_backend.step([job])
        in_phases([job])
        triton_backend.step([replace(job, clip=torch.ones(5).to(job.grad.device, non_blocking=True))])
    assert torch.cuda.get_sync_debug_mode() == 2
    assert {verdict.kernel.phase for verdict in proof.verdicts.values()} >= {"step", "apply"}
    assert not any(verdict.failure for verdict in proof.verdicts.values())
    assert not any(verdict.kernel.narrows_operands for verdict in proof.verdicts.values() if card == "sm_75")
