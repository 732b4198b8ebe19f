"""Which steps must wait for which, kept up to date as kernels are merged and rewritten."""

from __future__ import annotations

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


class Flow:
    def __init__(self, graph: Graph) -> None:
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
        return slot

    def remove(self, slot: Slot) -> None:
        del self.slots[slot]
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
