"""The Triton module of one launch: a body alone, or several that divide the grid between them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfuse.backends.naming import QUOTED_LINES, describe
from fxfuse.backends.triton.codegen.body import Body, write_body
from fxfuse.backends.triton.codegen.indexing import Argument
from fxfuse.backends.triton.codegen.philox import PHILOX
from fxfuse.backends.triton.codegen.reductions import HELPERS
from fxfuse.backends.triton.codegen.values import TYPES, type_text
from fxfuse.backends.triton.source import KernelSource, Param
from fxfuse.backends.triton.tiling.packing import TritonLaunch
from fxfuse.backends.triton.tiling.tile import WARP, TritonTile
from fxfuse.ir.buffers import Value
from fxfuse.ir.index import is_strided
from fxfuse.ir.launches import ArgumentTable, Pointer, RenderedKernel, Scalar
from fxfuse.ir.sizes import Size
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.text import indented
from fxfuse.ir.traffic import traffic


@dataclass(frozen=True)
class TritonKernel(RenderedKernel):
    source: KernelSource
    tile: str  # of its largest part, such as "4x256, 4 warps"


def write_kernel(
    launch: TritonLaunch, overwriting: Collection[Value], specialization: Specialization, fast: bool
) -> TritonKernel:
    module = _Module(specialization)
    families: dict[Hashable, list[tuple[Body, Size]]] = defaultdict(list)
    for position, member in enumerate(launch.members):
        body = write_body(member, overwriting, specialization.is_narrow(member.kernel), fast)
        families[module.signature(body) if member.tabled else position].append((body, member.programs))
    members = [member for family in families.values() for member in family]
    if len(members) == 1:
        module.inline(members[0][0])
    else:
        module.branch(list(families.values()))
    name, ops, lines = describe(launch, _main(launch).kernel)
    text = module.text(name, lines[:QUOTED_LINES])
    asserts = "tl.device_assert(" in "".join(line for body, _ in members for line in body.lines)
    scatters = not all(is_strided(store.address) for each in launch.members for store in each.kernel.stores)
    params, constants = tuple(module.params), tuple(module.constants.items())
    exact = fast and _sums_lone_terms(launch)
    source = KernelSource(name, text, params, constants, launch.warps, fast, asserts, scatters, exact)
    moved = sum(body.bytes_moved for body, _ in members) + 8 * len(module.table)
    arguments = (
        (*module.arguments, ArgumentTable(tuple(module.table))) if module.table else tuple(module.arguments)
    )
    tile = f"{'x'.join(str(dim.block) for dim in _main(launch).dims) or 1}, {launch.warps} warps"
    grid = sum(programs for _, programs in members)
    return TritonKernel(name, arguments, grid, ops, lines, moved, source, tile)


def _sums_lone_terms(launch: TritonLaunch) -> bool:
    """Whether a thread may hold just one term of a sum, so that its first addition is of another thread's.

    An FMA would round only the other's product. The threads would then store different totals at one address.
    """
    return any(
        1 < dim.block <= launch.warps * WARP and not axes.isdisjoint(dim.axes)
        for member in launch.members
        for dim in member.dims
        for axes in member.kernel.reduced
    )


def _main(launch: TritonLaunch) -> TritonTile:
    return max(launch.members, key=lambda member: traffic(member.kernel))


class _Module:
    def __init__(self, specialization: Specialization) -> None:
        self.specialization = specialization
        self.params: list[Param] = []
        self.arguments: list[Pointer | Scalar] = []
        self.constants: dict[str, int] = {}
        self.table: list[Pointer | Scalar] = []
        self.functions: dict[str, str] = {}  # a name for the rest of each one's text
        self.lines = ["pid = tl.program_id(0)"]

    def quality(self, argument: Argument) -> Hashable:
        """What the compiler is told about an argument."""
        if isinstance(argument, Pointer):
            return argument.buffer.dtype, self.specialization.is_aligned(argument.buffer)
        return argument if isinstance(argument, Scalar) else self.specialization.factor(argument)

    def signature(self, body: Body) -> Hashable:
        blocks = tuple(value for name, value in body.arguments.items() if name.endswith("_BLOCK"))
        return body.lines, blocks, *map(self.quality, body.arguments.values())

    def direct(self, name: str, argument: Argument, index: torch.dtype) -> str:
        """Pass an argument as a parameter, and give the text for it."""
        if isinstance(argument, int):
            return str(argument)
        if isinstance(argument, Pointer):
            dtype, aligned = argument.buffer.dtype, self.specialization.is_aligned(argument.buffer)
            self.params.append(Param(name, f"*{TYPES[dtype][1]}", aligned))
            self.arguments.append(argument)
            return name
        scalar, factor = (argument, 1) if isinstance(argument, Scalar) else self.divided(argument, index)
        name = name if factor == 1 else f"{name}_BY_{factor}"
        self.params.append(Param(name, TYPES[scalar.dtype][1]))
        self.arguments.append(scalar)
        return name if factor == 1 else f"{name} * {factor}"

    def divided(self, size: Size, index: torch.dtype) -> tuple[Scalar, int]:
        """Multiplying a size back tells Triton that it is divisible, so that accesses can be wide."""
        factor = self.specialization.factor(size)
        source = str(size // factor) if isinstance(size, int) else f"{size}{f' // {factor}' * (factor > 1)}"
        return Scalar(source, index), factor

    def inline(self, body: Body) -> None:
        used = set(re.findall(r"\w+", "\n".join(body.lines)))
        for name, argument in _pointers_first(body):
            if name not in used:
                continue
            if isinstance(argument, int):
                self.constants[name] = argument
            elif (text := self.direct(name, argument, body.index_dtype)) != name:
                self.lines.append(f"{name} = {text}")
        self.lines += body.lines

    def branch(self, families: list[list[tuple[Body, Size]]]) -> None:
        start: Size = 0
        text = "0"
        for number, family in enumerate(families):
            own = "pid" if number == 0 else f"pid - {text}"
            start = start + sum(programs for _, programs in family)
            lines = self.call(number, own, family)
            if number < len(families) - 1:
                text = self.direct(f"END_{number}", start, torch.int32)
                self.lines.append(f"{'elif' if number else 'if'} pid < {text}:")
            elif number:
                self.lines.append("else:")
            self.lines += indented(lines) if len(families) > 1 else lines
        if self.table:
            self.params.append(Param("table_ptr", "*i64", True))

    def call(self, number: int, pid: str, family: list[tuple[Body, Size]]) -> list[str]:
        """Call a body's function. Arguments that differ within the family come from a row of the table."""
        body = family[0][0]
        entry = f"entry_{number}"
        starts = itertools.accumulate((programs for _, programs in family[:-1]), initial=0)
        columns: list[list[Any]] = [[Scalar(str(start), torch.int64) for start in starts]]
        lines, texts, header = [], [], ["pid"]
        for name, argument in _pointers_first(body):
            values = [each.arguments[name] for each, _ in family]
            same = all(value == argument for value in values)
            header.append(f"{name}: tl.constexpr" if same and isinstance(argument, int) else name)
            name = f"{name}_{number}"
            texts.append(self.direct(name, argument, body.index_dtype) if same else name)
            if not same:
                text, column = self.from_table(f"tl.load({entry} + {len(columns)})", values, body.index_dtype)
                lines.append(f"{name} = {text}")
                columns.append(column)
        if (count := len(family)) > 1:
            search = f"table_ptr + {len(self.table)}, {pid}, {count}, {len(columns)}, {count.bit_length()}"
            lines.insert(0, f"{entry} = find_entry({search})")
            pid += f" - tl.load({entry}).to(tl.int32)"
            self.table += [value for row in zip(*columns) for value in row]
        function = self.functions.setdefault(_definition(header, body.lines), f"part{len(self.functions)}")
        return [*lines, f"{function}({', '.join([pid, *texts])})"]

    def from_table(self, load: str, values: list[Any], index: torch.dtype) -> tuple[str, list[Any]]:
        """The text that gives an argument from its entry, and the column of such entries."""
        if isinstance(first := values[0], Pointer):
            text = f"{load}.to(tl.pointer_type({type_text(first.buffer.dtype)}))"
            return f"tl.multiple_of({text}, 16)" if self.specialization.is_aligned(
                first.buffer
            ) else text, values
        scalars, factors = zip(*(self.divided(value, torch.int64) for value in values))
        return f"{load}.to({type_text(index)}) * {factors[0]}".removesuffix(" * 1"), list(scalars)

    def text(self, name: str, quoted: Sequence[str]) -> str:
        header = [param.name for param in self.params]
        header += [f"{constant}: tl.constexpr = {value}" for constant, value in self.constants.items()]
        main = _definition(header, [*(f"# {line}" for line in quoted), *self.lines])
        functions = [f"@triton.jit\ndef {function}{rest}" for rest, function in self.functions.items()]
        code = "".join([*self.functions, *self.lines])
        helpers = [text + "\n" for helper, text in HELPERS.items() if helper in code]
        imports = "import triton\nimport triton.language as tl\n"
        if "libdevice." in "".join([code, *helpers]):
            imports += "from triton.language.extra import libdevice\n"
        if "opaque(" in code:
            helpers.append(_OPAQUE)
        if "philox(" in code:
            helpers.append(PHILOX)
        if self.table:
            helpers.append(_FIND_ENTRY)
        return "\n\n".join([imports, *helpers, *functions, f"@triton.jit\ndef {name}{main}"])


def _definition(parameters: Sequence[str], lines: Iterable[str]) -> str:
    """A function, from after its name."""
    signature = ", ".join(parameters)
    if len(signature) > 80:
        signature = "".join(f"\n    {each}," for each in parameters) + "\n"
    return f"({signature}):\n" + "".join(f"    {line}\n" for line in lines)


def _pointers_first(body: Body) -> list[tuple[str, Argument]]:
    return sorted(
        body.arguments.items(), key=lambda item: (not isinstance(item[1], Pointer), item[0].startswith("out"))
    )


# Triton tracks which integers are runs and multiples, to share work between lanes and to widen accesses. It
# gets that wrong for the quotient or remainder of a run that is negative (triton-lang/triton#7749) or broken.
_OPAQUE = """@triton.jit
def opaque(x):
    # The same value, of which Triton no longer assumes that it is a run. LLVM folds this away.
    return (x & -2) | (x & 1)
"""
_FIND_ENTRY = """@triton.jit
def find_entry(table_ptr, pid, COUNT: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr):
    # Each entry starts with its first program. Search for the last that doesn't start after this one.
    found = pid * 0
    for step in tl.static_range(STEPS):
        probe = tl.minimum(found + (1 << (STEPS - 1 - step)), COUNT - 1)
        found = tl.where(tl.load(table_ptr + probe * WIDTH) <= pid, probe, found)
    return table_ptr + found * WIDTH
"""
