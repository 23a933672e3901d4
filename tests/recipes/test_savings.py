import pytest
import torch
import transformers
from recipe_helpers import LEAN, MICRO_LLAMA, assert_same_run, flags, metrics, strict_json

from pretrain_llama import main, pretrain
from pretraining.loop import Loop
from pretraining.model import build_skeleton, materialise
from pretraining.optimizers import build_optimizer, resolve_options, savings_notes, settings_of
from pretraining.settings import Settings
from pretraining.summary import format_table

pytestmark = pytest.mark.usefixtures("no_plots")


def first_weights(dtype="float32", seed=0, **config):
    model = build_skeleton(MICRO_LLAMA | config, dtype)
    materialise(model, seed, torch.device("cpu"))
    return model


def test_first_weights_are_distributed_as_transformers_makes_them():
    ours = first_weights(attention_bias=True, initializer_range=0.1, tie_word_embeddings=True)
    theirs = transformers.LlamaForCausalLM(ours.config)
    for (name, param), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert (param.mean().item(), param.std().item()) == pytest.approx(
            (other.mean().item(), other.std().item()), abs=0.02
        ), name
    rows = torch.cat([param for param in ours.parameters() if param.shape[1:] == (32,)])
    assert len(rows.unique(dim=0)) == len(rows)
    assert not torch.equal(first_weights(seed=1).lm_head.weight, first_weights().lm_head.weight)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_are_the_float32_ones_rounded_and_the_rotary_buffers_are_not(dtype):
    short, full = first_weights(dtype), first_weights()
    for ours, theirs in zip(short.parameters(), full.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs.to(getattr(torch, dtype)), rtol=0, atol=0)
    expected = transformers.LlamaForCausalLM(full.config).buffers()
    torch.testing.assert_close(list(short.buffers()), list(expected), rtol=0, atol=0)


def test_each_flag_goes_where_it_applies_and_the_rest_is_said():
    specs = ("AdamW", "LeanAdamW:step_in_backward=false,rounding=nearest", "BAdam")
    flags = {"rounding": "kahan", "state_dtype": "float32", "step_in_backward": True, "freeze_inactive": True}
    settings = Settings(specs, weights_dtype="bfloat16", **flags)
    adamw, lean, badam = (resolve_options(spec, settings)[1] for spec in specs)
    assert adamw.keys() == {"lr", "weight_decay"}
    assert (lean["rounding"], lean["state_dtype"], "freeze_inactive" in lean) == ("nearest", "float32", False)
    assert (badam["rounding"], badam["freeze_inactive"]) == ("kahan", True)
    assert [settings_of(spec, settings).step_in_backward for spec in specs] == [False, False, True]
    left_out, rounds = savings_notes("AdamW", settings)
    assert "--step-in-backward, --rounding kahan, --state-dtype float32, --freeze-inactive" in left_out
    assert "to nearest" in rounds and savings_notes("BAdam", settings) == []
    assert "--weights-dtype float16" in savings_notes("AdamW", Settings(weights_dtype="float16"))[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state_dtype": "8bit"}, "--state-dtype 8bit is only for frugal_opt's"),
        ({"weights_dtype": "float16"}, "--weights-dtype float16 is only for"),
        ({"optimizer": ("AdamW", LEAN), "master_weights": True}, "only for BAdam"),
        ({"optimizer": "AdamW:step_in_backward=true"}, "cannot apply to AdamW"),
        ({"optimizer": "AdamW:embedding_lr_scale=-1"}, "embedding_lr_scale must be"),
        ({"optimizer": "LeanAdamW:weights_dtype=int4"}, "must be one of float32"),
        ({"optimizer": "LeanAdamW:step_in_backward=no"}, "true or false"),
        ({"weights_dtype": "bfloat16", "mixed_precision": "float16"}, "Leave one of them out"),
        ({"optimizer": LEAN, "backward_clip": "tensor"}, "needs --step-in-backward"),
    ],
)
def test_a_saving_that_cannot_work_is_refused(micro, tmp_path, capsys, change, message):
    assert main(flags(micro | {"out": tmp_path / "run"} | change)) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tied", [False, True])
def test_adamw_gives_embedding_and_head_a_multiple_of_the_rate(tied):
    model = build_skeleton(MICRO_LLAMA | {"tie_word_embeddings": tied})
    groups = build_optimizer("AdamW:embedding_lr_scale=4", Settings(lr=0.5), model).param_groups
    rates = {name: group["lr"] for group in groups for name in group["param_names"]}
    assert rates == {name: 2 if "embed" in name or "head" in name else 0.5 for name, _ in model.named_parameters()}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_stepping_in_backward_takes_the_same_steps_and_logs_the_true_norm(
    micro, tmp_path, memory_page, accumulation, bucket_bytes
):
    bucket_bytes(1024)
    settings = micro | {"optimizer": LEAN, "clip": 0, "steps": 3, "grad_accumulation": accumulation}
    pretrain(tmp_path / "usual", **settings)
    (summary,) = pretrain(tmp_path / "early", **settings, step_in_backward=True)
    assert len({(tmp_path / name / "model/model.safetensors").read_bytes() for name in ("usual", "early")}) == 1
    for ours, theirs in zip(metrics(tmp_path / "early"), metrics(tmp_path / "usual"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-6)
    usual, early = (strict_json((tmp_path / name / "memory.json").read_text()) for name in ("usual", "early"))
    assert (early["largest"]["gradients"] < usual["largest"]["gradients"] / 2) == (accumulation == 1)
    assert ("saves little" in format_table([summary])) == (accumulation > 1)


def test_micro_steps_hold_no_gradients_between_passes(micro, tmp_path, memory_page, bucket_bytes):
    bucket_bytes(1024)
    (summary,) = pretrain(tmp_path, **micro | {"optimizer": LEAN, "grad_accumulation": 2}, micro_steps=True)
    largest = strict_json((tmp_path / "memory.json").read_text())["largest"]
    assert 0 < largest["gradients"] < largest["weights"] / 2
    assert "saves little" not in format_table([summary])


def test_an_optimizer_that_cannot_take_micro_steps_is_refused_before_the_run_begins(micro, tmp_path, capsys):
    own = {"optimizer": "Frugal:stateful=lion", "grad_accumulation": 2, "micro_steps": True, "out": tmp_path / "run"}
    assert main(flags(micro | own)) == 2
    assert "cannot take a step in micro-batches" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_kind_of_clipping_reaches_the_optimizer(micro, tmp_path):
    settings = micro | {"optimizer": LEAN, "clip": 0.1, "steps": 3, "step_in_backward": True}
    for kind in ("global", "tensor"):
        pretrain(tmp_path / kind, **settings, backward_clip=kind)
    by_global, by_tensor = metrics(tmp_path / "global"), metrics(tmp_path / "tensor")
    assert by_global[:2] == by_tensor[:2] and by_global[2] == pytest.approx(by_tensor[2])
    assert by_global[3]["loss"] != by_tensor[3]["loss"]
    assert by_global[1]["grad_norm"] > 0.1


@pytest.mark.parametrize(
    "changes",
    [
        {"weights_dtype": "bfloat16", "step_in_backward": True},
        {"weights_dtype": "float16", "rounding": "kahan"},
        {"weights_dtype": "float16", "rounding": "kahan", "step_in_backward": True},
        {
            "weights_dtype": "bfloat16",
            "optimizer": "BAdam:update_gap=2",
            "freeze_inactive": True,
            "master_weights": True,
        },
        {"optimizer": "BAdam:update_gap=2,on_refresh=keep", "freeze_inactive": True, "step_in_backward": True},
        pytest.param({"optimizer": "AdamSN", "state_dtype": "8bit"}, marks=pytest.mark.slow),
        pytest.param({"optimizer": "AdamW", "weights_dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_with_savings_learns_and_resumes_bit_for_bit(micro, stop, tmp_path, changes):
    settings = micro | {"optimizer": LEAN} | changes
    (summary,) = pretrain(tmp_path / "whole", **settings)
    assert summary["validation_perplexity"] < 0.8 * summary["initial_perplexity"]
    stop(settings | {"out": tmp_path / "run"}, 5)
    assert main(["--resume", "--out", str(tmp_path / "run")]) == 0
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    config = strict_json((tmp_path / "run/model/config.json").read_text())
    assert config["dtype"] == changes.get("weights_dtype", "float32")


def test_the_memory_page_has_a_refresh_and_no_step_of_the_run_is_profiled(micro, tmp_path, memory_page, monkeypatch):
    profiled, step = [], Loop.training_step
    watch = lambda *arguments: profiled.append(torch.autograd._profiler_enabled()) or step(*arguments)  # noqa: E731
    monkeypatch.setattr(Loop, "training_step", watch)
    (summary,) = pretrain(tmp_path, **micro | {"optimizer": "LeanAdamW:rank=2", "steps": 3})
    assert profiled == [False] * 3 + [True] * 2 and summary["steps"] == metrics(tmp_path)[-1]["step"] == 3
    report = strict_json((tmp_path / "memory.json").read_text())
    assert [step["label"] for step in report["steps"]][:2] == ["", "refresh"]
    assert report["largest"]["gradients"] == 4 * summary["parameters"]
    assert "LeanAdamW:rank=2" in (tmp_path / "memory.html").read_text()
