"""The kinds of reduction, and the one-pass forms of those that wait for another.

Beside sum, prod, max and min, scheduling makes two kinds that carry a running centre:

- "sumexp": the sum of exp(x - floor), where floor is the maximum, but at least the lowest finite number.
- "m2": the sum of squared distances from the mean.
"""

from __future__ import annotations

import math

import torch

from fxfuse.ir.expr import Expr, apply, const, reduce
from fxfuse.ir.index import extent, number
from fxfuse.ir.sizes import product

COMBINE = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def identity(kind: str, dtype: torch.dtype) -> Expr:
    if kind in ("sum", "prod"):
        return const(kind == "prod", dtype)
    if dtype.is_floating_point:
        return const(-math.inf if kind == "max" else math.inf, dtype)
    return const(torch.iinfo(dtype).min if kind == "max" else torch.iinfo(dtype).max, dtype)


def floored(maximum: Expr) -> Expr:
    return apply("maximum", maximum, torch.finfo(maximum.dtype).min)


def centred(x: Expr) -> tuple[str, Expr, Expr] | None:
    """Recognise a sum of exp(v - max(v)) or of (v - mean(v))**2, as its kind, v and the centre."""
    if x.op != "reduce" or x.attr[0] != "sum":
        return None
    (term, counted), over = x.args, x.attr[1]
    squared = term.op == "mul" and term.args[0] is term.args[1]
    if not (squared or term.op == "exp") or term.args[0].op != "sub":
        return None
    value, centre = term.args[0].args
    if not squared:
        return ("sumexp", value, centre) if centre is reduce("max", value, over, counted) else None
    mean = reduce("sum", value, over, counted) / number(product(map(extent, over)), value.dtype)
    return ("m2", value, centre) if centre is mean else None


def one_pass(x: Expr) -> Expr:
    """The same value, from reductions that can all run in one loop."""
    match centred(x):
        case ("m2", value, _):
            return reduce("m2", value, x.attr[1], x.args[1])
        case ("sumexp", value, top):
            # The factor is 1, or makes NaN of a row that is all -inf, as the plain form does.
            return reduce("sumexp", value, x.attr[1], x.args[1]) * apply("exp", floored(top) - top)
    return x
