"""The joint graph of a forward and its backward: what AOTAutograd notes on it, and how it is split."""

import operator
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import fx
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput, SubclassGetAttrAOTOutput
from torch._ops import HigherOrderOperator
from torch._prims.rng_prims import run_with_rng_state
from torch.fx._lazy_graph_module import _LazyGraphModule

from fxfuse._compat.aten import is_random
from fxfuse._compat.autograd_nodes import is_tangent
from fxfuse._compat.patching import configured, wrapping
from fxfuse._compat.storage import tree_leaves

# The graph, the nodes that its forward needs and those that need a gradient, to the nodes to save.
# Its last argument is torch's own choice, if the user has asked torch to trade time for memory.
Chooser = Callable[[fx.Graph, set[fx.Node], set[fx.Node], list[fx.Node] | None], list[fx.Node]]
Halves = tuple[fx.GraphModule, fx.GraphModule]
_HALF, _IN_BACKWARD = "partitioner_tag", "fxfuse_in_backward"  # keys of a node's meta
_DRAWS = "fxfuse_draws"  # noted there too, as the partitioner's copy of a node has no module to look in
graph_module = _LazyGraphModule  # it writes its code only if it is run
nested_region = torch.ops.higher_order.invoke_subgraph
must_recompute = partitioners.must_recompute


class Joint:
    def __init__(self, module: fx.GraphModule, example: Any, settings: dict[str, Any]) -> None:
        self.module, self.example, self.settings = module, example, settings
        self.returned: int = settings["num_fwd_outputs"]  # the outputs after these are gradients
        for node in module.graph.nodes:  # those of a custom backward have no tag
            in_forward = node.meta.get(_HALF) in ("is_forward", "must_be_in_forward")
            node.meta[_IN_BACKWARD] = node.op == "call_function" and not in_forward

    def split(self, choose_saved: Chooser) -> Halves:
        def saved(by_budget: Any, graph: fx.Graph, found: Any, memory_budget: float = 1) -> list[fx.Node]:
            budgeted = by_budget(graph, found, memory_budget) if memory_budget < 1 else None
            return choose_saved(graph, set(found.required_fw_nodes), set(found.required_bw_nodes), budgeted)

        # The partitioner puts a draw in each half that has its operands. It belongs in the one that made it.
        for node in filter(_draws_in_backward, self.module.graph.nodes):
            node.meta[_HALF] = "must_be_in_backward"
        with (
            configured(config, cse=False),
            wrapping(partitioners, "choose_saved_values_set", saved),
            wrapping(partitioners, "reordering_to_mimic_autograd_engine", _reordered),
        ):
            partition = partitioners.min_cut_rematerialization_partition
            forward, backward = partition(self.module, self.example, **self.settings)
        backward.graph.eliminate_dead_code(_acts_in_backward)
        _describe_replayed_draws(backward.graph)
        backward.recompile()
        return forward, backward


def _describe_replayed_draws(backward: fx.Graph) -> None:
    """A checkpoint's second draw has no traced value, so no kernel could read it."""
    for node in backward.find_nodes(op="call_function", target=run_with_rng_state):
        _, op, *args = node.args
        if op is torch.ops.aten.bernoulli.p:
            node.meta["val"] = op(*fx.map_arg(args, lambda each: each.meta["val"]))


def _acts_in_backward(node: fx.Node) -> bool:
    """The partitioner repeats each of the forward's effects whose operands are saved."""
    return node.is_impure() and (is_in_backward(node) or node.op != "call_function")


def _draws(node: fx.Node) -> bool:
    return is_random(node.target) or draws_inside(node)


def draws_inside(node: fx.Node) -> bool:
    """Whether a subgraph of it draws random numbers. FX takes an op such as `cond` to have no effect."""
    if not has_subgraphs(node.target):
        return False
    if (owner := node.graph.owning_module) is not None:
        names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
        attributes = (operator.attrgetter(name)(owner) for name in names)
        subgraphs = [each.graph for each in attributes if isinstance(each, fx.GraphModule)]
        node.meta[_DRAWS] = any(_draws(each) for graph in subgraphs for each in graph.nodes)
    return node.meta.get(_DRAWS, False)


def _draws_in_backward(node: fx.Node) -> bool:
    return _draws(node) and is_in_backward(node)


def _reordered(delay_recomputation: Any, backward: fx.GraphModule) -> fx.GraphModule:
    """torch's order would drop or swap the draws that come before any use of a gradient."""
    early = takewhile(lambda node: not any(map(is_tangent, node.all_input_nodes)), backward.graph.nodes)
    return backward if any(map(_draws_in_backward, early)) else delay_recomputation(backward)


def has_subgraphs(op: Any) -> bool:
    return isinstance(op, HigherOrderOperator)


def is_in_backward(node: fx.Node) -> bool:
    """Whether eager runs this node of a joint graph in the backward."""
    return node.meta.get(_IN_BACKWARD, False)


def written_in_backward(graph: fx.Graph) -> list[fx.Node]:
    """The placeholders that a custom backward writes to."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    targets = (node.args[0] for node in writes if is_in_backward(node))
    return [node for node in targets if node.op == "placeholder"]


def nodes_at(joint: fx.Graph, arguments: Sequence[int], results: Sequence[int]) -> list[Any]:
    """Those that stand for the arguments and results at these positions of Dynamo's graph."""
    wanted = {*map(PlainAOTInput, arguments), *map(PlainAOTOutput, results)}
    output = joint.output_node()
    described = [(node, node.meta.get("desc")) for node in joint.find_nodes(op="placeholder")]
    described += zip(tree_leaves(output.args), output.meta.get("desc", ()))
    return [node for node, description in described if description in wanted]


def parts_of_subclasses(output: fx.Node) -> list[int]:
    """The positions of the results that AOTAutograd will wrap in a tensor subclass."""
    descriptions = enumerate(output.meta.get("desc", ()))
    return [at for at, each in descriptions if isinstance(each, SubclassGetAttrAOTOutput)]


def meta_for_saved_copy(node: fx.Node) -> dict[str, Any]:
    """AOTAutograd has sorted the saved tensors by whether their versions are checked."""
    kept = "stack_trace", "saved_tensor_with_no_vc_check"
    return {key: node.meta[key] for key in kept if key in node.meta}


def must_save(node: fx.Node) -> bool:
    return node.meta.get("recompute") == torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def may_save(node: fx.Node) -> bool:
    """A plain checkpoint only prefers to recompute. A policy of the user's may insist."""
    return node.meta.get("recompute") != torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE


def never_recompute(node: fx.Node) -> None:
    node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
