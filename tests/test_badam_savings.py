"""BAdam's `freeze_inactive` and `master_weights`."""

import copy
import functools

import pytest
import torch
from distributed import toy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import frugal_opt


def trained(steps, dtype=torch.float32, **options):
    model = toy.Model(dtype)
    optimizer = toy.build("BAdam", model, **options)
    toy.train(model, optimizer, range(steps))
    return model, optimizer


def unfrozen(model):
    return {".".join(name.split(".")[:2]) for name, param in model.named_parameters() if param.requires_grad}


def test_freezing_takes_the_same_steps():
    expected = toy.weights(trained(11)[0])
    torch.testing.assert_close(toy.weights(trained(11, freeze_inactive=True)[0]), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("steps", "block"), [(0, "head.weight"), (2, "layers.1"), (5, "layers.0"), (6, "embedding.weight")]
)
def test_only_the_active_block_asks_for_gradients(steps, block):
    assert unfrozen(trained(steps, freeze_inactive=True)[0]) == {block}


def test_freezing_shortens_the_backward_pass():
    def backward_operations(**options):
        loss = trained(2, **options)[0](torch.zeros(2, 9, dtype=torch.long))
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        return counter.get_total_flops()

    assert backward_operations(freeze_inactive=True) < 0.55 * backward_operations()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_new_optimizer_resumes_on_the_frozen_model(dtype):
    options = {"freeze_inactive": True, "master_weights": True}
    model, first = trained(3, dtype, **options)
    second = toy.build("BAdam", model, **options)
    second.load_state_dict(first.state_dict())
    toy.train(model, second, range(3, 11))
    torch.testing.assert_close(toy.weights(model), toy.weights(trained(11, dtype, **options)[0]), rtol=0, atol=0)


def test_what_the_user_froze_stays_frozen_and_takes_no_turn():
    model = toy.Model()
    model.layers[1].requires_grad_(False)
    optimizer = toy.build("BAdam", model, freeze_inactive=True)
    toy.train(model, optimizer, range(2))
    assert unfrozen(model) == {"layers.0"}
    frugal_opt.unfreeze(optimizer)
    toy.train(model, optimizer, range(2))
    assert unfrozen(model) == {"embedding.weight", "layers.0", "head.weight"}


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_active_block_alone_follows_float32_adamw(dtype, backend):
    model = toy.Model(dtype)
    optimizer = frugal_opt.BAdam(model, lr=1e-4, master_weights=True, backend=backend)
    head = model.head.weight
    master = torch.nn.Parameter(head.detach().float())
    adamw = torch.optim.AdamW([master], lr=1e-4)

    def step_the_master(*_):
        master.grad = head.grad.float()
        adamw.step()

    optimizer.register_step_pre_hook(step_the_master)
    toy.feed(model, optimizer, range(20))
    torch.testing.assert_close(head.float() + optimizer.state[head]["compensation"], master, rtol=0, atol=3e-7)
    assert frugal_opt.state_bytes(optimizer) == 12 * head.numel()


@pytest.mark.parametrize(("name", "options"), [("BAdam", {"freeze_inactive": True}), ("BAdam", {}), ("LeanAdamW", {})])
def test_a_later_optimizer_trains_every_block_that_the_user_did_not_freeze(name, options):
    model = toy.Model()
    model.embedding.requires_grad_(False)
    toy.build("BAdam", model, freeze_inactive=True)
    with pytest.warns(UserWarning, match=r"gradients again.*unfreeze\(model\)"):
        optimizer = toy.build(name, model, **options)
    toy.train(model, optimizer, range(6))
    start = toy.weights(toy.Model())
    assert [key for key, weight in toy.weights(model).items() if torch.equal(weight, start[key])] == [
        "embedding.weight"
    ]


def test_a_later_optimizer_leaves_alone_what_was_frozen_by_hand_since():
    model, _ = trained(0, freeze_inactive=True)
    model.requires_grad_(False).layers[0].requires_grad_(True)
    with pytest.warns(UserWarning, match="frozen by hand"):
        frugal_opt.LeanAdamW(model)
    assert unfrozen(model) == {"layers.0"}


def test_a_later_optimizer_of_the_active_block_alone_warns_and_the_remedy_leaves_no_trace():
    model, _ = trained(2, freeze_inactive=True)
    with pytest.warns(UserWarning, match=r"unfreeze\(model\)"):
        frugal_opt.LeanAdamW(param for param in model.parameters() if param.requires_grad)
    frugal_opt.unfreeze(model)
    assert all(param.requires_grad and not vars(param) for param in model.parameters())


def checkpointed(reentrant):
    model = toy.Model(torch.float32)
    for layer in model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_frozen_blocks_under_activation_checkpointing(reentrant):
    model = checkpointed(reentrant)
    if reentrant:
        model.embedding.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
    toy.train(model, toy.build("BAdam", model, freeze_inactive=True), range(9))
    torch.testing.assert_close(toy.weights(model), toy.weights(trained(9)[0]), rtol=0, atol=0)


@pytest.mark.parametrize("cause", ["reentrant", "unused"])
def test_a_loss_with_no_gradient_for_the_active_block_stops_the_run(cause):
    model = checkpointed(reentrant=cause == "reentrant")
    model.spare = torch.nn.Linear(32, 32)
    blocks = ["embedding", "layers" if cause == "reentrant" else "spare"]
    optimizer = toy.build("BAdam", model, freeze_inactive=True, blocks=blocks)
    with pytest.raises(RuntimeError, match="does not require grad"):
        toy.train(model, optimizer, range(9))


def test_a_block_that_reentrant_checkpointing_starves_is_trained_with_a_warning():
    model = checkpointed(reentrant=True)
    # The head belongs to no optimizer here, so the backward pass succeeds with no gradient for the active block.
    body = [item for item in model.named_parameters() if item[0] != "head.weight"]
    optimizer = toy.build("BAdam", body, freeze_inactive=True)
    with pytest.warns(UserWarning, match="use_reentrant=False"):
        toy.train(model, optimizer, range(8))
    start = toy.weights(toy.Model(torch.float32))
    assert [key for key, weight in toy.weights(model).items() if torch.equal(weight, start[key])] == ["head.weight"]


def test_a_head_that_is_always_trained_hides_no_starved_block():
    model = checkpointed(reentrant=True)
    with pytest.warns(UserWarning, match=r"layers\.1.*use_reentrant=False"):
        toy.train(model, toy.build("BAdam", model, freeze_inactive=True, always_train="head"), range(2))
    assert not torch.equal(model.layers[1].up.weight, toy.Model(torch.float32).layers[1].up.weight)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("is_new", [True, False])
def test_set_state_dict_keeps_the_state_of_a_block_that_is_frozen_now(flatten, is_new):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, state = copy.deepcopy(get_state_dict(*trained(3, freeze_inactive=True), options=options))
    model, optimizer = trained(0 if is_new else 1, freeze_inactive=True)
    load = functools.partial(set_state_dict, model_state_dict=weights, optim_state_dict=state, options=options)
    if not is_new:
        with pytest.raises(ValueError, match=r"layers\.1.*unfreeze"):
            load(model, optimizer)
        frugal_opt.unfreeze(optimizer)
    load(model, optimizer)
    assert unfrozen(model) == {"layers.1"}
    toy.train(model, optimizer, range(3, 9))
    torch.testing.assert_close(toy.weights(model), toy.weights(trained(9)[0]), rtol=0, atol=0)


def test_saving_before_the_first_step_leaves_the_blocks_frozen():
    model, optimizer = trained(0, freeze_inactive=True)
    get_state_dict(model, optimizer)
    assert unfrozen(model) == {"head.weight"}


def test_a_second_trainer_gets_the_blocks_that_the_first_froze(tmp_path):
    transformers = pytest.importorskip("transformers")
    model, _ = trained(2, freeze_inactive=True)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True))
    with pytest.warns(UserWarning, match="gradients again"):
        frugal_opt.configure_trainer(trainer)
        trainer.create_optimizer()
    assert {param for group in trainer.optimizer.param_groups for param in group["params"]} == {*model.parameters()}
    assert all(param.requires_grad for param in model.parameters())
