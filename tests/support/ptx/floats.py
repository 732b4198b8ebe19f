"""Floating-point arithmetic with a GPU's roundings. 16-bit floats are held as their bits."""

import numpy as np

from fxfuse.backends.triton.interpreter import rounding

DIRECTED = ("rz", "rm", "rp")
_SPLITTER = 2.0**27 + 1  # Veltkamp's: it cuts a float64 into halves whose products are exact
_SAFE = 2.0**400  # between this and its reciprocal, no step of the float64 fma overflows or underflows


def decode(x, type):
    """As a numpy float that holds it exactly."""
    if type == "bf16":
        return rounding.from_bfloat16(x)
    return x.view(np.float16).astype(np.float32) if type == "f16" else x


def encode(x, type, mode="rn"):
    """Rounded to the type. Every NaN of 16 or 32 bits becomes the GPU's own."""
    if type == "f64":
        return x.astype(np.float64, copy=False)
    if type == "bf16":
        return rounding.to_bfloat16(x)
    nearest = x.astype(np.float32 if type == "f32" else np.float16, copy=False)
    if mode in DIRECTED:
        nearest = directed(nearest, x - nearest, mode)
    bits = nearest.view(f"u{nearest.itemsize}")
    if (nan := np.isnan(nearest)).any():
        bits = np.where(nan, bits.dtype.type(np.iinfo(bits.dtype).max >> 1), bits)
    return bits.view(np.float32) if type == "f32" else bits


def directed(nearest, error, mode):
    """`nearest + error`, rounded toward zero, minus infinity or plus infinity."""
    down = {"rz": ~np.signbit(nearest), "rm": np.True_, "rp": np.False_}[mode]
    overshot = np.where(down, error < 0, error > 0)
    toward = np.where(down, -np.inf, np.inf).astype(nearest.dtype)
    return np.where(overshot, np.nextafter(nearest, toward), nearest)


def flushed(x):
    """With zero for each denormal."""
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)


def two_sum(a, b):
    """The rounded sum, and its error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def fma_to_odd(a, b, c):
    """Of float32 operands: a float64 that can be rounded again in any direction, with no harm."""
    return rounding.fma(*np.broadcast_arrays(a, b, c))


def fma32(a, b, c):
    """The same, but only for rounding to the nearest float32. Plain float64 does, except near a tie."""
    total = a.astype(np.float64) * b + c
    tie = total.view(np.uint64) & 0x1FFF_FFFF == 0x1000_0000
    denormal = (np.abs(total) < np.finfo(np.float32).tiny) & (total != 0)
    return _redone(total, tie | denormal, a, b, c)


def fma64(a, b, c):
    """Boldo and Melquiond's: add the errors of the product and of the sum, rounded to odd."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, sum_error = two_sum(product, c)
    correction = rounding.round_to_odd(*two_sum(sum_error, product_error))
    special = (a == 0) | (b == 0) | ~(np.isfinite(a) & np.isfinite(b)) | np.isnan(c)
    result = np.where(special | (correction == 0), total, total + correction)
    tame = lambda x: (np.abs(x) < _SAFE) & (np.abs(x) > 1 / _SAFE)
    return _redone(result, ~(special | (tame(a) & tame(b) & (tame(c) | (c == 0)))), a, b, c)


def _halves(x):
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high


def _redone(result, doubtful, *operands):
    """With the slow and certain fma in some places."""
    if doubtful.any():
        result[doubtful] = rounding.fma(*(np.broadcast_to(x, result.shape)[doubtful] for x in operands))
    return result


def extremum(largest, nan_wins, a, b):
    """-0.0 is less than 0.0."""
    function = [[np.fmin, np.minimum], [np.fmax, np.maximum]][largest][nan_wins]
    return np.where(a == b, np.where(np.signbit(a) == largest, b, a), function(a, b))


def to_integer(x, dtype):
    """Of whole numbers. It saturates. NaN gives 0, or only the top bit where either type has 64 bits."""
    limits = np.iinfo(dtype)
    too_high = x >= float(limits.max + 1)
    inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, float(limits.min))).astype(dtype)
    of_nan = (1 << limits.bits - 1) * (8 in (x.itemsize, inside.itemsize))
    of_nan = np.array(of_nan, f"u{inside.itemsize}").view(dtype)
    return np.where(np.isnan(x), of_nan, np.where(too_high, dtype.type(limits.max), inside))
