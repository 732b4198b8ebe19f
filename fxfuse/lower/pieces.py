"""Ops whose result is a list of pieces. Each piece is a kernel that writes its own slice."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class SliceWrite:
    """`base`, or zeros, with `source` written over a slice."""

    base: View | None
    source: View
    dim: int
    start: Any  # as the user gave it
    step: Size = 1

    def start_in(self, out: View) -> Size:
        return _position(0 if self.start is None else self.start, out.sizes[self.dim])


SLICE_WRITES: dict[Any, Callable[..., SliceWrite]] = {}  # from each such op's arguments


def write_slice(b: Builder, write: SliceWrite) -> None:
    base, source, dim, step = write.base, write.source, write.dim, write.step
    size, start = b.out.sizes[dim], write.start_in(b.out)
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


def _writes_slice(op: Any) -> Callable[[Any], Any]:
    """In eager it is two ops: a copy or a fill of the whole, and then the write."""

    def register(describe: Callable[..., SliceWrite]) -> Any:
        SLICE_WRITES[op] = describe
        lowering(op, weight=2)(lambda b, *args, **kwargs: write_slice(b, describe(*args, **kwargs)))
        return describe

    return register


@_writes_slice(aten.slice_scatter.default)
def slice_scatter(
    base: View, src: View, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> SliceWrite:
    need(src.ndim == base.ndim, "the source has another rank")
    return SliceWrite(base, src, base.dim(dim), start, step)


@_writes_slice(aten.select_scatter.default)
def select_scatter(base: View, src: View, dim: int, index: Any) -> SliceWrite:
    return SliceWrite(base, src.unsqueeze(base.dim(dim)), base.dim(dim), index)


@_writes_slice(aten.slice_backward.default)
def slice_backward(grad: View, sizes: Any, dim: int, start: Any, end: Any, step: Size) -> SliceWrite:
    return SliceWrite(None, grad, dim % len(sizes), start, step)


@_writes_slice(aten.select_backward.default)
def select_backward(grad: View, sizes: Any, dim: int, index: Any) -> SliceWrite:
    return SliceWrite(None, grad.unsqueeze(dim % len(sizes)), dim % len(sizes), index)
