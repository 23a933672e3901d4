"""An optimizer that saves next to nothing says so once, unless that was asked for."""

import pytest
import torch
from torch import nn

import frugal_opt

pytestmark = pytest.mark.filterwarnings("error")


def tensors(*shapes):
    return [nn.Parameter(torch.zeros(shape)) for shape in shapes]


def adapters(rank=8, width=64):
    return tensors(*[(rank, width), (width, rank)] * 4)


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "AdamSNSM", "GaLore"])
def test_adapters_beside_frozen_weights_get_one_warning_at_the_users_line(name):
    frozen, trained = torch.zeros(512, 512), adapters()
    with pytest.warns(UserWarning, match=f"{name} saves next to nothing.* 100% of AdamW's.*LoRA") as caught:
        optimizer = getattr(frugal_opt, name)([frozen, *trained])
    assert [warning.filename for warning in caught] == [__file__]
    for param in trained:
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": adapters()})


def test_frugal_is_judged_by_the_matrices_that_wait():
    with pytest.warns(UserWarning) as caught:
        frugal_opt.Frugal(adapters())
    assert sum("saves next to nothing" in str(warning.message) for warning in caught) == 1


def test_a_model_that_is_mostly_a_role_left_dense_is_pointed_to_describe():
    with pytest.warns(UserWarning, match="saves next to nothing.*describe"):
        frugal_opt.GaLore(nn.Sequential(nn.Embedding(4000, 32), nn.Linear(32, 32)))


def test_more_precision_does_not_count_against_a_class():
    params = [nn.Parameter(torch.zeros(512, 512, dtype=torch.bfloat16))]
    frugal_opt.AdamSN(params, state_dtype="float32", rounding="kahan")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PartitionedOptimizer", {}),
        ("PartitionedOptimizer", {"projection": "svd", "rank": 4, "compress": ()}),
        ("GaLoreAdamW", {}),
        ("GaLore", {"rank": 1.0}),
        ("Frugal", {"density": 1.0}),
        ("LeanAdamW", {"role": "dense"}),
        ("LeanAdamW", {"state_dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_no_warning_where_dense_was_asked_for_or_something_is_saved(name, options):
    getattr(frugal_opt, name)(adapters(width=4096), **options)


@pytest.mark.parametrize(
    "params",
    [tensors((4, 4), (4,)), tensors((64, 10), (64,), (1, 64)), tensors((5000,)), adapters(rank=32, width=512)],
    ids=["tiny", "a toy", "a vector", "adapters of rank 32"],
)
def test_no_warning_for_a_toy_or_for_wide_adapters(params):
    frugal_opt.LeanAdamW(params)
