"""Recomputes a stored value inside a kernel that loads it, through any view."""

import functools
import operator
from collections.abc import Mapping, Sequence

from fxfuse.fusion.forms import splits_a_scan
from fxfuse.ir.buffers import MOST_PIECES, Buffer
from fxfuse.ir.expr import TRUE, Expr, where
from fxfuse.ir.index import affine, axis, bounds, extent, inside, shifted, substitute, transform, within
from fxfuse.ir.layouts import Refine, by_stride, coordinates, locate
from fxfuse.ir.sizes import Size, at_most, exact_quotient, hint, product
from fxfuse.ir.steps import Kernel, Store, volume

Sources = Mapping[Buffer, Sequence[Store]]  # all the stores to each buffer, with no reduction in them
Box = list[tuple[Size, Size]]  # where a piece starts and ends, in each dimension


class _Stuck(Exception):
    pass


def inlined(kernel: Kernel, sources: Sources, select: bool) -> list[Kernel] | None:
    """The kernel with no load of the sources.

    A load that spans several pieces cuts the kernel along their seams. With `select`, each element
    chooses its piece instead.
    """
    parts: list[Kernel] | None = [kernel]
    for buffer, stores in sources.items():
        if parts and len(stores) > 1 and not select:
            parts = cut(parts, buffer, stores)
    try:
        done = [_inline(part, sources) for part in parts or ()]
    except _Stuck:
        return None
    if kernel.combines and [volume(part.axes) for part in done] != [volume(kernel.axes)]:
        return None  # a constant message to a constant place would be sent only once
    if any(map(splits_a_scan, done)):
        return None
    kept = (part.keeping(lambda store: not store.changes_nothing) for part in done)
    return parts and [part.coalesced() for part in kept if part.stores]


def _inline(kernel: Kernel, sources: Sources) -> Kernel:
    def visit(x: Expr) -> Expr:
        if x.op != "load" or x.attr not in sources:
            return x
        stores = sources[x.attr]
        value = _value_at(x.args[0], stores, only_writer=len(stores) == 1)
        return _selected(x.attr, x.args[0], stores) if value is None else value

    kernel = kernel.crediting(lambda load: sources.get(load.attr, ()))
    while True:
        try:
            return kernel.with_roots(transform(kernel.roots, visit, lambda x: not x.loads))
        except Refine as refine:
            kernel = kernel.substituted(refine.indices)


def _value_at(address: Expr, stores: Sequence[Store], only_writer: bool = False) -> Expr | None:
    for store in stores:
        if (indices := locate(store.address, address, only_writer)) is not None:
            return substitute([store.value], indices)[0]
    return None


def _dims(buffer: Buffer) -> list[tuple[Size, Size]]:
    dims = [dim for dim in zip(buffer.sizes, buffer.strides) if dim[0] != 1]
    return sorted(dims, key=lambda dim: -hint(dim[1]))


def _index(buffer: Buffer, address: Expr, computed: bool = False) -> list[Expr]:
    if (found := coordinates(address, _dims(buffer), computed)) is None:
        raise _Stuck
    return found


def _box(store: Store) -> Box:
    address = store.address
    while True:
        try:
            box = [(low, high + 1) for low, high in map(bounds, _index(store.buffer, address))]
        except Refine as refine:
            (address,) = substitute([address], refine.indices)
            continue
        if product(end - start for start, end in box) != product(map(extent, address.axes)):
            raise _Stuck
        return box


def _selected(buffer: Buffer, address: Expr, stores: Sequence[Store]) -> Expr:
    """A choice among the pieces, in which each one's loads are made only where it is chosen."""
    if len(stores) > MOST_PIECES:
        raise _Stuck
    index = _index(buffer, address, computed=True)
    result = None
    for store in stores[::-1]:
        box = _box(store)
        local = [(shifted(at, -start), end - start) for at, (start, end) in zip(index, box)]
        guarded = [
            (shifted(within(*dim), start), stride)
            for dim, (start, _), (_, stride) in zip(local, box, _dims(buffer))
        ]
        if (value := _value_at(affine(0, guarded), [store], only_writer=True)) is None:
            raise _Stuck
        chosen = functools.reduce(operator.and_, (inside(*dim) for dim in local), TRUE)
        result = value if result is None else where(chosen, value, result)
    assert result is not None
    return result


def cut(kernels: Sequence[Kernel], buffer: Buffer, stores: Sequence[Store]) -> list[Kernel] | None:
    """Parts of the kernels, in which each load of `buffer` lies in one piece."""
    pending = list(kernels)
    parts: list[Kernel] = []
    try:
        boxes = list(map(_box, stores))
        while pending and len(pending) + len(parts) <= MOST_PIECES:
            kernel = pending.pop(0)
            try:
                halves = _halves(kernel, buffer, boxes)
            except Refine as refine:
                halves = [kernel.substituted(refine.indices)]
            pending[:0] = halves
            if not halves:
                parts.append(kernel)
    except _Stuck:
        return None
    return None if pending else parts


def _halves(kernel: Kernel, buffer: Buffer, boxes: Sequence[Box]) -> list[Kernel]:
    """The kernel on each side of a seam that one of its loads crosses. Empty if none does."""
    for load in kernel.loads:
        for dim, at in enumerate(_index(buffer, load.args[0]) if load.attr is buffer else ()):
            low, high = bounds(at)
            for seam in (box[dim][0] for box in boxes):
                if at_most(seam, low) or at_most(high + 1, seam):
                    continue
                if not (at.args and at_most(low, seam) and at_most(seam, high + 1)):
                    raise _Stuck
                term, scale = by_stride(at)[-1]
                before = exact_quotient(seam - low, scale) if hint(scale) > 0 else None
                if before is None or term.op != "axis" or any(term in over for over in kernel.reduced):
                    raise _Stuck
                sides = axis(before), shifted(axis(extent(term) - before), before)
                return [kernel.substituted({term: side}) for side in sides]
    return []
