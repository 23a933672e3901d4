"""Measures the peak memory of one of DDP's replicas, with and without stepping in backward.

    torchrun --nproc-per-node 2 benchmarks/replica_memory.py
    torchrun --nproc-per-node 2 benchmarks/replica_memory.py --model llama-350m --device cuda

On a CPU the peak is the process's resident size, and on a GPU that of torch's allocator. It includes the weights.
"""

import argparse
import ctypes
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))  # last, so that an installed frugal_opt and its kernels come first
sys.path.insert(0, str(ROOT / "recipes"))  # first, since the folder of this script has a `common` too

import frugal_opt  # noqa: E402
from benchmarks.peak_memory.settings import MODELS  # noqa: E402
from common import ranks  # noqa: E402
from common.memory import PeakMemory  # noqa: E402
from frugal_opt.reports.render.text import table  # noqa: E402

STEPS, SEQ_LEN = 2, 32
_M_MMAP_THRESHOLD = -3  # of glibc's malloc.h


class Setting(NamedTuple):
    wrapping: dict[str, Any] | None = None
    micro_batches: int | None = None  # None for ordinary steps
    handle_first: bool = True


SETTINGS = {
    "DDP": Setting({}),
    "DDP with `gradient_as_bucket_view`": Setting({"gradient_as_bucket_view": True}),
    "DDP, and then `step_in_backward`": Setting({}, 1, handle_first=False),
    "`step_in_backward`, and then DDP": Setting({}, 1),
    "The same in 2 micro-batches": Setting({}, 2),
    "`step_in_backward` with no DDP": Setting(None, 1),
}


def measure(setting: Setting, fields: dict[str, int], device: torch.device) -> list[float]:
    """The peaks of the set-up and of training, in bytes a parameter."""
    memory = PeakMemory(device)
    memory.reset()
    with device:
        model = LlamaForCausalLM(LlamaConfig.from_dict(fields | {"use_cache": False}))
    trained: Any = model
    optimizer, passes = frugal_opt.LeanAdamW(model), setting.micro_batches or 1
    if setting.wrapping is not None and not setting.handle_first:
        trained = DistributedDataParallel(model, **setting.wrapping)
    if setting.micro_batches:
        frugal_opt.step_in_backward(optimizer, 1.0, micro_batches=passes)
    if setting.wrapping is not None and setting.handle_first:
        trained = DistributedDataParallel(model, **setting.wrapping)
    set_up = memory.read()
    memory.reset()
    for _ in range(STEPS):
        for tokens in torch.randint(fields["vocab_size"], (passes, 1, SEQ_LEN), device=device):
            (trained(input_ids=tokens, labels=tokens).loss / passes).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [ranks.largest(peak) / model.num_parameters() for peak in (set_up, memory.read())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="194m", choices=MODELS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "step_in_backward runs on one of")  # as the last setting is meant to
    with ranks.joined():
        if not ranks.are_joined():
            parser.error("Start this with torchrun.")
        if args.device == "cuda":
            torch.cuda.set_device(ranks.rank_on_node())
        elif sys.platform == "linux":  # glibc would keep freed blocks of up to 32 MiB resident
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**14)
        device, fields = torch.device(args.device), MODELS[args.model]
        measure(Setting({}, 1), fields | {"num_hidden_layers": 1}, device)  # pages in the libraries' code
        rows = [[name, *(f"{peak:.2f}" for peak in measure(each, fields, device))] for name, each in SETTINGS.items()]
        if ranks.rank() == 0:
            print(table(["Bytes a parameter, float32", "Set-up", "Training"], rows, markdown=True))


if __name__ == "__main__":
    main()
