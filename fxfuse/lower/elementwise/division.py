"""Quotients and remainders."""

import math

import torch

from fxfuse.ir.dtypes import FLOATS, NUMBERS
from fxfuse.ir.expr import Expr, apply, const, where
from fxfuse.ir.index import after, asserted
from fxfuse.lower.elementwise import devices
from fxfuse.lower.elementwise.arithmetic import operand
from fxfuse.lower.elementwise.table import Argument, Context, convert, kind, lowers, need


def _reciprocal(x: Expr) -> Expr:
    if x.op != "const":
        return 1 / x
    return const(1 / x.attr if x.attr else math.copysign(math.inf, x.attr), x.dtype)


def _differ_in_sign(remainder: Expr, divisor: Expr) -> Expr:
    """Whether C's remainder, which has the dividend's sign, is not Python's."""
    if divisor.op == "const":
        return remainder > 0 if divisor.attr < 0 else remainder < 0
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


def _integer_divisor(ctx: Context, divisor: Argument) -> Expr:
    b = ctx.operand(divisor)
    need(b.op != "const" or b.attr != 0, "it divides an integer by zero")
    if b.op != "const" and devices.INTEGER_DIVISION_RAISES[ctx]:
        return after(b, asserted(b.ne(0), "ZeroDivisionError"))
    return b


def _log2(x: Expr) -> int | None:
    is_power = x.op == "const" and x.dtype not in FLOATS and x.attr > 0 and x.attr.bit_count() == 1
    return x.attr.bit_length() - 1 if is_power else None


@lowers("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", NUMBERS)
def _divide(ctx: Context, dividend: Argument, divisor: Argument, *, rounding_mode: str | None = None) -> Expr:
    a = ctx.operand(dividend)
    if ctx.dtype not in FLOATS:
        return _divide_integers(a, _integer_divisor(ctx, divisor), floor=rounding_mode == "floor")
    b = operand(ctx, divisor, devices.UNROUNDED_RIGHT_FACTOR)
    inverted = kind(divisor) in devices.INVERTED_DIVISOR[ctx]
    if rounding_mode is None:
        return a * _reciprocal(convert(divisor, torch.float64)).to(ctx.opmath) if inverted else a / b

    over_b = lambda x: x * _reciprocal(b) if inverted else x / b
    unrounded = kind(divisor) in devices.UNROUNDED_RIGHT_FACTOR[ctx]
    if rounding_mode == "trunc":
        return apply("trunc", over_b(a) if unrounded else ctx.operand(over_b(a)))
    # As in Python, the remainder goes first: floor(a / b) could round up to the next whole number.
    step = (lambda x: x) if unrounded else devices.FLOOR_DIVISION_STEPS.rounding(ctx)
    remainder = apply("fmod", a, b)
    near = step(over_b(step(a - remainder)))
    near = where(_differ_in_sign(remainder, b), step(near - 1), near)
    whole = apply("floor", near)
    if ctx.dtype not in devices.FLOOR_DIVISION_STEPS[ctx]:
        whole = ctx.operand(whole)  # CUDA rounds this step alone
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(b.eq(0), over_b(a), where(near.eq(0), apply("copysign", 0.0, over_b(a)), whole))


def _divide_integers(a: Expr, b: Expr, floor: bool) -> Expr:
    if floor and (bits := _log2(b)) is not None:
        return a >> bits
    quotient = apply("quotient", a, b)
    return where(_differ_in_sign(a - quotient * b, b), quotient - 1, quotient) if floor else quotient


lowers("floor_divide floor_divide.Scalar", NUMBERS)(
    lambda ctx, a, b: _divide(ctx, a, b, rounding_mode="floor")
)
lowers("reciprocal", FLOATS)(lambda ctx, x: apply("reciprocal", ctx.operand(x)))


@lowers("fmod.Tensor fmod.Scalar", NUMBERS)
def _fmod(ctx: Context, a: Argument, b: Argument) -> Expr:
    return apply("fmod", ctx.operand(a), ctx.operand(b) if ctx.dtype in FLOATS else _integer_divisor(ctx, b))


@lowers("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", NUMBERS)
def _remainder(ctx: Context, dividend: Argument, divisor: Argument) -> Expr:
    remainder = _fmod(ctx, dividend, divisor)
    a, b = remainder.args
    if _log2(b) is not None:
        return a & (b.attr - 1)
    return where(_differ_in_sign(remainder, b), remainder + b, remainder)
