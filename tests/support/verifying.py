"""Runs the IR's verifier after each stage of the compiler, and checks order and memory likewise."""

import contextlib
import functools
from collections import defaultdict
from dataclasses import replace
from unittest import mock

from fxfuse import compiler
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.launches import Launch
from fxfuse.ir.steps import Call, values_in
from tests.support.ir_verifier import order_faults, verify

GRAPH_STAGES = ["lower", "fuse", "split_reductions", "elide_half_casts", "reduce_peak_memory"]


def schedule_faults(graph, commands):
    def as_graph(arrange):
        groups = ([m.kernel for m in arrange(c.members)] if isinstance(c, Launch) else [c] for c in commands)
        return replace(graph, steps=tuple(step for group in groups for step in group))

    scheduled = as_graph(list)
    yield from verify(scheduled)
    yield from order_faults(as_graph(reversed))  # a launch's members run in no particular order
    writes = lambda graph: {value for step in graph.steps for value in step.writes}
    if writes(scheduled) != writes(graph):
        yield f"{writes(scheduled) ^ writes(graph)} are written in only one of the graph and its schedule"
    effects = lambda graph: [step for step in graph.steps if isinstance(step, Call) and step.ordered]
    if effects(scheduled) != effects(graph):
        yield "calls with effects have changed their order"


def _with_bases(values):
    views = [value for value in values if isinstance(value, Buffer) and value.is_view]
    return {value.storage for value in (*values, *(base for view in views for base in view.aliases))}


def memory_faults(program):
    """Follows who holds each piece of memory, taking no lifetime from the plan."""
    holders = defaultdict(set)  # by the first value to have had the memory, or under None for the arena
    placed, lost = set(), {}

    def memory(allocation):
        if allocation.offset is not None:
            return None
        while allocation.reuses:
            allocation = allocation.reuses
        return allocation.value

    def overlap(a, b):
        return a.offset is None or (a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes)

    def place(value, used):
        new = program.storages[value]
        sharing = holders[memory(new)]
        evicted = {old for old in sharing if overlap(new, program.storages[old])}
        # Only an operand that the plan pairs with the result is known to be read element for element.
        for old in evicted & used - {new.reuses and new.reuses.value}:
            yield f"{value} is written over {old}, which the same command uses"
        if new.reuses and new.reuses.nbytes < new.nbytes:
            yield f"{value} doesn't fit in the memory of {new.reuses.value}"
        if new.offset is not None and new.offset + new.nbytes > program.arena_bytes:
            yield f"{value} doesn't fit in the arena"
        lost.update(dict.fromkeys(evicted, value))
        sharing -= evicted
        sharing.add(value)
        placed.add(value)

    graph = program.graph
    for value in (*graph.inputs, *graph.constants):
        yield from place(value, set())
    for position, command in enumerate(program.commands):
        used = _with_bases([*command.reads, *command.writes])
        for value in used & lost.keys():
            yield f"command {position} uses {value}, whose memory has gone to {lost[value]}"
        for value in used:
            if program.storages[value].last < position:
                yield f"command {position} uses {value} after it is freed"
        for value in {value.storage for value in command.writes} - placed:
            yield from place(value, used)
    visible = _with_bases(values_in(graph.outputs)) | {*graph.inputs, *graph.constants} - graph.saved
    for value in visible:
        if value in lost or program.storages[value].offset is not None:
            yield f"the caller can see {value}, whose memory is reused"


@contextlib.contextmanager
def verifying():
    """Gives a list that gathers the faults. An exception would only make the graph run in eager."""
    faults = []

    def checking(name, check):
        stage = getattr(compiler, name)

        @functools.wraps(stage)
        def checked(given, *args, **kwargs):
            result = stage(given, *args, **kwargs)
            try:
                if result is not given:
                    faults.extend(f"after {name}: {fault}" for fault in check(given, result))
            except Exception as error:
                faults.append(f"after {name}: the verifier raised {error!r}")
            return result

        return checked

    checks = dict.fromkeys(GRAPH_STAGES, lambda _, graph: verify(graph))
    checks |= {"order_steps": schedule_faults, "plan_memory": lambda _, program: memory_faults(program)}
    with mock.patch.multiple(compiler, **{name: checking(name, check) for name, check in checks.items()}):
        yield faults
