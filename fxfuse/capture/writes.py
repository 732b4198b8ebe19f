"""In-place ops that AOTAutograd would get wrong in making them functional."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxfuse._compat.rewriting import is_plain
from fxfuse._compat.storage import shares_memory, storage_of
from fxfuse._compat.symbolic import is_expanded
from fxfuse.rewrite.facts import call_of, tensors_in, value_of, written_by
from fxfuse.rewrite.spelling import has_tag

_KEEP_LAYOUT = ("add", "sub", "mul", "setitem", "copy", "index_put", "zero", "fill", "requires_grad")


def keep_layouts(gm: fx.GraphModule) -> None:
    """`x.index_copy_(...)` would take the layout of `x.index_copy(...)`. A copy into `x` keeps its own."""
    graph = gm.graph
    given = {storage_of(x) for node in graph.find_nodes(op="placeholder") for x in _plain_results(node)}
    for node in [node for node in graph.nodes if _may_lose_layout(node)]:
        target, traced = node.args[0], value_of(node)
        if storage_of(traced) in given:  # it is copied back at the end
            continue
        users = list(node.users)
        with graph.inserting_before(node):
            clone = graph.call_method("clone", (target,))
        with graph.inserting_after(node):
            back = graph.call_method("copy_", (target, node))
        back.meta, node.meta["example_value"] = dict(node.meta), traced.clone()
        clone.meta = dict(node.meta)
        node.update_arg(0, clone)
        for user in users:
            user.replace_input_with(node, back)
        gm.recompile()


def _plain_results(node: fx.Node) -> list[Tensor]:
    return list(filter(is_plain, tensors_in(value_of(node))))


def _may_lose_layout(node: fx.Node) -> bool:
    traced = value_of(node)
    if not (isinstance(traced, Tensor) and node.args and value_of(node.args[0]) is traced):
        return False
    if not (is_plain(traced) and (call := call_of(node)) and call.inplace) or call.op in _KEEP_LAYOUT:
        return False
    unary = len(node.all_input_nodes) == 1 and has_tag(call.op, "pointwise") and call.op != "mvlgamma"
    return not (unary or has_tag(call.op + "_", "inplace_view") or traced.is_contiguous())


def writes_untraceably(gm: fx.GraphModule) -> bool:
    """A write through `unfold` would zero what the windows skip, and one through `expand` has no inverse.

    One through `detach` would give wrong gradients, and so would `as_strided_`.
    """
    windows: set[fx.Node] = set()
    for node in gm.graph.nodes:
        results, call = _plain_results(node), call_of(node)
        if windows and not windows.isdisjoint(written_by(node, call)):
            return True
        op = call.op if call else None
        detaches = op == "detach" or (op == "view" and any(isinstance(x, torch.dtype) for x in node.args))
        # A detached tensor has a gradient only after such a write.
        if (detaches or node.target == "as_strided_") and results and results[0].grad_fn:
            return True
        sources = [x for each in node.all_input_nodes if each in windows for x in _plain_results(each)]
        derived = any(shares_memory(a, b) for a in results for b in sources)
        if derived or op == "unfold" or any(map(is_expanded, results)):
            windows.add(node)
    return False
