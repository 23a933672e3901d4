import pytest
import torch
from core.support import assert_same, new_model, snapshot, through_disk
from frameworks.setting import SAVED_AT, STEPS, classes, new_optimizer
from torch.utils.checkpoint import checkpoint

import frugal_opt

TOKENS = torch.arange(50)


def train(model, optimizer, steps, step=None):
    for index in steps:
        optimizer.param_groups[0]["lr"] = 1e-3 / (index + 1)
        torch.nn.functional.cross_entropy(model(TOKENS), TOKENS.roll(index + 1)).backward()
        (step or optimizer.step)()
        optimizer.zero_grad()
    return snapshot(optimizer)


@classes("LeanAdamW", "Frugal")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_resumes_in_either_mode_and_compiles_once(name, backend):
    model = torch.compile(new_model(), backend=backend, fullgraph=True)
    optimizer = new_optimizer(name, model)
    train(model, optimizer, range(1))
    with torch.compiler.set_stance("fail_on_recompile"):
        train(model, optimizer, range(1, SAVED_AT))
        saved = through_disk([model.state_dict(), optimizer.state_dict()])
        unbroken = train(model, optimizer, range(SAVED_AT, STEPS))

    for in_backward in (False, True):
        model = torch.compile(new_model(), backend=backend, fullgraph=True)
        optimizer = new_optimizer(name, model)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        if in_backward:
            frugal_opt.step_in_backward(optimizer)
        assert_same(train(model, optimizer, range(SAVED_AT, STEPS)), unbroken)


def test_a_compiled_runs_checkpoint_loads_without_compiling():
    model = torch.compile(new_model(), backend="aot_eager", fullgraph=True)
    optimizer = new_optimizer("BAdam", model)
    train(model, optimizer, range(SAVED_AT))
    plain = new_model()
    plain.load_state_dict(model._orig_mod.state_dict())
    resumed = new_optimizer("BAdam", plain)
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    rest = range(SAVED_AT, STEPS)
    torch.testing.assert_close(train(plain, resumed, rest)["weights"], train(model, optimizer, rest)["weights"])


def test_a_step_inside_a_compiled_function():
    results = []
    for compiled in (False, True):
        model = new_model()
        optimizer = new_optimizer("LeanAdamW", model)
        step = torch.compile(optimizer.step, backend="aot_eager") if compiled else None
        results.append(train(model, optimizer, range(STEPS), step))
    assert_same(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_step_in_backward_with_compiled_layers_under_checkpointing(reentrant, bucket_bytes):
    bucket_bytes(0)

    def run(in_backward):
        model = new_model()
        for layer in model.layers:
            layer.forward = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
        optimizer = new_optimizer("LeanAdamW", model)
        if in_backward:
            frugal_opt.step_in_backward(optimizer)

        def forward(tokens):
            hidden = model.embed(tokens)
            for layer in (*model.layers, model.layers[0]):
                hidden = hidden + checkpoint(layer, hidden, use_reentrant=reentrant)
            return model.head(hidden)

        train(forward, optimizer, range(1))
        with torch.compiler.set_stance("fail_on_recompile"):
            return train(forward, optimizer, range(1, STEPS))

    assert_same(run(True), run(False))
