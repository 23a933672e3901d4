"""What a released version stored must open whole, and go on as it would have.

`python tests/test_stored_formats.py` writes the file of a new format version. The older files never change.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map_only

import frugal_opt
from frugal_opt.numerics import newton_schulz
from frugal_opt.optimizer.versions import FIRST_RULE, FORMAT_VERSION

DATA = Path(__file__).parent / "data"
GAP = {"update_gap": 2}
FIRST_CASES = {
    **{name: {} for name in ("AdamSN", "RMSPropSN", "AdaGradSN")},
    **dict.fromkeys(("LeanAdamW", "AdamSNSM", "AdaGradSNSM", "SGDSM", "Frugal", "GaLore", "BAdam"), GAP),
    "GaLoreAdamW": {"rank": 2, "update_proj_gap": 2, "proj_type": "full"},
    "PartitionedOptimizer": {"projection": "random", "step_size": "sum", "subset": 5, **GAP},
    "Frugal columns": {"projection": "columns", **GAP},
    "Frugal coordinates": {"projection": "coordinates", **GAP},
    "LeanAdamW kahan": {"rounding": "kahan", **GAP},
    "BAdam master": {"master_weights": True, "freeze_inactive": True, **GAP},
    "AdamSN 8bit": {"state_dtype": "8bit"},
}
# Each version's file holds the kinds of state that it brought.
CASES_BY_VERSION = {
    1: FIRST_CASES,
    2: {
        "LeanAdamW": GAP,
        "LeanAdamW kahan": {"rounding": "kahan", **GAP},
        "LeanAdamW table": GAP,
        "LeanMuon": {},
        "LeanMuon eight": {"state_bits": 8},
        "AdamSN four": {"state_bits": 4},
        "AdamSNSM": {"column_guard": True, "subset_guard": True, "max_step": 2.0, **GAP},
    },
}


def start(case, weights=None, **options):
    if "8bit" in case:
        pytest.importorskip("bitsandbytes")
    shapes = [(64, 64)] if "8bit" in case else [(12, 8), (8, 12), (8, 8), (6, 8)]
    if "table" in case:  # wide enough for a boost
        shapes = [(8, 32), *[(32, 2)] * 4]
    dtype = torch.bfloat16 if case.endswith(("kahan", "master")) else torch.float32
    weights = weights or [torch.zeros(shape, dtype=dtype) for shape in shapes]
    params = [torch.nn.Parameter(weight.clone()) for weight in weights]
    groups = [{"params": params, "role": "matrix"}]
    if "table" in case:
        groups = [{"params": params[:1], "role": "embedding"}, {"params": params[1:], "role": "matrix"}]
    return params, getattr(frugal_opt, case.split()[0])(groups, **options)


def go_on(params, optimizer, steps):
    for step in steps:
        for param in params:
            gradient = torch.arange(param.numel(), dtype=torch.float64).square().add(step).mul(step + 1).sin()
            param.grad = gradient.view(param.shape).to(param.dtype) if param.requires_grad else None
        optimizer.step()
    return [param.detach().clone() for param in params]


@pytest.mark.parametrize(
    ("version", "case"),
    [(version, case) for version in range(1, FORMAT_VERSION + 1) for case in CASES_BY_VERSION[version]],
)
def test_stored_state_opens_and_goes_on(version, case, float32_products):
    stored = torch.load(DATA / f"optimizer-state-v{version}.pt", weights_only=True)[case]
    params, optimizer = start(case, stored["weights"], backend="torch")
    optimizer.load_state_dict(stored["optimizer"])
    expected = tree_map_only(int, lambda count: torch.tensor(float(count)), stored["optimizer"]["state"])
    torch.testing.assert_close(optimizer.state_dict()["state"], expected, rtol=0, atol=0)
    # After one 8-bit step the result would depend on the library's rounding.
    torch.testing.assert_close(go_on(params, optimizer, later_steps(case)), stored["later"])


@pytest.mark.parametrize("case", ["LeanAdamW", "Frugal", "BAdam", "GaLore"])
def test_a_sharded_checkpoint_with_integer_counts_goes_on(tmp_path, case):
    stored = torch.load(DATA / "optimizer-state-v1.pt", weights_only=True)[case]
    dcp.save({"optimizer": stored["optimizer"]}, checkpoint_id=tmp_path)
    params, optimizer = start(case, stored["weights"], backend="torch", **FIRST_CASES[case])
    frugal_opt.prepare_load(optimizer, tmp_path)
    loaded = optimizer.state_dict()
    loaded["state"] = {str(key): state for key, state in loaded["state"].items()}
    dcp.load({"optimizer": loaded}, checkpoint_id=tmp_path)
    optimizer.load_state_dict(loaded | {"state": {int(key): state for key, state in loaded["state"].items()}})
    counts = [stored["optimizer"]["state"][place]["step"] for place in range(len(params))]
    assert [int(optimizer.state[param]["step"]) for param in params] == counts
    torch.testing.assert_close(go_on(params, optimizer, later_steps(case)), stored["later"])


def test_a_group_that_an_old_run_adds_later_has_its_rule():
    saved = torch.load(DATA / "optimizer-state-v1.pt", weights_only=True)["LeanAdamW"]["optimizer"]
    for _ in range(2):  # the second checkpoint has version 2
        _, optimizer = start("LeanAdamW")
        optimizer.load_state_dict(saved)
        saved = optimizer.state_dict()
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.zeros(8, 8))]})
        assert all(FIRST_RULE.items() <= group.items() for group in optimizer.param_groups)


def later_steps(case):
    return range(3, 4 if "8bit" in case else 6)


if __name__ == "__main__":
    import copy

    newton_schulz.operand_dtype = lambda *_: torch.float32  # as in the test, so that every machine agrees
    cases = {}
    for case, options in CASES_BY_VERSION[FORMAT_VERSION].items():
        params, optimizer = start(case, lr=0.01, backend="torch", **options)
        cases[case] = {
            "weights": go_on(params, optimizer, range(3)),
            "optimizer": copy.deepcopy(optimizer.state_dict()),
        }
        cases[case]["later"] = go_on(params, optimizer, later_steps(case))
    with open(DATA / f"optimizer-state-v{FORMAT_VERSION}.pt", "xb") as file:
        torch.save(cases, file)
