"""Comparisons, bit ops, and ops that select one of their operands."""

import math
from collections.abc import Callable
from operator import ge, gt, le, lt
from typing import Any

import torch

from fxfuse.ir.dtypes import BITS, FLOATS, INTEGERS, NUMBERS
from fxfuse.ir.expr import Expr, apply, const, where
from fxfuse.lower.elementwise import devices
from fxfuse.lower.elementwise.table import Argument, Context, Element, checked, convert, lowers, need


def _comparison(name: str, compare: Callable[[Expr, Expr], Expr]) -> None:
    @lowers(f"{name}.Tensor {name}.Scalar")
    def lower(ctx: Context, *args: Argument) -> Expr:
        return compare(*map(ctx.promoted(*args).operand, args))


for _name, _compare in {"eq": Expr.eq, "ne": Expr.ne, "lt": lt, "le": le, "gt": gt, "ge": ge}.items():
    _comparison(_name, _compare)


def _float_test(name: str, test: Callable[[Expr], Expr]) -> None:
    @lowers(name)
    def lower(ctx: Context, x: Element) -> Expr:
        return test(ctx.promoted(x).operand(x)) if x.value.dtype in FLOATS else const(False, torch.bool)


_float_test("isnan", lambda x: x.ne(x))
_float_test("isinf", lambda x: apply("abs", x).eq(math.inf))
_float_test("isposinf", lambda x: x.eq(math.inf))
_float_test("isneginf", lambda x: x.eq(-math.inf))


def _connective(name: str) -> None:
    lowers(f"bitwise_{name}.Tensor bitwise_{name}.Scalar bitwise_{name}.Scalar_Tensor", BITS)(
        lambda ctx, *args: apply(name, *map(ctx.operand, args))
    )
    lowers(f"logical_{name}")(
        lambda ctx, *args: apply(name, *(ctx.promoted(*args).operand(x).to(torch.bool) for x in args))
    )


_connective("and")
_connective("or")
_connective("xor")
lowers("bitwise_not", BITS, promotes=False)(lambda ctx, x: ~x)
lowers("logical_not")(lambda ctx, x: ~convert(x, torch.bool))


def _is_count(count: Expr) -> Expr:
    width = 8 * count.dtype.itemsize
    return const(0 <= count.attr < width, torch.bool) if count.op == "const" else (count & -width).eq(0)


def _wrapped(count: Expr) -> Expr:
    """Always a valid count. Else LLVM takes the guard for what PTX's shift does, which sees only 32 bits."""
    last = 8 * count.dtype.itemsize - 1
    return const(count.attr & last, count.dtype) if count.op == "const" else count & last


@lowers("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar", INTEGERS)
@lowers("bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar", INTEGERS)
def shift_left(ctx: Context, x: Argument, by: Argument) -> Expr:
    return where(_is_count(count := ctx.operand(by)), ctx.operand(x) << _wrapped(count), 0)


@lowers("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar", INTEGERS)
@lowers("bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar", INTEGERS)
def _shift_right(ctx: Context, x: Argument, by: Argument) -> Expr:
    a, count = ctx.operand(x), ctx.operand(by)
    if ctx.dtype == torch.uint8:
        return where(_is_count(count), a >> _wrapped(count), 0)
    return a >> where(_is_count(count), count, 8 * ctx.dtype.itemsize - 1)


def _condition(mask: Element) -> Expr:
    need(mask.value.dtype == torch.bool, "its mask is not bool")
    return mask.value


lowers("where.self")(lambda ctx, c, a, b: where(_condition(c), convert(a, ctx.dtype), convert(b, ctx.dtype)))
lowers("masked_fill.Scalar masked_fill.Tensor", weight=2)(
    lambda ctx, x, mask, value: where(_condition(mask), checked(value, ctx.dtype), x.value)
)


@lowers("heaviside", promotes=False)
def _heaviside(ctx: Context, x: Expr, at_zero: Expr) -> Expr:
    return where(x.eq(0), at_zero, (x > 0).to(x.dtype))


@lowers("nan_to_num", promotes=False)
def _nan_to_num(
    ctx: Context, x: Expr, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Expr:
    if ctx.dtype not in FLOATS:
        return x
    most = torch.finfo(ctx.dtype).max
    fill = lambda given, default: convert(default if given is None else given, ctx.dtype)
    finite = where(x.eq(-math.inf), fill(neginf, -most), x.to(ctx.dtype))
    return where(x.ne(x), fill(nan, 0), where(x.eq(math.inf), fill(posinf, most), finite))


def _extremum(name: str, a: Expr, b: Expr, tie: Expr | None) -> Expr:
    """NaN wins. Between the two zeros `tie` does, which is a or b; without it, -0.0 is the lesser."""
    if a.dtype == torch.bool:
        return a | b if name == "maximum" else a & b
    if tie is None or a.dtype not in FLOATS or any(x.op == "const" and x.attr != 0 for x in (a, b)):
        return apply(name, a, b)
    other = b if tie is a else a
    wins = other > tie if name == "maximum" else other < tie
    return where(wins if other.op == "const" else wins | other.ne(other), other, tie)


def _binary_extremum(ctx: Context, name: str, left: Argument, right: Argument) -> Expr:
    a, b = ctx.operand(left), ctx.operand(right)
    return _extremum(name, a, b, None if devices.EXTREMUM_ORDERS_ZEROS[ctx] else b)


def _ignoring_nan(ctx: Context, name: str, plain: str, a: Argument, b: Argument) -> Expr:
    if ctx.dtype not in FLOATS:
        return _binary_extremum(ctx, plain, a, b)
    return apply(name, ctx.operand(a), ctx.operand(b))


lowers("maximum clamp_min.Tensor")(lambda ctx, a, b: _binary_extremum(ctx, "maximum", a, b))
lowers("minimum clamp_max.Tensor")(lambda ctx, a, b: _binary_extremum(ctx, "minimum", a, b))
lowers("fmax")(lambda ctx, a, b: _ignoring_nan(ctx, "fmax", "maximum", a, b))
lowers("fmin")(lambda ctx, a, b: _ignoring_nan(ctx, "fmin", "minimum", a, b))


def _between(x: Expr, low: Expr | None, high: Expr | None, ordered: bool, bound_wins: bool) -> Expr:
    for name, bound in ("maximum", low), ("minimum", high):
        if bound is not None:
            x = _extremum(name, x, bound, None if ordered else bound if bound_wins else x)
    return x


@lowers("clamp", NUMBERS)
def clamp(ctx: Context, x: Element | Expr, min: Argument | None = None, max: Argument | None = None) -> Expr:
    need(min is not None or max is not None, "it has no bound")
    rounded = devices.ROUNDS_BOUNDS[ctx]
    low, high = (None if bound is None else ctx.scalar(bound, rounded) for bound in (min, max))
    return _between(ctx.operand(x), low, high, devices.CLAMP_ORDERS_ZEROS[ctx], bound_wins=False)


lowers("clamp_min", NUMBERS)(lambda ctx, x, min: clamp(ctx, x, min=min))
lowers("clamp_max", NUMBERS)(lambda ctx, x, max: clamp(ctx, x, max=max))


@lowers("clamp.Tensor", NUMBERS)
def _clamp_tensor(ctx: Context, x: Element, min: Element | None = None, max: Element | None = None) -> Expr:
    if min is not None and max is not None:
        ordered, bound_wins = devices.CLAMP_ORDERS_ZEROS[ctx], not devices.EXTREMUM_ORDERS_ZEROS[ctx]
        return _between(ctx.operand(x), ctx.operand(min), ctx.operand(max), ordered, bound_wins)
    bound: Any = min or max
    need(bound is not None, "it has no bound")
    return _binary_extremum(ctx, "maximum" if min else "minimum", x, bound)
