import pytest
import torch
from distributed import backward_scenarios, scenarios, toy
from torch.distributed.checkpoint.state_dict import get_state_dict

import frugal_opt

BLOCK_METHODS = ("Frugal", "BAdam")
# The other classes store the same kinds of tensor as one of these.
ONE_OF_EACH_STATE = ("LeanAdamW", "LeanMuon", "AdamSN", "AdamSNSM", "GaLore", *BLOCK_METHODS)


@pytest.mark.parametrize(
    "name",
    [
        *toy.some(toy.CLASSES, *ONE_OF_EACH_STATE),
        *("Frugal-columns", "Frugal-coordinates"),
        *toy.some(["GaLore-tucker", "BAdam-ratio", "BAdam-always"]),
    ],
)
def test_save_on_three_ranks_and_load_on_two_or_one(ranks, tmp_path, name):
    prepare = name in (*BLOCK_METHODS, "BAdam-always")
    ranks(3).run(scenarios.save, name, tmp_path, steps=3)
    ranks(2).run(scenarios.load_and_go_on, name, tmp_path, steps=3, prepare=prepare)
    scenarios.load_and_go_on(name, tmp_path, steps=3, prepare=prepare)


@pytest.mark.parametrize("name", ["LeanAdamW", "BAdam"])
def test_save_under_tensor_parallelism_and_load_without(ranks, tmp_path, name):
    ranks(4).run(scenarios.save, name, tmp_path, steps=3, layout="tp")
    scenarios.load_and_go_on(name, tmp_path, steps=3, prepare=True)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("steps", [0, 2, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [("LeanAdamW", {}), ("Frugal", {}), *((name, {"freeze_inactive": True}) for name in ("BAdam", "BAdam-always"))],
)
def test_before_at_and_after_a_change_of_subspace(tmp_path, name, options, steps, flatten):
    scenarios.save(name, tmp_path, steps, layout=None, flatten=flatten, **options)
    scenarios.load_and_go_on(name, tmp_path, steps, prepare=True, flatten=flatten, **options)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("name", BLOCK_METHODS)
def test_the_stock_path_loads_another_window(tmp_path, name, flatten):
    scenarios.save(name, tmp_path, steps=3, layout=None, flatten=flatten)
    scenarios.load_and_go_on(name, tmp_path, steps=3, prepare=False, flatten=flatten)


def test_the_stock_path_names_the_remedy_for_another_frozen_window(tmp_path):
    scenarios.save("BAdam", tmp_path, steps=3, layout=None, freeze_inactive=True)
    with pytest.raises(ValueError, match=r"frugal_opt\.unfreeze"):
        scenarios.load_and_go_on("BAdam", tmp_path, steps=3, prepare=False, freeze_inactive=True)


def test_a_rank_reads_only_its_shard_of_a_blocks_moments(ranks, tmp_path):
    scenarios.save("BAdam", tmp_path, steps=3, layout=None)
    ranks(2).run(backward_scenarios.a_block_is_read_in_shards, tmp_path)


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("name", toy.some(["LeanAdamW", "LeanMuon", *BLOCK_METHODS], "LeanAdamW", *BLOCK_METHODS))
def test_full_state_dict(ranks, name, broadcast):
    ranks(3).run(scenarios.full_state_dict_round_trip, name, broadcast)


def test_frozen_blocks_resume_with_the_same_rounding_noise(tmp_path):
    options = {"dtype": torch.bfloat16, "freeze_inactive": True}
    scenarios.save("BAdam", tmp_path, steps=3, layout=None, **options)
    scenarios.load_and_go_on("BAdam", tmp_path, steps=3, prepare=True, **options)


@pytest.mark.parametrize("name", ["LeanAdamW", "BAdam"])
def test_a_prepared_load_makes_no_gradients(tmp_path, name):
    scenarios.save(name, tmp_path, steps=1, layout=None)
    model = toy.Model()
    optimizer = toy.build(name, model)
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("torch took a step to make the state"))
    frugal_opt.prepare_load(optimizer, tmp_path)
    assert get_state_dict(model, optimizer)[1]["state"].keys() == dict(model.named_parameters()).keys()


def test_configure_trainer_prepares_a_sharded_load(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    scenarios.save("BAdam", tmp_path / "optimizer_0", steps=3, layout=None)
    trainer = transformers.Trainer(toy.Model(), transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True))
    states = []

    def load(self, checkpoint):
        states.append(len(self.optimizer.state))

    monkeypatch.setattr(transformers.Trainer, "_load_optimizer_and_scheduler", load)
    frugal_opt.configure_trainer(trainer, frugal_opt.BAdam)
    trainer.optimizer = toy.build("BAdam", trainer.model)
    trainer._load_optimizer_and_scheduler(str(tmp_path))
    assert states == [len(list(trainer.model.parameters()))]
