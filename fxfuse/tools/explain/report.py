"""What `explain` returns."""

from __future__ import annotations

import functools
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

from fxfuse.backends.llvm import jit
from fxfuse.backends.llvm.codegen.kernel import LlvmKernel
from fxfuse.backends.llvm.cpu import Cpu, InstructionSet
from fxfuse.backends.triton.build import Binary, build
from fxfuse.backends.triton.codegen.kernel import TritonKernel
from fxfuse.backends.triton.gpu import Gpu
from fxfuse.backends.triton.source import KernelSource
from fxfuse.ir.buffers import Buffer, View
from fxfuse.ir.decisions import Decision
from fxfuse.ir.hardware import Hardware
from fxfuse.ir.launches import ArgumentTable, Launch
from fxfuse.ir.sizes import hint
from fxfuse.ir.steps import Call, Origin, values_in
from fxfuse.schedule.plan import Plan
from fxfuse.schedule.program import Program

COLUMNS = "graph", "runs", "ops, or why it is eager", "MB", "source"
SHOWN_LINES = 3  # of the user's, in a row of the table


@dataclass(frozen=True)
class KernelLaunch:
    """One launch of generated code."""

    name: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    bytes_moved: int
    grid: int
    graph: str
    apart: tuple[str, ...]  # why it wasn't merged with the kernels whose results it reads
    source: str = field(repr=False)


@dataclass(frozen=True)
class CpuLaunch(KernelLaunch):
    instructions: InstructionSet = field(repr=False)

    @property
    def assembly(self) -> str:
        return jit.assembly(self.source, self.instructions)


@dataclass(frozen=True)
class GpuLaunch(KernelLaunch):
    compiled_from: KernelSource = field(repr=False)
    capability: int = field(repr=False)

    @property
    def warps(self) -> int:
        return self.compiled_from.warps

    @functools.cached_property
    def binary(self) -> Binary:
        (built,) = build([self.compiled_from], self.capability)
        if isinstance(built, Exception):
            raise built
        return built

    @property
    def registers(self) -> int:
        return self.binary.registers

    @property
    def spills(self) -> int:
        return self.binary.spills


@dataclass(frozen=True)
class EagerCall:
    op: str
    reason: str
    lines: tuple[str, ...]
    bytes_moved: int
    graph: str


class Programs(tuple[Program, ...]):
    def __str__(self) -> str:
        return "\n\n".join(map(str, self))


@dataclass(frozen=True, repr=False)
class Report:
    steps: tuple[KernelLaunch | EagerCall, ...]
    rewrites: list[str]
    programs: Programs
    hardware: str
    seconds: float  # from ATen graphs to kernel source

    @staticmethod
    def of(plans: Sequence[Plan], rewrites: list[str], hardware: Hardware, seconds: float) -> Report:
        # Backward graphs run after all the forward ones, the last first.
        ordered = [each for each in plans if each.program.name != "backward"]
        ordered += [each for each in plans[::-1] if each.program.name == "backward"]
        steps = tuple(step for each in ordered for step in _steps(each, hardware))
        return Report(steps, rewrites, Programs(each.program for each in ordered), hardware.name, seconds)

    @property
    def kernels(self) -> list[KernelLaunch]:
        return [step for step in self.steps if isinstance(step, KernelLaunch)]

    @property
    def eager_calls(self) -> list[EagerCall]:
        return [step for step in self.steps if isinstance(step, EagerCall)]

    @property
    def decisions(self) -> list[Decision]:
        """Each move that the `policy` option's function was asked about."""
        return [decision for program in self.programs for decision in program.graph.decisions]

    @property
    def launches(self) -> int:
        return len(self.steps)

    @property
    def bytes_moved(self) -> int:
        return sum(step.bytes_moved for step in self.steps)

    @property
    def program(self) -> Programs:
        return self.programs

    @property
    def peak_bytes(self) -> int:
        """What a graph returns is taken to stay live. A backward frees what was saved for it as it goes."""
        kept = peak = 0
        for program in self.programs:
            peak = max(peak, kept + program.peak_bytes)
            kept += program.kept_bytes
        return peak

    def __str__(self) -> str:
        rows = [_row(step) for step in self.steps]
        table = tabulate(rows, COLUMNS, disable_numparse=True)
        notes = [f"{step.name} {note}" for step in self.kernels for note in step.apart]
        summary = (
            f"Plan for {self.hardware}: launches {self.launches} ({len(self.kernels)} generated,"
            f" {len(self.eager_calls)} eager), {self.bytes_moved / 1e6:,.2f} MB moved,"
            f" {self.peak_bytes / 1e6:,.2f} MB at the peak."
        )
        fired = [f"{name} x{self.rewrites.count(name)}" for name in dict.fromkeys(self.rewrites)]
        if fired:
            notes.append(f"Rewrites: {', '.join(fired)}")
        notes += [f"The policy {decision}" for decision in self.decisions if decision.overrules]
        return "\n".join([table, "", *dict.fromkeys(notes), summary])

    __repr__ = __str__


def _row(step: KernelLaunch | EagerCall) -> tuple[str, ...]:
    if isinstance(step, KernelLaunch):
        runs, what = step.name, textwrap.fill(" ".join(dict.fromkeys(step.ops)), 48)
    else:
        runs, what = f"eager {step.op}", step.reason
    lines = [textwrap.shorten(line, 72, placeholder=" ...") for line in step.lines]
    return step.graph, runs, what, f"{step.bytes_moved / 1e6:,.2f}", "\n".join(first_few(lines, SHOWN_LINES))


def first_few(lines: list[str], count: int) -> list[str]:
    return lines if len(lines) <= count else [*lines[:count], f"and {len(lines) - count} more"]


def _steps(plan: Plan, hardware: Hardware) -> Iterator[KernelLaunch | EagerCall]:
    program = plan.program
    apart = _why_apart(plan)
    for command in program.commands:
        if isinstance(command, Launch):
            made = plan.kernels[command]
            for table in (each for each in made.arguments if isinstance(each, ArgumentTable)):
                reason = "copies a table of addresses to the GPU, only when one has changed"
                yield EagerCall("upload_table", reason, (), 8 * len(table.entries), program.name)
            details = made.bytes_moved, hint(made.grid), program.name, tuple(dict.fromkeys(apart[command]))
            common = made.name, made.ops, made.lines, *details
            if isinstance(made, LlvmKernel) and isinstance(hardware, Cpu):
                yield CpuLaunch(*common, made.text, hardware.instructions)
            else:
                assert isinstance(made, TritonKernel) and isinstance(hardware, Gpu)
                yield GpuLaunch(*common, made.source.text, made.source, hardware.capability)
        elif command.reason is not None:
            lines = (command.origin.line,) * bool(command.origin.line)
            yield EagerCall(str(command.target), command.reason, lines, _bytes_moved(command), program.name)


def _why_apart(plan: Plan) -> dict[Launch, list[str]]:
    """For each launch, about those before it that it reads with no eager call in between."""
    launch_of: dict[Origin, list[Launch]] = defaultdict(list)
    calls_before, calls = {}, 0
    for command in plan.program.commands:
        calls_before[command] = calls = calls + (isinstance(command, Call) and command.reason is not None)
        for origin in command.origins if isinstance(command, Launch) else ():
            launch_of[origin].append(command)  # type: ignore[arg-type]
    apart: dict[Launch, list[str]] = defaultdict(list)
    for first, second, reason in plan.program.graph.apart:
        for a, b in itertools.product(launch_of[first], launch_of[second]):
            if calls_before[a] == calls_before[b] and not set(a.writes).isdisjoint(b.reads) and a is not b:
                apart[b].append(f"stays apart from {plan.kernels[a].name}: {reason}")
    return apart


def _bytes_moved(call: Call) -> int:
    operands = {operand for operand in call.operands if isinstance(operand, View)}
    results = [each for each in values_in(call.result) if isinstance(each, Buffer)]
    return sum(each.nbytes for each in operands) + sum(each.nbytes for each in results)
