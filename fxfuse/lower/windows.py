"""Pooling over small windows and nearest upsampling. Each window is written out, term by term."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.dtypes import opmath
from fxfuse.ir.expr import Expr, apply, const, where
from fxfuse.ir.index import affine, flatten, inside, number, quot, rem, shifted, within
from fxfuse.ir.reductions import identity
from fxfuse.ir.sizes import Size, at_most, exact_quotient, hint, product
from fxfuse.lower.positions import padded
from fxfuse.lower.table import Builder, Index, axes, lowering, need

aten = torch.ops.aten
LARGEST_WINDOW = 25  # each element of a window is a load of its own; 5 by 5 is the largest in common use
FEW_CHANNELS, SMALL_IMAGE = 3, 128  # by which ATen's cpu/UpSampleKernel.cpp chooses a kernel


@dataclass(frozen=True)
class Window:
    """A two-dimensional window: each field has an entry for the height and one for the width."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @staticmethod
    def of(
        size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> Window:
        """From a max pooling's arguments. `ceil_mode` shows only in the result's sizes."""
        given = size, stride or size, padding, dilation
        pairs = [[x] * 2 if isinstance(x, int) else (list(x) * 2)[:2] for x in given]
        need(all(isinstance(x, int) for pair in pairs for x in pair), "a dynamic window")
        need(math.prod(pairs[0]) <= LARGEST_WINDOW, "a large window")
        return Window(*pairs)

    def covered(self, index: Index) -> Iterator[list[Expr]]:
        """The input positions under the window of an output position."""
        for taps in itertools.product(*map(range, self.size)):
            dims = zip(index[-2:], taps, self.stride, self.padding, self.dilation)
            yield [*index[:-2], *(shifted(at, tap * gap - pad, step) for at, tap, step, pad, gap in dims)]

    def covering(self, index: Index, pooled: View) -> Iterator[tuple[list[Expr], Expr]]:
        """The output positions whose windows may hold an input position, and whether each one does."""
        need(list(self.dilation) == [1, 1], "a dilated window")
        choices = map(_covering, index[-2:], self.size, self.stride, self.padding, pooled.sizes[-2:])
        for (row, in_row), (column, in_column) in itertools.product(*choices):
            yield [*index[:-2], row, column], in_row & in_column


def _covering(at: Expr, size: int, step: int, pad: int, count: Size) -> list[tuple[Expr, Expr]]:
    """Along one dimension. Unshifted, neighbouring positions have the same windows and share their loads."""
    nearby = lambda skip: range(-((size - 1 - pad + skip) // step), (step - 1 + pad - skip) // step + 1)
    skip = min(0, pad, key=lambda each: len(nearby(each)))
    first, tap = quot(shifted(at, skip), step, count + size + step), rem(shifted(at, skip), step)
    return [(shifted(first, n), inside(shifted(tap, pad - skip - n * step), size)) for n in nearby(skip)]


def _counter(image: View) -> torch.dtype:
    """A type for positions in an image. 64-bit arithmetic takes twice the instructions."""
    return torch.int32 if at_most(product(image.sizes[-2:]), 2**30) else torch.int64


def _total(terms: Iterator[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


@lowering(aten.max_pool2d_with_indices.default, weight=2, recomputable=False)
def max_pool(b: Builder, x: View, *pooling: Any) -> None:
    need(x.dtype.is_floating_point, "pools integers")
    window, index = Window.of(*pooling), axes(b.out.sizes)
    need(list(window.dilation) == [1, 1] or not any(window.padding), "a dilated window with padding")
    counter = _counter(x)
    places = list(window.covered(index))
    first = [apply("maximum", at.to(counter), 0) for at in places[0][-2:]]
    best, place = identity("max", opmath(x.dtype)), first[0] * number(x.sizes[-1], counter) + first[1]
    for at in places:
        value = padded(x, at, identity("max", x.dtype)).to(best.dtype)
        better = (value > best) | value.ne(value)
        best = where(better, value, best)
        place = where(better, flatten(at[-2:], x.sizes[-2:]).to(counter), place)
    b.emit((b.results[0], index, best), (b.results[1], index, place))


@lowering(aten.max_pool2d_with_indices_backward.default, weight=2, recomputable=False)
def max_pool_backward(b: Builder, grad: View, x: View, *rest: Any) -> None:
    *pooling, indices = rest
    window, index = Window.of(*pooling), axes(b.out.sizes)
    counter = _counter(x)
    here = flatten(index[-2:], x.sizes[-2:]).to(counter)

    def share(at: Index) -> Expr:
        chosen = padded(indices, at, const(-1, torch.int64)).to(counter).eq(here)
        return where(chosen, padded(grad, at, const(0, grad.dtype)), 0).to(opmath(grad.dtype))

    b.emit((b.out, index, _total(share(at) for at, _ in window.covering(index, grad))))


class _Average:
    """From an average pooling's arguments: its window, and what it divides each sum by."""

    def __init__(
        self,
        x: View,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        with_padding: bool = True,
        override: int | None = None,
    ) -> None:
        self.x, self.window, self.with_padding = x, Window.of(size, stride, padding), with_padding
        is_clipped = ceil_mode or (any(self.window.padding) and not with_padding)
        self.fixed = override or (None if is_clipped else math.prod(self.window.size))

    def divisor(self, at: Index) -> Expr:
        window, dtype = self.window, opmath(self.x.dtype)
        if self.fixed:
            return const(self.fixed, dtype)
        count = const(1, torch.int32)
        dims = zip(at[-2:], window.size, window.stride, window.padding, self.x.sizes[-2:])
        for place, size, step, pad, full in dims:
            margin = pad if self.with_padding else 0
            start = shifted(place, -pad, step).to(torch.int32)
            end = apply("minimum", start + size, number(full + margin, torch.int32))
            count = count * (end - apply("maximum", start, -margin))
        return apply("maximum", count, 1).to(dtype)


@lowering(aten.avg_pool2d.default, recomputable=False)
def avg_pool(b: Builder, x: View, *pooling: Any) -> None:
    need(x.dtype.is_floating_point, "pools integers")
    average, index = _Average(x, *pooling), axes(b.out.sizes)
    terms = (padded(x, at, const(0, x.dtype)).to(opmath(x.dtype)) for at in average.window.covered(index))
    b.emit((b.out, index, _total(terms) / average.divisor(index)))


@lowering(aten.avg_pool2d_backward.default, recomputable=False)
def avg_pool_backward(b: Builder, grad: View, x: View, *pooling: Any) -> None:
    average, index = _Average(x, *pooling), axes(b.out.sizes)

    def share(at: Index, covers: Expr) -> Expr:
        value = padded(grad, at, const(0, grad.dtype)).to(opmath(grad.dtype))
        return where(covers, value / average.divisor(at), 0)

    b.emit((b.out, index, _total(itertools.starmap(share, average.window.covering(index, grad)))))


def _whole_factors(small: View, large: View, scales: Sequence[float | None]) -> list[int] | None:
    """Each dimension's growth, if all are powers of two: only there is ATen's float formula exact."""
    factors: list[Any] = [exact_quotient(big, size) for big, size in zip(large.sizes, small.sizes)]
    given = [None] * (small.ndim - len(scales)) + list(scales)
    is_whole = lambda n, scale: isinstance(n, int) and n.bit_count() == 1 and scale in (None, n)
    return factors if all(map(is_whole, factors, given)) else None


def _is_channels_last(x: View) -> bool:
    order = [1, *range(x.ndim - 1, 1, -1), 0]  # the fastest first
    packed = itertools.accumulate((x.sizes[dim] for dim in order), operator.mul, initial=1)
    return all(x.sizes[dim] == 1 or x.strides[dim] == stride for dim, stride in zip(order, packed))


def _ratio_dtype(b: Builder, x: View) -> torch.dtype:
    """What a position is multiplied by the ratio in. Only the CPU's general kernel follows the tensor."""
    if x.dtype != torch.float64 or b.backend.like_cuda:
        return torch.float32
    need(all(isinstance(size, int) for size in b.out.sizes[1:]), "eager's choice of kernel is dynamic")
    channels, *positions = map(hint, b.out.sizes[1:])
    along_channels = x.ndim > 3 and channels > FEW_CHANNELS and _is_channels_last(x)
    small_image = x.ndim == 4 and sum(positions) <= SMALL_IMAGE
    return torch.float32 if along_channels or small_image else torch.float64


@lowering(aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_nearest3d.default)
def upsample_nearest(b: Builder, x: View, size: Any, *scales: float | None) -> None:
    scales += (None,) * (x.ndim - 2 - len(scales))
    if factors := _whole_factors(x, b.out, scales) or _even_repeats(b, x, scales):
        index = axes(x.sizes)
        dims = zip(index, factors, axes(factors))
        grown = [affine(0, [(at, factor), (copy, 1)]) for at, factor, copy in dims]
        b.emit((b.out, grown, x[index]))
        return
    index = axes(b.out.sizes)
    source = index[:2]
    for at, small, large, scale in zip(index[2:], x.sizes[2:], b.out.sizes[2:], scales):
        ratio = _nearest_ratio(small, large, scale)
        nearest = (shifted(at).to(_ratio_dtype(b, x)) * ratio).to(torch.float32).to(torch.int64)
        source.append(within(apply("minimum", nearest, hint(small) - 1), small))
    b.emit((b.out, index, x[source]))


def _nearest_ratio(small: Size, large: Size, scale: float | None) -> float:
    need(isinstance(small, int) and isinstance(large, int), "a dynamic ratio")
    has_short_cut = large in (small, 2 * small)
    need(not has_short_cut or scale in (None, hint(large) / hint(small)), "an ambiguous ratio")
    return 1 / scale if scale else hint(small) / hint(large)


def _even_repeats(b: Builder, x: View, scales: Sequence[float | None]) -> list[int] | None:
    """How often each element is repeated, if eager's rounded ratios give them all the same number."""
    factors = [1, 1]
    real: Any = np.float32 if _ratio_dtype(b, x) == torch.float32 else np.float64
    for small, large, scale in zip(x.sizes[2:], b.out.sizes[2:], scales):
        ratio, positions = real(_nearest_ratio(small, large, scale)), np.arange(hint(large))
        nearest = (positions.astype(real) * ratio).astype(np.float32).astype(np.int64)
        factor, left_over = divmod(hint(large), hint(small))
        if left_over or not np.array_equal(nearest, positions // factor):
            return None
        factors.append(factor)
    return factors


@lowering(aten.upsample_nearest1d_backward.default, recomputable=False)
@lowering(aten.upsample_nearest2d_backward.default, recomputable=False)
@lowering(aten.upsample_nearest3d_backward.default, recomputable=False)
def upsample_nearest_backward(b: Builder, grad: View, size: Any, input_size: Any, *scales: Any) -> None:
    factors = _whole_factors(b.out, grad, scales + (None,) * (grad.ndim - 2 - len(scales))) or []
    need(factors and math.prod(factors) <= LARGEST_WINDOW, "the ratio isn't a small power of two")
    index = axes(b.out.sizes)
    places = (list(map(shifted, index, taps, factors)) for taps in itertools.product(*map(range, factors)))
    b.emit((b.out, index, _total(grad[at].to(opmath(grad.dtype)) for at in places)))
