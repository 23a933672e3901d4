"""What the tests of both kinds of kernel need for packed momentum, and for the jobs around an orthogonalisation."""

from dataclasses import replace

import torch

from frugal_opt.numerics import packing
from frugal_opt.specs.rule import AFTER_PRODUCTS


def packed_momentum(plan, generator):
    """The codes and scales of normal values."""
    values = torch.randn(plan.view.stored, generator=generator)
    codes, scales = packing.pack(values, torch.tensor(2**15), plan.rule.packed_bits)
    tensors = {"exp_avg": codes, packing.SCALES: scales}
    return {name: tensor.reshape(plan.tensors[name].shape) for name, tensor in tensors.items()}


def assert_codes_agree(got, wanted, bits):
    """The last bit of the momentum tips a rare code to the next level. Other noise would tip a third of them."""
    columns = got.shape[-1] * 8 // bits
    ones = torch.ones(*got.shape[:-1], packing.widths(columns, bits)[1])
    levels = [packing.unpack(codes.cpu(), ones, columns, bits) for codes in (got, wanted)]
    apart = (levels[0] - levels[1]).abs()
    assert apart.max() <= 1 and apart.sum() <= 1 + apart.numel() // 5000


def halves(job, operand_dtype):
    """The jobs that write the operand, and that move the weight along one."""
    state = {name: tensor for name, tensor in job.state.items() if name in AFTER_PRODUCTS}
    second = replace(job, grad=job.grad.to(operand_dtype), state=state, rule=job.rule.after_products())
    return job.writing_direction(torch.zeros_like(job.weight, dtype=operand_dtype)), second
