"""Every method in float64, one matrix at a time, written from the equations and sharing no code with the library."""

import functools
from dataclasses import dataclass, replace

import torch

from frugal_opt.projections import LOW_RANK

BASES = [name for name, projection in LOW_RANK.items() if projection.subspace == "basis"]


@dataclass(frozen=True)
class Spec:
    lr: float
    weight_decay: float = 0.0
    betas: tuple = (0.9, 0.999)
    eps: float = 1e-8
    bias_correction: bool = True
    eps_before_correction: bool = False
    maximize: bool = False
    projection: str = "whole"
    rank: int | float | None = None
    density: float = 0.25
    side: str = "short"
    update_gap: int = 200
    on_refresh: str = "reset"
    stateful: str = "adam"
    scale: float = 1.0
    state_free: str | None = None
    state_free_lr_scale: float = 1.0
    step_size: str | None = None
    subset: str | int = "auto"
    subset_reduction: str = "mean"
    nesterov: bool = False
    column_guard: bool = False
    subset_guard: bool = False
    max_step: float | None = None
    orthogonalize: bool = False
    update_rms: float | str = 0.25
    state_bits: int | None = None
    tucker: bool = False
    masks_zeros: bool = False
    block_order: str = "descending"


def spec_for(name, role, options):
    """What a class gives a role. `options` are the keywords that the class was given."""
    options = {key: value for key, value in options.items() if key != "seed"}
    if ratio := options.pop("update_ratio", None):
        share = {"projection": "cycle", "rank": ratio, "weight_decay": ratio * options["weight_decay"]}
        return Spec(**options | ({} if role == "dense" else share))
    if name == "LeanMuon":
        return muon_spec(role, options)
    if "momentum" in options:
        options["betas"] = (options.pop("momentum"), 0.0)
    if "alpha" in options:
        options["betas"] = (0.0, options.pop("alpha"))
    # By default, tables that feed no stack of layers get no boost.
    token_scale, head_momentum = options.pop("embedding_lr_scale", 1.0), options.pop("head_momentum", False)

    if name == "GaLoreAdamW":
        side = {"std": "short", "reverse_std": "long", "full": "both"}[options.pop("proj_type", "std")]
        options |= {"update_gap": options.pop("update_proj_gap"), "bias_correction": options.pop("correct_bias")}
        parts = {"projection": "svd", "scale": 0.25} if role != "dense" and options["rank"] else {}
        return Spec(**options, **parts, side=side, on_refresh="keep", eps_before_correction=True)

    momentum = {"projection": "svd", "rank": 0.25, "stateful": "sgdm", "state_free": "sgd"}
    no_momentum = {"projection": "empty", "state_free": "sgd", "bias_correction": False}
    defaults = {
        "AdamSN": {"stateful": "sgdm", "step_size": "average"},
        "RMSPropSN": no_momentum | {"step_size": "average"},
        "AdaGradSN": no_momentum | {"step_size": "sum", "eps": 1e-10},
        "AdamSNSM": momentum | {"step_size": "average"},
        "AdaGradSNSM": momentum | {"step_size": "sum", "eps": 1e-10, "bias_correction": False},
        "SGDSM": momentum | {"bias_correction": False},
        "Frugal": {"projection": "blocks", "state_free": "sign"},
        "GaLore": {"projection": "svd", "rank": 0.25, "scale": 0.25, "on_refresh": "keep"},
        "BAdam": {"update_gap": 50},
        "LeanAdamW": momentum
        | {"step_size": "average", "rank": 1 / 16, "projection": "tracking", "update_gap": 10, "on_refresh": "carry"}
        | {"scale": 0.4, "side": "input", "nesterov": True, "column_guard": True, "subset_guard": True, "max_step": 4}
        | {"masks_zeros": True},
        "PartitionedOptimizer": {"state_free": "sgd"},
    }[name]
    spec = Spec(**(defaults | options))

    if role == "matrix" or name == "BAdam" or (role == "head" and ("SN" in name or "SM" in name)):
        return spec
    if name == "LeanAdamW" and role != "dense":
        spec = replace(spec, subset="row", side="input", state_free_lr_scale=token_scale)
        spec = replace(spec, subset_guard=False, max_step=spec.max_step and 7.5 * spec.max_step)
        if role == "embedding":
            return replace(spec, projection="empty")
        if head_momentum:
            return replace(spec, projection="whole", scale=token_scale)
        return replace(spec, scale=spec.scale / 2)
    if name in ("RMSPropSN", "AdaGradSN"):
        return replace(spec, subset=1)
    if name in ("AdaGradSNSM", "SGDSM", "PartitionedOptimizer"):
        spec = replace(spec, orthogonalize=False, state_bits=None)
        return replace(spec, projection="empty" if spec.projection == "empty" else "whole", subset=1, scale=1.0)
    return Spec(spec.lr, spec.weight_decay, spec.betas, spec.eps, maximize=spec.maximize)


def muon_spec(role, options):
    own = {"state_bits": 4, "update_rms": "auto", "nesterov": True, "column_guard": True}
    if role == "matrix":
        return Spec(**(own | options), stateful="sgdm", bias_correction=False, orthogonalize=True)
    spec = spec_for("LeanAdamW", role, {key: value for key, value in options.items() if key not in own})
    return spec if spec.betas[0] or role == "dense" else replace(spec, projection="empty")


def orthogonalized(matrix):
    left, values, right = torch.linalg.svd(matrix / matrix.norm().clamp(min=1e-30), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def subset_squares(grad, subset, reduction):
    """Each coordinate's `s`: the mean or the sum of the squares in its subset."""
    rows, columns = grad.shape
    place = torch.arange(rows * columns).reshape(rows, columns)
    named = {"row": place // columns, "column": place % columns, "tensor": 0 * place}
    label = named[subset] if subset in named else place // subset
    sums = torch.bincount(label.flatten(), grad.flatten() ** 2)
    return (sums / torch.bincount(label.flatten()) if reduction == "mean" else sums)[label]


def largest_entry_positive(basis):
    return basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()


def looks_trained(matrix):
    sizes = matrix.abs()
    return any(sizes.shape[dim] * sizes.mean(dim).var(correction=0) > 3 * sizes.var(correction=0) for dim in (0, 1))


class Oracle:
    """One matrix. `basis` is (columns, rank), or (rows, columns, rank) where each row has a subspace of its own.

    In Tucker's form it is a tensor of the shape `modes`, flattened after the first, whose bases are Kronecker products.
    """

    def __init__(self, weight, spec, modes=None):
        self.modes, self.factors, self.turns = modes, None, 0
        self.weight, self.spec = weight.detach().double().clone(), spec
        self.rms = 0.25 if spec.update_rms == "auto" else spec.update_rms
        self.boost = 5 if spec.update_rms == "auto" and looks_trained(self.weight) else 1  # no test runs until it fades
        self.basis = self.row_basis = None
        self.steps = self.age = 0
        self.transposed = (weight.shape[0] < weight.shape[1]) != (spec.side == "long" or spec.projection == "rows")
        self.transposed &= spec.side != "input" and spec.projection != "cycle" and not modes
        is_wide = weight.shape[0] < weight.shape[1] and spec.side != "input"
        self.subset = spec.subset if spec.subset != "auto" else "column" if is_wide else "row"
        self.energy, self.measured, self.scales = 0, 0, torch.ones_like(self.weight)
        self.after = self.scales  # the scales that follow an orthogonalisation
        self.shared = torch.zeros_like(self.weight)
        self.undecided = torch.zeros_like(self.weight, dtype=torch.bool)  # a sign that rounding may decide
        self.restart()

    def restart(self):
        self.first = self.second = self.count = 0

    def turn(self, matrix):
        """To or from the orientation whose columns the subspace contracts."""
        return matrix.T if self.transposed else matrix

    @property
    def rank(self):
        spec = self.spec
        size = max(self.weight.shape) if spec.projection == "rows" else min(self.weight.shape)
        size = self.weight.shape[1] if spec.projection == "cycle" else size
        rank = float(spec.density) if spec.rank is None else spec.rank
        if spec.projection == "coordinates":  # that share of every row
            share = rank / size if isinstance(rank, int) else rank
            return round(share * self.turn(self.weight).shape[1])
        return min(size, rank if isinstance(rank, int) else max(1, round(rank * size)))

    @property
    def clips_rows(self):
        spec = self.spec
        has_basis = spec.projection in BASES and spec.side != "both" and not self.modes and spec.state_free != "sign"
        return has_basis and spec.subset_guard and spec.step_size and self.subset == ("row", "column")[self.transposed]

    @property
    def tracks_late(self):
        spec = self.spec
        keeps = spec.on_refresh == "keep" or (spec.on_refresh == "carry" and spec.stateful != "adam")
        return spec.projection == "tracking" and keeps and spec.side != "both" and not self.modes

    def guard_columns(self, grad):
        """Lines are scaled down to the median's root mean square, and under some rules up to a quarter of it."""
        spec, is_low_rank = self.spec, self.spec.projection not in ("whole", "empty")
        keep = spec.betas[1] ** 10 if spec.step_size != "sum" else 1
        self.along = int(self.transposed if is_low_rank else self.subset == "column" and bool(spec.step_size))
        present = grad.square().mean(self.along, keepdim=True)
        energy = self.energy + 0 * present
        self.is_first = energy == 0
        if self.steps == 10:
            energy = torch.where((energy > 64**2 * present) & (present > 0), present, energy)
        if self.steps % 10 == 0:
            energy = keep * energy + present.minimum(64 * energy / max(1, self.measured))
            self.measured = keep * self.measured + 1
        self.energy = torch.where(self.is_first, present, energy)
        self.size = (self.energy / self.measured).maximum(present / 64).sqrt()
        if self.size.any():
            scales = self.down_to(0.5)
            if spec.orthogonalize or self.clips_rows:
                raised = (self.level(0.5) / 4 / (self.size + spec.eps)).clamp(min=1).where(self.size > 0, 1)
                scales = scales.where(scales < 1, raised)
            self.scales = scales.expand_as(grad)

    def deflate(self, grad):
        spec, lines = self.spec, 1 - self.along
        weight = (1 - spec.betas[1] ** (self.steps + 1)) * (grad.shape[lines] if spec.subset_reduction == "sum" else 1)
        explained = weight * self.size.clamp(max=self.level(0.5)).square().mean()
        if not self.shared.mean() > 3.5 * explained > 0:
            return
        new = self.shared * 1.5 * explained / self.shared.mean()
        if not spec.subset_guard:
            new = self.shared.minimum(1.5 * (weight * grad.square().mean(lines, keepdim=True)).clamp(min=explained))
        self.first = self.first * self.turn((new / self.shared).nan_to_num(1).sqrt())[:, :1]
        self.shared = new

    def level(self, share):
        sizes = self.size[self.size > 0].sort(descending=True).values
        return max(sizes[int(len(sizes) * (1 - share) + 1e-9)].item() if len(sizes) else 0, self.spec.eps)

    def down_to(self, share):
        return (self.level(share) / self.size).clamp(max=1)

    def adapt(self, guarded, earlier, share):
        """`earlier` is the momentum's part of the direction, and `share` the gradient's weight in it."""

        def total(values):
            return values.sum(self.along, keepdim=True)

        squares = total(guarded**2)
        cosines = total(guarded * earlier) / (squares * (total(earlier**2) + (share / 4) ** 2 * squares)).sqrt()
        grown = self.after * (0.3 * (cosines.nan_to_num() + 0.1) * (squares > 0)).exp()
        self.after = torch.where(self.is_first, self.down_to(0.9), grown).maximum(self.down_to(0.5)).clamp(max=1)

    def choose(self, grad, drawn):
        """The new (basis, row basis). Random choices are read from `drawn`, the library's state."""
        projection, rank, both = self.spec.projection, self.rank, self.spec.side == "both"
        rows, columns = grad.shape
        if self.modes:
            self.factors = [self.factor(grad, mode, drawn) for mode in range(len(self.modes))]
            return functools.reduce(torch.kron, [each.contiguous() for each in self.factors[1:]]), self.factors[0]
        if projection == "cycle":
            self.turns += 1
            chosen = sorted(window(self.spec.block_order, columns, rank, self.turns - 1))
            return torch.eye(columns).double()[:, chosen], None
        if projection == "svd":
            left, _, right = torch.linalg.svd(grad)
            return largest_entry_positive(right[:rank].T), largest_entry_positive(left[:, :rank]) if both else None
        if projection in ("power", "tracking") and self.basis is not None:
            basis = self.iterated(grad, self.basis)
            return basis, drawn["row_basis"].double().reshape(rows, rank).clone() if both else None
        if projection in ("power", "tracking", "random", "srht"):
            row_basis = drawn["row_basis"].double().reshape(rows, rank).clone() if both else None
            return drawn["basis"].double().reshape(columns, rank).clone(), row_basis
        if projection == "topk":
            return torch.eye(columns).double()[:, grad.norm(dim=0).topk(rank).indices.sort().values], None
        slots = drawn["slots"].reshape(columns)
        if projection == "coordinates":
            slots = (slots + drawn["shifts"].reshape(rows, 1)) % columns
        return (slots[..., None] == torch.arange(rank)).double(), None

    def iterated(self, grad, basis):
        target = grad.T @ grad @ basis
        if self.spec.projection == "tracking":
            target = target / target.norm(dim=0) + basis
        return largest_entry_positive(torch.linalg.qr(target).Q)

    def factor(self, grad, mode, drawn):
        fibres = grad.reshape(self.modes).movedim(mode, 0).flatten(1)
        rank = min(self.spec.rank if isinstance(self.spec.rank, int) else self.rank, *fibres.shape)
        if self.spec.projection == "svd":
            return largest_entry_positive(torch.linalg.svd(fibres).U[:, :rank])
        if self.spec.projection in ("power", "tracking") and self.factors:
            return self.iterated(fibres.T, self.factors[mode])
        assert self.spec.projection in ("power", "tracking", "random", "srht"), "only a random basis may be copied"
        return drawn[f"mode{mode}_basis"].double().reshape(len(fibres), rank).clone()

    def refresh(self, grad, drawn):
        basis, row_basis = self.choose(grad, drawn)
        if self.spec.on_refresh == "reset" or self.basis is None:
            self.restart()
        elif self.spec.on_refresh == "carry":
            overlap = self.basis.mT @ basis
            row_overlap = torch.eye(len(self.first)).double() if row_basis is None else row_basis.T @ self.row_basis

            def moved(moment, power):
                return row_overlap**power @ (moment[:, None] @ overlap**power)[:, 0]

            second = self.second + torch.zeros_like(self.first)
            uncovered = 1 - moved(torch.ones_like(second), 2)
            self.first, self.second = moved(self.first, 1), moved(second, 2) + uncovered * second.mean(1, keepdim=True)
        self.basis, self.row_basis, self.age = basis, row_basis, 0

    def down(self, grad):
        low = (grad[:, None] @ self.basis)[:, 0]
        return low if self.row_basis is None else self.row_basis.T @ low

    def up(self, low):
        low = low if self.row_basis is None else self.row_basis @ low
        return self.turn((low[:, None] @ self.basis.mT)[:, 0])

    def corrected(self, moment, beta, count):
        return moment / (1 - beta**count) if self.spec.bias_correction else moment

    def stateful(self, low):
        beta1, beta2 = self.spec.betas
        self.count += 1
        if self.spec.stateful == "lion":
            direction = (beta1 * self.first + (1 - beta1) * low).sign()
            self.first = beta2 * self.first + (1 - beta2) * low
            return direction
        self.first = beta1 * self.first + (1 - beta1) * low
        direction = self.corrected(self.first, beta1, self.count)
        if self.spec.stateful == "sgdm":
            return beta1 * direction + (1 - beta1) * low if self.spec.nesterov else direction
        self.second = beta2 * self.second + (1 - beta2) * low**2
        if self.spec.eps_before_correction:
            return direction / (self.second.sqrt() + self.spec.eps) / self.corrected(1, beta2, self.count) ** 0.5
        return direction / (self.corrected(self.second, beta2, self.count).sqrt() + self.spec.eps)

    def round_first(self, drawn):
        """Each value goes to either of the two levels around it. The library's state says to which."""
        unit = torch.ones(())
        if self.spec.stateful == "adam":
            unit = self.second.sqrt()
        elif self.spec.stateful == "sgdm" and self.spec.step_size:
            unit = self.shared.sqrt()
        unit = unit.clamp(min=1e-19)
        (rows, columns), top = self.first.shape, 2 ** (self.spec.state_bits - 1) - 1
        codes = drawn["exp_avg"].reshape(rows, -1).long()
        if self.spec.state_bits == 4:
            codes = (torch.stack([codes % 16, codes // 16], 2).flatten(1)[:, :columns] + 8) % 16 - 8
        blocks = (self.first / unit).abs().split(64, dim=1)
        level = torch.cat([block.amax(1, keepdim=True).expand_as(block) for block in blocks], 1) / top * unit
        rounded = (-codes if self.spec.maximize else codes) * level
        assert ((rounded - self.first).abs() <= 1.0001 * level).all()
        self.first = rounded

    def state_free(self, remainder, grad):
        if self.spec.state_free != "sign":
            return remainder if self.spec.state_free == "sgd" else 0 * remainder
        if self.basis is None or self.spec.projection not in BASES:
            return remainder.sign()
        size = remainder.abs() / grad.square().mean().sqrt()
        self.undecided |= (size > 1e-9) & (size < 1e-3)
        return remainder.sign() * (size > 1e-5)

    def step(self, grad, drawn=None, active=True):
        """`active` is for blocks: whether this matrix is in the window."""
        spec = self.spec
        grad = -grad.double() if spec.maximize else grad.double()
        shares_steps = spec.step_size and self.subset != 1
        if spec.projection == "coordinates":  # either orientation is a fair draw
            self.transposed = len(drawn["shifts"]) != len(grad)
        is_low_rank, given = spec.projection not in ("whole", "empty", "blocks"), grad
        # Routine measurements, and most of tracking's refreshes after the first, follow the step.
        is_guarded = spec.column_guard and (shares_steps or spec.orthogonalize)
        measures_first = spec.orthogonalize or not self.steps or (is_low_rank and self.basis is None)
        to_track = None
        if is_guarded and measures_first:
            self.guard_columns(grad)
        # With a subspace, the step is the usual one for the weight W / root, whose gradient is G * root.
        guarded, root = grad * self.scales, self.scales.sqrt() if is_low_rank else 1
        grad = grad * root if is_low_rank else guarded
        inside, remainder, kept, earlier, share = 0, grad, 1, 0 * grad, 0
        if spec.step_size:
            squares, beta2 = subset_squares(guarded, self.subset, spec.subset_reduction), spec.betas[1]
            is_sum = spec.step_size == "sum"
            if self.clips_rows:
                usual = (self.shared if is_sum else self.corrected(self.shared, beta2, self.steps + 1)).sqrt()
                kept = (8 * (usual + spec.eps) / squares.sqrt()).clamp(max=1).where(self.shared > 0, 1)
            added = squares * kept**2
            self.shared = self.shared + added if is_sum else beta2 * self.shared + (1 - beta2) * added
            second = self.shared if is_sum else self.corrected(self.shared, beta2, self.steps + 1)
            if spec.subset_guard and shares_steps:
                second = torch.maximum(second, squares / 4)

        if spec.projection == "whole" or (spec.projection == "blocks" and active):
            before = self.first
            inside, remainder = self.stateful(grad), 0 * grad
            if spec.stateful == "sgdm" and not spec.step_size:
                beta1 = spec.betas[0]
                weight = self.corrected(beta1 if spec.nesterov else 1, beta1, self.count)
                earlier, share = earlier + weight * beta1 * before, (weight + spec.nesterov) * (1 - beta1)
            if "exp_avg_scale" in (drawn or ()):
                self.round_first(drawn)
        elif is_low_rank:
            if (self.basis is None or self.age >= spec.update_gap) and grad.any():
                if self.tracks_late and self.basis is not None:
                    to_track = grad
                else:
                    self.refresh(self.turn(grad / root * self.after.sqrt() if spec.orthogonalize else grad), drawn)
            if self.basis is not None:
                self.age += 1
                before = self.first
                inside = self.up(self.stateful(self.down(self.turn(grad * kept))))
                if spec.masks_zeros and spec.projection in BASES and self.subset == ("row", "column")[self.transposed]:
                    self.first = self.first.where(self.turn(grad).any(1, keepdim=True), before)
                remainder = grad - self.up(self.down(self.turn(grad)))
        update = root * (spec.scale * inside + spec.state_free_lr_scale * self.state_free(remainder, grad))
        if spec.masks_zeros and spec.projection in BASES and self.rank < self.turn(grad).shape[1]:
            update = update * (grad != 0)

        if spec.step_size:
            update = update / (second.sqrt() + spec.eps)
        if spec.orthogonalize:
            if spec.column_guard:
                self.adapt(guarded, earlier, share)
            adams = update.abs() / (self.size * self.scales) if spec.column_guard and share else 0 * update
            update = self.boost * self.rms * max(update.shape) ** 0.5 * orthogonalized(update)
            update = update.where(grad != 0, update.clamp(-adams.nan_to_num(0, 0), adams.nan_to_num(0, 0))) * self.after
            update = update.clamp(-16 * self.rms, 16 * self.rms)
        if spec.max_step:
            update = update.clamp(-spec.max_step, spec.max_step)
        self.weight = self.weight * (1 - spec.lr * spec.weight_decay) - spec.lr * update
        if to_track is not None:
            self.refresh(self.turn(given * self.after.sqrt() if spec.orthogonalize else to_track), drawn)
            self.age = 1
        if is_guarded and not measures_first and self.steps % 10 == 0:
            self.guard_columns(given)
            if spec.masks_zeros and self.subset == ("row", "column")[self.transposed]:
                self.deflate(given)
        self.steps += 1


def window(order, count, length, turn):
    """The blocks that are state-full in a turn."""
    ring = list(range(count))
    if order == "descending":
        ring.reverse()
    if order == "mirror":
        ring = [ring[place // 2] if place % 2 == 0 else ring[-1 - place // 2] for place in range(count)]
    return {ring[(turn * length + place) % count] for place in range(length)}
