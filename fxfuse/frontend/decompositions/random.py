"""The random stream of numerics="fast": a hash of a seed and each element's position.

It is made of ordinary integer ops, so it fuses, and the backward recomputes a mask in place of loading it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.decompositions.table import RANDOM_DECOMPOSITIONS, decomposes, wide
from fxfuse.lower.table import need

aten = torch.ops.aten
draws = functools.partial(decomposes, table=RANDOM_DECOMPOSITIONS)
# The multipliers and shifts of MurmurHash3's finaliser, as signed integers.
_FIRST, _SECOND = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32


def _stirred(x: Tensor, shift: int) -> Tensor:
    return x ^ ((x >> shift) & (2 ** (32 - shift) - 1))


def _bits(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """24 random bits for each element. Each half of the seed enters before a round of its own."""
    count = math.prod(shape)
    position = torch.arange(count, device=seed.device).reshape(shape)
    low, high = seed.int(), (seed >> 32).int()
    if not (isinstance(count, int) and count <= 2**32):
        high = high + (position >> 32).int() * _SECOND
    x = _stirred(_stirred(position.int() + low, 16) * _FIRST, 13) + high
    return (_stirred(x * _SECOND, 16) * _FIRST >> 8) & (2**24 - 1)


def _uniform(seed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """No more bits than the dtype holds, so that nothing rounds up to 1."""
    need(dtype in (torch.float16, torch.bfloat16, torch.float32), "needs more random bits")
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (_bits(seed, shape) >> (24 - digits)).float() * 2.0**-digits


def _normal(seed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    need(dtype in (torch.float16, torch.bfloat16, torch.float32), "needs more random bits")
    other = seed * 0x5851F42D4C957F2D + 1  # a step of Knuth's 64-bit generator
    radius = (-2 * (1 - _uniform(seed, shape, torch.float32)).log()).sqrt()
    return radius * (_uniform(other, shape, torch.float32) * math.tau).cos()


def _chance(seed: Tensor, shape: Sequence[int], p: float) -> Tensor:
    need(isinstance(p, int | float), "a symbolic probability")
    return _bits(seed, shape) < round(p * 2**24)


def _fill(
    distribution: Any, seed: Tensor, like: Any, *, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    if isinstance(like, Tensor):
        return distribution(seed, like.shape, dtype or like.dtype)
    return distribution(seed, like, dtype or torch.get_default_dtype())


draws(aten.rand.default, aten.rand_like.default)(functools.partial(_fill, _uniform))
draws(aten.randn.default, aten.randn_like.default)(functools.partial(_fill, _normal))


@draws(aten.uniform.default)
def uniform(seed: Tensor, x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    need(generator is None, "has a generator of its own")
    return _uniform(seed, x.shape, x.dtype) * (high - low) + low


@draws(aten.normal_functional.default)
def normal(seed: Tensor, x: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    need(generator is None, "has a generator of its own")
    return _normal(seed, x.shape, x.dtype) * std + mean


@draws(aten.bernoulli.p)
def bernoulli(seed: Tensor, x: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
    need(generator is None, "has a generator of its own")
    return _chance(seed, x.shape, p)


@draws(aten.native_dropout.default)
def dropout(seed: Tensor, x: Tensor, p: float, train: bool | None) -> Any:
    need(train is not False and isinstance(p, float) and p < 1, "drops nothing or everything")
    kept = _chance(seed, x.shape, 1 - p)
    return wide(x) * kept * (1 / (1 - p)), kept
