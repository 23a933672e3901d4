"""What a released version stored must open whole, and go on under today's rules.

`python tests/test_stored_formats.py` writes the file of a new format version. The older files never change.
"""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map_only

import frugal_opt
from frugal_opt.numerics import newton_schulz
from frugal_opt.optimizer.versions import FORMAT_VERSION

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
    3: {"LeanAdamW": GAP, "LeanMuon": {}, "AdamSN four": {"state_bits": 4}, "AdamSN 8bit": {"state_dtype": "8bit"}},
    4: {"LeanAdamW": GAP, "LeanMuon": {}, "LeanMuon trained": {}},
}
# These take other steps than they would have then.
CORRECTED = {1: ("LeanAdamW", "AdamSN 8bit"), 2: ("LeanAdamW table", "LeanMuon", "AdamSN four"), 3: (), 4: ()}


def start(case, weights=None, **options):
    if "8bit" in case:
        pytest.importorskip("bitsandbytes")
    shapes = [(64, 64)] if "8bit" in case else [(12, 8), (8, 12), (8, 8), (6, 8)]
    if "table" in case:  # wide enough for a boost
        shapes = [(8, 32), *[(32, 2)] * 4]
    dtype = torch.bfloat16 if case.endswith(("kahan", "master")) else torch.float32
    if "trained" in case:
        weights = weights or [torch.arange(12.0)[:, None].expand(12, 8)]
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
def test_stored_state_opens_and_goes_on(version, case, float32_products, monkeypatch):
    if version <= 3:  # whose tracking moved the basis before the step
        monkeypatch.setattr("frugal_opt.stepping.batched_refresh.follows_step", lambda entry: False)
    stored = torch.load(DATA / f"optimizer-state-v{version}.pt", weights_only=True)[case]
    params, optimizer = start(case, stored["weights"], backend="torch")
    optimizer.load_state_dict(stored["optimizer"])
    is_corrected = case.startswith(CORRECTED[version])
    migrated = ("exp_avg", "exp_avg_scale", "exp_avg_absmax") if is_corrected and case.startswith("AdamSN") else ()
    for place, state in tree_map_only(int, float, stored["optimizer"]["state"]).items():
        for name in state.keys() - migrated:
            assert torch.equal(optimizer.state[params[place]][name], torch.as_tensor(state[name])), name
    # After one 8-bit step the result would depend on the library's rounding.
    later = go_on(params, optimizer, later_steps(case))
    if not is_corrected:
        torch.testing.assert_close(later, stored["later"])
        return
    for then, ours, theirs in zip(stored["weights"], later, stored["later"], strict=True):
        assert torch.cosine_similarity((ours - then).flatten(), (theirs - then).flatten(), 0) > 0.9


@pytest.mark.parametrize("case", ["Frugal", "BAdam", "GaLore"])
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


def test_leanadamw_of_version_1_gets_the_safeguards():
    _, optimizer = start("LeanAdamW")
    optimizer.load_state_dict(torch.load(DATA / "optimizer-state-v1.pt", weights_only=True)["LeanAdamW"]["optimizer"])
    todays = ("nesterov", "column_guard", "subset_guard", "max_step", "embedding_lr_scale")
    assert {name: optimizer.defaults[name] for name in todays}.items() < optimizer.param_groups[0].items()


def faulty_run(case, how):
    """30 steps of version 2, on gradients of 1 and as much noise, times a size for each column."""
    if "8bit" in case:
        pytest.importorskip("bitsandbytes")
    stored = torch.load(DATA / "faulty-runs-v2.pt", weights_only=True)[case]
    if how == "pickle":
        return pickle.loads(stored["pickle"]), stored["sizes"]
    with pytest.MonkeyPatch.context() as patch:  # to get at the state dict as it was
        patch.setattr(frugal_opt.PartitionedOptimizer, "__setstate__", torch.optim.Optimizer.__setstate__)
        saved = torch.optim.Optimizer.state_dict(pickle.loads(stored["pickle"]))
    optimizer = pickle.loads(stored["pickle"])
    optimizer.state.clear()
    optimizer.load_state_dict(saved)
    return optimizer, stored["sizes"]


def next_step(optimizer, gradient):
    (weight,) = optimizer.param_groups[0]["params"]
    before, weight.grad = weight.detach().clone(), gradient.expand_as(weight).clone()
    optimizer.step()
    return (before - weight.detach()) / 1e-3


@pytest.mark.parametrize("how", ["pickle", "state dict"])
@pytest.mark.parametrize("case", ["AdamSN 4 bits", "AdamSN 8bit"])
def test_momentum_in_few_bits_of_version_2_is_kept_without_its_wild_steps(case, how):
    optimizer, sizes = faulty_run(case, how)
    step = next_step(optimizer, torch.zeros(()))
    assert step.abs().max() < 4
    assert step[:, sizes > 0.3].mean() == pytest.approx(0.9 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("how", ["pickle", "state dict"])
def test_columns_that_leanmuon_of_version_2_held_back_get_their_steps(how):
    optimizer, sizes = faulty_run("LeanMuon", how)
    steps = [next_step(optimizer, (1 + torch.randn(16, 16)) * sizes) for _ in range(30)]
    assert torch.stack(steps[-5:])[:, :, sizes.argmax()].square().mean().sqrt() > 0.15


@pytest.mark.parametrize("how", ["pickle", "state dict"])
def test_a_group_of_version_2_that_asked_for_no_muon_goes_on_with_adamw(how):
    optimizer, sizes = faulty_run("LeanMuon without Muon", how)
    torch.testing.assert_close(next_step(optimizer, sizes), torch.ones(16, 16), rtol=0, atol=1e-3)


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
