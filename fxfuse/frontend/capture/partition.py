"""Chooses what the forward saves for the backward, as the minimum cut of memory traffic.

Saving a value costs a read, and a write unless it is in memory anyway. Recomputing one is nearly free,
and is allowed only where it fuses, or where the user checkpointed. An argument or a result that eager's
backward doesn't read can be saved only as a copy, which costs as much as a computed value of its size.
"""

import functools
import math
import operator
from collections.abc import Collection

import networkx
import torch
from torch import fx

from fxfuse._compat import aten as schemas
from fxfuse._compat import joint
from fxfuse.frontend.capture.exposure import Limits
from fxfuse.ir import symbolic
from fxfuse.ir.hardware import DEFAULT_HARDWARE, Hardware
from fxfuse.ir.sizes import span
from fxfuse.ir.steps import reachable
from fxfuse.ir.traffic import MINOR
from fxfuse.lower.nodes import base_of, has_plain_layout, is_view, producer, tensors_of, users_of
from fxfuse.lower.table import LOWERINGS

# Costs are whole numbers, for an exact cut. Those that aren't the hardware's are judgement.
ACCESS = 100  # for each byte that is read or written
KEPT = 20  # for each byte in memory until the backward; it breaks ties toward less memory
NORMALIZING = 8  # ops: more than a softmax or a norm takes for each element, given its row's statistics
UNWANTED = 1 << 80  # saving what the user checkpointed
UNSAVABLE = 1 << 100
LONG_ROW = 1 << 15  # elements: as many as a GPU's registers can hold
GROWTH, LARGE = 16, 1 << 20  # a value so many times its sources, and of so many bytes, is written again


def choose_saved(
    graph: fx.Graph,
    forward: set[fx.Node],
    backward: set[fx.Node],
    eager: Collection[fx.Node],
    limits: Limits,
    hardware: Hardware = DEFAULT_HARDWARE,
) -> list[fx.Node]:
    """The outputs need the `forward` nodes. The `backward` ones are gradients, or need one."""
    cut = _Cut(graph, forward, backward, eager, limits, op_cost=round(hardware.op_bytes * ACCESS))
    saved, recomputed = cut.solve()
    # A value that an eager call reads is saved, but a kernel may still do better to recompute it.
    in_backward = recomputed | cut.late
    for node in [node for node in graph.nodes if node in cut.read_by_eager and node in recomputed]:
        _give_twin(node, in_backward, eager)
    return [node for node in graph.nodes if node in saved or node in cut.read_by_eager]


def _give_twin(node: fx.Node, in_backward: Collection[fx.Node], eager: Collection[fx.Node]) -> None:
    with node.graph.inserting_after(node):
        twin = node.graph.node_copy(node)
    for user in [user for user in node.users if user in in_backward and user not in eager]:
        readers = [user] if not is_view(user) else list(users_of(user))
        if not any(reader in eager or reader.op == "output" for reader in readers):
            user.replace_input_with(node, twin)


def _view_sizes(node: fx.Node) -> list[fx.Node]:
    """The symbolic sizes that it takes to make a view from its base."""
    return [*node.all_input_nodes[1:], *_view_sizes(node.all_input_nodes[0])] if is_view(node) else []


def _elements(node: fx.Node) -> int:
    return sum(math.prod(map(symbolic.hint, x.shape)) for x in tensors_of(node))


def _nbytes(node: fx.Node) -> int:
    return sum(math.prod(map(symbolic.hint, x.shape)) * x.dtype.itemsize for x in tensors_of(node))


def can_copy(node: fx.Node) -> bool:
    """A copy keeps its source's strides, and so its gaps, but not its place in a storage."""
    return all(map(has_plain_layout, tensors_of(node))) and not _is_addressed_directly(node)


def _copying_cost(node: fx.Node) -> int:
    if not can_copy(node):
        return UNWANTED
    (traced,) = tensors_of(node)
    sizes, strides = (list(map(symbolic.hint, each)) for each in (traced.shape, traced.stride()))
    # A tie goes to a computed value.
    return _nbytes(node) * 2 * ACCESS + span(sizes, strides) * traced.dtype.itemsize * KEPT + 1


def _is_addressed_directly(node: fx.Node) -> bool:
    directly = any("as_strided" in schemas.name_of(user.target) for user in node.users)
    return directly or any(map(_is_addressed_directly, filter(is_view, node.users)))


def _is_checkpointed(node: fx.Node) -> bool:
    return joint.must_recompute(node) and bool(tensors_of(node))


class _Cut:
    def __init__(
        self,
        graph: fx.Graph,
        forward: set[fx.Node],
        backward: set[fx.Node],
        eager: Collection[fx.Node],
        limits: Limits,
        op_cost: int,  # of recomputing one element with one op
    ) -> None:
        self.graph, self.forward, self.eager, self.limits = graph, forward, eager, limits
        self.op_cost = op_cost
        self.late: set[fx.Node] = set()  # these can only run in the backward
        self.depth: dict[fx.Node, int] = {}  # eager calls on the longest path to each node
        for node in graph.nodes:
            sources = node.all_input_nodes
            opaque = node in eager and bool(tensors_of(node))
            self.depth[node] = max((self.depth[each] for each in sources), default=0) + opaque
            movable = node not in limits.only_in_forward
            tied = node in backward or (opaque and movable) or not self.late.isdisjoint(sources)
            if tied and node not in forward and node.op != "output":
                self.late.add(node)
        writes = [node for node in forward if schemas.is_mutable(node.target)]
        self.overwritten = schemas.written_placeholders(graph) | {node.args[0] for node in writes}
        wanted = [each for node in graph.nodes if node in self.late for each in node.all_input_nodes]
        wanted += [node for node in graph.nodes if node in backward]
        self.needed = [n for n in dict.fromkeys(wanted) if n not in self.late and n.op != "output"]
        late_calls = [node for node in self.late if node in eager and tensors_of(node)]
        operands = (base_of(each) for call in late_calls for each in call.all_input_nodes)
        savable = (n for n in operands if n in forward and self.can_save(n) and not _is_checkpointed(n))
        self.read_by_eager = set(savable) - self.made_from_little()
        self.inside_checkpoints = self.find_inside_checkpoints()
        self.shared_widely = self.find_shared_widely()
        self.before_reductions = self.find_before_reductions()

    def made_from_little(self) -> set[fx.Node]:
        """Large values, such as attention's mask, that are better written again than saved."""
        sources: dict[fx.Node, int] = {}
        for node in self.graph.nodes:
            fused = node in self.forward and self.is_cheap(node)
            sources[node] = sum(map(sources.__getitem__, node.all_input_nodes)) if fused else _nbytes(node)
        return {node for node in self.forward if _nbytes(node) >= max(sources[node] * GROWTH, LARGE)}

    def is_fused(self, node: fx.Node) -> bool:
        source = producer(node)
        return source.op == "call_function" and source not in self.eager

    def can_save(self, node: fx.Node) -> bool:
        traced = node.meta.get("val")
        is_value = not isinstance(traced, list | tuple) and node.op != "get_attr"
        return is_value and node not in self.overwritten and (joint.must_save(node) or not is_view(node))

    def find_inside_checkpoints(self) -> set[fx.Node]:
        """Values that never leave a checkpoint, and what the backward makes of them, which has no mark."""
        found: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node in self.forward:
                users = (user for user in node.users if user in self.forward and tensors_of(user))
                is_inside = _is_checkpointed(node) and all(map(joint.must_recompute, users))
            else:
                is_inside = bool(tensors_of(node)) and not found.isdisjoint(node.all_input_nodes)
            if is_inside:
                found.add(node)
        return found

    def find_shared_widely(self) -> set[fx.Node]:
        """Values that the forward stores, as a residual sum is: recomputing each would reach ever further.

        One that is no smaller than all that it is made from, such as an activation, is not among them.
        """
        found: set[fx.Node] = set()
        size = functools.cache(_nbytes)
        sources: dict[fx.Node, set[fx.Node]] = {}  # the large values in memory that each is computed from
        for node in self.graph.nodes:
            sources[node] = {node}
            is_one_result = node.target is operator.getitem and not is_view(node)
            if node in self.forward and self.is_cheap(node) and not is_one_result:
                behind = (source for each in node.all_input_nodes for source in sources[each])
                large = {source for source in behind if size(source) * MINOR > size(node)}
                if sum(map(size, large)) > size(node) and not is_view(node) and self.spans_a_call(node):
                    found.add(node)
                else:
                    sources[node] = large
        return found

    def find_before_reductions(self) -> set[fx.Node]:
        """What can be saved only as a copy, and the values that a kernel makes of it before any reduction."""
        found = set(self.limits.only_as_copies)
        after: set[fx.Node] = set()
        for node in self.graph.nodes:
            if node in self.forward and self.is_fused(node):
                if not (self.is_cheap(node) and after.isdisjoint(node.all_input_nodes)):
                    after.add(node)
                elif not found.isdisjoint(node.all_input_nodes):
                    found.add(node)
        return found

    def spans_a_call(self, node: fx.Node) -> bool:
        """Whether kernels on both sides of an eager call use it."""
        users = [user for user in users_of(node) if user in self.forward]
        beyond_a_call = (self.depth[user] > self.depth[node] for user in users if user not in self.eager)
        return len(users) > 1 and any(beyond_a_call)

    def can_recompute(self, node: fx.Node) -> bool:
        if node.op != "call_function" or joint.must_save(node):
            return node.op == "get_attr"
        if not tensors_of(node) or node in self.limits.only_in_forward:
            return False
        if is_view(node) or joint.must_recompute(node) or node not in self.forward:
            return True
        if node.target is operator.getitem:
            return joint.must_recompute(node.all_input_nodes[0])
        return self.is_cheap(node) and node not in self.shared_widely

    def is_cheap(self, node: fx.Node) -> bool:
        cheap = node.target not in LOWERINGS or LOWERINGS[node.target].recomputable
        return cheap and self.is_fused(node) and not schemas.is_mutable(node.target)

    def feeds_a_reduction(self, node: fx.Node) -> bool:
        fused_users = lambda x: (user for user in users_of(x) if user in self.forward and self.is_fused(user))
        return not all(map(self.is_cheap, reachable(fused_users(node), fused_users)))

    def is_mask_of_what_is_kept(self, node: fx.Node) -> bool:
        """It would spare the backward a little traffic, and add to every step's peak."""
        is_mask = node not in self.forward and [x.dtype for x in tensors_of(node)] == [torch.bool]
        return is_mask and {*map(base_of, node.all_input_nodes)} <= self.read_by_eager

    def spares_a_pass(self, node: fx.Node) -> bool:
        """A long row's statistic, such as a softmax's sum, is too small to undo a checkpoint's saving."""
        is_reduction = self.is_fused(node) and not self.is_cheap(node) and joint.may_save(node)
        return is_reduction and any(_elements(node) * LONG_ROW <= _elements(x) for x in node.all_input_nodes)

    def saving_cost(self, node: fx.Node) -> int:
        if not self.can_save(node):
            return UNSAVABLE
        if (_is_checkpointed(node) or node in self.inside_checkpoints) and not self.spares_a_pass(node):
            return UNWANTED + _nbytes(node)
        if self.is_mask_of_what_is_kept(node):
            return UNWANTED
        # To store what a reduction makes of a long row, the row would have to be read a second time.
        is_first_pass = node in self.before_reductions and self.feeds_a_reduction(node)
        discount = _elements(node) * NORMALIZING * self.op_cost * is_first_pass
        if node in self.limits.only_as_copies:
            return _copying_cost(node) - discount
        users = [user for user in users_of(node) if user in self.forward or user.op == "output"]
        is_returned = any(user.op == "output" for user in users)
        kept = node.op == "placeholder" or node in self.read_by_eager or is_returned
        meets_eager = not self.is_fused(node) or any(user in self.eager for user in users)
        stored = kept or meets_eager or node in self.shared_widely
        return _nbytes(node) * (ACCESS * (2 - stored) + KEPT * (not kept)) - (0 if stored else discount)

    def recomputing_cost(self, node: fx.Node) -> int:
        if not self.can_recompute(node):
            return UNSAVABLE * 2
        if is_view(node) or node not in self.forward or not tensors_of(node):
            return 0
        if node in self.eager:
            return _nbytes(node) * 2 * ACCESS
        if _is_checkpointed(node) and self.spares_a_pass(node):
            return max(map(_elements, node.all_input_nodes)) * ACCESS
        return _nbytes(node) // tensors_of(node)[0].dtype.itemsize * self.op_cost

    def solve(self) -> tuple[set[fx.Node], set[fx.Node]]:
        """The nodes to save, and those to run again."""
        # Each node is an edge from its operands, which have this number, to its result, which has the next.
        number = {node: 2 * position for position, node in enumerate(self.graph.nodes)}
        source, sink = -1, -2
        network = networkx.DiGraph()
        network.add_nodes_from([source, sink])
        wanted: list[fx.Node] = []
        for node in self.needed:
            readers = [user for user in node.users if user in self.late]
            only_by_eager = readers and all(reader in self.eager for reader in readers)
            at_hand = only_by_eager and base_of(node) in self.read_by_eager
            wanted += _view_sizes(node) if at_hand else [node]
        network.add_edges_from((number[node] + 1, sink) for node in wanted)
        operands = lambda node: node.all_input_nodes if self.can_recompute(node) else ()
        seen = list(reachable([*self.needed, *wanted], operands))
        for node in seen:
            network.add_edge(number[node], number[node] + 1, capacity=self.saving_cost(node))
            network.add_edge(source, number[node], capacity=self.recomputing_cost(node))
            network.add_edges_from((number[operand] + 1, number[node]) for operand in operands(node))
        _, (early, _) = networkx.minimum_cut(network, source, sink, flow_func=networkx.flow.boykov_kolmogorov)
        saved = {node for node in seen if number[node] in early and number[node] + 1 not in early}
        return saved, {node for node in seen if number[node] not in early}
