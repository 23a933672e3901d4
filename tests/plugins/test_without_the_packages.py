"""What the plugins decide by themselves, with stand-ins for the few names that they import."""

import importlib
import sys
from types import SimpleNamespace

import pytest
from frameworks.test_trainer import new_trainer
from plugins import examples

import frugal_opt


class Holder:
    def __init__(self, args=None, trainer=None):
        self.args, self.trainer = args, trainer


@pytest.fixture
def load(monkeypatch):
    stand_ins = {
        "axolotl.integrations.base": {"BasePlugin": Holder},
        "swift.callbacks": {"TrainerCallback": Holder, "callbacks_map": {}},
        "swift.optimizers": {"OptimizerCallback": Holder, "optimizers_map": {"default": Holder, "muon": Holder}},
    }
    for name, members in stand_ins.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=None, **members))
    yield importlib.import_module
    for name in ("axolotl", "ms_swift"):
        sys.modules.pop(f"frugal_opt.interop.{name}", None)


@pytest.fixture(params=["Axolotl", "ms-swift"])
def configure(request, load, tmp_path):
    """Takes the page's example, with changes, through the hooks in the framework's order."""

    def axolotl(settings):
        module, _, name = settings["plugins"][0].rpartition(".")
        (plugin := getattr(load(module), name)()).register(settings)
        trainer = new_trainer(tmp_path, optim_args=settings["optim_args"], **plugin.get_training_args(settings))
        plugin.post_trainer_create(SimpleNamespace(**settings), trainer)
        return trainer

    def swift(settings):
        load(examples.block("ms-swift", "sh").split('"')[1].removeprefix("import "))
        trainer = new_trainer(tmp_path)
        vars(args := trainer.args).update(settings, callbacks=[])
        sys.modules["swift.optimizers"].optimizers_map[args.optimizer or "default"](args, trainer)
        for name in args.callbacks:
            sys.modules["swift.callbacks"].callbacks_map[name](args, trainer).on_init_end(args)
        return trainer

    hooks = axolotl if request.param == "Axolotl" else swift
    return lambda **changes: hooks(examples.example(request.param) | changes)


def test_the_yaml_chooses_class_and_options(configure):
    trainer = configure(optimizer="GaLore", optim_args="rank=3")
    factory, keywords = trainer.optimizer_cls_and_kwargs
    for optimizer in factory()(trainer.model, trainer.args, **keywords), trainer.create_optimizer():
        assert type(optimizer) is frugal_opt.GaLore and optimizer.defaults["rank"] == 3


@pytest.mark.parametrize("name", ["LeanMuon", "leanmuon", "lean_muon"])
def test_the_usual_spellings_of_a_name(configure, name):
    assert type(configure(optimizer=name, optim_args="").create_optimizer()) is frugal_opt.LeanMuon


def test_the_examples_step_in_backward(configure):
    assert "StepInBackward" in configure().callback_handler.callback_list


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "muon"}, "no optimizer 'muon'. Choose from .*LeanAdamW.*plugin out"),
        ({"optimizer": None}, "Choose from .*LeanAdamW"),
        ({"optim_args": "rnak=3"}, "Did you mean 'rank'.*update_gap"),
        ({"optim_target_modules": ["mlp"]}, "`optim_target_modules` does not work with LeanAdamW"),
    ],
)
def test_nothing_is_ignored(configure, changes, message):
    with pytest.raises(ValueError, match=message):
        configure(**changes)


def test_axolotl_checks_a_mapping_of_options_early(load):
    with pytest.raises(ValueError, match="Did you mean 'rank'"):
        load("frugal_opt.interop.axolotl").Plugin().register({"optimizer": "GaLore", "optim_args": {"rnak": 3}})


@pytest.mark.parametrize("name", ["axolotl", "ms_swift"])
def test_the_page_lists_every_refused_key(load, name):
    table = examples.PAGE.partition("# Keys that are refused")[2]
    assert [key for key in load(f"frugal_opt.interop.{name}")._UNUSED if f"`{key}`" not in table] == []
