"""Device functions that run both compiled and under Triton's interpreter, in one process.

`triton.jit` picks one of the two for good when it is imported, and so do `tl.sum`, `tl.zeros` and `tl.cdiv`. The
kernels therefore use `DeviceFunction` and Triton's builtins only. The few operations that the interpreter gets wrong
have a twin here, which computes what a GPU does.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITFunction


class DeviceFunction(JITFunction):
    """The compiler reads its source. Only the interpreter calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._interpreted = function

    def __call__(self, *args: Any) -> Any:
        return self._interpreted(*args)

    def twin(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._interpreted = function
        return function


@DeviceFunction
def widen(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32)


@widen.twin
def _widen(values: tl.tensor) -> tl.tensor:
    if values.dtype != tl.bfloat16:
        return values.to(tl.float32)
    return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@DeviceFunction
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds float32 to the nearest, ties to even."""
    return values.to(DTYPE)


@narrow.twin
def _narrow(values: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    if dtype != tl.bfloat16:
        return values.to(dtype)
    bits = values.to(tl.uint32, bitcast=True)
    rounded = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
    return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@DeviceFunction
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, with the operands in DTYPE."""
    return tl.dot(left.to(DTYPE), right.to(DTYPE), total, input_precision=F.precision)


@product.twin
def _product(left: tl.tensor, right: tl.tensor, total: tl.tensor, dtype: tl.dtype, form: Any) -> tl.tensor:
    def operand(values: tl.tensor) -> tl.tensor:
        values = widen(values if values.dtype == dtype else narrow(widen(values), dtype))
        if form.precision == "tf32":  # tensor cores ignore the low 13 bits
            values = (values.to(tl.uint32, bitcast=True) & 0xFFFFE000).to(tl.float32, bitcast=True)
        return values

    return tl.dot(operand(left), operand(right), total, input_precision="ieee")


@DeviceFunction
def load_or_zero(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0)


@DeviceFunction
def load_again(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile that a product reads too. The modifier keeps the compiler from merging the two loads.

    On sm_90, one load that feeds both gets a shared buffer too few, and is overwritten while the tensor cores read it
    (https://github.com/triton-lang/triton/issues/6691).
    """
    return tl.load(pointers, mask, other=0.0, cache_modifier=".cg")


@load_again.twin
@load_or_zero.twin
def _load_or_zero(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask)  # the interpreter fills with zeros, and converts `other` to bfloat16 slowly


@DeviceFunction
def _add(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left + right


@DeviceFunction
def add_up(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.reduce(values, AXIS, _add)


@add_up.twin
def _add_up(values: tl.tensor, axis: int) -> tl.tensor:
    return tl.reduce(values, axis, tl.standard._sum_combine)  # the one sum that the interpreter vectorises


@DeviceFunction
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@DeviceFunction
def largest(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.reduce(values, AXIS, _larger)


@largest.twin
def _largest(values: tl.tensor, axis: int) -> tl.tensor:
    return tl.reduce(values, axis, tl.standard._elementwise_max)


@DeviceFunction
def loop_bound(scalar: tl.tensor) -> tl.tensor:
    return scalar


@loop_bound.twin
def _loop_bound(scalar: tl.tensor) -> int:
    return int(scalar.handle.data.item())  # Triton 3.6's own conversion fails under NumPy 2.4


@DeviceFunction
def aligned_pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), 16)


@aligned_pointer.twin
def _aligned_pointer(address: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    if address.handle.data.item() % 16:  # a GPU would fault
        raise RuntimeError("misaligned address")
    return address.to(tl.pointer_type(dtype))
