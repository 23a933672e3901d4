"""Computes memory from shapes alone."""

from typing import Any

from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.workload import Workload


def estimate_peak(
    model: str, optimizer: str, options: dict[str, Any], is_classifier: bool = False, **workload: Any
) -> tuple[int, tuple[str, ...]]:
    """The peak in bytes, and what it leaves out. `workload` has the fields of `Workload`."""
    estimator, settings = Estimator(model, is_classifier, options), Workload(**workload)
    report = estimator.estimate(optimizer, settings._replace(state_dtype=options.get("state_dtype")))
    return report.peak_bytes, estimator.left_out
