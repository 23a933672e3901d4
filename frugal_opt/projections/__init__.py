"""The ways to choose a subspace. A new one is a class in this folder and an entry in `LOW_RANK`."""

from frugal_opt.projections import bases, selections
from frugal_opt.projections.traits import AllOrNothing, LowRank, Projection

LOW_RANK: dict[str, LowRank] = {
    "svd": bases.TopSingular(),
    "power": bases.PowerIteration(),
    "tracking": bases.Tracking(),
    "random": bases.RandomBasis(),
    "srht": bases.RandomHadamard(),
    "topk": selections.LargestColumns(),
    "columns": selections.RandomColumns(),
    "rows": selections.RandomRows(),
    "coordinates": selections.RandomCoordinates(),
    "cycle": selections.ColumnsInTurn(),
}
PROJECTIONS: dict[str, Projection] = {
    "whole": AllOrNothing("whole"),
    "empty": AllOrNothing("empty"),
    "blocks": AllOrNothing("whole", turns_by="matrix"),
    "layers": AllOrNothing("whole", turns_by="layer"),
    **LOW_RANK,
}
