"""Puts the steps in order, for few launches and a low peak of memory.

Eager calls keep their order. A kernel waits until it is needed, or can go with another. Before a call
would raise the peak, whatever can free memory goes first.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from fxfuse.ir.buffers import Value, memory_of
from fxfuse.ir.steps import Call, Graph, Kernel
from fxfuse.schedule.facts import Facts
from fxfuse.schedule.flow import Flow, Slot
from fxfuse.schedule.launches import Command, Packer
from fxfuse.target import Gpu

SMALL_SHARE = 16  # memory is too little to matter under a sixteenth of the graph's largest buffer
TRIVIAL = 1 << 20  # bytes that a kernel may add to the peak, to save a launch
LOOK_AHEAD = 512  # waiting steps that are considered at a time, beyond those that are needed
Slots = dict[Slot, None]


def order_steps(graph: Graph, gpu: Gpu, facts: Facts) -> list[Command]:
    return list(_Orderer(graph, Packer(gpu, facts)).commands())


def _place(slot: Slot) -> int:
    """Where eager would have finished it."""
    return slot.step.origin.position if isinstance(slot.step, Call) else max(slot.step.origins).position


class _Orderer:
    def __init__(self, graph: Graph, packer: Packer) -> None:
        self.flow, self.packer = Flow(graph), packer
        self.waiting = {slot: self.flow.waits_for(slot) for slot in self.flow.slots}
        self.followers: dict[Slot, list[Slot]] = defaultdict(list)
        for slot, earlier in self.waiting.items():
            for other in earlier:
                self.followers[other].append(slot)
        self.ready = dict.fromkeys(slot for slot, earlier in self.waiting.items() if not earlier)
        self.overdue: Slots = {}  # kernels that eager would have run by now
        self.unread = Counter(value for step in graph.steps for value in step.reads)
        self.made = set(graph.saved)
        self.live = self.peak = 0
        largest = max((memory_of([value]) for step in graph.steps for value in step.writes), default=0)
        self.small = largest // SMALL_SHARE

    def commands(self) -> Iterator[Command]:
        for slot in sorted(self.waiting, key=_place):
            if slot in self.waiting and isinstance(slot.step, Kernel):
                self.overdue[slot] = None
            elif slot in self.waiting:
                yield from self.run(self.waiting[slot])
                if self.live + memory_of(slot.step.writes) > self.peak:
                    yield from self.free_memory()
                yield from self.run([slot])
        self.overdue = dict.fromkeys(self.waiting)
        yield from self.run(self.overdue)
        assert not self.waiting, "steps wait for each other, and would be left out"

    def free_memory(self) -> Iterator[Command]:
        while True:
            ready = list(islice(reversed(self.ready), LOOK_AHEAD))
            calls = [slot for slot in ready if isinstance(slot.step, Call) and not slot.step.ordered]
            # A call costs no more for running early, so it need only bring a large buffer nearer its end.
            chosen = [slot for slot in calls if self.dying([slot]) > self.small and self.growth([slot]) <= 0]
            kernels = [slot for slot in ready if isinstance(slot.step, Kernel) and self.growth([slot]) < 0]
            kernels += islice(reversed(self.overdue), LOOK_AHEAD)
            if not chosen and self.growth(self.with_needs(kernels)) < -self.small:
                chosen = kernels
            if not chosen:
                return
            yield from self.run(chosen)

    def with_needs(self, slots: Iterable[Slot]) -> Slots:
        found = dict.fromkeys(slot for slot in slots if slot in self.waiting)
        pending = list(found)
        while pending:
            new = [other for other in self.waiting[pending.pop()] if other not in found]
            found.update(dict.fromkeys(new))
            pending += new
        return found

    def run(self, wanted: Iterable[Slot]) -> Iterator[Command]:
        needed = self.with_needs(wanted)
        wave = [slot for slot in needed if not self.waiting[slot]]
        while wave := sorted((slot for slot in wave if slot in self.waiting), key=lambda slot: slot.position):
            batches: list[tuple[Command, list[Slot]]]
            batches = [(slot.step, [slot]) for slot in wave if isinstance(slot.step, Call)]
            worth_a_launch = lambda slots: self.growth(slots) < -self.small
            for command, slots in batches or self.packer.pack(wave, self.riders(needed), worth_a_launch):
                yield command
                wave += [follower for follower in self.finish(slots) if follower in needed]

    def finish(self, slots: list[Slot]) -> Iterator[Slot]:
        """Yields the steps that these let start."""
        growth = self.growth(slots)
        self.peak = max(self.peak, self.live + growth + self.dying(slots))
        self.live += growth
        for slot in slots:
            del self.waiting[slot], self.ready[slot]
            self.overdue.pop(slot, None)
            self.unread.subtract(slot.step.reads)
            self.made.update(slot.step.writes)
            for follower in self.followers[slot]:
                del self.waiting[follower][slot]
                if not self.waiting[follower]:
                    self.ready[follower] = None
                    yield follower

    def new(self, slots: Collection[Slot]) -> set[Value]:
        return {v for slot in slots for v in slot.step.writes if v not in self.made and not v.overwrites}

    def dying(self, slots: Collection[Slot]) -> int:
        """The bytes that nothing else will read."""
        reads, new = Counter(value for slot in slots for value in slot.step.reads), self.new(slots)
        last = (v for v, count in reads.items() if count == self.unread[v] and (v in self.made or v in new))
        return memory_of(value for value in last if not self.flow.is_pinned(value))

    def growth(self, slots: Collection[Slot]) -> int:
        """The bytes that running them now would add to those in use."""
        return memory_of(self.new(slots)) - self.dying(slots)

    def riders(self, needed: Slots) -> list[Slot]:
        """Kernels that aren't needed yet, but are overdue or take little memory."""
        found, room = [], min(self.small, max(self.peak - self.live, TRIVIAL))
        waiting = (slot for slot in self.ready if slot not in needed and isinstance(slot.step, Kernel))
        for slot in islice(waiting, LOOK_AHEAD):
            growth = 0 if slot in self.overdue else max(self.growth([slot]), 0)
            if growth <= room:
                room -= growth
                found.append(slot)
        return found
