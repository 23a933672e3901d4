import pytest
import torch
from core.support import assert_same
from frameworks.setting import SAVED_AT, STEPS, batch, classes, llama, moved, new_optimizer, weights

import frugal_opt

MICRO_BATCHES = 2


def prepared(name, **settings):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES, **settings)
    model = llama()
    optimizer = new_optimizer(name, model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


def train(run, steps, clip=True):
    accelerator, model, optimizer, scheduler = run
    for index in range(MICRO_BATCHES * steps.start, MICRO_BATCHES * steps.stop):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch(index)).loss)
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return weights(model)


@classes("AdamSNSM", "RMSPropSN")
def test_resumes_with_mixed_precision_and_accumulation(name, tmp_path):
    accelerator, model, optimizer, _ = run = prepared(name, mixed_precision="bf16")
    saved = train(run, range(SAVED_AT))
    accelerator.save_state(tmp_path)
    unbroken = train(run, range(SAVED_AT, STEPS))
    assert moved(model, since=saved)
    assert frugal_opt.state_bytes(optimizer) == frugal_opt.describe(optimizer).state_bytes

    run = prepared(name, mixed_precision="bf16")
    run[0].load_state(tmp_path)
    assert_same(train(run, range(SAVED_AT, STEPS)), unbroken)


@classes("BAdam")
def test_step_in_backward_follows_accumulate(name):
    ordinary = train(prepared(name), range(STEPS), clip=False)
    run = prepared(name)
    handle = frugal_opt.step_in_backward(run[2])
    assert_same(train(run, range(STEPS), clip=False), ordinary)
    assert handle.grad_norm > 0
    with pytest.raises(RuntimeError, match="pass max_grad_norm to step_in_backward"):
        train(run, range(1))
    handle.remove()


def test_step_in_backward_follows_the_scaler():
    def run(scaler):
        accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
        accelerator.scaler = scaler  # what mixed_precision="fp16" gives on a GPU
        optimizer = new_optimizer("LeanAdamW", model := llama(), step_in_backward={"micro_batches": MICRO_BATCHES})
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return train((accelerator, *accelerator.prepare(model, optimizer, scheduler)), range(2), clip=False)

    assert_same(run(scaler := torch.amp.GradScaler("cpu", growth_interval=1)), run(None))
    assert scaler.get_scale() == 2**18


def test_micro_batches_are_those_of_a_plain_loop():
    run = prepared("LeanAdamW")
    with pytest.raises(ValueError, match="must equal accelerate's gradient_accumulation_steps=2"):
        frugal_opt.step_in_backward(run[2], micro_batches=3)
    frugal_opt.step_in_backward(run[2], max_grad_norm=1.0, micro_batches=MICRO_BATCHES)

    optimizer = new_optimizer("LeanAdamW", (model := llama()).parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    frugal_opt.step_in_backward(optimizer, max_grad_norm=1.0, micro_batches=MICRO_BATCHES)
    for step in range(SAVED_AT):
        for index in range(MICRO_BATCHES):
            (model(**batch(MICRO_BATCHES * step + index)).loss / MICRO_BATCHES).backward()
        optimizer.step()
        scheduler.step()
    assert_same(train(run, range(SAVED_AT), clip=False), weights(model))


def test_the_keyword_follows_an_optimizer_that_is_prepared_later_with_other_parameters(monkeypatch, bucket_bytes):
    """Under FSDP2, `prepare` puts the sharded parameters into the groups."""
    bucket_bytes(0)
    accelerate = pytest.importorskip("accelerate")
    ordinary = train(prepared("LeanAdamW"), range(2), clip=False)
    model, wrap = llama(), accelerate.Accelerator.prepare_optimizer

    def swapping(*args, **kwargs):
        wrapped = wrap(*args, **kwargs)
        wrapped.param_groups[0]["params"] = list(model.parameters())
        return wrapped

    monkeypatch.setattr(accelerate.Accelerator, "prepare_optimizer", swapping)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
    optimizer = new_optimizer("LeanAdamW", llama().parameters(), step_in_backward=True)
    run = (
        accelerator,
        *accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)),
    )
    held = []
    model.model.embed_tokens.weight.register_hook(lambda _: held.append(model.lm_head.weight.grad is not None))
    assert_same(train(run, range(2), clip=False), ordinary)
    assert held == [True, False] * 2
