"""What holds for every class, state dtype and backend, on gradients that are far from Gaussian."""

import math

import pytest
import torch
from core.support import NAMES

import frugal_opt

LR = 1e-3
LEAN = ("LeanAdamW", "LeanMuon")
# As in their papers, these spread a row's step over all of its columns.
WITH_A_BASIS = ("AdamSNSM", "AdaGradSNSM", "SGDSM", "GaLore", "GaLoreAdamW")
SHAPES = {"tall": (96, 64), "wide": (64, 128)}

FEW_BITS = [("AdamSN", {"state_bits": 4}), ("AdamSN", {"state_bits": 8}), ("PartitionedOptimizer", {"state_bits": 4})]
SETTINGS = [
    *((name, {"state_dtype": dtype}) for name in NAMES for dtype in ("float32", "bfloat16", "8bit")),
    *FEW_BITS,
    ("AdamSN", {"state_bits": 4, "subset": 1}),
    ("AdamSN", {"state_bits": 4, "subset": 7}),
    ("LeanMuon", {"state_bits": 32}),
    ("LeanMuon", {"betas": (0.0, 0.999)}),
]


def cases(settings):
    """The interpreter is slow, so it gets only the rules whose kernels do something for these properties."""
    for name, options in settings:
        has_own_kernels = (name, options) in FEW_BITS or (name in LEAN and options == {"state_dtype": "float32"})
        for backend in ("auto", "torch", *["triton"] * has_own_kernels):
            is_central = name in (*LEAN, "AdamSN", "GaLore") or options.get("state_dtype", "float32") == "float32"
            is_slow = backend == "triton" or not (has_own_kernels if backend == "torch" else is_central)
            label = "-".join([name, *map(str, options.values()), backend])
            yield pytest.param(name, options | {"backend": backend}, id=label, marks=[pytest.mark.slow] * is_slow)


def over(settings):
    return pytest.mark.parametrize(("name", "options"), list(cases(settings)))


def only(*names):
    return [(name, options) for name, options in SETTINGS if name in names]


def moves(name, options, gradients, start=0.0, **more):
    """Each step's change of one matrix, in units of the rate."""
    if options.get("state_dtype") == "8bit":
        pytest.importorskip("bitsandbytes")
    if options.get("backend") == "triton":
        pytest.importorskip("triton")
    weight = torch.nn.Parameter(torch.full(gradients.shape[1:], start))
    sizes = {"rank": 64} if name == "GaLoreAdamW" and options.get("state_dtype") == "8bit" else {}
    own = {"GaLoreAdamW": {"rank": 16} | sizes, "Frugal": {"projection": "columns"}}.get(name, {})
    make = torch.optim.AdamW if name == "AdamW" else getattr(frugal_opt, name)
    optimizer, changes = make([weight], **{"lr": LR, "weight_decay": 0} | own | options | more), []
    for gradient in gradients:
        before, weight.grad = weight.detach().clone(), gradient
        optimizer.step()
        changes.append((weight.detach() - before) / LR)
    return torch.stack(changes)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def spread(count, orders):
    return torch.logspace(0, -orders, count)[normal(count, seed=1).argsort()]


def hard_gradients(kind, steps, shape):
    values, other = normal(steps, *shape), normal(steps, *shape, seed=2)
    return {
        "sparse": lambda: values * (other > 2.3),
        "heavy-tailed": lambda: values / other,
        "spread rows": lambda: values * spread(shape[0], 8)[:, None],
        "spread columns": lambda: values * spread(shape[1], 8),
        "after a lull": lambda: values * torch.where(torch.arange(steps) % 15 < 12, 1e-6, 1)[:, None, None],
    }[kind]()


def size_of(changes, *dims):
    return changes.square().mean(dims or None).sqrt()


@over(SETTINGS)
def test_a_weight_that_never_had_a_gradient_moves_by_decay_alone(name, options):
    for rows, columns in SHAPES.values():
        has_gradient = (normal(rows, 1, seed=3) > -0.5) & (normal(columns, seed=4) > -0.5)
        if name not in WITH_A_BASIS:
            has_gradient &= normal(rows, columns, seed=5) > 0
        elif name == "GaLoreAdamW":  # a rank above the gradient's own is filled in at random
            has_gradient = has_gradient.any(int(rows > columns), keepdim=True).expand(rows, columns)
        gradients = normal(12, rows, columns) * has_gradient
        gradients[3:] *= normal(9, rows, 1, seed=7) > -1  # nor when its row is absent from a batch
        assert moves(name, options, gradients)[:, ~has_gradient].abs().max() <= 1e-5 * (name in WITH_A_BASIS)
    decayed = moves(name, options, gradients[:3], start=1.0, weight_decay=10.0).sum(0)[~has_gradient] * LR
    torch.testing.assert_close(decayed, torch.full_like(decayed, 0.99**3 - 1))


@over(SETTINGS)
def test_motion_dies_away_when_gradients_stop(name, options):
    """One expert of a stack falls idle, and then the whole of it."""
    gradients = normal(90, 2, 64, 64)
    gradients[10:, 1], gradients[20:] = 0, 0
    ours = moves(name, options, gradients)
    assert size_of(ours[-1]) < 0.01 * size_of(ours[:10, 0])
    if name in LEAN:
        assert size_of(ours[10:, 1].sum(0)) <= size_of(moves("AdamW", {}, gradients)[10:, 1].sum(0))


@over(only(*LEAN))
def test_a_weight_that_is_masked_in_mid_run_comes_to_rest_as_under_adamw(name, options):
    is_masked = (normal(96, 64, seed=5) > 0.5) | (torch.arange(96) < 20)[:, None] | (torch.arange(64) < 20)
    gradients = normal(80, 96, 64)
    gradients[10:, is_masked] = 0
    ours, adamws = (moves(*each, gradients)[10:, is_masked] for each in ((name, options), ("AdamW", {})))
    assert size_of(ours.sum(0)) <= size_of(adamws.sum(0))
    assert ours[-1].abs().mean() < 0.002  # stochastic rounding lets momentum fade on average


def longest_step(name, options, shape):
    """As docs/methods.md states it. Adam's own is 7.3, and one value may take the step of its whole subset."""
    if name in LEAN:
        return 4
    root = math.sqrt({"auto": min(shape)}.get(subset := options.get("subset", "auto"), subset))
    shared = {"AdaGradSN": 1, "AdamSN": 7.3, "RMSPropSN": 32, "AdaGradSNSM": 2, "AdamSNSM": 40}
    return shared[name] * root if name in shared else 7.3 * (2 if name == "GaLoreAdamW" else 1)


@over([(name, options) for name, options in SETTINGS if name != "SGDSM"])
def test_no_step_exceeds_the_stated_multiple_of_the_rate(name, options):
    kinds = ("sparse", "heavy-tailed", "spread rows", "spread columns", "after a lull")
    for kind, shape in zip(kinds, [*SHAPES.values()] * 3, strict=False):
        longest = moves(name, options, hard_gradients(kind, 30, shape)).abs().max()
        assert longest <= 1.001 * longest_step(name, options, shape), kind


@pytest.mark.parametrize("kind", ["spread rows", "spread columns"])
@over([each for each in SETTINGS if each[0] != "LeanMuon" and ("state_bits" in each[1] or "8bit" in each[1].values())])
def test_rounding_noise_is_never_magnified(name, options, kind):
    exact = {key: value for key, value in options.items() if key not in ("state_bits", "state_dtype")}
    exact |= {"rank": 64} if name == "GaLoreAdamW" else {}
    for shape in SHAPES.values():
        gradients = hard_gradients(kind, 25, shape)
        ours, theirs = (moves(name, each, gradients)[10:].abs().max() for each in (options, exact))
        assert ours < (2 if name in ("AdamSN", "PartitionedOptimizer") else 4) * theirs


@over([*FEW_BITS, ("AdamSN", {"state_dtype": "8bit"}), ("BAdam", {"state_dtype": "8bit"})])
def test_a_small_column_keeps_its_momentum_in_few_bits(name, options):
    steady = (normal(64, 128, seed=6).sign() + normal(30, 64, 128)) * spread(128, 4)
    ours, exact = (moves(name, each, steady).sum(0) for each in (options, {}))
    assert ((ours - exact).norm(dim=0) / exact.norm(dim=0)).max() < 0.25


@pytest.mark.parametrize("large", [1, 8, 24, 40, "spread"])
@over(only(*LEAN))
def test_no_column_loses_its_step_to_the_others_scale(name, options, large):
    sizes = spread(64, 6) if large == "spread" else torch.where(torch.arange(64) < large, 1, 1e-4)
    steady = normal(96, 64, seed=6) if options.get("betas", [1])[0] else 0
    steps = 50 if large != 1 or options.get("betas", [1])[0] else 300
    gradients = (steady + normal(steps, 96, 64)) * sizes
    assert size_of(moves(name, options, gradients)[-10:], 0, 1).min() > 0.1


@pytest.mark.parametrize("step", [13, 20], ids=["between measurements", "at one"])
@pytest.mark.parametrize("where", [(slice(None), 5), (7, slice(None)), (7, 5)], ids=["column", "row", "element"])
@over([(name, {"state_dtype": "float32"}) for name in LEAN])
def test_one_outlier_costs_no_weight_its_step_for_long(name, options, where, step):
    gradients = normal(110, 96, 64)
    calm = moves(name, options, gradients)[-10:]
    gradients[(step, *where)] *= 1e4
    changes = moves(name, options, gradients)[-10:]
    for dims in ((0, 1), (0, 2)):
        shares = size_of(changes, *dims) / size_of(calm, *dims)
        least, next_least = shares.sort().values[:2]  # the outlier's own column, which AdamW would stop, may be slower
        assert least > 1 / 3 and next_least > 0.5 and shares.max() < 2


@pytest.mark.parametrize("name", LEAN)
def test_a_lasting_rise_of_the_gradient_is_followed(name):
    gradients = normal(200, 96, 64)
    gradients[40:] *= 1e3
    assert 0.7 < size_of(moves(name, {}, gradients)[-10:]) / size_of(moves(name, {}, gradients[40:])[-10:]) < 1.5


def large_column(gradients, steps, factor=1e3):
    gradients[steps, ..., 5] *= factor


UNSEEN = {
    "grows for good": ("matrix", lambda gradients: large_column(gradients, slice(53, None))),
    "wakes up": ("matrix", lambda gradients: large_column(gradients, slice(53), 1e-5)),
    "is large between all measurements": ("matrix", lambda gradients: large_column(gradients, slice(3, None, 10))),
    "is in a late expert": (
        "matrix",
        lambda gradients: (large_column(gradients, slice(None)), gradients[:3, 1].zero_()),
    ),
    "spikes in a head": ("head", lambda gradients: large_column(gradients, 53, 1e4)),
    "spikes in an embedding": ("embedding", lambda gradients: large_column(gradients, 53, 1e4)),
}


@pytest.mark.parametrize("case", UNSEEN)
@pytest.mark.parametrize("name", LEAN)
def test_a_large_column_that_no_measurement_saw_stalls_no_other(name, case):
    (role, edit), gradients = UNSEEN[case], normal(130, 2, 64, 64)
    calm = moves(name, {"role": role}, gradients)[-3:, 1, :, 6:]
    edit(gradients)
    assert 0.5 < size_of(moves(name, {"role": role}, gradients)[-3:, 1, :, 6:]) / size_of(calm) < 2


@pytest.mark.parametrize("name", LEAN)
def test_an_outlier_in_the_first_gradient_does_not_stop_its_column(name):
    gradients = normal(250 if name == "LeanMuon" else 60, 96, 64)
    gradients[0, 7, 5] *= 1e4
    sizes = size_of(moves(name, {}, gradients)[-10:], 0, 1)
    assert sizes[5] > sizes.median() / 2
