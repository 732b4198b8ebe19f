"""Lowers the peak of memory where fusion has kept large buffers alive for a small value.

A U-Net's skip gradient is a slice of a much larger one, and is added in many calls later. A weight's
gradient is a sum with a term for each use. Computing a part early costs a store and a load, so this is done
only for buffers that are live at the peak.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from fxfuse.fusion.forms import frontier
from fxfuse.fusion.materialize import materialize, replaced
from fxfuse.ir.buffers import Value, memory_of
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.expr import Expr, is_lossless
from fxfuse.ir.layouts import memory_order
from fxfuse.ir.steps import Call, Graph, Kernel, Step, values_in

# These are judgement. Each round moves the peak elsewhere: a sum of n large terms takes nearly n of them.
ROUNDS, MOST_ROUNDS = 3, 64
SHARE = 64  # a kernel must free at least one part in this many of the peak
LARGE = 2 << 20  # and after the first rounds, at least this many bytes


def reduce_peak_memory(graph: Graph) -> Graph:
    best = latest = _Timeline(graph)
    for turn in range(MOST_ROUNDS):
        steps = latest.lighter_steps(least=max(latest.peak // SHARE, 0 if turn < ROUNDS else LARGE))
        if len(steps) == len(latest.graph.steps):
            break
        latest = _Timeline(replace(graph, steps=tuple(steps)))
        best = min(best, latest, key=lambda each: each.peak)
    return best.graph


class _Timeline:
    """Time is counted in eager calls, which keep their order. A kernel is taken to run as soon as it can."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.born = graph, dict.fromkeys(graph.saved, 0)
        self.reads: dict[Value, list[int]] = defaultdict(list)
        self.times: list[int] = []
        born, calls = self.born, 0
        for step in graph.steps:
            calls += isinstance(step, Call)
            now = calls if isinstance(step, Call) else max((born.get(v, 0) for v in step.reads), default=0)
            self.times.append(now)
            born.update((value, max(now, born.get(value, 0))) for value in step.writes)
            for value in step.reads:
                self.reads[value].append(now)
        for value in values_in(graph.outputs):
            self.reads[value].append(calls + 1)
        self.peak, self.when = max((live, at) for at, live in enumerate(self.in_use(calls)))

    def in_use(self, calls: int) -> list[int]:
        owners = (value for value in self.born if not value.overwrites)
        ends = {value: max(self.reads[value], default=self.born[value]) for value in owners}
        changes = [0] * (calls + 3)
        for value, end in ends.items():
            changes[self.born[value]] += memory_of([value])
            changes[end + 1] -= memory_of([value])
        live = list(itertools.accumulate(changes))
        for step, now in zip(self.graph.steps, self.times):
            if isinstance(step, Kernel):  # its results may take the place of its operands
                dying = [value for value in step.reads if ends.get(value) == now]
                ends |= dict.fromkeys(dying, -1)  # no second kernel can have them
                new = (value for value in step.writes if self.born[value] == now and not value.overwrites)
                live[now] -= min(memory_of(dying), memory_of(new))
        return live

    def is_early(self, value: Value) -> bool:
        return self.born.get(value, 0) < self.when

    def lighter_steps(self, least: int) -> list[Step]:
        steps: list[Step] = []
        for step, now in zip(self.graph.steps, self.times):
            if isinstance(step, Kernel) and now >= self.when and not (step.combines or step.has_segments):
                held = (value for value in step.reads if value in self.born and self.is_early(value))
                late = {value for value in held if sum(at >= self.when for at in self.reads[value]) == 1}
                if memory_of(late) > least:
                    steps += _in_two(step, late, self.is_early, least)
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
