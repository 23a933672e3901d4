"""Every idea that was tried for LeanAdamW, in plain torch. It serves the ablations alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_EPS = 1e-8


@dataclass(frozen=True)
class Ideas:
    """The defaults are the starting point of the ablations."""

    beta1: float = 0.9
    beta2: float = 0.999
    matrix_beta2: float | None = None  # of the second moments that a matrix's rows share
    token_beta2: float | None = None  # and of those of embedding and head
    side: str = "short"  # where the basis lies; or "input", "output"
    shared_by: str = "long"  # the side with a second moment for each index; or "input", "output"
    other_side: float = 1.0  # a matrix's remainder's weight in the span of the momentum's columns
    rank: float = 0.0625
    projection: str = "power"  # or "svd", "random"
    update_gap: int = 10
    inertia: float = 0.0  # the old basis's weight in a power iteration, beside the gradient's weight of 1
    on_refresh: str = "carry"  # or "reset", "keep"
    # Rates, as multiples of lr.
    matrix: float = 1.0
    embedding: float = 3.0
    head: float = 3.0
    vector: float = 1.0
    fan_in_power: float = 0.0  # a matrix with more inputs than outputs has its rate times (outputs / inputs) ** this
    # The weights of the two parts of a matrix's step.
    subspace: float = 1.0
    remainder: float = 1.0
    inside: str = "momentum"  # "orthogonal": its polar factor (Muon); "unit": each direction at unit length (Dion)
    fresh: float = 0.0  # the share of this step's gradient beside the momentum, as in Nesterov's method
    second_moment: str = "gradient"  # or of the "remainder"
    scaling: str = "rows"  # "rows_and_columns" (RACS); "instant": each output's row at unit length (SCALE)
    head_rule: str = "rows"  # "momentum"; "subspace"; "scale": momentum, then each token's row at unit length
    head_subspace: float | None = None  # the weight of the head's subspace, as a multiple of lr and not of its own rate
    embedding_rule: str = "rows"  # or any of those, or "adam"


class Candidate(torch.optim.Optimizer):
    def __init__(self, model: Any, lr: float, seed: int, **ideas: Any) -> None:
        self.ideas, self.generator = Ideas(**ideas), torch.Generator().manual_seed(seed)
        ends = {model.get_input_embeddings().weight: "embedding", model.get_output_embeddings().weight: "head"}
        roles = {param: ends.get(param, "matrix" if param.ndim == 2 else "vector") for param in model.parameters()}
        groups = [
            {"params": [param], "role": role, "lr": lr * getattr(self.ideas, role)} for param, role in roles.items()
        ]
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (param,) = group["params"]
            state = self.state[param]
            state["step"] = state.get("step", 0) + 1
            state["role"] = group["role"]
            param.sub_(self._direction(param.grad, state), alpha=group["lr"])

    def _direction(self, grad: Tensor, state: dict[str, Any]) -> Tensor:
        ideas, role = self.ideas, state["role"]
        rule = {"vector": "adam", "embedding": ideas.embedding_rule, "head": ideas.head_rule}.get(role)
        if rule == "adam":
            return _average(state, "first", grad, ideas.beta1) / self._root(state, "second", grad.square())
        if rule == "scale":
            return _unit_rows(_average(state, "first", grad, ideas.beta1))
        if rule in ("rows", "momentum"):
            first = grad if rule == "rows" else _average(state, "first", grad, ideas.beta1)
            return first / self._root(state, "rows", grad.square().mean(1, keepdim=True))
        if ideas.scaling == "instant" and role == "matrix":
            return _unit_rows(grad)
        outputs, inputs = grad.shape
        if role == "head" and ideas.head_subspace is not None:
            return self._split(grad, state, ideas.head_subspace / ideas.head, 1.0)
        on_inputs = {"short": outputs >= inputs, "input": True, "output": False}[ideas.side]
        by_outputs = {"long": outputs >= inputs, "input": False, "output": True}[ideas.shared_by]
        parts = (state, ideas.subspace, ideas.remainder, int(on_inputs == by_outputs))
        direction = self._split(grad, *parts) if on_inputs else self._split(grad.T, *parts).T
        return direction * min(1, outputs / inputs) ** ideas.fan_in_power

    def _split(self, grad: Tensor, state: dict[str, Any], inner: float, outer: float, shared_dim: int = 1) -> Tensor:
        """The basis spans the rows of `grad`, and a second moment is shared along `shared_dim`."""
        ideas = self.ideas
        if (state["step"] - 1) % ideas.update_gap == 0:
            self._refresh(grad, state)
        basis = state["basis"]
        low = grad @ basis
        remainder = grad - low @ basis.T
        momentum = _average(state, "first", low, ideas.beta1).lerp_(low, ideas.fresh)

        squares = (grad if ideas.second_moment == "gradient" else remainder).square()
        root = self._root(state, "rows", squares.mean(shared_dim, keepdim=True))
        if ideas.scaling == "rows_and_columns":
            root = root * self._root(state, "columns", (squares / root.square()).mean(0, keepdim=True))
        if ideas.other_side != 1 and state["role"] == "matrix":
            leading = torch.linalg.qr(momentum / root).Q
            remainder = remainder - (1 - ideas.other_side) * leading @ (leading.T @ (remainder / root)) * root
        if ideas.inside == "momentum":
            return (inner * momentum @ basis.T + outer * remainder) / root
        if ideas.inside == "orthogonal":
            left, _, right = torch.linalg.svd(momentum, full_matrices=False)
            inside = left @ right * len(grad) ** 0.5
        else:
            inside = _unit_rows(momentum.T).T
        return inner * inside @ basis.T + outer * remainder / root

    def _refresh(self, grad: Tensor, state: dict[str, Any]) -> None:
        ideas, old = self.ideas, state.get("basis")
        rank = max(1, round(ideas.rank * min(grad.shape)))
        basis = torch.randn(grad.shape[1], rank, generator=self.generator)
        if ideas.projection == "svd":
            basis = torch.linalg.svd(grad, full_matrices=False).Vh[:rank].T
        elif ideas.projection == "random":
            basis = torch.linalg.qr(basis).Q
        else:
            basis = basis if old is None else old
            for _ in range(4 if old is None else 1):
                pulled = grad.T @ (grad @ basis)
                if old is not None and ideas.inertia:
                    pulled += ideas.inertia * old * pulled.norm(dim=0)
                basis = torch.linalg.qr(pulled).Q
        state["basis"] = basis * basis.gather(0, basis.abs().argmax(0, keepdim=True)).sign()
        if old is not None and ideas.on_refresh == "carry":
            state["first"] = state["first"] @ (old.T @ state["basis"])
        elif old is not None and ideas.on_refresh == "reset":
            del state["first"]

    def _root(self, state: dict[str, Any], name: str, squares: Tensor) -> Tensor:
        own = {"matrix": self.ideas.matrix_beta2, "vector": None}.get(state["role"], self.ideas.token_beta2)
        return _average(state, name, squares, own or self.ideas.beta2).sqrt_().add_(_EPS)


def _average(state: dict[str, Any], name: str, value: Tensor, beta: float) -> Tensor:
    """A moving average, with its bias corrected."""
    if name not in state:
        state[name], state[f"{name}_count"] = torch.zeros_like(value), 0
    state[f"{name}_count"] += 1
    return state[name].lerp_(value, 1 - beta) / (1 - beta ** state[f"{name}_count"])


def _unit_rows(matrix: Tensor) -> Tensor:
    """Each row at a root mean square of 1."""
    return matrix / matrix.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
