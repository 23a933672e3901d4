"""The estimate beside each measurement. The costs of the peers that `frugal-opt memory` does not know are here.

A peer's state follows from its method. Its scratch space was read off `frugal_opt.profile`, on a CPU, on a model that
is not among those measured.
"""

from torch import nn

from benchmarks.peak_memory.settings import Setting, galore_rank, is_projected
from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.footprint import Costs
from frugal_opt.reports.estimate.llama import from_fields
from frugal_opt.reports.estimate.peers import EIGHT_BIT_ADAMW, PEERS
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.report import Report


def estimate(setting: Setting, fields: dict[str, int], device: str) -> Report:
    skeleton = from_fields(fields)
    assert skeleton is not None
    estimator, workload = Estimator(skeleton), setting.workload(device)
    peer = _PEERS.get((setting.package, setting.optimizer))
    return estimator.estimate(setting.optimizer, workload, peer and peer(estimator.module(workload), workload))


def _adafactor(model: nn.Module, workload: Workload) -> Costs:
    """A second moment for each row and each column, and a step counter. A step rebuilds their product."""
    states = [sum(param.shape) * param.element_size() + 4 for param in model.parameters()]
    return Costs(sum(states), states, max(param.nbytes for param in model.parameters()))


def _galore_torch(model: nn.Module, workload: Workload) -> Costs:
    """Two moments and a basis. Adam holds two temporaries, and an SVD four float32 copies of its matrix."""
    rank, named = galore_rank(model), list(model.named_parameters())
    states = [
        (2 * max(param.shape) + min(param.shape)) * rank * param.element_size()
        if is_projected(name)
        else 2 * param.nbytes
        for name, param in named
    ]
    dense = max(2 * param.nbytes for name, param in named if not is_projected(name))
    return Costs(sum(states), states, dense, max(16 * param.numel() for name, param in named if is_projected(name)))


_PEERS = {
    ("torch", "Adafactor"): _adafactor,
    ("bitsandbytes", "AdamW8bit"): PEERS[EIGHT_BIT_ADAMW],
    ("galore_torch", "GaLoreAdamW"): _galore_torch,
}
