"""Linear, bilinear and trilinear resizing, with the positions and weights of ATen's UpSample.h.

Where it is done in steps, fusion joins them if that pays.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fxfuse.ir.buffers import View, packed
from fxfuse.ir.dtypes import FLOATS, opmath
from fxfuse.ir.expr import Expr, apply, const, where
from fxfuse.ir.index import number, quot, shifted, within
from fxfuse.ir.sizes import Size, at_most, hint
from fxfuse.lower.positions import padded
from fxfuse.lower.table import Builder, Index, axes, lowering, need, put
from fxfuse.lower.windows import LARGEST_WINDOW

aten = torch.ops.aten
_FORWARD = aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d
_BACKWARD = (
    aten.upsample_linear1d_backward,
    aten.upsample_bilinear2d_backward,
    aten.upsample_trilinear3d_backward,
)
ROUNDING = 2.0**-22  # Fact: more than the relative error of a position, after three roundings to float32


class Neighbours(NamedTuple):
    """The two elements of the source that a resized one lies between."""

    low: Expr
    high: Expr
    fraction: Expr  # of the way from the one to the other


@dataclass(frozen=True)
class Resize:
    """Of one dimension."""

    dim: int
    source: Size
    resized: Size
    align_corners: bool
    scale: float | None

    @property
    def counter(self) -> torch.dtype:
        """A type for positions. 64-bit arithmetic takes twice the instructions."""
        return torch.int32 if at_most(self.source, 2**30) else torch.int64

    def ratio(self, dtype: torch.dtype) -> Expr:
        if self.align_corners and self.resized == 1:
            return const(0, dtype)
        if self.scale and self.scale > 0 and not self.align_corners:
            return const(1 / self.scale, dtype)
        source, resized = self.source - int(self.align_corners), self.resized - int(self.align_corners)
        if isinstance(source, int) and isinstance(resized, int):
            return const(source / resized, dtype)
        return number(source, dtype) / number(resized, dtype)

    def neighbours(self, at: Expr, dtype: torch.dtype) -> Neighbours:
        place, ratio = shifted(at).to(dtype), self.ratio(dtype)
        place = (
            place * ratio if self.align_corners else apply("fmax", apply("fma", ratio, place + 0.5, -0.5), 0)
        )
        last = number(self.source - 1, self.counter)
        low = apply("minimum", place.to(self.counter), last)
        return Neighbours(low, apply("minimum", low + 1, last), apply("fmin", place - low.to(dtype), 1))

    def readers(self, at: Expr) -> list[Expr]:
        """Every position of the result that may have a source's element as a neighbour."""
        source, resized, ratio = self.source, self.resized, self.ratio(torch.float64)
        need(isinstance(source, int) and isinstance(resized, int), "a dynamic size")
        positions, half = np.arange(hint(resized)), 0 if self.align_corners else 0.5
        places, error = (positions + half) * ratio.attr - half, (positions + 1) * ratio.attr * ROUNDING
        reached = np.clip(
            [np.floor(places - error), np.floor(places + error).clip(0) + 1], 0, hint(source) - 1
        )
        offsets = positions - reached.astype(np.int64) * hint(resized) // hint(source)
        need(np.ptp(offsets) < LARGEST_WINDOW, "a large ratio")
        common = math.gcd(hint(source), hint(resized))
        start = quot(shifted(at, 0, hint(resized) // common), hint(source) // common, resized)
        return [shifted(start, offset) for offset in range(offsets.min(), offsets.max() + 1)]


def _resizes(source: View, resized: View, align_corners: bool, scales: Sequence[Any]) -> list[Resize]:
    need(source.dtype in FLOATS, "it resizes integers")
    need(all(isinstance(scale, float | int | None) for scale in scales), "a dynamic scale")
    given = [*scales, *[None] * source.ndim]
    found = []
    for dim, (old, new, scale) in enumerate(zip(source.sizes[2:], resized.sizes[2:], given), 2):
        # Eager's kernels have different short cuts for that.
        need(at_most(old + 1, new) or at_most(new + 1, old), "a size may stay as it is")
        need(isinstance(new, int) or at_most(2, new), "a dynamic size may be 1")
        found.append(Resize(dim, old, new, align_corners, scale))
    return found


@lowering(*(op.default for op in _FORWARD), recomputable=False)
def interpolate(b: Builder, x: View, size: Any, align_corners: bool, *scales: Any) -> None:
    resizes = _resizes(x, b.out, align_corners, scales)
    if x.strides[-1] == 1 and len(resizes) > 1 and not b.backend.hardware.has_quick_gathers:
        need(hint(x.sizes[-2]) < hint(b.out.sizes[-2]), "eager shrinks an image faster")
        # Along a row each element is a load of its own. Rows that are resized first have fewer of those.
        rows = _next_step(b, x, resizes[-1].dim)
        b.fill(rows, functools.partial(_blend, x, [resizes.pop()]))
        x = rows
    b.fill(b.out, functools.partial(_blend, x, resizes))


def _blend(x: View, resizes: Sequence[Resize], index: Index) -> Expr:
    if not resizes:
        return x[index].to(opmath(x.dtype))
    resize, *rest = resizes
    *ends, fraction = resize.neighbours(index[resize.dim], opmath(x.dtype))
    low, high = (_blend(x, rest, put(index, resize.dim, within(end, resize.source))) for end in ends)
    return apply("fma", 1 - fraction, low, fraction * high)


@lowering(*(op.default for op in _BACKWARD), weight=2, recomputable=False)
def interpolate_backward(
    b: Builder, grad: View, size: Any, input_size: Any, align_corners: bool, *scales: Any
) -> None:
    """Each element collects its own gradient, so there are no atomics."""
    dtype = opmath(grad.dtype)
    for resize in _resizes(b.out, grad, align_corners, scales):
        out = _next_step(b, grad, resize.dim)
        index = axes(out.sizes)
        here, total = shifted(index[resize.dim]).to(resize.counter), const(0, dtype)
        for at in resize.readers(index[resize.dim]):
            low, high, fraction = resize.neighbours(at, dtype)
            weight = where(low.eq(here), 1 - fraction, 0) + where(high.eq(here), fraction, 0)
            value = padded(grad, put(index, resize.dim, at), const(0, grad.dtype)).to(dtype)
            total = where(low.eq(here) | high.eq(here), apply("fma", weight, value, total), total)
        b.emit((out, index, total))
        grad = out


def _next_step(b: Builder, x: View, dim: int) -> View:
    """Where x goes when that dimension is resized: the result, or an unrounded buffer in the same order."""
    sizes = (*x.sizes[:dim], b.out.sizes[dim], *x.sizes[dim + 1 :])
    if sizes == b.out.sizes:
        return b.out
    order = sorted(range(x.ndim), key=lambda each: -hint(b.out.strides[each]))
    buffer = packed(
        f"{b.out.buffer.name}__{dim}", [sizes[each] for each in order], opmath(x.dtype), x.buffer.device
    )
    return View(
        buffer, buffer.dtype, sizes, tuple(buffer.strides[order.index(each)] for each in range(x.ndim))
    )
