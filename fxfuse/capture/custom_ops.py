"""A custom op may hold tensors that it is not given: its earlier operands and results, or the caller's.

Tracing takes it for a pure function. It would drop an unused call, and drop or delay writes to such tensors.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from fxfuse._compat.custom_ops import is_users, may_return_operand, never_dead
from fxfuse._compat.rewriting import is_plain
from fxfuse._compat.storage import storage_of
from fxfuse._compat.symbolic import is_expanded, to_size
from fxfuse.capture.overlap import may_overlap
from fxfuse.ir.sizes import Size
from fxfuse.ir.steps import leaves
from fxfuse.lower.write_back import FENCE, REMEMBER, WRITE_BACK
from fxfuse.rewrite.facts import call_of, value_of, written_by

# A kernel for one of these updates an argument in place as it is. A mark would make it copy the whole.
_PARTIAL = ("setitem", "index_put", "index_copy", "index_add", "index_fill", "scatter", "scatter_add")


def mark_writes(gm: fx.GraphModule) -> None:
    """Marks the last write to such a tensor before each custom op, and before the end."""
    graph = gm.graph
    if not any(is_users(node.target) for node in graph.nodes):
        return
    held = _Held(graph)
    pending: dict[fx.Node, fx.Node] = {}  # the last write to each tensor
    writes: list[tuple[fx.Node, fx.Node]] = []
    fenced: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if is_users(node.target):
            writes += pending.items()
            pending.clear()
        held.visit(node)
        for destination in filter(_can_be_marked, written_by(node)):
            if not (tensor := held.tensors.get(_storage(destination))):
                continue
            if held.twin_is_used_after(tensor, node):
                pending.pop(tensor, None)
                writes.append((tensor, node))
                fenced[node] = tensor
            elif tensor.op != "placeholder" or _replaces_whole(node, destination, tensor):
                pending[tensor] = node
    writes += [(tensor, write) for tensor, write in pending.items() if tensor.op != "placeholder"]
    places = {tensor: _after(held.since[tensor], REMEMBER, tensor) for tensor in dict(writes)}
    for write, tensor in fenced.items():
        _after(write, FENCE, tensor)
    for tensor, write in writes:  # which puts them before the fences
        _after(write, WRITE_BACK, places[tensor], tensor)
    if writes:
        gm.recompile()


class _Held:
    """The tensors that custom ops may hold, at some point of a walk over the graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self.tensors: dict[int, fx.Node] = {}  # one for each storage
        self.since: dict[fx.Node, fx.Node] = {}
        self.twins: dict[int, set[int]] = defaultdict(set)  # an op may have returned one as the other
        self.last_use = {
            _storage(each): node
            for node in graph.nodes
            for each in filter(_can_be_marked, node.all_input_nodes)
        }
        start = next(node for node in graph.nodes if node.op != "placeholder").prev
        for argument in filter(_can_be_marked, graph.find_nodes(op="placeholder")):
            self.add(argument, start)

    def add(self, tensor: fx.Node, since: fx.Node) -> None:
        self.since.setdefault(self.tensors.setdefault(_storage(tensor), tensor), since)

    def visit(self, node: fx.Node) -> None:
        call = node.all_input_nodes[0] if node.target is operator.getitem and node.all_input_nodes else node
        if not is_users(call.target):
            return
        operands = list(filter(_can_be_marked, call.all_input_nodes))
        for operand in operands:
            self.add(operand, call.prev)
        if not _can_be_marked(node):
            return
        self.add(node, node)
        for operand in operands if may_return_operand(call.target) else ():
            if _nbytes(operand) == _nbytes(node):
                self.twins[_storage(operand)].add(_storage(node))
                self.twins[_storage(node)].add(_storage(operand))

    def twin_is_used_after(self, tensor: fx.Node, node: fx.Node) -> bool:
        return any(self.last_use.get(twin, node) > node for twin in self.twins[_storage(tensor)])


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


def _nbytes(node: fx.Node) -> Size:
    return to_size(value_of(node).numel()) * value_of(node).itemsize


def _can_be_marked(node: fx.Node) -> bool:
    """The backward may need the old value of a tensor that has a gradient."""
    traced = value_of(node)
    return is_plain(traced) and not traced.requires_grad and not is_expanded(traced)


def _replaces_whole(write: fx.Node, destination: fx.Node, argument: fx.Node) -> bool:
    call = call_of(write)
    return _nbytes(destination) == _nbytes(argument) and not (call and call.op in _PARTIAL)


def _after(node: fx.Node, op: Any, *operands: fx.Node) -> fx.Node:
    with node.graph.inserting_after(node):
        mark = node.graph.call_function(op, operands)
    mark.meta["example_value"] = op(*map(value_of, operands))
    return mark
