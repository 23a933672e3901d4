"""What each rank runs for orthogonalisation and packed momentum."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed import toy
from distributed.scenarios import FLOAT64, mesh_for, shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import frugal_opt
from frugal_opt.compat import older_torch
from frugal_opt.numerics import newton_schulz, packing


def _match(name, layout, cases, dtype=torch.float64, tolerance=FLOAT64, **options):
    """Each case is a shape with its placements."""
    generator, mesh = torch.Generator().manual_seed(0), mesh_for(layout)
    whole = [torch.nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape, _ in cases]
    for place, param in enumerate(whole):  # some look trained, by their rows or by their columns
        param.data.transpose(0, place % 2)[: place % 3] *= 4

    def spread(tensors):
        pairs = zip(tensors, cases, strict=True)
        return [older_torch.distributed(tensor, mesh, placements) for tensor, (_, placements) in pairs]

    sharded = [*map(torch.nn.Parameter, spread(param.detach().clone() for param in whole))]
    optimizers = [toy.build(name, params, role="matrix", **options) for params in (whole, sharded)]
    for _ in range(3):
        grads = [torch.randn(shape, generator=generator).to(dtype) for shape, _ in cases]
        for param, grad in zip(whole + sharded, grads + spread(grads), strict=True):
            param.grad = grad
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([param.full_tensor() for param in sharded], whole, **tolerance)


def cuts_along_both_sides_match(name):
    cases = [
        *[((37, 128), [Shard(0), Shard(1)])] * 3,
        ((141, 40), [Shard(0), Shard(0)]),
        ((33, 256), [Replicate(), Shard(1)]),
        ((3, 35, 40), [Shard(0), Shard(1)]),
        ((35, 32, 2, 2), [Shard(1), Shard(0)]),
    ]
    _match(name, "tp", cases)


def an_empty_shard_matches():
    for name in ("LeanMuon", "AdamSN-4-bit"):
        _match(name, "fsdp", [(shape, [Shard(0)]) for shape in [(2, 70), (4, 3), (2, 33, 40)]])


@mock.patch.object(newton_schulz, "operand_dtype", lambda *_: torch.bfloat16)
def bfloat16_is_the_same_on_even_shards():
    """Without the guard nothing is summed over ranks, and all noise comes from the global position."""
    cases = [(shape, [Shard(0)]) for shape in [(48, 32), (33, 131), (36, 36), (36, 36)]]
    _match("LeanMuon", "fsdp", cases, torch.bfloat16, {"rtol": 0, "atol": 0}, column_guard=False)


def conversion_into_an_empty_shard():
    whole = torch.nn.Parameter(torch.zeros(2, 70))
    whole.grad = torch.randn(2, 70, generator=torch.Generator().manual_seed(0))
    adamw = torch.optim.AdamW([whole])
    adamw.step()
    sharded = torch.nn.Parameter(distribute_tensor(whole.detach(), mesh_for("fsdp"), [Shard(0)]))
    optimizer = toy.build("LeanMuon", [sharded], role="matrix", column_guard=False)
    frugal_opt.convert(adamw.state_dict(), optimizer)
    codes, scales = (optimizer.state[sharded][name].full_tensor() for name in ("exp_avg", packing.SCALES))
    # LeanMuon corrects no bias, so it is given AdamW's corrected moment, which is the gradient.
    assert (packing.unpack(codes, scales, 70, 4) - whole.grad).abs().max() <= 0.501 * scales.max()


def a_cut_through_a_block_is_refused(name):
    model, _ = shard(toy.Model(), "tp")
    with pytest.raises(NotImplementedError, match=rf"{toy.HIDDEN} columns of .*down.*multiple of 64.*state_bits=32"):
        toy.build(name, model)


def each_matrix_is_orthogonalised_once():
    """The largest take several waves."""
    shapes = [(48, 48)] * 6 + [(239, 150)] * 9 + [(51, 90)] * 3
    params = [torch.nn.Parameter(distribute_tensor(torch.zeros(s), mesh_for("fsdp"), [Shard(0)])) for s in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    with mock.patch.object(newton_schulz, "orthogonalize_", wraps=newton_schulz.orthogonalize_) as products:
        toy.build("LeanMuon", params, role="matrix").step()
    own = [tuple(matrix.shape) for call in products.call_args_list for matrix in call.args[0]]
    assert sorted(own * dist.get_world_size()) == sorted((rows + -rows % 3, columns) for rows, columns in shapes)
