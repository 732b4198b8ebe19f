"""Triton's numpy builder, mended to compute what a GPU computes.

As in Triton's IR, integers carry no sign: they are held as signed, and an unsigned op views them as it needs.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from fxfuse._compat.cuda import unobserved
from fxfuse.backends.triton.interpreter import rounding
from fxfuse.backends.triton.interpreter.memory import Memory, Span, poison
from fxfuse.errors import DeviceAssertError, KernelCheckError

# libdevice's functions that are neither torch.NAME nor torch.special.NAME, less any "fast_...f" or "_rn".
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(["rint", "nearbyint", "llrint"], torch.round),
    **dict.fromkeys(["finitef", "isfinited"], torch.isfinite),
    "round": lambda x: torch.where(x.frac().abs() == 0.5, x + x.frac(), x.round()),  # ties away from zero
    "exp10": lambda x: torch.pow(10, x),
    "rcp": torch.reciprocal,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "ldexp": lambda x, n: torch.from_numpy(np.ldexp(x.numpy(), n.numpy())),  # torch's overflows early
}


class SpanPointerType(tl.pointer_type):
    """A pointer type that remembers its tensor. The builder hands types on, so derived pointers do too."""

    def __init__(self, element: Any, span: Span | None) -> None:
        super().__init__(element)
        self.span = span


def _compact(*arrays: np.ndarray) -> list[np.ndarray]:
    """Each array without its broadcast copies."""
    return [a[tuple(slice(None if step else 1) for step in a.strides)] for a in arrays]


def _unsigned(data: np.ndarray) -> np.ndarray:
    return data.view(f"u{data.itemsize}")


def _numbers(handle: TensorHandle) -> np.ndarray:
    (data,) = _compact(handle.data)
    return rounding.from_bfloat16(data) if handle.dtype.is_bf16() else data


def _handle(numbers: np.ndarray, dtype: Any, shape: tuple[int, ...]) -> TensorHandle:
    if dtype.is_bf16():
        data = rounding.to_bfloat16(numbers)
    else:
        data = numbers.astype(_get_np_dtype(dtype), copy=False)
    return TensorHandle(data if data.shape == shape else np.broadcast_to(data, shape), dtype)


def _op(function: Callable[..., np.ndarray], unsigned: bool = False, dtype: Any = None) -> Any:
    """A builder method that applies `function` to its operands' values, and rounds once."""

    def method(self: Any, *operands: TensorHandle) -> TensorHandle:
        values = [_numbers(operand) for operand in operands]
        result = function(*(map(_unsigned, values) if unsigned else values))
        return _handle(result, dtype or operands[0].dtype, operands[0].data.shape)

    return method


def _in_torch(function: Callable[..., torch.Tensor], *arrays: np.ndarray) -> np.ndarray:
    with unobserved():
        return function(*(torch.from_numpy(a.copy()) for a in np.broadcast_arrays(*arrays))).numpy()


def _extremum(function: np.ufunc, tie: np.ufunc) -> Any:
    """The GPU orders -0.0 below 0.0, where numpy returns either."""
    return _op(lambda x, y: np.where(x == y, tie(_unsigned(x), _unsigned(y)).view(x.dtype), function(x, y)))


def _wrapping(function: np.ufunc) -> Any:
    return _op(lambda x, y: x ^ y if x.dtype == bool else function(x, y))


def _high_product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    wide = np.uint64 if x.itemsize < 8 else object
    return ((x.astype(wide) * y.astype(wide)) >> (8 * x.itemsize)).astype(x.dtype)


def _constant(dtype: Any) -> Any:
    return lambda self, value: _handle(np.array([value]), dtype, (1,))


class GpuLikeBuilder(InterpreterBuilder):
    def __init__(self, memory: Memory, asserts: bool) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, debug=asserts, sanitize_overflow=False)
        self.memory = memory
        self.callee = ""  # the name of the builtin being run

    def get_bf16(self, value: float) -> TensorHandle:
        # Triton's compiler reads this constant from a string with six decimals, so 1e-8 is 0 on a GPU.
        return _handle(np.array([float(f"{np.float32(value):f}")]), tl.bfloat16, (1,))

    get_uint8, get_uint16 = _constant(tl.int8), _constant(tl.int16)
    get_uint32, get_uint64 = _constant(tl.int32), _constant(tl.int64)

    create_add, create_sub = _wrapping(np.add), _wrapping(np.subtract)
    create_sdiv = _op(lambda x, y: (x - np.fmod(x, y)) // y)
    create_udiv, create_urem = _op(np.floor_divide, True), _op(np.fmod, True)
    create_lshr, create_ashr = _op(np.right_shift, True), _op(np.right_shift)
    create_minui, create_maxui = _op(np.minimum, True), _op(np.maximum, True)
    create_icmpULT, create_icmpULE = _op(np.less, True, tl.int1), _op(np.less_equal, True, tl.int1)
    create_icmpUGT, create_icmpUGE = _op(np.greater, True, tl.int1), _op(np.greater_equal, True, tl.int1)
    create_umulhi = _op(_high_product, True)
    create_minimumf = _extremum(np.minimum, np.bitwise_or)
    create_maximumf = _extremum(np.maximum, np.bitwise_and)
    create_minnumf, create_maxnumf = _extremum(np.fmin, np.bitwise_or), _extremum(np.fmax, np.bitwise_and)
    create_fma = _op(rounding.fma)
    create_erf = _op(lambda x: _in_torch(torch.erf, x))

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: np.ufunc) -> TensorHandle:
        result = op(_numbers(lhs), _numbers(rhs))
        return _handle(result, tl.int1 if result.dtype == bool else lhs.dtype, lhs.data.shape)

    def unary_op(self, arg: TensorHandle, op: np.ufunc) -> TensorHandle:
        return _op(op)(self, arg)

    def create_select(self, condition: TensorHandle, x: TensorHandle, y: TensorHandle) -> TensorHandle:
        data = np.where(*_compact(condition.data, x.data, y.data))
        dtype = SpanPointerType(x.dtype.element_ty, None) if x.dtype.is_ptr() else x.dtype
        return TensorHandle(np.broadcast_to(data, x.data.shape), dtype)

    def create_splat(self, block: Any, arg: TensorHandle) -> TensorHandle:
        return TensorHandle(np.broadcast_to(arg.data, tuple(block.shape)), arg.dtype)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[TensorHandle], result: Any, pure: bool
    ) -> TensorHandle:
        name = self.callee[5:-1] if self.callee.startswith("fast_") else self.callee.removesuffix("_rn")
        if name == "fma":
            return self.create_fma(*operands)
        function = _LIBDEVICE.get(name) or getattr(torch.special, name, None) or getattr(torch, name)
        return _handle(_in_torch(function, *map(_numbers, operands)), result.scalar, operands[0].data.shape)

    # Casts

    def cast_impl(self, source: TensorHandle, to: Any) -> TensorHandle:
        return _handle(_numbers(source), to.scalar, source.data.shape)

    def create_ui_to_fp(self, source: TensorHandle, to: Any) -> TensorHandle:
        return _handle(_unsigned(_numbers(source)), to.scalar, source.data.shape)

    def create_int_cast(self, source: TensorHandle, to: Any, signed: bool) -> TensorHandle:
        return self.cast_impl(source, to) if signed else self.create_ui_to_fp(source, to)

    def create_fp_to_si(self, source: TensorHandle, to: Any, sign: str = "") -> TensorHandle:
        # Out of range, the result is undefined on a GPU. CPU eager's is the one to agree with.
        dtype = getattr(torch, sign + to.scalar.name)
        return _handle(_in_torch(lambda x: x.to(dtype), _numbers(source)), to.scalar, source.data.shape)

    def create_fp_to_ui(self, source: TensorHandle, to: Any) -> TensorHandle:
        return self.create_fp_to_si(source, to, "u")

    def create_bitcast(self, source: TensorHandle, to: Any) -> TensorHandle:
        if to.scalar.is_ptr():
            span = getattr(source.dtype, "span", None)
            return TensorHandle(source.data, SpanPointerType(to.scalar.element_ty, span))
        return super().create_bitcast(source, to)

    # Memory

    def create_addptr(self, pointer: TensorHandle, offset: TensorHandle) -> TensorHandle:
        width = max(1, pointer.dtype.element_ty.primitive_bitwidth // 8)
        step = np.multiply(_numbers(offset), width, dtype=np.int64).view(np.uint64)
        return _handle(_numbers(pointer) + step, pointer.dtype, pointer.data.shape)

    def create_load(self, pointer: TensorHandle, *hints: Any) -> TensorHandle:
        return self.create_masked_load(pointer, self.get_int1(True), None)

    def create_store(self, pointer: TensorHandle, value: TensorHandle, *hints: Any) -> None:
        self.create_masked_store(pointer, value, self.get_int1(True))

    def create_masked_load(
        self, pointer: TensorHandle, mask: TensorHandle, other: TensorHandle | None, *hints: Any
    ) -> TensorHandle:
        element, span = pointer.dtype.element_ty, getattr(pointer.dtype, "span", None)
        dtype = _get_np_dtype(element)
        addresses, active = _compact(pointer.data, mask.data)
        if active.all():
            data = self.memory.load(addresses.ravel(), dtype, span).reshape(addresses.shape)
        else:
            junk = np.array([poison(dtype.itemsize)], f"u{dtype.itemsize}").view(dtype)
            fill = junk if other is None else _compact(other.data)[0]
            addresses, active, fill = np.broadcast_arrays(addresses, active, fill)
            data = fill.copy()
            data[active] = self.memory.load(addresses[active], dtype, span)
        return TensorHandle(np.broadcast_to(data, pointer.data.shape), element)

    def create_masked_store(
        self, pointer: TensorHandle, value: TensorHandle, mask: TensorHandle, *hints: Any
    ) -> None:
        pick = np.ravel if _compact(mask.data)[0].all() else lambda lanes: lanes[mask.data]
        self.memory.store(pick(pointer.data), pick(value.data), getattr(pointer.dtype, "span", None))

    def create_atomic_rmw(self, *args: Any) -> None:
        raise KernelCheckError("atomics are not interpreted, because their bounds would go unchecked")

    create_atomic_cas = create_atomic_rmw

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition:
            raise DeviceAssertError(message)

    def create_assume(self, condition: TensorHandle) -> None:
        if not condition:
            raise KernelCheckError("tl.assume of something false")
