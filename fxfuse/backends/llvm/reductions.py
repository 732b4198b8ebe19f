"""Every reduction as plain sums, products and extrema, with sums as accurate as CPU eager's cascade."""

from collections.abc import Callable

import torch

from fxfuse.ir.expr import TRUE, Expr, apply, const, reduce, walk, where
from fxfuse.ir.index import ZERO, extent, number, transform, within
from fxfuse.ir.reductions import centre_of, centred, floored, in_registers, row_length
from fxfuse.ir.steps import Kernel

SHORT_CHAIN = 16  # Fact: eager adds this many terms in a row before it starts on a new partial sum


def _rewritten(kernel: Kernel, visit: Callable[[Expr], Expr]) -> Kernel:
    each = lambda x: visit(x) if x.op == "reduce" else x
    return kernel.with_roots(transform(kernel.roots, each, lambda x: not x.reductions))


def with_plain_reductions(kernel: Kernel) -> Kernel:
    """A row is in the cache after its first pass, so further passes cost less than a running centre would."""

    def variance_in_one_pass(x: Expr) -> Expr:
        found = centred(x)
        is_variance = found and found.kind == "m2" and not found.is_by_hand
        return reduce("m2", found.value, x.attr[1], x.args[1]) if found and is_variance else x

    return _rewritten(_rewritten(kernel, variance_in_one_pass), _plain)


def _plain(x: Expr) -> Expr:
    (kind, over), (value, counted) = x.attr, x.args
    total = lambda term: reduce("sum", term, over, counted)
    if kind == "sumexp":
        return total(apply("exp", value - floored(centre_of(x))))
    if kind not in ("mean", "m2"):
        return x
    source = value.args[0] if value.op == "cast" else value
    if source.dtype.itemsize == 8:
        mean = in_registers(reduce("mean", value, over, counted))
        return mean if kind == "mean" else total((value - mean) * (value - mean))
    # Measured from one of the values, the sums cancel by no more than their count. Float64 has room for that.
    wide = value.to(torch.float64)
    first = _at_start(wide, over)
    gap = wide - first
    count = number(row_length(over), wide.dtype) if counted is TRUE else total(const(1, wide.dtype))
    shift = total(gap) / count
    if kind == "m2":
        return apply("maximum", total(gap * gap) - total(gap) * shift, 0).to(x.dtype)
    return apply("fma", shift, 0, first + shift).to(x.dtype)  # an infinity becomes NaN


def _at_start(value: Expr, over: frozenset[Expr]) -> Expr:
    first = lambda x: within(ZERO, extent(x)) if x in over else x  # a size that data decides may be 0
    return transform([value], first, lambda x: over.isdisjoint(x.axes))[0]


def with_long_sums(kernel: Kernel, looped: frozenset[Expr], terms: int | None) -> Kernel:
    """With more digits for the sums along these axes, if each lane adds up many `terms`, or who knows."""

    def visit(x: Expr) -> Expr:
        (kind, over), (value, counted) = x.attr, x.args
        if kind != "sum" or not over & looped or not x.dtype.is_floating_point:
            return x
        if x.dtype == torch.float32:
            return reduce("widened", value, over, counted)
        return x if _has_spare_digits(value) else reduce("compensated", value, over, counted)

    return kernel if terms is not None and terms <= SHORT_CHAIN else _rewritten(kernel, visit)


def _has_spare_digits(x: Expr) -> bool:
    """Whether a float64 is only a sum, difference or product of narrower values."""
    is_narrow = lambda each: each.op == "const" or (each.op == "cast" and each.args[0].dtype.itemsize < 8)
    return all(each.op in ("sub", "mul", "reduce") for each in walk([x], is_narrow))


def quick_update(x: Expr) -> Expr:
    """An accumulator's next value, in fewer instructions."""
    if x.op in ("maximum", "minimum") and x.dtype.is_floating_point:
        total, new = x.args  # as in eager's reductions, zeros of either sign tie
        return where(
            total.ne(total), total, where(total > new if x.op == "maximum" else total < new, total, new)
        )
    if x.op == "add" and x.dtype == torch.float64 and x.args[1].op == "mul" and _has_spare_digits(x.args[1]):
        return apply("fma", *x.args[1].args, x.args[0])
    return x


def with_reductions_in_two_steps(kernel: Kernel, first: frozenset[Expr]) -> Kernel:
    """Along these axes, and then along the others."""

    def visit(x: Expr) -> Expr:
        kind, over = x.attr
        return reduce(kind, reduce(kind, x.args[0], first, x.args[1]), over - first) if over > first else x

    return _rewritten(kernel, visit)
