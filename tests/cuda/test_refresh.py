"""A card orthonormalises in float32, and must find the basis that a CPU finds in float64."""

import pytest
import torch
from torch import nn

import frugal_opt


def refreshed(device, decay, size):
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(torch.zeros(96, 128).to(device))
    optimizer = frugal_opt.LeanAdamW([weight], rank=48, update_gap=1, column_guard=False)
    for spectrum, scale in ((1.0, 1.0), (decay, size)):
        left, right = (torch.randn(shape, generator=generator) for shape in [(96, 96), (96, 128)])
        weight.grad = (scale * (left * spectrum ** torch.arange(96)) @ right).to(device)
        optimizer.step()
    state = optimizer.state_dict()["state"][0]
    return state["basis"].cpu(), int(state["subspace_age"])


@pytest.mark.parametrize(("decay", "size"), [(1.0, 1.0), (0.9, 1e-25), (0.5, 1e25), (0.0, 1.0), (1.0, torch.nan)])
def test_a_card_refreshes_as_a_cpu_does_with_no_float64(cuda, monkeypatch, decay, size, float32_products):
    expected, factorised, cholesky = refreshed("cpu", decay, size), [], torch.linalg.cholesky_ex
    cuda()
    monkeypatch.setattr(
        torch.linalg, "cholesky_ex", lambda gram, **how: factorised.append(gram) or cholesky(gram, **how)
    )
    torch.testing.assert_close(refreshed("cuda", decay, size), expected, rtol=0, atol=1e-5)
    assert [gram.dtype for gram in factorised[-2:]] == [torch.float32] * 2
