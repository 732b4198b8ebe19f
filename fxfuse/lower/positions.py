"""Ops that depend on where an element is, or that only move elements."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.dtypes import HALVES, opmath
from fxfuse.ir.expr import TRUE, Expr, apply, const, where
from fxfuse.ir.index import ZERO, affine, inside, number, rem, shifted, within
from fxfuse.ir.sizes import Size, modulo
from fxfuse.lower.table import Builder, Index, axes, fill_value, lowering, need, put, scalar

aten = torch.ops.aten


@lowering(aten.lift_fresh_copy.default)
def lift_fresh_copy(b: Builder, x: View) -> None:
    b.copy(b.out, x)


@lowering(aten.empty.memory_format, aten.empty_like.default, aten.empty_strided.default, weight=0)
@lowering(aten.new_empty.default, aten.new_empty_strided.default, weight=0)
def empty(b: Builder, *_: Any, **__: Any) -> None:
    b.fill(b.out, lambda _: const(0, b.out.dtype))


@lowering(aten.arange.default)
def arange_to(b: Builder, end: Any, **_: Any) -> None:
    arange(b, 0, end)


@lowering(aten.arange.start, aten.arange.start_step)
def arange(b: Builder, start: Any, end: Any, step: Any = 1, **_: Any) -> None:
    dtype = opmath(b.out.dtype) if b.out.dtype.is_floating_point else torch.int64
    if dtype.is_floating_point and not b.backend.like_cuda:
        # The CPU rounds once for each SIMD vector, so only exact steps give its bits.
        exact = all(isinstance(x, int | float) and x * 256 % 1 == 0 for x in (start, step))
        need(exact and b.out.dtype not in HALVES, "the CPU's rounding depends on its vector width")
    whole = dtype.is_floating_point or not any(isinstance(x, float) for x in (start, end, step))
    need(whole, "fractional bounds for an integer range")

    def element(index: Index) -> Expr:
        position = shifted(index[0]).to(dtype)
        if step == 1:
            return position if start == 0 else position + scalar(start, dtype)
        if dtype.is_floating_point:
            return apply("fma", scalar(step, dtype), position, scalar(start, dtype))
        return position * scalar(step, dtype) + scalar(start, dtype)

    b.fill(b.out, element)


@lowering(aten.eye.default, aten.eye.m)
def eye(b: Builder, *_: Any, **__: Any) -> None:
    b.fill(b.out, lambda index: shifted(index[0]).eq(shifted(index[1])))


@lowering(aten.tril.default)
def tril(b: Builder, x: View, diagonal: Size = 0) -> None:
    b.fill(b.out, lambda i: where(shifted(i[-1]) <= shifted(i[-2], diagonal), x[i], 0))


@lowering(aten.triu.default)
def triu(b: Builder, x: View, diagonal: Size = 0) -> None:
    b.fill(b.out, lambda i: where(shifted(i[-1]) >= shifted(i[-2], diagonal), x[i], 0))


@lowering(aten.flip.default)
def flip(b: Builder, x: View, dims: list[int]) -> None:
    for dim in map(x.dim, dims if x.ndim else []):
        x = x.narrow(dim, x.sizes[dim] - 1, x.sizes[dim], step=-1)
    b.copy(b.out, x)


@lowering(aten.roll.default)
def roll(b: Builder, x: View, shifts: list[Size], dims: list[int] | None = None) -> None:
    need(x.ndim == 1 or (dims and x.ndim), "rolls the flattened tensor")

    def element(index: Index) -> Expr:
        for shift, dim in zip(shifts, map(x.dim, dims or [0])):
            size = x.sizes[dim]
            index = put(index, dim, rem(shifted(index[dim], modulo(-shift, size)), size))
        return x[index]

    b.fill(b.out, element)


@lowering(aten.repeat.default)
def repeat(b: Builder, x: View, repeats: list[Size]) -> None:
    sizes = (1,) * (len(repeats) - x.ndim) + x.sizes
    index = axes(sizes)
    tiled = [affine(0, [(copy, size), (at, 1)]) for copy, size, at in zip(axes(repeats), sizes, index)]
    b.emit((b.out, tiled, x[index]))


@lowering(aten.constant_pad_nd.default, weight=2)
def constant_pad(b: Builder, x: View, pad: list[Size], value: Any = 0) -> None:
    before = [0] * (x.ndim - len(pad) // 2) + list(pad[::2])[::-1]
    fill = fill_value(value, x.dtype)
    b.fill(b.out, lambda index: padded(x, [shifted(at, -skip) for at, skip in zip(index, before)], fill))


def _pad_from_edges(reflect: bool, b: Builder, x: View, pad: list[Size]) -> None:
    need(all(isinstance(n, int) and n >= 0 for n in pad), "pads by a negative or dynamic amount")

    def source(index: Index, skipped: int) -> Index:
        """Where an element comes from. The last `skipped` dimensions are left as they are."""
        for dim, before in list(zip(range(x.ndim - 1, -1, -1), pad[::2]))[skipped:]:
            at, last = shifted(index[dim], -before).to(torch.int64), number(x.sizes[dim] - 1, torch.int64)
            if reflect:
                at = last - apply("abs", last - apply("abs", at))
            else:
                at = apply("minimum", apply("maximum", at, 0), last)
            index = put(index, dim, within(at, x.sizes[dim]))
        return index

    (before, after), size = pad[:2], x.sizes[-1]
    if x.strides[-1] != 1 or b.backend.hardware.has_quick_gathers:
        b.fill(b.out, lambda index: x[source(index, 0)])
    elif not reflect or {before, after} <= {0, 1}:
        b.fill(b.out, lambda index: _with_edges(reflect, x, source(index, 1), before))
    else:  # in three pieces, of which the outer ones are read backwards
        along_rows = lambda part, index: part[source(index, 1)]
        parts = x.narrow(-1, before, before, step=-1), x, x.narrow(-1, size - 2, after, step=-1)
        for start, part in zip((0, before, before + size), parts):
            piece = b.out.narrow(-1, start, part.sizes[-1])
            b.fill(piece, functools.partial(along_rows, part))


def _with_edges(reflect: bool, x: View, index: Index, before: Size) -> Expr:
    """With no gather along the row, for edges that have one value each."""
    row, at, size = index[:-1], shifted(index[-1], -before), x.sizes[-1]
    left, right = (x[[*row, within(affine(place), size)]] for place in (int(reflect), size - 1 - reflect))
    return where(inside(at, size), x[[*row, within(at, size)]], where(at < ZERO, left, right))


for _kind, _rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
    _op = getattr(aten, f"{_kind}_pad{_rank}d").default
    lowering(_op)(functools.partial(_pad_from_edges, _kind == "reflection"))


def padded(x: View, index: Index, fill: Expr) -> Expr:
    """x[index], or `fill` where the index is outside x."""
    present = TRUE
    for at, size in zip(index, x.sizes):
        present = present & inside(at, size)
    return where(present, x[[within(at, size) for at, size in zip(index, x.sizes)]], fill)


@lowering(aten.as_strided_scatter.default)
def as_strided_scatter(
    b: Builder, base: View, src: View, size: list[Size], stride: list[Size], offset: Any = None
) -> None:
    """As the backward of a channels-last global pooling makes it: the window is the whole tensor."""
    window = View(b.out.buffer, b.out.dtype, tuple(size), tuple(stride))
    whole = replace(b.out.buffer, sizes=window.sizes, strides=window.strides).span == b.out.buffer.span
    covers = whole and window.numel == b.out.buffer.span
    need(covers and window.has_distinct_elements(), "writes to raw storage")
    b.copy(window, src)


@lowering(aten.diagonal_backward.default, weight=2)
def diagonal_backward(b: Builder, grad: View, sizes: Any, offset: int, dim1: int, dim2: int) -> None:
    dims = b.out.dim(dim1), b.out.dim(dim2)

    def element(index: Index) -> Expr:
        row, column = (index[dim] for dim in dims)
        others = [at for dim, at in enumerate(index) if dim not in dims]
        value = grad[[*others, within(row if offset >= 0 else column, grad.sizes[-1])]]
        return where(shifted(row, offset).eq(shifted(column)), value, 0)

    b.fill(b.out, element)
