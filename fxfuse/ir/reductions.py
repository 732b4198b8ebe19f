"""The kinds of reduction, and the forms that they take in registers and along a loop.

Lowering makes sums, products, maxima, minima, and one more:

- "mean": the centre of a variance. A sum divided by the count would overflow, and would miss the value of a
  constant row by its rounding error. This does neither. It is NaN if any value isn't finite, as Welford's
  mean is unless that value comes last.

Scheduling makes two kinds that carry a running centre, and so need no pass before them:

- "sumexp": the sum of exp(x - floor), where floor is the maximum, but at least the lowest finite number.
- "m2": the sum of squared distances from the mean.
"""

import math
from collections.abc import Callable
from operator import truediv
from typing import NamedTuple

import torch

from fxfuse.ir.dtypes import opmath
from fxfuse.ir.expr import TRUE, Expr, apply, bitcast, const, reduce, where
from fxfuse.ir.index import ZERO, extent, number, transform
from fxfuse.ir.sizes import Size, at_most, product

COMBINE = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
CENTRE = {"sumexp": "max", "m2": "mean"}  # the reduction that a one-pass kind finds on its way

SAME_WIDTH = {torch.float32: torch.int32, torch.float64: torch.int64}
UNDERESTIMATE = 0.999  # keeps the rough mean of a row of the largest number from rounding up to infinity
SHRINK = 2.0**-64  # scales exactly, and leaves room to add up any tensor
# Float32 has this many times the precision of each 16-bit dtype. No row in registers is longer than 2**16.
BFLOAT16_ROOM, FLOAT16_ROOM = 2**16, 2**13


def identity(kind: str, dtype: torch.dtype) -> Expr:
    if kind == "logsumexp":
        return const(-math.inf, dtype)
    if kind in ("sum", "prod"):
        return const(kind == "prod", dtype)
    if dtype.is_floating_point:
        return const(-math.inf if kind == "max" else math.inf, dtype)
    return const(torch.iinfo(dtype).min if kind == "max" else torch.iinfo(dtype).max, dtype)


def widened(x: Expr) -> Expr:
    """In a type that a back end can reduce."""
    narrow = not x.dtype.is_floating_point and x.dtype.itemsize < 4
    return x.to(torch.int32 if narrow else opmath(x.dtype))


def combine(kind: str, total: Expr, term: Expr) -> Expr:
    """One step of a reduction, rounded to the total's dtype."""
    if kind == "logsumexp":
        high, low = apply("maximum", total, term), apply("minimum", total, term)
        return where(apply("abs", high).eq(math.inf), high, apply("log1p", apply("exp", low - high)) + high)
    return apply(COMBINE[kind], widened(total), widened(term)).to(total.dtype)


def segment_length(x: Expr) -> Expr:
    """Of a reduction over a segment. What it counts is always `position < length`."""
    return x.args[1].args[1]


def centre_of(x: Expr) -> Expr:
    return reduce(CENTRE[x.attr[0]], x.args[0], x.attr[1], x.args[1])


def floored(maximum: Expr) -> Expr:
    return apply("maximum", maximum, torch.finfo(maximum.dtype).min)


def row_length(over: frozenset[Expr]) -> Size:
    return product(map(extent, over))


def corrected_mean(
    value: Expr, total: Callable[[Expr], Expr], count: Expr, divide: Callable[[Expr, Expr], Expr] = truediv
) -> Expr:
    """A "mean" from two sums: a rough mean, and the distances from it, which are small and add up well."""
    rough = total(value * divide(const(UNDERESTIMATE, value.dtype), count))
    # A pivot's low bits would be rounded off each larger value in the same direction, which is a bias.
    dropped = value.dtype.itemsize * 4
    pivot = bitcast(bitcast(rough, SAME_WIDTH[value.dtype]) >> dropped << dropped, value.dtype)
    is_small = (apply("abs", rough) < 1) & rough.ne(0)  # huge values can cancel to zero
    scale = where(is_small, const(1, value.dtype), SHRINK)
    return pivot + divide(total(apply("fma", value, scale, -pivot * scale)), count * scale)


def in_registers(x: Expr) -> Expr:
    """The same value from plain reductions, for a row that stays in registers."""
    if x.attr[0] != "mean":
        return x
    (value, counted), over = x.args, x.attr[1]
    total = lambda term: reduce("sum", term, over, counted)
    count = number(row_length(over), x.dtype) if counted is TRUE else total(const(1, x.dtype))
    # 16-bit values that lie close together add up exactly in float32, so there is nothing to correct.
    source = value.args[0].dtype if value.op == "cast" else None
    if source == torch.float16 and at_most(row_length(over), FLOAT16_ROOM):
        mean = total(value) / count
    elif source == torch.bfloat16:  # whose sum could overflow
        mean = total(value * (1 / BFLOAT16_ROOM)) / (count * (1 / BFLOAT16_ROOM))
    else:
        return corrected_mean(value, total, count)
    return apply("fma", mean, 0, mean)  # an infinity becomes NaN


class Centred(NamedTuple):
    kind: str  # its one-pass kind
    value: Expr
    centre: Expr
    is_by_hand: bool = False  # the centre is a plain sum over the count, with that sum's rounding error


def centred(x: Expr) -> Centred | None:
    """Recognise a sum of exp(v - max(v)) or of (v - mean(v))**2."""
    if x.op != "reduce" or x.attr[0] != "sum":
        return None
    (term, counted), over = x.args, x.attr[1]
    squared = term.op == "mul" and term.args[0] is term.args[1]
    if not (squared or term.op == "exp") or term.args[0].op != "sub":
        return None
    kind, (value, centre) = "m2" if squared else "sumexp", term.args[0].args
    if centre is reduce(CENTRE[kind], value, over, counted):
        return Centred(kind, value, centre)
    if not squared or value.dtype not in SAME_WIDTH:
        return None
    by_hand = reduce("sum", value, over) / number(row_length(over), value.dtype)
    return Centred(kind, value, centre, is_by_hand=True) if centre is by_hand and counted is TRUE else None


def squared_distances(
    found: Centred, over: frozenset[Expr], counted: Expr, count: Expr, keep: Callable[[Expr], Expr]
) -> Expr:
    """Their sum over the axes, from a pass that doesn't know the centre. It yields what `keep` is given."""
    value, centre = found.value, found.centre
    if found.is_by_hand:
        # Welford's update loses digits far from zero, and the two passes that the user wrote don't.
        first = _at_start(value, over)
        # As a reduction it comes out of the loop. Loaded again after it, it might have been overwritten.
        value, centre = value - first, centre - keep(reduce("max", first, over, counted))
    gap = keep(reduce("mean", value, over, counted)) - centre
    total = keep(reduce("m2", value, over, counted)) + count * (gap * gap)
    if found.is_by_hand:
        overflowed = total.ne(total) & (apply("abs", found.centre) < math.inf)
        return where(overflowed, math.inf, total)
    return total


def _at_start(value: Expr, over: frozenset[Expr]) -> Expr:
    return transform([value], lambda x: ZERO if x in over else x, lambda x: over.isdisjoint(x.axes))[0]


def one_pass(x: Expr) -> Expr:
    """The same value, from reductions that can all run in one loop."""
    if (found := centred(x)) is None:
        return x
    over, counted = x.attr[1], x.args[1]
    if found.is_by_hand:
        return squared_distances(found, over, counted, number(row_length(over), x.dtype), lambda part: part)
    running = reduce(found.kind, found.value, over, counted)
    if found.kind == "m2":
        return running
    # The factor is 1, or makes NaN of a row that is all -inf, as the plain form does.
    return running * apply("exp", floored(found.centre) - found.centre)
