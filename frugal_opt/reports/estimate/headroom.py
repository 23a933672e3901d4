"""What a GPU needs beyond its tensors. These are rules of thumb, and not measurements."""

from frugal_opt.reports.render.text import format_bytes

CONTEXT_BYTES = 1_000_000_000
FRAGMENTATION = 0.05  # of the budget
MOST = 0.25  # of the budget, so that a share of a card can be asked about


def for_budget(budget: int, device: str) -> int:
    return round(min(CONTEXT_BYTES + FRAGMENTATION * budget, MOST * budget)) if device == "cuda" else 0


RULE = (
    f"The headroom is a rule of thumb: {format_bytes(CONTEXT_BYTES)} for the CUDA context and {FRAGMENTATION:.0%} of "
    f"the budget for fragmentation, and at most {MOST:.0%} of the budget. --headroom sets another."
)
