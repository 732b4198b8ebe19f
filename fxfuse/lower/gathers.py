"""Loads and stores at a computed index. An index out of range fails the launch, and touches nothing."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.expr import Expr, where
from fxfuse.ir.index import after, asserted, extent, inside, number, within
from fxfuse.ir.reductions import widened
from fxfuse.ir.sizes import Size, at_most
from fxfuse.lower.scatters import accumulate_into
from fxfuse.lower.segments import Messages
from fxfuse.lower.table import Builder, Index, axes, fill_value, lowering, need, put

aten = torch.ops.aten
_KINDS = {"amax": "max", "amin": "min"}  # the other reductions have the names that torch gives them
_accumulating = functools.partial(lowering, weight=2, recomputable=False)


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
    checks = Checks()
    selection, destination = _advanced(x, indices, checks)
    need(values.ndim <= len(selection), "the values have extra dimensions")
    _need_known_broadcast(values, selection)
    if accumulate:
        accumulate_into(b, x, Messages("sum", selection, destination, values[selection]), stepwise=True)
    else:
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


def _messages(kind: str, x: View, dim: int, index: View, source: View, by_slice: bool) -> Messages:
    """An index sends either a whole slice of the source, or one element."""
    need(x.ndim and x.ndim == source.ndim and (by_slice or x.ndim == index.ndim), "indexes a 0-d tensor")
    dim, at = x.dim(dim), axes(source.sizes if by_slice else index.sizes)
    place = Checks().index(index[at[dim : dim + 1] if by_slice else at], x.sizes[dim])
    return Messages(_KINDS.get(kind, kind), at, put(at, dim, place), source[at])


@_accumulating(aten.index_add.default)
def index_add(b: Builder, x: View, dim: int, index: View, source: View, *, alpha: Any = 1) -> None:
    messages = _messages("sum", x, dim, index, source, by_slice=True)
    if alpha != 1:
        is_fma = x.dtype.is_floating_point and not b.backend.like_cuda and alpha != -1
        need(not is_fma, "the CPU adds the product before it is rounded")
        scaled = widened(messages.value) * widened(fill_value(alpha, x.dtype))
        messages = replace(messages, value=scaled.to(x.dtype))
    accumulate_into(b, x, messages)


@_accumulating(aten.index_reduce.default)
def index_reduce(
    b: Builder, x: View, dim: int, index: View, source: View, reduce: str, *, include_self: bool = True
) -> None:
    accumulate_into(b, x, _messages(reduce, x, dim, index, source, by_slice=True), include_self)


@_accumulating(aten.scatter_add.default, aten.scatter_reduce.two)
def scatter_reduce(
    b: Builder, x: View, dim: int, index: View, src: View, reduce: str = "sum", *, include_self: bool = True
) -> None:
    accumulate_into(b, x, _messages(reduce, x, dim, index, src, by_slice=False), include_self)


@_accumulating(aten.embedding_dense_backward.default)
def embedding_backward(
    b: Builder, grad: View, indices: View, rows: Size, padding: Size, scale_by_frequency: bool
) -> None:
    need(not scale_by_frequency, "scales by frequency")
    at, checks = axes(grad.sizes), Checks()
    row = checks.index(token := indices[at[:-1]], rows)
    if padding != -1:
        row = within(token, rows, checks.made[0] & token.to(torch.int64).ne(number(padding, torch.int64)))
    accumulate_into(b, None, Messages("sum", at, [row, at[-1]], grad[at]), stepwise=True)
