"""Puts the parts of an op in its place."""

import operator
from typing import Any

from torch import Tensor, fx

from fxfuse._compat.aten import name_of
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.origins import PART_OF

_OWN = ("val", "tensor_meta", "unbacked_bindings", "eager_input_vals", "example_value")


def inherited_meta(node: fx.Node) -> dict[Any, Any]:
    """What takes its place keeps its source line, and its side of a checkpoint."""
    return {key: value for key, value in node.meta.items() if key not in _OWN}


def meta_for_parts(node: fx.Node) -> dict[Any, Any]:
    whole = name_of(node.target).strip("_"), node.name
    return {GENERATED: True, PART_OF: whole, "tensor_meta": None} | inherited_meta(node)


def copy_template(
    template: fx.Graph, operands: list[fx.Node], meta: dict[Any, Any]
) -> dict[fx.Node, fx.Node]:
    """Add its calls at the insertion point of the operands' graph. Gives the node for each of its own."""
    graph, copies = operands[0].graph, dict(zip(template.find_nodes(op="placeholder"), operands))
    for step in (step for step in template.nodes if step.op == "call_function"):
        copies[step] = graph.node_copy(step, copies.__getitem__)
        copies[step].meta = meta | {"val": step.meta.get("val"), "tensor_meta": None}
    return copies


def replace_results(graph: fx.Graph, node: fx.Node, results: list[fx.Node]) -> None:
    if isinstance(node.meta["val"], Tensor):
        node.replace_all_uses_with(results[0])
    for user in list(node.users):
        position = user.args[1]
        assert user.target is operator.getitem and isinstance(position, int)
        user.replace_all_uses_with(results[position])
        graph.erase_node(user)
    graph.erase_node(node)
