"""Stepping in backward gives the ordinary mode's weights, bit for bit."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from core.support import assert_same, build, every_class, every_variant, new_model, snapshot, through_disk
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import frugal_opt

STEPS = 5


def loss_of(model, step, forward=None):
    tokens = (torch.arange(40) * (step + 1)) % 50
    return (1 + step % 3) * nn.functional.cross_entropy((forward or model)(tokens).float(), tokens.roll(1))


def train(model, optimizer, stop=STEPS, start=0, forward=None, scheduler=None, after_backward=lambda: None):
    for step in range(start, stop):
        loss_of(model, step, forward).backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return snapshot(optimizer)


def with_gradients(model):
    return [name for name, param in model.named_parameters() if param.grad is not None]


def assert_modes_agree(scenario):
    """`scenario(attach, check)` trains and returns a snapshot. `check(model)` belongs right after backward."""

    def assert_freed(model):
        assert with_gradients(model) == []

    assert_same(scenario(frugal_opt.step_in_backward, assert_freed), scenario(lambda _: None, lambda _: None))


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_equals_the_ordinary_mode_under_a_scheduler(name, options, dtype):
    def scenario(attach, check):
        model = new_model(dtype)
        optimizer = build(name, model, **options)
        attach(optimizer)
        cycle_momentum = {"betas", "momentum"} & optimizer.defaults.keys()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 10, cycle_momentum=bool(cycle_momentum))
        return train(model, optimizer, scheduler=scheduler, after_backward=lambda: check(model))

    assert_modes_agree(scenario)


@every_class
@pytest.mark.parametrize("reentrant", [False, True])
def test_tied_weights_with_checkpointed_layers(name, reentrant):
    def scenario(attach, check):
        model = new_model()
        model.head.weight = model.embed.weight

        def forward(tokens):
            hidden = model.embed(tokens)
            for layer in model.layers:
                hidden = hidden + checkpoint(layer, hidden, use_reentrant=reentrant)
            return model.head(hidden)

        optimizer = build(name, model)
        attach(optimizer)
        return train(model, optimizer, forward=forward, after_backward=lambda: check(model))

    assert_modes_agree(scenario)


def reentrant(function, hidden):
    return checkpoint(function, hidden, use_reentrant=True)


SHARING = {
    "two segments": lambda first, second, x: reentrant(first, reentrant(second, reentrant(first, x))),
    "before a segment": lambda first, second, x: reentrant(first, reentrant(second, first(x))),
    "after a segment": lambda first, second, x: first(reentrant(second, reentrant(first, x))),
    "nested": lambda first, second, x: reentrant(lambda y: reentrant(first, second(first(y))), x),
}


@pytest.mark.parametrize("sharing", SHARING)
def test_a_weight_shared_with_a_reentrant_segment_waits_for_its_whole_gradient(sharing):
    def scenario(attach, check):
        model = new_model()
        optimizer = build("LeanAdamW", model)

        def forward(tokens):
            return model.head(SHARING[sharing](*model.layers, model.embed(tokens)))

        attach(optimizer)
        return train(model, optimizer, forward=forward, after_backward=lambda: check(model))

    assert_modes_agree(scenario)


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("BAdam", {"freeze_inactive": True}, torch.float32),
        ("BAdam", {"freeze_inactive": True, "master_weights": True}, torch.bfloat16),
        ("LeanAdamW", {"rounding": "kahan"}, torch.bfloat16),
        ("GaLore", {"maximize": True}, torch.float64),
    ],
)
def test_with_the_other_savings(name, options, dtype):
    def scenario(attach, check):
        model = new_model(dtype)
        optimizer = build(name, model, **options)
        attach(optimizer)
        result = train(model, optimizer, stop=10, after_backward=lambda: check(model))
        assert not any(map(torch.equal, model.parameters(), new_model(dtype).parameters()))
        return result

    assert_modes_agree(scenario)


@every_class
def test_a_group_added_and_a_weight_thawed_later(name):
    def scenario(attach, check):
        model = new_model()
        model.embed.requires_grad_(False)
        optimizer = build(name, [*model.embed.parameters(), *model.layers.parameters()])
        attach(optimizer)
        train(model, optimizer, stop=1)
        model.zero_grad()
        model.embed.requires_grad_(True)
        optimizer.add_param_group({"params": model.head.parameters(), "lr": 3e-3})
        return train(model, optimizer, start=1, after_backward=lambda: check(model))

    assert_modes_agree(scenario)


@every_class
@pytest.mark.parametrize("attach_first", [True, False])
def test_resuming_keeps_the_norm_that_the_next_step_clips_by(name, attach_first):
    model = new_model()
    optimizer = build(name, model)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=0.05)
    train(model, optimizer, stop=3)
    saved = through_disk({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    unbroken = train(model, optimizer, start=3)

    model = new_model()
    model.load_state_dict(saved["model"])
    optimizer = build(name, model)
    actions = [
        lambda: frugal_opt.step_in_backward(optimizer, max_grad_norm=0.05),
        lambda: optimizer.load_state_dict(saved["optimizer"]),
    ]
    for action in actions if attach_first else reversed(actions):
        action()
    assert_same(train(model, optimizer, start=3), unbroken)


@every_class
def test_accumulation_is_exact(name):
    def scenario(attach, check):
        model = new_model()
        optimizer = build(name, model)
        handle = attach(optimizer)
        for step in range(STEPS):
            for micro in range(3):
                with handle.accumulate(micro < 2) if handle else torch.enable_grad():
                    loss_of(model, 3 * step + micro).backward()
            check(model)
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert_modes_agree(scenario)


def test_a_gradient_that_the_last_micro_batch_misses_is_stepped_and_counted():
    def run(early):
        model = new_model()
        optimizer = build("LeanAdamW", model)
        handle = frugal_opt.step_in_backward(optimizer) if early else None
        with handle.accumulate() if handle else torch.enable_grad():
            loss_of(model, 0).backward()
        loss_of(model, 1, lambda tokens: model.head(model.embed(tokens))).backward()
        norm = None if early else nn.utils.get_total_norm([param.grad for param in model.parameters()])
        optimizer.step()
        return snapshot(optimizer), handle.grad_norm if early else norm

    (early, early_norm), (ordinary, norm) = run(True), run(False)
    assert_same(early, ordinary)
    torch.testing.assert_close(early_norm, norm)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure(by_keyword):
    def scenario(attach, check):
        model = new_model()
        optimizer = build("BAdam", model)
        attach(optimizer)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0)
            loss.backward()
            check(model)
            return loss.detach()

        losses = [optimizer.step(closure=closure) if by_keyword else optimizer.step(closure) for _ in range(STEPS)]
        return snapshot(optimizer), losses

    assert_modes_agree(scenario)


@pytest.mark.parametrize("clip", ["global", "tensor"])
@pytest.mark.parametrize("name", ["SGDSM", "BAdam"])
def test_clipping_and_the_true_norm(name, clip):
    limit = 0.1
    model, reference = new_model(torch.float64), new_model(torch.float64)
    optimizer, ordinary = build(name, model, lr=0.1), build(name, reference, lr=0.1)
    handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=limit, clip=clip)
    assert handle.grad_norm is None

    last_norm, norms, peaks = None, [], [0.0 for _ in model.parameters()]
    size = sum(param.numel() for param in model.parameters())
    for step in range(STEPS):
        train(model, optimizer, stop=step + 1, start=step)
        loss_of(reference, step).backward()
        norm = nn.utils.get_total_norm([param.grad for param in reference.parameters()])
        assert norm > limit
        exact = [param.grad.norm() * limit / (norm + 1e-6) for param in reference.parameters()]
        if clip == "global" and last_norm is not None:
            nn.utils.clip_grads_with_norm_(reference.parameters(), limit, last_norm)
        for param, peak in zip(reference.parameters(), peaks, strict=True):
            if clip == "tensor":
                nn.utils.clip_grad_norm_(param, limit)
            else:
                cap = min(limit, 3 * (peak or limit * (param.numel() / size) ** 0.5))
                param.grad *= min(1, cap / param.grad.norm())
        peaks = [max(0.99 * peak, now) for peak, now in zip(peaks, exact, strict=True)]
        ordinary.step()
        ordinary.zero_grad()
        has_jumped = norms and norm > 3 * last_norm
        last_norm = min(norm, norms[-1]) if has_jumped else norm
        norms.append(norm)
        torch.testing.assert_close(handle.grad_norm, norm)
        torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))


def test_a_limit_that_is_never_reached_changes_nothing():
    def scenario(attach, check):
        model = new_model()
        optimizer = build("LeanAdamW", model)
        if attach is frugal_opt.step_in_backward:
            attach(optimizer, max_grad_norm=1e6)
        return train(model, optimizer)["weights"]

    assert_modes_agree(scenario)


def test_a_gradient_over_the_bound_is_freed_before_the_next_is_made(bucket_bytes):
    bucket_bytes(0)
    model = new_model()
    optimizer = build("LeanAdamW", model)
    frugal_opt.step_in_backward(optimizer)
    alive = []
    for param in model.parameters():
        param.register_hook(lambda _: alive.append(with_gradients(model)))
    loss_of(model, 0).backward()
    assert alive == [[]] * len(list(model.parameters()))


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.add(operation)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(
    "arrange", [lambda x: x, lambda x: x.T, torch.flatten, lambda x: x.view(1, 2, -1), lambda x: x[:, ::2]]
)
def test_a_bfloat16_norm_is_taken_in_float32_however_the_gradient_lies(arrange):
    gradient = arrange(torch.randn(2048, 1024, generator=torch.Generator().manual_seed(0)).bfloat16())
    optimizer = frugal_opt.SGDSM([param := nn.Parameter(gradient.clone())], role="dense")
    handle = frugal_opt.step_in_backward(optimizer)
    param.backward(gradient)
    optimizer.step()
    torch.testing.assert_close(handle.grad_norm, gradient.double().norm().float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("clip", ["global", "tensor"])
def test_clipping_brings_no_number_to_the_host(clip):
    model = new_model()
    optimizer = build("AdamSN", model, backend="torch")
    frugal_opt.step_in_backward(optimizer, max_grad_norm=0.1, clip=clip)
    with Watch() as watch:
        for step in range(2):
            loss_of(model, step).backward()
            optimizer.step()
    assert torch.ops.aten.linalg_vector_norm.default in watch.operations
    assert torch.ops.aten._local_scalar_dense.default not in watch.operations


def test_remove_returns_to_ordinary_steps():
    def scenario(attach, check):
        model = new_model()
        optimizer = build("Frugal", model)
        handle = attach(optimizer)
        train(model, optimizer, stop=1)
        for _ in range(2 if handle else 0):
            handle.remove()
        loss_of(model, 0).backward()
        assert len(with_gradients(model)) == len(list(model.parameters()))
        return train(model, optimizer, start=1)

    assert_modes_agree(scenario)


@pytest.mark.parametrize("keeps_handle", [False, True])
@pytest.mark.parametrize("is_in_cycle", [False, True])
def test_a_discarded_optimizer_stops_training(keeps_handle, is_in_cycle):
    model = new_model()
    optimizer = build("LeanAdamW", model)
    optimizer.owner = optimizer if is_in_cycle else None
    handles = [frugal_opt.step_in_backward(optimizer)][:keeps_handle]
    trained = train(model, optimizer, stop=1)["weights"]
    del optimizer
    gc.collect()
    loss_of(model, 0).backward()
    assert_same([param.detach() for param in model.parameters()], trained)
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
    for handle in handles:
        handle.remove()


def test_a_discarded_run_is_freed_though_a_hook_refers_to_its_optimizer():
    def run():
        optimizer = build("LeanAdamW", model := new_model())
        next(model.parameters()).register_hook(lambda _: optimizer.state.get(None))
        frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0)
        train(model, optimizer, stop=2)
        torch.save(optimizer.state_dict(), io.BytesIO())
        return [*map(weakref.ref, (optimizer, *model.parameters()))]

    held = run()
    gc.collect()
    assert [each() is None for each in held] == [True] * len(held)


def test_a_script_that_keeps_its_handle_ends_without_a_traceback():
    script = """
import torch, frugal_opt
model = torch.nn.Linear(4, 4)
optimizer = frugal_opt.LeanAdamW(model.parameters())
handle = frugal_opt.step_in_backward(optimizer)
model(torch.ones(4)).sum().backward()
optimizer.step()
"""
    assert "Traceback" not in subprocess.check_output(
        [sys.executable, "-c", script], stderr=subprocess.STDOUT, text=True
    )


def test_copies_of_the_model_and_the_optimizer_are_ordinary():
    model = new_model()
    optimizer = build("LeanAdamW", model)
    frugal_opt.step_in_backward(optimizer)
    train(model, optimizer, stop=1)
    torch.save((model, optimizer), io.BytesIO())
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    assert_same(train(twin, twin_optimizer, start=1), train(model, optimizer, start=1))


def test_a_distributed_checkpoints_dry_run_is_no_step():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    def run(dry_run):
        model = new_model()
        optimizer = build("LeanAdamW", model)
        handle = frugal_opt.step_in_backward(optimizer, max_grad_norm=0.05)
        if dry_run:
            get_optimizer_state_dict(model, optimizer)
        assert handle.grad_norm is None
        return train(model, optimizer)

    assert_same(run(True), run(False))


@pytest.mark.gpu
@every_class
def test_on_a_gpu(name):
    def scenario(attach, check):
        model = new_model(torch.bfloat16).cuda()
        optimizer = build(name, model)
        attach(optimizer)

        def forward(tokens):
            hidden = model.embed(tokens.cuda())
            return model.head(reentrant(model.layers[1], reentrant(model.layers[0], hidden))).cpu()

        return train(model, optimizer, forward=forward, after_backward=lambda: check(model))

    assert_modes_agree(scenario)
