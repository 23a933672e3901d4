"""Spreads the model over the ranks: a replica on each (DDP), or a shard on each (FSDP2)."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from common import ranks
from common.errors import InputError
from common.precision import check_device
from frugal_opt.compat.older_torch import has_fsdp_for_cpus

from .optimizers import resolve_options, settings_of
from .settings import Settings


def strategy(settings: Settings) -> str | None:
    """None without torchrun, whatever the run began with."""
    return (settings.parallel or "ddp") if ranks.are_joined() else None


def is_offloaded(settings: Settings) -> bool:
    return settings.cpu_offload and strategy(settings) == "fsdp"


def place(settings: Settings) -> str:
    spread = f", {ranks.count()} {'ranks' if ranks.count() > 1 else 'rank'} with {strategy(settings)}"
    return f"{settings.device}{spread if ranks.are_joined() else ''}{' and offload' if is_offloaded(settings) else ''}"


def layout(settings: Settings) -> str:
    """All that a resumed run may change and that the order of sums depends on."""
    return f"{place(settings)} (--grad-accumulation {settings.grad_accumulation}, --threads {settings.threads})"


def check_parallel(settings: Settings, given: dict[str, Any]) -> None:
    """`given` holds this command's own flags. A resumed run may have stored others, for other hardware."""
    used = strategy(settings)
    if given.get("parallel") and not used:
        raise InputError(f"--parallel {settings.parallel} needs torchrun: torchrun --nproc-per-node N SCRIPT [flags].")
    if given.get("cpu_offload") and used != "fsdp":
        raise InputError("--cpu-offload needs torchrun and --parallel fsdp.")
    if not used:
        return
    if (given.get("jobs") or 1) > 1:
        raise InputError("Under torchrun, compared runs train one after another on all the ranks. Leave --jobs out.")
    if ":" in str(settings.device):
        raise InputError(f"--device {settings.device} would put every rank on one GPU. Use --device cuda.")
    if used == "fsdp" and not has_fsdp_for_cpus() and check_device(settings.device) == "cpu":
        raise InputError(f"FSDP2 of torch {torch.__version__} runs only on GPUs. Upgrade torch, or use --parallel ddp.")
    if settings.batch_size < ranks.count() * settings.grad_accumulation:
        passes = f"{ranks.count()} ranks with --grad-accumulation {settings.grad_accumulation}"
        raise InputError(f"--batch-size {settings.batch_size} counts a whole step, and is too few for {passes}.")
    for spec in settings.optimizer:
        own = settings_of(spec, settings)
        if own.freeze_inactive:
            raise InputError(f"{spec}: --freeze-inactive cannot work with DDP or FSDP2. Run it without torchrun.")
        if resolve_options(spec, settings)[1].get("state_dtype") == "8bit" and used == "fsdp":
            raise InputError(f"{spec}: 8-bit state cannot be sharded. Use --state-dtype bfloat16, or --parallel ddp.")


def shard(skeleton: Any, settings: Settings, device: torch.device) -> None:
    """Cut a model that has no memory yet. FSDP2 then gathers one layer at a time, for as long as it is computing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    dtype = None if settings.mixed_precision == "no" else getattr(torch, settings.mixed_precision)
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (ranks.count(),)), "mp_policy": precision}
    if settings.cpu_offload:
        # A gradient goes to pinned memory in the background, and a step in backward must not find it half there.
        pinned = device.type == "cuda" and not settings.step_in_backward
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=pinned)
    ends = [] if skeleton.config.tie_word_embeddings else [skeleton.model.embed_tokens, skeleton.lm_head]
    if settings.chunked_loss:
        ends = ends[:1]  # the loss reads the head outside the head's own forward, so the root must gather it
    for module in [*skeleton.model.layers, *ends, skeleton]:
        fully_shard(module, **options)


def replicate(model: Any, settings: Settings, device: torch.device) -> DistributedDataParallel:
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if settings.step_in_backward:  # which averages in DDP's place
        return replica
    # DDP's first pass has other buckets, and a gradient that is not yet in its bucket is averaged with other rounding.
    # With both settled here, the first step after a resume is the one that an unbroken run takes.
    ids = torch.zeros(1, 1, dtype=torch.long, device=device)
    for is_first in (True, False):
        replica(input_ids=ids, labels=ids, shift_labels=ids, use_cache=False).loss.backward()
        model.zero_grad(set_to_none=is_first)
    return replica


def deferred_sync(model: Any, defer: bool) -> AbstractContextManager[Any]:
    """DDP averages after the last micro-batch only. FSDP2 does after each, or every rank would hold whole gradients."""
    return model.no_sync() if defer and isinstance(model, DistributedDataParallel) else nullcontext()


def whole_weights(model: Any) -> dict[str, Any]:
    """On rank 0's CPU, gathered one tensor at a time. Every rank must call this."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    options = StateDictOptions(full_state_dict=True, cpu_offload=True) if ranks.are_joined() else None
    return get_model_state_dict(model, options=options)
