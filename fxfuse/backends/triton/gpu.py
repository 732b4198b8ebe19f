"""The GPU that a plan is made for, and its cost model: a kernel's time, and the registers that a row takes.

The numbers are the H100's published figures, or estimates. None has been fitted to timings yet.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fxfuse.backends.triton.primitives import TRITON_PRIMITIVES
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr, is_scan, walk
from fxfuse.ir.hardware import Hardware
from fxfuse.ir.index import ZERO, extent, strides_of
from fxfuse.ir.layouts import by_stride, fastest
from fxfuse.ir.sizes import hint
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes, major_accesses, nbytes

SECTOR = 32  # the bytes that a GPU moves to or from memory at a time
REGISTER_BYTES = 4
ROW_SHARE = 0.5  # of the registers may hold a row: a float32 row of 32,768 is the longest that doesn't spill
LATE_SHARE = 0.25  # is live at a time, of what no reduction needs and so is loaded afterwards
INSTRUCTIONS = 128 * 1.7e9 * 0.7  # a second, for one multiprocessor: lanes, clock and the share achieved
DIVISION = {True: 4, False: 25}  # instructions for an integer division by a constant, and by a variable
ROWS_EACH, COLUMNS_EACH = 2, 8  # of a tile, in one thread
SCATTERED = 4  # instructions for a load that takes one element at a time, with its address
UNHIDDEN = 0.05  # of the arithmetic counts even under the memory time, so that a tie goes to less work


@dataclass(frozen=True)
class Gpu(Hardware):
    """Tests describe a small one, to reach every schedule with small tensors."""

    name: str = "NVIDIA H100"
    bandwidth: float = 3.0e12  # of a large device-to-device copy
    launch_seconds: float = 2e-6  # on a busy stream
    sector_bytes: int = SECTOR
    has_quick_gathers: bool = True
    capability: int = 90
    processors: int = 132
    registers: int = 65536  # in one multiprocessor
    max_programs: int | None = None  # blocks grow to keep a grid below this

    @staticmethod
    def of(device: torch.device) -> Gpu:
        found = torch.cuda.get_device_properties(device)
        capability = found.major * 10 + found.minor
        return replace(H100, name=found.name, capability=capability, processors=found.multi_processor_count)

    def seconds(self, kernel: Kernel) -> float:
        tiled = [*fast_axes(kernel)[:2], ZERO]  # a tile has room for two fast axes
        major = set(major_accesses(kernel))
        moved = 0.0
        for buffer, address in kernel.accesses:
            coalesced = (buffer, address) not in major or fastest(address) in tiled
            waste = _waste(buffer, address) if coalesced else SECTOR / buffer.dtype.itemsize
            moved += nbytes(buffer, address) * waste
        work = sum(_instructions(x, tiled[0]) * _evaluations(x, kernel, tiled[0]) for x in walk(kernel.roots))
        arithmetic = work / (self.processors * INSTRUCTIONS)
        return self.launch_seconds + max(moved / self.bandwidth, arithmetic) + UNHIDDEN * arithmetic

    def row_fits(self, kernel: Kernel, row: frozenset[Expr], elements: int) -> bool:
        return elements * live_words(kernel, row) <= self.registers * ROW_SHARE


H100 = Gpu()
# The interpreter's time goes by the number of programs, not by their size.
INTERPRETER = replace(H100, name="Triton's interpreter", max_programs=16)


def _waste(buffer: Buffer, address: Expr) -> float:
    """Bytes in the sectors touched, for each byte wanted."""
    run = 1
    for term, stride in by_stride(address):
        if abs(hint(stride)) > run:
            return max(1.0, min(SECTOR / buffer.dtype.itemsize, abs(hint(stride))) / run)
        run *= max(hint(extent(term)), 1)
    return 1.0


def _instructions(x: Expr, fast: Expr) -> float:
    if x.op in TRITON_PRIMITIVES:
        return TRITON_PRIMITIVES[x.op].cost * (2 if x.args[-1].dtype.itemsize == 8 else 1)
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


def live_words(kernel: Kernel, row: frozenset[Expr]) -> float:
    """Registers that each element of a row occupies while the row is being reduced."""
    live: set[Expr] = set()
    for x in walk(kernel.roots):
        if x.op == "reduce" and (x.attr[1] != row or is_scan(x)):
            live.add(x)  # an accumulator for each column, or a result for each element
        elif x.axes & row and any(each.attr[1] == row for each in x.reductions):
            live.update(arg for arg in x.args if arg.axes & row and not arg.reductions and arg.loads)
    reduced = {load for each in kernel.reductions for load in each.loads}
    share = lambda x: 1 if x.loads & reduced else LATE_SHARE
    return max(sum(max(x.dtype.itemsize / REGISTER_BYTES, 1) * share(x) for x in live), 1.0)
