"""A custom op may hold tensors that it is not given: its earlier operands and results, or the caller's.

Tracing takes it for a pure function. It would drop an unused call, and drop or delay writes to such tensors.
"""

import operator
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from fxfuse._compat import custom_ops as compat
from fxfuse._compat.aot import never_dead
from fxfuse._compat.custom_ops import called_op, is_users
from fxfuse._compat.rewriting import is_plain
from fxfuse._compat.storage import storage_of
from fxfuse.frontend.capture.overlap import may_overlap, storages_in
from fxfuse.frontend.nodes import all_nodes, value_of
from fxfuse.frontend.rewrite.canonicalize import written_by
from fxfuse.ir.sizes import Size
from fxfuse.ir.symbolic import is_expanded, to_size
from fxfuse.lower.nodes import nodes_in, producer
from fxfuse.lower.write_back import FENCE, REMEMBER, WRITE_BACK


def mark_writes(gm: fx.GraphModule) -> None:
    """Marks the last write to such a tensor before each custom op, and before the end."""
    graph = gm.graph
    if not any(is_users(node.target) for node in all_nodes(gm)):
        return
    reachable = _Reachable(graph)
    pending: dict[fx.Node, fx.Node] = {}  # the last write to each tensor
    writes: list[tuple[fx.Node, fx.Node]] = []
    fenced: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if _runs_custom_op(node):
            writes += pending.items()
            pending.clear()
        reachable.visit(node)
        for destination in filter(_can_be_marked, written_by(node)):
            if not (tensor := reachable.tensors.get(_storage(destination))):
                continue
            if reachable.twin_is_used_after(tensor, node):
                pending.pop(tensor, None)
                writes.append((tensor, node))
                fenced[node] = tensor
            else:
                pending[tensor] = node
    writes += [(tensor, write) for tensor, write in pending.items() if tensor.op != "placeholder"]
    places = {tensor: _after(reachable.since[tensor], REMEMBER, tensor) for tensor in dict(writes)}
    for write, tensor in fenced.items():
        _after(write, FENCE, tensor)
    for tensor, write in writes:  # which puts them before the fences
        _after(write, WRITE_BACK, places[tensor], tensor)
    if writes:
        gm.recompile()


class _Reachable:
    """The tensors that custom ops may hold, at some point of a walk over the graph."""

    def __init__(self, graph: fx.Graph) -> None:
        self.tensors: dict[int, fx.Node] = {}  # one for each storage
        self.since: dict[fx.Node, fx.Node] = {}
        self.twins: dict[int, set[int]] = defaultdict(set)  # an op may have returned one as the other
        self.last_use: dict[int, fx.Node] = {}
        for node in graph.nodes:
            self.last_use |= {_storage(each): node for each in node.all_input_nodes if _can_be_marked(each)}
        start = next(node for node in graph.nodes if node.op != "placeholder").prev
        for argument in filter(_can_be_marked, graph.find_nodes(op="placeholder")):
            self.add(argument, start)

    def add(self, tensor: fx.Node, since: fx.Node) -> None:
        self.since.setdefault(self.tensors.setdefault(_storage(tensor), tensor), since)

    def visit(self, node: fx.Node) -> None:
        call = producer(node) if node.all_input_nodes else node
        if not _runs_custom_op(call):
            return
        operands = list(filter(_can_be_marked, call.all_input_nodes))
        for operand in operands:
            self.add(operand, call.prev)
        if not _can_be_marked(node):
            return
        self.add(node, node)
        for operand in operands if is_users(call.target) and compat.may_return_operand(call.target) else ():
            if _nbytes(operand) == _nbytes(node):
                self.twins[_storage(operand)].add(_storage(node))
                self.twins[_storage(node)].add(_storage(operand))

    def twin_is_used_after(self, tensor: fx.Node, node: fx.Node) -> bool:
        return any(self.last_use.get(twin, node) > node for twin in self.twins[_storage(tensor)])


def keeping_unused_calls(gm: fx.GraphModule) -> AbstractContextManager[None]:
    unused = {called_op(node) for node in gm.graph.nodes if not node.users and is_users(node.target)}
    return never_dead(lambda node: called_op(node) in unused)


def overwrites_its_operand(gm: fx.GraphModule) -> bool:
    """Whether a custom op or a Triton kernel writes to memory that it also takes as another operand.

    Traced, it writes to a copy.
    """
    return any(_op_overwrites_operand(node) or _kernel_overwrites_operand(node) for node in all_nodes(gm))


def _op_overwrites_operand(node: fx.Node) -> bool:
    if not is_users(node.target):
        return False
    written = list(dict.fromkeys(written_by(node)))
    read = nodes_in((node.args, node.kwargs))
    for each in written:
        read.remove(each)
    pairs = may_overlap(written + read, range(len(written)))
    return any(max(pair) >= len(written) for pair in pairs)


def _kernel_overwrites_operand(node: fx.Node) -> bool:
    if node.target is not compat.TRITON_LAUNCH:
        return False
    operands = nodes_in((node.args, node.kwargs))
    pairs = may_overlap(operands, range(len(operands)))
    overlapping = {operands[at] for pair in pairs for at in pair}
    return bool(overlapping) and not overlapping.isdisjoint(compat.written_by_kernel(node))


def hides_a_write(gm: fx.GraphModule) -> bool:
    """Whether a custom op may hold a tensor whose write no mark can make real."""
    calls = [node for node in all_nodes(gm) if is_users(node.target)]
    return bool(calls) and (_writes_in_a_subgraph(gm, calls) or _writes_a_gradient_to_an_argument(gm.graph))


def _writes_in_a_subgraph(gm: fx.GraphModule, calls: list[fx.Node]) -> bool:
    reachable = [gm.graph.find_nodes(op="placeholder"), calls, [call.all_input_nodes for call in calls]]
    inner = (node for node in all_nodes(gm) if node.graph is not gm.graph and not is_users(node.target))
    return not storages_in(reachable).isdisjoint(storages_in(list(map(written_by, inner))))


def _writes_a_gradient_to_an_argument(graph: fx.Graph) -> bool:
    """Before a custom op. AOTAutograd traces such a write on a clone, and copies it back after the graph."""
    arguments = graph.find_nodes(op="placeholder")
    tracked = storages_in([node for node in arguments if getattr(value_of(node), "grad_fn", None)])
    is_written = False
    for node in graph.nodes:
        if is_written and _runs_custom_op(node):
            return True
        is_written |= not tracked.isdisjoint(storages_in(written_by(node)))
    return False


def _runs_custom_op(node: fx.Node) -> bool:
    """Itself, or in one of its subgraphs."""
    names = (str(each.target) for each in node.all_input_nodes if each.op == "get_attr")
    attributes = (operator.attrgetter(name)(node.graph.owning_module) for name in names)
    inner = (each for body in attributes if isinstance(body, fx.GraphModule) for each in all_nodes(body))
    return any(is_users(each.target) for each in (node, *inner))


def _storage(node: fx.Node) -> int:
    return storage_of(value_of(node))


def _nbytes(node: fx.Node) -> Size:
    return to_size(value_of(node).numel()) * value_of(node).itemsize


def _can_be_marked(node: fx.Node) -> bool:
    traced = value_of(node)
    return is_plain(traced) and not is_expanded(traced)


def _after(node: fx.Node, op: Any, *operands: fx.Node) -> fx.Node:
    with node.graph.inserting_after(node):
        mark = node.graph.call_function(op, operands)
    mark.meta["example_value"] = op(*map(value_of, operands))
    return mark
