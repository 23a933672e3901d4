import importlib
import json
from dataclasses import fields

import pytest
from recipe_helpers import SCRIPT, flags, json_lines, sentences

from common.flags import flag, parse_flags
from common.optimizer_spec import parse_options
from common.run_folder import RunFolder
from pretrain_llama import main
from pretraining.loop import lr_factor
from pretraining.optimizers import resolve_options, settings_of
from pretraining.settings import Settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rank=8,lr=3e-3,projection=power", {"rank": 8, "lr": 0.003, "projection": "power"}),
        ("betas=0.9,0.95,head-momentum=true", {"betas": (0.9, 0.95), "head_momentum": True}),
        ("betas=(0.9, 0.95), rank=None", {"betas": (0.9, 0.95), "rank": None}),
        ("blocks=model.layers.0,lm_head", {"blocks": ["model.layers.0", "lm_head"]}),
        ("blocks=[lm_head]", {"blocks": ["lm_head"]}),
        ("blocks=[['a','b'],['c']]", {"blocks": [["a", "b"], ["c"]]}),
        ("blocks=[[a.b, a.c],[d]]", {"blocks": [["a.b", "a.c"], ["d"]]}),
    ],
)
def test_option_values(text, expected):
    assert parse_options(text) == expected


def test_an_optimizers_own_options_win():
    arguments = [
        "--optimizer",
        "adamw",
        "AdamSN:lr=0.5,eps=1",
        "--lr",
        "0.1",
        "--option",
        "eps=2",
        "--backend",
        "triton",
        "--seed",
        "3",
    ]
    settings = Settings(**parse_flags(Settings, arguments, None))
    assert [resolve_options(spec, settings) for spec in settings.optimizer] == [
        ("AdamW", {"lr": 0.1, "weight_decay": 0, "eps": 2}),
        ("AdamSN", {"lr": 0.5, "weight_decay": 0, "eps": 1, "backend": "triton", "seed": 3}),
    ]


def test_one_optimizer_can_leave_out_the_micro_steps_of_the_others():
    own = settings_of("LeanAdamW:step_in_backward=false", Settings(micro_steps=True))
    assert not own.step_in_backward and not own.micro_steps


def test_the_schedule_warms_up_then_decays_to_a_tenth():
    factors = [lr_factor(step, Settings(steps=100)) for step in (1, 10, 55, 100)]
    assert factors == pytest.approx([0.1, 1, 0.55, 0.1])
    assert lr_factor(4, Settings(steps=4, warmup_ratio=1)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": ("AdamW", "Lean")}, "--optimizer Lean is unknown. Choose from AdamW, "),
        ({"optimizer": ("AdamW", "adamw")}, "twice"),
        ({"optimizer": ("AdamW", "AdamSNSM:rnak=2")}, "rnak"),
        ({"optimizer": ("AdamW", "AdamSNSM:projection=magic")}, "magic"),
        ({"optimizer": ("AdamSNSM", "AdamW"), "option": "rank=2"}, "NAME:KEY=VALUE"),
        ({"optimizer": "AdamW:betas=0.9"}, "betas=0.9"),
        ({"optimizer": "AdamSNSM", "backend": "cobol"}, "cobol"),
        ({"optimizer": "LeanAdamW:backward_clip=tensor"}, "--backward-clip needs --step-in-backward"),
        ({"option": "rank"}, "KEY=VALUE"),
        ({"optimizer": "AdamW:lr=1e999"}, "infinite number"),
        ({"data": "x" * 300}, "File name too long"),
        ({"steps": 0}, "--steps must be above 0, not 0"),
        ({"lr": "nan"}, "--lr must be above 0"),
        ({"grad_accumulation": 5}, "cannot exceed --batch-size 4"),
        ({"grad_accumulation": 8}, "For passes of 4, give --batch-size 32."),
        ({"learning_rate": 0.1}, "--learning-rate 0.1 (did you mean --lr?)"),
        ({"gradient_accumulation_steps": 2}, "(did you mean --grad-accumulation?)"),
        ({"colour": "red"}, "unrecognized arguments: --colour red. See --help."),
        ({"vocab_size": 100}, "needs 257"),
        ({"model": "llama-3b"}, "not a preset"),
        ({"device": "cuda:99"}, "--device cuda:99 is not available"),
        ({"data": "/no/such"}, "no such file"),
        ({"data": SCRIPT}, "cannot tell the format"),
        ({"data_config": "en"}, "--data-config"),
        ({"tokenizer": "/no/such"}, "--tokenizer /no/such: no such folder"),
        ({"cache_dir": SCRIPT / "cache"}, "is not a folder"),
        ({"out": SCRIPT}, "is not a folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(micro, tmp_path, capsys, change, message):
    assert main(flags(micro | {"out": tmp_path / "run", "cache_dir": tmp_path / "cache"} | change)) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "Too little text"),
        (json_lines(["a", "b", "c"]), "one step needs 65"),
        (json_lines([" ".join(sentences(50))]), "to validate on"),
        (json_lines(sentences(50)) + json_lines(["x"], "body"), "line 51 has no field 'text'"),
    ],
    ids=range(4),
)
def test_unusable_text_leaves_no_run_folder(micro, tmp_path, capsys, content, message):
    (tmp_path / "my data.jsonl").write_text(content)
    assert main(flags(micro | {"out": tmp_path / "run", "data": tmp_path / "my data.jsonl"})) == 2
    error = capsys.readouterr().err
    assert message in error and "my data.jsonl" in error
    assert not (tmp_path / "run").exists()


def test_a_model_that_is_not_a_llama_is_refused(micro, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert main(flags(micro | {"out": tmp_path / "run", "model": tmp_path})) == 2
    assert "is a gpt2 model" in capsys.readouterr().err


def test_a_new_run_overwrites_nothing(micro, unbroken, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, message in ((unbroken("AdamW"), "Add --resume"), (tmp_path, "is not empty")):
        before = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
        assert main(flags(micro | {"out": folder})) == 2
        assert message in capsys.readouterr().err
        assert {path: path.stat().st_mtime_ns for path in folder.rglob("*")} == before


def test_runs_without_out_get_a_folder_each(micro, tmp_path, monkeypatch, no_plots):
    monkeypatch.chdir(tmp_path)
    assert [main(flags(micro | {"steps": 1})) for _ in range(2)] == [0, 0]
    assert len(list(tmp_path.glob("runs/*/summary.json"))) == 2


def test_a_folder_in_use_is_refused(micro, stop, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("common.run_folder._LOCK_WAIT_SECONDS", 0)
    stop(micro | {"out": tmp_path}, 1)
    with RunFolder(tmp_path).locked():
        assert main(["--resume", "--out", str(tmp_path)]) == 2
    assert "Another process" in capsys.readouterr().err


@pytest.mark.parametrize(("recipe", "page"), [("pretrain_llama", "pretraining"), ("finetune", "finetuning")])
def test_help_and_the_manual_name_every_flag(capsys, recipe, page):
    script = importlib.import_module(recipe)
    with pytest.raises(SystemExit, match="0"):
        script.main(["--help"])
    usage, manual = capsys.readouterr().out, (SCRIPT.parents[1] / "docs" / f"{page}.md").read_text()
    for setting in fields(script.Settings):
        assert flag(setting.name) in usage and f"`{flag(setting.name)}" in manual
