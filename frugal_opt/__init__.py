"""Memory-efficient optimizers that drop in for `torch.optim.AdamW`.

The names below are the whole public surface, and submodules are internal. For the terms, such as role and subspace,
see docs/how-it-works.md. For the mathematics, see docs/methods.md.

Every option of an optimizer can also be set per group, and lives in `param_groups` under its own name. Options that do
not shape the state are read at each step. A bad value, a misspelt keyword or a group key that looks like an option
raises an error. A function that takes an optimizer also takes accelerate's or Lightning's wrapper of it.
"""

from frugal_opt.interop.chunked_loss import chunk_loss
from frugal_opt.interop.conversion import convert
from frugal_opt.interop.packed_loading import load_packed
from frugal_opt.interop.packed_models import pack_weights, unpack_weights
from frugal_opt.interop.sharded_checkpoint import prepare_load
from frugal_opt.interop.trainer import configure_trainer
from frugal_opt.optimizer import PartitionedOptimizer
from frugal_opt.optimizer.in_backward import step_in_backward
from frugal_opt.presets.badam import BAdam, unfreeze
from frugal_opt.presets.frugal import Frugal
from frugal_opt.presets.galore import GaLore, GaLoreAdamW
from frugal_opt.presets.lean import LeanAdamW
from frugal_opt.presets.muon import LeanMuon
from frugal_opt.presets.subset_norm import AdaGradSN, AdamSN, RMSPropSN
from frugal_opt.presets.subspace_momentum import SGDSM, AdaGradSNSM, AdamSNSM
from frugal_opt.reports.inspection import describe, state_bytes
from frugal_opt.reports.measure.profiling import profile

__version__ = "0.2.0"

__all__ = [
    "SGDSM",
    "AdaGradSN",
    "AdaGradSNSM",
    "AdamSN",
    "AdamSNSM",
    "BAdam",
    "Frugal",
    "GaLore",
    "GaLoreAdamW",
    "LeanAdamW",
    "LeanMuon",
    "PartitionedOptimizer",
    "RMSPropSN",
    "chunk_loss",
    "configure_trainer",
    "convert",
    "describe",
    "load_packed",
    "pack_weights",
    "prepare_load",
    "profile",
    "state_bytes",
    "step_in_backward",
    "unfreeze",
    "unpack_weights",
]
