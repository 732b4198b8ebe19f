"""Choices for the passes along one row: how wide its vectors are, and which values it keeps."""

import math
from collections.abc import Collection

from fxfuse.backends.llvm.cpu import AVX512, Cpu, lane_stride
from fxfuse.backends.llvm.statements import Range
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import INDEX, Expr, in_order, walk
from fxfuse.ir.index import extent
from fxfuse.ir.sizes import hint, known_factor, power_of_two_above
from fxfuse.ir.steps import Kernel
from fxfuse.ir.traffic import major_accesses

UNROLLED = 4  # Timed: registers that hold one value, whose chains of instructions then overlap
UNROLLED_CYCLES = 400  # Timed: the work of a loop's body up to which it is unrolled
STREAMED = 12  # Timed: registers' worth of memory that one step touches. An L1 cache has no more ways
MOST_ROWS, LIGHT_CYCLES = 8, 100  # Timed: for one step to add to its columns' totals, and their work
STEP_OVERHEAD = 0.5  # Judged: of one register's work, for each step of a loop
WORTH_KEEPING = 4.0  # Judged: cycles that a value must cost, to be kept from one pass over a row to the next


def is_one_vector(kernel: Kernel, axes: tuple[Expr, ...], cpu: Cpu) -> bool:
    """Whether it reduces a row that is short enough to stay in registers."""
    length = extent(axes[-1])
    is_short = len(axes) == 1 and isinstance(length, int) and length <= UNROLLED * cpu.instructions.lanes
    return is_short and bool(kernel.reductions)


def count_lanes(kernel: Kernel, vector: Expr, scratch: Collection[Buffer], cpu: Cpu) -> int:
    """Whole registers: as many as the work leaves room for, unless that wastes much at the row's end."""
    native, length = cpu.instructions.lanes, extent(vector)
    if isinstance(length, int) and length <= native:
        return power_of_two_above(length)
    if any(lane_stride(address, vector) is None for _, address in kernel.accesses):
        return native  # gathers gain nothing by more, and short vectors are more often consecutive
    work = sum(_cycles(x, vector, cpu) for x in walk(kernel.roots) if vector in x.axes)
    totals = sum(max(x.dtype.itemsize // 4, 1) for x in kernel.reductions)  # their registers
    most = min(UNROLLED_CYCLES / (work or 1), cpu.instructions.registers / 2 / (totals or 1))
    counts = [UNROLLED, 2]
    # Narrow elements wait for arithmetic and not for memory, so they gain by twice as many chains.
    is_narrow = all(buffer.dtype.itemsize <= 2 for buffer, _ in major_accesses(kernel))
    if is_narrow and not kernel.reductions and cpu.instructions == AVX512:
        counts.insert(0, 2 * UNROLLED)
    streamed = sum(buffer.dtype.itemsize / 4 for buffer, _ in major_accesses(kernel) if buffer not in scratch)
    most = min(most, max(STREAMED / (streamed or 1), 2))
    choices = [native * count for count in counts if count <= most] + [native]
    cost = lambda lanes: math.ceil(max(hint(length), 1) / lanes) * (lanes + STEP_OVERHEAD * native)
    return min(choices, key=cost)


def rows_at_once(rows: Range, totals: list[Expr], cpu: Cpu) -> int:
    """How many rows to add to these totals in one step. It divides them, so none are left over."""
    work = sum(cpu.op_cycles(x) for x in walk(totals) if x.axes)
    is_plain = rows.block == 1 and not any(x.reductions for x in totals)
    most = min(MOST_ROWS, int(LIGHT_CYCLES / (work or 1))) if is_plain else 1
    return max((count for count in range(2, most + 1) if known_factor(rows.size) % count == 0), default=1)


def worth_keeping(kernel: Kernel, vector: Expr, elements: int, cpu: Cpu) -> list[Expr]:
    """The costly values that one pass computes and a later one needs, such as a softmax's powers."""
    early = set(walk([x.args[0] for x in kernel.reductions]))
    users = [x for x in walk(kernel.roots) if x.op != "reduce"]
    carried = early.intersection(x for user in users for x in user.args if x.reductions < user.reductions)
    chosen: list[Expr] = []
    room = cpu.row_bytes / elements
    for x in in_order(each for each in carried if vector in each.axes and each.dtype != INDEX):
        recomputed = walk([x], lambda each: each in chosen or vector not in each.axes)
        cycles = sum(_cycles(each, vector, cpu) for each in recomputed)
        if cycles >= WORTH_KEEPING and x.dtype.itemsize <= room:
            chosen.append(x)
            room -= x.dtype.itemsize
    return chosen


def _cycles(x: Expr, vector: Expr, cpu: Cpu) -> float:
    is_gathered = x.op == "load" and lane_stride(x.args[0], vector) not in (0, 1)
    return cpu.instructions.lanes if is_gathered else cpu.op_cycles(x)
