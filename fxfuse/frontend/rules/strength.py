"""Cheaper arithmetic for the same result."""

import math

import torch
from torch import Tensor

from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.guards import Const, Float, Int, require
from fxfuse.ir.dtypes import HALVES

ROUNDS_ONCE = "the CPU computes powers of float16 in float32, and rounds once"

# The powers keep pow's gradient. Autograd would turn x * x into g * x + g * x, which underflows and
# overflows at other values than eager's g * (2 * x).


@rule(lambda x: x**2, numerics="exact", keep_gradient=True)
def square(x: Float | Int) -> Tensor:
    return x * x


@rule(lambda x: x**3, numerics="exact", keep_gradient=True)
def cube(x: Float | Int) -> Tensor:
    require(x.dtype is not torch.float16, ROUNDS_ONCE)
    return x * x * x


@rule(lambda x: x**-1, numerics="exact", keep_gradient=True)
def power_to_reciprocal(x: Float) -> Tensor:
    return x.reciprocal()


@rule(lambda x: x**-2, numerics="exact", keep_gradient=True)
def inverse_square(x: Float) -> Tensor:
    require(x.dtype is not torch.float16, ROUNDS_ONCE)
    return (x * x).reciprocal()


@rule(lambda x: x**0.5, numerics="exact", keep_gradient=True)
def power_to_sqrt(x: Float) -> Tensor:
    require(x.dtype is not torch.float16, ROUNDS_ONCE)
    return x.sqrt()


@rule(lambda x: x**-0.5, numerics="exact", keep_gradient=True)
def power_to_rsqrt(x: Float) -> Tensor:
    # With AVX-512, the two ops round bfloat16 twice for different stretches at the end of a row.
    require(x.dtype not in HALVES, "the CPU rounds the two differently in half precision")
    return x.rsqrt()


def has_exact_reciprocal(c: float, dtype: torch.dtype) -> bool:
    """Whether `c` is a power of two, and it and its reciprocal are both normal numbers of `dtype`."""
    tiny = torch.finfo(dtype).tiny
    # A huge int may only round to one.
    return tiny <= abs(c) <= 1 / tiny and math.frexp(abs(c))[0] == 0.5 and float(c) == c


@rule(lambda x, c: x / c, numerics="exact")
def divide_by_power_of_two(x: Float, c: Const) -> Tensor:
    require(has_exact_reciprocal(c, x.dtype))
    return x * (1 / c)


@rule(lambda x, c: x / c, numerics="relaxed")
def divide_by_constant(x: Float, c: Const) -> Tensor:
    tiny = torch.finfo(x.dtype).tiny
    require(tiny <= abs(c) <= 1 / tiny)
    return x * (1 / c)


@rule(lambda x: x.log().exp(), numerics="relaxed")
def exp_of_log(x: Float) -> Tensor:
    return x


@rule(lambda x: x.exp().log(), numerics="relaxed")
def log_of_exp(x: Float) -> Tensor:
    return x
