"""The oldest torch runs FSDP2 only on GPUs. With what its CPU streams and gloo lack, that FSDP2 is tested too."""

import torch

from frugal_opt.compat import older_torch


def let_fsdp_run_on_cpus():
    if older_torch.has_fsdp_for_cpus():
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    torch.cpu.Stream.record_event = lambda self: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda self, event: None
    # gloo has no AVG. For float16, FSDP2 sums and then divides.
    factors = collectives._get_gradient_divide_factors
    collectives._get_gradient_divide_factors = lambda shards, replicas, dtype: factors(shards, replicas, torch.float16)
    # On a GPU this copy leaves the weights' versions alone, and autograd relies on that.
    copy = torch.split_with_sizes_copy
    torch.split_with_sizes_copy = lambda *args, dim, out: copy(*args, dim=dim, out=[each.data for each in out])
