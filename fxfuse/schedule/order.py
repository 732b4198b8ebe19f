"""Puts the steps in order, for few launches and a low peak of memory.

Eager calls keep their order, and a kernel waits until it is needed, or can go with another. But before a call
would raise the peak, whatever can free memory goes first, even later calls. A call that makes a large output
from very little goes last.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice, pairwise

from fxfuse.fusion.dependencies import DependencyGraph, Node
from fxfuse.ir.backend import Backend, Packer
from fxfuse.ir.buffers import Value, memory_of
from fxfuse.ir.launches import Command
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Call, Graph, Kernel, reachable

# These are judgement, and none has been timed.
SMALL_SHARE = 16  # memory is too little to matter under a sixteenth of the graph's largest buffer
TRIVIAL = 1 << 20  # bytes that a kernel may add to the peak, to save a launch
LOOK_AHEAD = 512  # waiting steps that are considered at a time, beyond those that are needed
MOST_OVERTAKING = 16  # calls that may go before an earlier one: about a layer's backward
Nodes = dict[Node, None]


def order_steps(graph: Graph, backend: Backend, specialization: Specialization) -> list[Command]:
    orderer = _Orderer(graph, backend, specialization)
    return list(orderer.commands() if graph.ceiling is None else orderer.as_given(graph.ceiling))


def _place(node: Node) -> int:
    """Where eager would have finished it."""
    return node.step.origin.position if isinstance(node.step, Call) else max(node.step.origins).position


def _is_ordered(node: Node) -> bool:
    return isinstance(node.step, Call) and node.step.ordered


class _Orderer:
    def __init__(self, graph: Graph, backend: Backend, specialization: Specialization) -> None:
        self.dependencies, self.backend, self.specialization = DependencyGraph(graph), backend, specialization
        self.waiting = {node: self.dependencies.waits_for(node) for node in self.dependencies.nodes}
        self.followers: dict[Node, list[Node]] = defaultdict(list)
        for node, earlier in self.waiting.items():
            for other in earlier:
                self.followers[other].append(node)
        self.ready = dict.fromkeys(node for node, earlier in self.waiting.items() if not earlier)
        self.overdue: Nodes = {}  # kernels that eager would have run by now
        self.unread = Counter(value for step in graph.steps for value in step.reads)
        self.made = set(graph.saved)
        self.live = self.peak = 0
        self.least_peak = 0  # if every result took the place of the operands that die with it
        largest = max((memory_of([value]) for step in graph.steps for value in step.writes), default=0)
        self.small = largest // SMALL_SHARE

    @cached_property
    def packer(self) -> Packer:
        return self.backend.packer(self.specialization)

    def commands(self) -> Iterator[Command]:
        nodes = sorted(self.waiting, key=lambda node: (self.goes_last(node), _place(node)))
        next_call = dict(pairwise(node for node in nodes if isinstance(node.step, Call)))
        for node in nodes:
            if node in self.waiting and isinstance(node.step, Kernel):
                self.overdue[node] = None
            elif node in self.waiting:
                yield from self.run(self.waiting[node])
                if self.live + memory_of(node.step.writes) > self.peak:
                    yield from self.free_memory()
                    if self.goes_better_first(following := next_call.get(node, node), node):
                        yield from self.run([following])
                for later in self.making_room(node, next_call):
                    yield from self.run([later])
                yield from self.run([node])
        self.overdue = dict.fromkeys(self.waiting)
        yield from self.run(self.overdue)
        assert not self.waiting, "steps wait for each other, and would be left out"

    def goes_last(self, node: Node) -> bool:
        """As a classifier's weight gradient can. Keeping its operands costs far less than keeping it."""
        if not isinstance(node.step, Call) or node.step.ordered or self.followers[node]:
            return False
        kept = {each for value in node.step.reads for each in (value, *value.aliases)}
        return memory_of(kept) * SMALL_SHARE < memory_of(self.new([node]))

    def goes_better_first(self, second: Node, first: Node) -> bool:
        """Of two calls. A weight's gradient frees the layer's input, and so makes room for that one's."""
        if _is_ordered(second) or first not in self.ready or second not in self.ready:
            return False
        peak = lambda a, b: max(memory_of(a.step.writes), self.growth([a]) + memory_of(b.step.writes))
        return peak(second, first) + TRIVIAL < peak(first, second)

    def making_room(self, call: Node, next_call: dict[Node, Node]) -> list[Node]:
        """Later calls that free much before it. A vocabulary's gradient can so wait for the last layer's."""
        size = memory_of(call.step.writes)
        if call not in self.waiting or _is_ordered(call) or size <= self.small + TRIVIAL:
            return []
        best: list[Node] = []
        calls, steps = [call], set[Node]()
        on_the_way, lowest = self.least_peak - self.live, size - self.small - TRIVIAL
        while on_the_way < lowest and len(calls) <= MOST_OVERTAKING and calls[-1] in next_call:
            calls.append(next_call[calls[-1]])
            needs = self.with_needs(calls[-1:]).keys() - steps
            if call in needs or any(map(_is_ordered, needs)):
                break
            on_the_way = max(on_the_way, self.growth(steps) + memory_of(self.new(needs)))
            steps |= needs
            if (peak := max(on_the_way, self.growth(steps) + size)) < lowest:
                best, lowest = calls[1:], peak
        return best

    def as_given(self, ceiling: int) -> Iterator[Command]:
        batch: list[Node] = []
        for node in self.dependencies.in_order():
            are_kernels = all(isinstance(each.step, Kernel) for each in (*batch[:1], node))
            fits = self.live + memory_of(self.new([*batch, node])) <= ceiling
            if self.waiting[node] or not (are_kernels and fits):
                yield from self.run(batch, alone=True)
                batch = []
            batch.append(node)
        yield from self.run(batch, alone=True)

    def free_memory(self) -> Iterator[Command]:
        while True:
            ready = list(islice(reversed(self.ready), LOOK_AHEAD))
            calls = [node for node in ready if isinstance(node.step, Call) and not node.step.ordered]
            # A call costs no more for running early, so it need only bring a large buffer nearer its end.
            chosen = [node for node in calls if self.dying([node]) > self.small and self.growth([node]) <= 0]
            kernels = [node for node in ready if isinstance(node.step, Kernel) and self.growth([node]) < 0]
            kernels += islice(reversed(self.overdue), LOOK_AHEAD)
            kernels += self.last_readers(ready)
            if not chosen and self.growth(self.with_needs(kernels)) < -self.small:
                chosen = kernels
            if not chosen:
                return
            yield from self.run(chosen)

    def last_readers(self, ready: list[Node]) -> Iterator[Node]:
        """Kernels that need no eager call, and that together free a large operand of one that is ready."""
        operands = (value for node in ready if isinstance(node.step, Kernel) for value in node.step.reads)
        for value in dict.fromkeys(operands):
            if value in self.made and memory_of([value]) > self.small and self.unread[value] > 1:
                readers = [node for node in self.dependencies.readers[value] if node in self.waiting]
                if all(
                    isinstance(node.step, Kernel) for node in reachable(readers, self.waiting.__getitem__)
                ):
                    yield from readers if self.growth(self.with_needs(readers)) < -self.small else ()

    def with_needs(self, nodes: Iterable[Node]) -> Nodes:
        waiting = (node for node in nodes if node in self.waiting)
        return dict.fromkeys(reachable(waiting, self.waiting.__getitem__))

    def run(self, wanted: Iterable[Node], alone: bool = False) -> Iterator[Command]:
        needed = self.with_needs(wanted)
        wave = [node for node in needed if not self.waiting[node]]
        while wave := sorted((node for node in wave if node in self.waiting), key=lambda node: node.position):
            batches: list[tuple[Command, list[Node]]]
            batches = [(node.step, [node]) for node in wave if isinstance(node.step, Call)]
            for command, nodes in batches or self.launches(
                wave, [] if alone else self.horizontal_candidates(needed)
            ):
                yield command
                wave += [follower for follower in self.finish(nodes) if follower in needed]

    def launches(self, due: list[Node], optional: list[Node]) -> list[tuple[Command, list[Node]]]:
        node_of = {node.kernel: node for node in due + optional}
        nodes = lambda kernels: [node_of[kernel] for kernel in kernels]
        frees_memory = lambda kernels: self.growth(nodes(kernels)) < -self.small
        kernels_of = lambda nodes: [node.kernel for node in nodes]
        packed = self.packer.pack(kernels_of(due), kernels_of(optional), frees_memory)
        return [(launch, nodes(kernels)) for launch, kernels in packed]

    def finish(self, nodes: list[Node]) -> Iterator[Node]:
        """Yields the steps that these let start."""
        growth = self.growth(nodes)
        self.peak = max(self.peak, self.live + growth + self.dying(nodes))
        self.live += growth
        self.least_peak = max(self.least_peak, self.live)
        for node in nodes:
            del self.waiting[node], self.ready[node]
            self.overdue.pop(node, None)
            self.unread.subtract(node.step.reads)
            self.made.update(node.step.writes)
            for follower in self.followers[node]:
                del self.waiting[follower][node]
                if not self.waiting[follower]:
                    self.ready[follower] = None
                    yield follower

    def new(self, nodes: Collection[Node]) -> set[Value]:
        return {v for node in nodes for v in node.step.writes if v not in self.made and not v.overwrites}

    def dying(self, nodes: Collection[Node]) -> int:
        """The bytes that nothing else will read."""
        reads, new = Counter(value for node in nodes for value in node.step.reads), self.new(nodes)
        last = (v for v, count in reads.items() if count == self.unread[v] and (v in self.made or v in new))
        return memory_of(value for value in last if not self.dependencies.is_pinned(value))

    def growth(self, nodes: Collection[Node]) -> int:
        """The bytes that running them now would add to those in use."""
        return memory_of(self.new(nodes)) - self.dying(nodes)

    def horizontal_candidates(self, needed: Nodes) -> list[Node]:
        """Kernels that aren't needed yet, but are overdue or take little memory."""
        found, room = [], min(self.small, max(self.peak - self.live, TRIVIAL))
        waiting = (node for node in self.ready if node not in needed and isinstance(node.step, Kernel))
        for node in islice(waiting, LOOK_AHEAD):
            growth = 0 if node in self.overdue else max(self.growth([node]), 0)
            if growth <= room:
                room -= growth
                found.append(node)
        return found
