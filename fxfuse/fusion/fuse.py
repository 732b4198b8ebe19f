"""Fusion: merge kernels that cover the same elements, recompute what is cheaper than storing, repeat.

Kernels merge unless `merged` gives a reason against it, or that `costs_memory`. A value is recomputed if
that `pays`, by the hardware's estimates. A user's policy may overrule `costs_memory` and `pays`.
"""

import functools
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from fxfuse.fusion.dependencies import DependencyGraph, Node
from fxfuse.fusion.forms import oversized
from fxfuse.fusion.inline import Sources, cut, inlined
from fxfuse.fusion.materialize import ways_to_detach
from fxfuse.fusion.merge import merged
from fxfuse.fusion.policy import Arbiter
from fxfuse.fusion.unroll import as_unrolled
from fxfuse.ir.backend import Backend
from fxfuse.ir.buffers import MOST_PIECES, Buffer, Value, memory_of
from fxfuse.ir.decisions import Policy
from fxfuse.ir.hardware import Hardware
from fxfuse.ir.index import is_strided
from fxfuse.ir.steps import Call, Graph, Kernel, Store
from fxfuse.ir.traffic import traffic

# These are judgement, and none has been timed.
SIBLINGS = 4  # recent readers of a buffer that a kernel tries to join
MOST_PRODUCERS = 2 * MOST_PIECES  # writers of a buffer that a kernel tries to join
ROUNDS = 6  # each needs the one before to have changed something; real models settle in three
KEPT_FOR_EACH_SAVED = 3  # bytes that a merge may keep in memory for longer, for each byte of traffic saved
KEPT_FREELY = 1 << 16  # bytes too few to matter
DOUBT = 0.03  # a launch is certain to cost host time, so estimates must differ by this much to keep one
COSTS_MEMORY = "its operands would stay in memory across eager calls, for little gain"
Replacements = dict[Node, list[Kernel]]


def fuse(
    graph: Graph,
    backend: Backend,
    regroup: bool = True,
    policy: Policy | None = None,
    walls: Sequence[int] = (),
) -> Graph:
    """No kernel gets ops from both sides of a wall. Those are the positions of the ops that follow them."""
    fuser = _Fuser(graph, backend.hardware, regroup, policy, walls)
    fuser.dependencies.drop_unused()
    # A copy for the backward keeps its launch, so a cast that had joined it would not be worth recomputing.
    copies = set(filter(fuser.copies_an_argument, fuser.kernels())) if graph.name == "forward" else set()
    fuser.merge_all(besides=copies)
    for turn in range(ROUNDS):
        if not (fuser.recompute_all() | fuser.cut_all() or (copies and turn == 0)):
            break
        fuser.merge_all()
    fuser.dependencies.drop_unused()
    live = fuser.dependencies.nodes
    apart = [
        (max(first.kernel.origins), max(second.kernel.origins), reason)
        for (first, second), reason in fuser.refused.items()
        if first in live and second in live and not set(first.step.writes).isdisjoint(second.step.reads)
    ]
    steps = tuple(node.step for node in fuser.dependencies.in_order())
    decisions = (*graph.decisions, *fuser.arbiter.decisions)
    return replace(graph, steps=steps, apart=graph.apart + tuple(apart), decisions=decisions)


class _Fuser:
    def __init__(
        self, graph: Graph, hardware: Hardware, regroup: bool, policy: Policy | None, walls: Sequence[int]
    ) -> None:
        self.walls = walls
        self.dependencies, self.hardware, self.regroup = DependencyGraph(graph), hardware, regroup
        self.refused: dict[tuple[Node, Node], str] = {}
        self.weighed: set[tuple[object, ...]] = set()
        self.kernel_seconds = functools.cache(lambda kernel: hardware.seconds(as_unrolled(kernel)))
        self.arbiter = Arbiter(policy, graph.name, self.kernel_seconds)

    def kernels(self) -> Iterator[Node]:
        """Those that are replaced meanwhile are left out."""
        in_order = (node for node in self.dependencies.in_order() if isinstance(node.step, Kernel))
        return (node for node in in_order if node in self.dependencies.nodes)

    def live(self, node: Node | None) -> Node | None:
        while node is not None and node not in self.dependencies.nodes:
            node = node.replacement
        return node

    def copies_an_argument(self, node: Node) -> bool:
        is_argument = lambda value: value.op == "load" and not self.dependencies.writers[value.attr]
        returned = all(buffer in self.dependencies.outputs for buffer in node.kernel.writes)
        return returned and all(is_argument(store.value) for store in node.kernel.stores)

    def are_walled_off(self, *nodes: Node) -> bool:
        stretch = lambda node: bisect_right(self.walls, max(node.kernel.origins).position)
        return bool(self.walls) and len(set(map(stretch, nodes))) > 1

    def merge_all(self, besides: Collection[Node] = ()) -> None:
        recent: dict[Value, deque[Node]] = defaultdict(lambda: deque(maxlen=SIBLINGS))
        for node in (each for each in self.kernels() if each not in besides):
            reads = node.step.reads
            writers = (self.dependencies.writers[value] for value in reads)
            producers = [writer for each in writers for writer in islice(each, MOST_PRODUCERS)]
            siblings = [reader for value in reads for reader in reversed(recent[value])]
            # The latest producer may stand between this kernel and the others, so it goes first.
            for candidate in sorted(producers, key=lambda each: -each.position) + siblings:
                own, other = self.live(node), self.live(candidate)
                if own and other and own is not other and isinstance(other.step, Kernel):
                    self.merge(*sorted((other, own), key=lambda each: each.position))
            if own := self.live(node):
                for value in reads:
                    others = [each for each in map(self.live, recent[value]) if each and each is not own]
                    recent[value] = deque([*others, own], maxlen=SIBLINGS)

    def merge(self, first: Node, second: Node) -> None:
        if (first, second) in self.refused:
            return
        if self.are_walled_off(first, second):
            self.refused[first, second] = "fusing them would raise the peak of memory"
            return
        hoisted = self.dependencies.between(first, second)
        if hoisted is None:
            self.refused[first, second] = "another step must run between them"
            return
        result = self.try_merge(first, second, second.kernel)
        if isinstance(result, Kernel):
            costly = self.costs_memory(first, second, result, hoisted)
            if not self.arbiter.allows("merge", [first.kernel, second.kernel], [result], not costly):
                result = COSTS_MEMORY if costly else "the policy refused"
        if isinstance(result, str):
            self.refused[first, second] = result
        else:
            self.dependencies.hoist(hoisted, first)
            self.dependencies.replace([first, second], [result])

    def costs_memory(self, first: Node, second: Node, both: Kernel, hoisted: list[Node]) -> bool:
        """The first must now wait for the calls that the second needs. A loss summed in chunks must not."""
        own, later = self.dependencies.waits_for(first), [*self.dependencies.waits_for(second), *hoisted]
        calls = lambda nodes: [node.position for node in nodes if isinstance(node.step, Call)]
        if max(calls(later), default=-1) <= max(calls(own), default=-1):
            return False

        readers = self.dependencies.readers

        def ends_here(value: Value) -> bool:
            is_temporary = bool(self.dependencies.writers[value]) and not self.dependencies.is_pinned(value)
            return is_temporary and all(r.position <= first.position for r in readers[value])

        kept = memory_of(filter(ends_here, first.step.reads)) - memory_of(first.step.writes)
        saved = traffic(first.kernel) + traffic(second.kernel) - traffic(both)
        return kept > KEPT_FOR_EACH_SAVED * saved + KEPT_FREELY

    def try_merge(self, first: Node, second: Node, part: Kernel) -> Kernel | str:
        wanted = lambda buffer: self.dependencies.is_wanted(buffer, besides=(first, second))
        return merged(first.kernel, part, wanted, self.hardware, self.regroup)

    def recompute_all(self) -> bool:
        changed = False
        for node in list(self.kernels())[::-1]:
            if (own := self.live(node)) is not None:
                free = [buffer for buffer in own.kernel.writes if self.can_inline(buffer)]
                # A launch is saved only if all its stores go, though none may pay for itself alone.
                alone = [[buffer] for buffer in free]
                for buffers in [free, *alone] if len(free) > 1 else alone:
                    changed |= all(map(self.can_inline, buffers)) and self.recompute(buffers)
        return changed

    def can_inline(self, value: Value) -> bool:
        users = [*self.dependencies.readers[value], *self.dependencies.writers[value]]
        if self.dependencies.is_pinned(value) or not self.dependencies.readers[value]:
            return False
        kernels = all(isinstance(node.step, Kernel) for node in users)
        return kernels and not any(node.kernel.partial for node in self.dependencies.writers[value])

    def recompute(self, buffers: Sequence[Value]) -> bool:
        """Replace every load of the buffers by their values, if the cost model says that it pays."""
        writers = dict.fromkeys(node for buffer in buffers for node in self.dependencies.writers[buffer])
        readers = dict.fromkeys(node for buffer in buffers for node in self.dependencies.readers[buffer])
        if (key := (*buffers, *writers, *readers)) in self.weighed or set(readers) & set(writers):
            return False
        self.weighed.add(key)
        if self.are_walled_off(*writers, *readers):
            return False
        if not all(self.dependencies.can_repeat(writer, reader) for writer in writers for reader in readers):
            return False
        choices: list[Replacements] = []
        tried: list[list[Store]] = []
        for ways in zip(*(ways_to_detach(writer.kernel, buffers) for writer in writers)):
            if any(way.adds_a_store for way in ways) and any(map(self.pays, choices)):
                break
            if (stores := [store for way in ways for store in way.taken]) not in tried:
                tried.append(stores)
                kept = {writer: [way.rest] * bool(way.rest.stores) for writer, way in zip(writers, ways)}
                choices += (kept | each for each in self.computing(readers, stores))
        replacements = min(choices, key=self.seconds, default=None)
        if replacements is None:
            return False
        old, new = (node.kernel for node in replacements), chain.from_iterable(replacements.values())
        if not self.arbiter.allows("recompute", old, new, self.pays(replacements)):
            return False
        after = frozenset().union(*(writer.after for writer in writers))
        for node, kernels in replacements.items():
            self.dependencies.replace([node], kernels, frozenset() if node in writers else after)
        for value in {value for writer in writers for value in writer.step.reads}:
            self.forget(value)
        return True

    def computing(self, readers: Collection[Node], stores: Sequence[Store]) -> Iterator[Replacements]:
        """The ways in which the readers could compute what these store."""
        if not all(is_strided(store.address) and not store.value.reductions for store in stores):
            return
        sources: dict[Buffer, list[Store]] = defaultdict(list)
        for store in stores:
            sources[store.buffer].append(store)
        pieces = len(stores) > len(sources)
        if not pieces or all(map(self.can_cut, readers)):
            yield from self.rewritten(readers, dict(sources), select=False)
        if pieces:
            yield from self.rewritten(readers, dict(sources), select=True)

    def pays(self, replacements: Replacements) -> bool:
        saves_a_launch = sum(map(len, replacements.values())) < len(replacements)
        now = self.seconds({node: [node.kernel] for node in replacements})
        return self.seconds(replacements) < now * (1 + DOUBT if saves_a_launch else 1)

    def can_cut(self, node: Node) -> bool:
        """The seams of many buffers would multiply its parts."""
        if node.kernel.combines or node.kernel.has_segments:
            return False
        return sum(len(self.pieces(value)) > 1 for value in node.step.reads) <= MOST_PIECES

    def rewritten(self, readers: Iterable[Node], sources: Sources, select: bool) -> list[Replacements]:
        replacements: Replacements = {}
        for reader in readers:
            parts = inlined(reader.kernel, sources, select)
            if parts is None or any(part.races() or oversized(part) for part in parts):
                return []
            if not all(self.dependencies.can_read(reader, value) for part in parts for value in part.reads):
                return []
            replacements[reader] = parts
        return [replacements]

    def forget(self, value: Value) -> None:
        """Drop the stores of a value that has just lost its last reader."""
        if not self.dependencies.is_wanted(value):
            for node in [each for each in self.dependencies.writers[value] if isinstance(each.step, Kernel)]:
                rest = node.kernel.keeping(lambda store: store.buffer is not value)
                self.dependencies.replace([node], [rest])

    def seconds(self, replacements: Replacements) -> float:
        return sum(self.kernel_seconds(kernel) for kernels in replacements.values() for kernel in kernels)

    def cut_all(self) -> bool:
        """Cut a reader of stored pieces along their seams, if each part can then join its piece's kernel."""
        nodes = [node for node in self.kernels() if self.can_cut(node)]
        return any([any(self.cut_to_join(node, buffer) for buffer in node.step.reads) for node in nodes])

    def cut_to_join(self, node: Node, buffer: Value) -> bool:
        stores, writers = self.pieces(buffer), list(self.dependencies.writers[buffer])
        plain = not buffer.overwrites and all(is_strided(store.address) for store in stores)
        key = node, buffer, *writers
        if not (plain and 1 < len(stores) <= MOST_PIECES) or key in self.weighed:
            return False
        self.weighed.add(key)
        if any(self.dependencies.between(writer, node) is None for writer in writers):
            return False
        parts = [part.coalesced() for part in cut([node.kernel], stores[0].buffer, stores) or ()]
        joins = ((self.try_merge(writer, node, part) for writer in writers) for part in parts)
        if len(parts) < 2 or not all(any(isinstance(each, Kernel) for each in tried) for tried in joins):
            return False
        self.dependencies.replace([node], parts)
        return True

    def pieces(self, buffer: Value) -> list[Store]:
        kernels = (node.step for node in self.dependencies.writers[buffer] if isinstance(node.step, Kernel))
        return [store for kernel in kernels for store in kernel.stores if store.buffer is buffer]
