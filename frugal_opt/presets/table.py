"""Every optimizer class by its name."""

from frugal_opt.optimizer import PartitionedOptimizer
from frugal_opt.presets.badam import BAdam
from frugal_opt.presets.frugal import Frugal
from frugal_opt.presets.galore import GaLore, GaLoreAdamW
from frugal_opt.presets.lean import LeanAdamW
from frugal_opt.presets.muon import LeanMuon
from frugal_opt.presets.subset_norm import AdaGradSN, AdamSN, RMSPropSN
from frugal_opt.presets.subspace_momentum import SGDSM, AdaGradSNSM, AdamSNSM

CLASSES: dict[str, type[PartitionedOptimizer]] = {
    cls.__name__: cls
    for cls in (
        SGDSM,
        AdaGradSN,
        AdaGradSNSM,
        AdamSN,
        AdamSNSM,
        BAdam,
        Frugal,
        GaLore,
        GaLoreAdamW,
        LeanAdamW,
        LeanMuon,
        PartitionedOptimizer,
        RMSPropSN,
    )
}
