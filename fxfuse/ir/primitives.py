"""The one table of scalar primitives: each one's type rule, Triton text and cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fxfuse.ir.dtypes import HALVES, INTEGERS

_WIDE = frozenset([torch.float32, torch.float64])
_HALVES = frozenset(HALVES)
_INTEGERS = frozenset(INTEGERS)
_NUMBERS = _WIDE | _INTEGERS
_BITS = _INTEGERS | {torch.bool}
_SINGLE = frozenset([torch.float32])


@dataclass(frozen=True)
class Primitive:
    """All operands have one dtype (but for the condition of `where`), and by default so has the result.

    `text` is a format string over the operands, or a function from their dtype to one. Operands are
    substituted as atoms, and the result needs no parentheses of its own. Kernels are built without
    contraction, and without flushing denormals.
    """

    text: str | Callable[[torch.dtype], str]
    takes: frozenset[torch.dtype] = _WIDE
    result: torch.dtype | None = None
    cost: int = 1  # roughly, machine instructions for one float32 element
    fast: str | None = None  # the float32 text under numerics="fast"
    literals: bool = True  # whether an operand may be written as a plain Python number

    def template(self, dtype: torch.dtype, fast: bool) -> str:
        if fast and self.fast and dtype == torch.float32:
            return self.fast
        return self.text if isinstance(self.text, str) else self.text(dtype)


def _by_kind(floats: str, integers: str) -> Callable[[torch.dtype], str]:
    return lambda dtype: floats if dtype.is_floating_point else integers


def _by_width(single: str, double: str) -> Callable[[torch.dtype], str]:
    return lambda dtype: single if dtype == torch.float32 else double


def _extremum(name: str) -> Primitive:
    call = f"tl.{name}({{0}}, {{1}}"
    return Primitive(_by_kind(f"{call}, propagate_nan=tl.PropagateNan.ALL)", f"{call})"), _NUMBERS | _BITS)


def _libdevice(name: str, cost: int, operands: str = "{0}", fast: str | None = None) -> dict[str, Primitive]:
    """The function of CUDA's math library that ATen's kernels call too."""
    return {name: Primitive(f"libdevice.{name}({operands})", cost=cost, fast=fast)}


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive("{0} + {1}", _NUMBERS | _HALVES),
    "sub": Primitive("{0} - {1}", _NUMBERS | _HALVES),
    "mul": Primitive("{0} * {1}", _NUMBERS | _HALVES),
    "fma": Primitive("tl.fma({0}, {1}, {2})"),
    # Triton's / and tl.sqrt are approximate for float32.
    "div": Primitive(_by_width("tl.div_rn({0}, {1})", "{0} / {1}"), cost=10, fast="{0} / {1}"),
    "reciprocal": Primitive("libdevice.rcp_rn({0})", cost=8, fast="1.0 / {0}"),
    "sqrt": Primitive(_by_width("tl.sqrt_rn({0})", "tl.sqrt({0})"), cost=10, fast="tl.sqrt({0})"),
    # As in C, the integer quotient truncates, and the remainder has the dividend's sign.
    "quotient": Primitive("{0} // {1}", _INTEGERS, cost=20),
    "fmod": Primitive(_by_kind("libdevice.fmod({0}, {1})", "{0} % {1}"), _NUMBERS, cost=30),
    # Triton 3.6 computes -x as 0 - x, which loses the sign of zero.
    "neg": Primitive(_by_kind("{0} * -1.0", "-{0}"), _NUMBERS),
    "abs": Primitive("tl.abs({0})", _NUMBERS),
    # These order -0.0 below 0.0. NaN wins in the first two, and loses in the others.
    "maximum": _extremum("maximum"),
    "minimum": _extremum("minimum"),
    "fmax": Primitive("tl.maximum({0}, {1})"),
    "fmin": Primitive("tl.minimum({0}, {1})"),
    "eq": Primitive("{0} == {1}", _NUMBERS | _BITS, torch.bool),
    "ne": Primitive("{0} != {1}", _NUMBERS | _BITS, torch.bool),
    "lt": Primitive("{0} < {1}", _NUMBERS | _BITS, torch.bool),
    "le": Primitive("{0} <= {1}", _NUMBERS | _BITS, torch.bool),
    "and": Primitive("{0} & {1}", _BITS),
    "or": Primitive("{0} | {1}", _BITS),
    "xor": Primitive("{0} ^ {1}", _BITS),
    "not": Primitive("~{0}", _BITS),
    # A count must be less than the width.
    "shl": Primitive("{0} << {1}", _INTEGERS),
    "shr": Primitive("{0} >> {1}", _INTEGERS),
    "where": Primitive("tl.where({0}, {1}, {2})", _NUMBERS | _HALVES | _BITS),
    # Good to about 20 bits of a float32, which is plenty for a 16-bit result.
    "rough_div": Primitive("{0} / {1}", _SINGLE, cost=8),
    "rough_exp": Primitive("tl.exp({0})", _SINGLE, cost=5),
    **_libdevice("floor", 1),
    **_libdevice("ceil", 1),
    **_libdevice("trunc", 1),
    **_libdevice("rint", 1),
    **_libdevice("copysign", 1, "{0}, {1}"),
    **_libdevice("rsqrt", 4),
    **_libdevice("exp", 10, fast="tl.exp({0})"),
    **_libdevice("exp2", 4),
    **_libdevice("expm1", 25),
    **_libdevice("log", 20, fast="libdevice.fast_logf({0})"),
    **_libdevice("log2", 25, fast="libdevice.fast_log2f({0})"),
    **_libdevice("log10", 25, fast="libdevice.fast_log10f({0})"),
    **_libdevice("log1p", 25),
    **_libdevice("pow", 70, "{0}, {1}"),
    **_libdevice("hypot", 25, "{0}, {1}"),
    **_libdevice("sin", 30),
    **_libdevice("cos", 30),
    **_libdevice("tan", 30),
    **_libdevice("asin", 25),
    **_libdevice("acos", 25),
    **_libdevice("atan", 20),
    **_libdevice("atan2", 45, "{0}, {1}"),
    **_libdevice("sinh", 25),
    **_libdevice("cosh", 15),
    **_libdevice("tanh", 20),
    **_libdevice("asinh", 45),
    **_libdevice("acosh", 45),
    **_libdevice("atanh", 35),
    **_libdevice("erf", 28),
    **_libdevice("erfc", 45),
    **_libdevice("erfcx", 45),
    **_libdevice("erfinv", 25),
    **_libdevice("lgamma", 100),
}
