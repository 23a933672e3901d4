"""Ways to load a run of format version 1 into a LeanAdamW with today's defaults, on one rank or on each of several.

Release 0.1.0 wrote the sample: `get_optimizer_state_dict` in both forms after three steps of `toy.feed`.
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from core.support import new_model
from distributed import scenarios, toy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils._pytree import tree_map_only

import frugal_opt

SAMPLE = Path(__file__).parent.parent / "data" / "lean-run-v1.pt"


def sample(name):
    return torch.load(SAMPLE, weights_only=True)[name]


def start():
    model = scenarios.shard(new_model())[0] if dist.is_initialized() else new_model()
    return model, frugal_opt.LeanAdamW(model)


def load_folder(folder, form, prepare):
    model, optimizer = start()
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    if prepare:
        frugal_opt.prepare_load(optimizer, folder)
    loaded = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(loaded, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, loaded["optimizer"], options=options)
    return model, optimizer


def assert_goes_on(model, optimizer):
    """As after a plain `load_state_dict` in one process."""
    plain = frugal_opt.LeanAdamW(twin := new_model())
    plain.load_state_dict(sample("nested"))
    for each in ((model, optimizer), (twin, plain)):
        toy.feed(*each, range(3, 7))
    torch.testing.assert_close(toy.weights(model), toy.weights(twin), **scenarios.FLOAT32)


def a_folder_goes_on(folder, form, prepare):
    """Through a second checkpoint too, which has today's version."""
    model, optimizer = load_folder(folder / "old", form, prepare)
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}, checkpoint_id=folder / "new")
    assert_goes_on(model, optimizer)
    assert_goes_on(*load_folder(folder / "new", form, prepare))


def with_gaps(tensor):
    """As torch 2.11 gathers a moment that the ranks do not divide."""
    return torch.cat([tensor, -tensor], -1)[..., : tensor.shape[-1]] if tensor.ndim else tensor


def a_full_state_dict_goes_on(form, broadcast):
    model, optimizer = start()
    # torch itself cannot take a flattened one as `full_state_dict`.
    options = StateDictOptions(full_state_dict=form == "nested", broadcast_from_rank0=broadcast)
    saved = tree_map_only(torch.Tensor, with_gaps, sample(form))
    set_optimizer_state_dict(model, optimizer, {} if broadcast and dist.get_rank() else saved, options=options)
    assert_goes_on(model, optimizer)
