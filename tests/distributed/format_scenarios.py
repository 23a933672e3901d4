"""What each rank runs for tests of the weights' formats."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed import scenarios, toy
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import frugal_opt


def packed_replicas_train_as_one_process(in_backward):
    single, model = toy.Model(torch.float32), toy.Model(torch.float32)
    model.head.weight.data *= 1 + dist.get_rank()  # which DDP has to overwrite
    wrapped = DistributedDataParallel(frugal_opt.pack_weights(model))
    optimizer = toy.build("LeanAdamW", model, lr=1e-3, step_in_backward=in_backward)
    toy.train(wrapped, optimizer, scenarios.STEPS, dist.get_rank(), dist.get_world_size())
    toy.train(single, toy.build("LeanAdamW", frugal_opt.pack_weights(single), lr=1e-3), scenarios.STEPS)
    flat, expected, start = (
        torch.cat([param.detach().flatten() for param in each.parameters()])
        for each in (frugal_opt.unpack_weights(model, optimizer), single, toy.Model(torch.float32))
    )
    dist.broadcast(first := flat.clone(), 0)
    assert torch.equal(flat, first)
    assert (flat - expected).norm() < 0.05 * (expected - start).norm()


def packed_weights_refuse_sharding():
    with pytest.raises(NotImplementedError, match="Use DDP"):
        scenarios.shard(frugal_opt.pack_weights(toy.Model(torch.float32)))
    with pytest.raises(ValueError, match="Use DDP"):
        frugal_opt.pack_weights(scenarios.shard(toy.Model(torch.float32))[0])


def corrected_shards_match_and_resume(layout, folder):
    (model, _), (twin, _) = (scenarios.shard(toy.Model(torch.bfloat16), layout) for _ in range(2))
    toy.feed(model, optimizer := toy.build("AdamSN", model, lr=5e-5), scenarios.STEPS)
    assert "4 correction bits" in frugal_opt.describe(optimizer).parameters[0].method
    expected, start = (
        scenarios.alone("AdamSN", scenarios.STEPS, torch.bfloat16, toy.feed, lr=5e-5),
        toy.Model(torch.bfloat16),
    )
    for name, weight in toy.weights(model).items():
        if layout == "fsdp" or "down" not in name:  # whose odd columns take Kahan's compensation instead
            assert (weight != expected[name]).sum() <= 0.01 * (weight != start.get_parameter(name)).sum(), name

    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    resumed = toy.build("AdamSN", twin, lr=0.1)  # by itself it would keep no correction
    dcp.load(loaded := dict(zip("mo", get_state_dict(twin, resumed), strict=True)), checkpoint_id=folder)
    set_state_dict(twin, resumed, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    for each in ((model, optimizer), (twin, resumed)):
        toy.feed(*each, range(5, 9))
    torch.testing.assert_close(toy.weights(twin), toy.weights(model), rtol=0, atol=0)
