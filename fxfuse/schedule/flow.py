"""Which steps must wait for which, kept up to date as kernels are merged and rewritten."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.steps import Call, Graph, Kernel, Step, values_in

FARTHEST = 256  # steps searched between two kernels; merging across more would hold memory for long


@dataclass(eq=False)
class Slot:
    step: Step
    position: int | Fraction  # greater than that of every step that it waits for
    after: frozenset[Slot]  # calls that it follows for their effects
    replacement: Slot | None = None
    stretch: int | None = None  # the one that it must stay in

    @property
    def kernel(self) -> Kernel:
        assert isinstance(self.step, Kernel)
        return self.step


def versions(value: Value | None) -> Iterator[Value]:
    """The value, and those that had its memory before."""
    while value is not None:
        yield value
        value = value.overwrites


def touched(step: Step) -> list[Value]:
    return [each for value in step.reads for each in (value, *value.aliases)]


def _exposed(graph: Graph) -> set[Value]:
    """The memory that a custom op could read or write, whether or not it is given it."""
    calls = [step for step in graph.steps if isinstance(step, Call) and step.custom]
    seen = [value for call in calls for value in (*touched(call), *call.writes)]
    return {value.home for value in (*seen, *graph.inputs, *graph.constants)} if calls else set()


class Flow:
    """Custom calls cut a graph into stretches. A step that touches exposed memory stays in its own."""

    def __init__(self, graph: Graph) -> None:
        self.exposed = _exposed(graph)
        self.custom_calls: list[Slot] = []
        self.confined: dict[int, dict[Slot, None]] = defaultdict(dict)  # such steps, by stretch
        self.slots: dict[Slot, None] = {}
        self.readers: dict[Value, dict[Slot, None]] = defaultdict(dict)
        self.writers: dict[Value, dict[Slot, None]] = defaultdict(dict)
        self.later: dict[Value, dict[Value, None]] = defaultdict(dict)  # versions that take its memory
        self.outputs = frozenset(values_in(graph.outputs))
        fence: frozenset[Slot] = frozenset()
        ordered = fence
        for position, step in enumerate(graph.steps):
            in_order = isinstance(step, Call) and step.ordered
            slot = self.add(step, position, fence | ordered if in_order else fence)
            ordered = frozenset([slot]) if in_order else ordered
            fence = frozenset([slot]) if isinstance(step, Call) and step.fence else fence
            if isinstance(step, Call) and step.custom:
                self.custom_calls.append(slot)
            for value in step.writes:
                for old in versions(value.overwrites):
                    self.later[old][value] = None

    def add(self, step: Step, position: int | Fraction, after: frozenset[Slot]) -> Slot:
        slot = Slot(step, position, after)
        self.slots[slot] = None
        for value in touched(step):
            self.readers[value][slot] = None
        for value in step.writes:
            self.writers[value][slot] = None
        if self.exposed and self.is_exposed([*touched(step), *step.writes]):
            slot.stretch = self.stretch_at(position)
            self.confined[slot.stretch][slot] = None
        return slot

    def is_exposed(self, values: Iterable[Value]) -> bool:
        return any(value.home in self.exposed for value in values)

    def stretch_at(self, position: int | Fraction) -> int:
        """How many custom calls come before. Each is the last step of its stretch."""
        return bisect_left(self.custom_calls, position, key=lambda call: call.position)

    def remove(self, slot: Slot) -> None:
        del self.slots[slot]
        if slot.stretch is not None:
            del self.confined[slot.stretch][slot]
        for value in touched(slot.step):
            self.readers[value].pop(slot, None)
        for value in slot.step.writes:
            del self.writers[value][slot]

    def replace(
        self, old: Collection[Slot], kernels: Iterable[Kernel], after: frozenset[Slot] = frozenset()
    ) -> list[Slot]:
        position, after = min(slot.position for slot in old), after.union(*(slot.after for slot in old))
        new = [self.add(kernel, position, after) for kernel in kernels if kernel.stores]
        for slot in old:
            self.remove(slot)
            slot.replacement = new[0] if new else None
        return new

    def in_order(self) -> list[Slot]:
        return sorted(self.slots, key=lambda slot: slot.position)

    def is_pinned(self, value: Value) -> bool:
        """Whether it must be in memory, whoever reads it."""
        barrier = isinstance(value, Buffer) and value.barrier
        return value in self.outputs or value.overwrites is not None or value in self.later or barrier

    def is_wanted(self, value: Value, besides: Collection[Slot] = ()) -> bool:
        return self.is_pinned(value) or any(reader not in besides for reader in self.readers[value])

    def waits_for(self, slot: Slot) -> dict[Slot, None]:
        found = dict.fromkeys(slot.after)
        if slot.stretch:
            found[self.custom_calls[slot.stretch - 1]] = None
        if isinstance(slot.step, Call) and slot.step.custom:
            found.update(self.confined[self.stretch_at(slot.position)])
        for value in touched(slot.step):
            for version in versions(value):
                found.update(self.writers[version])
        for value in slot.step.writes:
            for old in versions(value.overwrites):
                found.update(self.writers[old])
                # Its other writers read only the elements that they replace.
                readers = (reader for reader in self.readers[old] if reader not in self.writers[value])
                # A later step may read a possible alias. Two writes would then wait for each other.
                found.update((r, None) for r in readers if r.position <= slot.position or old in r.step.reads)
        found.pop(slot, None)
        return found

    def can_read(self, slot: Slot, value: Value) -> bool:
        """Whether all the value's pieces have been written when this step runs, and not yet overwritten."""
        newer = (new for each in (value, *value.aliases) for new in self.later.get(each, ()))
        later = [writer for new in newer for writer in self.writers[new] if writer is not slot]
        if any(writer.position <= slot.position for writer in later):
            return False
        return value in slot.step.reads or all(each.position < slot.position for each in self.writers[value])

    def can_repeat(self, writer: Slot, reader: Slot) -> bool:
        """Whether no custom call could change what the writer loads before the reader runs."""
        if writer.stretch is None or not self.is_exposed(touched(writer.step)):
            return True
        return writer.stretch == self.stretch_at(reader.position)

    def between(self, first: Slot, second: Slot) -> list[Slot] | None:
        """What `second` needs that comes after `first`, or None if any of that needs `first`."""
        found: dict[Slot, None] = {}
        pending = [second]
        while pending:
            slot = pending.pop()
            for other in self.waits_for(slot):
                if (other is first and slot is not second) or len(found) > FARTHEST:
                    return None
                if other is not first and other.position >= first.position and other not in found:
                    found[other] = None
                    pending.append(other)
        return sorted(found, key=lambda slot: slot.position)

    def hoist(self, slots: list[Slot], limit: Slot) -> None:
        """Move steps to just before another, keeping their order."""
        staying = (other.position for slot in slots for other in self.waits_for(slot))
        floor = max([limit.position - 1, *(position for position in staying if position < limit.position)])
        for rank, slot in enumerate(slots, 1):
            slot.position = floor + (limit.position - floor) * Fraction(rank, len(slots) + 1)

    def drop_unused(self) -> None:
        for slot in self.in_order()[::-1]:
            if isinstance(slot.step, Kernel):
                if (kept := slot.step.keeping(lambda store: self.is_wanted(store.buffer))) is not slot.step:
                    self.replace([slot], [kept])
            elif not (slot.step.ordered or slot.step.fence or any(map(self.is_wanted, slot.step.writes))):
                self.remove(slot)
