"""Ranks on loopback: under the real torchrun, or forked with its environment, which saves their imports."""

import contextlib
import gc
import importlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from recipe_helpers import SCRIPT, flags, signal_after

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}
_STEPS = {
    "pretrain_llama": "pretraining.loop.Loop.training_step",
    "finetune": "finetuning.watching.Watcher.on_step_begin",
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def on_ranks(count, commands, recipe="pretrain_llama"):
    """Run each command's settings on the same ranks. Gives, for each, every rank's exit code and printed text.

    `stop_after` sends SIGTERM to the last rank alone in that step, and `last_rank` changes that rank's flags.
    """
    from pretraining.processes import run_in_processes

    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        calls = [(recipe, rank, count, port, commands, Path(folder, str(rank))) for rank in range(count)]
        assert run_in_processes(_be_rank, calls, jobs=count) == [None] * count
        by_rank = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]
    return [tuple(map(list, zip(*outcomes, strict=True))) for outcomes in zip(*by_rank, strict=True)]


def _be_rank(recipe, rank, count, port, commands, report, slot):
    from distributed.cpu_fsdp import let_fsdp_run_on_cpus

    import pretrain_llama
    from common import ranks
    from pretraining import comparison

    os.environ.update(LOOPBACK, MASTER_PORT=str(port), WORLD_SIZE=str(count), RANK=str(rank), LOCAL_RANK=str(rank))
    pretrain_llama.plot_loss = comparison.plot_comparison = lambda *arguments: None
    let_fsdp_run_on_cpus()
    script = importlib.import_module(recipe)
    main, script.plot_loss = script.main, pretrain_llama.plot_loss
    gc.freeze()
    outcomes = []
    with ranks.joined():
        for settings in map(dict, commands):
            step, changes = settings.pop("stop_after", None), settings.pop("last_rank", {})
            text = io.StringIO()
            with (
                pytest.MonkeyPatch.context() as patch,
                contextlib.redirect_stdout(text),
                contextlib.redirect_stderr(text),
            ):
                if rank == count - 1:
                    settings |= changes
                    signal_after(_STEPS[recipe], step, signal.SIGTERM, patch.setattr)
                outcomes.append((main(flags(settings)), text.getvalue()))
    report.write_text(json.dumps(outcomes))


def _arguments(settings, options, port, script):
    addresses = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port or free_port()]
    return list(map(str, [*addresses, *options, script, *flags(settings)]))


def forking_torchrun(settings, *options, script=SCRIPT):
    """torchrun's own agent, which forks its ranks and so saves their imports. Returns its error, or None."""
    from pretraining.processes import run_in_processes

    arguments = _arguments(settings, [*options, "--run-path", "--start-method", "fork"], None, script)
    return run_in_processes(_launch, [(arguments,)], jobs=1)[0]


def _launch(arguments, slot):
    import torch.distributed.run
    from distributed.cpu_fsdp import let_fsdp_run_on_cpus

    os.environ.update(LOOPBACK)
    let_fsdp_run_on_cpus()
    gc.freeze()
    torch.distributed.run.main(arguments)


@contextlib.contextmanager
def torchrun(settings, *options, port=None, script=SCRIPT, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", *_arguments(settings, options, port, script)]
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"} | environment
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as launcher:
        try:
            yield launcher
        finally:
            if launcher.poll() is None:  # its ranks are in sessions of their own
                for process in psutil.Process(launcher.pid).children(recursive=True):
                    process.kill()
                launcher.kill()


def finish(launcher):
    text, _ = launcher.communicate(timeout=300)
    return launcher.returncode, text


def die_while_saving():
    """The recipe, except that the last rank is killed halfway through its part of the second checkpoint."""
    sys.path.insert(0, str(SCRIPT.parent))
    from torch.distributed.checkpoint import FileSystemWriter

    import pretrain_llama

    write = FileSystemWriter.write_data

    def write_half(self, plan, planner):
        written = write(self, plan, planner)
        if "step-00000006" in str(self.path):
            part = Path(self.path, written.value()[0].storage_data.relative_path)
            os.truncate(part, part.stat().st_size // 2)
            (part.parents[2] / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
    if is_last and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        FileSystemWriter.write_data = write_half
    return pretrain_llama.main()


if __name__ == "__main__":
    sys.exit(die_while_saving())
