"""What each rank runs to test stepping in backward."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed import toy
from distributed.scenarios import FLOAT64, alone, shard
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import frugal_opt
from frugal_opt.backward import buckets
from frugal_opt.sharding import local


def one_shards_spike_or_nan_is_every_ranks(name, layout="fsdp", **clipping):
    """The first element of two gradients goes wrong, which only the first shard holds."""

    def run(model, share):
        optimizer = toy.build(name, model)

        def spoil(param):
            if step in values and (share[1] == 1 or param.device_mesh.get_coordinate()[-1] == 0):
                local(param.grad)[0, 0] = values[step]

        for layer in model.layers:
            layer.up.weight.register_post_accumulate_grad_hook(spoil)
        handle = frugal_opt.step_in_backward(optimizer, **clipping)
        values = {1: torch.nan, 2: torch.inf} | ({3: 1000.0} if clipping else {})
        for step in range(5):
            toy.train(model, optimizer, [step], *share)
        remembered = optimizer.state_dict()["param_groups"][0].get("last_grad_norm")
        handle.remove()
        assert handle.skipped == 2
        return toy.weights(model), remembered

    sharded = run(*shard(toy.Model(), layout))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(sharded, run(toy.Model(), (0, 1)), **FLOAT64)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, sharded[1])
    assert everyones == [sharded[1]] * len(everyones)


def gradients_leave_memory_during_the_pass(layout, reentrant=None):
    def deep_model():
        model = toy.Model()
        torch.manual_seed(0)
        model.layers.extend(toy.Layer().double() for _ in range(3))
        return model

    model, share = shard(deep_model(), layout)
    optimizer, buffers, alive = toy.build("AdamSN", model), [], []

    def note(param):
        alive.append(sum(not buffer.expired() for buffer in buffers))
        buffers.append(StorageWeakRef(local(param.grad).untyped_storage()))

    for layer in model.layers:
        layer.up.weight.register_post_accumulate_grad_hook(note)
        if reentrant is not None:  # around FSDP2's hooks, as transformers has it
            layer._call_impl = functools.partial(checkpoint, layer._call_impl, use_reentrant=reentrant)
    handle = frugal_opt.step_in_backward(optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "step_in_backward")
        toy.train(model, optimizer, range(2), *share)
    handle.remove()
    assert len(alive) == 10 and max(alive) <= 1, alive
    single = deep_model()
    toy.train(single, toy.build("AdamSN", single), range(2))
    torch.testing.assert_close(toy.weights(model), toy.weights(single), **FLOAT64)


def buckets_end_alike_on_uneven_shards(layout):
    def run(bound):
        model, share = shard(toy.Model(), layout)
        optimizer = toy.build("LeanAdamW", model)
        with mock.patch.multiple(buckets, LEAST_BYTES=bound, MOST_BYTES=bound):
            handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=0.05)
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                toy.train(model, optimizer, range(3), *share)
        handle.remove()
        return toy.weights(model), all_reduce.call_count

    largest = max(param.nbytes for param in toy.Model().layers.parameters())
    (singly, most), (some, _), (together, fewest) = map(run, (0, largest, 2**20))
    torch.testing.assert_close([some, together], [singly, singly], **FLOAT64)
    assert fewest < most


def micro_batches_on_shards_end_where_one_process_ends(layout):
    """Every tensor of the toy is sampled whole, so the estimate of the norm does not depend on the shards."""

    def run(model, share):
        optimizer, norms = toy.build("LeanAdamW", model), []
        handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=0.05, micro_batches=2)
        for step in range(3):
            for index in range(2):
                generator = torch.Generator().manual_seed(2 * step + index)
                tokens = torch.randint(toy.VOCABULARY, (toy.BATCH, 17), generator=generator)
                (model(tokens.chunk(share[1])[share[0]]) / 2).backward()
                assert all(param.grad is None for param in model.parameters())
            optimizer.step()
            norms.append(handle.grad_norm)
        handle.remove()
        return toy.weights(model), norms

    sharded = run(*shard(toy.Model(), layout))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(sharded, run(toy.Model(), (0, 1)), **FLOAT64)


def a_micro_step_is_ordered_before_the_next_all_gather(layout):
    """FSDP2 itself waits for its streams only after the last pass, and gathers when the current stream is done."""
    model, _ = shard(toy.Model(), layout)
    optimizer, stepped_on, awaited = toy.build("AdamSN", model), set(), set()
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda _: stepped_on.add(torch.cpu.current_stream()))
    handle = frugal_opt.step_in_backward(optimizer, micro_batches=2)
    model.set_is_last_backward(False)
    with mock.patch.object(torch.cpu.current_stream(), "wait_stream", awaited.add):
        model(torch.ones(2, 17, dtype=torch.long)).backward()
    handle.remove()
    assert stepped_on and torch.cpu.current_stream() not in stepped_on and stepped_on <= awaited


def float16_shards_keep_what_the_scale_has_saved():
    model = torch.nn.Linear(64, 64, bias=False, dtype=torch.float16)
    torch.nn.init.zeros_(model.weight)
    optimizer = frugal_opt.AdamSN(fully_shard(model), lr=0.01, eps=1e-16)
    handle, scaler = frugal_opt.step_in_backward(optimizer), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    scaler.scale(2.0**-30 * model(torch.ones(64, dtype=torch.float16)).float().sum()).backward()
    scaler.step(optimizer)
    handle.remove()
    torch.testing.assert_close(local(model.weight), torch.full_like(local(model.weight), -0.01), rtol=0.01, atol=0)


def a_block_is_read_in_shards(folder):
    model, _ = shard(toy.Model())
    frugal_opt.prepare_load(optimizer := toy.build("BAdam", model), folder)
    loaded = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(loaded, checkpoint_id=folder)
    moments = [state["exp_avg"] for state in loaded["optimizer"]["state"].values() if state["exp_avg"].numel()]
    assert moments and all(local(moment).numel() < moment.numel() for moment in moments)


def replicas_are_warned_unless_they_average_in_hooks():
    def run(hook):
        model = toy.Model()
        optimizer = toy.build("AdamSN", model)
        for param in model.parameters() if hook else ():
            param.register_hook(hook)
        handle = frugal_opt.step_in_backward(optimizer)
        toy.train(model, optimizer, range(2), dist.get_rank(), dist.get_world_size())
        handle.remove()
        return toy.weights(model)

    def average(grad):
        grad = grad.contiguous() / dist.get_world_size()
        dist.all_reduce(grad)
        return grad

    with pytest.warns(RuntimeWarning, match="drift apart") as caught:
        run(None)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(run(average), alone("AdamSN", range(2)), **FLOAT64)
