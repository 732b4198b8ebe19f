"""Small whole numbers, such as quantised weights, need no rounding, which costs several instructions."""

import itertools
import operator

import torch

from fxfuse.ir.dtypes import HALVES, INTEGERS
from fxfuse.ir.expr import EXACT, Expr, apply, walk
from fxfuse.ir.index import transform
from fxfuse.ir.steps import Kernel

Interval = tuple[int, int]  # the least and the greatest value of a whole number
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def without_needless_roundings(kernel: Kernel) -> Kernel:
    intervals: dict[Expr, Interval | None] = {}

    def visit(x: Expr) -> Expr:
        if x.dtype not in HALVES or x.op not in ("cast", *_ARITHMETIC):
            return x
        for each in walk([x], intervals.__contains__):
            intervals[each] = _interval(each, [intervals[arg] for arg in each.args])
        if intervals[x] is None:
            return x
        wide = [arg.to(torch.float32) for arg in x.args]
        return Expr("cast", (wide[0] if x.op == "cast" else apply(x.op, *wide),), x.dtype, EXACT)

    return kernel.with_roots(transform(kernel.roots, visit))


def _interval(x: Expr, operands: list[Interval | None]) -> Interval | None:
    """None, unless it is known to be a whole number that its dtype holds exactly."""
    found: list[int] = []
    known = [each for each in operands if each]
    if x.op == "const" and float(x.attr).is_integer():
        found = [int(x.attr)]
    elif x.op == "and" and (masks := [high for low, high in known if low >= 0]):
        found = [0, min(masks)]
    elif x.op == "cast" and known:
        found = [*known[0]]
    elif x.op in _ARITHMETIC and len(known) == 2:
        found = [*itertools.starmap(_ARITHMETIC[x.op], itertools.product(*known))]
    if x.dtype.is_floating_point:
        limit = 2 / torch.finfo(x.dtype).eps
        return (min(found), max(found)) if found and max(map(abs, found)) <= limit else None
    if x.dtype not in INTEGERS:
        return None
    limits = torch.iinfo(x.dtype)
    wraps = not found or min(found) < limits.min or max(found) > limits.max
    return (limits.min, limits.max) if wraps else (min(found), max(found))
