import torch
from core.support import assert_same, new_model, snapshot, through_disk
from frameworks.setting import SAVED_AT, STEPS, classes, new_optimizer

OVERFLOWS = (0, 4)


def set_up(name):
    model = new_model()
    return model, new_optimizer(name, model), torch.amp.GradScaler("cpu", init_scale=1024.0)


def train(model, optimizer, scaler, steps, float16):
    for step in steps:
        with torch.autocast("cpu", torch.float16, enabled=float16):
            loss = model.loss()
        scaler.scale(loss * (torch.inf if step in OVERFLOWS else 1)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return snapshot(optimizer)


@classes("PartitionedOptimizer", "SGDSM", "BAdam")
def test_an_overflow_leaves_no_trace(name):
    model, optimizer, _ = set_up(name)
    finite_steps = [step for step in range(STEPS) if step not in OVERFLOWS]
    unscaled = train(model, optimizer, torch.amp.GradScaler("cpu", enabled=False), finite_steps, float16=False)
    assert_same(train(*set_up(name), range(STEPS), float16=False), unscaled)


@classes("PartitionedOptimizer", "SGDSM", "BAdam")
def test_resumes_under_float16_autocast(name):
    run = set_up(name)
    train(*run, range(SAVED_AT), float16=True)
    saved = through_disk([part.state_dict() for part in run])
    unbroken = train(*run, range(SAVED_AT, STEPS), float16=True)
    assert {int(state["step"]) for state in unbroken["state"].values()} != {0}

    run = set_up(name)
    for part, state_dict in zip(run, saved, strict=True):
        part.load_state_dict(state_dict)
    assert_same(train(*run, range(SAVED_AT, STEPS), float16=True), unbroken)
    assert run[2].get_scale() == 1024 / 2 ** len(OVERFLOWS)
