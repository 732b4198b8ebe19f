"""Each scalar primitive's Triton text, and its cost on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fxfuse.ir.primitives import PRIMITIVES


@dataclass(frozen=True)
class TritonPrimitive:
    """`text` is a format string over the operands, or a function from their dtype to one.

    Operands are substituted as atoms, and the result needs no parentheses of its own. Kernels are built
    without contraction, and without flushing denormals.
    """

    text: str | Callable[[torch.dtype], str]
    cost: int = 1  # roughly, machine instructions for one float32 element
    fast: str | None = None  # the float32 text under numerics="fast"

    def template(self, dtype: torch.dtype, fast: bool) -> str:
        if fast and self.fast and dtype == torch.float32:
            return self.fast
        return self.text if isinstance(self.text, str) else self.text(dtype)


def _by_kind(floats: str, integers: str) -> Callable[[torch.dtype], str]:
    return lambda dtype: floats if dtype.is_floating_point else integers


def _by_width(single: str, double: str) -> Callable[[torch.dtype], str]:
    return lambda dtype: single if dtype == torch.float32 else double


def _extremum(name: str) -> TritonPrimitive:
    call = f"tl.{name}({{0}}, {{1}}"
    return TritonPrimitive(_by_kind(f"{call}, propagate_nan=tl.PropagateNan.ALL)", f"{call})"))


def _infix(symbols: dict[str, str]) -> dict[str, TritonPrimitive]:
    return {name: TritonPrimitive(f"{{0}} {symbol} {{1}}") for name, symbol in symbols.items()}


def _libdevice(**costs: int) -> dict[str, TritonPrimitive]:
    """The functions of CUDA's math library that ATen's kernels call too."""
    operands = {1: "{0}", 2: "{0}, {1}"}
    return {
        name: TritonPrimitive(f"libdevice.{name}({operands[PRIMITIVES[name].arity]})", cost)
        for name, cost in costs.items()
    }


TRITON_PRIMITIVES: dict[str, TritonPrimitive] = {
    **_infix({"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}),
    **_infix({"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}),
    "not": TritonPrimitive("~{0}"),
    "where": TritonPrimitive("tl.where({0}, {1}, {2})"),
    "fma": TritonPrimitive("tl.fma({0}, {1}, {2})"),
    # Triton's / and tl.sqrt are approximate for float32.
    "div": TritonPrimitive(_by_width("tl.div_rn({0}, {1})", "{0} / {1}"), cost=10, fast="{0} / {1}"),
    "reciprocal": TritonPrimitive("libdevice.rcp_rn({0})", cost=8, fast="1.0 / {0}"),
    "sqrt": TritonPrimitive(_by_width("tl.sqrt_rn({0})", "tl.sqrt({0})"), cost=10, fast="tl.sqrt({0})"),
    "quotient": TritonPrimitive("{0} // {1}", cost=20),
    "fmod": TritonPrimitive(_by_kind("libdevice.fmod({0}, {1})", "{0} % {1}"), cost=30),
    # Triton 3.6 computes -x as 0 - x, which loses the sign of zero.
    "neg": TritonPrimitive(_by_kind("{0} * -1.0", "-{0}")),
    "abs": TritonPrimitive("tl.abs({0})"),
    "maximum": _extremum("maximum"),
    "minimum": _extremum("minimum"),
    "fmax": TritonPrimitive("tl.maximum({0}, {1})"),
    "fmin": TritonPrimitive("tl.minimum({0}, {1})"),
    "rough_div": TritonPrimitive("{0} / {1}", cost=8),
    "rough_exp": TritonPrimitive("tl.exp({0})", cost=5),
    "philox": TritonPrimitive("philox({0}, {1}, {2}, {3}, {4}, {5})", cost=6),  # a group of four shares it
    "exp": TritonPrimitive("libdevice.exp({0})", cost=10, fast="tl.exp({0})"),
    "log": TritonPrimitive("libdevice.log({0})", cost=20, fast="libdevice.fast_logf({0})"),
    "log2": TritonPrimitive("libdevice.log2({0})", cost=25, fast="libdevice.fast_log2f({0})"),
    "log10": TritonPrimitive("libdevice.log10({0})", cost=25, fast="libdevice.fast_log10f({0})"),
    **_libdevice(floor=1, ceil=1, trunc=1, rint=1, copysign=1),
    **_libdevice(rsqrt=4, exp2=4, expm1=25, log1p=25, pow=70, hypot=25),
    **_libdevice(sin=30, cos=30, tan=30, asin=25, acos=25, atan=20, atan2=45),
    **_libdevice(sinh=25, cosh=15, tanh=20, asinh=45, acosh=45, atanh=35),
    **_libdevice(erf=28, erfc=45, erfcx=45, erfinv=25, lgamma=100),
}
