import json
import re
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
import tokenizers
import torch
import transformers
from chat_helpers import write_rows
from rank_helpers import on_ranks
from recipe_helpers import MICRO_LLAMA, contents, flags, metrics, sentences, signal_after

from common.errors import InputError
from common.flags import presets
from common.plots import plot_loss
from corpus.sources import open_source
from corpus.tokenization import train_bpe
from finetune import finetune, main
from finetuning.settings import Settings
from finetuning.text_data import open_text_task

pytestmark = [pytest.mark.filterwarnings("ignore:fan_in_fan_out"), pytest.mark.usefixtures("no_plots", "no_estimate")]

STORED_RUN = Path(__file__).parent / "format_1" / "finetune"


def labelled(count, seed):
    return [{"text": text, "label": "cat" if "cat" in text else "other"} for text in sentences(count, seed)]


@pytest.fixture(scope="module")
def files(micro, tmp_path_factory):
    """A LLaMA and a BERT that stand for pretrained models, and a task that a few steps can learn."""
    folder = tmp_path_factory.mktemp("pretrained")
    tokenizer = train_bpe(open_source(micro["data"], None, "text"), MICRO_LLAMA["vocab_size"])
    torch.manual_seed(0)
    for name, cls in {"llama": transformers.LlamaForCausalLM, "bert": transformers.BertForMaskedLM}.items():
        cls(cls.config_class(**MICRO_LLAMA, max_position_embeddings=64)).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    (folder / "data").mkdir()
    for name, rows in {"train": labelled(96, 0), "dev": labelled(32, 1)}.items():
        (folder / "data" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def classifying(files):
    settings = {"model": str(files / "bert"), "data": str(files / "data"), "device": "cpu"}
    return settings | {"eval_every": 0, "lr": 3e-3, "batch_size": 16, "epochs": 6}


@pytest.fixture
def modelling(files, micro):
    settings = {key: micro[key] for key in ("data", "cache_dir", "seq_len", "eval_tokens", "device")}
    settings["eval_every"] = 0
    return settings | {"task": "causal-lm", "model": str(files / "llama"), "lr": 5e-3, "steps": 8, "batch_size": 4}


def weights(folder):
    return (folder / "model" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "own",
    [
        {"optimizer": "LeanAdamW"},
        {"optimizer": "LeanMuon"},
        {"optimizer": "AdamW:betas=0.9,0.95", "grad_accumulation": 2},
        {"optimizer": "AdamW", "lora_rank": 4, "lr": 1e-2},
    ],
    ids=str,
)
def test_a_classifier_learns_and_its_saved_model_gives_the_score(classifying, tmp_path, own):
    summary = finetune(tmp_path, **classifying | own)
    assert summary["validation"]["loss"] < 0.8 * summary["initial_validation"]["loss"]
    assert summary["validation"]["accuracy"] > 0.9
    rows = labelled(32, 1)
    answers = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")(
        [row["text"] for row in rows]
    )
    right = sum(answer["label"] == row["label"] for answer, row in zip(answers, rows, strict=True))
    assert right / len(rows) == summary["validation"]["accuracy"]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_classifiers_step_is_the_same_in_any_number_of_passes(classifying, tmp_path, task):
    model = shutil.copytree(classifying["model"], tmp_path / "bert")
    config = transformers.AutoConfig.from_pretrained(model, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    config.save_pretrained(model)
    rows = [{"text": text, "label": -100 * (at % 2)} for at, text in enumerate(sentences(11))]
    settings = classifying | {"model": model, "task": task, "data": write_rows(tmp_path / "a.jsonl", rows), "steps": 1}
    for passes in (1, 4):  # the last pass is short
        assert main(flags(settings | {"grad_accumulation": passes, "out": tmp_path / str(passes)})) == 0
    for name in ("loss", "grad_norm"):
        assert metrics(tmp_path / "4")[1][name] == pytest.approx(metrics(tmp_path / "1")[1][name], rel=1e-4)


@pytest.mark.parametrize(
    "own",
    [
        *({"optimizer": name} for name in ("AdamSNSM", "GaLore:scale=1", "BAdam:update_gap=2,freeze_inactive=true")),
        {"optimizer": "AdamW", "lora_rank": 4, "activation_checkpointing": True},
        {"mixed_precision": "bfloat16"},
        {"mixed_precision": "float16"},
        {"weights_dtype": "float16"},
        {"weights_dtype": "float16", "preset": "7b-24gb"},
        *({"preset": name} for name in presets("finetune") if "cola" not in name),
    ],
    ids=str,
)
def test_a_language_model_learns(modelling, tmp_path, own):
    summary = finetune(tmp_path, **modelling | own)
    assert summary["validation"]["perplexity"] < summary["initial_validation"]["perplexity"]
    assert summary["optimizer_state_bytes"] > 0


def test_sentences_beside_a_plain_text_are_not_dropped_unasked(modelling, tmp_path):
    rows = [{"text": f"On the cat: {text}", "title": "On the cat", "url": "a.example"} for text in sentences(30)]
    rows[3]["book"], rows[7]["summary"] = "The Way We Live Now", "It sat there."
    settings = modelling | {"data": str(write_rows(tmp_path / "texts.jsonl", rows))}
    with pytest.raises(InputError, match=r"line 8 has text in 'summary'.*--ignore-fields summary"):
        open_text_task(Settings(**settings))
    assert open_text_task(Settings(**settings, ignore_fields=("summary",))).train


def test_the_7b_preset_frees_each_gradient_and_keeps_bfloat16(modelling, tmp_path, monkeypatch):
    held = []

    def note(self, args, state, control, model, **kwargs):
        held.extend(param.grad is not None for param in model.parameters())
        assert model.model.gradient_checkpointing

    monkeypatch.setattr("finetuning.watching.Watcher.on_pre_optimizer_step", note)
    finetune(tmp_path, **modelling, preset="7b-24gb")
    assert held and not any(held)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert (saved.dtype, saved.config.use_cache) == (torch.bfloat16, True)


def test_no_kernel_is_fetched_though_the_models_config_names_one(modelling, tmp_path, monkeypatch):
    model = shutil.copytree(modelling["model"], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"attn_implementation": "someone/attention"}))
    for name in ("kernelize", "lazy_import_flash_attention"):
        monkeypatch.setattr(f"transformers.modeling_utils.{name}", None, raising=False)
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert finetune(tmp_path / "run", **modelling | {"model": model, "steps": 1})["status"] == "finished"


def test_the_7b_preset_needs_a_model_and_its_switches_turn_off(modelling, tmp_path, capsys):
    assert main(["--preset", "7b-24gb", "--data", str(modelling["data"]), "--out", str(tmp_path)]) == 2
    assert "Name the pretrained model with --model" in capsys.readouterr().err
    own = {"preset": "7b-24gb", "steps": 1, "grad_accumulation": 2, "no_step_in_backward": True, "out": tmp_path}
    assert main(flags(modelling | own)) == 0


@pytest.mark.parametrize("preset", ["paper-cola-frugal", "paper-cola-frugal-0"])
def test_the_cola_presets_move_only_query_and_value_of_robertas_matrices(classifying, files, tmp_path, preset):
    pretrained = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**MICRO_LLAMA))
    pretrained.save_pretrained(tmp_path / "roberta")
    transformers.AutoTokenizer.from_pretrained(files / "llama").save_pretrained(tmp_path / "roberta")
    own = {"preset": preset, "task": "classification", "model": tmp_path / "roberta", "steps": 3}
    finetune(tmp_path / "run", **classifying | own)
    before = pretrained.roberta.state_dict()
    after = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model").roberta.state_dict()
    moved = {name.split(".")[-2] for name, old in before.items() if old.dim() == 2 and not old.equal(after[name])}
    assert moved == {"query", "value"}


@pytest.mark.parametrize(
    ("parts", "message"), [(("layer.2",), "is in no parameter's name"), (("weight", "bias"), "leaves nothing to train")]
)
def test_freezing_nothing_or_everything_is_refused(classifying, tmp_path, capsys, parts, message):
    assert main(flags(classifying | {"freeze": parts, "out": tmp_path / "run"})) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.usefixtures("estimate")
def test_the_7b_preset_classifies_too(classifying, tmp_path, capsys):
    assert finetune(tmp_path, **classifying, preset="7b-24gb", task="classification", steps=2)["status"] == "finished"
    assert re.search(r"Estimated peak of a pass: \d", capsys.readouterr().out)


@pytest.mark.parametrize("own", [{"grad_accumulation": 2}, {"step_in_backward": True}, {"lora_rank": 4}], ids=str)
def test_the_chunked_loss_trains_as_the_ordinary_one_and_no_logits_are_made(modelling, tmp_path, monkeypatch, own):
    expected = finetune(tmp_path / "ordinary", **modelling | own)
    widths, linear = [], torch.nn.Linear.forward

    def note_width(layer, hidden):
        output = linear(layer, hidden)
        if torch.is_grad_enabled() and type(output) is torch.Tensor:
            widths.append(layer.out_features)
        return output

    monkeypatch.setattr(torch.nn.Linear, "forward", note_width)
    summary = finetune(tmp_path / "chunked", **modelling | own, chunked_loss=True)
    assert summary["validation"] == pytest.approx(expected["validation"], rel=1e-4)
    assert max(widths) < MICRO_LLAMA["vocab_size"]


def test_a_model_that_cannot_be_chunked_trains_with_a_note(modelling, tmp_path, monkeypatch, capsys):
    expected = finetune(tmp_path / "plain", **modelling)
    monkeypatch.setattr("frugal_opt.interop.chunked_loss.obstacle_to_chunking", lambda model: "it is odd")
    assert finetune(tmp_path / "odd", **modelling, chunked_loss=True)["validation"] == expected["validation"]
    assert "it is odd" in capsys.readouterr().out


@pytest.mark.parametrize("switch", [{"preset": "7b-24gb"}, {"micro_steps": True}])
def test_accumulation_with_steps_in_backward_holds_no_gradients(modelling, tmp_path, monkeypatch, switch):
    held, training_step = [], transformers.Trainer.training_step

    def counting(trainer, model, *args):
        loss = training_step(trainer, model, *args)
        held.append(sum(param.grad is not None for param in model.parameters()))
        return loss

    monkeypatch.setattr(transformers.Trainer, "training_step", counting)
    assert main(flags(modelling | switch | {"steps": 2, "grad_accumulation": 2, "out": tmp_path})) == 0
    assert held == [0] * 4


@pytest.mark.skipif("os.name != 'posix'")
def test_two_ranks_step_in_backward_as_one_process_does_and_resume_bit_for_bit(modelling, tmp_path, capsys):
    model = shutil.copytree(modelling["model"], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.0}))
    settings = modelling | {"model": str(model), "steps": 4, "batch_size": 8, "grad_accumulation": 2}
    settings |= {"step_in_backward": True, "chunked_loss": True, "activation_checkpointing": True}
    commands = [
        settings | {"out": tmp_path / "whole"},
        settings | {"out": tmp_path / "stopped", "stop_after": 2},
        settings | {"out": tmp_path / "run", "stop_after": 2},
        {"out": tmp_path / "run", "resume": True},
        settings | {"out": tmp_path / "odd", "batch_size": 6},
    ]
    whole, stopped, _, resumed, odd = on_ranks(2, commands, "finetune")
    assert [codes for codes, _ in (whole, stopped, resumed, odd)] == [[0, 0], [143, 143], [0, 0], [2, 2]], whole
    assert "Validation" in whole[1][0] and "Validation" not in whole[1][1]
    assert "a multiple of 2 ranks" in odd[1][0] and odd[1][1] == ""
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")

    finetune(tmp_path / "alone", **settings)
    start, alone, ours = (
        torch.nn.utils.parameters_to_vector(transformers.AutoModelForCausalLM.from_pretrained(folder).parameters())
        for folder in (model, tmp_path / "alone/model", tmp_path / "whole/model")
    )
    assert (ours - alone).norm() < 1e-3 * (alone - start).norm()
    assert main(["--resume", "--out", str(tmp_path / "stopped")]) == 2
    assert "the run began on 2" in capsys.readouterr().err


def test_each_window_begins_as_the_tokenizer_begins_a_text(modelling, tmp_path):
    plain = open_text_task(Settings(**modelling))
    tokenizer, folder = plain.tokenizer, shutil.copytree(modelling["model"], tmp_path / "model")
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{tokenizer.bos_token} $A", special_tokens=[(tokenizer.bos_token, tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(folder)
    marked = open_text_task(Settings(**modelling | {"model": str(folder)}))
    for before, after in ((plain.train[0], marked.train[0]), (plain.validation[0], marked.validation[0])):
        assert after["input_ids"].tolist() == [tokenizer.bos_token_id, *before["input_ids"][:-1].tolist()]


@pytest.mark.parametrize(
    ("own", "length"), [({"seq_len": None}, 64), ({"seq_len": 17, "steps": 0}, 17), ({"seq_len": 17, "steps": 999}, 17)]
)
def test_the_windows_reach_the_end_of_the_text(modelling, own, length):
    task = open_text_task(Settings(**modelling | own))
    tokens = task.train.corpus.tokens("train").tolist()
    windows = [task.train[index]["input_ids"].tolist() for index in range(len(task.train))]
    assert len(tokens) % length and windows[-1] == tokens[-length:]
    assert [token for window in windows[:-1] for token in window] == tokens[: len(tokens) // length * length]


@pytest.mark.parametrize(("steps", "is_older"), [(8, False), (0, True)])
def test_a_sample_of_the_text_and_an_older_run_shuffle_only_whole_windows(modelling, steps, is_older):
    windows = open_text_task(Settings(**modelling | {"seq_len": 17, "steps": steps}), is_older).train
    assert len(windows) == windows.corpus.counts["train"] // 17


def test_a_classifiers_text_is_cut_only_when_asked(classifying, tmp_path, capsys):
    rows = [*labelled(9, 0), {"text": " ".join(sentences(20)), "label": "cat"}]
    settings = classifying | {"data": write_rows(tmp_path / "long.jsonl", rows), "out": tmp_path / "run", "steps": 1}
    assert main(flags(settings)) == 2
    assert re.search(r"line 10 has \d+ tokens, .* at most 64.*--seq-len 64", capsys.readouterr().err)
    assert main(flags(settings | {"seq_len": 64})) == 0


def test_the_best_model_is_kept_beside_the_last_and_the_log_grows_with_the_run(classifying, tmp_path, monkeypatch):
    lines = []

    def spoil(self, args, state, control, model, **kwargs):
        lines.append(len(metrics(tmp_path)))
        if state.global_step == 30:
            model.classifier.weight.data.neg_()

    monkeypatch.setattr("finetuning.watching.Watcher.on_optimizer_step", spoil)
    monkeypatch.setattr("finetune.plot_loss", plot_loss)
    summary = finetune(tmp_path, **classifying | {"eval_every": None})
    assert [row["step"] for row in metrics(tmp_path) if "eval_loss" in row] == [0, 8, 16, 24, 32, 36]
    assert lines[:10] == [*range(1, 9), 10, 11] and (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert summary["best"]["step"] == 24 and summary["validation"]["accuracy"] < 0.5
    again = finetune(tmp_path / "again", **classifying | {"model": str(tmp_path / "best"), "steps": 1})
    assert again["initial_validation"] == summary["best"]["validation"]
    assert not list(tmp_path.glob("best.*"))


def test_a_logger_gets_every_step_and_writes_in_the_runs_folder(modelling, tmp_path, monkeypatch):
    writer = Mock()
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", Mock(SummaryWriter=writer))
    monkeypatch.setattr("transformers.integrations.integration_utils.is_tensorboard_available", lambda: True)
    finetune(tmp_path, **modelling | {"steps": 2}, report_to=["tensorboard"])
    writer.assert_called_once_with(log_dir=str(tmp_path / "tensorboard"))
    logged = {(call.args[0], call.args[2]) for call in writer().add_scalar.call_args_list}
    assert logged >= {("train/loss", 1), ("train/loss", 2), ("eval/loss", 2)}


def test_a_classifier_that_has_the_labels_keeps_their_order(classifying, tmp_path, capsys):
    first = finetune(tmp_path, **classifying, labels=["other", "cat"])
    assert "Columns: 'text' for the text, 'label' for the label" in capsys.readouterr().out
    second = finetune(tmp_path / "again", **classifying | {"model": str(tmp_path / "model"), "steps": 1})
    assert second["initial_validation"] == first["validation"]


def test_a_head_for_another_number_of_labels_is_replaced(classifying, tmp_path):
    finetune(tmp_path, **classifying | {"steps": 1}, labels=["other", "cat", "dog"])
    finetune(tmp_path / "again", **classifying | {"model": str(tmp_path / "model"), "steps": 1})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "again" / "model")
    assert (model.config.id2label, model.classifier.out_features) == ({0: "cat", 1: "other"}, 2)


def test_a_run_that_ends_far_worse_says_so(classifying, tmp_path, capsys):
    assert main(flags(classifying | {"out": tmp_path, "lr": 10, "steps": 3})) == 0
    assert "the validation loss has more than doubled" in capsys.readouterr().out


def test_a_table_given_to_a_language_model_points_to_classification(modelling, tmp_path, capsys):
    (table := tmp_path / "a.csv").write_text("text,label\nfine,1\n")
    assert main(flags(modelling | {"data": table, "out": tmp_path / "run"})) == 2
    assert re.search(r"a\.csv is a table.*--task classification", capsys.readouterr().err)


def test_a_glue_task_comes_from_the_hub_by_name(files, tmp_path, monkeypatch):
    def load_dataset(name, task):
        assert (name, task) == ("nyu-mll/glue", "stsb")
        texts = sentences(8)
        columns = {"sentence1": texts, "sentence2": texts[::-1], "label": [20.0 * index for index in range(8)]}
        return {split: datasets.Dataset.from_dict(columns, split=split) for split in ("train", "validation")}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    summary = finetune(tmp_path, task="stsb", model=str(files / "llama"), device="cpu", lr=5e-3, steps=10)
    assert (summary["score"], summary["status"]) == ("pearson_correlation", "finished"), (
        "large labels are no divergence"
    )
    assert summary["validation"]["loss"] < summary["initial_validation"]["loss"]


@pytest.mark.parametrize("task", ["classifying", "modelling"])
def test_a_stopped_run_resumes_to_the_same_weights(request, tmp_path, monkeypatch, task):
    settings = request.getfixturevalue(task) | {"steps": 14, "optimizer": "LeanAdamW:update_gap=2"}
    unbroken = finetune(tmp_path / "unbroken", **settings)
    out = tmp_path / "stopped"
    with monkeypatch.context() as patch:
        signal_after("finetuning.watching.Watcher.on_step_begin", 8, signal.SIGTERM, patch.setattr)
        assert main(flags(settings | {"out": out})) == 128 + signal.SIGTERM
    cut_short = shutil.copytree(out / "checkpoints" / "checkpoint-8", out / "checkpoints.partial" / "checkpoint-9")
    (cut_short / "trainer_state.json").write_text('{"global_')
    assert main(["--resume", "--out", str(out), "--lr", "1"]) == 2
    assert main(["--resume", "--out", str(out)]) == 0
    assert weights(out) == weights(tmp_path / "unbroken")
    assert json.loads((out / "summary.json").read_text())["validation"] == unbroken["validation"]
    assert main(flags(settings | {"out": out})) == 2, "a new run never overwrites an old one"


@pytest.fixture
def stopped(modelling, tmp_path, monkeypatch):
    """Stops a run in `tmp_path` after two steps, and returns its checkpoint."""

    def stopped(**own):
        with monkeypatch.context() as patch:
            signal_after("finetuning.watching.Watcher.on_step_begin", 2, signal.SIGTERM, patch.setattr)
            assert main(flags(modelling | own | {"out": tmp_path})) == 128 + signal.SIGTERM
        return tmp_path / "checkpoints" / "checkpoint-2"

    return stopped


def test_only_the_replaced_checkpoint_is_deleted(stopped, tmp_path):
    own = stopped()
    for name in ("checkpoint-best", "checkpoint-2.bak", "checkpoint-1", "checkpoint-99-good"):
        shutil.copytree(own, own.with_name(name))
    own.with_name("checkpoint-notes").mkdir()
    for folder in (own, own.with_name("checkpoint-notes")):
        (folder / "notes.txt").write_bytes(b"mine")
    expected = {name: data for name, data in contents(own.parent).items() if not name.startswith("checkpoint-2/")}
    finetune(tmp_path, resume=True, checkpoint_every=2)
    left = {name: data for name, data in contents(own.parent).items() if not name.startswith("checkpoint-8/")}
    assert left == expected | {"checkpoint-2/notes.txt": b"mine"}
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_damaged_checkpoint_is_named_and_kept(stopped, tmp_path, capsys, lora_rank):
    folder = stopped(lora_rank=lora_rank)
    stored = ("adapter_model.safetensors", "adapter_config.json") if lora_rank else ("model.safetensors",)
    for name in (
        stored if lora_rank else (*stored, "trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state.pth")
    ):
        whole = (folder / name).read_bytes()
        for damaged in (None, whole[:-20], whole[:-20] + b" " * 20):
            (folder / name).unlink() if damaged is None else (folder / name).write_bytes(damaged)
            before = contents(tmp_path)
            assert main(["--resume", "--out", str(tmp_path)]) == 2
            assert f"{folder}: {name} is {'damaged' if damaged else 'missing'}" in capsys.readouterr().err
            assert contents(tmp_path) == before
        (folder / name).write_bytes(whole)
    assert main(["--resume", "--out", str(tmp_path)]) == 0


def test_adapters_do_not_resume_over_other_weights(stopped, modelling, tmp_path_factory, tmp_path, capsys):
    folder = shutil.copytree(modelling["model"], tmp_path_factory.mktemp("base") / "model")
    stopped(lora_rank=2, model=folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-8] + bytes(8))
    assert main(["--resume", "--out", str(tmp_path)]) == 2
    assert f"the weights of {folder} have changed" in capsys.readouterr().err


def test_a_failed_save_keeps_the_older_checkpoint(stopped, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("No space left on device")

    before = contents(stopped().parent)
    monkeypatch.setattr(transformers.TrainerState, "save_to_json", fail)
    with pytest.raises(InputError, match=r"No space.*--resume"):
        finetune(tmp_path, resume=True)
    assert contents(tmp_path / "checkpoints") == before


def test_weights_that_are_not_finite_replace_no_checkpoint(stopped, tmp_path, monkeypatch):
    def spoil(self, args, state, control, model, **kwargs):
        model.lm_head.weight.data[0, 0] = torch.nan

    before = contents(stopped(checkpoint_every=1).parent)
    monkeypatch.setattr("finetuning.watching.Watcher.on_optimizer_step", spoil)
    assert finetune(tmp_path, resume=True)["status"] == "diverged"
    assert contents(tmp_path / "checkpoints") == before


def test_a_run_killed_before_its_summary_keeps_its_model_folder(modelling, tmp_path):
    finetune(tmp_path, **modelling | {"steps": 2})
    (tmp_path / "summary.json").unlink()
    (tmp_path / "model" / "README.md").write_text("mine")
    before = contents(tmp_path / "model")
    assert finetune(tmp_path, resume=True)["steps"] == 2
    assert contents(tmp_path / "model.kept-1") == before
    assert weights(tmp_path) == before["model.safetensors"]


def test_the_models_config_is_checked_before_it_is_built(modelling, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", "num_hidden_layers": 400_000_000}))
    assert main(flags(modelling | {"model": tmp_path, "out": tmp_path / "run"})) == 2
    assert "num_hidden_layers is 400000000" in capsys.readouterr().err


def test_a_run_does_not_resume_on_other_data(classifying, tmp_path, capsys):
    data = shutil.copytree(classifying["data"], tmp_path / "data")
    finetune(tmp_path / "run", **classifying | {"data": str(data), "steps": 1})
    (tmp_path / "run" / "summary.json").unlink()
    shutil.copy(data / "dev.jsonl", data / "train.jsonl")
    assert main(["--resume", "--out", str(tmp_path / "run")]) == 2
    assert "the data or the tokenizer has changed" in capsys.readouterr().err


def test_a_run_folder_of_format_1_still_opens(tmp_path):
    summary = finetune(shutil.copytree(STORED_RUN, tmp_path / "run"), resume=True)
    assert summary == json.loads((STORED_RUN / "summary.json").read_text())


def test_a_run_that_diverges_writes_no_model(modelling, tmp_path):
    assert main(flags(modelling | {"out": tmp_path, "optimizer": "SGDSM", "lr": 1e30, "clip": 0})) == 1
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"optimizer": "Adam"}, "--optimizer Adam is unknown"),
        ({"optimizer": "LeanAdamW:rnak=4"}, "Did you mean 'rank'"),
        ({"optimizer": "BAdam:blocks=[nowhere]"}, "nowhere"),
        ({"optimizer": "AdamW", "step_in_backward": True}, "only for frugal_opt's optimizers"),
        ({"grad_accumulation": 3}, "a whole step, so it must be a multiple of the 3 passes"),
        ({"report_to": "tensorbored"}, "Cannot use --report-to: tensorbored is not supported"),
        ({"preset": "70b"}, "--preset 70b is unknown"),
        ({"seq_len": 65}, "takes at most 64 tokens"),
        ({"label_column": "x"}, "--label-column is only for labelled files"),
        ({"model": "bert"}, "is an encoder"),
        ({"model": "data"}, "--model .*data is not a folder or hub model"),
    ],
    ids=str,
)
def test_bad_input_is_named_and_the_folder_stays_free(modelling, files, tmp_path, capsys, own, message):
    own = own | {"model": str(files / own.get("model", "llama")), "out": tmp_path}
    assert main(flags(modelling | own)) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "settings.json").exists()
