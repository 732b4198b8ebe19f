"""Ops that do nothing, or that undo each other.

A rule that skips a value is exclusive: if the value had other users, their gradients would be added to
this one's at another place, and round differently.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.guards import Const, Dim, Float, Int, require
from fxfuse.ir.dtypes import FLOATS, INTEGERS


# x + 0.0 is not among these: it turns -0.0 into 0.0.
@rule(lambda x: x * 1, lambda x: x / 1, lambda x: x - 0, lambda x: x + -0.0, lambda x: x**1, numerics="exact")
def neutral_operand(x: Float | Int) -> Tensor:
    return x


@rule(lambda x: x + 0, numerics="exact")
def integer_plus_zero(x: Int) -> Tensor:
    return x


@rule(lambda x: x.neg().neg(), numerics="exact", exclusive=True)
def double_negation(x: Float | Int) -> Tensor:
    return x


@rule(lambda x, p, training: F.dropout(x, p, training), numerics="exact")
def idle_dropout(x: Float, p: Const, training: bool) -> Tensor:
    require(p == 0 or not training)
    return x


@rule(lambda x, dtype: x.to(dtype), numerics="exact")
def idle_cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    require(x.dtype == dtype)
    return x


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is one of `wide`, which is of the same kind."""
    same_kind = (wide in INTEGERS and narrow in INTEGERS) or (wide in FLOATS and narrow in FLOATS)
    return same_kind and torch.promote_types(wide, narrow) == wide


@rule(lambda x, middle, last: x.to(middle).to(last), numerics="exact", exclusive=True)
def lossless_cast(x: Float | Int, middle: torch.dtype, last: torch.dtype) -> Tensor:
    # The gradient comes back through `middle`, so that must hold `last` too.
    require(holds(middle, x.dtype) and holds(middle, last))
    return x.to(last)


@rule(
    lambda x, middle, shape: x.view(middle).view(shape),
    lambda x, middle, shape: x.view(middle).reshape(shape),
    lambda x, middle, shape: x.reshape(middle).view(shape),
    lambda x, middle, shape: x.reshape(middle).reshape(shape),
    numerics="exact",
    exclusive=True,
    examples=lambda t: [{"x": t(4, 6), "middle": [2, 12], "shape": shape} for shape in ([3, -1], [4, 6])],
)
def reshape_chain(x: Tensor, middle: list[int | torch.SymInt], shape: list[int | torch.SymInt]) -> Tensor:
    return x.reshape(shape)


@rule(
    lambda x, a, b, c, d: x.transpose(a, b).transpose(c, d),
    lambda x, a, b, second: x.transpose(a, b).permute(second),
    lambda x, first, c, d: x.permute(first).transpose(c, d),
    lambda x, first, second: x.permute(first).permute(second),
    numerics="exact",
    exclusive=True,
    examples=lambda t: [
        {"x": t(2, 3, 4), "a": 0, "b": 2, "c": c, "d": 2, "first": [1, 2, 0], "second": second}
        for c, second in ((0, [2, 0, 1]), (1, [0, 2, 1]))
    ],
)
def permute_chain(
    x: Tensor,
    a: Dim = 0,
    b: Dim = 0,
    first: list[Dim] | None = None,
    c: Dim = 0,
    d: Dim = 0,
    second: list[Dim] | None = None,
) -> Tensor:
    require(x.dim() > 0)
    dims = list(range(x.dim()))
    swap = lambda i, j: [j if dim == i else i if dim == j else dim for dim in dims]
    order = [(first or swap(a, b))[dim] for dim in second or swap(c, d)]
    return x if order == dims else x.permute(order)


def _slices(t: Any) -> list[dict[str, Any]]:
    joined = {"parts": [t(3, 4), t(3, 5), t(3, 2)], "dim": 1, "along": 1}
    return [
        {**joined, "index": (slice(None), slice(4, -2)), "start": 4, "length": 5},
        {**joined, "index": (..., slice(1, 3)), "start": -2, "length": 1},
    ]


@rule(
    lambda parts, dim, index: torch.cat(parts, dim)[index],
    lambda parts, dim, along, start, length: torch.cat(parts, dim).narrow(along, start, length),
    numerics="exact",
    examples=_slices,
)
def slice_of_cat(
    parts: list[Tensor],
    dim: Dim,
    index: Any = None,
    along: Dim | None = None,
    start: int = 0,
    length: int = 0,
) -> Tensor:
    """A slice that lies within one part."""
    # Eager sends the other parts a gradient of zeros, which an infinity further back turns into NaN.
    require(not any(part.requires_grad for part in parts) or not torch.is_grad_enabled())
    require(all((part.dtype, part.dim()) == (parts[0].dtype, parts[0].dim()) for part in parts))
    require(all(isinstance(part.shape[dim], int) for part in parts), "the parts have dynamic sizes")
    offsets = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
    if along is None:
        start, stop = _range_along(index, dim, parts[0].dim(), offsets[-1])
    else:
        require(along == dim)
        start += offsets[-1] * (start < 0)
        stop = start + length
    spans = zip(parts, offsets, offsets[1:])
    inside = [(part, low) for part, low, high in spans if low <= start < stop <= high]
    require(inside, "the slice is empty or spans parts")
    part, low = inside[0]
    return part if stop - start == part.shape[dim] else part.narrow(dim, start - low, stop - start)


def _range_along(index: Any, dim: int, rank: int, size: int) -> tuple[int, int]:
    items = list(index) if isinstance(index, tuple) else [index]
    require(all(item is ... or isinstance(item, slice) for item in items) and items.count(...) < 2)
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (rank - len(items) + (at < len(items)))
    bounds = [(item.start, item.stop, item.step) for item in items]
    require(all(isinstance(bound, int | None) for each in bounds for bound in each), "the slice is dynamic")
    require(all(each == (None, None, None) for axis, each in enumerate(bounds) if axis != dim))
    start, stop, step = items[dim].indices(size)
    require(step == 1)
    return start, stop


@rule(
    lambda x, sizes, dim: torch.cat(x.split(sizes, dim), dim),
    lambda x, sizes, dim: torch.cat(x.split_with_sizes(sizes, dim), dim),
    lambda x, count, dim: torch.cat(x.chunk(count, dim), dim),
    lambda x, dim: torch.stack(x.unbind(dim), dim),
    numerics="exact",
    exclusive=True,
    examples=lambda t: [{"x": t(3, 8), "sizes": sizes, "count": 3, "dim": 1} for sizes in (3, [3, 5])],
)
def cat_of_split(x: Tensor, dim: Dim, sizes: Any = None, count: Any = None) -> Tensor:
    return x
