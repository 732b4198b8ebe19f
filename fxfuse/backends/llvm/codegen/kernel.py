"""The LLVM module of one launch."""

import functools
import itertools
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from fxfuse.backends.llvm import prefetch
from fxfuse.backends.llvm.codegen.batch import write_batch
from fxfuse.backends.llvm.codegen.body import Body
from fxfuse.backends.llvm.codegen.builder import Builder, Val, constant
from fxfuse.backends.llvm.codegen.module import BEGIN, END, Module, write_module
from fxfuse.backends.llvm.codegen.parameters import Parameters
from fxfuse.backends.llvm.codegen.twins import Twin
from fxfuse.backends.llvm.codegen.values import Values
from fxfuse.backends.llvm.cpu import MOST_LANES, Cpu
from fxfuse.backends.llvm.squares import in_squares
from fxfuse.backends.llvm.statements import Loops
from fxfuse.backends.llvm.strips import plan_strips
from fxfuse.backends.llvm.tiling import CpuTile, choose_tile, count_independent_loops, scatters
from fxfuse.backends.naming import QUOTED_LINES, describe
from fxfuse.collection import remembered
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.index import axis, extent
from fxfuse.ir.launches import Launch, Pointer, RenderedKernel, Scalar
from fxfuse.ir.sizes import power_of_two_above, product, symbol
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import volume
from fxfuse.ir.traffic import nbytes


@dataclass(frozen=True)
class LlvmKernel(RenderedKernel):
    module: str  # equal ones share their machine code
    messages: tuple[str, ...]  # of its asserts. `run` returns a position in this, counted from 1, or else 0
    tile: str

    @property
    def text(self) -> str:
        return "".join(f"; {line}\n" for line in (self.name, *self.lines[:QUOTED_LINES])) + self.module


def write_kernel(
    launch: Launch, overwriting: Collection[Value], specialization: Specialization, cpu: Cpu
) -> LlvmKernel:
    tiles = [in_squares(tile, overwriting, cpu) for tile in launch.members if isinstance(tile, CpuTile)]
    codes = [_own_code(Twin.of(tile, overwriting, specialization, cpu)) for tile in tiles]
    main = max(tiles, key=_bytes_moved)
    name, ops, lines = describe(launch, main.kernel)
    if len(tiles) == 1:
        shape = "x".join(str(dim.block) for dim in main.dims if dim.block > 1)
        module, label = codes[0].module, f"{main.schedule} {shape}".strip()
    else:
        assert not any(code.messages for code in codes)
        starts = list(itertools.accumulate((len(code.arguments) for code in codes), initial=0))
        cycles_each = statistics.fmean(cpu.running_cycles(tile.kernel) for tile in tiles)
        grain = math.ceil(cpu.least_shared / max(cycles_each, 1))
        module, label = write_batch([code.module for code in codes], starts, grain), f"batch of {len(tiles)}"
    arguments, moved = tuple(x for code in codes for x in code.arguments), sum(map(_bytes_moved, tiles))
    return LlvmKernel(name, arguments, 1, ops, lines, moved, module.text, codes[0].messages, label)


class _Code(NamedTuple):
    module: Module
    messages: tuple[str, ...]
    arguments: list[Pointer | Scalar]
    buffers: tuple[Buffer, ...]  # of the twin that it was written for


def _own_code(twin: Twin) -> _Code:
    """With its own buffers as the arguments, though the code may have been written for an equal twin."""
    code = _write_code(twin)
    own = dict(zip(code.buffers, twin.buffers))
    arguments = [Pointer(own[x.buffer], x.offset) if isinstance(x, Pointer) else x for x in code.arguments]
    return code._replace(arguments=arguments, buffers=twin.buffers)


@remembered
def _write_code(twin: Twin) -> _Code:
    cpu, specialization = twin.cpu, twin.specialization
    tile, narrow = _of_any_length(twin.tile, cpu), specialization.is_narrow(twin.tile.kernel)
    grid, scratch = plan_strips(tile, twin.overwriting, specialization, cpu)
    if scatters(tile.kernel):  # threads share only the loops in which no two steps can meet
        shared = count_independent_loops(tile)
        grid = Loops(grid.ranges[:shared], (Loops(grid.ranges[shared:], grid.body),))
    declarations: dict[str, None] = {}
    arguments: list[Pointer | Scalar] = []
    least = prefetch.least_bytes(tile.schedule)

    def function(buffers: dict[Buffer, int]) -> Body:
        b = Builder(declarations)
        parameters = Parameters(b, tile.kernel, arguments)
        return Body(Values(b, parameters, cpu.instructions, buffers, narrow, least))

    body, entry = function(scratch), function({})
    body.share(grid, BEGIN, END)
    steps = functools.reduce(
        functools.partial(entry.b.binary, "mul"), map(entry.steps, grid.ranges), constant(1)
    )
    grain = _grain(entry, steps, tile, cpu) if grid.ranges else None
    module = write_module(body.b, entry.b, steps, grain)
    return _Code(module, tuple(body.values.messages), arguments, twin.buffers)


def _of_any_length(tile: CpuTile, cpu: Cpu) -> CpuTile:
    """A flat kernel gains nothing by knowing its length, and an optimizer's differ only in that."""
    length = extent(tile.vector_axis)
    is_flat = len(tile.kernel.axes) == 1 and not tile.kernel.reduced
    if not (is_flat and isinstance(length, int) and length >= MOST_LANES):
        return tile
    factor = MOST_LANES if length % MOST_LANES == 0 else 1
    any_length = symbol(f"({length // factor})", length // factor) * factor
    return choose_tile(tile.kernel.substituted({tile.vector_axis: axis(any_length)}), cpu)


def _grain(entry: Body, steps: Val, tile: CpuTile, cpu: Cpu) -> Val:
    """The fewest steps that are worth a thread."""
    b, kernel = entry.b, tile.kernel
    cycles_each = cpu.running_cycles(kernel) / volume(kernel.axes)
    least = power_of_two_above(math.ceil(cpu.least_shared / cycles_each))  # elements
    elements = b.intrinsic("smax", entry.values.size(product(map(extent, kernel.axes))), 1)
    return b.binary("add", b.binary("udiv", b.binary("mul", steps, least), elements), 1)


def _bytes_moved(tile: CpuTile) -> int:
    """A second pass over a row, and the overlap of windows, come from the cache."""
    touched: dict[tuple[bool, Value], int] = {}
    for position, (buffer, address) in enumerate(tile.kernel.accesses):
        key = position < len(tile.kernel.stores), buffer
        touched[key] = min(touched.get(key, 0) + nbytes(buffer, address), buffer.nbytes)
    return sum(touched.values())
