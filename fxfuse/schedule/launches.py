"""Orders the steps, and lets independent kernels share a launch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import Expr, walk
from fxfuse.ir.steps import Call, Graph, Kernel, Origin
from fxfuse.schedule import cost
from fxfuse.schedule.facts import Facts
from fxfuse.schedule.flow import Flow, Slot
from fxfuse.schedule.tile import Tiled, tile
from fxfuse.target import Gpu

MOST_FAMILIES = 8  # different bodies in one launch; the largest decides the registers of them all
MOST_DIRECT = 4  # kernels of a family that get parameters of their own; more are found through a table
MOST_POINTERS = 96  # parameters of one launch
EARLY_SHARE = 16  # a kernel may run early if it holds under a sixteenth of the largest buffer
LOOK_AHEAD = 512  # waiting kernels that are considered for one launch, beyond those that are due


@dataclass(frozen=True, eq=False)
class Launch:
    members: tuple[Tiled, ...]
    warps: int

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for member in self.members for value in member.kernel.reads))

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for member in self.members for value in member.kernel.writes))

    @cached_property
    def origins(self) -> list[Origin]:
        return sorted(frozenset().union(*(member.kernel.origins for member in self.members)))


Command = Launch | Call


def order_launches(graph: Graph, gpu: Gpu, facts: Facts) -> list[Command]:
    """Eager calls keep their order. A kernel waits until it is needed, or can go with another."""
    return list(_Orderer(graph, gpu, facts).commands())


def _first_origin(slot: Slot) -> int:
    return slot.step.origin.position if isinstance(slot.step, Call) else min(slot.step.origins).position


def _last_origin(slot: Slot) -> int:
    return slot.step.origin.position if isinstance(slot.step, Call) else max(slot.step.origins).position


class _Orderer:
    def __init__(self, graph: Graph, gpu: Gpu, facts: Facts) -> None:
        self.flow, self.gpu, self.facts = Flow(graph), gpu, facts
        self.waiting = {slot: self.flow.waits_for(slot) for slot in self.flow.slots}
        self.followers: dict[Slot, list[Slot]] = defaultdict(list)
        for slot, earlier in self.waiting.items():
            for other in earlier:
                self.followers[other].append(slot)
        self.ready = dict.fromkeys(
            s for s, earlier in self.waiting.items() if not earlier and isinstance(s.step, Kernel)
        )
        self.unread = Counter(value for step in graph.steps for value in step.reads)
        self.made: set[Value] = set()
        self.tiles: dict[Slot, Tiled] = {}
        sizes = [value.nbytes for step in graph.steps for value in step.writes if isinstance(value, Buffer)]
        self.small = max(sizes, default=0) // EARLY_SHARE

    def commands(self) -> Iterator[Command]:
        calls = sorted((slot for slot in self.waiting if isinstance(slot.step, Call)), key=_first_origin)
        for call in calls:
            if call in self.waiting:
                yield from self.run(self.needed_by(call), now=_first_origin(call))
        yield from self.run(dict.fromkeys(self.waiting), now=None)

    def needed_by(self, slot: Slot) -> dict[Slot, None]:
        found, pending = {slot: None}, [slot]
        while pending:
            new = [other for other in self.waiting[pending.pop()] if other not in found]
            found.update(dict.fromkeys(new))
            pending += new
        return found

    def run(self, needed: dict[Slot, None], now: int | None) -> Iterator[Command]:
        wave = sorted((slot for slot in needed if not self.waiting[slot]), key=lambda slot: slot.position)
        while wave:
            calls = [slot for slot in wave if isinstance(slot.step, Call)]
            yield from (slot.step for slot in calls if isinstance(slot.step, Call))
            done = calls
            if not calls:
                launches = self.pack(wave, self.riders(needed, now))
                yield from (launch for launch, _ in launches)
                done = [slot for _, slots in launches for slot in slots]
            freed = [follower for slot in done for follower in self.finish(slot) if follower in needed]
            wave = sorted(
                (slot for slot in wave + freed if slot in self.waiting), key=lambda slot: slot.position
            )

    def finish(self, slot: Slot) -> Iterator[Slot]:
        """Yields the steps that it lets start."""
        del self.waiting[slot]
        self.ready.pop(slot, None)
        self.unread.subtract(slot.step.reads)
        self.made.update(slot.step.writes)
        for follower in self.followers[slot]:
            del self.waiting[follower][slot]
            if not self.waiting[follower]:
                if isinstance(follower.step, Kernel):
                    self.ready[follower] = None
                yield follower

    def growth(self, slot: Slot) -> int:
        """The bytes that running it now would add to those in use."""
        new = [value for value in slot.step.writes if value not in self.made and not value.overwrites]
        last = [value for value in slot.step.reads if self.unread[value] == 1 and value in self.made]
        dead = [value for value in last if not self.flow.is_pinned(value)]
        return sum(
            sign * v.nbytes
            for sign, values in ((1, new), (-1, dead))
            for v in values
            if isinstance(v, Buffer)
        )

    def riders(self, needed: dict[Slot, None], now: int | None) -> list[Slot]:
        """Kernels that aren't needed yet, but cost little memory or would have run by now in eager."""
        found, room = [], self.small
        for slot in islice((slot for slot in self.ready if slot not in needed), LOOK_AHEAD):
            growth = self.growth(slot)
            if now is None or _last_origin(slot) < now or growth <= 0:
                found.append(slot)
            elif growth <= room:
                room -= growth
                found.append(slot)
        return found

    def tiled(self, slot: Slot) -> Tiled:
        if slot not in self.tiles:
            self.tiles[slot] = tile(slot.kernel, self.gpu, self.facts)
        return self.tiles[slot]

    def is_brief(self, family: list[Slot]) -> bool:
        return (
            sum(cost.traffic(slot.kernel) for slot in family)
            < self.gpu.bandwidth * self.gpu.launch_seconds * 2
        )

    def pack(self, due: list[Slot], riders: list[Slot]) -> list[tuple[Launch, list[Slot]]]:
        families: dict[Hashable, list[Slot]] = defaultdict(list)
        for slot in due + riders:
            families[_signature(self.tiled(slot)) if len(due + riders) > 1 else None].append(slot)
        required = set(due)
        packs: list[tuple[int, list[list[Slot]]]] = []

        def rank(family: list[Slot]) -> tuple[bool, int]:
            return required.isdisjoint(family), -max(self.tiled(slot).warps for slot in family)

        for family in sorted(families.values(), key=rank):
            warps, brief = -rank(family)[1], self.is_brief(family)
            for host_warps, host in packs:
                fits = len(host) < MOST_FAMILIES and sum(map(self.pointers, [*host, family])) <= MOST_POINTERS
                if fits and (warps == host_warps or (brief and warps < host_warps)):
                    host.append(family)
                    break
            else:  # a rider starts a launch only to free much memory
                if not required.isdisjoint(family) or sum(map(self.growth, family)) < -self.small:
                    packs.append((warps, [family]))
        return [
            (Launch(tuple(chain(*map(self.alike, host))), warps), list(chain(*host))) for warps, host in packs
        ]

    def pointers(self, family: list[Slot]) -> int:
        kernel = family[0].kernel
        return len({*kernel.reads, *kernel.writes}) * (len(family) if len(family) <= MOST_DIRECT else 1)

    def alike(self, family: list[Slot]) -> list[Tiled]:
        """A family in a table has one body, so all take the tile of the largest."""
        members = [self.tiled(slot) for slot in family]
        if len(members) <= MOST_DIRECT:
            return members
        largest = max(members, key=lambda member: cost.traffic(member.kernel))
        return [
            replace(
                member,
                dims=tuple(replace(own, block=dim.block) for own, dim in zip(member.dims, largest.dims)),
                uniform=largest.uniform,
                tabled=True,
            )
            for member in members
        ]


def _signature(tiled: Tiled) -> Hashable:
    """Equal for kernels that differ only in their buffers and sizes."""
    device = tiled.kernel.stores[0].buffer.device
    nodes = walk(tiled.kernel.roots)
    number = {x: position for position, x in enumerate(nodes)}
    place = {
        each: (dim, rank) for dim, found in enumerate(tiled.dims) for rank, each in enumerate(found.axes)
    }

    def detail(x: Expr) -> Hashable:
        if x.op in ("const", "host"):
            return repr(x.attr)
        if x.op == "load":
            return x.attr if x.attr.device != device else None
        return x.attr[0] if x.op == "reduce" else place.get(x)

    dims = tuple((dim.role, dim.block if dim.role == "held" else None) for dim in tiled.dims)
    return dims, *((x.op, x.dtype, detail(x), *map(number.__getitem__, x.args)) for x in nodes)
