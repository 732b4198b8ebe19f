"""The compiler, from an ATen graph to source: each stage is a function of the one before."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import fx

from fxfuse.codegen.kernel import Generated, write_kernel
from fxfuse.ir.steps import Graph
from fxfuse.lower.choice import choose_eager
from fxfuse.lower.copies import remove_copies, update_in_place
from fxfuse.lower.graph import lower
from fxfuse.options import Options
from fxfuse.program.memory import plan_memory
from fxfuse.program.program import Program
from fxfuse.schedule.facts import Facts
from fxfuse.schedule.fuse import fuse
from fxfuse.schedule.launches import Launch, order_launches
from fxfuse.schedule.relax import relax
from fxfuse.schedule.split import split_reductions
from fxfuse.target import H100, Target


@dataclass(frozen=True)
class Plan:
    program: Program
    kernels: Mapping[Launch, Generated]
    facts: Facts
    fast: bool

    def written(self, launch: Launch) -> Generated:
        homes = (self.program.homes[value.home] for value in launch.writes)
        overwriting = {each.value for each in homes if each.reuses and each.reuses.last == each.first}
        return write_kernel(launch, overwriting, self.facts, self.fast)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The IR is many small objects, and each full collection that they set off walks all of torch's too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collection()
def fused_graph(
    module: fx.GraphModule, target: Target | None, options: Options, failed: Mapping[fx.Node, str] = {}
) -> Graph:
    """What holds for every call. `failed` are nodes whose kernel didn't compile."""
    gpu = target.gpu if target else H100
    if not failed:
        remove_copies(module.graph)
        if target is None:
            update_in_place(module.graph)
    loops = lower(module, target, {**choose_eager(module.graph, target, options.fusion_threshold), **failed})
    kernels = fuse(loops, gpu)
    if (split := split_reductions(kernels, gpu)) is not kernels:
        kernels = fuse(split, gpu, regroup=False)
    return relax(kernels) if options.fast else kernels


@_without_collection()
def plan(name: str, graph: Graph, target: Target | None, options: Options, facts: Facts) -> Plan:
    """The program and kernels for the calls of which `facts` hold."""
    commands = order_launches(graph, target.gpu if target else H100, facts)
    program = plan_memory(name, graph, commands, options.memory)
    empty = Plan(program, {}, facts, options.fast)
    return replace(
        empty, kernels={each: empty.written(each) for each in commands if isinstance(each, Launch)}
    )
