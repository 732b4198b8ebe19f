"""Correctly rounded arithmetic that numpy lacks. A bfloat16 is held as its 16 bits."""

import ctypes
import functools
from typing import Any

import numpy as np


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(x: np.ndarray) -> np.ndarray:
    """Round floats or integers to the nearest bfloat16, ties to even."""
    if x.dtype != np.float32:
        exact = x.astype(np.float64 if x.dtype.kind == "f" else np.longdouble)
        x = exact.astype(np.float32)
        x = round_to_odd(x, exact - x)
    bits = x.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(x), 0x7FFF, rounded).astype(np.uint16)


def fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """`x * y + z` in float64, such that a cast to the operands' type gives the once-rounded result."""
    if x.dtype == np.float64:
        return _c_fma()(x, y, z)
    product = x.astype(np.float64) * y  # exact
    total = product + z
    z_part = total - product
    return round_to_odd(total, (product - (total - z_part)) + (z - z_part))  # Knuth's two-sum


def round_to_odd(nearest: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Of the two floats around `nearest + error`, the odd one: it can be rounded again without harm."""
    inexact = np.abs(error) > 0  # false for NaN, which infinite operands give
    too_far = inexact & (np.signbit(error) != np.signbit(nearest))
    return ((nearest.view(f"u{nearest.itemsize}") - too_far) | inexact).view(nearest.dtype)


@functools.cache
def _c_fma() -> Any:
    double = ctypes.c_double
    return np.vectorize(ctypes.CFUNCTYPE(double, double, double, double)(("fma", ctypes.CDLL(None))), "d")
