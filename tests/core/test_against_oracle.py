"""Every class and part follows the float64 oracle across changes of subspace."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch
from core.oracle import BASES, Oracle, spec_for, window
from core.support import LOW_RANK, takes

import frugal_opt

SHAPES = [(13, 8), (8, 13), (8, 8)]
ON_REFRESH = ["reset", "keep", "carry"]
SUBSETS = ["auto", "row", "column", "tensor", 1, 5, 8, 1000]
ADAM = {"betas": (0.8, 0.9), "eps": 1e-3}


@pytest.fixture(params=[("torch", torch.float64, 1e-10), ("auto", torch.float32, 1e-5)], ids=["float64", "float32"])
def precision(request, float32_products):
    return request.param


def as_matrices(tensor, is_tucker=False):
    if tensor.ndim == 3 and not is_tucker:
        return list(tensor)
    return [tensor.reshape(len(tensor), -1) if tensor.ndim > 1 else tensor.reshape(1, -1)]


@functools.cache
def gradient(shape, seed):
    """Singular values well apart, so that float32 and float64 find the same vectors."""
    generator = torch.Generator().manual_seed(seed)
    matrices = torch.stack(as_matrices(torch.randn(shape, generator=generator, dtype=torch.float64)))
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    return (left * 4 * 0.8 ** torch.arange(values.shape[-1]) @ right).reshape(shape).float()


def drawn(state, index, count):
    keys = ("basis", "row_basis", "slots", "shifts", "exp_avg", "exp_avg_scale")
    keys = keys if "exp_avg_scale" in state else keys[:4]
    keys = [key for key in state if key in keys or key.startswith("mode")]
    return {key: state[key].reshape(count, -1)[index] for key in keys}


class Pair:
    """An optimizer and its oracles, fed the same gradients."""

    def __init__(self, name, precision, shapes=SHAPES, roles=None, **options):
        backend, self.dtype, self.tolerance = precision
        options = {"lr": 0.05, "weight_decay": 0.1} | options
        roles = roles or ["matrix"] * len(shapes)
        self.params = [torch.nn.Parameter(gradient(shape, 999).to(self.dtype).clone()) for shape in shapes]
        groups = [{"params": [param], "role": role} for param, role in zip(self.params, roles, strict=True)]
        if len(set(roles)) == 1:
            groups = [{"params": self.params, "role": roles[0]}]
        self.optimizer = getattr(frugal_opt, name)(groups, backend=backend, **options)
        self.is_tucker = options.get("tucker")
        self.oracles = [
            [
                Oracle(matrix, spec_for(name, role, options), self.is_tucker and param.ndim > 2 and param.shape)
                for matrix in as_matrices(param, self.is_tucker)
            ]
            for param, role in zip(self.params, roles, strict=True)
        ]
        self.steps = 0

    def step(self, factor=1.0, active=None, skip=(), edit=lambda grad: grad):
        for place, param in enumerate(self.params):
            grad = edit(factor * gradient(tuple(param.shape), 10 * self.steps + place).to(self.dtype))
            param.grad = None if place in skip else grad
        self.optimizer.step()
        for place, (param, oracles) in enumerate(zip(self.params, self.oracles, strict=True)):
            for index, oracle in enumerate(oracles):
                if place not in skip:
                    state = drawn(self.optimizer.state[param], index, len(oracles))
                    oracle.step(
                        as_matrices(param.grad, self.is_tucker)[index], state, active is None or place in active
                    )
                weight = as_matrices(param.detach(), self.is_tucker)[index]
                error = (weight - oracle.weight)[~oracle.undecided].abs().max()
                assert error < self.tolerance, f"step {self.steps}, shape {tuple(param.shape)}"
                assert oracle.undecided.float().mean() < 0.1
        self.steps += 1

    def run(self, steps=5):
        for _ in range(steps):
            self.step()

    def change(self, **options):
        for group in self.optimizer.param_groups:
            group.update(options)
        for oracle in itertools.chain(*self.oracles):
            oracle.spec = replace(oracle.spec, **options)


CLASSES = {
    "AdamSN": ADAM,
    "RMSPropSN": {"alpha": 0.9, "eps": 1e-3},
    "AdaGradSN": {"eps": 1e-3},
    "AdamSNSM": ADAM | {"update_gap": 2},
    "AdaGradSNSM": {"momentum": 0.8, "eps": 1e-3, "update_gap": 2},
    "SGDSM": {"momentum": 0.8, "update_gap": 2},
    "Frugal": ADAM | {"projection": "svd", "update_gap": 2},
    "GaLore": ADAM | {"update_gap": 2},
    "LeanAdamW": ADAM | {"update_gap": 2, "rank": 3},
    "LeanMuon": ADAM,
    "PartitionedOptimizer": ADAM | {"projection": "svd", "update_gap": 2, "step_size": "average", "scale": 0.5},
}
EVERY_ROLE = {
    "shapes": [(13, 8), (8, 13), (8, 13), (13, 8), (8, 13), (13, 8), (7,)],
    "roles": ["embedding", "embedding", "matrix", "matrix", "head", "head", "dense"],
}


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("name", CLASSES)
def test_each_class_in_each_role(name, maximize, precision):
    Pair(name, precision, **EVERY_ROLE, **CLASSES[name], maximize=maximize).run()


@pytest.mark.parametrize("name", [name for name in CLASSES if name != "Frugal"])
def test_defaults(name, precision):
    Pair(name, precision, shapes=[(13, 8)]).run(12)


@pytest.mark.parametrize("name", CLASSES)
def test_convolutions_and_stacked_experts(name, precision):
    Pair(name, precision, shapes=[(8, 3, 2, 2), (13, 2, 2, 2), (3, 13, 8), (2, 8, 13)], **CLASSES[name]).run(3)


@pytest.mark.parametrize("name", ["AdamSN", "AdamSNSM", "Frugal", "GaLore", "LeanAdamW"])
def test_without_bias_correction(name, precision):
    Pair(name, precision, **EVERY_ROLE, **CLASSES[name], bias_correction=False).run(3)


def test_lean_head_momentum_and_token_rate(precision):
    Pair("LeanAdamW", precision, **EVERY_ROLE, **ADAM, head_momentum=True, embedding_lr_scale=2.0).run(3)


@pytest.mark.parametrize("head_momentum", [False, True])
def test_lean_gives_a_tied_table_the_rule_of_the_head(precision, head_momentum):
    options = {"lr": 0.05, "weight_decay": 0.1, "head_momentum": head_momentum} | CLASSES["LeanAdamW"]
    pair = Pair("LeanAdamW", precision, roles=["embedding", "matrix", "dense"], **options)
    pair.oracles[0] = [Oracle(pair.params[0], spec_for("LeanAdamW", "head", options))]
    pair.run(3)


def test_lean_keeps_the_embeddings_rule_when_a_head_is_added_later(precision):
    options = {"lr": 0.05, "weight_decay": 0.1} | CLASSES["LeanAdamW"]
    pair = Pair("LeanAdamW", precision, shapes=[(13, 8)], roles=["embedding"], **options)
    pair.oracles[0] = [Oracle(pair.params[0], spec_for("LeanAdamW", "head", options))]
    pair.run(2)
    pair.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.zeros(13, 8))], "role": "head"})
    pair.run(2)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("subset", SUBSETS)
@pytest.mark.parametrize("name", ["AdamSN", "AdaGradSN", "AdamSNSM"])
def test_subsets(name, subset, reduction, precision):
    Pair(name, precision, **CLASSES[name], subset=subset, subset_reduction=reduction).run(3)


@pytest.mark.parametrize("on_refresh", ON_REFRESH)
@pytest.mark.parametrize("projection", LOW_RANK)
def test_subspace_momentum(projection, on_refresh, precision):
    Pair("AdamSNSM", precision, **CLASSES["AdamSNSM"], projection=projection, on_refresh=on_refresh, rank=3).run()


@pytest.mark.parametrize("on_refresh", ON_REFRESH)
@pytest.mark.parametrize(
    ("projection", "side"),
    [*itertools.product(LOW_RANK, ["short", "long", "input"]), *((name, "both") for name in BASES)],
)
def test_galore(projection, side, on_refresh, precision):
    Pair("GaLore", precision, **ADAM, update_gap=2, projection=projection, side=side, on_refresh=on_refresh).run()


@pytest.mark.parametrize("on_refresh", ON_REFRESH)
@pytest.mark.parametrize("projection", [*LOW_RANK, "rows", "coordinates", "cycle"])
def test_frugal_projections(projection, on_refresh, precision):
    Pair("Frugal", precision, **ADAM, update_gap=2, projection=projection, on_refresh=on_refresh, density=0.4).run()


@pytest.mark.parametrize(
    ("proj_type", "rank", "correct_bias"),
    [("std", 3, True), ("reverse_std", 3, False), ("full", 3, True), ("std", None, True)],
)
def test_galore_adamw(proj_type, rank, correct_bias, precision):
    options = {"proj_type": proj_type, "rank": rank, "correct_bias": correct_bias, "update_proj_gap": 2}
    Pair("GaLoreAdamW", precision, **EVERY_ROLE, **ADAM, **options).run(3)


@pytest.mark.parametrize("state_free", ["sign", "sgd"])
@pytest.mark.parametrize("stateful", ["adam", "sgdm", "lion"])
@pytest.mark.parametrize("projection", ["svd", "columns", "coordinates"])
def test_frugal_rules(projection, stateful, state_free, precision):
    rules = {"stateful": stateful, "state_free": state_free, "state_free_lr_scale": 0.3}
    Pair("Frugal", precision, **ADAM, update_gap=3, projection=projection, rank=3, **rules).run(4)


@pytest.mark.parametrize("subset", ["auto", "row", "column", 5])
@pytest.mark.parametrize(
    "parts",
    [
        {"projection": "svd", "side": "long", "stateful": "sgdm", "step_size": "average"},
        {"projection": "svd", "side": "both", "state_free": "sign", "step_size": "sum"},
        {"projection": "rows", "stateful": "lion", "state_free": None, "step_size": "average"},
        {"projection": "coordinates", "on_refresh": "carry", "step_size": "sum", "scale": 2.0},
        {"projection": "empty", "state_free": "sign", "step_size": "average", "state_free_lr_scale": 0.5},
    ],
    ids=lambda parts: "-".join(map(str, parts.values())),
)
def test_combinations_that_no_preset_has(parts, subset, precision):
    Pair("PartitionedOptimizer", precision, **ADAM, update_gap=2, subset=subset, **parts).run(3)


CONVOLUTIONS = [(8, 5, 3, 2), (7, 6, 2), (24, 2, 2, 1, 2)]


@pytest.mark.parametrize("on_refresh", ON_REFRESH)
@pytest.mark.parametrize("projection", BASES)
def test_galore_in_tuckers_form(projection, on_refresh, precision):
    options = {"projection": projection, "on_refresh": on_refresh, "update_gap": 2, "rank": 3, "tucker": True}
    Pair("GaLore", precision, [*CONVOLUTIONS, (4, 13, 8), (8, 13)], **ADAM, **options).run()


@pytest.mark.parametrize("rank", [0.5, 100])
def test_galore_adamw_in_tuckers_form(rank, precision):
    options = {"rank": rank, "correct_bias": True, "update_proj_gap": 2, "tucker": True}
    Pair("GaLoreAdamW", precision, CONVOLUTIONS, **ADAM, **options).run(3)


@pytest.mark.parametrize(
    "parts",
    [{"state_free": "sign"}, {"stateful": "sgdm", "step_size": "average", "column_guard": True, "orthogonalize": True}],
    ids=["sign", "guarded"],
)
def test_tuckers_form_with_other_parts(parts, precision):
    options = {"projection": "svd", "rank": 3, "update_gap": 2, "tucker": True}
    Pair("PartitionedOptimizer", precision, CONVOLUTIONS, **ADAM, **options, **parts).run(3)


@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon"])
def test_zeros_spikes_and_small_columns(name, precision):
    def sparse(grad):
        rows, columns = (torch.arange(size) + pair.steps for size in grad.shape)
        return grad * (rows[:, None] % 4 > 0) * ((rows[:, None] + 2 * columns) % 5 > 0)

    def uneven(grad):
        return grad * torch.logspace(0, -2, grad.shape[1])

    def spiked(grad):
        return uneven(grad) * torch.where(torch.arange(grad.shape[1]) == 1, 100, 1)

    pair = Pair(name, precision, **CLASSES[name])
    for edit in [uneven, uneven, spiked, sparse, sparse, *[uneven] * 5, spiked, uneven]:
        pair.step(edit=edit)


@pytest.mark.parametrize("order", ["descending", "ascending", "mirror"])
def test_badam_by_ratio(order, precision):
    Pair("BAdam", precision, **EVERY_ROLE, **ADAM, update_gap=2, update_ratio=0.4, block_order=order).run(8)


GUARDS = {"column_guard": True, "subset_guard": True, "max_step": 1.5}


def run_with_a_spike(pair):
    """The spike comes late enough for the subset guard to act, and the columns are measured again after it."""
    for factor in [1] * 8 + [8, 1, 1, 1]:
        pair.step(factor)


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_with_the_guards_that_it_offers(name, precision):
    guards = {option: value for option, value in GUARDS.items() if takes(name, option)}
    assert guards
    run_with_a_spike(Pair(name, precision, **EVERY_ROLE, **CLASSES[name], **guards))


@pytest.mark.parametrize(
    "parts",
    [
        *({"projection": name} for name in [*LOW_RANK, "rows", "coordinates"]),
        *({"projection": "svd", "side": side} for side in ("long", "input", "both")),
        *({"projection": name, "subset": subset} for name in ("svd", "whole") for subset in SUBSETS[1:6]),
        {"projection": "whole", "side": "input"},
        {"projection": "svd", "rank": 1.0},
        {"projection": "svd", "stateful": "adam", "nesterov": False, "state_free": None},
        {"projection": "svd", "subset_reduction": "sum", "step_size": "sum"},
    ],
    ids=lambda parts: "-".join(map(str, parts.values())),
)
def test_guards_with_each_part(parts, precision):
    common = {"stateful": "sgdm", "nesterov": True, "step_size": "average", "update_gap": 5, "on_refresh": "carry"}
    run_with_a_spike(Pair("PartitionedOptimizer", precision, SHAPES[:2], **ADAM, **GUARDS, **common | parts))


@pytest.mark.parametrize("idle", [0.0, 1e-6])
@pytest.mark.parametrize("name", ["AdamSN", "LeanAdamW"])
def test_the_column_guard_where_most_columns_are_idle(name, idle, precision):
    pair = Pair(name, precision, shapes=[(13, 8)], **CLASSES[name], column_guard=True)
    for _ in range(12):
        pair.step(edit=lambda grad: torch.cat([grad[:, :3], idle * grad[:, 3:]], 1))


@pytest.mark.parametrize(
    "options", [{"state_bits": 8}, {"state_bits": 32}, {"nesterov": False}, {"betas": (0.0, 0.9)}], ids=str
)
def test_muon(options, precision):
    shapes, roles = [(13, 8), (5, 131), (8, 8), (7,)], [*["matrix"] * 3, "dense"]
    Pair("LeanMuon", precision, shapes, roles, **ADAM | options).run(3)


def test_muon_without_momentum_in_each_role(precision):
    Pair("LeanMuon", precision, **EVERY_ROLE, betas=(0.0, 0.9)).run(3)


@pytest.mark.parametrize("bits", [4, 8, 32])
def test_subset_norm_with_packed_momentum(bits, precision):
    Pair("AdamSN", precision, shapes=[(131, 5), (5, 131), (2, 8, 13)], **ADAM, **GUARDS, state_bits=bits).run(3)


@pytest.mark.parametrize(
    "parts",
    [
        {"state_bits": 4},
        {"state_bits": 8, "stateful": "lion"},
        {"orthogonalize": True, "state_bits": 4, "max_step": 0.3},
        {"orthogonalize": True, "projection": "svd", "stateful": "sgdm", "column_guard": True, "update_rms": 0.4},
        {"orthogonalize": True, "stateful": "sgdm", "step_size": "average", "column_guard": True},
    ],
    ids=lambda parts: "-".join(map(str, parts.values())),
)
def test_products_and_packed_momentum_with_other_parts(parts, precision):
    Pair("PartitionedOptimizer", precision, **EVERY_ROLE, **ADAM, update_gap=2, **parts).run(3)


def test_the_guards_are_read_at_each_step(precision):
    pair = Pair("LeanAdamW", precision, **CLASSES["LeanAdamW"])
    pair.run(8)
    for name, value in {"subset_guard": False, "nesterov": False, "max_step": 0.5, "betas": (0.5, 0.7)}.items():
        pair.change(**{name: value})
        pair.step(8)


@pytest.mark.parametrize("rank", [1, 0.01, 0.45, 1.0, 8, 100])
@pytest.mark.parametrize("name", ["AdamSNSM", "Frugal"])
def test_ranks(name, rank, precision):
    Pair(name, precision, **CLASSES[name], rank=rank).run(3)


@pytest.mark.parametrize("name", ["AdamSNSM", "Frugal", "GaLore", "LeanAdamW"])
def test_zero_gradients_postpone_the_subspace(name, precision):
    pair = Pair(name, precision, **CLASSES[name])
    for factor in (0, 0, 1, 1, 0, 1, 1, 1):
        pair.step(factor)


@pytest.mark.parametrize("name", CLASSES)
def test_a_parameter_without_gradient_keeps_its_own_count(name, precision):
    pair = Pair(name, precision, **CLASSES[name])
    for skip in ([0], [], [1], [1, 2], [], []):
        pair.step(skip=skip)


def test_options_are_read_at_each_step(precision):
    pair = Pair("Frugal", precision, **CLASSES["Frugal"])
    changes = {"lr": 0.02, "betas": (0.5, 0.7), "eps": 0.1, "weight_decay": 0.5, "update_gap": 1}
    changes |= {"on_refresh": "carry", "state_free_lr_scale": 0.2, "bias_correction": False}
    for name, value in changes.items():
        pair.step()
        pair.change(**{name: value})
    pair.run(2)


@pytest.mark.parametrize("on_refresh", ["reset", "keep"])
@pytest.mark.parametrize("density", [0.0, 0.2, 0.4, 0.8, 1.0])
@pytest.mark.parametrize("order", ["descending", "ascending", "mirror"])
def test_frugal_blocks(order, density, on_refresh, precision):
    options = {"density": density, "block_order": order, "on_refresh": on_refresh, "update_gap": 2}
    pair = Pair("Frugal", precision, shapes=[*SHAPES, *SHAPES[:2]], **ADAM, **options)
    for turn in range(4):
        active = window(order, 5, round(density * 5), turn)
        pair.step(active=active)
        pair.step(active=active)
        for place, (oracle,) in enumerate(pair.oracles):
            if on_refresh == "reset" or place not in active:
                oracle.restart()


@pytest.mark.parametrize("always_train", [(), ("dense",)], ids=str)
@pytest.mark.parametrize("order", ["descending", "ascending", "mirror"])
def test_badam(order, always_train, precision):
    backend, dtype, tolerance = precision
    blocks = [[(33, 32), (33,)], [(34, 33), (34,), (34,)], [(35, 34)]]
    params = [[torch.nn.Parameter(gradient(shape, 0).to(dtype).clone()) for shape in block] for block in blocks]
    options = ADAM | {"lr": 0.05, "weight_decay": 0.1, "update_gap": 2, "block_order": order}
    optimizer = frugal_opt.BAdam(itertools.chain(*params), backend=backend, always_train=always_train, **options)
    oracles = {
        param: Oracle(*as_matrices(param), spec_for("BAdam", "matrix", options)) for param in itertools.chain(*params)
    }
    for step in range(8):
        for param in oracles:
            param.grad = gradient(tuple(param.shape), step + 1).to(dtype)
        optimizer.step()
        (active,) = window(order, 3, 1, step // 2)
        always = {param for param in oracles if always_train and param.ndim == 1}
        for param in always.union(params[active]):
            oracles[param].step(*as_matrices(param.grad))
            if step % 2 and param not in always:
                oracles[param].restart()
        for param, oracle in oracles.items():
            assert (param - oracle.weight).abs().max() < tolerance
