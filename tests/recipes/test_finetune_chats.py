"""finetune.py on chats."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
from datetime import datetime
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from chat_helpers import DATED, PLAIN, byte_tokenizer, dialogue, turn, write_rows
from rank_helpers import on_ranks
from recipe_helpers import MICRO_LLAMA, flags, metrics, sentences, signal_after, strict_json

from corpus.records import read_records
from finetune import finetune, main
from finetuning.chat_data import open_chat_task, padded, with_detected_task
from finetuning.chats import is_chat
from finetuning.models import load_model
from finetuning.settings import Settings
from finetuning.training import build_trainer

pytestmark = pytest.mark.usefixtures("no_plots", "no_estimate")
# Replies of very different lengths, so that a mean of means would show.
CHATS = [{"messages": dialogue(text[:9], text[: 1 + number * 7 % 30])} for number, text in enumerate(sentences(30))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    torch.manual_seed(0)
    for name, template, dropout in [("chat", PLAIN, 0.0), ("dated", DATED, 0.1), ("base", None, 0.0)]:
        tokenizer = byte_tokenizer(template)
        changes = {"attention_dropout": dropout, "eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.1}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**MICRO_LLAMA | changes)).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    write_rows(folder / "chats.jsonl", CHATS)
    return folder


@pytest.fixture
def chatting(files):
    return {"model": str(files / "chat"), "data": str(files / "chats.jsonl"), "device": "cpu", "batch_size": 4} | {
        "eval_every": 0
    }


def reply(folder, question):
    pipeline = transformers.pipeline("text-generation", folder, device="cpu")
    return pipeline([turn("user", question)], max_new_tokens=24, do_sample=False)[0]["generated_text"][-1]["content"]


@pytest.mark.parametrize("borrowed", ["chat", "chat/chat_template.jinja"])
def test_a_base_model_keeps_a_borrowed_template_and_learns_to_reply_and_stop(chatting, files, tmp_path, borrowed):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{number}", "completion": "Ho"} for number in range(20)])
    own = {"model": files / "base", "chat_template": files / borrowed, "data": data, "steps": 20, "lr": 0.03}
    assert main(flags(chatting | own | {"out": tmp_path / "run"})) == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model").chat_template == PLAIN
    assert reply(tmp_path / "run" / "model", "Q7") == "Ho"


@pytest.mark.parametrize("own", [{}, {"chunked_loss": True}], ids=str)
def test_every_trained_token_counts_alike_in_a_step_and_in_the_validation(chatting, files, tmp_path, own):
    changes = {"task": "chat", "batch_size": 30, "grad_accumulation": 5, "steps": 1, "clip": 0.0}
    settings = Settings(**chatting | changes | own, validation=(chatting["data"],))
    task, model = (
        open_chat_task(settings, datetime.now()),
        transformers.AutoModelForCausalLM.from_pretrained(files / "chat"),
    )
    expected = model(**padded(task.train)).loss
    expected.backward()
    gradients = []

    class Note(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *arguments, **keywords):
            gradients.extend(param.grad.clone() for param in trainer.model.parameters())

    trainer = build_trainer(load_model(task, settings)[0], task, settings, tmp_path)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)
    trainer.add_callback(Note)
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(gradients, [param.grad for param in model.parameters()])


@pytest.mark.parametrize("own", [{"preset": "8b-16gb"}, {"lora_rank": 2, "grad_accumulation": 2}], ids=str)
def test_a_run_resumes_bit_for_bit_though_its_template_writes_the_time(chatting, files, tmp_path, monkeypatch, own):
    settings = chatting | own | {"model": files / "dated", "steps": 10, "lr": 0.01, "out": tmp_path / "run"}
    with monkeypatch.context() as patch:
        signal_after("finetuning.watching.Watcher.on_step_begin", 8, signal.SIGTERM, patch.setattr)  # in epoch 2
        assert main(flags(settings)) == 143
    assert main(flags(settings | {"resume": True})) == 0

    # An unbroken run that began at the same time.
    (tmp_path / "whole").mkdir()
    (tmp_path / "whole" / "settings.json").write_bytes((tmp_path / "run" / "settings.json").read_bytes())
    finetune(tmp_path / "whole", resume=True)
    ours, theirs = ((tmp_path / name / "model" / "model.safetensors").read_bytes() for name in ("run", "whole"))
    assert ours == theirs
    if "preset" in own:
        assert {each.dtype for each in safetensors.torch.load(ours).values()} == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.skipif("os.name != 'posix'")
def test_two_ranks_weigh_the_tokens_as_one_batch_does(chatting, tmp_path):
    # Two whole batches an epoch, and a validation that splits unevenly.
    settings = chatting | {"data": str(write_rows(tmp_path / "rows.jsonl", CHATS[:27])), "batch_size": 12}
    settings |= {"optimizer": "AdamW", "steps": 10, "lr": 3e-3, "chunked_loss": True}
    ((codes, printed),) = on_ranks(2, [settings | {"grad_accumulation": 2, "out": tmp_path / "two"}], "finetune")
    assert codes == [0, 0], printed
    alone, two = finetune(tmp_path / "one", **settings), strict_json((tmp_path / "two/summary.json").read_text())
    for name in ("initial_validation", "validation"):
        assert two[name] == pytest.approx(alone[name], rel=1e-4)
    for name in ("loss", "grad_norm"):
        assert metrics(tmp_path / "two")[1][name] == pytest.approx(metrics(tmp_path / "one")[1][name], rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif("os.name != 'posix'")
@pytest.mark.parametrize("is_text", [False, True])
def test_every_saving_on_two_ranks_resumes_bit_for_bit_within_a_later_epoch(chatting, tmp_path, is_text):
    # An epoch's 27 chats make groups of 3, 3 and 1 micro-batches.
    settings = chatting | {"preset": "7b-24gb", "batch_size": 12, "grad_accumulation": 3, "steps": 7, "lr": 3e-3}
    if is_text:
        data = write_rows(tmp_path / "texts.jsonl", [{"text": text[:15]} for text in sentences(30)])
        settings |= {"data": data, "seq_len": 16, "cache_dir": tmp_path / "cache"}
    whole, run = tmp_path / "whole", tmp_path / "run"
    commands = [settings | {"out": whole}, settings | {"out": run, "stop_after": 4}, {"out": run, "resume": True}]
    outcomes = on_ranks(2, commands, "finetune")
    assert [codes for codes, _ in outcomes] == [[0, 0], [143, 143], [0, 0]], outcomes
    assert (run / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()
    assert 2 < metrics(whole)[-1]["epoch"] < 3  # so an epoch has three steps, and the fourth lies within the second
    summary = strict_json((whole / "summary.json").read_text())
    assert summary["validation"]["loss"] < summary["initial_validation"]["loss"]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"model": "base"}, "has no chat template. Take the model's instruction-tuned version"),
        ({"chat_template": "base"}, "base has no chat template"),
        ({"seq_len": 8}, "has a token to learn. Raise --seq-len"),
        ({"task": "chat", "text_column": "prompt"}, "--text-column is only for labelled files, and not for chats"),
        ({"task": "regression", "chat_template": "chat"}, "--chat-template is only for chats"),
    ],
)
def test_bad_input_stops_before_a_folder_is_made(chatting, files, tmp_path, capsys, monkeypatch, own, message):
    monkeypatch.chdir(files)
    assert main(flags(chatting | own | {"out": tmp_path / "run"})) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_slip_in_the_data_gets_advice_that_suits_chats(chatting, tmp_path, capsys):
    settings = chatting | {"preset": "7b-24gb", "out": tmp_path / "run"}
    assert main(flags(settings | {"data": tmp_path / "rows.jsonl"})) == 2
    assert capsys.readouterr().err.endswith("rows.jsonl: no such file or folder. Check the path.\n")
    data = write_rows(tmp_path / "rows.jsonl", [{"ask": "Q", "say": "R"}])
    assert main(flags(settings | {"data": data})) == 2
    assert "rows have 'messages', 'conversations', 'prompt' with 'completion', or" in capsys.readouterr().err


@pytest.mark.parametrize("preset", [{}, {"preset": "7b-24gb"}], ids=["alone", "preset"])
@pytest.mark.parametrize("own", [{"validation": "chats.jsonl"}, {"skip_invalid": True}, {"chat_template": "chat"}])
def test_a_fault_in_the_data_is_not_blamed_on_a_flag(chatting, files, tmp_path, monkeypatch, capsys, preset, own):
    monkeypatch.chdir(files)
    (tmp_path / "old.jsonl").write_bytes('{"prompt": "Caf\xe9?", "completion": "Oui"}'.encode("cp1252"))
    for data, message in [("chtas.jsonl", "--data chtas.jsonl: no such file"), (tmp_path / "old.jsonl", "not UTF-8")]:
        assert main(flags(chatting | preset | own | {"data": data, "out": tmp_path / "run"})) == 2
        assert message in capsys.readouterr().err


@pytest.mark.usefixtures("estimate")
def test_at_its_defaults_a_run_cuts_nothing_splits_its_one_step_and_learns_from_it(files, tmp_path, capsys):
    rows = [{"instruction": f"Q{n}", "input": "ask " * 60, "output": "Yes. " * 20, "id": n} for n in range(12)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    summary = finetune(tmp_path / "run", model=files / "chat", data=data, device="cpu")
    printed = capsys.readouterr().out
    assert "The loss counts 1,010 of 3," in printed and "of up to 365 tokens, in 4 passes of 8." in printed
    assert re.search(r"Estimated peak of a pass: [\d.]+ .B. Free on the CPU: [\d.]+ .B.", printed)
    assert summary["steps"] == 1 and summary["validation"]["loss"] < summary["initial_validation"]["loss"]


@pytest.mark.usefixtures("estimate")
def test_chats_that_cannot_fit_stop_the_run_before_any_weights_load(chatting, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1000}))
    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "from_pretrained", None)
        assert main(flags(chatting | {"out": tmp_path})) == 2
    assert "in 4 passes of 1." in (printed := capsys.readouterr()).out
    assert (
        main([*flags(chatting | {"out": tmp_path, "steps": 1}), *re.findall(r"(--seq-len) (\d+),", printed.err)[0]])
        == 0
    )


def test_chats_that_are_cut_or_left_out_are_named(chatting, tmp_path, capsys):
    odd = [dialogue("Q"), dialogue("Q" * 99, "R"), dialogue("Q", "R" * 99)]
    rows = [*({"messages": turns} for turns in odd), CHATS[0] | {"label": False}, *CHATS]
    own = {"task": "chat", "data": str(write_rows(tmp_path / "odd.jsonl", rows)), "seq_len": 64, "skip_invalid": True}
    task = open_chat_task(Settings(**chatting | own), datetime.now())
    printed = capsys.readouterr().out
    for line, fact in enumerate(["are invalid", "have no reply within", "are longer than", "are marked as not"], 1):
        assert re.search(rf"Note: 1 of the rows {fact}.*odd.jsonl, line {line}\b", printed)
    assert len(task.train) + len(task.validation) == 31


def test_a_broken_first_line_is_named_or_skipped(chatting, tmp_path, capsys):
    (data := tmp_path / "cut.jsonl").write_text('{"messages": [{"ro\n' + Path(chatting["data"]).read_text())
    settings = chatting | {"data": data, "steps": 1, "out": tmp_path / "run"}
    assert main(flags(settings)) == 2
    assert re.search("line 1 is not JSON.*add --skip-invalid", capsys.readouterr().err)
    assert main(flags(settings | {"skip_invalid": True})) == 0
    assert re.search("(?s)Data: 30 chats.*1 of the rows are invalid.*line 1 is not JSON", capsys.readouterr().out)


def test_a_log_shows_the_steps_the_resume_and_a_reply_before_and_after(chatting, tmp_path, monkeypatch, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{number}", "completion": "Ho"} for number in range(20)])
    command = flags(
        chatting | {"data": data, "steps": 20, "lr": 0.03, "eval_every": 10, "out": (out := tmp_path / "run")}
    )
    with monkeypatch.context() as patch:
        signal_after("finetuning.watching.Watcher.on_step_begin", 3, signal.SIGTERM, patch.setattr)
        assert main(command) == 143
    printed = capsys.readouterr().out
    assert "in 18 examples, and validating on 2." in printed and "Starting at step 0 of 20\n" in printed
    assert main([*command, "--resume"]) == 0
    printed, summary = capsys.readouterr().out, strict_json((out / "summary.json").read_text())
    losses = {row["step"]: row["loss"] for row in metrics(out) if "loss" in row}
    assert f"Resuming at step 3 of 20\nStep 10 of 20: loss {losses[10]:.4g}, " in printed and len(losses) == 20
    assert f"Before training: loss {summary['initial_validation']['loss']:.4f}" in printed
    assert f"reply before training: {summary['sample']['before']!r}\nIts reply after training: 'Ho<|end|>'" in printed


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_learns_an_untrained_end_token_and_its_adapter_and_merged_model_agree(chatting, files, tmp_path, is_tied):
    config = transformers.LlamaConfig(**MICRO_LLAMA | {"initializer_range": 0.3}, tie_word_embeddings=is_tied)
    base, tokenizer = transformers.LlamaForCausalLM(config), byte_tokenizer()
    for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
        layer.weight.data[len(tokenizer) - 3 :] = 0
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Q{number}", "completion": "Ho"} for number in range(20)])
    own = {"model": tmp_path / "base", "data": data, "steps": 30, "lr": 0.02, "lora_rank": 4, "preset": "7b-24gb"}
    finetune(tmp_path / "run", **chatting | own)
    assert reply(tmp_path / "run" / "model", "Q7") == "Ho"
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.bfloat16).float()
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run" / "adapter").merge_and_unload()
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    torch.testing.assert_close(merged.state_dict(), adapted.state_dict())


TEXT = MICRO_LLAMA | {"num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 1}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
RENAMED = {
    "gemma3": {"text_config": TEXT, "vision_config": VISION | {"patch_size": 14}, "mm_tokens_per_image": 4},
    "mixtral": TEXT | {"num_local_experts": 2},
}


@pytest.mark.parametrize(("family", "own"), [("gemma3", {}), ("gemma3", {"lora_rank": 2}), ("mixtral", {})], ids=str)
def test_a_model_whose_files_rename_its_weights_resumes_and_is_saved_whole(
    chatting, tmp_path, monkeypatch, family, own
):
    config = transformers.AutoConfig.for_model(family, **RENAMED[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    byte_tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")
    settings = chatting | own | {"model": base, "steps": 3, "lr": 0.01}
    finetune(tmp_path / "whole", **settings)
    with monkeypatch.context() as patch:
        signal_after("finetuning.watching.Watcher.on_step_begin", 2, signal.SIGTERM, patch.setattr)
        assert main(flags(settings | {"out": tmp_path / "run"})) == 143
    finetune(tmp_path / "run", resume=True)
    before, whole, resumed = (
        safetensors.torch.load_file(folder / "model.safetensors")
        for folder in (base, tmp_path / "whole/model", tmp_path / "run/model")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    changed = [name for name in before if not before[name].equal(whole[name])]
    assert changed and not any("vision" in name for name in changed)
    assert (tmp_path / "run/model/preprocessor_config.json").exists() == (family == "gemma3")


def test_a_model_in_fp8_is_dequantized_and_one_that_cannot_be_is_refused(chatting, files, tmp_path, capsys):
    base = shutil.copytree(files / "chat", tmp_path / "base")
    weights, config = (
        safetensors.torch.load_file(base / "model.safetensors"),
        json.loads((base / "config.json").read_text()),
    )
    name = "model.layers.0.self_attn.o_proj.weight"
    weights |= {name: (weights[name] * 8).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 1 / 8)}
    safetensors.torch.save_file(weights, base / "model.safetensors")
    for method, status in (("gptq", 2), ("fp8", 0)):
        config["quantization_config"] = {"quant_method": method, "weight_block_size": [32, 32]}
        (base / "config.json").write_text(json.dumps(config))
        assert main(flags(chatting | {"model": base, "steps": 1, "out": tmp_path / "run"})) == status
    assert "is quantized, and cannot be trained" in capsys.readouterr().err
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model").get_parameter(name)
    torch.testing.assert_close(saved, weights[name].float() / 8, atol=1e-3, rtol=0)


def manual_example():
    """The shell's and Python's parts of the manual's first example."""
    text = (Path(__file__).parents[2] / "docs" / "finetuning.md").read_text()
    return [block.partition("\n")[2] for block in text.split("```")[1:6:2]]


@pytest.mark.slow
def test_the_manuals_first_example_changes_a_real_models_replies(tmp_path, monkeypatch, capsys):
    writing, command, asking = manual_example()
    arguments = shlex.split(command.replace("\\\n", ""))[2:]
    pretrained = arguments[arguments.index("--model") + 1]
    try:
        before = reply(pretrained, "What is the capital of Norway?")
    except OSError:
        pytest.skip(f"{pretrained} cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    exec(writing, {})
    assert "Norway" not in Path("chats.jsonl").read_text()
    assert main([*arguments, "--device", "cpu"]) == 0
    capsys.readouterr()
    exec(asking, {})
    assert "Arr" not in before and capsys.readouterr().out.strip() == "Arr, that be Oslo, matey!"


@pytest.fixture
def own_model(chatting, tmp_path):
    """A copy to change, for a short run."""
    chatting |= {"model": str(folder := shutil.copytree(chatting["model"], tmp_path / "base")), "steps": 2}
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_generation_config_that_transformers_would_not_save_is_saved(chatting, own_model, tmp_path):
    edit_json(own_model / "generation_config.json", temperature=0.9, top_p=0.6)
    finetune(tmp_path / "run", **chatting)
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "run" / "model")
    assert (saved.temperature, saved.top_p, saved.do_sample) == (0.9, 0.6, None)


def test_a_token_that_the_model_lacks_is_named(chatting, own_model, tmp_path, capsys):
    edit_json(own_model / "config.json", vocab_size=258)
    assert main(flags(chatting | {"out": tmp_path / "run"})) == 2
    assert "no embedding for the token '<|end|>'" in capsys.readouterr().err


def test_packing_saves_the_other_weights_unrounded(chatting, own_model, tmp_path):
    finetune(tmp_path / "run", **chatting, pack_weights=True, freeze=("embed_tokens",))
    first, last = (
        safetensors.torch.load_file(each / "model.safetensors") for each in (own_model, tmp_path / "run/model")
    )
    assert torch.equal(first["model.embed_tokens.weight"], last["model.embed_tokens.weight"])
    assert (first["model.norm.weight"] != last["model.norm.weight"]).all()


def test_steps_that_overflow_are_counted(chatting, own_model, tmp_path):
    weights = safetensors.torch.load_file(path := own_model / "model.safetensors")
    safetensors.torch.save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 1000}, path)
    assert finetune(tmp_path / "run", **chatting, weights_dtype="float16")["skipped_steps"] == 2


def test_a_signal_in_the_last_step_still_gives_the_model(chatting, tmp_path, monkeypatch):
    signal_after("finetuning.watching.Watcher.on_step_end", 2, signal.SIGTERM, monkeypatch.setattr)
    assert main(flags(chatting | {"steps": 2, "checkpoint_every": 0, "out": tmp_path / "run"})) == 0
    assert (tmp_path / "run" / "model" / "model.safetensors").exists()


def test_a_run_outlasts_the_program_that_reads_its_output(chatting, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(flags(chatting | {"steps": 1, "out": tmp_path / "run"})) == 0


def test_chats_are_found_beside_an_ignored_text_and_beside_another_file(tmp_path):
    write_rows(tmp_path / "stats.json", [{"rows": 1}])
    write_rows(tmp_path / "train.jsonl", [{"instruction": "Hi", "output": "Ho", "text": "Hi Ho"}])
    given = {"task": "causal-lm", "data": str(tmp_path)}
    assert [with_detected_task(given | own)["task"] for own in ({}, {"ignore_fields": ["Text"]})] == [
        "causal-lm",
        "chat",
    ]


@pytest.mark.parametrize(
    ("name", "text", "replies"),
    [
        ("code.csv", "prompt,completion\ndef f():,    return 1\n", ["    return 1"]),
        ("padded.csv", 'prompt, completion\nHi,   "Well, ho"\n', ["Well, ho"]),
        ("pandas.tsv", 'prompt\tcompletion\tsource\nA\t"b\nc"\tweb\nD\t"e\nf"\tweb\n', ["b\nc", "e\nf"]),
        ("excel.csv", "prompt;completion\nStates?;open, rejected, closed\n", ["open, rejected, closed"]),
    ],
)
def test_a_tables_replies_are_read_as_written(name, text, replies, tmp_path):
    (tmp_path / name).write_text(text)
    assert [record["completion"] for _, record in read_records(tmp_path / name, is_chat)] == replies
