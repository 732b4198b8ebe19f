"""Transposes that never leave the registers: each step loads a square, computes on it, and stores it.

The last square of a row or column overlaps the one before, so there are no edges to treat apart.
"""

from collections.abc import Collection
from dataclasses import replace

from fxfuse.backends.llvm.cpu import Cpu
from fxfuse.backends.llvm.prefetch import LINE
from fxfuse.backends.llvm.tiling import CpuTile, is_transposed
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import walk
from fxfuse.ir.sizes import at_most, hint, known_factor
from fxfuse.ir.steps import Kernel

LIGHT_CYCLES = 8  # Timed: of work for one vector. With more, blocks are faster
MOST_BYTES = 1 << 24  # Timed: of a tensor. From memory, blocks with prefetches are faster


def in_squares(tile: CpuTile, overwriting: Collection[Value], cpu: Cpu) -> CpuTile:
    """The tile as it is, unless it is a transposed one that gains by them."""
    kernel = tile.kernel
    if tile.schedule != "transposed" or not _is_light(kernel, cpu):
        return tile
    # Either axis could be the vectors'. The longer keeps to the same few runs of memory for more steps.
    *outer, rows, columns = tile.dims
    flipped = replace(tile, dims=(*outer, columns, rows), vector_axis=rows.axes[0])
    ways = [(each, turned[0]) for each in (tile, flipped) if len(turned := _turned(each)) == 1]
    if not ways:  # the registers hold one square
        return tile
    chosen, buffer = max(ways, key=lambda way: hint(way[0].dims[-1].size))
    side = LINE // buffer.dtype.itemsize
    is_line_in_register = cpu.instructions.register_bytes == LINE and side <= cpu.instructions.lanes
    if buffer.nbytes >= MOST_BYTES or not is_line_in_register:
        return tile
    may_overlap = not _is_in_place(kernel, overwriting)
    fits = lambda size: at_most(side, size) if may_overlap else known_factor(size) % side == 0
    if not (fits(rows.size) and fits(columns.size)):
        return tile
    square = (replace(dim, block=side) for dim in chosen.dims[-2:])
    return replace(chosen, dims=(*outer, *square), schedule="squares")


def _turned(tile: CpuTile) -> list[Buffer]:
    (across,) = tile.dims[-2].axes
    return [buffer for buffer, at in tile.kernel.accesses if is_transposed(at, across, tile.vector_axis)]


def _is_light(kernel: Kernel, cpu: Cpu) -> bool:
    return sum(cpu.op_cycles(x) for x in walk(kernel.roots) if x.op != "load") <= LIGHT_CYCLES


def _is_in_place(kernel: Kernel, overwriting: Collection[Value]) -> bool:
    """Then an element that two squares share would be updated twice."""
    read = {load.attr.storage for load in kernel.loads}
    return any(store.buffer in overwriting or store.buffer.storage in read for store in kernel.stores)
