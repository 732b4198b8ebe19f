"""Writes out the terms of a sum that come from one packed word, so that the word is loaded once.

Unpacking gives a sum a short axis, along which a shift or a choice among pieces varies and the address
doesn't. With that axis written out, the shifts are constants, nothing is chosen, and the lanes of a vector
take neighbouring words. What they are multiplied by is first copied into the same order.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from fxfuse.fusion.forms import frontier
from fxfuse.fusion.materialize import materialize, replaced
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.expr import TRUE, Expr, const, in_order, reduce, walk
from fxfuse.ir.index import affine, axis, bounds, extent, is_strided, substitute, transform
from fxfuse.ir.layouts import fastest, memory_order, split_at
from fxfuse.ir.sizes import at_most
from fxfuse.ir.steps import Graph, Kernel, Step

MOST_FIELDS = 8  # Fact: an int32 holds this many 4-bit weights, and a byte this many bits


class Packing(NamedTuple):
    kernel: Kernel
    field: Expr  # the axis within a word
    word: Expr  # its load


def unroll_packed_sums(graph: Graph) -> Graph:
    steps: list[Step] = []
    for step in graph.steps:
        packing = _packing(step) if isinstance(step, Kernel) else None
        steps += _with_copies(packing) if packing else [step]
    return graph if steps == list(graph.steps) else replace(graph, steps=tuple(steps))


def as_unrolled(kernel: Kernel) -> Kernel:
    """As it will run, for a cost model."""
    packing = _packing(kernel)
    return _with_copies(packing)[-1] if packing else kernel


def _packing(kernel: Kernel) -> Packing | None:
    is_plain_sum = lambda x: x.attr[0] == "sum" and x.args[1] is TRUE and not x.args[0].reductions
    if len(kernel.reduced) != 1 or not all(map(is_plain_sum, kernel.reductions)):
        return None
    if any(store.axes & over for store in kernel.stores for over in kernel.reduced):
        return None
    kernel = _split_at_seams(kernel)
    (over,) = kernel.reduced
    first = in_order(kernel.reductions)[0].args[0]
    for field in in_order(over) if len(over) > 1 else ():
        if at_most(extent(field), MOST_FIELDS) and isinstance(extent(field), int):
            shared = frozenset.intersection(*(term.loads for term in _terms(first, field)))
            if words := [load for load in in_order(shared) if load.axes == kernel.axes - {field}]:
                return Packing(kernel, field, words[0])
    return None


def _split_at_seams(kernel: Kernel) -> Kernel:
    """A choice among equal pieces that lie end to end gets an axis of its own."""
    (over,) = kernel.reduced
    choices = (x for x in walk(kernel.roots) if x.op == "inside" and x.args[0].op == "affine")
    splits = (split_at(x.args[0], x.attr) for x in choices if x.axes <= over)
    return kernel.substituted(next(filter(None, splits), {}))


def _terms(x: Expr, field: Expr) -> Iterator[Expr]:
    for place in range(extent(field)):  # type: ignore[arg-type]
        yield transform(substitute([x], {field: affine(place)}), _decided)[0]


def _decided(x: Expr) -> Expr:
    """False, for a range that the index is always outside."""
    if x.op != "inside" or x.args[0].op != "affine":
        return x
    low, high = bounds(x.args[0])
    return const(False, torch.bool) if at_most(high, -1) or at_most(x.attr, low) else x


def _with_copies(packing: Packing) -> list[Kernel]:
    """The kernels that reorder the other factors, and then the unrolled one."""
    kernel, field, word = packing
    lanes = fastest(word.args[0])

    def is_interleaved(x: Expr) -> bool:
        is_reused = {field, lanes} <= x.axes < kernel.axes and x.dtype in DTYPES
        addresses = [load.args[0] for load in x.loads]
        return is_reused and all(map(is_strided, addresses)) and field in map(fastest, addresses)

    order = [field, *(each for each in memory_order(kernel, kernel.axes) if each is not field)]
    factors = frontier([x.args[0] for x in in_order(kernel.reductions)], is_interleaved)
    copies = {x: materialize(kernel, x, [each for each in order if each in x.axes]) for x in factors}
    for store in copies.values():
        store.buffer.barrier = True  # else fusion would undo the copy
    kernel = kernel.with_roots(replaced(kernel.roots, {x: store.load for x, store in copies.items()}))

    def written_out(x: Expr) -> Expr:
        first, *rest = _terms(x.args[0], field)
        return reduce("sum", sum(rest, first), x.attr[1] - {field})

    unrolled = kernel.with_roots(
        replaced(kernel.roots, {x: written_out(x) for x in in_order(kernel.reductions)})
    )
    fresh = lambda: {each: axis(extent(each)) for each in order}  # two kernels never share an axis
    return [*(Kernel((store,)).substituted(fresh()) for store in copies.values()), unrolled.coalesced()]
