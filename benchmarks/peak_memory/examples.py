"""The computed figures of the manual's page, so that they follow the estimate."""

from frugal_opt.reports.estimate import findings, headroom
from frugal_opt.reports.estimate.estimator import Estimator, load_skeleton
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.render.estimate_text import estimate_text
from frugal_opt.reports.render.text import table
from frugal_opt.reports.report import Budget

_CARD = 24_000_000_000


def by_name() -> dict[str, str]:
    estimator, given = Estimator(load_skeleton("llama-3-8b")), Workload(seq_len=2048, grad_accumulation=8)
    found = findings.find(estimator, given, Budget(_CARD, headroom.for_budget(_CARD, "cuda")), 1e-5)
    verdict = "\n\n".join(estimate_text("llama-3-8b", found, everything=False).split("\n\n")[1:3])

    lean = given._replace(dtype="bfloat16", step_in_backward=True, activation_checkpointing=True)
    workloads = {
        "The ordinary loss": lean,
        "The chunked loss": lean._replace(chunked_loss=True),
        "The chunked loss, where the kernels cannot run": lean._replace(chunked_loss=True, backend="torch"),
    }
    peaks = {name: estimator.estimate("LeanAdamW", workload).at_peak for name, workload in workloads.items()}
    rows = [[name, *(f"{size / 1e9:.2f}" for size in (*peak[:-1], peak.total))] for name, peak in peaks.items()]
    header = ["At the peak, GB", "weights", "gradients", "state", "activations", "scratch", "total"]
    return {"verdict": f"```text\n{verdict}\n```", "llama-3-8b": table(header, rows, markdown=True)}
