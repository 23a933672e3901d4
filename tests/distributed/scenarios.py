"""What each rank runs. Every rank compares its result with an unsharded model's."""

import contextlib
import functools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed import toy
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

import frugal_opt
from benchmarks import communication
from frugal_opt.compat import older_torch
from frugal_opt.sharding import local

STEPS = range(5)
# Summing in another order moves a float64 gradient by about 1e-16, and Adam divides by as little as eps = 1e-8.
FLOAT64 = {"rtol": 0, "atol": 1e-7}
FLOAT32 = {"rtol": 0, "atol": 2e-5}

# A sum in another order may flip the rounding of an orthogonalised operand to bfloat16.
float32_products = mock.patch("frugal_opt.numerics.newton_schulz.operand_dtype", lambda *_: torch.float32)

_meshes = {}


def mesh_for(layout, device="cpu"):
    if (layout, device) not in _meshes:
        shape, names = {
            "fsdp": ((dist.get_world_size(),), ("data",)),
            "hsdp": ((2, 2), ("replica", "data")),
            "tp": ((dist.get_world_size() // 2, 2), ("data", "model")),
        }[layout]
        _meshes[layout, device] = init_device_mesh(device, shape, mesh_dim_names=names)
    return _meshes[layout, device]


def shard(model, layout="fsdp", device="cpu", **options):
    """Returns the model, and this rank's share of the batch."""
    mesh, share = mesh_for(layout, device), (dist.get_rank(), dist.get_world_size())
    if layout == "tp":
        for layer in model.layers:
            parallelize_module(layer, mesh["model"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        mesh = mesh["data"]
        share = mesh.get_local_rank(), mesh.size()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model, share


@functools.cache
def alone(name, steps=STEPS, dtype=torch.float64, run=toy.train, **options):
    """The weights after unsharded training. All ranks must call it: one trains, and tells the others."""
    weights = [None]
    if not dist.is_initialized() or dist.get_rank() == 0:
        model = toy.Model(dtype)
        run(model, toy.build(name, model, **options), steps)
        weights = [toy.weights(model)]
    if dist.is_initialized():
        dist.broadcast_object_list(weights)
    return weights[0]


def sharded_training_matches(name, layout="fsdp", in_backward=False):
    model, share = shard(toy.Model(), layout)
    optimizer = toy.build(name, model)
    with contextlib.ExitStack() as stack:
        if in_backward:
            stack.callback(frugal_opt.step_in_backward(optimizer).remove)
        toy.train(model, optimizer, STEPS, *share)
    torch.testing.assert_close(toy.weights(model), alone(name), **FLOAT64)
    values = [value for state in optimizer.state.values() for value in state.values()]
    assert all(isinstance(value, DTensor) or value.shape in ((), (0,)) for value in values)


def clipping_in_backward_matches(clip):
    results = []
    for model, share in (shard(toy.Model()), (toy.Model(), (0, 1))):
        optimizer = toy.build("LeanAdamW", model)
        handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=0.05, clip=clip)
        toy.train(model, optimizer, STEPS, *share)
        results.append((toy.weights(model), float(handle.grad_norm)))
        assert all(param.grad is None for param in model.parameters())
        handle.remove()
    torch.testing.assert_close(*results, **FLOAT64)


@float32_products
def fused_backend_matches(name, backend, layout="fsdp", steps=STEPS):
    model, _ = shard(toy.Model(torch.float32), layout)
    toy.feed(model, toy.build(name, model, backend=backend), steps)
    torch.testing.assert_close(
        toy.weights(model), alone(name, steps, torch.float32, toy.feed, backend="torch"), **FLOAT32
    )


def rounding_noise_is_the_same(name, layout="fsdp", **options):
    model, _ = shard(toy.Model(torch.bfloat16), layout)
    toy.feed(model, toy.build(name, model, **options), STEPS)
    expected = alone(name, STEPS, torch.bfloat16, toy.feed, **options)
    differing = sum((weight != expected[key]).sum() for key, weight in toy.weights(model).items())
    # With other noise, about half of the weights would differ. Sums in another order flip only a rare rounding.
    assert differing < 0.01 * sum(weight.numel() for weight in expected.values())


@float32_products
def policies_match(name, offload, device="cpu"):
    """With bfloat16 compute the gradients depend on the split, so the unsharded optimizer is fed the same ones."""
    policies = {"mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)}
    if offload:
        policies["offload_policy"] = CPUOffloadPolicy(pin_memory=device == "cuda")
    model, share = shard(toy.Model(torch.float32), device=device, **policies)
    single = toy.Model(torch.float32)
    optimizer, single_optimizer = toy.build(name, model), toy.build(name, single)

    def step_the_single_model(*_):
        for param, twin in zip(model.parameters(), single.parameters(), strict=True):
            twin.grad = param.grad.to(device).full_tensor().cpu()
        single_optimizer.step()

    optimizer.register_step_pre_hook(step_the_single_model)
    toy.train(model, optimizer, STEPS, *share, device=device)
    torch.testing.assert_close(toy.weights(model), toy.weights(single), rtol=0, atol=1e-3 if "GaLore" in name else 1e-4)
    devices = {local(value).device.type for state in optimizer.state.values() for value in state.values() if value.ndim}
    assert devices == {"cpu" if offload else device}


def state_is_sharded(name):
    model, _ = shard(toy.Model(torch.float32))
    single = toy.Model(torch.float32)
    optimizer, single_optimizer = toy.build(name, model), toy.build(name, single)
    toy.feed(model, optimizer, range(1))
    toy.feed(single, single_optimizer, range(1))

    def bytes_of(name):
        return sum(state[name].nbytes for state in single_optimizer.state.values() if name in state)

    total = torch.tensor(frugal_opt.state_bytes(optimizer))
    dist.all_reduce(total)
    replicated = sum(map(bytes_of, ("basis", "subset_sq", "column_sq", "column_scale")))
    whole = frugal_opt.state_bytes(single_optimizer)
    assert whole <= total <= whole + (dist.get_world_size() - 1) * replicated
    assert frugal_opt.state_bytes(optimizer) < whole


def reductions_are_batched_and_nothing_is_gathered(name):
    model, _ = shard(toy.Model(torch.float32))
    optimizer = toy.build(name, model)
    forbidden = mock.Mock(side_effect=AssertionError("gathered a tensor"))
    with (
        mock.patch.object(DTensor, "redistribute", forbidden),
        mock.patch.multiple(dist, all_gather=forbidden, all_gather_into_tensor=forbidden, gather=forbidden),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        toy.feed(model, optimizer, range(1))
        all_reduce.reset_mock()
        toy.feed(model, optimizer, range(1))
    assert all_reduce.call_count in ((0,) if name == "LeanAdamW" else (1, 2, 3))
    assert all(call.args[0].numel() < toy.WIDTH * toy.HIDDEN for call in all_reduce.call_args_list)


def an_empty_shard_keeps_the_order_of_the_sums():
    """On three ranks, the last holds nothing of the first matrix. Each gradient has its own large column."""
    grads = [torch.randn(rows, 32, generator=torch.Generator().manual_seed(rows)) for rows in (2, 40)]
    for column, grad in enumerate(grads):
        grad[:, column] *= 100
    results = []
    for place in (_by_rows, torch.clone):
        params = [torch.nn.Parameter(place(torch.zeros_like(grad))) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = place(grad)
        optimizer = frugal_opt.AdamSN(params, role="matrix", subset="row", column_guard=True, backend="cpu")
        optimizer.step()
        results.append([local(optimizer.state[param]["column_scale"]) for param in params])
    torch.testing.assert_close(*results)


def _by_rows(tensor):
    return older_torch.distributed(tensor, mesh_for("fsdp"), [Shard(0)])


def one_bad_shard_postpones_the_refresh_everywhere():
    model, _ = shard(toy.Model(torch.float32))
    optimizer = toy.build("GaLore", model)
    weight = model.layers[0].up.weight
    weight.grad = torch.ones_like(weight)
    if dist.get_rank() == 1:
        weight.grad.to_local()[0, 0] = torch.nan
    optimizer.step()
    assert optimizer.state[weight]["subspace_age"] == 0
    assert not optimizer.state[weight]["basis"].to_local().any()


def replicas_stay_identical(name, **options):
    model = DistributedDataParallel(toy.Model(torch.bfloat16))
    torch.manual_seed(1000 + dist.get_rank())
    optimizer = toy.build(name, model, **options)
    before = torch.nn.utils.parameters_to_vector(model.parameters())
    toy.train(model, optimizer, STEPS, dist.get_rank(), dist.get_world_size())
    ours = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    first = ours.clone()
    dist.broadcast(first, 0)
    assert torch.equal(ours, first) and not torch.equal(ours, before)


def _checkpoint_options(flatten):
    return StateDictOptions(flatten_optimizer_state_dict=flatten)


def save(name, folder, steps, layout="fsdp", flatten=False, dtype=torch.float64, **options):
    model, share = shard(toy.Model(dtype), layout) if layout else (toy.Model(dtype), (0, 1))
    optimizer = toy.build(name, model, **options)
    toy.train(model, optimizer, range(steps), *share)
    weights, state = get_state_dict(model, optimizer, options=_checkpoint_options(flatten))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load_and_go_on(name, folder, steps, prepare, flatten=False, dtype=torch.float64, **options):
    model, share = shard(toy.Model(dtype)) if dist.is_initialized() else (toy.Model(dtype), (0, 1))
    optimizer = toy.build(name, model, **options)
    if prepare:
        frugal_opt.prepare_load(optimizer, folder)
    weights, state = get_state_dict(model, optimizer, options=_checkpoint_options(flatten))
    loaded = {"model": weights, "optimizer": state}
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=_checkpoint_options(flatten),
    )
    end = 11 if options.get("freeze_inactive") else 7  # far enough for a frozen block's second turn
    toy.train(model, optimizer, range(steps, end), *share)
    torch.testing.assert_close(toy.weights(model), alone(name, range(end), dtype, **options), **FLOAT64)


def full_state_dict_round_trip(name, broadcast):
    """The path that accelerate and Trainer take for one unsharded file."""
    model, share = shard(toy.Model())
    optimizer = toy.build(name, model)
    toy.train(model, optimizer, range(3), *share)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast, cpu_offload=broadcast)
    weights, state = get_state_dict(model, optimizer, options=options)
    if torch.__version__ < "2.13":
        # It gathers uneven columns into a strided view, which gloo misreads. The copy from a GPU packs it like this.
        state = tree_map_only(torch.Tensor, torch.Tensor.contiguous, state)

    model, share = shard(toy.Model())
    optimizer = toy.build(name, model)
    set_model_state_dict(model, weights, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    toy.train(model, optimizer, range(3, 5), *share)
    torch.testing.assert_close(toy.weights(model), alone(name), **FLOAT64)


def fsdp1_is_refused(name, use_orig_params):
    model = FullyShardedDataParallel(
        toy.Model(torch.float32), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(RuntimeError, match=r"FSDP1.*Use FSDP2"):
        toy.build(name, model.parameters())


def fsdp1_after_construction_is_refused():
    inner = toy.Model(torch.float32)
    optimizer = frugal_opt.LeanAdamW(inner.parameters())
    model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(RuntimeError, match=r"FSDP1.*Use FSDP2"):
        toy.train(model, optimizer, range(1))


def zero_redundancy_is_refused(name):
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(toy.Model().parameters(), optimizer_class=getattr(frugal_opt, name), lr=1e-3)


def freezing_is_refused():
    for wrap in (DistributedDataParallel, lambda model: shard(model)[0]):
        model = wrap(toy.Model())
        with pytest.raises(RuntimeError, match="freeze_inactive=False"):
            frugal_opt.BAdam(model, freeze_inactive=True)
        assert all(param.requires_grad for param in model.parameters())

    inner = toy.Model()
    optimizer = frugal_opt.BAdam(inner, freeze_inactive=True)
    with pytest.raises(RuntimeError, match="freeze_inactive=False"):
        toy.train(DistributedDataParallel(inner), optimizer, range(1))
    torch.testing.assert_close(toy.weights(inner), toy.weights(toy.Model()), rtol=0, atol=0)

    stored = pickle.dumps((inner, optimizer))
    frugal_opt.unfreeze(inner)
    inner, optimizer = pickle.loads(stored)
    with pytest.raises(RuntimeError, match="freeze_inactive=False"):
        toy.train(DistributedDataParallel(inner), optimizer, range(1))


def _bytes_sent_in_step(optimizer):
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
    ):
        optimizer.step()
    payloads = [call.args[0] for call in all_reduce.mock_calls] + [call.args[1] for call in all_to_all.mock_calls]
    return sum(payload.nbytes for payload in payloads)


def traffic_is_as_computed(name):
    holder = torch.nn.Module()
    holder.params = params = communication.llama_parameters("llama-tiny", "cpu")
    fully_shard(holder, mesh=mesh_for("fsdp"))
    optimizer = communication.build(name, params)
    for param in params:
        param.grad = torch.zeros_like(param)
        param.grad.to_local().normal_()
    optimizer.step()
    ordinary = _bytes_sent_in_step(optimizer)
    if "update_gap" in optimizer.defaults:
        optimizer.param_groups[0]["update_gap"] = 2
    for state in optimizer.state.values():
        state["step"].fill_(10)  # when the column guard measures
    refresh = _bytes_sent_in_step(optimizer) - ordinary
    if dist.get_rank() == 0:
        assert (ordinary, refresh) == communication.compute(name, "llama-tiny", dist.get_world_size())


def stepping_in_backward_matches_ordinary_steps(name, offload, device="cpu"):
    results = []
    for in_backward in (False, True):
        policies = {"offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda")} if offload else {}
        model, share = shard(toy.Model(), device=device, **policies)
        optimizer = toy.build(name, model)
        with contextlib.ExitStack() as stack:
            if in_backward:
                stack.callback(frugal_opt.step_in_backward(optimizer).remove)
            toy.train(model, optimizer, STEPS, *share, device=device)
        results.append(toy.weights(model))
    torch.testing.assert_close(*results, **FLOAT64)


def _interleaved(tensor, dim):
    return older_torch.distributed(tensor, mesh_for("fsdp"), [_StridedShard(dim, split_factor=2)])


def interleaved_shards_match(name, dim, **options):
    """A fused gate and up projection under tensor parallelism. It starts from a checkpoint of one process."""
    grads = torch.randn(5, 96, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    whole = torch.nn.Parameter(torch.zeros_like(grads[0]))
    reference = toy.build(name, [whole], **options)
    whole.grad = grads[0]
    reference.step()
    sharded = torch.nn.Parameter(_interleaved(whole.detach().clone(), dim))
    optimizer = toy.build(name, [sharded], **options)
    optimizer.load_state_dict(reference.state_dict())
    for grad in grads[1:]:
        whole.grad, sharded.grad = grad, _interleaved(grad, dim)
        reference.step()
        optimizer.step()
    torch.testing.assert_close(sharded.to_local(), _interleaved(whole.detach(), dim).to_local(), **FLOAT64)


def shards_that_cannot_be_addressed_are_refused():
    for name, dim in [("LeanAdamW", 1), ("AdamSN", 1), ("Frugal-coordinates", 0), ("GaLore-both", 0)]:
        with pytest.raises(NotImplementedError, match=r"several slices.*role='dense'"):
            toy.build(name, [torch.nn.Parameter(_interleaved(torch.zeros(96, 40), dim))])
    part = torch.zeros(30 + 36 * dist.get_rank(), 40)
    uneven = DTensor.from_local(part, mesh_for("fsdp"), [Shard(0)], shape=torch.Size((96, 40)), stride=(40, 1))
    with pytest.raises(NotImplementedError, match=r"placements give \(48, 40\)"):
        frugal_opt.LeanAdamW([torch.nn.Parameter(uneven)])
    kernel = older_torch.distributed(torch.zeros(40, 9, 2, 2), mesh_for("fsdp"), [Shard(1)])
    with pytest.raises(NotImplementedError, match="input channels"):
        frugal_opt.LeanAdamW([torch.nn.Parameter(kernel)])


def a_ranks_own_matrix_has_no_say_in_a_refresh():
    """It has the shape of a sharded one, and on one rank no gradient in the step that refreshes."""

    def trained(has_own):
        torch.manual_seed(0)
        shards = [older_torch.distributed(torch.randn(rows, 32), mesh_for("fsdp"), [Shard(0)]) for rows in (48, 64)]
        shared, own = [*map(torch.nn.Parameter, shards)], [torch.nn.Parameter(torch.ones(48, 32))] * has_own
        optimizer = frugal_opt.LeanAdamW([*shared, *own], role="matrix", update_gap=2)
        for step in range(4):
            for param in shared:
                param.grad = older_torch.distributed(torch.randn(param.shape), mesh_for("fsdp"), [Shard(0)])
            for param in own:
                param.grad = None if (dist.get_rank(), step) == (1, 2) else torch.eye(48, 32)
            optimizer.step()
        return [*map(local, shared)]

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


def a_first_stage_without_its_module_warns():
    stage = toy.Model()
    del stage.head
    with pytest.warns(UserWarning, match="has_head=True"):
        frugal_opt.LeanAdamW(stage.named_parameters())
    with pytest.warns(UserWarning, match="has_head=True"):
        frugal_opt.LeanAdamW(stage.parameters())


def tuckers_form_matches(layout):
    """A mesh of two dimensions cuts the first two modes. One shape has a mode longer than its unfolding is wide."""
    mesh = mesh_for(layout)

    def trained(place, cls, inputs, **options):
        generator = torch.Generator().manual_seed(0)
        shapes = [(7, inputs, 3, 2), (2, inputs, 3, 3), (3, 32, 2), (41, inputs, 1, 2), (4, 9, 7)]
        model = torch.nn.ParameterList(place(torch.randn(shape, generator=generator).double()) for shape in shapes)
        toy.feed(model, cls(model, rank=3, update_gap=toy.GAP, tucker=True, role="matrix", **options), STEPS)
        return toy.weights(model)

    def cut(tensor):
        return older_torch.distributed(tensor, mesh, [Shard(dim) for dim in range(mesh.ndim)])

    guarded = {"projection": "power", "step_size": "average", "column_guard": True, "on_refresh": "carry"}
    for cls, inputs, options in ((frugal_opt.GaLore, 5, {}), (frugal_opt.PartitionedOptimizer, 6, guarded)):
        torch.testing.assert_close(*(trained(place, cls, inputs, **options) for place in (cut, torch.clone)), **FLOAT64)
