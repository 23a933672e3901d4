"""Fills the `Job` struct of cpu/job.h. The kernels trust that struct, so every size is checked here."""

import math
from array import array
from collections.abc import Sequence
from ctypes import Structure, addressof, c_double, c_int64, c_uint64, sizeof

import torch
from frugal_opt.kernels.packed_scalars import packed
from torch import Tensor

from frugal_opt.backends.job import LOW_ADDRESSES, Inputs, Job, has_memory
from frugal_opt.numerics import packing
from frugal_opt.specs.view import View

STEP, PROJECT, APPLY, MEASURE = range(4)
SUBSPACES = ("whole", "empty", "basis", "columns")
SUBSETS = (None, "rows", "elements")
DTYPES = (torch.float32, torch.bfloat16)
_STATEFUL = (None, "adam", "sgdm", "lion")
_STATE_FREE = (None, "sgd", "sign")
_STATE = ("exp_avg", "exp_avg_sq", "subset_sq", "compensation", "basis")


def _struct(name: str, **fields: type) -> type:
    return type(name, (Structure,), {"_fields_": tuple(fields.items())})


def _all(kind: type, *names: str) -> dict[str, type]:
    return dict.fromkeys(names, kind)


_Tensor = _struct("Tensor", data=c_uint64, is_bfloat16=c_int64)
_Strided = _struct("StridedTensor", tensor=_Tensor, **_all(c_int64, "batch_stride", "row_stride", "column_stride"))
_Rule = _struct(
    "Rule",
    **_all(c_int64, "subspace", "rank", "stateful", "state_free", "subsets"),
    **_all(c_int64, "stochastic_weight", "stochastic_state", "packed_bits", "relative_momentum", "correction_bits"),
    **_all(c_double, "subset_weight", "sign_tolerance"),
)
_View = _struct("View", **_all(c_int64, "batch", "rows", "columns", "transposed"), start=c_int64 * 3)
_BETWEEN = ("low", "subset_squares", "row_squares", "delta", "denominator", "sign_floor", "old_subset_sq")
_Between = _struct("Between", **_all(c_uint64, *_BETWEEN))
PackedJob = _struct(
    "Job",
    **_all(_Strided, "weight", "grad"),
    **_all(_Tensor, *_STATE),
    **_all(c_uint64, "codes", "code_scales", "correction", "weight_scales", "slots", "column_scale"),
    rule=_Rule,
    view=_View,
    **_all(c_uint64, "scalars", "skip", "clip", "noise_key"),
    moment_start=c_int64 * 3,
    between=_Between,
)
JOB_BYTES = sizeof(PackedJob)


class Table:
    """Jobs side by side. What changes from step to step is written a whole column at a time."""

    def __init__(self, structs: Sequence[Structure]) -> None:
        self.jobs = (PackedJob * len(structs))(*structs)
        self._words = memoryview(self.jobs).cast("B").cast("Q")
        self._written: dict[int, list[int]] = {}

    def fill(self, inputs: Inputs) -> bool:
        """The table then points at the inputs' tensors, which the caller keeps alive. Returns whether any clips."""
        keys = [*map(id, inputs.scalars)]
        self._scalars = {key: packed(each) for key, each in dict(zip(keys, inputs.scalars, strict=True)).items()}
        addresses = {key: addressof(each) for key, each in self._scalars.items()}
        grads = [*map(Tensor.data_ptr, inputs.grads)]
        if min(grads) < LOW_ADDRESSES:
            grads = [address_of("gradient", grad) for grad in inputs.grads]
        self._write(PackedJob.grad.offset + _Strided.tensor.offset + _Tensor.data.offset, grads)
        self._write(PackedJob.scalars.offset, [*map(addresses.get, keys)])
        self._write(PackedJob.skip.offset, [0 if skip is None else skip.data_ptr() for skip in inputs.skips])
        self._write(PackedJob.clip.offset, clips := [0 if clip is None else clip.data_ptr() for clip in inputs.clips])
        self._write(PackedJob.noise_key.offset, inputs.noise_keys)
        return any(clips)

    def _write(self, offset: int, words: list[int]) -> None:
        if words != self._written.get(offset):
            self._words[offset // 8 :: JOB_BYTES // 8], self._written[offset] = array("Q", words), [*words]


def pack(job: Job, weight: Tensor, grad: Tensor, between: dict[str, Tensor | None] | None = None) -> Structure:
    """All but the `Inputs`. `weight` and `grad` are contiguous, matrices, or of the shape `job.view.stored`.

    `between` is for a single pass: the float32 tensors that the first writes or the second reads.
    """
    rule, view = job.rule, job.view
    if job.clip is not None:
        _contiguous("gradient to clip", grad, math.prod(view.shape), DTYPES)
    kinds = _STATEFUL.index(rule.stateful), _STATE_FREE.index(rule.state_free), SUBSETS.index(rule.subsets)
    numbers = rule.subset_weight if rule.subsets else 0.0, rule.sign_tolerance
    struct = PackedJob(
        weight=_codes(weight, view) if rule.weight_format.is_packed else _strided("weight", weight, view),
        grad=_strided("gradient", grad, view),
        rule=(
            SUBSPACES.index(rule.subspace),
            rule.rank,
            *kinds,
            rule.weight_format.stochastic,
            rule.stochastic_state,
            rule.packed_bits,
            rule.relative_momentum,
            rule.weight_format.bits,
            *numbers,
        ),
        view=(*view.shape, view.transposed, view.start),
        moment_start=job.moment_start,
    )
    for name, size in _state_sizes(job).items():
        # A single pass leaves low-rank moments alone, and their shard may have any size.
        if size and not (between and rule.rank and name.startswith("exp_avg")):
            tensor = job.state[name]
            dtypes = DTYPES[:1] if name == "subset_sq" and rule.subsets == "rows" else DTYPES
            setattr(struct, name, (_contiguous(name, tensor, size, dtypes), tensor.dtype is torch.bfloat16))
    batch, rows, columns = view.stored
    if bits := rule.weight_format.bits:
        size, runs = (batch * rows * width for width in packing.widths(columns, bits))
        struct.correction = _contiguous("compensation", job.state["compensation"], size, (torch.int8,))
        if rule.weight_format.is_packed:
            struct.weight_scales = _contiguous("weight_scale", job.state["weight_scale"], runs, DTYPES[1:])
    if rule.packed_bits:
        codes, scales = (batch * rows * width for width in packing.widths(columns, rule.packed_bits))
        struct.codes = _contiguous("exp_avg", job.state["exp_avg"], codes, (torch.int8,))
        struct.code_scales = _contiguous(packing.SCALES, job.state[packing.SCALES], scales, DTYPES[:1])
    if rule.subspace == "columns":
        struct.slots = _contiguous("slots", job.state["slots"], view.shape[0] * view.shape[2], (torch.int32,))
    if rule.column_guard:
        scales = job.state["column_scale"]
        struct.column_scale = _contiguous("column_scale", scales, view.shape[0] * view.shape[2], DTYPES[:1])
    for name, small in (between or {}).items():
        if small is not None:
            size = view.shape[0] * view.shape[1] * (rule.rank if name in ("low", "delta") else 1)
            setattr(struct.between, name, _contiguous(name, small, size, DTYPES[:1]))
    return struct


def _state_sizes(job: Job) -> dict[str, int]:
    rule, (batch, rows, columns) = job.rule, job.view.shape
    whole, moment = batch * rows * columns, batch * rows * (rule.rank or columns)
    return {
        "exp_avg": moment if rule.stateful and not rule.packed_bits else 0,
        "exp_avg_sq": moment if rule.stateful == "adam" else 0,
        "subset_sq": {"rows": batch * rows, "elements": whole}.get(rule.subsets or "", 0),
        "compensation": whole if rule.weight_format.is_compensated and not rule.weight_format.bits else 0,
        "basis": batch * columns * rule.rank if rule.subspace == "basis" else 0,
    }


def _codes(weight: Tensor, view: View) -> tuple[object, ...]:
    return ((_contiguous("weight", weight, math.prod(view.shape), (torch.int8,)), False),)


def _strided(name: str, tensor: Tensor, view: View) -> tuple[object, ...]:
    _, rows, columns = stored = view.stored
    strides = (rows * columns, columns, 1) if tensor.is_contiguous() else (0, *tensor.stride())[-3:]
    return (_address(name, tensor, math.prod(stored), DTYPES), tensor.dtype is torch.bfloat16), *strides


def _contiguous(name: str, tensor: Tensor, size: int, dtypes: tuple[torch.dtype, ...]) -> int:
    if not tensor.is_contiguous():
        raise RuntimeError(f"The CPU kernels need a contiguous {name}, not one with strides {tensor.stride()}.")
    return _address(name, tensor, size, dtypes)


def _address(name: str, tensor: Tensor, size: int, dtypes: tuple[torch.dtype, ...]) -> int:
    if tensor.numel() != size or tensor.dtype not in dtypes or not tensor.is_cpu:
        raise RuntimeError(
            f"The CPU kernels need a {name} of {size} elements of {' or '.join(map(str, dtypes))} on the CPU, but got "
            f"{tensor.numel()} of {tensor.dtype} on {tensor.device}."
        )
    return address_of(name, tensor)


def address_of(name: str, tensor: Tensor) -> int:
    if not has_memory(tensor):
        raise RuntimeError(
            f"A {name} of shape {tuple(tensor.shape)} has no memory of its own: it was freed, or it is a tensor "
            "subclass that wraps others. For a subclass, use backend='torch'."
        )
    return tensor.data_ptr()
