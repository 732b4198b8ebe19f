"""Sums, products, signs and rounding."""

import math

import torch

from fxfuse.ir.dtypes import FLOATS, NUMBERS, WIDE_FLOATS
from fxfuse.ir.expr import Expr, apply, bitcast, const, where
from fxfuse.lower.elementwise import devices
from fxfuse.lower.elementwise.devices import fma
from fxfuse.lower.elementwise.table import Argument, Context, Element, convert, kind, known, lowers, need

_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def operand(ctx: Context, x: Argument, unrounded: devices.Difference[tuple[str, ...]]) -> Expr:
    return convert(x, ctx.opmath) if kind(x) in unrounded[ctx] else ctx.operand(x)


def _add_scaled(ctx: Context, left: Argument, right: Argument, alpha: Argument, negate: bool) -> Expr:
    a, b = (operand(ctx, x, devices.UNROUNDED_ADDEND) for x in (left, right))
    if ctx.dtype == torch.bool:
        return a | (ctx.scalar(alpha) & b)
    if alpha == 1:
        return a - b if negate else a + b
    if negate:
        alpha = Element(-alpha.value, alpha.kind) if isinstance(alpha, Element) else -alpha
    rounds_once = not ctx.half or devices.ALPHA_ROUNDS_ONCE[ctx] or alpha == -1
    need(rounds_once, "CPU eager rounds it differently from element to element")
    scale = ctx.scalar(alpha)
    return fma(b, scale, a) if ctx.dtype in FLOATS else a + b * scale


lowers("add.Tensor add.Scalar")(lambda ctx, a, b, alpha=1: _add_scaled(ctx, a, b, alpha, False))
lowers("sub.Tensor sub.Scalar", NUMBERS)(lambda ctx, a, b, alpha=1: _add_scaled(ctx, a, b, alpha, True))
lowers("rsub.Tensor rsub.Scalar", NUMBERS)(lambda ctx, a, b, alpha=1: _add_scaled(ctx, b, a, alpha, True))


@lowers("mul.Tensor mul.Scalar")
def multiply(ctx: Context, left: Argument, right: Argument) -> Expr:
    a = operand(ctx, left, devices.UNROUNDED_LEFT_FACTOR)
    b = operand(ctx, right, devices.UNROUNDED_RIGHT_FACTOR)
    return a & b if ctx.dtype == torch.bool else a * b


lowers("deg2rad", FLOATS)(lambda ctx, x: multiply(ctx, x, math.pi / 180))
lowers("rad2deg", FLOATS)(lambda ctx, x: multiply(ctx, x, 180 / math.pi))


@lowers("addcmul", NUMBERS, weight=2)
def _addcmul(ctx: Context, x: Element, a: Element, b: Element, *, value: Argument = 1) -> Expr:
    right = convert(b, ctx.opmath) if kind(b) == "host" else ctx.operand(b)
    if ctx.dtype not in FLOATS:
        return ctx.operand(x) + ctx.scalar(value) * ctx.operand(a) * right
    return devices.ADDCMUL[ctx](ctx.operand(x), ctx.scalar(value), ctx.operand(a), right)


@lowers("addcdiv", FLOATS, weight=2)
def _addcdiv(ctx: Context, x: Element, a: Element, b: Element, *, value: Argument = 1) -> Expr:
    return devices.ADDCDIV[ctx](ctx.operand(x), ctx.scalar(value), ctx.operand(a), ctx.operand(b))


@lowers("lerp.Scalar lerp.Tensor", FLOATS, weight=2)
def _lerp(ctx: Context, first: Element, last: Element, by: Argument) -> Expr:
    start, end = ctx.operand(first), ctx.operand(last)
    weight = ctx.scalar(by) if kind(by) in ("number", "host") else ctx.operand(by)
    small = const(abs(weight.attr) < 0.5, torch.bool) if weight.op == "const" else apply("abs", weight) < 0.5
    factor = where(small, weight, devices.LERP_FROM_END[ctx](weight))
    return fma(factor, end - start, where(small, start, end))


@lowers("native_dropout_backward", FLOATS, weight=2)
def _dropout_backward(ctx: Context, grad: Element, mask: Element, scale: Argument) -> Expr:
    has_kernel = (grad.value.dtype, mask.value.dtype) == (ctx.dtype, torch.bool)
    need(has_kernel, f"it has no kernel for {grad.value.dtype} with a {mask.value.dtype} mask")
    return devices.DROPOUT_GRADIENT[ctx](ctx, ctx.operand(grad), ctx.operand(mask), ctx.scalar(scale))


lowers("neg", NUMBERS, promotes=False)(lambda ctx, x: -x)
lowers("abs", NUMBERS, promotes=False)(lambda ctx, x: apply("abs", x))
lowers("copysign.Tensor copysign.Scalar", FLOATS)(
    lambda ctx, a, b: apply("copysign", ctx.operand(a), ctx.operand(b))
)


@lowers("sign sgn", promotes=False)
def _sign(ctx: Context, x: Expr) -> Expr:
    return x if ctx.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@lowers("signbit")
def _signbit(ctx: Context, element: Element) -> Expr:
    x = element.value
    return (bitcast(x, _SAME_WIDTH[x.dtype.itemsize]) if x.dtype in FLOATS else x) < 0


@lowers("angle", WIDE_FLOATS)
def _angle(ctx: Context, element: Element) -> Expr:
    x = ctx.operand(element)
    return where(x.ne(x), x, where(x < 0, const(math.pi, x.dtype), 0))


@lowers("nextafter", FLOATS)
def _nextafter(ctx: Context, start: Argument, goal: Argument) -> Expr:
    a, b, integer = ctx.operand(start), ctx.operand(goal), _SAME_WIDTH[ctx.dtype.itemsize]
    bits = bitcast(a.to(ctx.dtype), integer)
    sign = bitcast(b.to(ctx.dtype), integer) & torch.iinfo(integer).min
    moved = where(a.eq(0), sign | 1, where((a < b).eq(a > 0), bits + 1, bits - 1))
    return where((a < b) | (a > b), bitcast(moved, ctx.dtype), where(a.ne(a), a, b).to(ctx.dtype))


def _rounding(name: str, primitive: str) -> None:
    lowers(name, NUMBERS, promotes=False)(lambda ctx, x: apply(primitive, x) if x.dtype in FLOATS else x)


_rounding("floor", "floor")
_rounding("ceil", "ceil")
_rounding("trunc", "trunc")
_rounding("round", "rint")
lowers("frac", FLOATS, promotes=False)(lambda ctx, x: x - apply("trunc", x))


@lowers("round.decimals", FLOATS, promotes=False)
def _round_decimals(ctx: Context, x: Expr, *, decimals: int) -> Expr:
    need(abs(known(decimals, "decimals")) <= 308, "its power of ten is not a float64")
    step = devices.DECIMAL_ROUNDING_STEPS.rounding(ctx)
    power = step(const(10.0 ** abs(decimals), ctx.opmath))
    if decimals < 0:
        return apply("rint", step(x / power)) * power
    return apply("rint", step(x * power)) / power
