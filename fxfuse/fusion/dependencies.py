"""Which steps must wait for which, kept up to date as kernels are merged and rewritten."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fractions import Fraction

from fxfuse.ir.buffers import Buffer, Value, versions
from fxfuse.ir.steps import Call, Graph, Kernel, Step, values_in

FARTHEST = 256  # steps searched between two kernels; merging across more would hold memory for long


@dataclass(eq=False)
class Node:
    step: Step
    position: int | Fraction  # greater than that of every step that it waits for
    after: frozenset[Node]  # calls that it follows for their effects
    replacement: Node | None = None
    stretch: int | None = None  # the one that it must stay in

    @property
    def kernel(self) -> Kernel:
        assert isinstance(self.step, Kernel)
        return self.step


def touched(step: Step) -> list[Value]:
    return [each for value in step.reads for each in (value, *value.aliases)]


def _exposed(graph: Graph) -> set[Value]:
    """The memory that a custom op could read or write, whether or not it is given it."""
    calls = [step for step in graph.steps if isinstance(step, Call) and step.custom]
    seen = [value for call in calls for value in (*touched(call), *call.writes)]
    return {value.storage for value in (*seen, *graph.inputs, *graph.constants)} if calls else set()


class DependencyGraph:
    """Custom calls cut a graph into stretches. A step that touches exposed memory stays in its own."""

    def __init__(self, graph: Graph) -> None:
        self.exposed = _exposed(graph)
        self.custom_calls: list[Node] = []
        self.confined: dict[int, dict[Node, None]] = defaultdict(dict)  # such steps, by stretch
        self.nodes: dict[Node, None] = {}
        self.readers: dict[Value, dict[Node, None]] = defaultdict(dict)
        self.writers: dict[Value, dict[Node, None]] = defaultdict(dict)
        self.later: dict[Value, dict[Value, None]] = defaultdict(dict)  # versions that take its memory
        self.outputs = frozenset(values_in(graph.outputs))
        fence: frozenset[Node] = frozenset()
        ordered = fence
        for position, step in enumerate(graph.steps):
            in_order = isinstance(step, Call) and step.ordered
            node = self.add(step, position, fence | ordered if in_order else fence)
            ordered = frozenset([node]) if in_order else ordered
            fence = frozenset([node]) if isinstance(step, Call) and step.fence else fence
            if isinstance(step, Call) and step.custom:
                self.custom_calls.append(node)
        # A version has no writer if its stores changed nothing. It still needs the versions before it.
        for value in (*self.writers, *self.readers, *self.outputs):
            for old in versions(value.overwrites):
                self.later[old][value] = None

    def add(self, step: Step, position: int | Fraction, after: frozenset[Node]) -> Node:
        node = Node(step, position, after)
        self.nodes[node] = None
        for value in touched(step):
            self.readers[value][node] = None
        for value in step.writes:
            self.writers[value][node] = None
        if self.exposed and self.is_exposed([*touched(step), *step.writes]):
            node.stretch = self.stretch_at(position)
            self.confined[node.stretch][node] = None
        return node

    def is_exposed(self, values: Iterable[Value]) -> bool:
        return any(value.storage in self.exposed for value in values)

    def stretch_at(self, position: int | Fraction) -> int:
        """How many custom calls come before. Each is the last step of its stretch."""
        return bisect_left(self.custom_calls, position, key=lambda call: call.position)

    def remove(self, node: Node) -> None:
        del self.nodes[node]
        if node.stretch is not None:
            del self.confined[node.stretch][node]
        for value in touched(node.step):
            self.readers[value].pop(node, None)
        for value in node.step.writes:
            del self.writers[value][node]

    def replace(
        self, old: Collection[Node], kernels: Iterable[Kernel], after: frozenset[Node] = frozenset()
    ) -> list[Node]:
        position, after = min(node.position for node in old), after.union(*(node.after for node in old))
        new = [self.add(kernel, position, after) for kernel in kernels if kernel.stores]
        for node in old:
            self.remove(node)
            node.replacement = new[0] if new else None
        return new

    def in_order(self) -> list[Node]:
        return sorted(self.nodes, key=lambda node: node.position)

    def is_pinned(self, value: Value) -> bool:
        """Whether it must be in memory, whoever reads it."""
        barrier = isinstance(value, Buffer) and value.barrier
        return value in self.outputs or value.overwrites is not None or value in self.later or barrier

    def is_wanted(self, value: Value, besides: Collection[Node] = ()) -> bool:
        return self.is_pinned(value) or any(reader not in besides for reader in self.readers[value])

    def waits_for(self, node: Node) -> dict[Node, None]:
        found = dict.fromkeys(node.after)
        if node.stretch:
            found[self.custom_calls[node.stretch - 1]] = None
        if isinstance(node.step, Call) and node.step.custom:
            found.update(self.confined[self.stretch_at(node.position)])
        for value in touched(node.step):
            for version in versions(value):
                found.update(self.writers[version])
        for value in node.step.writes:
            for old in versions(value.overwrites):
                found.update(self.writers[old])
                # Its other writers read only the elements that they replace.
                readers = (reader for reader in self.readers[old] if reader not in self.writers[value])
                # A later step may read a possible alias. Two writes would then wait for each other.
                found.update((r, None) for r in readers if r.position <= node.position or old in r.step.reads)
        found.pop(node, None)
        return found

    def can_read(self, node: Node, value: Value) -> bool:
        """Whether all the value's pieces have been written when this step runs, and not yet overwritten."""
        newer = (new for each in (value, *value.aliases) for new in self.later.get(each, ()))
        later = [writer for new in newer for writer in self.writers[new] if writer is not node]
        if any(writer.position <= node.position for writer in later):
            return False
        return value in node.step.reads or all(each.position < node.position for each in self.writers[value])

    def can_repeat(self, writer: Node, reader: Node) -> bool:
        """Whether no custom call could change what the writer loads before the reader runs."""
        if writer.stretch is None or not self.is_exposed(touched(writer.step)):
            return True
        return writer.stretch == self.stretch_at(reader.position)

    def between(self, first: Node, second: Node) -> list[Node] | None:
        """What `second` needs that comes after `first`, or None if any of that needs `first`."""
        found: dict[Node, None] = {}
        pending = [second]
        while pending:
            node = pending.pop()
            for other in self.waits_for(node):
                if (other is first and node is not second) or len(found) > FARTHEST:
                    return None
                if other is not first and other.position >= first.position and other not in found:
                    found[other] = None
                    pending.append(other)
        return sorted(found, key=lambda node: node.position)

    def hoist(self, nodes: list[Node], limit: Node) -> None:
        """Move steps to just before another, keeping their order."""
        staying = (other.position for node in nodes for other in self.waits_for(node))
        floor = max([limit.position - 1, *(position for position in staying if position < limit.position)])
        for rank, node in enumerate(nodes, 1):
            node.position = floor + (limit.position - floor) * Fraction(rank, len(nodes) + 1)

    def drop_unused(self) -> None:
        for node in self.in_order()[::-1]:
            if isinstance(node.step, Kernel):
                if (kept := node.step.keeping(lambda store: self.is_wanted(store.buffer))) is not node.step:
                    self.replace([node], [kept])
            elif not (node.step.ordered or node.step.fence or any(map(self.is_wanted, node.step.writes))):
                self.remove(node)
