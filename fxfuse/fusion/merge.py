"""Two kernels over the same elements become one, and what one stores for the other need not be loaded."""

from collections.abc import Callable

from fxfuse.fusion.forms import fusion_illegal_reason, oversized
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr, in_order
from fxfuse.ir.hardware import Hardware
from fxfuse.ir.index import flatten, is_strided, transform
from fxfuse.ir.layouts import Indices, align
from fxfuse.ir.steps import Kernel, volume


def merged(
    first: Kernel, second: Kernel, wanted: Callable[[Buffer], bool], hardware: Hardware, regroup: bool
) -> Kernel | str:
    """The two as one kernel, or the reason against it. `wanted` says whether others read a buffer.

    With `regroup`, a reduced axis of one may stand for any axis of the other that has its size.
    """
    if first.partial or second.partial:
        return "the reduction is split to fill the device"
    if first.combines or second.combines:
        return "a scatter accumulates in a kernel of its own"
    if any(load.attr.barrier and load.attr in first.writes for load in second.loads):
        return "a barrier stands between them"
    if (aligned := on_the_same_axes(first, second, regroup)) is None:
        return "they cover different elements"
    first, second = aligned
    both = Kernel(first.stores + _forwarded(first, second).stores)
    if any(load.attr in first.writes for load in both.loads):
        return "one reads elements that the other writes elsewhere"
    if reason := fusion_illegal_reason(both, hardware):
        return reason
    both = both.keeping(lambda store: wanted(store.buffer) and not store.changes_nothing)
    if both.races():
        return "an element would be overwritten before it is read"
    return oversized(both) or both


def _forwarded(first: Kernel, second: Kernel) -> Kernel:
    """The second kernel, with the values that the first stores in the place of its loads of them."""
    stored = {store.load: store for store in first.stores if is_strided(store.address)}
    passed = frozenset(stored)
    second = second.crediting(lambda load: [stored[load]] if load in passed else [])
    visit = lambda x: stored[x].value if x in passed else x
    return second.with_roots(transform(second.roots, visit, lambda x: passed.isdisjoint(x.loads)))


def on_the_same_axes(first: Kernel, second: Kernel, regroup: bool) -> tuple[Kernel, Kernel] | None:
    return _aligned(first, second, regroup) or _aligned(first.coalesced(), second.coalesced(), regroup)


def _aligned(first: Kernel, second: Kernel, regroup: bool) -> tuple[Kernel, Kernel] | None:
    """Both over the same axes, matched through the largest access that they share."""
    mine: dict[Buffer, list[Expr]] = {}
    for buffer, address in first.accesses:
        mine.setdefault(buffer, []).append(address)
    links = [
        (own, address, buffer in first.writes)
        for buffer, address in second.accesses
        for own in mine.get(buffer, ())
        if is_strided(own)
        and is_strided(address)
        # A small operand in common is no reason to share a kernel.
        and (buffer in first.writes or own.axes == first.axes or address.axes == second.axes)
    ]
    # Rename the smaller kernel, so that a long chain takes linear time.
    swap = len(second.origins) > len(first.origins)

    def match(a: Expr, b: Expr) -> tuple[Indices, Indices] | None:
        found = align(b, a) if swap else align(a, b)
        return (found[1], found[0]) if found and swap else found

    for own, address, _ in sorted(links, key=lambda link: (-volume(link[0].axes), not link[2])):
        if (found := match(own, address)) is None:
            continue
        left, right = in_order(first.axes - own.axes), in_order(second.axes - address.axes)
        others = ({}, {}) if not (left and right) else regroup and match(flatten(left), flatten(right))
        if others:
            a, b = first.substituted(found[0] | others[0]), second.substituted(found[1] | others[1])
            # Parts of one kernel have axes in common, and two of them must not fall together.
            if volume(a.axes) == volume(first.axes) and volume(b.axes) == volume(second.axes):
                return a, b
    return None
