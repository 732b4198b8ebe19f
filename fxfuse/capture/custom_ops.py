"""A custom op may hold tensors that it is not given: its earlier operands and results, or the caller's.

Tracing takes it for a pure function. It would drop an unused call, and drop or delay writes to such tensors.
"""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from fxfuse._compat.custom_ops import is_users, never_dead
from fxfuse._compat.rewriting import is_plain
from fxfuse._compat.storage import storage_of
from fxfuse._compat.symbolic import is_expanded, to_size
from fxfuse.capture.overlap import may_overlap
from fxfuse.ir.steps import leaves
from fxfuse.lower.write_back import REMEMBER, WRITE_BACK
from fxfuse.rewrite.facts import call_of, value_of, written_by

# A kernel for one of these updates an argument in place as it is. A mark would make it copy the whole.
_PARTIAL = ("setitem", "index_put", "index_copy", "index_add", "index_fill", "scatter", "scatter_add")


def mark_writes(gm: fx.GraphModule) -> None:
    """Marks the last write to such a tensor before each custom op, and before the end."""
    graph = gm.graph
    if not (calls := {node for node in graph.nodes if is_users(node.target)}):
        return
    held = {_storage(node): node for node in graph.find_nodes(op="placeholder") if _can_be_marked(node)}
    since = dict.fromkeys(held.values(), next(node for node in graph.nodes if node.op != "placeholder").prev)
    pending: dict[fx.Node, fx.Node] = {}  # the last write to each
    writes: list[tuple[fx.Node, fx.Node]] = []
    for node in graph.nodes:
        if node in calls:
            writes += pending.items()
            pending.clear()
            for operand in filter(_can_be_marked, node.all_input_nodes):
                since.setdefault(held.setdefault(_storage(operand), operand), node.prev)
        if (node in calls or (node.target is operator.getitem and node.args[0] in calls)) and _can_be_marked(
            node
        ):
            since.setdefault(held.setdefault(_storage(node), node), node)
        for destination in filter(_can_be_marked, written_by(node)):
            tensor = held.get(_storage(destination))
            if tensor and (tensor.op != "placeholder" or _replaces_whole(node, destination, tensor)):
                pending[tensor] = node
    writes += [(tensor, write) for tensor, write in pending.items() if tensor.op != "placeholder"]
    places = {tensor: _after(since[tensor], REMEMBER, tensor) for tensor in dict(writes)}
    for tensor, write in writes:
        _after(write, WRITE_BACK, places[tensor], tensor)
    if writes:
        gm.recompile()


def keeping_unused_calls(gm: fx.GraphModule) -> AbstractContextManager[None]:
    return never_dead({node.target for node in gm.graph.nodes if not node.users and is_users(node.target)})


def overwrites_its_operand(gm: fx.GraphModule) -> bool:
    """Whether a custom op writes to memory that it reads as another operand. Traced, it writes to a copy."""
    for node in (node for node in gm.graph.nodes if is_users(node.target)):
        written = list(dict.fromkeys(written_by(node)))
        read = [each for each in leaves((node.args, node.kwargs)) if isinstance(each, fx.Node)]
        for each in written:
            read.remove(each)
        pairs = may_overlap(list(map(value_of, written + read)), range(len(written)))
        if any(max(pair) >= len(written) for pair in pairs):
            return True
    return False


def _storage(node: fx.Node) -> int:
    return storage_of(value_of(node))


def _can_be_marked(node: fx.Node) -> bool:
    """The backward may need the old value of a tensor that has a gradient."""
    traced = value_of(node)
    return is_plain(traced) and not traced.requires_grad and not is_expanded(traced)


def _replaces_whole(write: fx.Node, destination: fx.Node, argument: fx.Node) -> bool:
    call = call_of(write)
    same_size = to_size(value_of(destination).numel()) == to_size(value_of(argument).numel())
    return same_size and not (call and call.op in _PARTIAL)


def _after(node: fx.Node, op: Any, *operands: fx.Node) -> fx.Node:
    with node.graph.inserting_after(node):
        mark = node.graph.call_function(op, operands)
    mark.meta["example_value"] = op(*map(value_of, operands))
    return mark
