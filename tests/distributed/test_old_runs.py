"""torch.distributed.checkpoint loads what has another rule, or other roles, than the optimizer that it is given."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from core.support import assert_same, new_model, snapshot, train
from distributed import old_runs
from torch.distributed.checkpoint import CheckpointException

import frugal_opt


@pytest.mark.parametrize("form", ["nested", "flattened"])
@pytest.mark.parametrize(
    ("size", "prepare"), [(1, False), (1, True), (3, False), pytest.param(3, True, marks=pytest.mark.slow)]
)
def test_a_folder_of_version_1_goes_on(ranks, tmp_path, size, form, prepare):
    dcp.save({"optimizer": old_runs.sample(form)}, checkpoint_id=tmp_path / "old")
    if size == 1:
        old_runs.a_folder_goes_on(tmp_path, form, prepare)
    else:
        ranks(size).run(old_runs.a_folder_goes_on, tmp_path, form, prepare)


@pytest.mark.parametrize(("form", "broadcast"), [("nested", False), ("nested", True), ("flattened", False)])
def test_a_full_state_dict_of_version_1_goes_on(ranks, form, broadcast):
    old_runs.a_full_state_dict_goes_on(form, broadcast=False)
    ranks(3).run(old_runs.a_full_state_dict_goes_on, form, broadcast)


@pytest.mark.parametrize(
    "options",
    [{"side": "short", "column_guard": False}, {"role": "dense"}, {"rank": 3, "state_dtype": "bfloat16"}],
    ids=str,
)
def test_the_folder_decides_the_keys_shapes_and_dtypes(tmp_path, options):
    saver, loader = train(frugal_opt.LeanAdamW(new_model(), **options), 2), train(frugal_opt.LeanAdamW(new_model()), 1)
    dcp.save({"optimizer": saver}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": loader}, checkpoint_id=tmp_path)
    assert_same(loader.state_dict(), saver.state_dict())


@pytest.mark.parametrize(("saved", "own"), [({"has_head": False}, {}), ({}, {"has_head": False})], ids=str)
def test_the_folder_decides_whether_the_embedding_has_the_tied_rule(tmp_path, saved, own):
    saver, loader = (
        train(frugal_opt.LeanAdamW([{"params": new_model().named_parameters(), **note}]), steps)
        for note, steps in ((saved, 2), (own, 1))
    )
    dcp.save({"optimizer": saver}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": loader}, checkpoint_id=tmp_path)
    assert_same(loader.state_dict()["state"], saver.state_dict()["state"])
    assert train(loader, 3, 2).param_groups[0]["has_head"] == saved.get("has_head", True)


def test_a_folder_that_lacks_the_guards_state_is_refused(tmp_path):
    saved = snapshot(train(frugal_opt.LeanAdamW(new_model()), 2))
    del saved["state"][1]["column_sq"]
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"layers\.0\.0\.weight.*column_sq"):
        dcp.load({"optimizer": train(frugal_opt.LeanAdamW(new_model()), 1)}, checkpoint_id=tmp_path)


def test_another_optimizers_load_is_as_strict_as_ever(tmp_path):
    def both(**options):
        adamw = torch.optim.AdamW(new_model().parameters(), **options)
        return {"ours": train(frugal_opt.LeanAdamW(new_model()), 1), "theirs": train(adamw, 1)}

    dcp.save(both(), checkpoint_id=tmp_path)
    with pytest.raises(CheckpointException, match=r"Missing key.*theirs.*max_exp_avg_sq"):
        dcp.load(both(amsgrad=True), checkpoint_id=tmp_path)
