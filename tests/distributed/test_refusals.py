import pytest
import torch
from distributed import scenarios, toy
from distributed.cpu_fsdp import let_fsdp_run_on_cpus
from torch.distributed.fsdp import fully_shard

every_class = pytest.mark.parametrize("name", toy.CLASSES)


@every_class
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1(ranks, name, use_orig_params):
    ranks(2).run(scenarios.fsdp1_is_refused, name, use_orig_params)


def test_fsdp1_that_wraps_after_construction(ranks):
    ranks(2).run(scenarios.fsdp1_after_construction_is_refused)


@every_class
def test_groups_replaced_by_one_flat_partition(name):
    model = toy.Model()
    optimizer = toy.build(name, model.parameters())
    flat = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    optimizer.param_groups[0]["params"] = [flat]
    flat.grad = torch.ones_like(flat)
    with pytest.raises(RuntimeError, match=r"DeepSpeed ZeRO.*Use FSDP2"):
        optimizer.step()


@every_class
def test_zero_redundancy_optimizer(ranks, name):
    ranks(2).run(scenarios.zero_redundancy_is_refused, name)


def test_freeze_inactive(ranks):
    ranks(2).run(scenarios.freezing_is_refused)


def test_eight_bit_state_under_fsdp2(three_shards):
    pytest.importorskip("bitsandbytes")
    let_fsdp_run_on_cpus()
    model = fully_shard(toy.Model(torch.float32), mesh=three_shards)
    with pytest.raises(NotImplementedError, match="state_dtype='bfloat16'"):
        toy.train(model, toy.build("AdamSN", model, state_dtype="8bit"), range(1))


def test_shards_that_cannot_be_addressed(ranks):
    ranks(2).run(scenarios.shards_that_cannot_be_addressed_are_refused)


def test_a_first_stage_that_may_be_a_tied_model(ranks):
    ranks(2).run(scenarios.a_first_stage_without_its_module_warns)
