"""Pre-training deletes only what it wrote and has replaced. test_finetune.py holds the same for fine-tuning."""

import json
import shutil

import pytest
from recipe_helpers import assert_same_run, contents

from common import storage
from pretrain_llama import main

pytestmark = pytest.mark.usefixtures("no_plots")


def resume(folder, *more):
    return main(["--resume", "--out", str(folder), *more])


def test_copies_and_notes_outlive_the_checkpoints_around_them(micro, unbroken, stop, tmp_path):
    stop(micro | {"out": tmp_path}, 4)
    own = tmp_path / "checkpoints" / "step-00000004"
    for name in ("step-00000004.bak", "step-best", "step-00000002"):
        shutil.copytree(own, own.with_name(name))
    expected = {name: data for name, data in contents(own.parent).items() if not name.startswith(f"{own.name}/")}
    (own / "notes.txt").write_bytes(b"mine")
    assert resume(tmp_path, "--checkpoint-every", "2") == 0
    left = {name: data for name, data in contents(own.parent).items() if not name.startswith("step-00000009/")}
    assert left == expected | {"step-00000004/notes.txt": b"mine"}
    assert_same_run(tmp_path, unbroken("AdamW"))


def test_a_linked_checkpoint_is_resumed_and_left_alone(micro, stop, tmp_path):
    stop(micro | {"out": tmp_path / "run"}, 4)
    link = tmp_path / "run" / "checkpoints" / "step-00000004"
    link.symlink_to(link.rename(tmp_path / "backup"))
    before = contents(tmp_path / "backup")
    assert resume(tmp_path / "run") == 0
    assert contents(tmp_path / "backup") == before


@pytest.mark.parametrize("damage", ["__0_0.distcp", ".metadata", "progress.json", "no fields", "renamed"])
def test_an_incomplete_checkpoint_is_named_and_kept(micro, stop, tmp_path, capsys, damage):
    stop(micro | {"out": tmp_path}, 2)
    folder = tmp_path / "checkpoints" / "step-00000002"
    if damage == "no fields":
        (folder / "progress.json").write_text(json.dumps({"format_version": 1}))
    elif damage == "renamed":
        folder = folder.rename(folder.with_name("step-00000005"))
    else:
        (folder / damage).unlink()
    before = contents(tmp_path)
    assert resume(tmp_path) == 2
    assert f"Cannot read the checkpoint {folder}" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_folder_in_the_way_of_a_result_is_kept(tmp_path, capsys):
    for text in ("first", "second", "third"):
        with storage.atomic(tmp_path / "model") as partial:
            partial.mkdir()
            (partial / "file").write_text(text)
    assert contents(tmp_path) == {"model.kept-1/file": b"first", "model.kept-2/file": b"second", "model/file": b"third"}
    assert "kept as model.kept-2" in capsys.readouterr().out
