"""The cost model: what a kernel takes, from its bytes, arithmetic, registers and launch.

Its constants come from the H100's published figures. None has been fitted to timings yet.
"""

from __future__ import annotations

from fxfuse.backends.triton.gpu import SECTOR, Gpu
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr, walk
from fxfuse.ir.index import ZERO, extent, strides_of
from fxfuse.ir.layouts import by_stride, fastest
from fxfuse.ir.primitives import PRIMITIVES
from fxfuse.ir.sizes import hint
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes, major_accesses, nbytes

INSTRUCTIONS = 128 * 1.7e9 * 0.7  # a second, for one multiprocessor: lanes, clock and the share achieved
DIVISION = {True: 4, False: 25}  # instructions for an integer division by a constant, and by a variable
ROWS_EACH, COLUMNS_EACH = 2, 8  # of a tile, in one thread
SCATTERED = 4  # instructions for a load that takes one element at a time, with its address
UNHIDDEN = 0.05  # of the arithmetic counts even under the memory time, so that a tie goes to less work


def _waste(buffer: Buffer, address: Expr) -> float:
    """Bytes in the sectors touched, for each byte wanted."""
    run = 1
    for term, stride in by_stride(address):
        if abs(hint(stride)) > run:
            return max(1.0, min(SECTOR / buffer.dtype.itemsize, abs(hint(stride))) / run)
        run *= max(hint(extent(term)), 1)
    return 1.0


def _instructions(x: Expr, fast: Expr) -> float:
    if x.op in PRIMITIVES:
        return PRIMITIVES[x.op].cost * (2 if x.args[-1].dtype.itemsize == 8 else 1)
    if x.op in ("quot", "rem"):
        return DIVISION[isinstance(x.attr[-1], int)]
    if x.op == "load":
        return 1 if strides_of(x.args[0]).get(fast) == 1 else SCATTERED
    return x.op in ("cast", "inside", "reduce")


def _evaluations(x: Expr, kernel: Kernel, fast: Expr) -> float:
    """A value that is broadcast is still computed by every thread that needs it."""
    domain = volume(kernel.axes)
    if x.reductions and x.op != "reduce" and not any(over & x.axes for over in kernel.reduced):
        return volume(x.axes)
    if x.op == "reduce" or (fast in x.axes and len(x.axes) > 1):
        return domain
    return max(volume(x.axes), domain / (ROWS_EACH if fast in x.axes else COLUMNS_EACH))


def seconds(kernel: Kernel, gpu: Gpu) -> float:
    tiled = [*fast_axes(kernel)[:2], ZERO]  # a tile has room for two fast axes
    major = set(major_accesses(kernel))
    moved = 0.0
    for buffer, address in kernel.accesses:
        coalesced = (buffer, address) not in major or fastest(address) in tiled
        waste = _waste(buffer, address) if coalesced else SECTOR / buffer.dtype.itemsize
        moved += nbytes(buffer, address) * waste
    work = sum(_instructions(x, tiled[0]) * _evaluations(x, kernel, tiled[0]) for x in walk(kernel.roots))
    arithmetic = work / (gpu.processors * INSTRUCTIONS)
    return gpu.launch_seconds + max(moved / gpu.bandwidth, arithmetic) + UNHIDDEN * arithmetic


def live_words(kernel: Kernel, row: frozenset[Expr]) -> float:
    """Registers that each element of a row occupies while the row is being reduced."""
    held: set[Expr] = set()
    for x in walk(kernel.roots):
        if x.op == "reduce" and x.attr[1] != row:
            held.add(x)  # an accumulator for each column
        elif x.axes & row and any(each.attr[1] == row for each in x.reductions):
            held.update(arg for arg in x.args if arg.axes & row and not arg.reductions and arg.loads)
    reduced = {load for each in kernel.reductions for load in each.loads}
    # What no reduction needs is loaded afterwards, and only a part of it at a time.
    words = sum(max(x.dtype.itemsize / 4, 1) * (1 if x.loads & reduced else 0.25) for x in held)
    return max(words, 1.0)


def row_fits(kernel: Kernel, row: frozenset[Expr], elements: int, gpu: Gpu) -> bool:
    """A half of the registers hold the row: a float32 row of 32,768 is the longest that doesn't spill."""
    return elements * live_words(kernel, row) <= gpu.registers / 2
