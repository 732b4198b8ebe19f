"""Float8 values, which a kernel holds as bytes and converts with integer arithmetic.

While an op is lowered, such a value is a bitcast of its byte. None is left in a kernel.
"""

import functools
import math

import torch

from fxfuse._compat.storage import bare_kernels
from fxfuse.ir.dtypes import FLOAT8, HALVES
from fxfuse.ir.expr import Expr, apply, bitcast, exactly, where

# The bits of a fraction, and the exponent's bias.
_FORMATS = {torch.float8_e4m3fn: (3, 7), torch.float8_e5m2: (2, 15)}
SINGLE_FRACTION, SINGLE_BIAS = 23, 127
HALF_BIAS = 15
NAN = 0x7F


def convert(x: Expr, dtype: torch.dtype) -> Expr:
    """As `Tensor.to` does, which takes a float8 to and from any other dtype through float32."""
    if x.dtype == dtype:
        return x
    if x.dtype in FLOAT8:
        x = _decode(as_bytes(x), x.dtype)
        if dtype in HALVES:
            return exactly(x, dtype)
    return bitcast(_encode(x.to(torch.float32), dtype), dtype) if dtype in FLOAT8 else x.to(dtype)


def as_bytes(x: Expr) -> Expr:
    """A value of any other dtype stays as it is."""
    if x.dtype not in FLOAT8:
        return x
    if x.op == "bitcast":
        return bitcast(x, torch.uint8)
    assert x.op in ("where", "after"), x.op
    return Expr(x.op, tuple(map(as_bytes, x.args)), torch.uint8)


def _decode(byte: Expr, dtype: torch.dtype) -> Expr:
    """Through float16, whose conversion has an instruction that is as quick on subnormal numbers."""
    signed = bitcast(byte, torch.int8).to(torch.int16)
    if dtype == torch.float8_e5m2:
        return bitcast(signed << 8, torch.float16).to(torch.float32)
    # The exponent's fifth bit holds a copy of the sign. It must be set only for NaN, whose seven bits are
    # all ones and so carry into it.
    bits = signed << 7
    bits = bits ^ ((bits + (1 << 7)) & (1 << 14))
    return bitcast(bits, torch.float16).to(torch.float32) * 2.0 ** (HALF_BIAS - _FORMATS[dtype][1])


def _encode(x: Expr, dtype: torch.dtype) -> Expr:
    """The byte of the nearest value, and of the even one in a tie."""
    fraction, bias = _FORMATS[dtype]
    dropped, bits = SINGLE_FRACTION - fraction, bitcast(x, torch.int32)
    size = apply("abs", x)
    magnitude = bitcast(size, torch.int32)
    rebiased = magnitude + (((bias - SINGLE_BIAS) << SINGLE_FRACTION) + (1 << dropped - 1) - 1)
    normal = apply("minimum", (rebiased + ((bits >> dropped) & 1)) >> dropped, _overflow(dtype))
    # The last place of this power of two is the least float8, so adding it rounds to a count of those.
    subnormal = bitcast(size + 2.0 ** (1 - bias + dropped), torch.int32)
    byte = where(x.ne(x), NAN, where(size < 2.0 ** (1 - bias), subnormal, normal))
    return (byte | ((bits >> 24) & 0x80)).to(torch.uint8)


@functools.cache
def _overflow(dtype: torch.dtype) -> int:
    """The byte for a value that is too large. In e4m3fn, torch 2.11 gives NaN and 2.14 the largest number."""
    with bare_kernels():
        return int(torch.tensor(math.inf, device="cpu").to(dtype).view(torch.uint8))
