"""Two kernels over the same elements become one, and what one stores for the other stays in registers."""

from __future__ import annotations

from collections.abc import Callable

from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr, in_order
from fxfuse.ir.index import flatten, is_strided, transform
from fxfuse.ir.steps import Kernel, Store, volume
from fxfuse.schedule.forms import misfit, oversized
from fxfuse.schedule.layouts import Indices, align
from fxfuse.target import Gpu


def merged(
    first: Kernel, second: Kernel, wanted: Callable[[Buffer], bool], gpu: Gpu, regroup: bool
) -> Kernel | str:
    """The two as one kernel, or the reason against it. `wanted` says whether others read a buffer.

    With `regroup`, a reduced axis of one may stand for any axis of the other that has its size.
    """
    if first.partial or second.partial:
        return "the reduction is split to fill the GPU"
    if any(load.attr.barrier and load.attr in first.writes for load in second.loads):
        return "a barrier stands between them"
    aligned = _aligned(first, second, regroup) or _aligned(first.coalesced(), second.coalesced(), regroup)
    if aligned is None:
        return "they cover different elements"
    first, second = aligned
    stored = {
        Expr("load", (store.address,), store.buffer.dtype, store.buffer): store for store in first.stores
    }

    def forwarded(store: Store) -> Store:
        sources = [stored[load] for load in store.value.loads | store.address.loads if load in stored]
        return Store(
            store.buffer, next(roots), next(roots), store.origins.union(*(s.origins for s in sources))
        )

    passed = frozenset(load for load in stored if is_strided(load.args[0]))
    roots = iter(
        transform(
            second.roots,
            lambda x: stored[x].value if x in passed else x,
            lambda x: passed.isdisjoint(x.loads),
        )
    )
    both = Kernel(first.stores + tuple(map(forwarded, second.stores)))
    if any(load.attr in first.writes for load in both.loads):
        return "one reads elements that the other writes elsewhere"
    if reason := misfit(both, gpu):
        return reason
    both = both.keeping(lambda store: wanted(store.buffer) and not store.changes_nothing)
    if both.races():
        return "an element would be overwritten before it is read"
    return oversized(both) or both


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
        return found and (found[::-1] if swap else found)  # type: ignore[return-value]

    for own, address, _ in sorted(links, key=lambda link: (-volume(link[0].axes), not link[2])):
        if (found := match(own, address)) is None:
            continue
        left, right = in_order(first.axes - own.axes), in_order(second.axes - address.axes)
        others = ({}, {}) if not (left and right) else regroup and match(flatten(left), flatten(right))
        if others:
            return first.substituted(found[0] | others[0]), second.substituted(found[1] | others[1])
    return None
