"""Passes values from one kernel to a later one, through buffers that the graph didn't have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxfuse.fusion.forms import frontier, reduced_axes
from fxfuse.ir.buffers import Value, packed
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.expr import Expr, walk
from fxfuse.ir.index import extent, is_strided, rebuild
from fxfuse.ir.layouts import memory_order
from fxfuse.ir.steps import Kernel, Store


def materialize(kernel: Kernel, value: Expr, axes: Sequence[Expr]) -> Store:
    """A store of `value` to a new packed buffer over the axes."""
    model = kernel.stores[0].buffer
    buffer = packed(f"{model.name}__part", [extent(each) for each in axes], value.dtype, model.device)
    return Store(buffer, buffer.view().address(axes), value, kernel.origins)


def replaced(roots: Sequence[Expr], values: Mapping[Expr, Expr]) -> list[Expr]:
    """Replace whole subexpressions, outermost first."""
    new = dict(values)
    for x in walk(roots, values.__contains__):
        args = tuple(new.get(arg, arg) for arg in x.args)
        new[x] = x if args == x.args else rebuild(x, args)
    return [new[root] for root in roots]


def statistics(kernel: Kernel, roots: Sequence[Expr], wanted: frozenset[Expr]) -> dict[Expr, Store]:
    """Stores for what `roots` need of the `wanted` reductions: the kernel's own where it has them."""
    over = frozenset().union(*(each.attr[1] for each in wanted))
    own = {store.value: store for store in kernel.stores if store.is_whole and not store.axes & over}
    order = memory_order(kernel, kernel.axes - over)

    def is_statistic(x: Expr) -> bool:
        return bool(x.reductions) and x.reductions <= wanted and not x.axes & over and x.dtype in DTYPES

    return {x: own.get(x) or materialize(kernel, x, order) for x in frontier(roots, is_statistic)}


class Detached(NamedTuple):
    rest: Kernel  # what is left of a kernel
    taken: list[Store]  # its stores whose readers are to compute them
    adds_a_store: bool = False  # as large as the kernel, so it is a last resort


def ways_to_detach(kernel: Kernel, buffers: Collection[Value]) -> tuple[Detached, Detached, Detached]:
    """The readers compute all of a value; or load what is stored anyway; or also a narrower part of it."""
    whole = _detached(kernel, buffers)
    frugal = whole._replace(taken=[_reading_stored(store, whole.rest) for store in whole.taken])
    return whole, frugal, _from_narrower(kernel, frugal)


def _detached(kernel: Kernel, buffers: Collection[Value]) -> Detached:
    """The kernel without its stores to `buffers`, and those stores in a form that needs no reduction."""
    rest = kernel.keeping(lambda store: store.buffer not in buffers)
    taken = [store for store in kernel.stores if store.buffer in buffers]
    takes_a_total = any(store.value.reductions and store.axes != kernel.axes for store in taken)
    if not kernel.reduced or takes_a_total:
        return Detached(rest, taken)
    over, row = reduced_axes(kernel)
    of_rows = frozenset(x for x in kernel.reductions if x.attr[1] == (row or over))
    return _loading(Detached(rest, taken), statistics(kernel, [store.value for store in taken], of_rows))


def _loading(way: Detached, parts: Mapping[Expr, Store]) -> Detached:
    """The rest stores these parts of the taken values."""
    values = replaced([store.value for store in way.taken], {x: store.load for x, store in parts.items()})
    added = tuple(store for store in parts.values() if store not in way.rest.stores)
    taken = [replace(store, value=value) for store, value in zip(way.taken, values)]
    return Detached(replace(way.rest, stores=way.rest.stores + added), taken)


def _reading_stored(store: Store, kernel: Kernel) -> Store:
    """The store, loading whatever part of its value the kernel stores anyway."""
    strided = (each for each in kernel.stores if is_strided(each.address))
    stored = {each.value: each.load for each in strided if each.value.loads}
    return replace(store, value=replaced([store.value], stored)[0])


def _from_narrower(kernel: Kernel, way: Detached) -> Detached:
    """A float32 value that is made of one 16-bit value, as in a norm's backward, is stored as that."""
    widest = max(store.value.dtype.itemsize for store in way.taken)
    is_large = lambda x: x.axes == kernel.axes and x.dtype in DTYPES and x.dtype.itemsize < widest
    is_own = lambda x: len(x.loads) > 1 and x.loads <= set(kernel.loads) and not x.reductions
    parts = frontier([store.value for store in way.taken], lambda x: is_large(x) and is_own(x))
    if len(parts) != 1 or not all(store.is_whole for store in way.taken):
        return way
    store = materialize(kernel, parts[0], memory_order(kernel, kernel.axes))
    return _loading(way, {parts[0]: store})._replace(adds_a_store=True)
