"""transformers.Trainer, with `optimizer_cls_and_kwargs` and with `configure_trainer`."""

import pytest
import torch
from core.support import assert_same
from frameworks.setting import SAVED_AT, STEPS, classes, examples, llama, moved, options_for, weights

import frugal_opt


def new_trainer(folder, plain=None, model=None, **arguments):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    defaults = {
        "max_steps": STEPS,
        "save_steps": SAVED_AT,
        "per_device_train_batch_size": 2,
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    return transformers.Trainer(model or llama(), args, train_dataset=examples(), optimizer_cls_and_kwargs=plain)


def configured(folder, name="LeanAdamW", options=None, **arguments):
    trainer = new_trainer(folder, **arguments)
    frugal_opt.configure_trainer(trainer, getattr(frugal_opt, name), **options_for(name) | (options or {}))
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_resumes(make, folder):
    unbroken, resumed = make(folder / "unbroken"), make(folder / "resumed")
    start = weights(unbroken.model)
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(folder / "unbroken" / f"checkpoint-{SAVED_AT}"))
    assert moved(unbroken.model, since=start)
    assert_same(weights(resumed.model), weights(unbroken.model))
    assert_same(resumed.optimizer.state_dict(), unbroken.optimizer.state_dict())
    assert logged(resumed, "grad_norm") == pytest.approx(logged(unbroken, "grad_norm"), rel=0, abs=0, nan_ok=True)


@classes("LeanAdamW", "BAdam", "AdaGradSN")
def test_optimizer_cls_and_kwargs_resumes_with_accumulation(name, tmp_path):
    plain = (getattr(frugal_opt, name), options_for(name))
    assert_resumes(lambda folder: new_trainer(folder, plain, gradient_accumulation_steps=2, warmup_steps=1), tmp_path)


@classes("Frugal", "GaLoreAdamW")
def test_the_helper_resumes_with_accumulation(name, tmp_path):
    assert_resumes(lambda folder: configured(folder, name, gradient_accumulation_steps=2, warmup_steps=1), tmp_path)


@classes("LeanAdamW")
def test_step_in_backward_resumes_with_clipping(name, tmp_path):
    def make(folder):
        model, options = llama(tie_word_embeddings=True).bfloat16(), {"step_in_backward": True}
        return configured(folder, name, options, model=model, gradient_checkpointing=True, max_grad_norm=0.5)

    assert_resumes(make, tmp_path)


@classes("LeanAdamW")
def test_micro_batches_resume(name, tmp_path):
    def make(folder):
        arguments = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 4, "max_grad_norm": 0.5}
        return configured(folder, name, {"step_in_backward": True}, **arguments)

    if name == "LeanMuon":
        with pytest.raises(ValueError, match=r"orthogonalised.*LeanAdamW"):
            make(tmp_path).train()
    else:
        assert_resumes(make, tmp_path)


def test_accumulation_steps_become_micro_batches(tmp_path, caplog):
    """An epoch's 8 batches make groups of 3, 3 and 2."""
    arguments = {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 4, "max_steps": 4}
    arguments |= {"learning_rate": 1e-4, "max_grad_norm": 0}
    exact = configured(tmp_path, "SGDSM", {"momentum": 0.0}, **arguments)
    early = configured(tmp_path, "SGDSM", {"momentum": 0.0, "step_in_backward": True}, **arguments)
    held = []
    early.model.register_forward_pre_hook(
        lambda model, _: held.append(sum(param.grad is not None for param in model.parameters()))
    )
    exact.train()
    early.train()
    assert held == [0] * 11
    assert caplog.text.count("another algorithm") == 1
    assert logged(early, "learning_rate") == logged(exact, "learning_rate")
    assert logged(early, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=0.01)
    start, ours, theirs = (torch.nn.utils.parameters_to_vector(weights(m)) for m in (llama(), early.model, exact.model))
    assert 0 < (ours - theirs).norm() < 0.01 * (theirs - start).norm()
    assert not early.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")


def test_badam_with_every_saving_resumes(tmp_path):
    options = {"step_in_backward": True, "freeze_inactive": True, "master_weights": True}
    assert_resumes(
        lambda folder: configured(folder, "BAdam", options, model=llama().bfloat16(), gradient_checkpointing=True),
        tmp_path,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_step_in_backward_equals_the_ordinary_mode_and_logs_the_true_norm(tmp_path, reentrant, bucket_bytes):
    bucket_bytes(4096)  # the norms share a bucket, and the embedding is over the bound
    arguments = {
        "max_grad_norm": 0,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    ordinary = configured(tmp_path, **arguments)
    ordinary.train()
    early = configured(tmp_path, options={"step_in_backward": True}, **arguments)
    alive = []
    early.model.model.embed_tokens.weight.register_hook(
        lambda _: alive.append(sum(param.grad is not None for param in early.model.parameters()))
    )
    early.train()
    assert alive == [0] * STEPS
    assert_same(weights(early.model), weights(ordinary.model))
    assert logged(early, "grad_norm") == pytest.approx(logged(ordinary, "grad_norm"), rel=1e-5)

    early.model(**{key: value[None] for key, value in examples()[0].items()}).loss.backward()
    assert moved(early.model, since=weights(ordinary.model)) == []


def test_an_interrupted_trainer_leaves_no_hooks_on_the_model(tmp_path):
    def interrupt(grad):
        raise KeyboardInterrupt

    first = configured(tmp_path, options={"step_in_backward": True})
    with first.model.model.embed_tokens.weight.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        first.train()
    start = weights(first.model)
    first.model(**{key: value[None] for key, value in examples()[0].items()}).loss.backward()
    assert moved(first.model, since=start) == []
    configured(tmp_path, options={"step_in_backward": True}, model=first.model, max_steps=1).train()
    assert moved(first.model, since=start)


@pytest.mark.parametrize("clip", ["global", "tensor"])
def test_max_grad_norm_clips_in_backward(tmp_path, clip):
    options = {"step_in_backward": True, "clip": clip, "momentum": 0.0}
    arguments = {"learning_rate": 1.0, "weight_decay": 0.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.01}
    ends = []
    for steps in (1, 2):
        trainer = configured(tmp_path, "SGDSM", options, max_steps=steps, **arguments)
        trainer.train()
        ends.append(weights(trainer.model))
    moves = torch.stack([(after - before).norm() for before, after in zip(*ends, strict=True)])
    first, second = logged(trainer, "grad_norm")
    assert first > 1
    if clip == "global":
        assert moves.norm().item() == pytest.approx(0.01 * second / first, rel=1e-3)
    else:
        assert moves.max().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("helper", [False, True])
def test_badams_blocks_are_whole_layers(tmp_path, helper):
    trainer = new_trainer(tmp_path, (frugal_opt.BAdam, {"update_gap": 2}), max_steps=4)
    if helper:
        frugal_opt.configure_trainer(trainer, frugal_opt.BAdam, update_gap=2)
    start = weights(trainer.model)
    trainer.train()
    names = [name for name, _ in trainer.model.named_parameters()]
    last_layer = [name for name in names if name.startswith("model.layers.1.")]
    assert moved(trainer.model, since=start) == [*last_layer, "model.norm.weight", "lm_head.weight"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LeanAdamW", {"betas": (0.8, 0.95), "eps": 1e-5}),
        ("RMSPropSN", {"alpha": 0.95, "eps": 1e-5}),
        ("SGDSM", {"momentum": 0.8}),
    ],
)
def test_the_helper_honours_the_training_arguments(tmp_path, name, expected):
    optimizer = configured(tmp_path, name, adam_beta1=0.8, adam_beta2=0.95, adam_epsilon=1e-5).create_optimizer()
    for group, weight_decay in zip(optimizer.param_groups, (0.1, 0.0), strict=True):
        assert group.items() >= (expected | {"lr": 3e-3, "weight_decay": weight_decay}).items()
    roles = {row.name: row.role for row in frugal_opt.describe(optimizer).parameters}
    assert (roles["model.embed_tokens.weight"], roles["lm_head.weight"]) == ("embedding", "head")


def test_options_win_over_the_training_arguments(tmp_path):
    groups = configured(tmp_path, options={"lr": 0.5, "weight_decay": 0.3}).create_optimizer().param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.5, 0.3), (0.5, 0.0)]


def test_resuming_from_trainers_own_adamw_converts_it(tmp_path):
    adamw = new_trainer(tmp_path / "adamw")
    adamw.train()
    ours = new_trainer(tmp_path / "ours")
    frugal_opt.configure_trainer(ours, frugal_opt.AdamSN, subset=1)
    with pytest.warns(UserWarning, match="AdamW state was converted"):
        ours.train(resume_from_checkpoint=str(tmp_path / "adamw" / f"checkpoint-{SAVED_AT}"))
    torch.testing.assert_close(weights(ours.model), weights(adamw.model))


def test_what_cannot_work_is_refused_before_training(tmp_path):
    options = {"step_in_backward": True, "stateful": "lion"}
    with pytest.raises(ValueError, match="cannot take a step in micro-batches"):
        configured(tmp_path, "Frugal", options, gradient_accumulation_steps=2).create_optimizer()
    trainer = new_trainer(tmp_path)
    with pytest.raises(ValueError, match="needs step_in_backward=True"):
        frugal_opt.configure_trainer(trainer, clip="tensor")
    with pytest.raises(ValueError, match="clip='norm'"):
        frugal_opt.configure_trainer(trainer, step_in_backward=True, clip="norm")
    with pytest.raises(TypeError, match="AdamW"):
        frugal_opt.configure_trainer(trainer, torch.optim.AdamW)
    with pytest.raises(TypeError, match=r"transformers\.Trainer"):
        frugal_opt.configure_trainer(trainer.args)
    trainer.create_optimizer()
    with pytest.raises(ValueError, match="already has an optimizer"):
        frugal_opt.configure_trainer(trainer)


def test_the_arguments_of_step_in_backward_are_refused_and_not_ignored(tmp_path):
    with pytest.raises(ValueError, match="Set max_grad_norm"):
        frugal_opt.configure_trainer(new_trainer(tmp_path), step_in_backward={"max_grad_norm": 0.1})


def test_step_in_backward_without_the_helper_points_to_it(tmp_path):
    trainer = new_trainer(tmp_path, (frugal_opt.LeanAdamW, {}))
    frugal_opt.step_in_backward(trainer.create_optimizer())
    with pytest.raises(RuntimeError, match="configure_trainer"):
        trainer.train()


def test_a_name_and_optim_args_configure_it_beside_keywords(tmp_path):
    written = "rank=3, betas=0.8,0.9, projection=power,step_in_backward=true,clip=tensor"
    named = new_trainer(tmp_path, optim_args=written, max_steps=2)
    frugal_opt.configure_trainer(named, "lean_adamw", lr=1e-3, betas=[0.8, 0.9])
    spelt = new_trainer(tmp_path, max_steps=2)
    options = {"rank": 3, "betas": (0.8, 0.9), "projection": "power", "lr": 1e-3}
    frugal_opt.configure_trainer(spelt, frugal_opt.LeanAdamW, step_in_backward=True, clip="tensor", **options)
    for trainer in (named, spelt):
        trainer.train()
    assert_same(weights(named.model), weights(spelt.model))


@pytest.mark.parametrize("keyword", [{"step_in_backward": False}, {"clip": "global"}, {"rank": 4}], ids=str)
def test_optim_args_that_contradict_a_keyword_are_refused(tmp_path, keyword):
    trainer = new_trainer(tmp_path, optim_args="rank=3,step_in_backward=true,clip=tensor")
    with pytest.raises(ValueError, match=f"optim_args has {next(iter(keyword))}=.*Remove one"):
        frugal_opt.configure_trainer(trainer, **keyword)


def test_float16_weights_train_in_backward_under_a_loss_scale_and_resume(tmp_path):
    def start(folder):
        options = {"step_in_backward": True}
        trainer = configured(folder, options=options, model=llama().half(), gradient_accumulation_steps=2)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19)  # as fp16=True does on a GPU
        started.append(trainer)
        return trainer

    started = []
    assert_resumes(start, tmp_path)
    norms = torch.tensor(logged(started[0], "grad_norm"))
    assert not norms[0].isfinite() and 0.1 < norms[1] < 10
    assert started[0].accelerator.scaler.get_scale() == 2.0 ** (19 - norms.isfinite().logical_not().sum())
    assert all(weight.isfinite().all() for weight in weights(started[0].model))


@pytest.mark.parametrize(
    ("name", "written", "message"),
    [
        ("adamw_torch", None, "no optimizer 'adamw_torch'. Choose from .*LeanAdamW"),
        ("LeanAdamW", "rnak=3", "optim_args='rnak=3'.*Did you mean 'rank'.*update_gap"),
        ("AdamSN", "rank", "Write KEY=VALUE"),
        ("AdamSN", "step_in_backward=no", "true or false"),
    ],
)
def test_an_unknown_name_or_key_lists_the_known_ones(tmp_path, name, written, message):
    with pytest.raises(ValueError, match=message):
        frugal_opt.configure_trainer(new_trainer(tmp_path, optim_args=written), name)


def test_what_is_logged_and_saved_names_our_optimizer_and_the_arguments_stay_usable(tmp_path):
    class Logger(pytest.importorskip("transformers").TrainerCallback):
        def on_train_begin(self, args, *rest, **kwargs):
            seen.append(args.to_dict()["optim"])

    trainer, seen = configured(tmp_path, "AdamSN", max_steps=1), []
    before = trainer.args.optim
    frugal_opt.configure_trainer(trainer, "GaLore")
    trainer.add_callback(Logger())
    trainer.train()
    trainer.save_model(str(tmp_path))
    trainer.create_model_card()
    assert seen == ["GaLore"] == [torch.load(tmp_path / "training_args.bin", weights_only=False).optim]
    assert "GaLore" in (tmp_path / "README.md").read_text()
    assert trainer.args.optim is before


@pytest.mark.filterwarnings("error:An earlier BAdam")
def test_describe_shows_a_trainers_optimizer_before_training_and_changes_nothing(tmp_path):
    options = {"freeze_inactive": True, "step_in_backward": True}
    described, untouched = (configured(tmp_path, "BAdam", options, max_steps=1) for _ in range(2))
    before = frugal_opt.describe(described)
    assert described.optimizer is None and all(param.requires_grad for param in described.model.parameters())
    for trainer in (described, untouched):
        trainer.train()
    assert_same(weights(described.model), weights(untouched.model))
    assert [row.method for row in frugal_opt.describe(described).parameters] == [r.method for r in before.parameters]
    with pytest.raises(TypeError, match="but got AdamW"):
        frugal_opt.describe(new_trainer(tmp_path))


def test_another_optimizer_does_not_train_under_our_name(tmp_path):
    trainer = configured(tmp_path)
    trainer.create_optimizer = lambda: setattr(trainer, "optimizer", torch.optim.AdamW(trainer.model.parameters()))
    with pytest.raises(RuntimeError, match=r"chosen LeanAdamW.*create_optimizer"):
        trainer.train()
