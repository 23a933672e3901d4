"""Every class is a torch optimizer that can stand where AdamW stood."""

import copy
import doctest
import inspect
import pickle
import random
import subprocess
import sys

import pytest
import torch
from core.support import (
    ADAM_FAMILY,
    NAMES,
    LanguageModel,
    assert_same,
    build,
    every_class,
    every_variant,
    give_gradients,
    new_model,
    parameter,
    params_of,
    snapshot,
    takes,
    train,
    weights_of,
)
from torch import nn
from torch.optim import lr_scheduler

import frugal_opt

FORMS = {
    "generator": lambda model: model.parameters(),
    "tuple": lambda model: tuple(model.parameters()),
    "named": lambda model: model.named_parameters(),
    "group": lambda model: [{"params": model.parameters()}],
    "named group": lambda model: [{"params": model.named_parameters(), "name": "all", "lr_mult": 2}],
    "module in a group": lambda model: [{"params": model}],
    "a group each": lambda model: ({"params": param} for param in model.parameters()),
    "a module each": lambda model: [{"params": part} for part in (model.embed, model.layers, model.head)],
    "with empty groups": lambda model: [{"params": []}, {"params": model.parameters()}, {"params": []}],
    "listed twice": lambda model: [*model.parameters(), model.head.weight],
}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@every_class
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_params_takes_the_same_steps(name, form):
    assert_same(
        weights_of(train(build(name, FORMS[form](new_model())), 3)), weights_of(train(build(name, new_model()), 3))
    )


@every_class
def test_what_is_not_parameters_is_refused(name):
    weight = parameter(4)
    for params, error in [
        ([], ValueError),
        (nn.ReLU(), ValueError),
        (nn.LazyLinear(4), ValueError),
        (weight, TypeError),
        ([1.0], TypeError),
        ([weight * 2], ValueError),
        ([{"params": {weight}}], TypeError),
        ([{"params": [weight]}, {"params": [weight]}], ValueError),
    ]:
        with pytest.raises(error):
            build(name, params)


@every_class
def test_learns(name):
    model = new_model()
    rates = {"SGDSM": 1.0, "LeanAdamW": 0.02 / 8}  # LeanAdamW's head steps at eight times its rate
    optimizer = build(name, model.parameters(), lr=rates.get(name, 0.02))
    first = model.loss().item()
    for _ in range(16):
        optimizer.zero_grad()
        model.loss().backward()
        optimizer.step()
    assert model.loss() < first - 0.1


@pytest.mark.parametrize("name", ADAM_FAMILY)
def test_adamws_positional_arguments_and_defaults(name):
    def positional(cls):
        arguments = inspect.signature(cls).parameters.values()
        return [(each.name, each.default) for each in arguments if each.kind is each.POSITIONAL_OR_KEYWORD]

    cls = getattr(frugal_opt, name)
    assert positional(cls) == positional(torch.optim.AdamW)
    arguments = (0.1, (0.5, 0.6), 1e-3, 0.2, False)
    (theirs,) = torch.optim.AdamW([parameter(4)], *arguments).param_groups
    (ours,) = cls([parameter(4)], *arguments).param_groups
    for option in ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"):
        assert ours[option] == theirs[option]


@every_class
def test_every_option_is_in_the_groups(name):
    arguments = inspect.signature(getattr(frugal_opt, name)).parameters
    (group,) = getattr(frugal_opt, name)(new_model()).param_groups
    for option in arguments.keys() - {"params", "common", "no_deprecation_warning"}:
        assert group[option] == arguments[option].default
    assert (group["maximize"], group["seed"], group["backend"]) == (False, 0, "auto")


@every_class
def test_speed_hints_change_nothing(name):
    expected = weights_of(train(build(name, new_model()), 1))
    for hints in ({"foreach": True}, {"fused": True}, {"fused": False, "capturable": False, "differentiable": False}):
        assert_same(weights_of(train(build(name, new_model(), **hints), 1)), expected)


@every_variant
def test_maximize_is_descent_on_the_negated_gradient(name, options):
    if name == "LeanMuon" or "state_bits" in options:  # the same noise rounds M and -M differently
        options = options | {"state_bits": 32}
    ascent = train(build(name, new_model(), maximize=True, **options), 3)
    descent = train(build(name, new_model(), **options), 3, factor=-1.0)
    torch.testing.assert_close(weights_of(ascent), weights_of(descent), rtol=0, atol=1e-7)


@every_class
def test_decay_comes_before_the_update(name):
    decayed, plain = parameter(40, 32), parameter(40, 32)
    plain.data *= 1 - 0.5 * 0.5
    train(build(name, [decayed], lr=0.5, weight_decay=0.5), 1)
    train(build(name, [plain], lr=0.5, weight_decay=0.0), 1)
    torch.testing.assert_close(decayed, plain)


@every_variant
def test_gradients_are_left_alone_and_none_is_skipped(name, options):
    model = new_model()
    optimizer = build(name, model, weight_decay=0.5, **options)
    skipped = model.layers[1][2].weight
    before = skipped.detach().clone()
    for step in range(5):
        give_gradients(optimizer, step)
        skipped.grad = None
        grads = [copy.deepcopy(param.grad) for param in model.parameters()]
        optimizer.step()
        assert_same([param.grad for param in model.parameters()], grads)
    assert torch.equal(skipped, before)
    assert not optimizer.state.get(skipped)


@every_class
def test_a_step_without_gradients_changes_nothing(name):
    optimizer = train(build(name, new_model()), 1)
    optimizer.zero_grad()
    before = snapshot(optimizer)
    assert optimizer.step() is None
    assert_same(snapshot(optimizer), before)


@every_class
def test_a_closure_runs_once_with_gradients_enabled(name):
    model, losses = new_model(), []
    optimizer = build(name, model)

    def closure():
        losses.append(model.loss())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        assert optimizer.step(closure) is losses[0]
    assert len(losses) == 1
    assert not torch.equal(model.head.weight, new_model().head.weight)


@every_class
def test_a_step_is_seen_by_autograd(name):
    weight = parameter(40, 32)
    stale = weight.square().sum()
    train(build(name, [weight]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@every_class
def test_a_sparse_gradient_raises_before_anything_moves(name):
    model = new_model()
    optimizer = train(build(name, model), 1)
    model.head.weight.grad = model.head.weight.grad.to_sparse()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"head\.weight.*sparse"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@every_class
def test_complex_parameters_raise(name):
    with pytest.raises(ValueError, match=r"'phase'.*complex"):
        build(name, [("phase", parameter(4, dtype=torch.complex64))])


SCHEDULERS = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("lr", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers_drive_it_as_they_drive_adamw(scheduler, lr):
    def run(optimizer):
        schedule = SCHEDULERS[scheduler](optimizer)
        for step in range(4):
            train(optimizer, step + 1, step)
            schedule.step()
        return weights_of(optimizer)

    ours = run(frugal_opt.AdamSN(new_model(), lr(0.01), subset=1))
    torch.testing.assert_close(ours, run(torch.optim.AdamW(new_model().parameters(), lr(0.01))), rtol=0, atol=1e-6)


@every_class
@pytest.mark.parametrize("lr", [float, torch.tensor], ids=["float", "tensor"])
def test_a_rate_of_zero_stops_every_role(name, lr):
    optimizer = build(name, new_model(), lr=lr(0.01), weight_decay=0.1)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: float(step == 0))
    before = weights_of(train(optimizer, 1))
    schedule.step()
    assert_same(weights_of(train(optimizer, 3, 1)), before)


@pytest.mark.parametrize("name", [name for name in NAMES if takes(name, "betas") or takes(name, "momentum")])
def test_one_cycle_rewrites_the_momentum(name):
    def run(cycle):
        optimizer = build(name, new_model())
        lr_scheduler.OneCycleLR(
            optimizer, 0.1, total_steps=8, cycle_momentum=cycle, max_momentum=0.5, base_momentum=0.4
        )
        return torch.cat([weight.flatten() for weight in weights_of(train(optimizer, 2))])

    assert not torch.allclose(run(True), run(False))


@every_class
def test_each_hook_fires_once(name):
    optimizer, calls = build(name, new_model()), []
    hooks = [f"{event}_{time}" for event in ("step", "state_dict", "load_state_dict") for time in ("pre", "post")]
    for hook in hooks:
        getattr(optimizer, f"register_{hook}_hook")(lambda *_, hook=hook: calls.append(hook))
    train(optimizer, 1).load_state_dict(state_dict=optimizer.state_dict())
    assert calls == hooks


def test_a_subclass_keeps_single_hooks_and_shares_checkpoints():
    class Logged(frugal_opt.LeanAdamW):
        pass

    optimizer, calls = Logged(new_model()), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    frugal_opt.LeanAdamW(new_model()).load_state_dict(train(optimizer, 1).state_dict())
    assert calls == [1]


@every_variant
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"])
def test_a_copy_goes_on_as_the_original(name, options, clone):
    optimizer = train(build(name, new_model(), **options), 3)
    twin = clone(optimizer)
    for each in (optimizer, twin):
        train(each, 5, 3).add_param_group({"params": [parameter(3)]})
    assert_same(snapshot(twin), snapshot(optimizer))


@every_class
def test_grad_scaler_unscales_and_skips(name):
    model, plain = new_model(), new_model()
    optimizer, scaler = build(name, model), torch.amp.GradScaler("cpu", init_scale=1024.0)
    assert not hasattr(optimizer, "_step_supports_amp_scaling")
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(model.loss() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    plain.loss().backward()
    build(name, plain).step()
    assert_same(weights_of(optimizer), list(plain.parameters()))


@every_variant
def test_global_generators_and_modes_are_neither_read_nor_changed(name, options):
    expected = weights_of(train(build(name, new_model(), **options), 3))
    model = new_model()
    before = (torch.get_rng_state(), random.getstate())
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            optimizer = train(build(name, model, **options), 3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same((torch.get_rng_state(), random.getstate()), before)
    assert_same(weights_of(optimizer), expected)


@every_class
def test_construction_allocates_nothing_and_keeps_no_parameter(name):
    with torch.device("meta"):
        optimizer = build(name, LanguageModel())
    assert frugal_opt.state_bytes(optimizer) == 0
    optimizer.param_groups[0]["params"] = list(new_model().parameters())
    assert_same(weights_of(train(optimizer, 3)), weights_of(train(build(name, new_model()), 3)))
    assert set(optimizer.state) <= set(params_of(optimizer))


@pytest.mark.parametrize("name", frugal_opt.__all__)
def test_docstring_examples(name):
    subject = getattr(frugal_opt, name)
    assert subject.__doc__
    example = doctest.DocTestParser().get_doctest(
        subject.__doc__, {"torch": torch, "frugal_opt": frugal_opt}, name, "", 0
    )
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert not failed
    assert attempted or not isinstance(subject, type)


def test_import_loads_nothing_but_torch():
    script = (
        "import sys, torch.utils.checkpoint; before = set(sys.modules); import frugal_opt; "
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) - {"torch"} == {"frugal_opt"}
