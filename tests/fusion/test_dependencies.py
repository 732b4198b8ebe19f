"""The dependency graph of random programs, against comparing every pair of their steps."""

import itertools

import networkx as nx
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxfuse.fusion.dependencies import DependencyGraph
from fxfuse.ir.buffers import packed
from fxfuse.ir.expr import const
from fxfuse.ir.index import axis
from fxfuse.ir.steps import Call, Graph, Kernel, Origin, Store
from tests.support.ir_verifier import order_faults
from tests.support.properties import quickly

EFFECTS = [None, None, None, {}, {"ordered": True}, {"fence": True}, {"ordered": True, "custom": True}]
picks = st.integers(0, 11)
recipes = st.tuples(st.lists(picks, max_size=2), st.none() | st.none() | picks, st.sampled_from(EFFECTS))


def buffer(name):
    return packed(name, [4], torch.float32, torch.device("cpu"))


def graph_of(recipes):
    """Each step reads some values, and makes a new one or overwrites one. With no effects it is a kernel."""
    inputs = buffer("x"), buffer("y")
    current, steps = list(inputs), []
    for position, (operands, overwritten, effects) in enumerate(recipes):
        reads = [current[pick % len(current)].view() for pick in operands]
        if overwritten is None:
            current.append(out := buffer(f"v{position}"))
        else:
            at = overwritten % len(current)
            out = current[at] = current[at].next_version(f"v{position}")
        if effects is None:
            index = [axis(4)]
            total = sum((each[index] for each in reads), const(0, torch.float32))
            steps.append(Kernel((Store(out, out.view().address(index), total, frozenset()),)))
        else:
            steps.append(Call(print, tuple(reads), {}, out, Origin(position, "op", "op", ""), "", **effects))
    return Graph("inference", inputs, {}, (), tuple(steps), (current[-1].view(),))


graphs = st.lists(recipes, min_size=3, max_size=9).map(graph_of)


def conflicts(graph):
    """The pairs of steps that can't change places, with all that follows from those."""
    has = lambda step, effect: getattr(step, effect, False)
    written = lambda step: {value.storage for value in step.writes}
    used = lambda step: {value.storage for value in step.reads} | written(step)
    exposed = set(graph.inputs).union(*(used(step) for step in graph.steps if has(step, "custom")))
    found = nx.DiGraph()
    found.add_nodes_from(graph.steps)
    for a, b in itertools.combinations(graph.steps, 2):
        memory = written(a) & used(b) or used(a) & written(b)
        effects = has(a, "fence") or (has(a, "ordered") and has(b, "ordered"))
        hidden = (has(a, "custom") and used(b) & exposed) or (has(b, "custom") and used(a) & exposed)
        if memory or effects or hidden:
            found.add_edge(a, b)
    return nx.transitive_closure(found)


@quickly
@given(graphs)
def test_a_step_waits_for_those_that_it_conflicts_with_and_no_others(graph):
    dependencies = DependencyGraph(graph)
    edges = [(other.step, node.step) for node in dependencies.nodes for other in dependencies.waits_for(node)]
    assert set(nx.transitive_closure(nx.DiGraph(edges)).edges) == set(conflicts(graph).edges)


@quickly
@given(graphs)
def test_two_steps_can_meet_unless_a_third_must_run_between(graph):
    must_precede = conflicts(graph).has_edge
    for a, b in itertools.combinations(range(len(graph.steps)), 2):
        dependencies = DependencyGraph(graph)
        first, second = (dependencies.in_order()[at] for at in (a, b))
        needed = [step for step in graph.steps[a + 1 : b] if must_precede(step, second.step)]
        between = dependencies.between(first, second)
        if any(must_precede(first.step, step) for step in needed):
            assert between is None
            continue
        assert [node.step for node in between] == needed
        dependencies.hoist(between, first)
        order = [node.step for node in dependencies.in_order()]
        assert all(order.index(step) < order.index(first.step) for step in needed)
        assert not any(must_precede(late, early) for early, late in itertools.combinations(order, 2))


@quickly
@given(graphs, st.lists(st.tuples(picks, picks), min_size=4, max_size=8))
def test_merging_kernels_keeps_every_conflict_in_order(graph, pairs):
    dependencies = DependencyGraph(graph)
    parts = {step: [step] for step in graph.steps}
    for pair in pairs:
        kernels = [node for node in dependencies.in_order() if isinstance(node.step, Kernel)]
        chosen = [node for at, node in enumerate(kernels) if at in (pick % len(kernels) for pick in pair)]
        if len(chosen) == 2 and (between := dependencies.between(*chosen)) is not None:
            first, second = chosen
            both = Kernel(first.kernel.stores + second.kernel.stores)
            parts[both] = parts[first.step] + parts[second.step]
            dependencies.hoist(between, first)
            dependencies.replace(chosen, [both])
    order = [part for node in dependencies.in_order() for part in parts[node.step]]
    assert len(order) == len(graph.steps)
    assert all(order.index(early) < order.index(late) for early, late in conflicts(graph).edges)


@quickly
@given(graphs)
def test_a_value_can_be_read_from_its_write_until_it_is_overwritten(graph):
    dependencies = DependencyGraph(graph)
    for position, node in enumerate(dependencies.in_order()):
        before = [*graph.inputs, *(value for step in graph.steps[:position] for value in step.writes)]
        in_memory = {value.storage: value for value in before}.values()
        for value in (*graph.inputs, *(value for step in graph.steps for value in step.writes)):
            assert dependencies.can_read(node, value) == (value in in_memory)


@quickly
@given(graphs)
def test_only_steps_that_nothing_needs_are_dropped(graph):
    dependencies = DependencyGraph(graph)
    dependencies.drop_unused()
    kept = [node.step for node in dependencies.in_order()]
    needed = {graph.outputs[0].buffer, *(value for step in kept for value in step.reads)}
    needed |= {value.overwrites for step in graph.steps for value in step.writes}
    for step in graph.steps:
        (value,) = step.writes
        has_effects = value.overwrites or (isinstance(step, Call) and (step.ordered or step.fence))
        assert (step in kept) == bool(value in needed or has_effects)
    assert not list(order_faults(Graph("kept", graph.inputs, {}, (), tuple(kept), graph.outputs)))
