"""When a reduction has too few rows to fill the GPU, and into how many parts it is then split."""

from __future__ import annotations

from fxfuse.backends.triton.gpu import SECTOR, Gpu
from fxfuse.backends.triton.tiling.tile import ROW_TILE, WIDEST_COLUMNS
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes, major_accesses, traffic

PROGRAMS_EACH = 4  # for each multiprocessor, so that a slow program doesn't leave the others idle
LINE = 128  # bytes of each row that a program should read, in a column reduction
CACHED = 8 << 20  # bytes that the kernel before has left in the L2 cache, where a sector of a row will do
PARTIALS_SHARE = 0.015  # of a kernel's traffic may go on partial results, beyond one program a processor
WORTH_SPLITTING = 4  # launches' worth of time saved: a lone program gets more than its share of the bus
GROWTH = 8  # how much larger than while tracing a dynamic size is expected to get


def count_parts(
    kernel: Kernel, over: frozenset[Expr], row: frozenset[Expr] | None, launches: int, gpu: Gpu
) -> int:
    """How many programs should share each result, if that costs `launches` more launches."""

    def expected(axes: frozenset[Expr]) -> int:
        return volume(axes) * (1 if all(isinstance(extent(each), int) for each in axes) else GROWTH)

    length, results = expected(over), expected(kernel.axes - over)
    width = min(access[0].dtype.itemsize for access in major_accesses(kernel))
    columns = any(each not in over for each in fast_axes(kernel))
    moved = traffic(kernel) * length * results / volume(kernel.axes)
    run = LINE if moved > CACHED else SECTOR
    rows = 1 if row else max(results * width // run, 1) if columns else results
    if moved / gpu.bandwidth * (gpu.processors / rows - 1) < WORTH_SPLITTING * launches * gpu.launch_seconds:
        return 1
    programs = 1 if row else -(-results // WIDEST_COLUMNS) if columns else results
    partials = 2 * results * sum(x.dtype.itemsize for x in kernel.reductions if x.attr[1] == over)
    enough = gpu.processors / rows * (1 if columns and not row else 2)  # the tile can still get narrower
    wanted = min(gpu.processors * PROGRAMS_EACH / programs, max(moved * PARTIALS_SHARE / partials, enough))
    return int(min(wanted, length * results / programs / (ROW_TILE * gpu.registers / 65536), length / 4))
