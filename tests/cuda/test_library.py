"""The library on the stand-in for CUDA."""

import io

import pytest
import torch
from torch import nn

import frugal_opt

CLASSES = [name for name in frugal_opt.__all__ if isinstance(getattr(frugal_opt, name), type)]
# Each card with the 16-bit type that it multiplies.
CARDS = {"sm_90": torch.bfloat16, "sm_75": torch.float16}


class Model(nn.Module):
    """Its last layer and its head lie on the last card."""

    def __init__(self, dtype=torch.float32, devices=("cuda", "cuda")):
        super().__init__()
        torch.manual_seed(0)
        self.embed_tokens = nn.Embedding(96, 32).to(devices[0], dtype)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 72), nn.Tanh(), nn.Linear(72, 32, bias=False)).to(device, dtype)
            for device in devices
        )
        self.lm_head = nn.Linear(32, 96, bias=False).to(devices[1], dtype)

    def forward(self):
        hidden = self.embed_tokens(torch.arange(96, device=self.embed_tokens.weight.device))
        for layer in self.layers:
            hidden = hidden.to(layer[0].weight.device)
            hidden = hidden + layer(hidden)
        return nn.functional.cross_entropy(self.lm_head(hidden).float(), torch.arange(96, device=hidden.device))


def train(model, optimizer, steps):
    for _ in range(steps):
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def weights_of(model):
    return torch.cat([param.detach().cpu().flatten() for param in model.parameters()])


def every_other_step(optimizer):
    for group in optimizer.param_groups:
        group.update({key: 2 for key in ("update_gap", "update_proj_gap") if key in group})
    return optimizer


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_takes_the_steps_of_a_cpu_on_two_cards(cuda, name, float32_products):
    def run(devices):
        model = Model(devices=devices)
        optimizer = every_other_step(getattr(frugal_opt, name)(model, lr=0.01, backend="torch"))
        return weights_of(train(model, optimizer, 3))

    expected = run(("cpu", "cpu"))
    cuda(count=2)
    torch.testing.assert_close(run(("cuda:0", "cuda:1")), expected)


@pytest.mark.filterwarnings("ignore:Small updates round away")
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", CLASSES)
def test_an_ordinary_step_never_waits_for_the_card(cuda, name, card):
    cuda(card)
    model = Model(CARDS[card])
    optimizer = getattr(frugal_opt, name)(model)
    before = weights_of(train(model, optimizer, 2))
    torch.cuda.set_sync_debug_mode("error")
    train(model, optimizer, 1)
    torch.cuda.set_sync_debug_mode("default")
    assert weights_of(model).isfinite().all() and not torch.equal(weights_of(model), before)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon"])
def test_stepping_in_backward_gives_the_ordinary_steps(cuda, name, count):
    cuda(count=count)
    models = [Model(torch.bfloat16, ("cuda:0", f"cuda:{count - 1}")) for _ in range(2)]
    optimizers = [getattr(frugal_opt, name)(model, lr=0.01) for model in models]
    frugal_opt.step_in_backward(optimizers[0])
    assert torch.equal(*(weights_of(train(*each, 3)) for each in zip(models, optimizers, strict=True)))


@pytest.mark.parametrize("in_backward", [False, True])
def test_refreshes_and_clipping_never_wait_for_the_card(cuda, in_backward):
    cuda()
    model = Model(torch.bfloat16)
    optimizer = frugal_opt.LeanAdamW(model, lr=0.01, update_gap=2)
    if in_backward:
        frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    loss = train(model, optimizer, 3)().item()
    torch.cuda.set_sync_debug_mode("error")
    train(model, optimizer, 9)  # past the column guard's second measurement
    torch.cuda.set_sync_debug_mode("default")
    assert model().item() < loss


@pytest.mark.parametrize("place", [None, "cpu", "cuda:1"])
@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon", "Frugal"])
def test_a_checkpoint_resumes_wherever_it_is_loaded(cuda, name, place):
    cuda(count=2)
    model, resumed, file = Model(torch.bfloat16), Model(torch.bfloat16), io.BytesIO()
    optimizer, second = (every_other_step(getattr(frugal_opt, name)(each, lr=0.01)) for each in (model, resumed))
    torch.save([train(model, optimizer, 3).state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    for target, state in zip((resumed, second), torch.load(file, map_location=place), strict=True):
        target.load_state_dict(state)
    assert torch.equal(weights_of(train(resumed, second, 2)), weights_of(train(model, optimizer, 2)))
