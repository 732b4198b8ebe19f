"""A compiled graph, ready to be written out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.launches import Command, Launch
from fxfuse.ir.steps import Call, Graph, values_in


@dataclass
class Allocation:
    """The memory of one value and its later versions. `first` and `last` are positions of commands."""

    value: Value
    name: str
    first: int  # -1 for an argument
    last: int  # one past the last command for an output
    reuses: Allocation | None = None  # it takes over that memory, in the command that last reads it or later
    offset: int | None = None  # in bytes, if it lives in the arena

    @property
    def borrows(self) -> bool:
        """It takes a saved tensor's memory, on the calls in which nothing else holds that."""
        return self.reuses is not None and self.reuses.first < 0

    @property
    def nbytes(self) -> int:
        return self.value.nbytes if isinstance(self.value, Buffer) else 0


@dataclass(frozen=True)
class Program:
    graph: Graph
    commands: tuple[Command, ...]
    storages: Mapping[Value, Allocation]
    arena_bytes: int = 0
    peak_bytes: int = 0  # the most memory live at once, arguments left out
    kept_bytes: int = 0  # what is still live when it returns
    destinations: Mapping[Call, Any] = field(default_factory=dict)  # the in-place or `out=` form of a call
    needed: tuple[int, ...] = ()  # bytes during each command and after the last, if no dead buffer is kept

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def allocations(self) -> list[Allocation]:
        return [each for each in self.storages.values() if each.first >= 0 and isinstance(each.value, Buffer)]

    @property
    def launches(self) -> dict[int, Launch]:
        return {at: command for at, command in enumerate(self.commands) if isinstance(command, Launch)}

    def overwriting(self, launch: Launch) -> set[Value]:
        """The buffers that it writes over its own operands."""
        written = (self.storages[value.storage] for value in launch.writes)
        return {each.value for each in written if each.reuses and each.reuses.last == each.first}

    def names(self, values: Any) -> str:
        return ", ".join(dict.fromkeys(self.storages[value.storage].name for value in values))

    def __str__(self) -> str:
        from tabulate import tabulate

        written = {value.storage for command in self.commands for value in command.writes}
        roles = {
            "in": [value for value in self.graph.inputs if value not in written],
            "in-out": [value for value in self.graph.inputs if value in written],
            "out": values_in(self.graph.outputs),
        }
        commands = [
            (position, self.names(command.writes), _title(command), self.names(command.reads))
            for position, command in enumerate(self.commands)
        ]
        buffers = [
            (each.name, each.nbytes, each.offset, f"{each.first}..{each.last}", self._sharing(each))
            for each in self.allocations
        ]
        summary = "; ".join(f"{role} {self.names(values)}" for role, values in roles.items() if values)
        command_table = tabulate(commands, ["#", "writes", "command", "reads"], disable_numparse=True)
        buffer_table = tabulate(buffers, ["buffer", "bytes", "offset", "live", "aliases"])
        return f"{self.name}: {summary}\n{command_table}\n{buffer_table}"

    def _sharing(self, allocation: Allocation) -> str:
        return allocation.reuses.name if allocation.reuses else self.names(allocation.value.aliases)


def _title(command: Command) -> str:
    if isinstance(command, Call):
        return f"call {command.origin.op}"
    return "launch " + " ".join(dict.fromkeys(origin.op for origin in command.origins))
