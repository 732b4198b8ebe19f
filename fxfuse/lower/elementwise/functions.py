"""Powers and transcendental functions."""

import math

import torch

from fxfuse.ir.dtypes import FLOATS, INTEGERS, NUMBERS, WIDE_FLOATS
from fxfuse.ir.expr import Expr, Number, apply, const, where
from fxfuse.lower.elementwise import devices
from fxfuse.lower.elementwise.logic import shift_left
from fxfuse.lower.elementwise.table import Argument, Context, Element, kind, known, lowers, need

_PRIMITIVES = """sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc erfinv lgamma
    sin cos tan asin acos atan atan2 hypot sinh cosh tanh asinh acosh atanh"""

for _name in _PRIMITIVES.split():
    lowers(_name, FLOATS)(lambda ctx, *args, name=_name: apply(name, *map(ctx.operand, args)))


@lowers("special_erfcx", WIDE_FLOATS)
def _scaled_erfc(ctx: Context, element: Element) -> Expr:
    """Below zero ATen rounds the square, and so is some 30 ulp from the math library."""
    x = ctx.operand(element)
    tail = apply("erfcx", apply("abs", x))
    return where(x < 0, 2 * apply("exp", x * x) - tail, tail)


@lowers("pow.Tensor_Scalar", NUMBERS)
def _power(ctx: Context, base: Element, by: Argument) -> Expr:
    x, exponent = ctx.operand(base), known(by, "exponent")
    if exponent in (0, 1):
        return x if exponent else const(1, ctx.dtype)
    if ctx.dtype not in FLOATS:
        need(exponent >= 0, "a negative power of an integer is an error")
        return _whole_power(x, ctx.scalar(exponent).attr)
    rounded = ctx.scalar(exponent, rounded=True)
    if ctx.dtype in devices.PLAIN_POWERS[ctx] or exponent == 2:
        if exponent in (0.5, -0.5, -1):
            return 1 / x if exponent == -1 else apply("sqrt" if exponent > 0 else "rsqrt", x)
        if rounded.attr in (2, 3, -2):
            square = ctx.operand(x * x)
            return {2: x * x, 3: square * x, -2: 1 / square}[rounded.attr]
    return apply("pow", x, rounded)


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return x
    even = _whole_power(x * x, exponent // 2)
    return even * x if exponent % 2 else even


@lowers("pow.Tensor_Tensor pow.Scalar", NUMBERS)
def _general_power(ctx: Context, base: Argument, exponent: Element) -> Expr:
    need(kind(exponent) != "host", "eager picks a formula by the value of its exponent")
    if ctx.dtype in FLOATS:
        return apply("pow", ctx.operand(base), ctx.operand(exponent))
    need(base == 2, "an integer power needs a constant exponent, or a base of 2")
    return shift_left(ctx, 1, exponent)


@lowers("ldexp.Tensor", FLOATS, weight=2)
def _ldexp(ctx: Context, x: Element, exponent: Element) -> Expr:
    if x.value.dtype == ctx.dtype != torch.float64 and exponent.value.dtype in INTEGERS:
        # Float64 holds the product exactly, and any exponent past 300 ends in zero or infinity.
        near = apply("minimum", apply("maximum", exponent.value.to(torch.int32), -300), 300)
        return x.value.to(torch.float64) * apply("exp2", near.to(torch.float64))
    need(x.value.dtype == exponent.value.dtype == ctx.dtype, "it has no kernel for these two dtypes")
    return ctx.operand(x) * ctx.operand(apply("exp2", ctx.operand(exponent)))


def _times_log(ctx: Context, log: str, factor: Argument, argument: Argument) -> Expr:
    x, y = ctx.operand(factor), ctx.operand(argument)
    return where(x.eq(0) & y.eq(y), 0, x * apply(log, y))


lowers("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", FLOATS, weight=2)(
    lambda ctx, x, y: _times_log(ctx, "log", x, y)
)
lowers("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", FLOATS, weight=2)(
    lambda ctx, x, y: _times_log(ctx, "log1p", x, y)
)


@lowers("special_entr", FLOATS, weight=2)
def _entropy(ctx: Context, element: Element) -> Expr:
    x = ctx.operand(element)
    return where(x < 0, -math.inf, where(x.eq(0), 0, -x * apply("log", x)))


def _log_of_sum(ctx: Context, exp: str, left: Element, right: Element) -> Expr:
    a, b = ctx.operand(left), ctx.operand(right)
    rest = apply("log1p", apply(exp, -apply("abs", where(a.eq(b), 0, a - b))))  # inf - inf would be NaN
    most = apply("maximum", a, b)
    return most + rest if exp == "exp" else devices.fma(rest, 1 / math.log(2), most)


lowers("logaddexp", FLOATS, weight=3)(lambda ctx, a, b: _log_of_sum(ctx, "exp", a, b))
lowers("logaddexp2", FLOATS, weight=3)(lambda ctx, a, b: _log_of_sum(ctx, "exp2", a, b))


@lowers("sinc", FLOATS, weight=2)
def _sinc(ctx: Context, element: Element) -> Expr:
    x = ctx.operand(element)
    return where(x.eq(0), 1, apply("sin", x * math.pi) / (x * math.pi))


def _logit_bounds(ctx: Context, eps: Number | None) -> tuple[Expr, Expr] | None:
    if eps is None or known(eps, "eps") < 0:
        return None
    step = devices.LOGIT_STEPS.rounding(ctx)
    low = ctx.scalar(eps, rounded=ctx.dtype in devices.LOGIT_STEPS[ctx])
    return low, step(const(1 - low.attr, low.dtype))


@lowers("logit", FLOATS, weight=2)
def _logit(ctx: Context, element: Element, eps: float | None = None) -> Expr:
    x, step = ctx.operand(element), devices.LOGIT_STEPS.rounding(ctx)
    if bounds := _logit_bounds(ctx, eps):
        x = where(x < bounds[0], bounds[0], where(x > bounds[1], bounds[1], x))
    return apply("log", step(x / step(1 - x)))


@lowers("logit_backward", FLOATS, weight=2, promotes=False)
def _logit_backward(ctx: Context, grad: Expr, x: Expr, eps: float | None = None) -> Expr:
    bounds, step = _logit_bounds(ctx, eps), devices.LOGIT_STEPS.rounding(ctx)
    low, high = bounds or (0, 1)
    outside = devices.below(ctx, x, x < low) | (x > high)
    return where(outside, 0 if bounds else math.nan, grad / step(x * step(1 - x)))
