import json
import shutil
import signal
import time

import pytest
import rank_helpers
import torch
import transformers
from rank_helpers import finish, forking_torchrun, free_port, on_ranks, torchrun
from recipe_helpers import LEAN, MICRO_LLAMA, assert_same_run, flags, metrics, strict_json

from common.errors import InputError
from pretrain_llama import main, pretrain
from pretraining import parallel
from pretraining.settings import Settings

pytestmark = [pytest.mark.usefixtures("no_plots"), pytest.mark.skipif("os.name != 'posix'")]
FSDP = {"parallel": "fsdp"}


@pytest.fixture(scope="module")
def plain(micro, tmp_path_factory):
    """No dropout, whose masks depend on the ranks. Batches, validation and the vocabulary all split unevenly."""
    model = tmp_path_factory.mktemp("plain") / "model.json"
    model.write_text(json.dumps(MICRO_LLAMA | {"attention_dropout": 0.0, "vocab_size": 301}))
    changes = {"optimizer": LEAN, "model": str(model), "steps": 7, "batch_size": 7, "eval_tokens": 8 * 16}
    return micro | changes | {"checkpoint_every": 3}


def alone(folder, settings):
    kept = {name: value for name, value in settings.items() if name not in ("parallel", "cpu_offload")}
    pretrain(folder, **kept | {"checkpoint_every": 0})
    return folder


def assert_close_run(folder, expected, tolerance=1e-4):
    """The same steps, losses, norms and whole exported model, up to rounding."""
    for ours, theirs in zip(metrics(folder), metrics(expected), strict=True):
        # In float16 a rank's own gradient may overflow where the whole batch's does not, and the runs part there.
        if ours["step"] > 3 and ours["grad_norm"] is None:
            assert ours["loss"] == pytest.approx(theirs["loss"], rel=tolerance)
            return
        assert ours == pytest.approx(theirs, rel=tolerance)
    ours, theirs = (
        transformers.AutoModelForCausalLM.from_pretrained(path / "model").state_dict() for path in (folder, expected)
    )
    assert (folder / "model/config.json").read_text() == (expected / "model/config.json").read_text()
    ours, theirs = (torch.cat([weights[name].flatten().float() for name in theirs]) for weights in (ours, theirs))
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def stopped_and_whole(folder, settings):
    return [
        settings | {"out": folder / "whole", "checkpoint_every": 0},
        settings | {"out": folder / "run", "checkpoint_every": 0, "stop_after": 3},
        {"out": folder / "run", "resume": True},
    ]


@pytest.fixture(scope="module")
def two_ranks(plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    plain = plain | {"checkpoint_every": 0}
    commands = {
        "ddp": plain | {"optimizer": ("AdamW", LEAN), "grad_accumulation": 2},
        "fsdp": plain | FSDP | {"grad_accumulation": 2, "activation_checkpointing": True},
        "chunked ddp": plain | {"chunked_loss": True},
        "chunked fsdp": plain | FSDP | {"chunked_loss": True, "grad_accumulation": 2},
        "stopped": plain | FSDP | {"stop_after": 3},
        "own cache": plain | {"steps": 1, "last_rank": {"cache_dir": folder / "other cache"}},
        "typo": plain | {"stpes": 3},
        "option": plain | {"optimizer": "LeanAdamW:rnak=2"},
        "backward": plain | {"step_in_backward": True, "clip": 0, "grad_accumulation": 2},
        "frozen": plain | {"optimizer": "BAdam", "freeze_inactive": True},
        "8bit": plain | FSDP | {"state_dtype": "8bit"},
        "offload": plain | {"cpu_offload": True},
        "batch": plain | {"grad_accumulation": 4},
        "jobs": plain | {"jobs": 2},
        "flags": plain | {"last_rank": {"lr": 0.5}},
        "unshared": plain | {"last_rank": {"out": tmp_path_factory.mktemp("other") / "unshared"}},
    }
    outcomes = on_ranks(2, [settings | {"out": folder / name} for name, settings in commands.items()])
    return folder, dict(zip(commands, outcomes, strict=True))


@pytest.fixture(scope="module")
def one_process(plain, tmp_path_factory):
    return alone(tmp_path_factory.mktemp("one_process"), plain)


@pytest.mark.parametrize(("name", "run"), [("ddp", "ddp/LeanAdamW"), ("fsdp", "fsdp")])
def test_two_ranks_end_where_one_process_does_and_only_the_first_speaks(two_ranks, one_process, name, run):
    folder, outcomes = two_ranks
    codes, (first, second) = outcomes[name]
    assert codes == [0, 0] and f"2 ranks with {name}" in first and "fullest rank" in first and second == ""
    assert_close_run(folder / run, one_process)
    assert "rank 0 of 2" in (folder / name / "memory.html").read_text()


@pytest.mark.parametrize("name", ["chunked ddp", "chunked fsdp"])
def test_the_chunked_loss_on_two_ranks_ends_where_the_ordinary_one_does_alone(two_ranks, one_process, name):
    assert_close_run(two_ranks[0] / name, one_process)


def test_replicas_that_step_in_backward_end_where_one_process_does(two_ranks, plain, tmp_path):
    assert_close_run(two_ranks[0] / "backward", alone(tmp_path, plain | {"clip": 0}))


def test_fsdp_shards_the_weights_and_the_checkpoint(two_ranks):
    folder, _ = two_ranks
    whole = 4 * strict_json((folder / "fsdp/summary.json").read_text())["parameters"]
    sizes = [path.stat().st_size for path in folder.glob("fsdp/checkpoints/*/*.distcp")]
    assert len(sizes) == 2 and min(sizes) > whole / 2
    assert strict_json((folder / "fsdp/memory.json").read_text())["largest"]["weights"] < 0.55 * whole


def test_a_signal_to_one_rank_stops_all_and_one_process_can_go_on(two_ranks, one_process, capsys):
    folder, outcomes = two_ranks
    codes, (first, second) = outcomes["stopped"]
    assert codes == [143, 143] and "Continue with" in first and second == ""
    assert main(["--resume", "--out", str(folder / "stopped")]) == 0
    printed = capsys.readouterr().out
    assert "resuming after step 3" in printed and "the run was on cpu, 2 ranks with fsdp" in printed
    assert_close_run(folder / "stopped", one_process)


def test_a_node_with_its_own_cache_makes_its_own_tokens(two_ranks):
    folder, outcomes = two_ranks
    assert outcomes["own cache"][0] == [0, 0]
    assert len(list(folder.glob("other cache/*/train.bin"))) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("typo", "--stpes"),
        ("option", "rnak"),
        ("frozen", "--freeze-inactive cannot work"),
        ("8bit", "cannot be sharded"),
        ("offload", "--cpu-offload needs"),
        ("batch", "too few for 2 ranks"),
        ("jobs", "Leave --jobs out"),
        ("flags", "On rank 1: the command differs from rank 0's in --lr"),
        ("unshared", "one that all nodes share"),
    ],
)
def test_bad_input_ends_all_ranks_with_one_message(two_ranks, name, message):
    folder, outcomes = two_ranks
    codes, (first, second) = outcomes[name]
    assert codes == [2, 2] and message in first and first.count("\n") == 1 and second == ""
    assert not (folder / name).exists() and not list(folder.glob(".*"))


def test_torchrun_resumes_from_the_last_whole_checkpoint_after_a_kill_in_mid_save(plain, one_process, tmp_path):
    error = forking_torchrun(plain | FSDP | {"out": tmp_path}, "--nproc-per-node", 2, script=rank_helpers.__file__)
    # The other rank fails at once too, and torchrun names whichever it sees first.
    assert "ChildFailedError" in error and (tmp_path / "killed").exists()
    assert [path.name for path in tmp_path.glob("checkpoints/step-*[0-9]")] == ["step-00000003"]
    assert metrics(tmp_path)[-1]["step"] == 6
    assert main(["--resume", "--out", str(tmp_path)]) == 0
    assert_close_run(tmp_path, one_process)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000007"]


VARIANTS = {
    "ddp": ({}, 1e-4),
    "ddp AdamW": ({"optimizer": "AdamW:embedding_lr_scale=2", "grad_accumulation": 2}, 1e-4),
    "ddp BAdam": ({"optimizer": "BAdam:update_gap=2", "activation_checkpointing": True}, 1e-4),
    "ddp 16 and 8 bits": ({"weights_dtype": "bfloat16", "state_dtype": "8bit"}, 0.1),
    "ddp in backward": ({"step_in_backward": True, "chunked_loss": True, "activation_checkpointing": True}, 1e-4),
    "ddp micro-steps": ({"micro_steps": True, "grad_accumulation": 2, "batch_size": 6}, 1e-4),
    "fsdp": (FSDP, 1e-4),
    "fsdp AdamW": (FSDP | {"optimizer": "AdamW"}, 1e-4),
    "fsdp BAdam": (FSDP | {"optimizer": "BAdam:update_gap=2"}, 1e-4),
    "fsdp in backward": (FSDP | {"step_in_backward": True, "activation_checkpointing": True}, 1e-4),
    "fsdp accumulating": (FSDP | {"step_in_backward": True, "backward_clip": "tensor", "grad_accumulation": 2}, 1e-4),
    "fsdp offload": (FSDP | {"cpu_offload": True, "grad_accumulation": 2}, 1e-4),
    "fsdp offload in backward": (FSDP | {"cpu_offload": True, "step_in_backward": True}, 1e-4),
    "fsdp mixed bfloat16": (FSDP | {"mixed_precision": "bfloat16"}, 0.1),
    "fsdp mixed float16": (FSDP | {"mixed_precision": "float16"}, 0.1),
    "fsdp bfloat16": (FSDP | {"weights_dtype": "bfloat16", "step_in_backward": True}, 0.1),
}


@pytest.fixture(scope="module")
def three_ranks(plain, tmp_path_factory, request):
    """Three, since the order of a sum over two cannot matter."""
    folder = tmp_path_factory.mktemp("three_ranks")
    names = [item.callspec.params["name"] for item in request.session.items if "three_ranks" in item.fixturenames]
    commands = [c for name in names for c in stopped_and_whole(folder / name, plain | VARIANTS[name][0])]
    outcomes = on_ranks(3, commands)
    return folder, {name: outcomes[3 * place : 3 * place + 3] for place, name in enumerate(names)}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_three_ranks_resume_bit_for_bit_and_match_one_process(plain, three_ranks, tmp_path, name):
    (folder, outcomes), (changes, tolerance) = three_ranks, VARIANTS[name]
    assert [codes for codes, _ in outcomes[name]] == [[0] * 3, [143] * 3, [0] * 3], outcomes[name]
    assert_same_run(folder / name / "run", folder / name / "whole")
    assert_close_run(folder / name / "whole", alone(tmp_path, plain | changes), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "tied"), [(LEAN, True), ("BAdam:update_gap=2", False), ("AdamW", False)])
def test_a_run_moves_between_numbers_of_ranks_and_strategies(plain, tmp_path, spec, tied):
    model = tmp_path / "model.json"
    model.write_text(json.dumps(MICRO_LLAMA | {"attention_dropout": 0.0, "tie_word_embeddings": tied}))
    settings, run = plain | {"optimizer": spec, "model": str(model)}, {"out": tmp_path / "run", "resume": True}
    on_ranks(1, [settings | run | {"stop_after": 1}])
    on_ranks(3, [run | FSDP | {"stop_after": 2}])
    outcomes = on_ranks(2, [run | {"stop_after": 2, "grad_accumulation": 2}, run | FSDP])
    assert "resuming after step 5" in outcomes[1][1][0]
    assert_close_run(tmp_path / "run", alone(tmp_path / "alone", settings))


@pytest.mark.slow
def test_dropout_and_a_damaged_shard_on_several_ranks(micro, tmp_path):
    whole, stopped, resumed = stopped_and_whole(tmp_path, micro | FSDP)
    on_ranks(2, [whole, stopped])
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    next(tmp_path.glob("damaged/checkpoints/*/__1_0.distcp")).write_bytes(b"")
    (codes, (first, second)), _ = on_ranks(2, [resumed | {"out": tmp_path / "damaged"}, resumed])
    assert codes == [2, 2] and "Cannot read the checkpoint" in first and second == ""
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_torchrun_restarts_killed_ranks_and_ends_bit_for_bit(plain, tmp_path):
    settings, options = plain | FSDP | {"resume": True}, ("--nproc-per-node", 2, "--max-restarts", 1)
    with torchrun(settings | {"out": tmp_path / "run"}, *options, script=rank_helpers.__file__) as launcher:
        code, text = finish(launcher)
    assert code == 0 and "resuming after step 3" in text, text
    on_ranks(2, [settings | {"out": tmp_path / "whole"}])
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_torchrun_says_bad_input_once(plain, tmp_path):
    with torchrun(plain | {"out": tmp_path, "data": "/no/such"}, "--nproc-per-node", 2) as launcher:
        code, text = finish(launcher)
    assert code != 0 and text.count("no such file") == 1 and "[rank" not in text, text


@pytest.mark.slow
def test_two_nodes_stop_together_and_resume(plain, tmp_path):
    settings = plain | FSDP | {"out": tmp_path / "run", "steps": 40, "checkpoint_every": 0, "resume": True}

    def node(number, port):
        options = ("--nnodes", 2, "--node-rank", number, "--nproc-per-node", 1)
        return torchrun(settings | {"cache_dir": tmp_path / f"cache {number}"}, *options, port=port)

    log = tmp_path / "run" / "metrics.jsonl"
    with node(0, port := free_port()) as first, node(1, port) as second:
        while not (log.exists() and log.read_text().count("\n") > 2):
            assert first.poll() is None, finish(first)
            time.sleep(0.01)
        second.send_signal(signal.SIGTERM)
        assert all("Continue with" in finish(launcher)[1] for launcher in (second, first))
    assert (tmp_path / "run" / "checkpoints" / f"step-{metrics(tmp_path / 'run')[-1]['step']:08d}").is_dir()

    with node(0, port := free_port()) as first, node(1, port) as second:
        assert [finish(launcher)[0] for launcher in (first, second)] == [0, 0]
    on_ranks(2, [settings | {"out": tmp_path / "whole"}])
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.gpu
@pytest.mark.parametrize("name", VARIANTS)
def test_nccl_on_gpus(plain, tmp_path, name):
    changes, tolerance = VARIANTS[name]
    settings = plain | changes | {"device": "cuda", "deterministic": True}
    outcomes = on_ranks(min(3, torch.cuda.device_count()), stopped_and_whole(tmp_path, settings))
    assert [codes[0] for codes, _ in outcomes] == [0, 143, 0], outcomes
    assert_same_run(tmp_path / "run", tmp_path / "whole")
    assert_close_run(tmp_path / "whole", alone(tmp_path / "alone", plain | changes), max(tolerance, 1e-3))


def test_fsdp_on_cpus_is_refused_where_torch_lacks_it(monkeypatch):
    monkeypatch.delattr(torch.cpu.Stream, "record_event", raising=False)
    monkeypatch.setattr(parallel, "strategy", lambda settings: "fsdp")
    with pytest.raises(InputError, match=r"runs only on GPUs.*--parallel ddp"):
        parallel.check_parallel(Settings(data="text.txt", device="cpu"), {})


def test_parallel_flags_need_torchrun(micro, tmp_path, capsys):
    assert main(flags(micro | FSDP | {"out": tmp_path})) == 2
    assert "--parallel fsdp needs torchrun" in capsys.readouterr().err
