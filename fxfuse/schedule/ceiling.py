"""Holds a graph's peak of memory to that of running its ops one by one.

A kernel needs all its operands and results at once, and recomputing a value keeps its sources alive, so
fusion can raise the peak. The graph is then fused again, with walls between ops that nothing fuses across.
At a wall, just what is live in eager is live. So halving each stretch that is too high ends, at worst, with
single ops.
"""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from fxfuse.fusion.peak_memory import LARGE, SHARE
from fxfuse.ir.buffers import memory_of
from fxfuse.ir.launches import Command, Launch, Tiled
from fxfuse.ir.steps import Call, Graph, Kernel, Origin, Step
from fxfuse.schedule.memory import plan_memory
from fxfuse.schedule.program import Program

# An excess under either of these isn't worth the launches and the traffic that walls cost.
SLACK_SHARE, SLACK_BYTES = SHARE, LARGE


def under_ceiling(
    lowered: Graph, fuse: Callable[[Sequence[int]], Graph], plan: Callable[[Graph], Program]
) -> Graph:
    """`fuse` takes the walls, each as the position of the op that follows it."""
    graph = fuse(())
    if memory_of({value for step in graph.steps for value in step.writes}) <= SLACK_BYTES:
        return graph
    unfused = unfused_peak(lowered)
    ceiling = unfused + max(unfused // SLACK_SHARE, SLACK_BYTES)
    starts = sorted(_first_origin(op[0]).position for op in _ops(lowered.steps))
    walls: list[int] = []
    tried: list[Program] = []
    while True:
        # Eager's order is sure to come down, but it shares fewer launches.
        for each in (graph, replace(graph, ceiling=ceiling)):
            tried.append(program := plan(each))
            if program.peak_bytes <= ceiling:
                return each
        high = (command for command, needed in zip(program.commands, program.needed) if needed > ceiling)
        if not (more := _halving(starts, walls, {_first_origin(each).position for each in high})):
            # One op's own temporaries are too large, so other walls may have been for nothing.
            lowest = min(each.peak_bytes for each in tried)
            return next(each.graph for each in tried if each.peak_bytes <= lowest + ceiling - unfused)
        graph = fuse(walls := sorted([*walls, *more]))


def unfused_peak(lowered: Graph) -> int:
    """An op that was decomposed counts as one, so what its parts pass to each other takes no memory."""
    commands: list[Command] = []
    for op in _ops(lowered.steps):
        kernels = tuple(Tiled(step, ()) for step in op if isinstance(step, Kernel))
        commands.append(op[0] if isinstance(op[0], Call) else Launch(kernels))
    program = plan_memory(lowered, commands, "reuse")
    needed = list(program.needed)
    for each in program.allocations:
        in_place = each.reuses and each.reuses.last == each.first
        if each.first == each.last and isinstance(commands[each.first], Launch) and not in_place:
            needed[each.first] -= each.nbytes
    return max(needed)


def _ops(steps: Sequence[Step]) -> list[list[Step]]:
    """The kernels of each op, and each call alone."""
    op_of = lambda step: step if isinstance(step, Call) else _first_origin(step).call
    return [list(op) for _, op in itertools.groupby(steps, op_of)]


def _first_origin(step: Step | Launch) -> Origin:
    return step.origin if isinstance(step, Call) else min(step.origins)


def _halving(starts: Sequence[int], walls: Sequence[int], positions: set[int]) -> set[int]:
    """A wall in the middle of each stretch that has one of the positions, and more than one op."""
    wanted = {bisect_right(walls, position) for position in positions}
    stretches = itertools.groupby(dict.fromkeys(starts), lambda start: bisect_right(walls, start))
    chosen = [list(ops) for stretch, ops in stretches if stretch in wanted]
    return {ops[len(ops) // 2] for ops in chosen if len(ops) > 1}
