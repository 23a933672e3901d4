"""For tests/races.sh: compiles the kernels of LLaMA's shapes, and saves their launches on a small problem."""

import contextlib
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch
from frugal_opt.kernels.triton_routes import choose_kernels
from frugal_opt.kernels.triton_runtime import Interpreter, compile_for
from torch.utils._python_dispatch import TorchDispatchMode

from frugal_opt.backends.job import product_jobs, square_jobs
from frugal_opt.kernels import triton_backend
from tests.kernels.triton_builds import TARGETS, request_of, tiling_for
from tests.kernels.triton_support import make_job, orthogonal_jobs, sketch_jobs

METHODS = ["adamw", "sign", "adam-sn", "adam-sn-4-bit", "rmsprop-sn-guarded", "snsm", "galore", "frugal-svd"]
SIZE = 136, 328, 136  # several programs, and more turns of each loop than it has stages


def jobs_at(shape, dtype):
    lean = make_job("lean", shape, dtype, device="meta", rank=256)
    others = [make_job(method, shape, dtype, device="meta") for method in METHODS]
    yield from (("step", job) for job in (lean, *others, *orthogonal_jobs(shape, dtype, device="meta")))
    for form in ({"correction_bits": 4}, {"correction_bits": 4, "is_packed": True}):
        for method, options in (("lean", {"rank": 256}), ("rmsprop-sn-guarded", {})):
            yield "clipped step", make_job(method, shape, dtype, device="meta", **form, **options)
    for view in (lean.view, lean.view.swapped()):
        factors = lean.grad.new_empty(1, view.shape[2], 256)
        yield "project", product_jobs([lean.grad], view, factors)[0]
    yield "project", square_jobs([lean.grad], view)[0]
    yield "sketch", sketch_jobs([shape], dtype, 256, device="meta")[0]


class Recorder(Interpreter, TorchDispatchMode):
    """Launches nothing. It sees each tensor that a step allocates."""

    def __init__(self, target):
        Interpreter.__init__(self, torch.device("cpu"))
        TorchDispatchMode.__init__(self)
        self.target, self.tensors, self.launches = target, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.tensors.append(result := func(*args, **kwargs or {}))
        return result

    def _load(self, build):
        code = compile_for(build, self.target).asm["ttgir"]

        def launch(programs, table, start, count):
            self.tensors.append(table)
            self.launches.append((code, programs, table.data_ptr(), start, count))

        return launch


def record(kernel, target):
    job, recorder = kernel.problem(SIZE), Recorder(target)
    unrun = contextlib.suppress(ArithmeticError)  # a kernel that clips is asked for the norm that it has found
    with mock.patch.object(triton_backend, "runtime_for", lambda device: recorder), recorder, unrun:
        kernel.run(job)
    tensors = [job.weight, job.grad, *job.state.values(), *filter(torch.is_tensor, recorder.tensors)]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors if tensor.numel()}
    memory = {at: torch.empty(0, dtype=torch.uint8).set_(each).numpy().tobytes() for at, each in storages.items()}
    return {"name": f"sm_{target.arch} {kernel}", "arch": target.arch, "memory": memory, "launches": recorder.launches}


def main(folder, *cards):
    for card in cards:
        kernels, dtype = {}, torch.bfloat16 if tiling_for(card) == "default" else torch.float16
        for shape in [(11008, 4096), (4096, 11008), (2048, 5461)]:
            for phase, job in jobs_at(shape, dtype):
                request = request_of(job, phase.split()[-1], tiling_for(card), clips="clipped" in phase)
                pipeline = choose_kernels(*request).pipeline
                kernels[pipeline] = triton_backend._kernel(request, pipeline, torch.device("cpu"))
        for number, kernel in enumerate(kernels.values()):
            Path(folder, f"{card}-{number:02}.pickle").write_bytes(pickle.dumps(record(kernel, TARGETS[card])))


if __name__ == "__main__":
    main(*sys.argv[1:])
