"""What each rank runs for the test of converting sharded state."""

import copy

import torch
from core.support import build, give_gradients, new_model, train, weights_of
from torch import nn

import frugal_opt
from frugal_opt.compat import older_torch


def convert_sharded(name, options):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))

    def shard(tensor):
        return older_torch.distributed(tensor.detach().clone(), mesh, [Shard(0)])

    model = new_model(torch.float64)
    whole = train(torch.optim.AdamW(model.parameters()), 4).state_dict()
    sharded = whole | {
        "state": {
            key: state | {moment: shard(state[moment]) for moment in ("exp_avg", "exp_avg_sq")}
            for key, state in whole["state"].items()
        }
    }
    for source in (whole, sharded):
        alone = build(name, copy.deepcopy(model).named_parameters(), **options)
        named = [(key, nn.Parameter(shard(param))) for key, param in model.named_parameters()]
        optimizer = build(name, named, **options)
        frugal_opt.convert(whole, alone)
        frugal_opt.convert(source, optimizer)
        give_gradients(alone, 4)
        for (_, param), plain in zip(named, alone.param_groups[0]["params"], strict=True):
            param.grad = shard(plain.grad)
        alone.step()
        optimizer.step()
        torch.testing.assert_close([param.detach().full_tensor() for _, param in named], weights_of(alone))
