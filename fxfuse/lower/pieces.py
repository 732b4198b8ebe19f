"""Ops whose result is a list of pieces. Each piece is a kernel that writes its own slice."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuse.ir.buffers import MOST_PIECES, View
from fxfuse.ir.expr import Expr, const, where
from fxfuse.ir.index import ZERO, inside, quot, rem, shifted, within
from fxfuse.ir.sizes import Poly, Size, at_most, hint
from fxfuse.lower.elementwise import Unsupported
from fxfuse.lower.table import Builder, Index, lowering, need, put

aten = torch.ops.aten
Element = Callable[[Index], Expr]


def join(b: Builder, dim: int, pieces: Sequence[tuple[Size, Element]]) -> None:
    """Write pieces, each a length and its elements, one after the other along a dimension."""
    pieces = [piece for piece in pieces if piece[0] != 0]
    starts = itertools.accumulate((length for length, _ in pieces), initial=0)
    out = b.out
    run = max(hint(length * out.strides[dim]) for length, _ in pieces) * out.dtype.itemsize
    is_interleaved = 1 < len(pieces) <= MOST_PIECES and hint(out.numel) > hint(out.sizes[dim])
    if is_interleaved and run < b.backend.hardware.sector_bytes:
        # Each piece would write parts of sectors. A copy of the whole chooses among them instead.
        out = replace(out.buffer, name=f"{out.buffer.name}__pieces").view()
    for start, (length, element) in zip(starts, pieces):
        b.fill(out.narrow(dim, start, length), element)
    if out != b.out:
        b.copy(b.out, out)


@lowering(aten.cat.default)
def cat(b: Builder, tensors: list[View], dim: int = 0) -> None:
    dim = b.out.dim(dim)
    join(b, dim, [(x.sizes[dim], x.__getitem__) for x in tensors if x.numel != 0])


@lowering(aten.stack.default)
def stack(b: Builder, tensors: list[View], dim: int = 0) -> None:
    cat(b, [x.unsqueeze(b.out.dim(dim)) for x in tensors], dim)


def _position(at: Any, size: Size) -> Size:
    """Where a slice starts or ends, as Python counts and clamps it."""
    if isinstance(at, int | Poly):
        if at_most(at, -1):
            at = at + size
            if at_most(at, 0):
                return 0
        if at_most(size, at) or (isinstance(at, int) and at >= 2**62):
            return size
        if at_most(0, at) and at_most(at, size):
            return at
    raise Unsupported("a slice whose place among dynamic sizes is unknown")


def _write_slice(b: Builder, base: View | None, source: View, dim: int, start: Any, step: Size) -> None:
    """The result is `base`, or zeros, with `source` written over a slice."""
    size = b.out.sizes[dim]
    start = _position(0 if start is None else start, size)
    span = (source.sizes[dim] - 1) * step + 1
    b.base = base

    def rest(skipped: Size) -> Element:
        if base is None:
            return lambda _: const(0, b.out.dtype)
        return lambda index: base[put(index, dim, shifted(index[dim], skipped))]

    def interleaved(index: Index) -> Expr:
        at = shifted(index[dim], -start)
        hit = inside(at, span) & shifted(rem(within(at, span), step)).eq(ZERO)
        written = source[put(index, dim, quot(within(at, span), step, source.sizes[dim]))]
        return where(hit, written.to(b.out.dtype), rest(0)(index))

    if step == 1:
        end = start + span
        join(b, dim, [(start, rest(0)), (span, source.__getitem__), (size - end, rest(end))])
    else:
        b.fill(b.out, interleaved)


@lowering(aten.slice_scatter.default)
def slice_scatter(
    b: Builder, base: View, src: View, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> None:
    need(src.ndim == base.ndim, "the source has another rank")
    _write_slice(b, base, src, base.dim(dim), start, step)


@lowering(aten.select_scatter.default)
def select_scatter(b: Builder, base: View, src: View, dim: int, index: Any) -> None:
    _write_slice(b, base, src.unsqueeze(base.dim(dim)), base.dim(dim), index, 1)


@lowering(aten.slice_backward.default, weight=2)
def slice_backward(b: Builder, grad: View, sizes: Any, dim: int, start: Any, end: Any, step: Size) -> None:
    _write_slice(b, None, grad, b.out.dim(dim), start, step)


@lowering(aten.select_backward.default, weight=2)
def select_backward(b: Builder, grad: View, sizes: Any, dim: int, index: Any) -> None:
    _write_slice(b, None, grad.unsqueeze(b.out.dim(dim)), b.out.dim(dim), index, 1)
