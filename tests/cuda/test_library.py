"""The library on the stand-in for CUDA."""

import contextlib
import io

import pytest
import torch
from torch import nn

import frugal_opt

CLASSES = [name for name in frugal_opt.__all__ if isinstance(getattr(frugal_opt, name), type)]
LLAMA = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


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


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_takes_a_cpus_steps_on_two_cards_and_never_waits_in_an_ordinary_one(cuda, name, float32_products):
    def run(devices, ordinary):
        model = Model(devices=devices)
        optimizer = getattr(frugal_opt, name)(model, lr=0.01, backend="torch")
        train(model, optimizer, 1)
        with ordinary:
            train(model, optimizer, 1)
        return weights_of(train(model, every_other_step(optimizer), 1))

    expected = run(("cpu", "cpu"), contextlib.nullcontext())
    cuda(count=2)
    torch.testing.assert_close(run(("cuda:0", "cuda:1"), never_waiting()), expected)


@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon"])
def test_float16_trains_in_backward_on_two_t4s_and_an_overflow_lowers_the_scale(cuda, name):
    cuda("sm_75", count=2)
    model, scaler = (
        Model(torch.float16, ("cuda:0", "cuda:1")),
        torch.amp.GradScaler(init_scale=2.0**24, backoff_factor=2.0**-12),
    )
    optimizer, loss = getattr(frugal_opt, name)(model, lr=0.01, rounding="kahan"), model().item()
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    for step in range(4):
        with never_waiting() if step == 3 else contextlib.nullcontext():
            scaler.scale(model()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2.0**12 and model().item() < loss and weights_of(model).isfinite().all()


@pytest.mark.parametrize(("name", "count"), [("LeanAdamW", 2), ("LeanMuon", 1)])
def test_stepping_in_backward_gives_the_ordinary_steps(cuda, name, count):
    cuda(count=count)
    models = [Model(torch.bfloat16, ("cuda:0", f"cuda:{count - 1}")) for _ in range(2)]
    optimizers = [getattr(frugal_opt, name)(model, lr=0.01) for model in models]
    frugal_opt.step_in_backward(optimizers[0])
    assert torch.equal(*(weights_of(train(*each, 2)) for each in zip(models, optimizers, strict=True)))


def test_refreshes_and_clipping_in_backward_never_wait_for_the_card(cuda):
    cuda()
    model = Model(torch.bfloat16)
    optimizer = frugal_opt.LeanAdamW(model, lr=0.01, update_gap=2)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
    loss = train(model, optimizer, 3)().item()
    with never_waiting():
        train(model, optimizer, 9)  # past the column guard's second measurement
    assert model().item() < loss


@pytest.mark.parametrize(("name", "place"), [("LeanAdamW", "cpu"), ("LeanMuon", "cuda:1"), ("Frugal", None)])
def test_a_checkpoint_resumes_wherever_it_is_loaded(cuda, name, place):
    cuda(count=2)
    model, resumed, file = Model(torch.bfloat16), Model(torch.bfloat16), io.BytesIO()
    optimizer, second = (every_other_step(getattr(frugal_opt, name)(each, lr=0.01)) for each in (model, resumed))
    torch.save([train(model, optimizer, 1).state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    for target, state in zip((resumed, second), torch.load(file, map_location=place), strict=True):
        target.load_state_dict(state)
    assert torch.equal(weights_of(train(resumed, second, 2)), weights_of(train(model, optimizer, 2)))


def test_profile_reads_the_cards_allocator(cuda):
    cuda(count=2)
    model = Model(devices=("cuda:1", "cuda:1"))
    optimizer = frugal_opt.LeanAdamW(model)
    with frugal_opt.profile(model, optimizer, force_refresh=True, quiet=True) as report:
        train(model, optimizer, 2)
    weights = sum(param.nbytes for param in model.parameters())
    assert "cuda:1" in report.source and report.largest.weights == report.largest.gradients == weights
    assert report.largest.state == frugal_opt.state_bytes(optimizer) and report.peak_bytes > 2 * weights


@pytest.mark.parametrize("spread", ["DataParallel", "device_map"])
def test_the_chunked_loss_on_two_cards_is_the_ordinary_one(cuda, spread):
    transformers, accelerate = map(pytest.importorskip, ("transformers", "accelerate"))
    config = transformers.LlamaConfig(**LLAMA)
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(50, (4, 6))
    expected = model(tokens, labels=tokens).loss
    gradients = torch.autograd.grad(expected, [*model.parameters()])
    cuda(count=2)
    if spread == "device_map":
        accelerate.dispatch_model(model, {"model": 0, "lm_head": 1})
    frugal_opt.chunk_loss(model)
    tokens = tokens.cuda()
    output = (model if spread == "device_map" else nn.DataParallel(model.cuda()))(tokens, labels=tokens)
    output.loss.mean().backward()
    assert not output.logits.numel()
    actual = [output.loss.mean(), *(param.grad for param in model.parameters())]
    torch.testing.assert_close([tensor.cpu() for tensor in actual], [expected, *gradients])


@pytest.mark.parametrize(("name", "is_packed"), [("LeanAdamW", False), ("LeanAdamW", True), ("LeanMuon", True)])
def test_corrected_and_packed_weights_never_wait_and_move_between_devices(cuda, name, is_packed):
    cuda()
    model = Model(torch.bfloat16, ("cpu", "cpu"))
    model = (frugal_opt.pack_weights(model) if is_packed else model).cuda()
    optimizer = getattr(frugal_opt, name)(model, lr=1e-5, step_in_backward={"max_grad_norm": 1.0})
    loss = train(model, optimizer, 1)().item()
    optimizer.param_groups[0]["lr"] = 0.01
    with never_waiting():
        train(model, optimizer, 2)
    assert model().item() < loss and torch.equal(weights_of(model), weights_of(model.cpu()))
