"""Runs the rules whose patterns name a backward op, on the joint graph, before any op is decomposed."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxfuse._compat import aot
from fxfuse._compat.autograd_nodes import GATE
from fxfuse._compat.joint import is_in_backward
from fxfuse._compat.rewriting import faking
from fxfuse.frontend.capture.parts import inherited_meta
from fxfuse.frontend.nodes import run_node, tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import written_by
from fxfuse.frontend.rewrite.definitions import Pass, Rule
from fxfuse.frontend.rewrite.engine import Engine
from fxfuse.frontend.rewrite.facts import RETIRED, Region
from fxfuse.frontend.rewrite.patch import INHERITED
from fxfuse.lower.nodes import is_view, tensors_of

aten = torch.ops.aten


def backward_rules(gm: fx.GraphModule, steps: Sequence[Rule | Pass]) -> list[Rule]:
    """Those that could fire in the backward of Dynamo's graph. A custom op may be another's gradient."""
    names_one = lambda rule: any(each.has_backward_op or each.has_custom_op for each in rule.patterns)
    rules = [step for step in steps if isinstance(step, Rule) and names_one(step)]
    computed = (value_of(node) for node in gm.graph.nodes if node.op != "placeholder")
    return rules if rules and any(x.requires_grad for x in tensors_in(list(computed))) else []


def rewrite_backward(joint: fx.GraphModule, engine: Engine) -> None:
    """A match may reach back into the forward, but only the backward's values are replaced."""
    graph, traced = joint.graph, set(joint.graph.nodes)
    for node in graph.nodes:
        if is_in_backward(node) and GATE not in node.meta:
            node.meta[INHERITED] = inherited_meta(node)
            node.args = fx.map_arg(node.args, _saved_tensor)
        else:
            node.meta[RETIRED] = True
        node.meta["example_value"] = node.meta.get("val")
    engine.run(joint, Region(grad=False, autocast=()))
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        if node not in traced and isinstance(value_of(node.args[0]), tuple | list):
            node.args[0].append(node)  # so that it is traced along with its call
    firing = lambda node: node not in traced and id(node.meta[INHERITED])
    for nodes in [list(run) for is_new, run in itertools.groupby(graph.nodes, firing) if is_new]:
        _trace_to_aten(joint, nodes)
    for node in graph.nodes:
        for key in (INHERITED, RETIRED, "example_value"):
            node.meta.pop(key, None)
        if engine.fired and is_in_backward(node) and is_view(node):  # its operand may have another layout now
            with faking(tensors_of(node)[0]):
                node.meta["val"] = run_node(node, lambda each: each.meta["val"])


def _saved_tensor(node: fx.Node) -> fx.Node:
    """Autograd saves a result by way of these, which no pattern would think to name."""
    while node.target in (aten.detach.default, aten.alias.default) and GATE not in node.meta:
        node = node.all_input_nodes[0]
    return node


def _trace_to_aten(joint: fx.GraphModule, nodes: list[fx.Node]) -> None:
    """A replacement's calls are as they were written. A joint graph has only ATen ops, and no writes."""
    graph, inside = joint.graph, set(nodes)
    operands = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    results = [node for node in nodes if not inside.issuperset(node.users)]

    def function(*given: Any) -> list[Any]:
        values = dict(zip(operands, given))
        for node in nodes:
            values[node] = run_node(node, values.__getitem__)
        return [values[node] for node in results]

    without_writes = torch.func.functionalize(function) if any(map(written_by, nodes)) else function
    template = aot.trace_function(without_writes, [node.meta["val"] for node in operands])
    template.eliminate_dead_code()
    copies = dict(zip(template.find_nodes(op="placeholder"), operands))
    with graph.inserting_before(nodes[0]):
        for step in (step for step in template.nodes if step.op in ("call_function", "get_attr")):
            copy = copies[step] = graph.node_copy(step, copies.__getitem__)
            copy.meta = nodes[0].meta[INHERITED] | {"val": step.meta.get("val"), "tensor_meta": None}
            if step.op == "get_attr":  # as from `torch.tensor(2.0)`
                copy.target = f"_rule_{copy.name}"
                setattr(joint, copy.target, getattr(template.owning_module, step.target))
    outputs: Any = template.output_node().args[0]
    for node, output in zip(results, outputs):
        node.replace_all_uses_with(copies[output])
    for node in reversed(nodes):
        graph.erase_node(node)
