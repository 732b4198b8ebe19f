"""Stores whose fastest axis is too short for a vector, such as pairs or a pixel's colours.

Vectors run along the next axis, and the short one is written out. Its stores then fill a stretch of memory
between them, so they are shuffled together in registers.
"""

from collections.abc import Sequence

from fxfuse.ir.expr import Expr
from fxfuse.ir.index import affine, extent, is_strided, shifted, strides_of
from fxfuse.ir.steps import Kernel, Store

MOST_INTERLEAVED = 4  # Judged: beyond it, the short axis can fill a vector of its own


def short_axis(kernel: Kernel, vector: Expr) -> Expr | None:
    """One that fills the gaps which a store leaves between lanes, if the kernel can be written out for it."""
    if kernel.reduced or kernel.combines or not all(is_strided(store.address) for store in kernel.stores):
        return None
    for store in kernel.stores:
        strides = strides_of(store.address)
        gap = strides.get(vector)
        for each in strides if isinstance(gap, int) and 1 < gap <= MOST_INTERLEAVED else ():
            is_everywhere = all(each in other.address.axes for other in kernel.stores)
            if strides[each] == 1 and extent(each) == gap and is_everywhere:
                return each
    return None


def written_out(kernel: Kernel, short: Expr) -> Kernel:
    copies = [kernel.substituted({short: affine(at)}) for at in range(short.attr[0])]
    return Kernel(tuple(store for copy in copies for store in copy.stores))


def weaves(stores: Sequence[Store], vector: Expr) -> list[list[Store]]:
    """The groups of stores that fill a stretch between them, each in the order of its addresses."""
    waiting = {(store.buffer, store.address): store for store in stores if is_strided(store.address)}
    found = []
    for buffer, address in list(waiting):
        gap = strides_of(address).get(vector)
        if isinstance(gap, int) and 1 < gap <= MOST_INTERLEAVED:
            places = [(buffer, shifted(address, offset)) for offset in range(gap)]
            if all(place in waiting for place in places):
                found.append([waiting.pop(place) for place in places])
    return found
