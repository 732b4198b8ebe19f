"""Loads and stores at a computed index. An index out of range fails the launch, and touches nothing."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.expr import Expr, where
from fxfuse.ir.index import after, asserted, extent, inside, number, within
from fxfuse.ir.sizes import Size, at_most
from fxfuse.lower.table import Builder, Index, axes, fill_value, lowering, need, put

aten = torch.ops.aten


class Checks:
    """Turns index values into indices, and ties their range checks to the value that uses them."""

    def __init__(self) -> None:
        self.made: list[Expr] = []

    def index(self, value: Expr, size: Size, wraps: bool = False) -> Expr:
        need(value.dtype in (torch.int32, torch.int64), "indexed by a mask")
        value = value.to(torch.int64)
        if wraps:
            value = where(value < 0, value + number(size, torch.int64), value)
        self.made.append(asserted(inside(value, size), "index out of range"))
        return within(value, size, self.made[-1])

    def guard(self, value: Expr) -> Expr:
        return functools.reduce(after, self.made, value)


def _gather(b: Builder, x: View, dim: int, indices: View, place: slice) -> None:
    """Read x with the result's dimensions in `place` replaced by what `indices` holds there."""
    need(x.ndim, "indexes a 0-d tensor")
    index, checks = axes(b.out.sizes), Checks()
    at = checks.index(indices[index[place]], x.sizes[dim])
    b.emit((b.out, index, checks.guard(x[[*index[:dim], at, *index[dim + 1 + b.out.ndim - x.ndim :]]])))


@lowering(aten.embedding.default)
def embedding(b: Builder, weight: View, indices: View, *_: Any, **__: Any) -> None:
    _gather(b, weight, 0, indices, slice(indices.ndim))


@lowering(aten.index_select.default)
def index_select(b: Builder, x: View, dim: int, index: View) -> None:
    _gather(b, x, x.dim(dim), index, slice(x.dim(dim), x.dim(dim) + 1))


@lowering(aten.gather.default)
def gather(b: Builder, x: View, dim: int, index: View, *, sparse_grad: bool = False) -> None:
    need(index.ndim == x.ndim, "indexes a 0-d tensor")
    _gather(b, x, x.dim(dim), index, slice(None))


def _need_known_broadcast(x: View, index: Index) -> None:
    """Eager would broadcast a dynamic size that turned out to be 1. Tracing doesn't guard against that."""
    for size, at in zip(x.sizes[::-1], index[::-1]):
        need(size in (1, extent(at)) or at_most(2, size), "a dynamic size that may broadcast")


def _advanced(x: View, indices: Sequence[View | None], checks: Checks) -> tuple[Index, Index]:
    """NumPy's advanced indexing: an index over the selection, and the index in x that it stands for."""
    given = {dim: tensor for dim, tensor in enumerate(indices) if tensor is not None}
    need(given, "has no index")
    rank = max(tensor.ndim for tensor in given.values())
    padded = [(1,) * (rank - tensor.ndim) + tensor.sizes for tensor in given.values()]
    shared = axes([next((size for size in sizes if size != 1), 1) for sizes in zip(*padded)])
    kept = axes([size for dim, size in enumerate(x.sizes) if dim not in given])
    for tensor in given.values():
        _need_known_broadcast(tensor, shared)
    rest = iter(kept)
    source = [
        checks.index(given[dim][shared], size, wraps=True) if dim in given else next(rest)
        for dim, size in enumerate(x.sizes)
    ]
    adjacent = max(given) - min(given) + 1 == len(given)
    first = min(given) if adjacent else 0
    return [*kept[:first], *shared, *kept[first:]], source


@lowering(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(b: Builder, x: View, indices: list[View | None]) -> None:
    checks = Checks()
    selection, source = _advanced(x, indices, checks)
    b.emit((b.out, selection, checks.guard(x[source])))


def _scatter(b: Builder, base: View, index: Index, value: Expr, checks: Checks) -> None:
    need(not torch.are_deterministic_algorithms_enabled(), "repeated indices must be written in order")
    b.start_from(base)
    b.emit((b.out, index, checks.guard(value)))


@lowering(aten.index_put.default, aten._unsafe_index_put.default, weight=2, recomputable=False)
def index_put(
    b: Builder, x: View, indices: list[View | None], values: View, accumulate: bool = False
) -> None:
    need(not accumulate, "an accumulating scatter")
    checks = Checks()
    selection, destination = _advanced(x, indices, checks)
    need(values.ndim <= len(selection), "the values have extra dimensions")
    _need_known_broadcast(values, selection)
    _scatter(b, x, destination, values[selection], checks)


@lowering(aten.index_copy.default, weight=2, recomputable=False)
def index_copy(b: Builder, x: View, dim: int, index: View, source: View) -> None:
    need(x.ndim and x.ndim == source.ndim, "indexes a 0-d tensor")
    dim, at, checks = x.dim(dim), axes(source.sizes), Checks()
    _scatter(b, x, put(at, dim, checks.index(index[at[dim : dim + 1]], x.sizes[dim])), source[at], checks)


@lowering(aten.scatter.src, aten.scatter.value, weight=2, recomputable=False)
def scatter(b: Builder, x: View, dim: int, index: View, src: Any) -> None:
    need(x.ndim and x.ndim == index.ndim, "indexes a 0-d tensor")
    dim, at, checks = x.dim(dim), axes(index.sizes), Checks()
    value = src[at] if isinstance(src, View) else fill_value(src, x.dtype)
    _scatter(b, x, put(at, dim, checks.index(index[at], x.sizes[dim])), value, checks)
