"""The compiler, from an ATen graph to source: each stage is a function of the one before."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import fx

from fxfuse.codegen.kernel import Generated, write_kernel
from fxfuse.collection import without_collection
from fxfuse.ir.steps import Graph
from fxfuse.lower.choice import choose_eager
from fxfuse.lower.copies import adopt_layouts, remove_copies, update_in_place
from fxfuse.lower.graph import lower
from fxfuse.options import Options
from fxfuse.program.memory import plan_memory
from fxfuse.program.program import Program
from fxfuse.schedule.facts import Facts
from fxfuse.schedule.fuse import fuse
from fxfuse.schedule.launches import Launch
from fxfuse.schedule.order import order_steps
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


@without_collection()
def fused_graph(
    module: fx.GraphModule, target: Target | None, options: Options, failed: Mapping[fx.Node, str] = {}
) -> Graph:
    """What holds for every call. `failed` are nodes whose kernel didn't compile."""
    gpu = target.gpu if target else H100
    if not failed:
        remove_copies(module.graph)
        if target is None:
            adopt_layouts(module.graph)
            update_in_place(module.graph)
    loops = lower(module, target, {**choose_eager(module.graph, target, options.fusion_threshold), **failed})
    kernels = fuse(loops, gpu)
    if (split := split_reductions(kernels, gpu)) is not kernels:
        kernels = fuse(split, gpu, regroup=False)
    return relax(kernels) if options.fast else kernels


@without_collection()
def plan(name: str, graph: Graph, target: Target | None, options: Options, facts: Facts) -> Plan:
    """The program and kernels for the calls of which `facts` hold."""
    if name == "backward":  # AOTAutograd gives these names to the caller's tensors
        saved = (value for value in graph.inputs if not value.name.startswith(("primals", "tangents")))
        graph = replace(graph, saved=frozenset(saved))
    commands = order_steps(graph, target.gpu if target else H100, facts)
    program = plan_memory(name, graph, commands, options.memory)
    empty = Plan(program, {}, facts, options.fast)
    return replace(
        empty, kernels={each: empty.written(each) for each in commands if isinstance(each, Launch)}
    )
