"""Reductions. Half precision accumulates in float32."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.expr import Expr, apply, bitcast, const, reduce, where
from fxfuse.ir.index import affine, after, asserted, flatten, number, substitute
from fxfuse.ir.reductions import COMBINE, corrected_mean, widened
from fxfuse.ir.sizes import at_most, product
from fxfuse.lower.table import ALWAYS, Builder, axes, lowering, need, scalar

aten = torch.ops.aten
Dims = int | Sequence[int] | None
MOST_UNROLLED = 8  # terms that are cheaper written out than combined across threads


class Over:
    """One reduction of x: its current element, and ways to combine along the dimensions."""

    def __init__(self, b: Builder, x: View, dim: Dims) -> None:
        named = [dim] if isinstance(dim, int) else dim or range(x.ndim)
        self.b, self.dims = b, sorted({x.dim(each) for each in named}) if x.ndim else []
        self.index = axes(x.sizes)
        self.x = x[self.index]
        self.sizes = [x.sizes[each] for each in self.dims]
        self.count = product(self.sizes)
        self.axes = [self.index[each] for each in self.dims if x.sizes[each] != 1]
        self.position = flatten(self.axes)
        contiguous = any(x.strides[each] == 1 and x.sizes[each] != 1 for each in self.dims)
        self.unrolled = isinstance(self.count, int) and self.count <= MOST_UNROLLED and not contiguous

    def __call__(self, kind: str, x: Expr) -> Expr:
        if not self.unrolled:
            return reduce(kind, x, self.axes)
        if kind == "mean":
            total = functools.partial(self, "sum")
            return corrected_mean(x, total, number(self.count, x.dtype)) if self.axes else x
        places = itertools.product(*(range(each.attr[0]) for each in self.axes))
        terms = [substitute([x], dict(zip(self.axes, map(affine, place))))[0] for place in places]
        return functools.reduce(functools.partial(apply, COMBINE[kind]), terms)

    def mean(self, x: Expr) -> Expr:
        return self("sum", x) / number(self.count, x.dtype)

    def give(self, *values: Expr) -> None:
        kept = [at for dim, at in enumerate(self.index) if dim not in self.dims]
        results = zip(self.b.results, values)
        self.b.emit(*((out, self.index if out.ndim > len(kept) else kept, value) for out, value in results))


def reduction(*ops: Any) -> Callable[[Any], Any]:
    return lowering(*ops, weight=ALWAYS, recomputable=False)


def _accumulate(kind: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False, **_: Any) -> None:
    over = Over(b, x, dim)
    over.give(over(kind, widened(over.x.to(b.out.dtype))))


reduction(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_accumulate, "sum"))
reduction(aten.prod.default, aten.prod.dim_int)(functools.partial(_accumulate, "prod"))
reduction(aten.max.default, aten.amax.default)(functools.partial(_accumulate, "max"))
reduction(aten.min.default, aten.amin.default)(functools.partial(_accumulate, "min"))


@reduction(aten.nansum.default)
def nansum(b: Builder, x: View, dim: Dims = None, keepdim: bool = False, **_: Any) -> None:
    need(x.dtype.is_floating_point == b.out.dtype.is_floating_point, "changes the kind of number")
    over = Over(b, x, dim)
    value = widened(over.x.to(b.out.dtype))
    over.give(over("sum", where(value.ne(value), 0, value)))


@reduction(aten.mean.default, aten.mean.dim)
def mean(b: Builder, x: View, dim: Dims = None, keepdim: bool = False, **_: Any) -> None:
    over = Over(b, x, dim)
    over.give(over.mean(widened(over.x.to(b.out.dtype))))


@reduction(aten.aminmax.default)
def aminmax(b: Builder, x: View, *, dim: Dims = None, keepdim: bool = False) -> None:
    over = Over(b, x, dim)
    over.give(over("min", widened(over.x)), over("max", widened(over.x)))


@reduction(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(b: Builder, x: View, dim: Dims = None) -> None:
    over = Over(b, x, dim)
    over.give(over("sum", over.x.to(torch.bool).to(torch.int64)))


def _truth(kind: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False) -> None:
    need(dim is None or isinstance(dim, int) or len(dim), "reduces over no dimension")
    over = Over(b, x, dim)
    over.give(over(kind, over.x.to(torch.bool).to(torch.int32)))


reduction(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, "max"))
reduction(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, "min"))


def _place_of(kind: str, over: Over) -> Expr:
    """The position of the first NaN, or else of the first extreme value."""
    x, position = widened(over.x), over.position.to(torch.int64)
    if x.dtype.itemsize == 8 or not at_most(over.count, 2**32):
        found = x.eq(over(kind, x)) | x.ne(x)
        return over("min", where(found, position, torch.iinfo(torch.int64).max))
    # One pass finds the greatest of keys that hold a rank above the position counted backward.
    rank = x
    if x.dtype.is_floating_point:
        bits = bitcast(x + 0.0, torch.int32)  # -0.0 ties with 0.0
        rank = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    rank = rank if kind == "max" else ~rank
    if x.dtype.is_floating_point:
        rank = where(x.ne(x), 0x7FFFFFFF, rank)
    low = 0xFFFFFFFF
    return low - (over("max", (rank.to(torch.int64) << 32) | (low - position)) & low)


def _extreme(kind: str, b: Builder, x: View, dim: Dims = None, keepdim: bool = False) -> None:
    over = Over(b, x, dim)
    values = [over(kind, widened(over.x))] * (len(b.results) - 1)
    over.give(*values, _place_of(kind, over))


reduction(aten.argmax.default, aten.max.dim)(functools.partial(_extreme, "max"))
reduction(aten.argmin.default, aten.min.dim)(functools.partial(_extreme, "min"))


def _spread(root: bool, b: Builder, x: View, dim: Dims = None, *, correction: Any = None, **_: Any) -> None:
    over = Over(b, x, dim)
    value = widened(over.x) if b.backend.like_cuda else over.x.to(torch.float64)  # as each device's kernel
    center = over("mean", value)
    variance = over("sum", (value - center) * (value - center))
    count = number(over.count, value.dtype)
    if correction != 0:
        count = apply("maximum", count - scalar(1 if correction is None else correction, value.dtype), 0)
    over.give(apply("sqrt", variance / count) if root else variance / count, center)


reduction(aten.var.correction, aten.var_mean.correction)(functools.partial(_spread, False))
reduction(aten.std.correction, aten.std_mean.correction)(functools.partial(_spread, True))


@reduction(aten.linalg_vector_norm.default)
def vector_norm(b: Builder, x: View, ord: Any = 2, dim: Dims = None, keepdim: bool = False, **_: Any) -> None:
    need(isinstance(ord, int | float), "a symbolic order")
    over = Over(b, x, dim)
    value = widened(over.x.to(b.out.dtype))
    size = apply("abs", value)
    if ord == 0:
        over.give(over("sum", value.ne(0).to(value.dtype)))
    elif over.count == 1 or math.isinf(ord):
        over.give(over("max" if ord > 0 else "min", size))
    elif ord == 1:
        over.give(over("sum", size))
    elif ord == 2:
        over.give(apply("sqrt", over("sum", value * value)))
    else:
        total = over("sum", apply("pow", size, const(ord, value.dtype)))
        over.give(apply("pow", total, const(1 / ord, value.dtype)))


@reduction(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    b: Builder, x: View, target: View, weight: View | None = None, reduction: int = 1
) -> None:
    """Lowered, not decomposed, so that it keeps eager's check."""
    need(x.sizes == target.sizes and x.dtype == target.dtype, "its operands differ")
    over = Over(b, x, None)
    p, y = widened(over.x), widened(target[over.index])
    valid = asserted((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1), "probabilities must be between 0 and 1")
    log_p, log_q = (apply("maximum", log, -100) for log in (apply("log", p), apply("log1p", -p)))
    loss = after((y - 1) * log_q - y * log_p, valid)
    if weight is not None:  # eager rounds the product, which may overflow
        loss = widened((loss * weight[over.index].to(loss.dtype)).to(x.dtype))
    if reduction == 0:
        b.emit((b.out, over.index, loss))
    else:
        over.give(over.mean(loss) if reduction == 1 else over("sum", loss))
