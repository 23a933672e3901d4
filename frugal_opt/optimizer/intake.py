"""Takes in the parameters that a user hands over, and refuses those that cannot be trained."""

from collections.abc import Iterable

from torch import Tensor, nn

from frugal_opt import layout
from frugal_opt.compat import wrappers
from frugal_opt.layout.roles import Finding, findings_in
from frugal_opt.optimizer import overlap
from frugal_opt.specs import Group
from frugal_opt.stepping import freezing
from frugal_opt.stepping.allocation import untrainable
from frugal_opt.stepping.entry import ParamEntry


class KnownParameters:
    """Knows the parameters of the groups so far, so that a new group is checked without a pass over all of them."""

    def __init__(self, groups: list[Group]) -> None:
        self._ids = {id(param) for group in groups for param in group["params"]}

    def check(self, group: Group, earlier: list[Group]) -> None:
        # A wrapper may have swapped a parameter since, so a match is confirmed.
        if not self._ids.isdisjoint(map(id, group["params"])):
            self._ids = KnownParameters(earlier)._ids
            if not self._ids.isdisjoint(map(id, group["params"])):
                raise ValueError("some parameters appear in more than one parameter group")
        _check_parameters(group, first=len(self._ids))
        self._ids.update(map(id, group["params"]))


def awaits_layout(group: Group) -> bool:
    return "format_version" in group and "param_shapes" not in group


def forget_stale_roles(stale: list[Group]) -> None:
    """Takes the groups whose parameters no longer have the shapes that were noted."""
    for group in stale:
        if "param_shapes" not in group and not awaits_layout(group):
            raise ValueError("A group was put into param_groups directly. Add it with add_param_group.")
        wrappers.refuse_flattened(group)
    for group in stale:
        before = [len(shape) for shape in group.get("param_shapes", ())]
        if before != [param.ndim for param in group["params"][: len(before)]]:
            group["param_roles"] = []


def refuse_overlap(entries: list[ParamEntry]) -> None:
    trained = [entry for entry in entries if freezing.gets_gradients(entry)]
    pair = overlap.find([entry.param for entry in trained])
    if pair is None:
        return
    one, other = (trained[place].label for place in pair)
    if pair[0] == pair[1]:
        raise ValueError(
            f"Several elements of {one} share one place in memory, as after expand(). "
            "Make it a parameter of its own with clone()."
        )
    raise ValueError(
        f"The memory of {one} overlaps that of {other}, so one update would overwrite the other. To tie them, "
        "use one Parameter in both places. To part them, clone() one."
    )


def _check_parameters(group: Group, first: int) -> None:
    _drop_duplicates(group)
    _refuse_lazy(group["params"])
    wrappers.refuse_flattened(group)
    for position, param in enumerate(group["params"]):
        if param.requires_grad and (reason := untrainable(param.dtype)):
            raise ValueError(f"{layout.label(group, position, first + position)} {reason}")


def group_of(module: nn.Module, keep_findings_in: dict[int, Finding] | None = None) -> Group:
    named = list(module.named_parameters())
    if not named:
        raise ValueError(f"optimizer got an empty parameter list: this {type(module).__name__} has no parameters")
    _refuse_lazy(param for _, param in named)
    findings = findings_in(module)
    if keep_findings_in is not None:
        keep_findings_in.update(zip(map(id, module.parameters()), findings, strict=True))
    return {"params": named, "param_roles": [finding.role for finding in findings]}


def _refuse_lazy(params: Iterable[Tensor]) -> None:
    if any(map(nn.parameter.is_lazy, params)):
        raise ValueError("The model has lazy parameters, whose shapes are not known yet. Run one forward pass first.")


def _drop_duplicates(group: Group) -> None:
    """A tied weight that is listed twice is stepped once."""
    firsts = {param: position for position, param in reversed(list(enumerate(group["params"])))}
    if len(firsts) < len(group["params"]):
        for key in ("params", "param_names"):
            if key in group:
                group[key] = [group[key][position] for position in sorted(firsts.values())]
