"""The verdict names the mildest settings that fit, and its lines run within the peak that it states."""

import re
import subprocess
import sys

import pytest
import torch

import frugal_opt
from frugal_opt.cli import main
from frugal_opt.reports.estimate import verdict
from frugal_opt.reports.estimate.costs import EIGHT_BIT_ADAMW, FUSED_ADAMW, LORA, QLORA
from frugal_opt.reports.estimate.estimator import Estimator, Option
from frugal_opt.reports.estimate.programs import programs
from frugal_opt.reports.estimate.workload import Workload, headroom_for
from frugal_opt.reports.render.text import format_bytes
from frugal_opt.reports.report import Budget

SMALL = {"hidden_size": 128, "intermediate_size": 344, "num_attention_heads": 4, "num_hidden_layers": 3}
SMALL |= {"vocab_size": 1000}
LEANEST = Workload("bfloat16", None, True, True, 8, 64, 1, "cpu", grad_accumulation=2, chunked_loss=True)


@pytest.fixture(scope="module")
def estimator(estimator_of):
    return estimator_of(**SMALL)


@pytest.fixture(scope="module")
def checkpoint(make_llama, tmp_path_factory):
    make_llama(torch.bfloat16, **SMALL, use_cache=True).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return str(folder)


def test_llama_3_8b_on_24_gb(capsys, tmp_path):
    flags = ["--seq-len", "2048", "--grad-accumulation", "8", "--budget", "24GB", "--html", str(tmp_path / "page.html")]
    assert main(["memory", "meta-llama/Meta-Llama-3-8B", *flags]) == 0
    _, said, table, loop, trainer, rest = capsys.readouterr().out.split("\n\n")
    settings = "LeanAdamW with bfloat16 weights, step in backward, activation checkpointing, chunked loss."
    assert said.startswith(f"It fits 24 GiB (25.77 GB): {settings}")
    assert "2.29 GB of the budget is kept" in said and "another algorithm" in said
    fits = {name: fit for name, _, fit, _ in (re.split(r"  +", line) for line in table.splitlines()[2:])}
    expected = {"LeanAdamW": "yes", FUSED_ADAMW: "no", EIGHT_BIT_ADAMW: "no", LORA: "yes", QLORA: "yes", "AdamW": "no"}
    assert list(fits) == ["LeanAdamW", "LeanMuon", *list(expected)[1:]] and expected.items() <= fits.items()
    assert "lr=1e-05" in loop and "micro_batches=8" in loop and "learning_rate=1e-05" in trainer
    assert "Assumptions" not in rest and len(rest.splitlines()) <= 5

    html = (tmp_path / "page.html").read_text()
    unfolded = re.sub(r"<details>.*?</details>", "", html, flags=re.DOTALL)
    assert unfolded.count("<svg") == 7
    assert unfolded.index(settings) < unfolded.index("<svg") < unfolded.index("micro_batches=8")
    assert all(word in html and word not in unfolded for word in ("rule of thumb", "GaLore", "configure_trainer"))


def test_it_says_that_ddp_is_not_counted(capsys):
    assert main(["memory", "llama-60m", "--budget", "24GB"]) == 0
    _, said, *_, rest = capsys.readouterr().out.split("\n\n")
    size = format_bytes(4 * 58_073_600)
    assert f"DDP would add a copy of the gradients, {size}" in said and "No figure counts DDP" in rest


@pytest.mark.parametrize(
    ("total", "device", "expected"), [(24e9, "cuda", 2.2e9), (80e9, "cuda", 5e9), (2e9, "cuda", 5e8), (24e9, "cpu", 0)]
)
def test_headroom(total, device, expected):
    assert headroom_for(total, device) == expected


def test_each_tighter_limit_gets_a_further_saving(estimator):
    given, limit, chosen = Workload(batch_size=4, seq_len=512, device="cpu"), 10**9, []
    while (option := verdict.choose(estimator, given, limit)).peak <= limit:
        assert option.peak == estimator.estimate(option.optimizer, option.workload).peak_bytes
        assert option.workload.batch_size * option.workload.grad_accumulation == 4
        assert not (option.workload.state_dtype and option.workload.micro_batches > 1)
        chosen.append(option)
        limit = option.peak - 1
    assert chosen[0] == (FUSED_ADAMW, given, chosen[0].peak)
    assert chosen[1] == ("LeanAdamW", given, chosen[1].peak)

    def first_with(is_used):
        return next(place for place, option in enumerate(chosen) if is_used(option.workload))

    assert (
        first_with(lambda each: each.chunked_loss)
        < first_with(lambda each: each.activation_checkpointing)
        < first_with(lambda each: each.grad_accumulation > 1)
        < first_with(lambda each: each.step_in_backward)
        < first_with(lambda each: each.dtype == "bfloat16")
    )


def test_the_headroom_counts_against_the_budget(estimator):
    given = Workload(seq_len=8)
    peak = estimator.estimate(FUSED_ADAMW, given).peak_bytes
    names = [verdict.find(estimator, given, Budget(peak + 5, kept)).rows[0].report.name for kept in (5, 6)]
    assert names == [FUSED_ADAMW, "LeanAdamW"]


def test_torchs_adamw_is_never_advised_for_16_bit_weights(estimator):
    assert verdict.choose(estimator, Workload("bfloat16"), 10**12).optimizer == "LeanAdamW"


def test_where_nothing_fits_it_names_the_shards_that_do():
    estimator, given = Estimator("llama-130m"), Workload(seq_len=8, device="cpu")
    found = verdict.find(estimator, given, Budget(250_000_000, 0))
    assert found.remarks[0].startswith("Nothing fits 250.00 MB") and not found.programs

    def least_peak(shards):
        return verdict.mildest(estimator, ["LeanAdamW"], given._replace(shards=shards), 0).peak

    shards = int(re.search(r"--shards (\d+)", found.remarks[1])[1])
    assert least_peak(shards) <= 250e6 < least_peak(shards // 2)


def test_a_loss_that_cannot_be_chunked_is_not_advised(config_file, capsys):
    path = config_file(model_type="t5", d_model=32, d_ff=32, num_layers=1, vocab_size=999, decoder_start_token_id=0)
    assert not verdict.choose(Estimator(path), Workload("bfloat16", seq_len=8), 1).workload.chunked_loss
    assert main(["memory", path, "--chunked-loss"]) == 2
    assert "T5ForConditionalGeneration" in capsys.readouterr().err


def data_for(workload):
    tokens = torch.randint(1000, (2 * workload.grad_accumulation, workload.batch_size, workload.seq_len))
    batches = [{"input_ids": batch, "labels": batch} for batch in tokens]
    return {"batches": batches, "dataset": [{"input_ids": row, "labels": row} for row in tokens.flatten(0, 1)]}


@pytest.mark.parametrize("kind", [0, 1], ids=["loop", "Trainer"])
@pytest.mark.parametrize(
    ("name", "workload"),
    [
        ("LeanAdamW", LEANEST),
        ("LeanAdamW", LEANEST._replace(pack_weights=True, batch_size=2)),
        (FUSED_ADAMW, Workload("mixed", batch_size=2, seq_len=64, device="cpu", grad_accumulation=2)),
        pytest.param("LeanAdamW", LEANEST._replace(dtype="float16", batch_size=2), marks=pytest.mark.slow),
        pytest.param("LeanAdamW", Workload(state_dtype="8bit", seq_len=64, device="cpu"), marks=pytest.mark.slow),
    ],
    ids=["every saving", "packed", "AdamW", "float16", "8-bit"],
)
def test_the_lines_train_within_the_stated_peak(name, workload, kind, estimator, checkpoint, tmp_path, monkeypatch):
    if kind and workload.dtype == "float16":
        pytest.skip("Trainer scales no loss on a CPU")
    monkeypatch.chdir(tmp_path)
    option = estimator.option(name, workload._replace(lr=3e-3))
    program = list(programs(option, "AutoModelForCausalLM").values())[kind]
    # It is cut before its last statement, which is profiled.
    start = [*re.finditer(r"^\S", program, re.MULTILINE)][-1].start()
    names = {"checkpoint": checkpoint} | data_for(workload)
    exec(program[:start], names)
    if kind:
        names["trainer"].args.num_train_epochs = 1
    model = names["model"]
    before = [param.clone() for param in model.parameters() if param.ndim > 1]
    watched = [names["trainer"]] if kind else [model, names["optimizer"]]
    with frugal_opt.profile(*watched, force_refresh=True, quiet=True) as measured:
        exec(program[start:], names)
    optimizer = names["trainer"].optimizer if kind else names["optimizer"]
    assert (model.dtype, optimizer.defaults["lr"]) == (workload.weight_dtype, 3e-3)
    assert measured.setup.in_backward == workload.step_in_backward
    assert measured.peak_bytes == pytest.approx(option.peak, rel=0.1)
    assert not any(map(torch.equal, before, (param for param in model.parameters() if param.ndim > 1)))


@pytest.mark.slow
def test_the_loop_for_shards_runs_under_torchrun(checkpoint, tmp_path):
    option = Option("LeanAdamW", LEANEST._replace(shards=2, batch_size=1, dtype="float32"), 0)
    given = f"checkpoint = {checkpoint!r}\nimport torch\nrows = torch.arange(64).view(4, 16)\n"
    given += "batches = [{'input_ids': row[None], 'labels': row[None]} for row in rows]\n"
    check = "\nweight = model.model.layers[0].mlp.up_proj.weight\nassert len(weight.to_local()) == len(weight) // 2"
    (program,) = programs(option, "AutoModelForCausalLM").values()
    (tmp_path / "train.py").write_text(given + program + check)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"]
    done = subprocess.run(launch, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
