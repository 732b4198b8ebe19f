"""Lowers the peak of memory where fusion has kept large buffers alive for a small value.

A U-Net's skip gradient is a slice of a much larger one, and is added in many calls later. Computing it early
costs a store and a load, so this is done only for buffers that are live at the peak.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from fxfuse.fusion.forms import frontier
from fxfuse.fusion.materialize import materialize, replaced
from fxfuse.ir.buffers import Value, memory_of
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.expr import Expr, is_lossless
from fxfuse.ir.layouts import memory_order
from fxfuse.ir.steps import Call, Graph, Kernel, Step, values_in

ROUNDS = 3  # each moves the peak elsewhere
SHARE = 64  # a kernel must free at least one part in this many of the peak: a judgement


def reduce_peak_memory(graph: Graph) -> Graph:
    for _ in range(ROUNDS):
        steps = _lighter_steps(graph)
        if len(steps) == len(graph.steps):
            break
        graph = replace(graph, steps=tuple(steps))
    return graph


def _lighter_steps(graph: Graph) -> list[Step]:
    """Time is counted in eager calls, which keep their order. A kernel is taken to run as soon as it can."""
    born = dict.fromkeys(graph.saved, 0)
    reads: dict[Value, list[int]] = {}
    times, calls = [], 0
    for step in graph.steps:
        calls += isinstance(step, Call)
        now = calls if isinstance(step, Call) else max((born.get(v, 0) for v in step.reads), default=0)
        times.append(now)
        born.update((value, max(now, born.get(value, 0))) for value in step.writes)
        for value in step.reads:
            reads.setdefault(value, []).append(now)
    for value in values_in(graph.outputs):
        reads.setdefault(value, []).append(calls + 1)
    changes = [0] * (calls + 3)
    for value in (value for value in born if not value.overwrites):
        changes[born[value]] += memory_of([value])
        changes[max(reads.get(value, [born[value]])) + 1] -= memory_of([value])
    peak, when = max((live, at) for at, live in enumerate(itertools.accumulate(changes)))

    steps: list[Step] = []
    for step, now in zip(graph.steps, times):
        if isinstance(step, Kernel) and now >= when:
            early = lambda value: born.get(value, 0) < when
            late = {v for v in step.reads if v in born and early(v) and sum(t >= when for t in reads[v]) == 1}
            if memory_of(late) * SHARE > peak:
                steps += _in_two(step, late, early, peak // SHARE)
                continue
        steps.append(step)
    return steps


def _in_two(kernel: Kernel, late: set[Value], early: Callable[[Value], bool], least: int) -> list[Kernel]:
    """Kernels for what it can compute early from the values that are read `late`, and then the rest."""

    def is_early(x: Expr) -> bool:
        known = all(early(load.attr) for load in x.loads) and any(load.attr in late for load in x.loads)
        widened = x.op == "cast" and is_lossless(x.args[0].dtype, x.dtype)
        return known and x.dtype in DTYPES and not x.reductions and not widened

    stores = {}
    for x in frontier(kernel.roots, is_early):
        store = materialize(kernel, x, memory_order(kernel, x.axes))
        if x.op != "load" or store.buffer.nbytes < x.attr.nbytes:
            stores[x] = store
    rest = kernel.with_roots(replaced(kernel.roots, {x: store.load for x, store in stores.items()}))
    added = memory_of(store.buffer for store in stores.values())
    if memory_of(late - set(rest.reads)) - added < max(added, least, 1):
        return [kernel]
    return [*(Kernel((store,)) for store in stores.values()), rest]
