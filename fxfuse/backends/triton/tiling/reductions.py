"""The schedules of a kernel that reduces. A row is what is reduced to one result.

Where memory runs across the rows they are called columns, and a program takes several side by side.
"""

import math
from functools import cached_property

from fxfuse.backends.triton.gpu import SECTOR, Gpu, live_words
from fxfuse.backends.triton.tiling.tile import (
    LARGE,
    PROGRAMS_TO_FILL,
    USUAL_WARPS,
    VECTOR_BYTES,
    WARP,
    TritonTile,
    fastest_last,
    largest_block,
    present,
    vector_width,
)
from fxfuse.fusion.forms import needs_second_pass, reduced_axes, with_loop_over
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent
from fxfuse.ir.launches import Dim
from fxfuse.ir.reductions import CENTRE
from fxfuse.ir.sizes import hint, power_of_two_above, power_of_two_below, product
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes

PER_THREAD = 16  # Judged: elements of a persistent tile in each thread, until it has the most warps
MOST_ROW_WARPS = 16  # Fact: with more, a thread could have only 64 registers
ROW_TILE = USUAL_WARPS * WARP * PER_THREAD  # the elements that a program usually takes at a time
WIDEST_COLUMNS = 256  # Fact: a warp reads this many 16-bit elements in one access
LONGEST_WHOLE = 4096  # Judged: a longer row that is read only once is looped
USUAL_LOADS = 4  # Judged: with twice as many, LONGEST_WHOLE is halved
USUAL_WORDS = 2  # Judged: of registers for each element; with twice as many, ROW_TILE is halved
MANY_ROWS_ELEMENTS = 2 * LARGE  # Judged: from this size on, even programs of one warp fill the GPU
MANY_ROWS_WORDS = 48  # Judged: of a row in a thread; at some 96 registers in all, enough loads are under way
BUSY_BYTES = 32 << 10  # Judged: of loads under way for each processor, from 3 TB/s and 1.4 µs of latency
TWO_VECTORS_WORDS = 32  # Judged: a thread takes two vectors in each step of a loop, if one takes no more
LOOP_WARPS = {64: 16, 96: 8, math.inf: 4}  # Judged: the most warps, by the words that a thread keeps
LOOP_REGISTERS = 8  # Judged: of the processor's, for each element of a step. It binds only on a small GPU


class Reduction:
    """What the schedules need to know of the kernel.

    A program takes one element of the `batch` axes, `width` of the `kept`, a block of the `long` and all of
    the `short`. The last two are reduced.
    """

    def __init__(self, kernel: Kernel, gpu: Gpu, specialization: Specialization) -> None:
        self.kernel, self.gpu, self.specialization = kernel, gpu, specialization
        (self.over,) = kernel.reduced
        self.vector, self.fast = vector_width(kernel), fast_axes(kernel)[:2]
        self.looping = with_loop_over(kernel, self.over)
        self.reads_twice = needs_second_pass(self.looping, self.over)
        self.batch: tuple[Expr, ...] = ()
        self.kept, self.short = fastest_last(kernel, kernel.axes - self.over), Dim((), 1)
        rows = product(map(extent, self.kept))
        self.rows = rows if isinstance(rows, int) else max(hint(rows), LARGE // volume(self.over))
        self.width = self.least_width = 1
        self.columns = [each for each in self.fast if each in self.kept]
        if self.columns:
            self.least_width = min(largest_block(self.kept), self.vector * SECTOR // VECTOR_BYTES)  # a sector
            if largest_block(self.columns[:1]) >= WARP:  # they need no other axis beside them
                self.batch, self.kept = self.kept[:-1], self.kept[-1:]
            self.width = self.filling(WIDEST_COLUMNS)
        elif len(self.fast) == 2:  # memory runs along two reduced axes, so each needs a dimension of its own
            whole = [Dim((each,), largest_block([each]), "persistent") for each in self.fast]
            short = [dim for dim in whole if isinstance(dim.size, int) and dim.block <= WIDEST_COLUMNS]
            self.short = min(short, key=lambda dim: dim.block, default=self.short)
        self.long = tuple(each for each in fastest_last(kernel, self.over) if each not in self.short.axes)

    def filling(self, most: int) -> int:
        """Rows for each program: fewer than `most` if that would leave processors idle."""
        spread = power_of_two_below(self.rows / (self.gpu.processors * PROGRAMS_TO_FILL))
        return max(self.least_width, min(most, largest_block(self.kept), spread))

    @cached_property
    def persistent_length(self) -> int | None:
        """A bound on the length of the long axes, if a program should hold them whole."""
        bound = self.specialization.bound(product(map(extent, self.long)))
        if not bound or any(x.attr[0] in CENTRE for x in self.kernel.reductions):  # which need a loop
            return None
        row = power_of_two_above(bound) * self.short.block
        longest = LONGEST_WHOLE // power_of_two_below(len(self.kernel.loads) / USUAL_LOADS)
        pays = self.reads_twice or row * self.width <= longest
        return bound if pays and self.gpu.row_fits(self.kernel, self.over, row * self.least_width) else None

    def tile(self, width: int, long: Dim, warps: int, schedule: str | None = None) -> TritonTile:
        along, across = (long, *present(self.short)), present(Dim(self.kept, width))
        inner = along + across if self.columns and self.fast[0] in self.columns else across + along
        schedule = schedule or f"{long.role} {'columns' if self.columns else 'rows'}"
        return TritonTile(self.kernel, present(Dim(self.batch, 1)) + inner, warps, schedule)


def persistent(work: Reduction) -> TritonTile | None:
    """Rows or columns that fit in registers are loaded once, however many reductions they feed."""
    if (length := work.persistent_length) is None:
        return None
    long = Dim(work.long, power_of_two_above(length), "persistent")
    row = long.block * work.short.block
    elements = ROW_TILE // power_of_two_below(live_words(work.kernel, work.over) / USUAL_WORDS)
    width = work.filling(max(elements // row, 1 if work.reads_twice else work.width))
    return work.tile(width, long, _persistent_warps(width * row))


def _persistent_warps(elements: int) -> int:
    return min(max(elements // (WARP * PER_THREAD), USUAL_WARPS), MOST_ROW_WARPS)


def many_rows(work: Reduction) -> TritonTile | None:
    """Persistent rows, each longer than a warp's access, and so many that each can have the fewest warps.

    Triton spreads a row over all the warps, and each one shuffles it. And the lanes that only pad a row to a
    power of two cost nothing if every thread has the same ones. A row of 768 takes half the instructions so.
    """
    if work.columns or work.short.axes or (length := work.persistent_length) is None:
        return None
    long = Dim(work.long, power_of_two_above(length), "persistent")
    vector = work.vector if work.specialization.divides(work.vector, long.size) else 1
    if long.block <= WARP * vector or work.rows * length < MANY_ROWS_ELEMENTS:
        return None

    def per_thread(warps: int) -> int:
        return math.ceil(length / (warps * WARP * vector)) * vector

    most, warps = max(MANY_ROWS_WORDS / live_words(work.kernel, work.over), PER_THREAD), 1
    while per_thread(warps) > most and warps < MOST_ROW_WARPS:
        warps *= 2
    width = power_of_two_below(most / per_thread(1)) if warps == 1 else 1
    return work.tile(work.filling(width), long, warps, "many rows")


def looped(work: Reduction) -> TritonTile:
    """Rows or columns are taken in steps, large enough that the whole grid keeps the memory busy."""
    loaded = [load.dtype.itemsize for load in work.looping.loads if load.axes & work.over]
    totals = sum(2 if x.attr[0] in CENTRE else 1 for x in work.looping.reductions)  # with their centres
    words = len(loaded) + totals
    per_thread = work.vector * (2 if words * work.vector <= TWO_VECTORS_WORDS else 1)
    warps = next(most for limit, most in LOOP_WARPS.items() if words * per_thread <= limit)
    # With more warps fewer rows are under way, so more of them are still in the L2 cache for a second pass.
    if not work.reads_twice:
        programs = math.ceil(work.rows / work.width)
        busy = work.gpu.processors * BUSY_BYTES / programs / max(sum(loaded), 1)  # elements in each program
        warps = min(warps, max(power_of_two_above(int(busy / (WARP * per_thread))), USUAL_WARPS))
    step = min(warps * WARP * per_thread, work.gpu.registers // LOOP_REGISTERS)
    beside = work.width * work.short.block
    block = min(max(step // beside, 1), largest_block(work.long))
    needed = warps * beside * block // step  # fewer, if the row is shorter than a step
    return work.tile(work.width, Dim(work.long, block, "looped"), max(min(warps, needed), USUAL_WARPS))


def rows_and_columns(kernel: Kernel) -> TritonTile:
    """Both are reduced, as in a norm's backward. A program holds whole rows, and loops over its share."""
    over, row = reduced_axes(kernel)
    parts, rows, columns = (fastest_last(kernel, each) for each in (kernel.axes - row - over, over, row))
    width = largest_block(columns)
    height = max(min(largest_block(rows), ROW_TILE // width), 1)
    dims = *present(Dim(parts, 1)), Dim(rows, height, "looped"), Dim(columns, width, "persistent")
    return TritonTile(kernel, dims, _persistent_warps(height * width), "rows and columns")
