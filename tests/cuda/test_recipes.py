"""Both recipes at their presets on the stand-in for CUDA, offline."""

import json

import pytest
import torch
import transformers

import finetune
import pretrain_llama
from tests.recipes.chat_helpers import byte_tokenizer, dialogue, write_rows

LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("files"), byte_tokenizer()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    config.max_position_embeddings = 28  # which keeps the sample replies short
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder / "model")
    write_rows(folder / "chats.jsonl", [{"messages": dialogue(f"Q{number}", "Ho")} for number in range(20)])
    (folder / "text.txt").write_text("".join(f"{number} and one make {number + 1}.\n" for number in range(400)))
    (folder / "config.json").write_text(json.dumps(LLAMA | {"vocab_size": 300, "model_type": "llama"}))
    return folder


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def summary_of(main, out, preset, **settings):
    flags = [str(part) for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    assert main(["--preset", preset, "--out", str(out), *flags]) == 0
    return json.loads((out / "summary.json").read_text())


@pytest.mark.parametrize(
    ("preset", "card", "count"), [("7b-24gb", "sm_90", 2), ("7b-24gb", "sm_75", 1), ("8b-16gb", "sm_75", 2)]
)
def test_finetune_trains_a_chat_model_on_one_card(cuda, files, preset, card, count, tmp_path):
    cuda(card, count)
    data = {"model": files / "model", "data": files / "chats.jsonl"}
    summary = summary_of(finetune.main, tmp_path / "run", preset, **data, steps=5, lr=0.02)
    assert summary["validation"]["loss"] < summary["initial_validation"]["loss"] / 2
    assert summary["peak_memory_bytes"] > summary["optimizer_state_bytes"] > 0
    assert [torch.cuda.max_memory_allocated(index) > 0 for index in range(count)] == [True, False][:count]


@pytest.mark.parametrize(("card", "count"), [("sm_75", 2), pytest.param("sm_90", 1, marks=pytest.mark.slow)])
def test_pretrain_trains_on_one_card(cuda, files, card, count, tmp_path):
    cuda(card, count)
    data = {"model": files / "config.json", "data": files / "text.txt", "tokenizer": files / "model"}
    sizes = {"steps": 3, "batch_size": 4, "grad_accumulation": 2, "seq_len": 16, "lr": 0.02, "eval_tokens": 64}
    summary = summary_of(pretrain_llama.main, tmp_path / "run", "c4-60m-leanadamw", **data, **sizes)
    assert summary["device"] == "cuda" and summary["validation_perplexity"] < summary["initial_perplexity"] / 2
