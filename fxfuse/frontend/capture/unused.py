"""The backward of a call in which some outputs got no gradient.

Zeros in their place would cost a pass over memory, turn an infinite derivative into NaN, and reach the
optimizer. As in eager, whatever comes only from those outputs is left out.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import aten as schemas
from fxfuse._compat import joint
from fxfuse._compat.autograd_nodes import GATE, RUNS_FOR, Tangents, tangents_behind
from fxfuse.frontend.nodes import graph_modules
from fxfuse.ir import symbolic
from fxfuse.ir.steps import leaves
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.nodes import is_view

aten = torch.ops.aten


@dataclass(frozen=True)
class Pruned:
    module: fx.GraphModule
    arguments: list[int]  # the positions of those that it still takes
    stand_ins: list[int]  # results that are zeros, where None can't be returned


def open_regions(gm: fx.GraphModule) -> None:
    """Trace through each nested compile region with several gradients: as one call, it needs them all."""
    for module in graph_modules(gm):
        regions = module.graph.find_nodes(op="call_function", target=joint.nested_region)
        for node in regions:
            results = leaves(node.meta.get("example_value"))
            if sum(isinstance(each, Tensor) and each.requires_grad for each in results) > 1:
                with module.graph.inserting_before(node):
                    call = module.graph.call_module(str(node.all_input_nodes[0].target), node.args[2:])
                node.replace_all_uses_with(call, propagate_meta=True)
                module.graph.erase_node(node)
        if regions:
            module.recompile()


def without_tangents(module: fx.GraphModule, positions: Collection[int]) -> Pruned:
    """A copy of a backward, for calls whose arguments at these positions are None."""
    module = copy_of(module)
    graph = module.graph
    arguments = graph.find_nodes(op="placeholder")
    missing = frozenset(arguments[at].name for at in positions)
    skipped = {node for node in graph.nodes if frozenset() < node.meta.get(RUNS_FOR, frozenset()) <= missing}
    _skip_writes(graph, skipped)
    stand_ins = _Pruner(graph, missing).run()
    remove_gates(graph)
    graph.eliminate_dead_code(lambda node: node.is_impure() and node not in skipped)
    # Sizes stay even if no node uses them, as layouts are written in terms of them.
    unread = {node for node in arguments if not node.users and isinstance(node.meta.get("val"), Tensor)}
    for node in unread:
        graph.erase_node(node)
    module.recompile()
    return Pruned(module, [at for at, node in enumerate(arguments) if node not in unread], stand_ins)


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {})).meta = dict(module.graph.output_node().meta)
    return joint.graph_module(module, graph)


def remove_gates(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if GATE in node.meta]:
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)


def _skip_writes(graph: fx.Graph, skipped: Collection[fx.Node]) -> None:
    """Tracing made the writes to a tensor into a chain of new values, and one copy back."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        tensor, chain = write.args[0], [write.args[1]]
        while chain[-1].all_input_nodes:
            chain.append(chain[-1].all_input_nodes[0])
        if chain[-1] is tensor:
            for link in [link for link in chain if link in skipped]:
                link.replace_all_uses_with(link.all_input_nodes[0])
            if write.args[1] is tensor and not write.users:
                graph.erase_node(write)


class _Pruner:
    def __init__(self, graph: fx.Graph, missing: Tangents) -> None:
        self.graph = graph
        behind: dict[fx.Node, Tangents] = {}
        for node in graph.nodes:
            behind[node] = tangents_behind(node, behind)
        self.absent = {node for node, tangents in behind.items() if tangents and tangents <= missing}
        self.absent.discard(graph.output_node())
        arguments = graph.find_nodes(op="placeholder")
        self.first_step = arguments[-1].next
        numbers = [node for node in arguments if isinstance(node.meta.get("val"), torch.SymInt)]
        self.numbers = {str(symbolic.expression(node.meta["val"])): node for node in numbers}

    def run(self) -> list[int]:
        """Erase the absent nodes. Returns the positions of the results that stand in for None."""
        output = self.graph.output_node()
        results: Any = output.args[0]
        stand_ins = [at for at in joint.parts_of_subclasses(output) if results[at] in self.absent]
        kept = (None if x in self.absent and at not in stand_ins else x for at, x in enumerate(results))
        output.args = (tuple(kept),)
        for node in [node for node in self.graph.nodes if node not in self.absent]:
            if not self.absent.isdisjoint(node.all_input_nodes):
                self.do_without_absent_operands(node)
        for node in reversed(self.graph.nodes):
            if node in self.absent and node.op != "placeholder":
                self.graph.erase_node(node)
        return stand_ins

    def do_without_absent_operands(self, node: fx.Node) -> None:
        present = [each for each in node.all_input_nodes if each not in self.absent]
        if schemas.reads_only_sizes(node.target):
            with self.graph.inserting_before(node):
                node.replace_all_uses_with(self.size(node.meta.get("val")))
            self.graph.erase_node(node)
        elif present and _is_plain_sum(node, present[0]):
            # As a copy it keeps its layout, which its users rely on. A copy that nothing needs is removed.
            node.target, node.args = aten.clone.default, (present[0],)
            node.meta[GENERATED] = True
        else:
            self.fill_in_operands(node)

    def fill_in_operands(self, node: fx.Node) -> None:
        """Such an op joins gradients, as the backward of `split` does, and is given zeros in eager too."""
        for operand in [each for each in node.all_input_nodes if each in self.absent]:
            traced = operand.meta.get("val")
            is_gradient = isinstance(traced, Tensor) and (traced.is_floating_point() or traced.is_complex())
            if is_gradient and (GATE in operand.meta or not is_view(operand)):
                operand.replace_all_uses_with(self.zeros_for(operand))
            else:
                self.absent.remove(operand)
                self.fill_in_operands(operand)

    def zeros_for(self, node: fx.Node) -> fx.Node:
        traced = node.meta["val"]
        with self.graph.inserting_before(self.first_step if node.op == "placeholder" else node):
            sizes = [self.size(each) for each in traced.shape]
            kind = {"dtype": traced.dtype, "device": traced.device}
            zeros = self.graph.call_function(aten.zeros.default, (sizes,), kind)
        zeros.meta = {"val": traced, "stack_trace": node.meta.get("stack_trace"), GENERATED: True}
        return zeros

    def size(self, traced: Any) -> Any:
        """A size of a tensor that doesn't exist, from the sizes that the forward saved."""
        if not isinstance(traced, torch.SymInt):
            return traced
        source = symbolic.python_source(symbolic.expression(traced))
        symbols = {name: self.numbers[name] for name in symbolic.symbols_in(traced)}
        node = self.graph.call_function(evaluate_size, (source,), symbols)
        node.meta["val"] = traced
        return node


def evaluate_size(source: str, **symbols: int) -> int:
    return eval(source, {"math": math, "torch": torch}, symbols)


def _is_plain_sum(node: fx.Node, operand: fx.Node) -> bool:
    """Whether it adds the operand to another tensor, without scaling, broadcasting or converting it."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.args) != 2:
        return False
    form = lambda x: isinstance(x, Tensor) and (x.dtype, x.device, list(map(symbolic.to_size, x.shape)))
    return form(operand.meta["val"]) == form(node.meta["val"])
