import json
import math
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import transformers
from recipe_helpers import MICRO_LLAMA, assert_same_run, contents, flags, metrics, strict_json

import frugal_opt
from common.memory import PeakMemory
from common.optimizer_spec import optimizer_classes
from common.run_folder import RunFolder
from corpus.batches import validation_batches
from corpus.token_cache import Corpus
from frugal_opt.backends import OLDEST_TRITON
from pretrain_llama import main, pretrain
from pretraining.loop import Loop
from pretraining.model import build_skeleton, materialise
from pretraining.settings import Settings

pytestmark = pytest.mark.usefixtures("no_plots")


def test_the_summary_and_the_log(unbroken):
    folder = unbroken("AdamW")
    summary, log = strict_json((folder / "summary.json").read_text()), metrics(folder)
    assert summary["initial_perplexity"] == pytest.approx(300, rel=0.1)
    assert summary["validation_perplexity"] == log[-1]["validation_perplexity"] < 0.6 * summary["initial_perplexity"]
    assert summary["optimizer_state_bytes"] == 8 * summary["parameters"] + 4 * 21  # and a step count a tensor
    assert summary["tokens_per_second"] == pytest.approx(9 * 64 / summary["training_seconds"])
    assert [row["step"] for row in log] == list(range(10))
    assert [row["step"] for row in log if "validation_loss" in row] == [0, 4, 8, 9]
    assert (log[1]["lr"], log[-1]["lr"]) == pytest.approx((0.01, 0.001))
    stored = strict_json((folder / "settings.json").read_text())
    assert (stored["settings"]["vocab_size"], stored["versions"]["torch"]) == (300, version("torch"))


def test_the_exported_model_has_the_reported_perplexity(unbroken):
    run = RunFolder(unbroken("AdamW"))
    stored = strict_json((run.path / "settings.json").read_text())
    entry = Path(stored["settings"]["cache_dir"], stored["tokens"]["cache_entry"])
    model = transformers.AutoModelForCausalLM.from_pretrained(run.path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    (windows,) = validation_batches(Corpus.load(entry), 64, 4, 16)
    loss = model(windows, labels=windows).loss.item()
    assert math.exp(loss) == pytest.approx(run.read_summary()["validation_perplexity"], rel=1e-5)
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id
    assert model.generate(**tokenizer("The cat", return_tensors="pt"), max_new_tokens=2, min_new_tokens=2).shape[1] > 2


# The recipe treats these as it does AdamSN, AdamSNSM or GaLore.
REPEATS = ("AdaGradSN", "RMSPropSN", "AdaGradSNSM", "SGDSM")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in REPEATS)) for name in optimizer_classes()]
)
def test_every_optimizer_trains(micro, tmp_path, memory_page, name):
    (summary,) = pretrain(tmp_path, **micro | {"optimizer": (name,), "steps": 4})
    assert summary["status"] == "finished"
    assert summary["validation_perplexity"] < summary["initial_perplexity"]


def test_a_block_method_reports_its_largest_state(micro, tmp_path, monkeypatch):
    seen, state_bytes = [], frugal_opt.state_bytes
    monkeypatch.setattr(frugal_opt, "state_bytes", lambda optimizer: seen.append(state_bytes(optimizer)) or seen[-1])
    (summary,) = pretrain(tmp_path, **micro | {"optimizer": ("BAdam:update_gap=2",), "steps": 5})
    assert summary["optimizer_state_bytes"] == max(seen) > seen[-1]


def test_the_triton_backend_matches_the_torch_backend(micro, tmp_path):
    pytest.importorskip("triton", minversion=OLDEST_TRITON)
    settings = micro | {"optimizer": ("AdamSNSM",), "steps": 2, "device": None}
    (ours,), (reference,) = (pretrain(tmp_path / name, **settings, backend=name) for name in ("triton", "torch"))
    assert ours["options"]["backend"] == "triton"
    assert ours["validation_loss"] == pytest.approx(reference["validation_loss"], rel=1e-4)


def step_once(**changes):
    """The loss, the reported norm, and the gradient as the optimizer saw it."""
    settings = Settings(batch_size=5, **changes)
    model = build_skeleton(MICRO_LLAMA | {"attention_dropout": 0.0})
    materialise(model, 0, torch.device("cpu"))
    torch.manual_seed(0)
    optimizer, seen = torch.optim.SGD(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: seen.extend(p.grad.flatten() for p in model.parameters()))
    loop = Loop(model, [optimizer], settings, torch.device("cpu"))
    loop.scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=settings.mixed_precision == "float16")
    loss, norm = loop.training_step(torch.randint(300, (5, 9)))
    return loss, norm, torch.cat(seen)


def test_accumulation_gives_the_whole_batchs_gradient_even_with_an_uneven_split():
    torch.testing.assert_close(step_once(grad_accumulation=3), step_once(), rtol=1e-5, atol=1e-7)


def test_clipping_scales_the_gradient_and_reports_the_true_norm():
    (_, norm, clipped), (_, _, whole) = step_once(clip=0.01), step_once(clip=0)
    assert norm == pytest.approx(whole.norm().item(), rel=1e-4)
    torch.testing.assert_close(clipped * norm / 0.01, whole)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_close_to_float32_and_not_equal(precision):
    mixed, full = step_once(mixed_precision=precision)[2], step_once()[2]
    assert 0 < (mixed - full).norm() / full.norm() < 0.02


def test_activation_checkpointing_recomputes_and_changes_nothing(micro, unbroken, tmp_path, monkeypatch):
    expected, calls = unbroken("AdamW"), []
    attention = transformers.models.llama.modeling_llama.LlamaAttention
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda self, **k: calls.append(self.training) or forward(self, **k))
    pretrain(tmp_path, **micro, activation_checkpointing=True)
    assert sum(calls) == 2 * 2 * 9  # twice, in two layers, at nine steps
    assert_same_run(tmp_path, expected)


def test_a_named_tokenizer_sets_the_vocabulary(micro, tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "byt5")
    pretrain(tmp_path / "run", **micro | {"steps": 1}, tokenizer=tmp_path / "byt5")
    config = json.loads((tmp_path / "run" / "model" / "config.json").read_text())
    assert (config["vocab_size"], config["eos_token_id"]) == (384, 1)


def test_a_config_gives_only_the_shape(micro, unbroken, tmp_path):
    habits = {"return_dict": False, "output_attentions": True, "auto_map": {"AutoModel": "theirs.Model"}}
    habits["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    (tmp_path / "config.json").write_text(json.dumps(MICRO_LLAMA | habits))
    pretrain(tmp_path / "run", **micro | {"model": tmp_path / "config.json"})
    assert contents(tmp_path / "run" / "model") == contents(unbroken("AdamW") / "model")


@pytest.mark.parametrize(("lr", "reason"), [(1e30, "not finite at step"), (30, "above twice")])
def test_a_diverged_run_says_so_in_valid_json(micro, tmp_path, capsys, memory_page, lr, reason):
    assert main(flags(micro | {"lr": lr, "out": tmp_path})) == 1
    summary = strict_json((tmp_path / "summary.json").read_text())
    assert summary["status"] == "diverged" and reason in summary["reason"]
    assert metrics(tmp_path)[-1]["step"] == summary["steps"]
    assert "AdamW diverged" in capsys.readouterr().out
    assert not (tmp_path / "model").exists()


@pytest.mark.skipif("sys.platform != 'linux'")
def test_peak_memory_counts_a_freed_tensor_and_nothing_before_the_reset():
    memory = PeakMemory(torch.device("cpu"))
    torch.ones(150_000_000, dtype=torch.uint8)
    memory.reset()
    torch.ones(60_000_000, dtype=torch.uint8)
    assert memory.read() == pytest.approx(60e6, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["no", "bfloat16", "float16"])
def test_training_on_a_gpu(micro, tmp_path, precision):
    settings = micro | {"optimizer": ("AdamW", "LeanAdamW"), "device": "cuda", "mixed_precision": precision}
    for summary in pretrain(tmp_path, **settings):
        assert summary["validation_perplexity"] < summary["initial_perplexity"]
        assert summary["peak_memory_bytes"] > 8 * summary["parameters"] + summary["optimizer_state_bytes"]
