"""Memory that others can reach between a forward and its backward: arguments, results, custom ops' tensors.

Its owner may refill it, so the backward reads it only if eager's does. Its owner may still be reading it,
on another stream and with no reference, so the backward never overwrites it.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import aten as schemas
from fxfuse._compat import joint
from fxfuse._compat.autograd_nodes import Tangents, saved_tensors, tangents_behind
from fxfuse._compat.storage import storage_of, view_base
from fxfuse.frontend.capture.overlap import parts_in, storages_in
from fxfuse.frontend.nodes import value_of
from fxfuse.ir import symbolic
from fxfuse.ir.steps import leaves
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.dropout import PHILOX_KEY
from fxfuse.lower.graph import PRIVATE
from fxfuse.lower.nodes import has_plain_layout, is_view, nodes_in, tensors_of
from fxfuse.lower.table import LOWERINGS

Footprint = str  # the elements of a storage that a tensor covers
Footprints = dict[Hashable, set[Footprint]]  # for each block of memory
Positions = tuple[int, ...]


@dataclass(frozen=True)
class Unread:
    """The positions of the arguments and results of Dynamo's graph that eager's backward doesn't read."""

    arguments: Positions = ()
    results: Positions = ()
    # Arguments and results of which it reads only these footprints.
    but_for: tuple[tuple[Positions, Positions, tuple[Footprint, ...]], ...] = ()


AS_TRACED = Unread()  # for a graph that no rule has changed


class BeforeRules:
    """What Dynamo traced. A rule that drops a copy, as in `x * 1`, changes what the backward reads."""

    def __init__(self, graph: fx.Graph) -> None:
        traced = lambda nodes: list(map(value_of, nodes))
        self.values = traced(graph.nodes)
        self.arguments = traced(graph.find_nodes(op="placeholder"))
        self.results = traced(leaves(graph.output_node().args))
        # Dynamo's stand-ins don't show what a subgraph saves.
        regions = [node for node in graph.nodes if joint.has_subgraphs(node.target)]
        self.unknown = traced(each for node in regions for each in (node, *node.all_input_nodes))

    def unread(self) -> Unread:
        # A view saves nothing, and may refuse to give its `grad_fn` once its base has been written to.
        bases = (view_base(x) for x in leaves(self.values) if isinstance(x, Tensor))
        differentiable = [x for x in bases if x.grad_fn]
        if not differentiable:
            return AS_TRACED
        read: Footprints = {}
        for part in parts_in([list(saved_tensors(differentiable)), self.unknown]):
            read.setdefault(storage_of(part), set()).add(_footprint(part))
        footprints_of = lambda x: set().union(*(read.get(storage, ()) for storage in storages_in(x)))
        positions = lambda values: tuple(at for at, x in enumerate(values) if not footprints_of(x))
        places: list[tuple[Positions, Positions, Any]]
        places = [((at,), (), x) for at, x in enumerate(self.arguments)]
        places += [((), (at,), x) for at, x in enumerate(self.results)]
        partly = tuple(
            (arguments, results, tuple(sorted(footprints)))
            for arguments, results, x in places
            if (footprints := footprints_of(x)) and not _footprints(x) <= footprints
        )
        return Unread(positions(self.arguments), positions(self.results), partly)


def _footprints(tree: Any) -> set[Footprint]:
    return set(map(_footprint, parts_in(tree)))


def _footprint(tensor: Tensor) -> Footprint:
    """The same for a tensor that is permuted, reshaped or expanded."""
    in_bytes = lambda count: symbolic.expression(count) * tensor.dtype.itemsize
    runs = [(tensor.dtype.itemsize, 1)]  # lengths and strides, fastest first
    for dim in reversed(symbolic.slowest_first(tensor)):
        size, stride = symbolic.expression(tensor.shape[dim]), in_bytes(tensor.stride(dim))
        length, step = runs[-1]
        if stride == length * step:
            runs[-1] = length * size, step
        elif size != 1 and stride != 0:
            runs.append((size, stride))
    return f"{runs} from {in_bytes(tensor.storage_offset())}"


class _Blocks:
    """Names the memory of each node in a way that outlasts decomposition and partitioning.

    Arguments that shared a storage while tracing may not on the next call, so each goes by its own name.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.blocks: dict[fx.Node, set[Hashable]] = {}
        storages: dict[fx.Node, set[int]] = {}
        for node in graph.nodes:
            storages[node] = own = storages_in(node.meta.get("val"))
            viewed = [each for each in node.all_input_nodes if storages[each] == own]
            if own and viewed:
                self.blocks[node] = self.blocks[viewed[0]]
            else:
                self.blocks[node] = {node.name} if node.op == "placeholder" else set(own)

    def of(self, nodes: Iterable[Any]) -> set[Hashable]:
        return {block for node in nodes if isinstance(node, fx.Node) for block in self.blocks[node]}

    def footprints(self, nodes: Iterable[fx.Node]) -> Footprints:
        found: Footprints = {}
        for node in set(nodes):
            for block in self.blocks[node]:
                found.setdefault(block, set()).update(_footprints(node.meta["val"]))
        return found


def _is_reader(node: fx.Node) -> bool:
    passes_on = is_view(node) or node.target is operator.getitem or node.op == "output"
    return not (passes_on or schemas.reads_only_sizes(node.target))


def _tangents_served(graph: fx.Graph) -> dict[fx.Node, Tangents]:
    """For each node, the outputs' gradients of which any one makes the backward need its value."""
    served: dict[fx.Node, Tangents] = {}
    for node in graph.nodes:
        served[node] = tangents_behind(node, served)
    for node in reversed(graph.nodes):
        users = (
            user for user in node.users if user.op != "output" and not schemas.reads_only_sizes(user.target)
        )
        served[node] = served[node] or frozenset().union(*map(served.__getitem__, users))
    return served


@dataclass(frozen=True)
class Reads:
    """Of each block that eager's backward uses: which elements, and for which outputs' gradients."""

    footprints: Footprints
    tangents: dict[Hashable, set[str]]


def read_by_backward(graph: fx.Graph, unread: Unread) -> Reads:
    """From a joint graph in which no op has been decomposed."""
    memory, served = _Blocks(graph), _tangents_served(graph)
    steps = [node for node in graph.nodes if joint.is_in_backward(node) or joint.must_recompute(node)]
    read = memory.footprints(each for node in filter(_is_reader, steps) for each in node.all_input_nodes)
    tangents: dict[Hashable, set[str]] = defaultdict(set)
    for node in filter(_is_reader, steps):
        for block in memory.of(node.all_input_nodes):
            tangents[block] |= served[node]
    only_after_rules = memory.of(joint.nodes_at(graph, unread.arguments, unread.results))
    for arguments, results, footprints in unread.but_for:
        blocks = memory.of(joint.nodes_at(graph, arguments, results))
        only_after_rules |= {block for block in blocks if not read.get(block, set()).issubset(footprints)}
    kept = {block: footprints for block, footprints in read.items() if block not in only_after_rules}
    return Reads(kept | memory.footprints(joint.written_in_backward(graph)), tangents)


@dataclass(frozen=True)
class Limits:
    """What keeps a backward from reading more than eager's."""

    only_as_copies: frozenset[fx.Node] = frozenset()  # eager's backward reads none of their memory
    only_in_forward: frozenset[fx.Node] = frozenset()  # these read another slice, or for another output
    partly_read: frozenset[fx.Node] = frozenset()  # the tensors that they read, and their views


def off_limits(graph: fx.Graph, returned: int, reads: Reads) -> Limits:
    """The first `returned` outputs are the forward's."""
    memory, served, read = _Blocks(graph), _tangents_served(graph), reads.footprints
    exposed = memory.of(_exposed(graph, returned))

    def is_read(node: fx.Node, block: Hashable) -> bool:
        if _footprints(node.meta["val"]) <= read[block]:
            return True
        stays_inside = is_view(node) and "as_strided" not in str(node.target)
        return stays_inside and is_read(node.all_input_nodes[0], block)

    def within(blocks: set[Hashable]) -> frozenset[fx.Node]:
        return frozenset(node for node in graph.nodes if tensors_of(node) and blocks & memory.blocks[node])

    strays = [
        (node, block)
        for node in filter(_is_reader, graph.nodes)
        for operand in node.all_input_nodes
        for block in memory.blocks[operand]
        if block in exposed and block in read
        if not (is_read(operand, block) and served[node] <= reads.tangents[block])
    ]
    return Limits(
        only_as_copies=within(exposed - read.keys()),
        only_in_forward=frozenset(node for node, _ in strays),
        partly_read=within({block for _, block in strays}),
    )


def _exposed(graph: fx.Graph, returned: int) -> list[Any]:
    def is_foreign(node: fx.Node) -> bool:
        known = schemas.is_trusted(node.target) or node.target in LOWERINGS or node.target is operator.getitem
        return node.op == "call_function" and not known and not joint.is_in_backward(node)

    given = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    passed = [each for node in graph.nodes if is_foreign(node) for each in (node, *node.all_input_nodes)]
    return [*given, *passed, *leaves(graph.output_node().args)[:returned]]


def hand_over(forward: fx.Graph, backward: fx.Graph, returned: int, copied: Collection[str]) -> None:
    """Save a copy of each node that is named, and mark the saved values that only the backward can reach."""
    memory, outputs = _Blocks(forward), leaves(forward.output_node().args)
    exposed = memory.of(_exposed(forward, returned))
    saved = nodes_in(outputs[returned:])
    # A dropout's key that was saved itself would have to be stored before any kernel could use it.
    copies = {node: _copy(node) for node in saved if node.name in copied or node.target is PHILOX_KEY}
    forward.output_node().args = ((*outputs[:returned], *(copies.get(x, x) for x in outputs[returned:])),)
    private = {node.name for node in saved if node in copies or exposed.isdisjoint(memory.of([node]))}
    for node in backward.find_nodes(op="placeholder"):
        node.meta[PRIVATE] = node.name in private


def _copy(node: fx.Node) -> fx.Node:
    """With the same strides, which the backward's views are written for."""
    graph, (traced,) = node.graph, tensors_of(node)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node):
        copy = graph.call_function(torch.ops.aten.clone.default, (node,))
    is_plain = has_plain_layout(traced)
    value = traced.new_empty_strided(traced.shape, traced.stride()) if is_plain else traced.clone()
    copy.meta = joint.meta_for_saved_copy(node) | {"val": value, GENERATED: True}
    return copy
