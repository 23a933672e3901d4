"""The stand-in refuses what a GPU refuses. Otherwise the tests that run on it would show nothing."""

import copy
import io

import pytest
import torch
from torch import nn


@pytest.mark.parametrize(
    "mixing",
    [
        lambda x: x + torch.ones(3),
        lambda x: x @ x.to(1),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.ones(()).add_(x.sum()),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: torch.rand(3, device="cuda", generator=torch.Generator()),
        lambda x: x.numpy(),
        lambda x: x.to("cuda:2"),
        lambda x: x.bfloat16()[None] @ x.bfloat16()[:, None],
    ],
)
def test_what_a_t4_cannot_do_raises(cuda, mixing):
    cuda("sm_75", count=2)
    with pytest.raises((RuntimeError, TypeError), match=r"device|bfloat16"):
        mixing(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    "waiting",
    [
        *(float, bool, torch.Tensor.tolist, torch.Tensor.cpu, torch.nonzero, torch.linalg.cholesky),
        lambda x: x[x > 0],
        lambda x: x.copy_(torch.ones(1, 1)),
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.tensor(1.0, device=x.device),
    ],
)
def test_a_wait_for_the_card_raises_in_sync_debug_mode(cuda, waiting):
    cuda()
    value = torch.ones(1, 1, device="cuda")
    waiting(value)
    torch.cuda.set_sync_debug_mode("error")
    assert (value * torch.tensor(2.0))[value[0].long() - 1].to("cpu", non_blocking=True).item() == 2
    with pytest.raises(RuntimeError, match="synchronizing"):
        waiting(value)


def test_devices_follow_gradients_hooks_copies_and_files(cuda):
    cuda(count=2)
    first, second, seen, file = nn.Linear(4, 4).cuda(), nn.Linear(4, 1).to(1), [], io.BytesIO()
    first.weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.device))
    with torch.autocast("cuda", torch.float16):
        output = second(first(torch.ones(2, 4, device=0)).to(1))
    output.sum().backward()
    assert output.dtype == torch.float16 and type(first.weight) is nn.Parameter
    assert [*map(str, [*seen, second.bias.grad.device, copy.deepcopy(second).bias.device])] == [
        "cuda:0",
        *["cuda:1"] * 2,
    ]
    torch.save(second.weight, file)
    for place, expected in [(None, "cuda:1"), ("cpu", "cpu"), ("cuda", "cuda:0")]:
        file.seek(0)
        assert str(torch.load(file, map_location=place).device) == expected


def test_data_parallel_gives_the_gradients_of_one_card(cuda):
    cuda(count=2)
    model, batch = nn.Linear(4, 1).cuda(), torch.randn(6, 4, device="cuda")
    expected = torch.autograd.grad(model(batch).square().sum(), model.weight)[0]
    nn.DataParallel(model)(batch).square().sum().backward()
    torch.testing.assert_close(model.weight.grad, expected)
    assert torch.cuda.max_memory_allocated(1) > torch.cuda.memory_allocated(1)
