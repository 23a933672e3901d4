"""Entries and packed jobs are kept from step to step, so whatever changes behind their back must be noticed."""

import collections
import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from core.support import assert_same, give_gradients, noise, parameter, snapshot, through_disk, train, weights_of
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import frugal_opt
from benchmarks import host_cost
from frugal_opt.backends import OLDEST_TRITON
from frugal_opt.stepping import batched_refresh, column_guard
from tests.core.counting import Calls, Waits, count_refresh


def lean(*shapes, dtype=torch.float32, **options):
    params = [parameter(*shape, dtype=dtype) for shape in shapes or [(40, 32), (40, 32), (32, 48), (32,)]]
    groups = [{"params": [param], "role": "matrix" if param.ndim > 1 else "dense"} for param in params]
    return params, frugal_opt.LeanAdamW(groups, **{"update_gap": 3, "rank": 4} | options)


def move_weight(param, state):
    param.data = param.data.clone()


def transpose_weight_in_its_memory(param, state):
    values = param.data.clone()
    param.data = param.data.view(32, 40).T.copy_(values)


def replace_moment(param, state):
    state["exp_avg"] = state["exp_avg"].clone()


def swap_every_data(param, state):
    for value in state.values():
        value.data = value.data.clone()


def transpose_gradient(param, state):
    param.grad = param.grad.T.contiguous().T


def negate_gradient_lazily(param, state):
    param.grad = torch._neg_view(-param.grad)


def swap_the_places_of_two_entries(param, state):
    basis = state.pop("basis")
    state["basis"] = basis


def make_a_count_fractional(param, state):
    state["step"].add_(0.5)


CHANGES = [
    swap_the_places_of_two_entries,
    make_a_count_fractional,
    move_weight,
    transpose_weight_in_its_memory,
    replace_moment,
    swap_every_data,
    transpose_gradient,
    negate_gradient_lazily,
]


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_tensor_that_moves_between_steps_is_followed(change, backend):
    if backend == "triton":
        pytest.importorskip("triton", minversion=OLDEST_TRITON)
    runs = [lean((40, 32), backend=backend, update_gap=9) for _ in range(2)]
    for number, ((param,), optimizer) in enumerate(runs):
        train(optimizer, 2)
        if number:
            change(param, optimizer.state[param])
        optimizer.step()
    torch.testing.assert_close(*(snapshot(optimizer)["state"] for _, optimizer in runs))
    torch.testing.assert_close(*(params for params, _ in runs))


def test_another_view_of_a_moment_is_followed():
    runs = [lean((32, 32), rank=32, update_gap=9) for _ in range(2)]
    for ((param,), optimizer), lay_out in zip(runs, (torch.Tensor.contiguous, lambda view: view), strict=True):
        state = train(optimizer, 3).state[param]
        state["exp_avg"] = lay_out(state["exp_avg"].T)
        optimizer.step()
    assert_same(*(params for params, _ in runs))


def test_betas_that_are_tensors_are_read_at_each_step():
    tensors, numbers = lean(betas=(torch.tensor(0.5), torch.tensor(0.75)))[1], lean(betas=(0.5, 0.75))[1]
    for optimizer in (tensors, numbers):
        train(optimizer, 3)
    tensors.defaults["betas"][0].fill_(0.25)
    for group in numbers.param_groups:
        group["betas"] = (0.25, 0.75)
    assert_same(weights_of(train(tensors, 5, 3)), weights_of(train(numbers, 5, 3)))


def test_counts_survive_a_cast_of_all_state_at_each_step():
    (param,), optimizer = lean((40, 32), dtype=torch.bfloat16, update_gap=1000)
    state = train(optimizer, 1).state[param]
    state["step"].fill_(255)
    for _ in range(6):
        train(optimizer, 1)
        state.update({name: value.to(param.dtype) for name, value in state.items()})
    assert train(optimizer, 1).state[param]["step"] == 262


def test_a_freed_gradient_inside_a_buffer_raises():
    (param,), optimizer = lean((40, 32))
    train(optimizer, 2)
    param.grad = torch.ones(41, 32)[1:]
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory of its own"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_fake_tensors_are_stepped():
    with FakeTensorMode():
        param = torch.nn.Parameter(torch.zeros(40, 32))
        param.grad, optimizer = torch.ones(40, 32), frugal_opt.AdamSN([param], backend="torch")
        optimizer.step()
        optimizer.step()
    assert optimizer.state[param]["step"] == 2


def test_a_block_method_goes_on_after_a_first_step_in_inference_mode():
    optimizer = frugal_opt.BAdam([parameter(40, 32), parameter(40, 32)], update_gap=2)
    give_gradients(optimizer, 0)
    with torch.inference_mode():
        optimizer.step()
    assert train(optimizer, 6, 1).param_groups[0]["block_turn"] == 3


def test_wrappers_share_the_table_or_get_a_live_one():
    params, optimizer = lean((40, 32))
    train(optimizer, 3)
    params[0].grad = torch.zeros(40, 32)
    optimizer.step()
    wrapper, heir = (object.__new__(type(optimizer)) for _ in range(2))
    vars(wrapper).update(vars(optimizer), optimizer=optimizer, _own_param_table=None)
    assert wrapper.state_dict()["state"][0]["subspace_age"] == 4
    vars(heir).update(vars(optimizer))
    del optimizer, wrapper
    assert train(heir, 5, 4).state[params[0]]["step"] == 5


def test_a_state_that_is_assigned_frees_the_old_one():
    params, optimizer = lean()
    old = weakref.ref(train(optimizer, 3).state[params[0]]["basis"])
    optimizer.state = collections.defaultdict(dict)
    assert old() is None
    assert train(optimizer, 1).state[params[0]]["step"] == 1


def test_gradients_that_come_and_go_pack_no_job_again(monkeypatch):
    params, optimizer = lean()
    train(optimizer, 2)
    monkeypatch.setattr("frugal_opt.kernels.cpu_backend.pack", None)
    params[0].grad = None
    optimizer.step()
    assert [int(optimizer.state[param]["step"]) for param in params] == [2, 3, 3, 3]


def test_a_smaller_tensor_at_the_same_address_raises():
    (param,), optimizer = lean((40, 32))
    state = train(optimizer, 2).state[param]
    state["exp_avg"] = state["exp_avg"][:20]
    with pytest.raises(RuntimeError, match="has shape"):
        optimizer.step()


def test_nothing_that_a_user_lets_go_is_kept_alive():
    params, optimizer = lean()
    train(optimizer, 5)
    large = [params[0].grad, optimizer.state[params[0]]["exp_avg"], optimizer.state[params[1]]["basis"]]
    memories = [weakref.ref(tensor.untyped_storage()) for tensor in large]
    del large
    gc.disable()
    try:
        optimizer.zero_grad()
        del optimizer.state[params[0]]
        assert [memory() is None for memory in memories] == [True, True, False]
        del optimizer
        assert memories[2]() is None
    finally:
        gc.enable()


def test_a_parameter_that_a_wrapper_swaps_out_before_training_is_freed():
    params, optimizer = lean()
    optimizer.load_state_dict(optimizer.state_dict())
    frugal_opt.describe(optimizer)
    swapped_out = weakref.ref(params.pop(0))
    optimizer.param_groups[0]["params"] = [parameter(40, 32)]
    assert swapped_out() is None


def test_a_step_with_no_gradient_keeps_no_parameter_alive():
    params, optimizer = lean()
    optimizer.step()
    swapped_out = weakref.ref(params.pop(0))
    optimizer.param_groups[0]["params"] = [parameter(40, 32)]
    assert swapped_out() is None


def test_schedules_and_new_gradients_pack_nothing_again(monkeypatch):
    _, optimizer = lean()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
    train(optimizer, 2)
    monkeypatch.setattr("frugal_opt.kernels.cpu_backend.repeater", None)
    for step in range(2, 8):
        schedule.step()
        train(optimizer, step + 1, step)
    assert {int(state["step"]) for state in optimizer.state.values()} == {8}


@pytest.mark.parametrize("on_refresh", ["carry", "keep"])
@pytest.mark.parametrize("piece", [2**20, 1], ids=["whole", "in pieces"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_batch_refreshes_as_each_matrix_would_alone(backend, piece, on_refresh, monkeypatch):
    monkeypatch.setitem(batched_refresh._PIECE, "cpu", piece)
    shapes = [(300, 32), (300, 32), (32, 300), (2, 40, 33), (2, 40, 33), (40, 4, 3, 3)]
    together = train(lean(*shapes, backend=backend, on_refresh=on_refresh)[1], 8)
    monkeypatch.setattr(batched_refresh, "can_take", lambda entry: False)
    alone = train(lean(*shapes, backend=backend, on_refresh=on_refresh)[1], 8)
    states = [snapshot(each)["state"] for each in (together, alone)]
    for state, other in zip(*(each.values() for each in states), strict=True) if on_refresh == "carry" else ():
        signs = (state["basis"] * other["basis"]).sum(-2, keepdim=True).sign()  # which change no step
        state |= {name: state[name] * signs for name in ("basis", "exp_avg")}
    torch.testing.assert_close(*states, rtol=0, atol=2e-5)
    torch.testing.assert_close(weights_of(together), weights_of(alone))


def test_the_size_of_a_batch_changes_no_bit(monkeypatch):
    shapes = [(40, 32)] * 5
    together = train(lean(*shapes)[1], 8)
    monkeypatch.setattr(batched_refresh, "budget_for", lambda entries: 0)
    assert_same(weights_of(train(lean(*shapes)[1], 8)), weights_of(together))


@pytest.mark.parametrize("held", [0, 2500, 2**20])
def test_sketches_that_wait_for_others_in_backward_change_no_bit(held, monkeypatch):
    shapes = [(40, 32), (32, 48)] * 3
    ordinary = train(lean(*shapes, update_gap=5)[1], 12)
    monkeypatch.setattr("frugal_opt.backward.buckets.MOST_BYTES", 0)
    monkeypatch.setattr(batched_refresh, "budget_for", lambda entries: held)
    params, optimizer = lean(*shapes, update_gap=5)
    frugal_opt.step_in_backward(optimizer)
    for step in range(12):
        give_gradients(optimizer, step)
        grads = [param.grad for param in params]
        optimizer.zero_grad()
        torch.autograd.backward(params, grads)
        optimizer.step()
    assert_same(*(snapshot(each)["state"] for each in (optimizer, ordinary)))
    assert_same(weights_of(optimizer), weights_of(ordinary))


def test_no_sketch_waits_beside_the_embeddings_gradient():
    model = nn.Sequential(
        nn.Embedding(100, 32), *(nn.Linear(32, 32, False) for _ in range(3)), nn.Linear(32, 100, False)
    )
    optimizer, bases = frugal_opt.LeanAdamW(model, update_gap=1), []
    model[0].weight.register_hook(
        lambda _: bases.append([each["basis"].clone() for each in optimizer.state.values() if "basis" in each])
    )
    with mock.patch("frugal_opt.backward.buckets.MOST_BYTES", 0):
        frugal_opt.step_in_backward(optimizer)
        for tokens in torch.arange(16).view(2, 8):
            model(tokens).square().sum().backward()
            optimizer.step()
    assert_same(bases[1], [each["basis"] for each in optimizer.state.values() if "basis" in each])
    assert len(bases[1]) == 4 and not any(map(torch.equal, *bases))


@pytest.mark.parametrize("bad", [0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("resume", [lambda each: each, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_refresh_on_a_useless_gradient_is_put_off_by_one_step(bad, resume):
    params, optimizer = lean((40, 32), (40, 32))
    before = [train(optimizer, 3 * (param is params[0])).state[param]["basis"].clone() for param in params]
    params[0].grad = torch.full((40, 32), bad)
    optimizer.step()
    assert [torch.equal(optimizer.state[param]["basis"], old) for param, old in zip(params, before, strict=True)] == [
        True,
        False,
    ]
    optimizer = train(resume(optimizer), 5, 4)
    first, second = optimizer.state.values()
    assert (first["subspace_age"], second["subspace_age"]) == (1, 2)
    assert not torch.equal(first["basis"], before[0])


def test_a_checkpoint_knows_of_a_refresh_that_was_put_off():
    params, optimizer = lean((40, 32))
    train(optimizer, 3)
    params[0].grad = torch.zeros(40, 32)
    optimizer.step()
    assert through_disk(optimizer.state_dict())["state"][0]["subspace_age"] == 4


def test_an_idle_expert_keeps_its_basis_while_the_others_turn():
    (param,), optimizer = lean((2, 40, 32))
    before = train(optimizer, 3).state[param]["basis"].clone()
    param.grad = noise((2, 40, 32), 7) * torch.tensor([0.0, 1.0])[:, None, None]
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    torch.testing.assert_close(state["basis"][0], before[0])
    assert state["subspace_age"] == 1 and (state["basis"][1] - before[1]).abs().max() > 0.01


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_refresh_never_waits(in_backward):
    assert count_refresh(host_cost.parameters([(40, 32)] * 3), in_backward)[1] == 0


@pytest.mark.parametrize("piece", [2**20, 1], ids=["whole", "in pieces"])
def test_a_further_matrix_adds_at_most_four_calls_to_a_refresh(piece, monkeypatch):
    monkeypatch.setitem(batched_refresh._PIECE, "cpu", piece)
    few, more = (count_refresh(host_cost.parameters([(32, 400)] * count))[0] for count in (4, 12))
    assert more - few <= 4 * 8


def test_measuring_the_columns_of_a_whole_model_never_waits():
    params = host_cost.parameters([(100, 32), *[(32, 32)] * 4, (32, 48), (100, 32)])
    optimizer = frugal_opt.LeanAdamW(params)
    optimizer.step()
    for state in optimizer.state.values():
        state["step"].fill_(column_guard.GAP)
    before = optimizer.state[params[0]]["column_sq"].clone()
    with Waits(optimizer) as waits:
        optimizer.step()
    assert waits.count == 0 and not torch.equal(optimizer.state[params[0]]["column_sq"], before)


def test_matrices_of_one_width_are_measured_together_as_each_would_be_alone():
    shapes = [(40, 32), (48, 32), (1, 48, 32), (2, 48, 32), (40, 8, 2, 2)]
    params, together = lean(*shapes)
    twins = copy.deepcopy(params)
    apart = [frugal_opt.LeanAdamW([twin], role="matrix", update_gap=3, rank=4) for twin in twins]
    for step in range(column_guard.GAP + 2):
        give_gradients(together, step)
        for param, twin, optimizer in zip(params, twins, apart, strict=True):
            twin.grad = param.grad
            optimizer.step()
        together.step()
    for param, twin, optimizer in zip(params, twins, apart, strict=True):
        for name in ("column_sq", "column_scale", "subset_sq"):
            assert_same(together.state[param][name], optimizer.state[twin][name])


def test_a_further_matrix_adds_at_most_four_calls_where_columns_are_measured_too():
    def calls(count):
        optimizer = frugal_opt.LeanAdamW(host_cost.parameters([(32, 400)] * count))
        for _ in range(column_guard.GAP):
            optimizer.step()
        with Calls() as counted:
            optimizer.step()
        assert all(state["subspace_age"] == 1 for state in optimizer.state.values())
        return counted.count

    assert calls(12) - calls(4) <= 4 * 8


@pytest.mark.parametrize("in_backward", [False, True])
def test_the_count_of_waits_sees_a_refresh_that_reads_the_device(monkeypatch, in_backward):
    monkeypatch.setattr("frugal_opt.backward.buckets.MOST_BYTES", 0)  # so that nothing is left for step()
    monkeypatch.setattr(batched_refresh, "can_take", lambda entry: False)
    assert count_refresh(host_cost.parameters([(40, 32)]), in_backward)[1] > 0
