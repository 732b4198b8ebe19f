"""Matching one access against another, by splitting axes until their strides agree."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fxfuse.collection import remembered
from fxfuse.ir.expr import INDEX, Expr, in_order
from fxfuse.ir.index import ZERO, affine, always_inside, axis, bounds, extent, flatten, quot, rem, strides_of
from fxfuse.ir.sizes import Size, at_most, divide, exact_quotient, hint
from fxfuse.ir.steps import Kernel, volume

Indices = dict[Expr, Expr]


def by_stride(address: Expr) -> list[tuple[Expr, Size]]:
    """Its terms and their strides, the fastest first."""
    return sorted(strides_of(address).items(), key=lambda term: abs(hint(term[1])))


def align(a: Expr, b: Expr) -> tuple[Indices, Indices] | None:
    """Substitutions that make two strided addresses one, if they cover the same elements.

    The axes of `a` are kept wherever they need no splitting.
    """
    if a.attr[0] != b.attr[0]:
        return None
    left, right = ([(term, stride, extent(term)) for term, stride in by_stride(x)[::-1]] for x in (a, b))
    parts: tuple[dict[Expr, list[Expr]], ...] = ({}, {})
    while left and right:
        (own, stride, size), (_, other_stride, other_size) = left[-1], right[-1]
        common = min(size, other_size, key=lambda each: (hint(each), isinstance(each, int) - 1))
        if stride != other_stride:
            return None
        shared = own if common == extent(own) else axis(common)
        for pending, found in zip((left, right), parts):
            term, _, remaining = pending.pop()
            found.setdefault(term, []).insert(0, shared)
            if (rest := exact_quotient(remaining, common)) is None:
                return None
            if rest != 1:
                pending.append((term, stride * common, rest))
    if left or right:
        return None
    first, second = ({term: flatten(run) for term, run in found.items() if run != [term]} for found in parts)
    return first, second


@dataclass
class Refine(Exception):
    """An index would be a plain layout if one of its axes were split. Substitute, and try again."""

    indices: Indices


def coordinates(address: Expr, dims: Sequence[tuple[Size, Size]], computed: bool) -> list[Expr] | None:
    """The index that gives `address` in a layout of (size, stride) pairs, the slowest first.

    With `computed`, the address must be known to lie in the layout, and division is the last resort.
    """
    found = []
    for size, stride in dims:
        whole, rest = _divided(address, stride)
        if not always_inside(rest, stride):
            if split := split_at(rest, stride):
                raise Refine(split)
            if not computed:
                return None
            whole, rest = quot(address, stride, size), rem(address, stride)
        found.append(whole)
        address = affine(0, [(rest, 1)])
    return found if computed or bounds(address) == (0, 0) else None


def _divided(address: Expr, stride: Size) -> tuple[Expr, Expr]:
    shares = [divide(scale, stride) for scale in address.attr[1]]
    whole, rest = divide(address.attr[0], stride)
    if at_most(rest, -1):
        whole, rest = whole - 1, rest + stride
    quotient = affine(whole, zip(address.args, (share[0] for share in shares)))
    return quotient, affine(rest, zip(address.args, (share[1] for share in shares)))


def split_at(address: Expr, stride: Size) -> Indices | None:
    """Splits an axis in two, so that the outer one moves the address by `stride`."""
    for term, scale in strides_of(address).items():
        inner = exact_quotient(stride, scale if hint(scale) > 0 else -scale)
        if term.op == "axis" and inner is not None and inner != 1:
            outer = exact_quotient(extent(term), inner)
            if outer is not None and outer != 1:
                return {term: flatten([axis(outer), axis(inner)])}
    return None


def locate(written: Expr, address: Expr, only_writer: bool) -> Indices | None:
    """For each axis of a strided store, the index at which it writes to `address`."""
    terms = by_stride(written)[::-1]
    relative = affine(-written.attr[0], [(address, 1)])
    found = coordinates(relative, [(extent(term), stride) for term, stride in terms], only_writer)
    if found is None:
        return None
    indices = {term: at for (term, _), at in zip(terms, found)}
    inside = only_writer or all(always_inside(at, extent(term)) for term, at in indices.items())
    return indices if inside else None


@remembered
def fastest_first(index: Expr) -> tuple[Expr, ...]:
    """The axes that an access moves along, by how little."""
    found: list[Expr] = []
    pending, seen = [index], set()  # a quotient and its remainder share an operand, however deep they nest
    while pending:
        if (x := pending.pop()) in seen:
            continue
        seen.add(x)
        if x.op == "axis" or x.dtype != INDEX:
            found += in_order(x.axes)[::-1]
        else:
            pending += [term for term, _ in by_stride(x)][::-1] if x.op == "affine" else x.args[:1]
    return tuple(dict.fromkeys(found))


def fastest(address: Expr) -> Expr:
    return next(iter(fastest_first(address)), ZERO)


def memory_order(kernel: Kernel, axes: Collection[Expr]) -> list[Expr]:
    """The axes from slowest to fastest, as the kernel's largest accesses have them."""
    order = _accessed_axes(kernel)
    return [each for each in in_order(set(axes) - set(order)) + order if each in axes]


@remembered
def _accessed_axes(kernel: Kernel) -> list[Expr]:
    order: list[Expr] = []
    for _, address in sorted(kernel.accesses, key=lambda at: -volume(at[1].axes) * at[0].dtype.itemsize):
        position = len(order)
        for each in fastest_first(address):
            if each not in order:
                order.insert(position, each)
            position = order.index(each)
    return order
