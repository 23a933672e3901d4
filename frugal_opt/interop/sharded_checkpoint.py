"""Readies an optimizer for being loaded by torch.distributed.checkpoint."""

import os
from typing import Any

from frugal_opt.compat.wrappers import unwrap
from frugal_opt.optimizer import param_table_of, templates
from frugal_opt.stepping import allocation, freezing


def prepare_load(optimizer: Any, checkpoint_id: str | os.PathLike[str], key: str | None = None) -> None:
    """Gives the optimizer the state tensors that a torch.distributed.checkpoint folder is loaded into.

    Call it on every rank before `get_state_dict`, and load as usual. It spares the full set of gradients that torch
    would allocate to make the state. `freeze_inactive` needs it, since torch loads no state for a frozen parameter. See
    docs/distributed.md#sharded-checkpoints.

    Args:
        optimizer: One of frugal_opt's optimizers, which is about to be loaded.
        checkpoint_id: The checkpoint's folder. Only the load itself reads it.
        key: It has no effect: the load finds the optimizer wherever it lies in the saved dict.
    """
    param_table = param_table_of(optimizer, "prepare_load")
    templates.expect_load(unwrap(optimizer))
    freezing.thaw(param_table.groups)  # the load freezes them again
    # Whose turn it is comes from the checkpoint, so no block gets state yet.
    fresh = [entry for entry in param_table.entries if entry.param.requires_grad and not entry.state]
    param_table.settle(fresh)
    allocation.allocate([entry.in_turn(False) for entry in fresh])
