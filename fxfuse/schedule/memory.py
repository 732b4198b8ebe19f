"""Decides where each buffer lives: on its own, in the place of a dead one, or in an arena."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuse._compat import bindings
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.launches import Command, Launch
from fxfuse.ir.steps import Call, Graph, values_in
from fxfuse.schedule.arena import place
from fxfuse.schedule.program import Allocation, Program

_ACCUMULATING = torch.ops.aten.addmm.default, torch.ops.aten.baddbmm.default  # else they first copy the sum
LONGEST_WAIT = 16  # commands that a dead buffer is kept for, to save a call to the allocator: a judgement
Storages = dict[Value, Allocation]


def plan_memory(graph: Graph, commands: Sequence[Command], mode: str) -> Program:
    storages = _intervals(graph, commands)
    destinations: dict[Call, Any] = {}
    arena = 0
    saved = set(graph.saved)
    private: set[Value] = set()
    if mode != "naive":
        unshared = _unshared(commands, storages)
        private = {v for v in unshared if isinstance(v, Buffer) and (v.source == "kernel" or v.owned)}
        spare = private | (unshared & saved)
        for position, command in enumerate(commands):
            allowed = spare if isinstance(command, Launch) else private
            _overwrite_operands(position, command, storages, allowed, destinations)
    needed = _in_use(commands, storages, saved)
    if mode == "arena":
        arena = _fill_arena(commands, storages, private, destinations)
    elif mode != "naive":
        _recycle(storages, private, list(needed))
    in_use = _in_use(commands, storages, saved)
    peak, kept = max(in_use) + arena, in_use[len(commands)]
    return Program(graph, tuple(commands), storages, arena, peak, kept, destinations, tuple(needed))


def _intervals(graph: Graph, commands: Sequence[Command]) -> Storages:
    storages = {value: Allocation(value, value.name, -1, -1) for value in (*graph.inputs, *graph.constants)}
    taken = {value.name for value in storages}
    taken |= {value.name for command in commands if isinstance(command, Call) for value in command.writes}
    for position, command in enumerate(commands):
        for value in (value.storage for value in (*command.writes, *_with_bases(command.reads))):
            if value not in storages:
                name = value.name
                if isinstance(value, Buffer) and value.source == "kernel":
                    names = itertools.chain([name], (f"{name}{n}" for n in itertools.count(len(taken))))
                    taken.add(name := next(each for each in names if each not in taken))
                storages[value] = Allocation(value, name, position, position)
            storages[value].last = position
    for value in _with_bases(values_in(graph.outputs)):
        storages[value.storage].last = len(commands)
    return storages


def _with_bases(values: Sequence[Value]) -> list[Value]:
    """A buffer is live while any view of it is."""
    return [*values, *(base for v in values if isinstance(v, Buffer) and v.is_view for base in v.aliases)]


def _unshared(commands: Sequence[Command], storages: Storages) -> set[Value]:
    """Buffers that the program neither returns nor lets anything else hold."""
    shared = {alias.storage for value in storages for alias in value.aliases}
    untrusted = [command for command in commands if isinstance(command, Call) and not command.trusted]
    shared |= {value.storage for call in untrusted for value in call.reads}
    return {v for v in storages.keys() - shared if isinstance(v, Buffer) and storages[v].last < len(commands)}


def _kind(buffer: Value) -> tuple[Any, ...]:
    assert isinstance(buffer, Buffer)
    return buffer.dtype, buffer.device, buffer.span


def _overwrite_operands(
    position: int, command: Command, storages: Storages, private: set[Value], destinations: dict[Call, Any]
) -> None:
    operands = {value: storages[value.storage] for value in command.reads if value.storage in private}
    dying = {value for value, memory in operands.items() if memory.first < position == memory.last}
    dying -= {old for value in command.writes for old in dying if old.storage is value.storage}
    if not dying:
        return
    for new, old in _launch_pairs(command) if isinstance(command, Launch) else _call_pairs(command):
        fresh = new in storages and storages[new].first == position and storages[new].reuses is None
        if not (fresh and old in dying and _kind(new) == _kind(old)):
            continue
        if isinstance(command, Call):
            first = isinstance(command.args[0], View) and command.args[0].buffer is old
            form = (first and bindings.in_place_form(command.target)) or bindings.out_form(command.target)
            if not form:
                continue
            destinations[command] = form
        dying.remove(old)
        storages[new].reuses = storages[old.storage]


def _launch_pairs(launch: Launch) -> Iterator[tuple[Buffer, Buffer]]:
    """Each result, and an operand whose elements are only ever loaded where the result's are stored.

    A result's other pieces go to elements that this launch doesn't load.
    """
    loads = defaultdict(list)
    for member in launch.members:
        for load in member.kernel.loads:
            loads[load.attr].append((member.kernel, load.args[0]))
    for old, places in loads.items():
        kernel, address = places[0]
        # A store's address is another for each element, unless it comes from a tensor of indices.
        if len(places) == 1 and not address.loads and address.axes == kernel.axes:
            yield from ((store.buffer, old) for store in kernel.stores if store.address is address)


def _call_pairs(call: Call) -> Iterator[tuple[Buffer, Buffer]]:
    """The result, and each operand that is laid out just as it is and read only element for element."""
    result, views = call.result, [operand for operand in call.operands if isinstance(operand, View)]
    elementwise = bindings.is_elementwise(call.target)
    if isinstance(result, Buffer) and result.owned and (elementwise or call.target in _ACCUMULATING):
        for view in views if elementwise else views[:1]:
            rest = views if elementwise else views[1:]
            overlapping = [other for other in rest if other.buffer.storage is view.buffer.storage]
            in_step = all(elementwise and other == view for other in overlapping)
            if in_step and replace(view, buffer=result).is_whole:
                yield result, view.buffer


def _in_use(commands: Sequence[Command], storages: Storages, saved: set[Value]) -> list[int]:
    """Bytes outside the arena during each command, and after the last."""
    changes = [0] * (len(commands) + 2)
    for each in storages.values():
        visible = isinstance(each.value, Buffer) and each.value.is_view
        if each.first >= 0 and each.offset is None and not visible:
            changes[each.reuses.last + 1 if each.reuses else each.first] += each.nbytes
            changes[each.last + 1] -= each.nbytes
        elif each.value in saved:
            changes[each.last + 1] -= each.nbytes
    scratch = [each.scratch_bytes if isinstance(each, Call) else 0 for each in commands] + [0, 0]
    return [held + own for held, own in zip(itertools.accumulate(changes), scratch)]


def _recycle(storages: Storages, private: set[Value], in_use: list[int]) -> None:
    """Hand a dead buffer to a later one of its size, wherever keeping it doesn't raise the peak."""
    peak = max(in_use)
    unclaimed = private - {each.reuses.value for each in storages.values() if each.reuses}
    dead = defaultdict(list)
    recyclable = (each for each in storages.values() if each.value in unclaimed)
    ending = deque(sorted(recyclable, key=lambda each: each.last))
    for new in storages.values():  # in the order of their first commands
        while ending and ending[0].last < new.first:
            old = ending.popleft()
            dead[_kind(old.value)].append(old)
        allocated = isinstance(new.value, Buffer) and new.value.source == "kernel" and not new.reuses
        if allocated and (spare := dead[_kind(new.value)]):
            waiting = range(spare[-1].last + 1, new.first)
            if len(waiting) <= LONGEST_WAIT and all(in_use[at] + new.nbytes <= peak for at in waiting):
                new.reuses = spare.pop()
                for at in waiting:
                    in_use[at] += new.nbytes


def _fill_arena(
    commands: Sequence[Command], storages: Storages, private: set[Value], destinations: dict[Call, Any]
) -> int:
    chains: dict[Value, list[Allocation]] = {}  # buffers that overwrite one another, by the last of them
    for each in storages.values():
        chains[each.value] = [*(chains.pop(each.reuses.value) if each.reuses else ()), each]

    def can_move(chain: list[Allocation]) -> bool:
        head = chain[0].value
        static = isinstance(head, Buffer) and isinstance(head.span, int)
        if not (static and all(each.value in private for each in chain)):
            return False
        command = commands[chain[0].first]
        if isinstance(command, Launch):
            return True
        return command.result is head and bool(bindings.out_form(command.target))

    movable = [chain for chain in chains.values() if can_move(chain)]
    devices = [chain[0].value.device for chain in movable if isinstance(chain[0].value, Buffer)]
    commonest = [device for device, _ in Counter(devices).most_common(1)]
    movable = [chain for chain, device in zip(movable, devices) if device in commonest]
    offsets, total = place([(chain[0].first, chain[-1].last, chain[0].nbytes) for chain in movable])
    for chain, offset in zip(movable, offsets):
        for each in chain:
            each.offset = offset
        if isinstance(call := commands[chain[0].first], Call):
            destinations[call] = bindings.out_form(call.target)
    return total
