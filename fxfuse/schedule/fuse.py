"""Fusion: merge kernels that cover the same elements, recompute what is cheaper than storing, repeat."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from fxfuse.ir.buffers import MOST_PIECES, Buffer, Value, memory_of
from fxfuse.ir.index import is_strided
from fxfuse.ir.steps import Call, Graph, Kernel, Store
from fxfuse.schedule import cost
from fxfuse.schedule.flow import Flow, Slot
from fxfuse.schedule.forms import oversized
from fxfuse.schedule.inline import Sources, cut, inlined
from fxfuse.schedule.merge import merged
from fxfuse.schedule.stash import detached, reading_stored
from fxfuse.target import Gpu

SIBLINGS = 4  # recent readers of a buffer that a kernel tries to join
ROUNDS = 6  # each needs the one before to have changed something; real models settle in three
HOLDING, TRIVIAL = 3, 1 << 16  # bytes held for each byte of traffic saved, and bytes that don't matter
DOUBT = 0.03  # a launch is certain to cost host time, so estimates must differ by this much to keep one
Plan = dict[Slot, list[Kernel]]


def fuse(graph: Graph, gpu: Gpu, regroup: bool = True) -> Graph:
    fuser = _Fuser(graph, gpu, regroup)
    fuser.flow.drop_unused()
    # A copy for the backward keeps its launch, so a cast that had joined it would not be worth recomputing.
    copies = set(filter(fuser.copies_an_argument, fuser.kernels())) if graph.name == "forward" else set()
    fuser.merge_all(besides=copies)
    for turn in range(ROUNDS):
        if not (fuser.recompute_all() | fuser.cut_all() or (copies and turn == 0)):
            break
        fuser.merge_all()
    fuser.flow.drop_unused()
    live = fuser.flow.slots
    apart = [
        (max(first.kernel.origins), max(second.kernel.origins), reason)
        for (first, second), reason in fuser.refused.items()
        if first in live and second in live and not set(first.step.writes).isdisjoint(second.step.reads)
    ]
    return replace(
        graph, steps=tuple(slot.step for slot in fuser.flow.in_order()), apart=graph.apart + tuple(apart)
    )


class _Fuser:
    def __init__(self, graph: Graph, gpu: Gpu, regroup: bool) -> None:
        self.flow, self.gpu, self.regroup = Flow(graph), gpu, regroup
        self.refused: dict[tuple[Slot, Slot], str] = {}
        self.weighed: set[tuple[object, ...]] = set()
        self.costs: dict[Kernel, float] = {}

    def kernels(self) -> Iterator[Slot]:
        return (
            slot for slot in self.flow.in_order() if isinstance(slot.step, Kernel) and slot in self.flow.slots
        )

    def live(self, slot: Slot | None) -> Slot | None:
        while slot is not None and slot not in self.flow.slots:
            slot = slot.replacement
        return slot

    def copies_an_argument(self, slot: Slot) -> bool:
        values = [store.value for store in slot.kernel.stores]
        returned = all(buffer in self.flow.outputs for buffer in slot.kernel.writes)
        return returned and all(value.op == "load" and not self.flow.writers[value.attr] for value in values)

    def merge_all(self, besides: Collection[Slot] = ()) -> None:
        recent: dict[Value, deque[Slot]] = defaultdict(lambda: deque(maxlen=SIBLINGS))
        for slot in (each for each in self.kernels() if each not in besides):
            reads = slot.step.reads
            producers = [
                writer for value in reads for writer in list(self.flow.writers[value])[: MOST_PIECES * 2]
            ]
            siblings = [reader for value in reads for reader in reversed(recent[value])]
            # The latest producer may stand between this kernel and the others, so it goes first.
            for candidate in sorted(producers, key=lambda each: -each.position) + siblings:
                own, other = self.live(slot), self.live(candidate)
                if own and other and own is not other and isinstance(other.step, Kernel):
                    self.merge(*sorted((other, own), key=lambda each: each.position))
            if own := self.live(slot):
                for value in reads:
                    others = [each for each in map(self.live, recent[value]) if each and each is not own]
                    recent[value] = deque([*others, own], maxlen=SIBLINGS)

    def merge(self, first: Slot, second: Slot) -> None:
        if (first, second) in self.refused:
            return
        hoisted = self.flow.between(first, second)
        result = (
            "another step must run between them"
            if hoisted is None
            else self.try_merge(first, second, second.kernel)
        )
        if isinstance(result, Kernel) and self.holds_too_much(first, second, result, hoisted or []):
            result = "its operands would stay in memory across eager calls, for little gain"
        if isinstance(result, str):
            self.refused[first, second] = result
        else:
            self.flow.hoist(hoisted or [], first)
            self.flow.replace([first, second], [result])

    def holds_too_much(self, first: Slot, second: Slot, both: Kernel, hoisted: list[Slot]) -> bool:
        """The first must now wait for the calls that the second needs. A loss summed in chunks must not."""
        own, later = self.flow.waits_for(first), [*self.flow.waits_for(second), *hoisted]
        last_call = lambda slots: max(
            (slot.position for slot in slots if isinstance(slot.step, Call)), default=-1
        )
        if last_call(later) <= last_call(own):
            return False

        def ends_here(value: Value) -> bool:
            earlier = (reader.position <= first.position for reader in self.flow.readers[value])
            return bool(self.flow.writers[value]) and not self.flow.is_pinned(value) and all(earlier)

        held = memory_of(filter(ends_here, first.step.reads)) - memory_of(first.step.writes)
        saved = cost.traffic(first.kernel) + cost.traffic(second.kernel) - cost.traffic(both)
        return held > HOLDING * saved + TRIVIAL

    def try_merge(self, first: Slot, second: Slot, part: Kernel) -> Kernel | str:
        wanted = lambda buffer: self.flow.is_wanted(buffer, besides=(first, second))
        return merged(first.kernel, part, wanted, self.gpu, self.regroup)

    def recompute_all(self) -> bool:
        changed = False
        for slot in list(self.kernels())[::-1]:
            if (own := self.live(slot)) is not None:
                free = [buffer for buffer in own.kernel.writes if self.can_inline(buffer)]
                # A launch is saved only if all its stores go, though none may pay for itself alone.
                alone = [[buffer] for buffer in free]
                for buffers in [free, *alone] if len(free) > 1 else alone:
                    changed |= all(map(self.can_inline, buffers)) and self.recompute(buffers)
        return changed

    def can_inline(self, value: Value) -> bool:
        users = [*self.flow.readers[value], *self.flow.writers[value]]
        if self.flow.is_pinned(value) or not self.flow.readers[value]:
            return False
        kernels = all(isinstance(slot.step, Kernel) for slot in users)
        return kernels and not any(slot.kernel.partial for slot in self.flow.writers[value])

    def recompute(self, buffers: Sequence[Value]) -> bool:
        """Replace every load of the buffers by their values, if the cost model says that it pays."""
        writers = list(dict.fromkeys(slot for buffer in buffers for slot in self.flow.writers[buffer]))
        readers = list(dict.fromkeys(slot for buffer in buffers for slot in self.flow.readers[buffer]))
        if (key := (*buffers, *writers, *readers)) in self.weighed or set(readers) & set(writers):
            return False
        self.weighed.add(key)
        if not all(self.flow.can_repeat(writer, reader) for writer in writers for reader in readers):
            return False
        kept: Plan = {}
        taken: list[Store] = []
        frugal: list[Store] = []
        for writer in writers:
            rest, stores = detached(writer.kernel, buffers)
            kept[writer] = [rest] if rest.stores else []
            taken += stores
            frugal += [reading_stored(store, rest) for store in stores]
        if not all(is_strided(store.address) and not store.value.reductions for store in taken):
            return False
        plans = []
        for stores in [taken] if frugal == taken else [taken, frugal]:
            sources: dict[Buffer, list[Store]] = defaultdict(list)
            for store in stores:
                sources[store.buffer].append(store)
            pieces = len(stores) > len(sources)
            if not pieces or all(map(self.can_cut, readers)):
                plans += self.rewritten(readers, dict(sources), select=False)
            if pieces:
                plans += self.rewritten(readers, dict(sources), select=True)
        plan = min((kept | plan for plan in plans), key=self.seconds, default=None)
        if plan is None:
            return False
        margin = 1 + DOUBT if sum(map(len, plan.values())) < len(plan) else 1
        if self.seconds(plan) >= self.seconds({slot: [slot.kernel] for slot in plan}) * margin:
            return False
        after = frozenset().union(*(writer.after for writer in writers))
        for slot, kernels in plan.items():
            self.flow.replace([slot], kernels, frozenset() if slot in kept else after)
        for value in {value for writer in writers for value in writer.step.reads}:
            self.forget(value)
        return True

    def can_cut(self, slot: Slot) -> bool:
        """The seams of many buffers would multiply its parts."""
        return sum(len(self.pieces(value)) > 1 for value in slot.step.reads) <= MOST_PIECES

    def rewritten(self, readers: Sequence[Slot], sources: Sources, select: bool) -> list[Plan]:
        plan: Plan = {}
        for reader in readers:
            parts = inlined(reader.kernel, sources, select)
            if parts is None or any(part.races() or oversized(part) for part in parts):
                return []
            if not all(self.flow.can_read(reader, value) for part in parts for value in part.reads):
                return []
            plan[reader] = parts
        return [plan]

    def forget(self, value: Value) -> None:
        """Drop the stores of a value that has just lost its last reader."""
        if not self.flow.is_wanted(value):
            for slot in [each for each in self.flow.writers[value] if isinstance(each.step, Kernel)]:
                self.flow.replace([slot], [slot.kernel.keeping(lambda store: store.buffer is not value)])

    def seconds(self, plan: Plan) -> float:
        for kernel in (kernel for kernels in plan.values() for kernel in kernels if kernel not in self.costs):
            self.costs[kernel] = cost.seconds(kernel, self.gpu)
        return sum(self.costs[kernel] for kernels in plan.values() for kernel in kernels)

    def cut_all(self) -> bool:
        """Cut a reader of stored pieces along their seams, if each part can then join its piece's kernel."""
        slots = [slot for slot in self.kernels() if self.can_cut(slot)]
        return any([any(self.cut_to_join(slot, buffer) for buffer in slot.step.reads) for slot in slots])

    def cut_to_join(self, slot: Slot, buffer: Value) -> bool:
        stores, writers = self.pieces(buffer), list(self.flow.writers[buffer])
        plain = not buffer.overwrites and all(is_strided(store.address) for store in stores)
        key = slot, buffer, *writers
        if not (plain and 1 < len(stores) <= MOST_PIECES) or key in self.weighed:
            return False
        self.weighed.add(key)
        if any(self.flow.between(writer, slot) is None for writer in writers):
            return False
        parts = [part.coalesced() for part in cut([slot.kernel], stores[0].buffer, stores) or ()]
        joins = ((self.try_merge(writer, slot, part) for writer in writers) for part in parts)
        if len(parts) < 2 or not all(any(isinstance(each, Kernel) for each in tried) for tried in joins):
            return False
        self.flow.replace([slot], parts)
        return True

    def pieces(self, buffer: Value) -> list[Store]:
        kernels = (slot.step for slot in self.flow.writers[buffer] if isinstance(slot.step, Kernel))
        return [store for kernel in kernels for store in kernel.stores if store.buffer is buffer]
