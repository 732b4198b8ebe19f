"""Running a whole-graph pass, and keeping the graph's example values true afterwards."""

import operator
from typing import Any

from torch import Tensor, fx

from fxfuse._compat.rewriting import faking, is_plain
from fxfuse.frontend.nodes import run_node, value_of
from fxfuse.frontend.rewrite.definitions import Pass
from fxfuse.frontend.rewrite.facts import Facts, Kind


class BuiltinPass(Pass):
    """A pass that edits the graph through its facts, which saves walking it again."""

    numerics = "exact"

    def edit(self, facts: Facts) -> bool:
        raise NotImplementedError


def run_pass(step: Pass, facts: Facts) -> bool:
    graph = facts.graph
    if isinstance(step, BuiltinPass):
        return step.edit(facts)
    before = {node: _call(node) for node in graph.nodes}
    try:
        changed = step.apply(graph)
        edited = list(before.items()) != [(node, _call(node)) for node in graph.nodes]
        if edited:
            graph.lint()
            _refresh(facts, before)
            facts.walk()
    except Exception as error:
        raise RuntimeError(f"pass {step.name!r} failed: {type(error).__name__}: {error}") from error
    return bool(changed) or edited


def snapshot(graph: fx.Graph) -> int:
    """A hash of what a graph computes, whatever its nodes are called."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    rows = [(node.target, fx.map_arg((node.args, node.kwargs), lambda x: [position[x]])) for node in position]
    return hash(repr(rows))


def _call(node: fx.Node) -> tuple[Any, ...]:
    return node.op, node.target, repr((node.args, node.kwargs))


def _refresh(facts: Facts, before: dict[fx.Node, Any]) -> None:
    """Work out the values of the nodes that a pass added or changed, and of those that depend on them."""
    nodes = list(facts.graph.nodes)
    like: Any = next((value for node in before if is_plain(value := value_of(node))), None)
    region = facts.start
    dirty: set[fx.Node] = set()
    for node in nodes if like is not None else ():
        old = facts.info.get(node)
        region = old.region if old else region
        edited = before.get(node) != _call(node)
        is_stale = edited or dirty.intersection(node.all_input_nodes)
        if node.op in ("call_function", "call_method") and is_stale:
            # An op that can't be read isn't run again: rules keep away from it anyway.
            if old is None or (old.kind is not Kind.OPAQUE and old.call) or (edited and old.call):
                with region.entered(), faking(like):
                    node.meta["example_value"] = run_node(node, value_of)
                dirty.add(node)
        elif node.op == "get_attr" and old is None:
            held = operator.attrgetter(str(node.target))(facts.graph.owning_module)
            if isinstance(held, Tensor):
                held = like.fake_mode.from_tensor(held, static_shapes=True)
            node.meta["example_value"] = held
        if old is None and node.users:
            source = next(iter(node.users))
            node.meta.setdefault("stack_trace", source.meta.get("stack_trace"))
        if old and old.kind is Kind.EFFECT:
            region = facts.region_after(node, region)
