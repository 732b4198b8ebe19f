"""The `freeze` option: takes out of an inference graph what depends only on parameters and buffers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from fxfuse._compat import aten as schemas
from fxfuse._compat.joint import graph_module
from fxfuse._compat.storage import shares_memory
from fxfuse.frontend.capture.cleanup import aliasing_outputs, is_repeatable
from fxfuse.frontend.capture.prepack import PACKED, prepack
from fxfuse.ir.backend import Backend
from fxfuse.ir.steps import leaves, reachable
from fxfuse.ir.symbolic import Symbolic, hint, symbols_in
from fxfuse.lower.choice import choose_eager
from fxfuse.lower.nodes import base_of, has_plain_layout, is_view, nodes_in, producer, tensors_of, users_of

SMALL = 1 << 20  # bytes that are stored even if their sources are smaller, as they stay in a cache: judgement


@dataclass(frozen=True)
class Constants:
    module: fx.GraphModule  # computes them
    sources: list[int]  # the positions of its arguments among those of the inference graph


def take_constants(
    module: fx.GraphModule, static: Sequence[int], backend: Backend, threshold: int
) -> Constants | None:
    """The graph is left with an argument for each, after its own. `static` are the parameters' positions."""
    graph = module.graph
    arguments = graph.find_nodes(op="placeholder")
    fixed = _never_written(graph, [arguments[at] for at in static])
    if not backend.like_cuda:
        prepack(graph, _computed_from(graph, fixed), choose_eager(graph, backend, threshold))
    constant = _computed_from(graph, fixed)
    if not (stored := _worth_storing(graph, constant, choose_eager(graph, backend, threshold))):
        return None
    once, needed = fx.Graph(), set(reachable(stored, lambda node: node.all_input_nodes))
    copies: dict[fx.Node, fx.Node] = {}
    for node in sorted(needed):
        copies[node] = once.node_copy(node, copies.__getitem__)
    once.output(tuple(copies[node] for node in stored))
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in stored:
            node.replace_all_uses_with(argument := graph.placeholder(f"frozen_{node.name}"))
            argument.meta["val"] = node.meta["val"]
    for node in sorted(needed, reverse=True):
        if not node.users and node.op != "placeholder":
            graph.erase_node(node)
    module.recompile()
    return Constants(graph_module(module, once), [at for at, node in enumerate(arguments) if node in needed])


def _never_written(graph: fx.Graph, arguments: list[fx.Node]) -> set[fx.Node]:
    written = nodes_in(
        [schemas.written_arguments(node.target, node.args, node.kwargs) for node in graph.nodes]
    )
    return set(arguments) - set(map(base_of, written)) - schemas.written_placeholders(graph)


def _computed_from(graph: fx.Graph, fixed: Collection[fx.Node]) -> set[fx.Node]:
    """Those whose values are the same on each call."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        is_plain = lambda x: not isinstance(x, Symbolic | Tensor) or _has_fixed_layout(x)
        follows = is_repeatable(node) and found.issuperset(node.all_input_nodes)
        if (follows or node in fixed or node.op == "get_attr") and all(
            map(is_plain, leaves([_traced(node)]))
        ):
            found.add(node)
    return found


def _traced(node: fx.Node) -> Any:
    return node.meta.get("val")


def _has_fixed_layout(x: Any) -> bool:
    return isinstance(x, Tensor) and has_plain_layout(x) and not symbols_in(x)


def _worth_storing(graph: fx.Graph, constant: set[fx.Node], eager: Collection[fx.Node]) -> list[fx.Node]:
    """The last ones that can be kept between calls, and that no kernel does better to compute as it goes."""
    seen_by_others = aliasing_outputs(graph)
    nbytes = lambda node: sum(hint(x.numel()) * x.itemsize for x in tensors_of(node))
    read: dict[fx.Node, int] = {}  # the bytes that a kernel would load to compute it
    for node in sorted(constant):
        fuses = node.op == "call_function" and producer(node) not in eager
        read[node] = sum(map(read.__getitem__, node.all_input_nodes)) if fuses else nbytes(node)

    def is_stored(node: fx.Node) -> bool:
        if not isinstance(traced := _traced(node), Tensor):
            return traced is PACKED
        operands = (x for each in producer(node).all_input_nodes for x in tensors_of(each))
        is_alias = is_view(node) or any(shares_memory(traced, x) for x in operands)
        if is_alias or node in seen_by_others or node.op != "call_function":
            return False
        # Such as a fill, or an int8 weight that is converted as it is read.
        is_cheaper_to_compute = not read[node] or nbytes(node) > max(read[node], SMALL)
        return not is_cheaper_to_compute or any(user in eager for user in users_of(node))

    stored, each_call = [], set(graph.nodes) - constant
    for node in sorted(constant, reverse=True):
        if each_call.isdisjoint(node.users):
            continue
        if is_stored(node):
            stored.append(node)
        else:
            each_call.add(node)
    return stored[::-1]
