"""Passes values from one kernel to a later one, through buffers that the graph didn't have."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fxfuse.fusion.forms import frontier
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


def detached(kernel: Kernel, buffers: Collection[Value]) -> tuple[Kernel, list[Store]]:
    """The kernel without its stores to `buffers`, and those stores in a form that needs no reduction."""
    rest = kernel.keeping(lambda store: store.buffer not in buffers)
    taken = [store for store in kernel.stores if store.buffer in buffers]
    takes_a_total = any(store.value.reductions and store.axes != kernel.axes for store in taken)
    if len(kernel.reduced) != 1 or takes_a_total:
        return rest, taken
    found = statistics(kernel, [store.value for store in taken], kernel.reductions)
    values = replaced([store.value for store in taken], {x: store.load for x, store in found.items()})
    added = tuple(store for store in found.values() if store not in rest.stores)
    taken = [replace(store, value=value) for store, value in zip(taken, values)]
    return replace(rest, stores=rest.stores + added), taken


def reading_stored(store: Store, kernel: Kernel) -> Store:
    """The store, loading whatever part of its value the kernel stores anyway."""
    strided = (each for each in kernel.stores if is_strided(each.address))
    stored = {each.value: each.load for each in strided if each.value.loads}
    return replace(store, value=replaced([store.value], stored)[0])
