"""How each kind of reduction runs along a loop: plain, with more digits, by online softmax or Welford."""

import math

import torch

from fxfuse.backends.loops.nest import Accumulator, Assignment
from fxfuse.ir.expr import SCANS, Expr, apply, bitcast, const, where
from fxfuse.ir.index import affine, rem, shifted
from fxfuse.ir.reductions import COMBINE, SAME_WIDTH, centre_of, combine, corrected_mean, identity


def accumulator(x: Expr, name: str, counted: Expr) -> Accumulator:
    """For the reduction `x`, over the lanes that are `counted`. Its variables' names start with `name`."""
    special = {
        "widened": _widened,
        "compensated": _compensated,
        "sumexp": _online_softmax,
        "mean": _welford,
        "m2": _welford,
    }
    return special.get(x.attr[0], _plain)(x, name, counted)


def running(x: Expr, name: str, block: int) -> tuple[Expr, Accumulator]:
    """A scan's value in a block of lanes, and then the update of what it carries to the next block."""
    kind, term, carry = SCANS[x.attr[0]], x.args[0], _variable(name, x.dtype)
    value = last = combine(kind, carry, term)
    if block > 1:
        (along,) = x.attr[1]
        lane = shifted(rem(along, block))
        value = _lanes(x.attr[0], where(lane.eq(affine(0)), value, term), x)
        bits = bitcast(value, SAME_WIDTH.get(x.dtype, x.dtype))  # a sum of these keeps the sign of zero
        last = bitcast(_lanes("sum", where(lane.eq(affine(block - 1)), bits, 0), x), x.dtype)
    return value, Accumulator(x, ((carry, identity(kind, x.dtype)),), ((carry, last),), (), {})


def _plain(x: Expr, name: str, counted: Expr) -> Accumulator:
    kind, total = x.attr[0], _variable(name, x.dtype)
    neutral = identity(kind, x.dtype)
    update = total, apply(COMBINE[kind], total, where(counted, x.args[0], neutral))
    finish = total, _lanes(kind, total, x)
    return Accumulator(x, ((total, neutral),), (update,), (finish,), {x: total})


def _widened(x: Expr, name: str, counted: Expr) -> Accumulator:
    """A sum in float64. To convert costs more than to add, so each step's registers are added first."""
    total, result = _variable(f"{name}_wide", torch.float64), _variable(name, x.dtype)
    step = Expr("folded", (where(counted, x.args[0], 0),), x.dtype)
    update, finish = (total, total + step.to(total.dtype)), (result, _lanes("sum", total, x).to(x.dtype))
    return Accumulator(x, ((total, const(0, total.dtype)),), (update,), (finish,), {x: result})


def _compensated(x: Expr, name: str, counted: Expr) -> Accumulator:
    """A sum that also adds up what each of its roundings lost, which Knuth's two-sum finds."""
    old, lost = _variable(name, x.dtype), _variable(f"{name}_lost", x.dtype)
    term = where(counted, x.args[0], 0)
    new = old + term
    added = new - old
    update = (lost, lost + ((old - (new - added)) + (term - added))), (old, new)
    finish = ((old, _lanes("sum", old + where(lost.ne(lost), 0, lost), x)),)  # an infinity makes it NaN
    return Accumulator(x, ((old, const(0, x.dtype)), (lost, const(0, x.dtype))), update, finish, {x: old})


def _online_softmax(x: Expr, name: str, counted: Expr) -> Accumulator:
    total, top, ratio, maximum = (_variable(name + end, x.dtype) for end in ("", "_top", "_ratio", "_max"))
    new = where(counted, x.args[0], -math.inf)
    # One exp for each element: of the new term if it is the smaller, or else to rescale the old.
    # The rough exp's error grows with the gap, but by then the term is too small to matter.
    update = (
        (ratio, _roughly("exp", -apply("abs", new - top))),
        (total, where(new > top, total * ratio + 1, total + ratio)),
        (top, apply("maximum", top, new)),
    )
    finish = (
        (maximum, _lanes("max", top, x)),
        (total, _lanes("sum", total * apply("exp", top - maximum), x)),
        (maximum, where(total.ne(0), maximum, -math.inf)),
    )
    start = (top, const(torch.finfo(x.dtype).min, x.dtype)), (total, const(0, x.dtype))
    return Accumulator(x, start, update, finish, {x: total, centre_of(x): maximum})


def _welford(x: Expr, name: str, counted: Expr) -> Accumulator:
    divide = lambda a, b: _roughly("div", a, b)
    ends = "", "_count", "_centre", "_gap", "_move", "_mean"
    m2, count, centre, gap, move, mean = (_variable(name + end, x.dtype) for end in ends)
    start = tuple((each, const(0, x.dtype)) for each in (count, centre, m2))
    update = (
        (count, count + counted.to(x.dtype)),
        (gap, where(counted, x.args[0] - centre, 0)),
        (move, gap * divide(const(1, x.dtype), apply("fmax", count, 1))),
        (centre, centre + move),
        (m2, m2 + gap * (gap - move)),
    )
    weighted_sum = lambda term: _lanes("sum", term * count, x)
    finish: tuple[Assignment, ...] = (
        (count, Expr("broadcast", (count, m2), x.dtype)),
        (mean, corrected_mean(centre, weighted_sum, _lanes("sum", count, x), divide)),
    )
    if x.attr[0] == "mean":
        return Accumulator(x, start, update, finish, {x: mean}, count)
    finish += ((m2, _lanes("sum", m2 + count * (centre - mean) * (centre - mean), x)),)
    return Accumulator(x, start, update, finish, {x: m2, centre_of(x): mean}, count)


def _variable(name: str, dtype: torch.dtype) -> Expr:
    return Expr("variable", (), dtype, name)


def _lanes(kind: str, value: Expr, reduction: Expr) -> Expr:
    return Expr("lanes", (value,), value.dtype, (kind, reduction.attr[1]))


def _roughly(op: str, *operands: Expr) -> Expr:
    """Only float32 has rough primitives."""
    return apply(f"rough_{op}" if operands[0].dtype == torch.float32 else op, *operands)
