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
from fxfuse.lower.write_back import make_writes_real
from fxfuse.options import Options
from fxfuse.program.memory import plan_memory
from fxfuse.program.program import Program
from fxfuse.schedule.facts import Facts, Key, Questions
from fxfuse.schedule.fuse import fuse
from fxfuse.schedule.launches import Launch
from fxfuse.schedule.order import order_steps
from fxfuse.schedule.relax import relax
from fxfuse.schedule.shed import shed
from fxfuse.schedule.split import split_reductions
from fxfuse.target import H100, Target


@dataclass(frozen=True)
class Plan:
    program: Program
    kernels: Mapping[Launch, Generated]
    questions: Questions
    key: Key  # the answers that it was made for
    facts: Facts
    fast: bool

    def written(self, launch: Launch) -> Generated:
        homes = (self.program.homes[value.home] for value in launch.writes)
        overwriting = {each.value for each in homes if each.reuses and each.reuses.last == each.first}
        return write_kernel(launch, overwriting, self.facts, self.fast)


@without_collection()
def fused_graph(
    module: fx.GraphModule,
    name: str,
    target: Target | None,
    options: Options,
    failed: Mapping[fx.Node, str] = {},
) -> Graph:
    """What holds for every call. `failed` are nodes whose kernel didn't compile."""
    gpu = target.gpu if target else H100
    if not failed:
        make_writes_real(module.graph, name)
        remove_copies(module.graph)
        if target is None:
            adopt_layouts(module.graph)
            update_in_place(module.graph)
    eager = {**choose_eager(module.graph, target, options.fusion_threshold), **failed}
    kernels = fuse(lower(module, name, target, eager), gpu)
    if (split := split_reductions(kernels, gpu)) is not kernels:
        kernels = fuse(split, gpu, regroup=False)
    return shed(relax(kernels) if options.fast else kernels)


@without_collection()
def plan(graph: Graph, target: Target | None, options: Options, key: Key | None = None) -> Plan:
    """The program and kernels for the calls that have this key: by default, those like the one traced."""
    questions = Questions.of(graph)
    facts = questions.facts(key := key or questions.traced_key())
    commands = order_steps(graph, target.gpu if target else H100, facts)
    empty = Plan(plan_memory(graph, commands, options.memory), {}, questions, key, facts, options.fast)
    return replace(
        empty, kernels={each: empty.written(each) for each in commands if isinstance(each, Launch)}
    )
