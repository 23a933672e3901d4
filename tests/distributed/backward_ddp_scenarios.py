"""What each rank runs to test stepping in backward under DDP."""

import contextlib
import ctypes
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed import toy
from distributed.scenarios import FLOAT64
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import frugal_opt
from frugal_opt.backward import buckets


def small_buckets(size=20_000):
    """Of the toy's gradients, some are over this bound, and the others share several buckets."""
    return mock.patch.multiple(buckets, LEAST_BYTES=size, MOST_BYTES=size)


def share():
    return dist.get_rank(), dist.get_world_size()


def tokens_of(number, rank=0, size=1):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(toy.VOCABULARY, (toy.BATCH, 17), generator=generator).chunk(size)[rank]


def assert_replicas_are_equal(model):
    ours = torch.cat([param.detach().flatten() for param in model.parameters()])
    first = ours.clone()
    dist.broadcast(first, 0)
    assert torch.equal(ours, first)


@contextlib.contextmanager
def alone():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "step_in_backward runs on one of")
        yield


@small_buckets()
def replicas_end_where_one_process_ends(name, micro_batches=1, handle_first=False, **wrapping):
    def run(is_wrapped):
        model = trained = toy.Model()
        optimizer, norms = toy.build(name, model), []
        if is_wrapped and not handle_first:
            trained = DistributedDataParallel(model, **wrapping)
        handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=0.05, micro_batches=micro_batches)
        if is_wrapped and handle_first:
            trained = DistributedDataParallel(model, **wrapping)
        for step in range(4):
            for index in range(micro_batches):
                # A loop that was written for accumulation defers the averaging.
                with trained.no_sync() if is_wrapped and index < micro_batches - 1 else contextlib.nullcontext():
                    tokens = tokens_of(step * micro_batches + index, *share() if is_wrapped else ())
                    (trained(tokens) / micro_batches).backward()
                assert all(param.grad is None for param in model.parameters())
            optimizer.step()
            norms.append(handle.grad_norm)
        handle.remove()
        return model, norms

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "step_in_backward")
        replica, norms = run(is_wrapped=True)
    with alone():
        single, expected = run(is_wrapped=False)
    assert_replicas_are_equal(replica)
    torch.testing.assert_close([toy.weights(replica), norms], [toy.weights(single), expected], **FLOAT64)


def rounds_have_a_group_of_their_own_beside_one_for_gpus():
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group,
    ):
        replicas_end_where_one_process_ends("AdamSN")
    assert [call.kwargs["backend"] for call in new_group.call_args_list] == ["gloo"]


class Branches(nn.Module):
    """Each rank takes its own way through the layers, and nobody takes the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(40, 40) for _ in range(6)).double()
        self.layers[1].weight.data = self.layers[1].weight.data.T.contiguous().T

    def forward(self, rank, step, is_checkpointed=False):
        hidden = torch.randn(9, 40, generator=torch.Generator().manual_seed(10 * step + rank)).double().requires_grad_()
        for place in [(0, 1, 2, 3, 0), (3, 2, 1, 4), (2,)][(rank + step) % 3]:
            layer = self.layers[place]
            hidden = (checkpoint(layer, hidden, use_reentrant=True) if is_checkpointed else layer(hidden)).tanh()
        return hidden.square().mean()


@small_buckets(13_000)
def any_order_and_unused_parameters(is_checkpointed):
    model, single = Branches(), Branches()
    wrapped, (rank, size) = DistributedDataParallel(model), share()
    optimizer, ordinary = (toy.build("LeanAdamW", each, weight_decay=0.1) for each in (model, single))
    handle = frugal_opt.step_in_backward(optimizer)
    for step in range(3):
        wrapped(rank, step, is_checkpointed).backward()
        assert all(param.grad is None for param in model.parameters())
        (sum(single(each, step) for each in range(size)) / size).backward()
        for each in (optimizer, ordinary):
            each.step()
            each.zero_grad()
    handle.remove()
    assert_replicas_are_equal(model)
    torch.testing.assert_close(toy.weights(model), toy.weights(single), **FLOAT64)
    assert torch.equal(model.layers[5].weight, Branches().layers[5].weight)


@small_buckets()
def exact_accumulation_another_optimizer_and_the_way_back(static_graph):
    """Three steps in backward, and one after the handle has gone."""

    def run(is_wrapped):
        model = toy.Model()
        trained = DistributedDataParallel(model, static_graph=static_graph) if is_wrapped else model
        optimizers = [toy.build("AdamSN", model.layers), torch.optim.AdamW([model.embedding.weight, model.head.weight])]
        handle = frugal_opt.step_in_backward(optimizers[0]) if is_wrapped else None
        for step, deferring in enumerate((["no_sync", None], ["accumulate", None], ["accumulate"] * 2, [None])):
            if is_wrapped and step == 3:
                handle.remove()
            for index, way in enumerate(deferring):
                owner = trained if way == "no_sync" else handle
                with getattr(owner, way)() if is_wrapped and way else contextlib.nullcontext():
                    trained(tokens_of(2 * step + index, *share() if is_wrapped else ())).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return toy.weights(model)

    torch.testing.assert_close(run(is_wrapped=True), run(is_wrapped=False), **FLOAT64)


@small_buckets()
def one_ranks_nan_is_skipped_by_all():
    wrapped = DistributedDataParallel(model := toy.Model())
    optimizer = toy.build("LeanAdamW", model)
    handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    model.head.weight.register_hook(lambda grad: grad * torch.nan if dist.get_rank() else grad)
    toy.train(wrapped, optimizer, range(2), *share())
    handle.remove()
    assert handle.skipped == 2 and torch.equal(model.head.weight, toy.Model().head.weight)
    assert_replicas_are_equal(model)


class Detached(nn.Module):
    """A checkpointed segment reads a layer, without its gradient, that is trained after it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Linear(40, 40) for _ in range(2))).double()

    def forward(self, tokens, reentrant):
        def segment(hidden):
            with torch.no_grad():
                gate = self.layers[1](hidden)
            return self.layers[0](hidden) * gate

        hidden = (tokens[:, :1] * torch.linspace(0, 1, 40)).double().sin().requires_grad_()
        return self.layers[1](checkpoint(segment, hidden, use_reentrant=reentrant)).square().mean()


@small_buckets(0)
def a_scaled_loss_and_a_recomputed_read_end_as_in_one_process(wrap, reentrant):
    model, single, scaler = Detached(), Detached(), torch.amp.GradScaler("cpu")
    wrapped = DistributedDataParallel(model) if wrap == "ddp" else fully_shard(model)
    optimizer, ordinary = (toy.build("AdamSN", each) for each in (model, single))
    handle = frugal_opt.step_in_backward(optimizer)
    for step in range(2):
        scaler.scale(wrapped(tokens_of(step, *share()), reentrant)).backward()
        assert all(param.grad is None for param in model.parameters())
        scaler.step(optimizer)
        scaler.update()
        single(tokens_of(step), reentrant).backward()
        ordinary.step()
        ordinary.zero_grad()
    torch.testing.assert_close(toy.weights(model), toy.weights(single), **FLOAT64)
    scaler.scale(wrapped(tokens_of(2, *share()), reentrant) * (torch.inf if dist.get_rank() else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), handle.skipped) == (2**15, 1)
    handle.remove()


@small_buckets()
def a_rank_that_leaves_out_a_pass_is_noticed():
    wrapped = DistributedDataParallel(model := toy.Model())
    optimizer = toy.build("LeanAdamW", model)
    handle = frugal_opt.step_in_backward(optimizer, model=wrapped)
    if dist.get_rank() == 1:
        optimizer.step()
    with pytest.raises(RuntimeError, match="ranks at different points"):
        wrapped(tokens_of(0)).backward()
    handle.remove()
    torch.testing.assert_close(toy.weights(model), toy.weights(toy.Model()), rtol=0, atol=0)


def what_cannot_be_served_is_refused():
    wrapped = DistributedDataParallel(toy.Model())
    wrapped.register_comm_hook(None, allreduce_hook)
    with pytest.raises(RuntimeError, match="with a communication hook"):
        frugal_opt.step_in_backward(frugal_opt.LeanAdamW(wrapped), model=wrapped)

    wrapped = DistributedDataParallel(model := toy.Model())
    optimizer = frugal_opt.LeanAdamW(model.layers)
    handle = frugal_opt.step_in_backward(optimizer, model=wrapped)
    with pytest.raises(RuntimeError, match="with a communication hook"):
        wrapped.register_comm_hook(None, allreduce_hook)
    with pytest.raises(RuntimeError, match=r"with join\(\)"), wrapped.join():
        pass
    with pytest.raises(RuntimeError, match="Another handle"):
        frugal_opt.step_in_backward(frugal_opt.LeanAdamW(model.head), model=wrapped)
    other = DistributedDataParallel(nn.Linear(2, 2), process_group=dist.new_group())
    with pytest.raises(RuntimeError, match="two process groups"):
        optimizer.add_param_group({"params": other.parameters()})
        other(torch.ones(2)).sum().backward()
    handle.remove()

    table = nn.Embedding(4, 4, sparse=True)
    optimizer = frugal_opt.LeanAdamW(table)
    frugal_opt.step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="with sparse gradients"):
        DistributedDataParallel(table)(torch.arange(2))


class MallocInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def allocated_bytes():
    """By glibc's count, which sees DDP's buckets and what gloo's threads free."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = MallocInfo
    sizes = read().sizes
    return sizes[4] + sizes[7]  # mapped, and on the heaps


def averaging_overlaps_the_pass_and_holds_few_gradients(handle_first):
    def peak_over_weights(in_backward):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(128)))
        optimizer, held = frugal_opt.RMSPropSN(model), []
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda _: held.append(allocated_bytes()))
        handles = [frugal_opt.step_in_backward(optimizer)] if in_backward and handle_first else []
        gc.collect()
        before = allocated_bytes()
        with mock.patch("torch.nn.parallel.distributed._sync_module_states"):  # gloo frees its buffers at any time
            wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        handles += [frugal_opt.step_in_backward(optimizer)] if in_backward and not handle_first else []
        wrapped(torch.ones(256)).sum().backward()
        optimizer.step()
        for handle in handles:
            handle.remove()
        return (max(held) - before) / sum(param.nbytes for param in model.parameters())

    overlapped, all_reduce = [], dist.all_reduce

    def noting(tensor, *args, **kwargs):
        overlapped.extend([kwargs.get("async_op")] * tensor.is_floating_point())
        return all_reduce(tensor, *args, **kwargs)

    with (
        mock.patch.object(dist, "Reducer", wraps=dist.Reducer) as reducer,
        mock.patch.object(dist, "all_reduce", noting),
    ):
        ours = peak_over_weights(in_backward=True)
    assert reducer.called != handle_first
    assert ours < 0.25 and peak_over_weights(in_backward=False) >= 1, ours
    assert len(overlapped) > 20 and all(overlapped)


def a_discarded_optimizer_gives_the_wrapper_back():
    def gradients_of(wrapped):
        wrapped(tokens_of(0, dist.get_rank(), 2)).backward()
        return [param.grad for param in wrapped.parameters()]

    wrapped = DistributedDataParallel(toy.Model())
    for _ in range(2):  # a second handle would be refused while the first had the wrapper
        optimizer = frugal_opt.LeanAdamW(wrapped)
        optimizer.owner = optimizer  # so that only the garbage collector ends it
        frugal_opt.step_in_backward(optimizer, model=wrapped)
        del optimizer
        gc.collect()
    torch.testing.assert_close(gradients_of(wrapped), gradients_of(DistributedDataParallel(toy.Model())))
