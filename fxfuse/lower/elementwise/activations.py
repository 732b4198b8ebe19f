"""Activations and their gradients."""

import math
from collections.abc import Callable

import torch

from fxfuse.ir.dtypes import FLOATS, NUMBERS
from fxfuse.ir.expr import Expr, Operand, apply, const, where
from fxfuse.lower.elementwise import devices
from fxfuse.lower.elementwise.devices import below, fma
from fxfuse.lower.elementwise.logic import clamp
from fxfuse.lower.elementwise.table import Argument, Context, Formula, known, lowers, need

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
# log2(erfc(x / sqrt(2))) / x, highest power first. A minimax fit on [0, 6], where it gives erfc to within
# 5e-7 of its value plus 3e-10. Beyond 6 it keeps falling.
_TAIL = (-8.86454e-7, 1.4044241e-5, -5.427191e-5, -4.892535e-4,
         7.575741e-3, -0.05289112, -0.4590651, -1.1511226)  # fmt: skip


def _activation(names: str, weight: int = 2) -> Callable[[Formula], Formula]:
    return lowers(names, FLOATS, weight, promotes=False)


def _is_rough(ctx: Context) -> bool:
    """Whether 20 bits will do. Eager's formulas would make a 16-bit kernel wait on arithmetic."""
    return ctx.half or (ctx.backend.fast and ctx.dtype == torch.float32)


def _exp(ctx: Context, x: Expr) -> Expr:
    return apply("rough_exp" if _is_rough(ctx) else "exp", x)


def _divide(ctx: Context, a: Operand, b: Expr) -> Expr:
    return apply("rough_div" if _is_rough(ctx) else "div", a, b)


def _sigmoid(ctx: Context, x: Expr) -> Expr:
    return _divide(ctx, 1, 1 + _exp(ctx, -x))


def _rough_tanh(ctx: Context, x: Expr) -> Expr:
    """Its error is absolute: near 0 the math library branches to a polynomial, and this doesn't."""
    growth = 1 + apply("exp2", apply("abs", x) * (2 / math.log(2)))
    if not ctx.backend.hardware.has_quick_roots:
        return apply("copysign", 1 - 2 / growth, x)
    root = apply("rsqrt", growth)
    return apply("copysign", fma(root * -2, root, 1), x)  # a squared rsqrt is the cheapest reciprocal


lowers("relu", NUMBERS, promotes=False)(lambda ctx, x: clamp(ctx, x, min=0))
lowers("sigmoid", FLOATS)(lambda ctx, x: _sigmoid(ctx, ctx.operand(x)))
_activation("silu")(lambda ctx, x: _divide(ctx, x, 1 + _exp(ctx, -x)))


@_activation("sigmoid_backward")
def _sigmoid_backward(ctx: Context, grad: Expr, y: Expr) -> Expr:
    step = devices.SIGMOID_GRADIENT_STEPS.rounding(ctx)
    return step(grad * step(1 - y)) * y


@_activation("tanh_backward")
def _tanh_backward(ctx: Context, grad: Expr, y: Expr) -> Expr:
    if ctx.dtype in devices.TANH_GRADIENT_STEPS[ctx]:
        return grad * ctx.operand(1 - ctx.operand(y * y))
    return grad * fma(-y, y, 1)


@_activation("silu_backward")
def _silu_backward(ctx: Context, grad: Expr, x: Expr) -> Expr:
    sigmoid = _sigmoid(ctx, x)
    return grad * sigmoid * fma(x, 1 - sigmoid, 1)


def _gelu_curve(ctx: Context, x: Expr, approximate: str) -> Expr:
    """Runs from -1 to 1. As 1 is added to it, it needs no relative accuracy near 0."""
    if approximate == "tanh":
        inner = _GELU_SCALE * fma(_GELU_CUBIC, x * x * x, x)
        return _rough_tanh(ctx, inner) if _is_rough(ctx) else apply("tanh", inner)
    if not _is_rough(ctx):
        return apply("erf", x * math.sqrt(0.5))
    size, slope = apply("abs", x), const(_TAIL[0], x.dtype)
    for term in _TAIL[1:]:
        slope = fma(slope, size, term)
    # The sign of x itself would be picked out of its 16-bit form, for three more instructions.
    return apply("copysign", 1 - apply("exp2", slope * size), x * 0.5)


@_activation("gelu", weight=3)
def _gelu(ctx: Context, x: Expr, *, approximate: str = "none") -> Expr:
    return x * 0.5 * (1 + _gelu_curve(ctx, x, approximate))


@_activation("gelu_backward", weight=3)
def _gelu_backward(ctx: Context, grad: Expr, x: Expr, *, approximate: str = "none") -> Expr:
    curve = _gelu_curve(ctx, x, approximate)
    if approximate == "tanh":
        slope = _GELU_SCALE * fma(3 * _GELU_CUBIC, x * x, 1)
        return grad * fma(x * 0.5 * fma(-curve, curve, 1), slope, 0.5 * (1 + curve))
    density = _exp(ctx, x * -0.5 * x) * (1 / math.sqrt(2 * math.pi))
    return grad * fma(x, density, 0.5 * (1 + curve))


def _softplus(ctx: Context, x: Expr) -> Expr:
    return apply("log1p", _exp(ctx, x))


def _mish_gate(ctx: Context, x: Expr) -> Expr:
    if not _is_rough(ctx):
        return apply("tanh", _softplus(ctx, x))
    growth = _exp(ctx, apply("minimum", x, 20))  # by 20 the gate is 1, and later the square would overflow
    square = growth * (growth + 2)
    return _divide(ctx, square, square + 2)


_activation("mish", weight=3)(lambda ctx, x: x * _mish_gate(ctx, x))


@_activation("mish_backward", weight=3)
def _mish_backward(ctx: Context, grad: Expr, x: Expr) -> Expr:
    gate = _mish_gate(ctx, x)
    return grad * fma(x * _sigmoid(ctx, x), fma(-gate, gate, 1), gate)


def _times(x: Expr, factor: Expr) -> Expr:
    return x if devices.is_one(factor) else x * factor


@_activation("softplus")
def _scaled_softplus(ctx: Context, x: Expr, beta: Argument = 1, threshold: Argument = 20) -> Expr:
    scaled = _times(x, ctx.scalar(beta))
    curve = _softplus(ctx, scaled) if beta == 1 else _divide(ctx, _softplus(ctx, scaled), ctx.scalar(beta))
    return where(scaled > ctx.scalar(threshold), x, curve)


@_activation("softplus_backward")
def _softplus_backward(ctx: Context, grad: Expr, x: Expr, beta: Argument, threshold: Argument) -> Expr:
    scaled = _times(x, ctx.scalar(beta))
    growth = _exp(ctx, scaled)
    return where(scaled > ctx.scalar(threshold), grad, _divide(ctx, grad * growth, growth + 1))


@_activation("log_sigmoid_backward")
def _log_sigmoid_backward(ctx: Context, grad: Expr, x: Expr, buffer: Expr | None) -> Expr:
    z = buffer if buffer and devices.LOG_SIGMOID_READS_BUFFER[ctx] else _exp(ctx, -apply("abs", x))
    share = _divide(ctx, z, 1 + z)
    return grad * where(x < 0, 1 - share, share)


@_activation("elu")
def _elu(ctx: Context, x: Expr, alpha: Argument = 1, scale: Argument = 1, input_scale: Argument = 1) -> Expr:
    outer = ctx.scalar(scale)
    curve = apply("expm1", _times(x, ctx.scalar(input_scale)))
    is_straight = x > 0 if devices.ELU_CURVES_AT_ZERO[ctx] else x >= 0
    return where(is_straight, _times(x, outer), _times(curve, _times(ctx.scalar(alpha), outer)))


@_activation("celu")
def _celu(ctx: Context, x: Expr, alpha: float = 1.0) -> Expr:
    need(known(alpha, "alpha") != 0, "it divides by alpha=0")
    return _elu(ctx, x, alpha, 1, 1 / alpha)


@_activation("elu_backward")
def _elu_backward(
    ctx: Context, grad: Expr, alpha: float, scale: Argument, input_scale: Argument, is_result: bool, x: Expr
) -> Expr:
    if is_result:
        known(alpha, "alpha")  # a negative one is an error
    outer, inner = ctx.scalar(scale), ctx.scalar(input_scale)
    depth, scaled = _times(ctx.scalar(alpha), outer), _times(grad, inner)
    curve = scaled * (x + depth) if is_result else _times(scaled, depth) * _exp(ctx, _times(x, inner))
    return where(below(ctx, x, x <= 0), curve, _times(grad, outer))


@_activation("leaky_relu", weight=1)
def _leaky_relu(ctx: Context, x: Expr, negative_slope: Argument = 0.01) -> Expr:
    return where(x > 0, x, x * ctx.scalar(negative_slope))


@_activation("leaky_relu_backward", weight=1)
def _leaky_relu_backward(ctx: Context, grad: Expr, x: Expr, slope: Argument, is_result: bool) -> Expr:
    if is_result:
        known(slope, "slope")  # a negative one is an error
    return where(x > 0, grad, grad * ctx.scalar(slope))


_activation("_prelu_kernel", weight=1)(lambda ctx, x, weight: where(x > 0, x, weight * x))


@lowers("threshold", NUMBERS, promotes=False)
def _threshold(
    ctx: Context, x: Expr, threshold: Argument, value: Argument, other: Expr | None = None
) -> Expr:
    replaced = x <= ctx.scalar(threshold, devices.ROUNDS_THRESHOLD[ctx])
    return where(replaced, ctx.scalar(value, rounded=True).to(ctx.dtype), (other or x).to(ctx.dtype))


lowers("threshold_backward", NUMBERS, promotes=False)(
    lambda ctx, grad, x, at: _threshold(ctx, x, at, 0, grad)
)


@lowers("hardtanh", NUMBERS, promotes=False)
def _hardtanh(ctx: Context, x: Expr, min_val: Argument = -1, max_val: Argument = 1) -> Expr:
    return clamp(ctx, x, min_val, max_val)


@_activation("hardtanh_backward", weight=1)
def _hardtanh_backward(ctx: Context, grad: Expr, x: Expr, low: Argument, high: Argument) -> Expr:
    return where(below(ctx, x, x <= ctx.scalar(low)) | (x >= ctx.scalar(high)), 0, grad.to(ctx.dtype))


def _ramp(x: Expr) -> Expr:
    return apply("minimum", apply("maximum", x + 3, 0), 6)


_activation("hardsigmoid")(lambda ctx, x: devices.SIXTH[ctx](_ramp(x)))
_activation("hardsigmoid_backward")(
    lambda ctx, grad, x: where((x > -3) & (x < 3), grad * devices.ONE_SIXTH, 0)
)
_activation("hardswish")(lambda ctx, x: devices.SIXTH[ctx](x * _ramp(x)))
_activation("hardswish_backward")(
    lambda ctx, grad, x: where(x <= -3, 0, where(below(ctx, x, x < 3), grad * (x / 3 + 0.5), grad))
)


def _shrunk(ctx: Context, x: Expr, lambd: Argument) -> Expr:
    return apply("abs", x) <= ctx.scalar(lambd, rounded=True)


_activation("hardshrink", weight=1)(
    lambda ctx, x, lambd=0.5: where(_shrunk(ctx, x, lambd), 0, x.to(ctx.dtype))
)
_activation("hardshrink_backward softshrink_backward", weight=1)(
    lambda ctx, grad, x, lambd: where(below(ctx, x, _shrunk(ctx, x, lambd)), 0, grad.to(ctx.dtype))
)


@_activation("softshrink")
def _softshrink(ctx: Context, x: Expr, lambd: float = 0.5) -> Expr:
    by = ctx.scalar(known(lambd, "lambd"), devices.ROUNDS_SHRINKAGE[ctx])
    return where(apply("abs", x) <= by, 0, x - apply("copysign", by, x))
