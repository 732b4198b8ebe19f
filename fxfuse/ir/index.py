"""Addresses: an offset and a stride for each axis, and the few computed indices.

| op     | args      | attr              | value                                               |
|--------|-----------|-------------------|-----------------------------------------------------|
| axis   |           | (size, id)        | 0 to size - 1. A segment's also has its usual length |
| affine | terms     | (offset, strides) | the offset plus each term times its stride          |
| inside | x         | size              | whether 0 <= x < size                               |
| assert | condition | message           | the condition; the launch fails where it is false   |
| within | x, inside | (size,)           | x. An access through it is skipped unless `inside`  |
| after  | x, assert |                   | x. Keeps the check even if x stops needing it       |
| quot   | x         | (size, divisor)   | x // divisor, which is known to be below size       |
| rem    | x         | (size,)           | x % size                                            |

A term (axis, within, quot, rem) lies between 0 and `attr[0]`. So padding, pooling windows and gathers
are all accesses through a `within`, and whatever is inlined behind one is guarded by it.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from fxfuse.ir.expr import INDEX, TRUE, Expr, apply, bitcast, cast, const, exactly, reduce, walk, where
from fxfuse.ir.primitives import PRIMITIVES
from fxfuse.ir.sizes import Size, at_most, hint

_ids = itertools.count()


def affine(offset: Size, terms: Iterable[tuple[Expr, Size]] = ()) -> Expr:
    strides: dict[Expr, Size] = {}
    for term, stride in terms:
        if term.op == "affine":
            offset = offset + stride * term.attr[0]
            for inner, scale in zip(term.args, term.attr[1]):
                strides[inner] = strides.get(inner, 0) + stride * scale
        else:
            strides[term] = strides.get(term, 0) + stride
    kept = sorted((term for term, stride in strides.items() if stride != 0), key=lambda term: term.serial)
    for low in (term for term in kept if term.op == "rem"):  # x // n * n + x % n is x
        for high in (term for term in kept if term.op == "quot" and term.args == low.args):
            if high.attr[1] == low.attr[0] and strides[high] == strides[low] * low.attr[0]:
                others = [(term, strides[term]) for term in kept if term is not low and term is not high]
                return affine(offset, [*others, (low.args[0], strides[low])])
    return Expr("affine", tuple(kept), INDEX, (offset, tuple(strides[term] for term in kept)))


ZERO = affine(0)


def axis(size: Size) -> Expr:
    """A new axis, or ZERO if it would have only one position."""
    return ZERO if size == 1 else Expr("axis", (), INDEX, (size, next(_ids)))


def segment(longest: Size, usual: int) -> Expr:
    """An axis that is only reduced over, as far as a length that is loaded. Costs go by the `usual` one."""
    return Expr("axis", (), INDEX, (longest, next(_ids), max(usual, 1)))


def usual_length(each: Expr) -> int | None:
    """Of an axis that is a segment."""
    return each.attr[2] if each.op == "axis" and len(each.attr) > 2 else None


def shifted(x: Expr, offset: Size = 0, scale: Size = 1) -> Expr:
    return affine(offset, [(x, scale)])


def flatten(terms: Sequence[Expr], sizes: Sequence[Size] | None = None) -> Expr:
    """The row-major position of an index."""
    flat = ZERO
    for term, size in zip(terms, sizes or [extent(term) for term in terms]):
        flat = affine(0, [(flat, size), (term, 1)])
    return flat


def number(size: Size, dtype: torch.dtype) -> Expr:
    return const(size, dtype) if isinstance(size, int) else cast(affine(size), dtype)


def extent(term: Expr) -> Size:
    return 1 if term is ZERO else term.attr[0]


def strides_of(address: Expr) -> dict[Expr, Size]:
    return dict(zip(address.args, address.attr[1]))


def is_strided(address: Expr) -> bool:
    """Whether an address is a plain layout, with no computed index."""
    return all(term.op == "axis" for term in address.args)


def bounds(x: Expr) -> tuple[Size, Size]:
    """The least and greatest value of an affine index."""
    low = high = x.attr[0]
    for term, stride in zip(x.args, x.attr[1]):
        if hint(stride) < 0:
            low = low + stride * (extent(term) - 1)
        else:
            high = high + stride * (extent(term) - 1)
    return low, high


def always_inside(x: Expr, size: Size) -> bool:
    if x.op != "affine":
        return False
    low, high = bounds(x)
    return at_most(0, low) and at_most(high + 1, size)


def _as_index(x: Expr) -> Expr:
    """An index in affine form, or an integer value in a type that can hold any size."""
    if x.op == "cast" and x.args[0].dtype == INDEX:
        x = x.args[0]
    return shifted(x) if x.dtype == INDEX else cast(x, torch.int64)


def inside(x: Expr, size: Size) -> Expr:
    x = _as_index(x)
    return TRUE if always_inside(x, size) else Expr("inside", (x,), torch.bool, size)


def asserted(condition: Expr, message: str) -> Expr:
    return TRUE if condition is TRUE else Expr("assert", (condition,), torch.bool, message)


def within(x: Expr, size: Size, condition: Expr | None = None) -> Expr:
    x = _as_index(x)
    condition = inside(x, size) if condition is None else condition
    return x if condition is TRUE else Expr("within", (x, condition), INDEX, (size,))


def after(x: Expr, check: Expr) -> Expr:
    return x if check is TRUE else Expr("after", (x, check), x.dtype)


def quot(x: Expr, divisor: Size, size: Size) -> Expr:
    return x if divisor == 1 else Expr("quot", (shifted(x),), INDEX, (size, divisor))


def rem(x: Expr, size: Size) -> Expr:
    x = shifted(x)
    return ZERO if size == 1 else x if always_inside(x, size) else Expr("rem", (x,), INDEX, (size,))


def guards(address: Expr) -> list[Expr]:
    """The conditions under which an access is made. Each may take for granted those inside it."""
    return [x.args[1] for x in walk([address], lambda x: x.dtype != INDEX) if x.op == "within"]


def presence(x: Expr) -> list[Expr]:
    """The conditions under which a value is real: behind a padding or another piece, it isn't."""
    is_combined = lambda each: each.op in ("reduce", "lanes")  # which counts only real values
    return [each.args[1] for each in walk([x], is_combined) if each.op == "within"]


def rebuild(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other operands, simplified as when it was first made."""
    match x.op:
        case "affine":
            return affine(x.attr[0], zip(args, x.attr[1]))
        case "cast":
            return (exactly if x.attr else cast)(args[0], x.dtype)
        case "bitcast":
            return bitcast(args[0], x.dtype)
        case "inside":
            return inside(args[0], x.attr)
        case "assert":
            return asserted(args[0], x.attr)
        case "within":
            return within(args[0], x.attr[0], args[1])
        case "after":
            return after(*args)
        case "rem":
            return rem(args[0], x.attr[0])
        case "reduce":
            return _one_hot_sum(x, args[0]) or Expr(x.op, args, x.dtype, x.attr)
        case op if op in PRIMITIVES:
            return apply(op, *args)
    return Expr(x.op, args, x.dtype, x.attr)


def _one_hot_sum(x: Expr, term: Expr) -> Expr | None:
    """A sum that has at most one term, as the gradient of a negative log likelihood does."""
    choice = term.args[0] if term.op == "cast" else term
    if x.attr[0] != "sum" or len(x.attr[1]) != 1 or x.args[1] is not TRUE or choice.op != "where":
        return None
    (each,), (test, value, otherwise) = x.attr[1], choice.args
    if test.op != "eq" or each in value.axes or otherwise is not const(0, choice.dtype):
        return None
    position, chosen = test.args
    counts = position is cast(shifted(each), position.dtype) and chosen.dtype in (torch.int32, torch.int64)
    if not counts or each in chosen.axes:
        return None
    return cast(where(inside(chosen, extent(each)), value, 0), x.dtype) + 0


def transform(
    roots: Sequence[Expr], visit: Callable[[Expr], Expr], skip: Callable[[Expr], bool] | None = None
) -> list[Expr]:
    """Rebuild from the leaves up, replacing each expression by `visit` of it."""
    new: dict[Expr, Expr] = {}
    for x in walk(roots, skip):
        args = tuple([new.get(arg, arg) for arg in x.args])
        new[x] = visit(x if args == x.args else rebuild(x, args))
    return [new.get(root, root) for root in roots]


def substitute(roots: Sequence[Expr], indices: Mapping[Expr, Expr]) -> list[Expr]:
    """Put an index in the place of each axis. A reduction then runs over that index's axes."""
    replaced = frozenset(indices)

    def visit(x: Expr) -> Expr:
        if x.op == "reduce" and not replaced.isdisjoint(x.attr[1]):
            over = frozenset().union(*(indices.get(old, old).axes for old in x.attr[1]))
            return reduce(x.attr[0], x.args[0], over, x.args[1])
        return indices.get(x, x)

    return transform(roots, visit, lambda x: not x.reductions and replaced.isdisjoint(x.axes))
