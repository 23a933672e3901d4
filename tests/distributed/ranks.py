"""A pool of gloo processes on loopback that stands in for several GPUs, and stays up between tests."""

import datetime
import gc
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist
from distributed.cpu_fsdp import let_fsdp_run_on_cpus

TIMEOUT_SECONDS = 90
# Imported once, and not by every rank.
PRELOADED = [
    *("pytest", "frugal_opt", "torch._dynamo"),
    *(f"torch.distributed.{name}" for name in ("fsdp", "optim", "checkpoint.state_dict", "tensor.parallel")),
]


def _serve(rank, size, store, pipe, backend):
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if os.uname().sysname == "Linux" else "lo0", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    let_fsdp_run_on_cpus()
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        function, args, kwargs = pipe.recv()
        gc.collect()
        gc.freeze()  # so that collecting garbage is quick
        try:
            function(*args, **kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, size, store, backend="gloo"):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(
                context.Process(target=_serve, args=(rank, size, store, theirs, backend), daemon=True)
            )
            self.processes[-1].start()
            theirs.close()

    def run(self, function, *args, **kwargs):
        """Calls `function` on every rank, and fails with the first traceback."""
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        waiting = list(self.pipes)
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT_SECONDS)
                assert ready, "the ranks hang"
                for pipe in ready:
                    waiting.remove(pipe)
                    failure = pipe.recv()
                    assert failure is None, failure
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
