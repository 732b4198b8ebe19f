"""Transcendental functions as plain arithmetic, which vectorises and needs no call.

Polynomials are minimax fits, with the highest power first. tests/backends/llvm/test_functions.py tries each
float32 function on every input. Three more ops appear here, which only this back end prints:

| op       | args              | value                                                            |
|----------|-------------------|------------------------------------------------------------------|
| ldexp    | x, n              | x * 2**n, for a whole float n from -160 to 160                   |
| bounded  | x                 | x within the bounds `attr`, unless `ldexp` takes any n, and NaN   |
| fallback | is_rare, usual, x | `usual`, but in the rare lanes the library's function `attr` of x |
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fxfuse.ir.dtypes import WIDE_FLOATS
from fxfuse.ir.expr import Expr, Operand, apply, bitcast, const, where
from fxfuse.ir.philox import philox

INLINE: dict[tuple[str, torch.dtype], Callable[..., Expr]] = {}

ROUNDER = 1.5 * 2**23  # adding it rounds a small float32 to a whole number, which its low bits then hold
FRACTION_BITS, BIAS = 23, 127  # of a float32
LN2_HIGH = 0.693145751953125  # has so few bits that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH
HALF_PI_HIGH = round(math.pi / 2 * 2**32) / 2**32  # likewise, in float64
HALF_PI_LOW = (math.pi / 2 - HALF_PI_HIGH) + math.cos(math.pi / 2)
LARGEST_REDUCED = 2.0**20  # an angle beyond this needs more digits of pi

_EXPM1 = (0.0013868808, 0.008366431, 0.041667458, 0.16666545, 0.49999997)  # (e**r - 1 - r) / r**2
_EXP2 = (0.00015326461, 0.0013390806, 0.009618506, 0.0555036, 0.24022648, 0.6931472, 1.0)
_LOG1P = (-0.0762317, 0.12914729, -0.132475, 0.14180596, -0.1660843,
          0.20002013, -0.2500161, 0.33333325, -0.49999988)  # (log1p(f) - f) / f**2  # fmt: skip
_SIN = (-0.00019517908, 0.008332187, -0.16666655)  # (sin(r) - r) / r**3, in r**2
_COS = (2.443233e-05, -0.001388731, 0.041666646, -0.5, 1.0)  # in r**2
_LOG_ERFC = (-6.215522e-06, 9.102022e-05, -0.0005419947, 0.0015123155, -2.0808702e-05,
             -0.019218188, 0.10279191, 0.6366183, 0.12837918)  # -log(erfc(x)) / x - 1  # fmt: skip
_ERFINV = (2.8502942e-08, 3.4403797e-07, -3.5281396e-06, -4.4005164e-06, 0.00021859705,
           -0.001253694, -0.004177694, 0.24664071, 1.5014094)  # fmt: skip
_ERFINV_TAIL = (-0.00020675335, 0.00010162066, 0.0013620037, -0.0036738238, 0.0057314583,
                -0.007622643, 0.009440699, 1.0016742, 2.8329768)  # fmt: skip


def _inline(
    *names: str, dtypes: Sequence[torch.dtype] = (torch.float32,)
) -> Callable[..., Callable[..., Expr]]:
    def register(function: Callable[..., Expr]) -> Callable[..., Expr]:
        INLINE.update({(name, dtype): function for name in names for dtype in dtypes})
        return function

    return register


def _fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = _fma(total, x, coefficient)
    return total


def clamped(x: Expr, low: float | None = None, high: float | None = None) -> Expr:
    """NaN stays. In this form, each bound is one instruction on x86."""
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _bounded(x: Expr, low: float, high: float) -> Expr:
    return Expr("bounded", (x,), x.dtype, (low, high))


def _power_of_two(rounded: Expr) -> Expr:
    """2**n, from n + ROUNDER."""
    return bitcast((bitcast(rounded, torch.int32) + BIAS) << FRACTION_BITS, torch.float32)


def ldexp(x: Expr, n: Expr) -> Expr:
    """In two steps, since 2**n itself may be out of range."""
    half = _fma(n, 0.5, ROUNDER)
    return x * _power_of_two(half) * _power_of_two(n - (half - ROUNDER) + ROUNDER)


def _scaled(x: Expr, n: Expr, vanishes: Expr) -> Expr:
    """Arithmetic that underflows is very slow on some CPUs, and a softmax's mask would do it all the time."""
    return Expr("ldexp", (where(vanishes, 0, x), n), x.dtype)


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """n + ROUNDER and a small r, such that x = n * log(2) + r."""
    rounded = _fma(x, 1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    return rounded, _fma(n, -LN2_LOW, _fma(n, -LN2_HIGH, x))


@_inline("exp", "rough_exp")
def _exp(x: Expr) -> Expr:
    rounded, r = _reduced(_bounded(x, -104, 89))  # beyond these it is 0 or infinite
    return _scaled(_polynomial(r, (*_EXPM1, 1, 1)), rounded - ROUNDER, x < -104)


@_inline("exp2")
def _exp2(x: Expr) -> Expr:
    near = _bounded(x, -151, 129)
    n = near + ROUNDER - ROUNDER
    return _scaled(_polynomial(near - n, _EXP2), n, x < -151)


def _moderate_expm1(x: Expr) -> Expr:
    """For x from -87 to 88."""
    rounded, r = _reduced(x)
    scale = _power_of_two(rounded)
    return _fma(scale, _fma(r * r, _polynomial(r, _EXPM1), r), scale - 1)


@_inline("expm1")
def _expm1(x: Expr) -> Expr:
    usual = where(x.eq(0), x, _moderate_expm1(clamped(x, low=-20)))  # by -20 it is -1
    return Expr("fallback", (x > 88, usual, x), x.dtype, "expm1")


@_inline("tanh")
def _tanh(x: Expr) -> Expr:
    size = clamped(apply("abs", x), high=10)  # by 10 it is 1
    growth = _moderate_expm1(size + size)
    # Near 1 the distance from 1 is computed, as gradients and GELU go on to subtract it.
    is_small = growth < 2
    ratio = where(is_small, growth, -2) / (growth + 2)
    return apply("copysign", where(is_small, ratio, ratio + 1), x)


@_inline("erf")
def _erf(x: Expr) -> Expr:
    negative = -clamped(apply("abs", x), high=4)  # by 4 it is 1
    log_erfc = _fma(negative, _polynomial(-negative, _LOG_ERFC), negative)
    return apply("copysign", _moderate_expm1(log_erfc), x)


def _log_parts(x: Expr) -> tuple[Expr, Expr, Expr]:
    """n, f and a small rest, such that log(x) = n * log(2) + f + rest."""
    is_denormal = x < torch.finfo(x.dtype).tiny
    bits = bitcast(where(is_denormal, x * 2.0**FRACTION_BITS, x), torch.int32)
    exponent = (bits - 0x3F3504F3) >> FRACTION_BITS  # the bits of sqrt(1/2), so that f is centred on 0
    f = bitcast(bits - (exponent << FRACTION_BITS), x.dtype) - 1
    n = exponent.to(x.dtype)
    return where(is_denormal, n - FRACTION_BITS, n), f, f * f * _polynomial(f, _LOG1P)


def _log_or_special(x: Expr, usual: Expr) -> Expr:
    special = where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), usual, special)


def _log_plus(x: Expr, correction: Expr | None) -> Expr:
    n, f, rest = _log_parts(x)
    small = _fma(n, LN2_LOW, rest if correction is None else rest + correction)
    return _log_or_special(x, _fma(n, LN2_HIGH, f + small))


@_inline("log")
def _log(x: Expr) -> Expr:
    return _log_plus(x, None)


@_inline("log2")
def _log2(x: Expr) -> Expr:
    n, f, rest = _log_parts(x)
    return _log_or_special(x, _fma(f, 1 / math.log(2), rest * (1 / math.log(2))) + n)


@_inline("log1p")
def _log1p(x: Expr) -> Expr:
    rounded = x + 1
    return where(x.eq(0), x, _log_plus(rounded, (x - (rounded - 1)) / rounded))


@_inline("erfinv")
def _erfinv(x: Expr) -> Expr:
    """As Giles found, erfinv(x) / x is smooth in w = -log(1 - x**2), and in the tails in its root."""
    w = -apply("log", (1 - x) * (1 + x))
    ratio = where(w < 5, _polynomial(w - 2.5, _ERFINV), _polynomial(apply("sqrt", w) - 3, _ERFINV_TAIL))
    return where(w.eq(math.inf), math.inf, ratio) * x


def _sine(name: str, x: Expr, quarter_turns: int) -> Expr:
    """Of x, after so many more quarter turns."""
    wide = x.to(torch.float64)
    rounded = _fma(wide, 2 / math.pi, 1.5 * 2**52)
    n = rounded - 1.5 * 2**52
    r = _fma(n, -HALF_PI_LOW, _fma(n, -HALF_PI_HIGH, wide)).to(x.dtype)
    quadrant = bitcast(rounded, torch.int64).to(torch.int32) + quarter_turns
    square = r * r
    sine = apply("copysign", _fma(r * square, _polynomial(square, _SIN), r), r)
    size = where((quadrant & 1).eq(0), sine, _polynomial(square, _COS))
    usual = bitcast(bitcast(size, torch.int32) ^ ((quadrant & 2) << 30), x.dtype)
    return Expr("fallback", (apply("abs", x) > LARGEST_REDUCED, usual, x), x.dtype, name)


_inline("sin")(lambda x: _sine("sin", x, 0))
_inline("cos")(lambda x: _sine("cos", x, 1))
_inline("reciprocal", dtypes=WIDE_FLOATS)(lambda x: 1 / x)
_inline("rsqrt", dtypes=WIDE_FLOATS)(lambda x: 1 / apply("sqrt", x))
_inline("rough_div")(lambda a, b: a / b)
for _name in ("sinh", "cosh", "asinh", "acosh"):  # Sleef's float32 forms overflow before eager's do
    _inline(_name)(lambda x, name=_name: apply(name, x.to(torch.float64)).to(x.dtype))


_inline("philox", dtypes=[torch.int64])(partial(philox, quotient=partial(apply, "quotient")))


# No library has the last two. They are computed in float64.


@_inline("erfcx", dtypes=WIDE_FLOATS)
def _erfcx(given: Expr) -> Expr:
    """For x from 0, which is all that lowering asks for."""
    x = given.to(torch.float64)
    high = x.to(torch.float32).to(x.dtype)  # whose square is exact
    direct = apply("exp", high * high) * apply("exp", (x - high) * (x + high)) * apply("erfc", x)
    odd_factorials = [math.prod(range(1, 2 * k, 2)) for k in range(8, -1, -1)]
    asymptotic = _polynomial(-0.5 / (x * x), odd_factorials) * math.pi**-0.5 / x
    return where(x < 25, direct, asymptotic).to(given.dtype)  # from 27, erfc underflows


@_inline("erfinv", dtypes=[torch.float64])
def _precise_erfinv(given: Expr) -> Expr:
    """Winitzki's estimate, which has three digits, and then Halley's method, which triples them."""
    y, a = apply("abs", given), 0.147
    log = apply("log", (1 - y) * (1 + y))
    middle = 2 / (math.pi * a) + log * 0.5
    x = where(y < 0.01, y, apply("sqrt", apply("sqrt", middle * middle - log / a) - middle))
    for _ in range(3):
        miss = where(y < 0.5, apply("erf", x) - y, (1 - y) - apply("erfc", x))
        step = miss * apply("exp", x * x) * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)
    return apply("copysign", where(y.eq(1), math.inf, x), given)
