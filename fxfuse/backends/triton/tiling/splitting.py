"""When a reduction has too few rows to fill the GPU, and into how many parts it is then split."""

import math
from typing import NamedTuple

from fxfuse.backends.triton.gpu import H100, SECTOR, Gpu
from fxfuse.backends.triton.tiling.reductions import ROW_TILE, WIDEST_COLUMNS
from fxfuse.backends.triton.tiling.tile import PROGRAMS_TO_FILL
from fxfuse.fusion.forms import reduced_axes
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes, major_accesses, traffic

LINE = 128  # Fact: bytes in a line of the cache
CACHED = 8 << 20  # Judged: bytes that the kernel before has left in the L2 cache
GROWTH = 8  # Judged: how much larger than its hint a dynamic size is expected to get
WORTH_SPLITTING = 4  # Judged: launches' worth of time saved; a lone program gets over its share of the bus
PROGRAMS_EACH = 4  # Judged: for each processor, so that a slow program doesn't leave the others idle
PARTIALS_SHARE = 0.015  # Judged: of a kernel's traffic may go on partial results, once the GPU is filled
SHORTEST_PART = 4  # Judged: elements that are reduced to each partial result


class Programs(NamedTuple):
    """Those that the reduction has for each of its parts."""

    usual: int
    most: int  # with its narrowest tile
    to_fill: int  # how many of those each processor needs


def split_columns(kernel: Kernel, columns: int, moved: float) -> Programs:
    """Each takes several. It should read whole lines of them, though from the cache a sector will do."""
    itemsize = min(buffer.dtype.itemsize for buffer, _ in major_accesses(kernel))
    most = max(columns * itemsize // (LINE if moved > CACHED else SECTOR), 1)
    return Programs(usual=math.ceil(columns / WIDEST_COLUMNS), most=most, to_fill=1)


def count_parts(kernel: Kernel, launches: int, gpu: Gpu) -> int:
    """How many programs should share each result, if that costs `launches` more launches."""
    over, persistent_row = reduced_axes(kernel)
    length, results = _expected(over), _expected(kernel.axes - over)
    moved = traffic(kernel) * length * results / volume(kernel.axes)
    if persistent_row or over.issuperset(fast_axes(kernel)):
        # Each row has its own program. With rows and columns, one program has all the columns.
        rows = 1 if persistent_row else results
        programs = Programs(usual=rows, most=rows, to_fill=PROGRAMS_TO_FILL)
    else:
        programs = split_columns(kernel, results, moved)

    seconds_saved = moved / gpu.bandwidth * (gpu.processors / programs.most - 1)
    if seconds_saved < WORTH_SPLITTING * launches * gpu.launch_seconds:
        return 1
    # Each part's results are written, and read again.
    part_bytes = 2 * results * sum(x.dtype.itemsize for x in kernel.reductions if x.attr[1] == over)
    affordable = moved * PARTIALS_SHARE / part_bytes
    filling = gpu.processors / programs.most * programs.to_fill
    balanced = gpu.processors * PROGRAMS_EACH / programs.usual
    whole_tiles = length * results / programs.usual / (ROW_TILE * gpu.registers / H100.registers)
    return int(min(max(affordable, filling), balanced, whole_tiles, length / SHORTEST_PART))


def _expected(axes: frozenset[Expr]) -> int:
    return volume(axes) * (1 if all(isinstance(extent(each), int) for each in axes) else GROWTH)
