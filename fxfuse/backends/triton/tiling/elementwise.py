"""The schedules of a kernel that reduces nothing: flat, odd rows, broadcast rows and transposed."""

import itertools
import math

from fxfuse.backends.triton.gpu import Gpu
from fxfuse.backends.triton.tiling.peeling import peeled
from fxfuse.backends.triton.tiling.tile import (
    LARGE,
    PROGRAMS_TO_FILL,
    USUAL_WARPS,
    WARP,
    TritonTile,
    fastest_last,
    largest_block,
    present,
    vector_width,
)
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent
from fxfuse.ir.launches import Dim
from fxfuse.ir.layouts import fastest_first
from fxfuse.ir.sizes import Size, hint, power_of_two_above, power_of_two_below, product
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel
from fxfuse.ir.traffic import major_accesses, nbytes

THREADS = USUAL_WARPS * WARP
IN_FLIGHT = 32  # Judged: bytes of loads for each thread; at full occupancy, twice what the latency needs
MOST_VECTORS = 4  # Judged: of each tensor in a thread, however narrow its loads are
SHARING_ROWS, FEW_LOADS = 2, 2  # Judged: a thread uses a broadcast load for two rows, if it loads little else
PADDING = 1 / 16  # Judged: the share of a row's lanes that may be idle
ROWS_TO_BALANCE = 16  # Judged: for each processor, so that the last to start leave few idle for long
SIDE = 64  # Fact: a transposed tile of this side has whole 128-byte lines of 16-bit elements, both ways
SIDE_BYTES = 4  # Judged: loaded for each element of such a tile; with more, it shrinks to spare the registers
SHORT_RUN = SIDE // 4  # Judged: a sector of 16-bit elements; a longer run that all share isn't transposed


class Elementwise:
    """What the schedules need to know of the kernel."""

    def __init__(self, kernel: Kernel, gpu: Gpu, specialization: Specialization) -> None:
        self.kernel, self.gpu, self.specialization = kernel, gpu, specialization
        self.axes, self.vector = fastest_last(kernel, kernel.axes), vector_width(kernel)
        self.size = product(map(extent, self.axes))
        self.expected = self.size if isinstance(self.size, int) else max(hint(self.size), LARGE)
        # The bytes of an element in each load that isn't broadcast.
        self.loaded = [load.dtype.itemsize for load in kernel.loads if load.axes == kernel.axes]
        self.broadcast = [at for _, at in kernel.accesses if at.axes and at.axes != kernel.axes]
        self.rows_share_a_load = any(self.axes[-1] in at.axes for at in self.broadcast)
        self.one_vector_each = THREADS * self.vector

    def filling(self, elements: int) -> int:
        """Fewer elements for a program, if this many would leave processors idle."""
        programs = self.gpu.processors * PROGRAMS_TO_FILL
        while elements > self.one_vector_each and self.expected < elements * programs:
            elements //= 2
        return elements

    def elements(self) -> int:
        """For a program that reads along rows: enough that its loads hide the memory's latency."""
        in_flight = power_of_two_above(IN_FLIGHT // max(sum(self.loaded), 1))
        least = SHARING_ROWS if self.rows_share_a_load and len(self.loaded) <= FEW_LOADS else 1
        per_thread = min(max(in_flight, least * self.vector), MOST_VECTORS * self.vector)
        return self.filling(THREADS * per_thread)


def flat(work: Elementwise) -> TritonTile:
    """All the axes as one. If the size is odd, only the last program need have a mask."""
    block = min(work.elements(), power_of_two_above(work.expected))
    is_odd = not work.specialization.divides(work.vector, work.size)
    ragged_end = is_odd and work.expected >= work.gpu.processors * block
    dims, loads_once = present(Dim(work.axes, block)), block >= work.one_vector_each
    return TritonTile(work.kernel, dims, USUAL_WARPS, "flat", loads_once, ragged_end)


def odd_rows(work: Elementwise) -> TritonTile | None:
    """Many long rows that are out of line, with values for each. A program loops along one, and peels it."""
    if len(work.axes) < 2 or not work.broadcast or work.rows_share_a_load:
        return None
    rows, row = Dim(work.axes[:-1], 1), Dim(work.axes[-1:], work.elements(), "looped")
    if hint(rows.size) < work.gpu.processors * ROWS_TO_BALANCE:
        return None
    return peeled(TritonTile(work.kernel, (rows, row), USUAL_WARPS, "odd rows"), work.specialization)


def broadcast_rows(work: Elementwise) -> TritonTile | None:
    """Several rows by a stretch of columns, so that the rows share what is broadcast along them."""
    elements = work.elements()
    widest = WARP * work.vector if work.rows_share_a_load else elements
    # A flat tile keeps odd rows' accesses wide, but loads each broadcast operand for every element.
    whole = sum(at.axes == work.kernel.axes for _, at in work.kernel.accesses)
    for vector in (work.vector, 1) if len(work.broadcast) > whole else (work.vector,):
        for start in reversed(range(1, len(work.axes))):  # the shortest row first
            rows, columns = work.axes[:start], work.axes[start:]
            most = max(widest, elements // largest_block(rows))
            if width := _even_block(product(map(extent, columns)), most, vector):
                height = min(largest_block(rows), elements // width)
                dims = Dim(rows, height), Dim(columns, width)
                loads_once = height * width >= work.one_vector_each
                return TritonTile(work.kernel, dims, USUAL_WARPS, "broadcast rows", loads_once)
    return None


def _even_block(size: Size, most: int, vector: int) -> int | None:
    """A block along a contiguous axis that keeps rows aligned, and wastes few lanes."""
    half_a_warp = WARP * vector // 2  # Judged: the shortest, but for a size that is dynamic or a power of two
    if not isinstance(size, int):
        return min(most, max(power_of_two_below(hint(size)), half_a_warp // 2))
    if size == power_of_two_above(size):
        return min(size, most)
    blocks = [most >> shift for shift in range((most // half_a_warp).bit_length())]
    exact = [block for block in blocks if size % block == 0]
    padded = [block for block in blocks if -size % block <= size * PADDING]
    return max(exact or padded, default=None) if size % vector == 0 else None


def transposed(work: Elementwise) -> TritonTile | None:
    """Two large accesses run along different axes. A tile near to a square has whole lines of both."""
    if (sides := _sides(work.kernel)) is None:
        return None
    common, first, second = sides
    others = tuple(each for each in work.axes if each not in common + first + second)
    elements = work.filling(SIDE * SIDE // power_of_two_above(math.ceil(sum(work.loaded) / SIDE_BYTES)))
    area = max(elements // largest_block(common), 1)
    # Where one side is too short for a square, the other takes up the rest, and then the other axes do.
    height = min(largest_block(second), power_of_two_below(math.sqrt(area)))
    width = min(largest_block(first), area // height)
    height = min(largest_block(second), area // width)
    depth = min(largest_block(others), area // (width * height))
    dims = Dim(others, depth), Dim(second, height), Dim(first, width), Dim(common, largest_block(common))
    return TritonTile(work.kernel, present(*dims), USUAL_WARPS, "transposed")


def _sides(kernel: Kernel) -> tuple[tuple[Expr, ...], ...] | None:
    """The fastest axes that two such accesses have in common, and then each one's own.

    Each side takes axes until it is long enough for whole lines of memory.
    """
    accesses = sorted(major_accesses(kernel), key=lambda access: -nbytes(*access))
    main, *orders = (fastest_first(address) for _, address in accesses)
    any_broadcast = any(address.axes != kernel.axes for _, address in accesses)
    for other in orders:
        common = [a for a, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(main, other))]
        agree = len(common) in (len(main), len(other))
        if agree or (common and any_broadcast) or largest_block(common) > SHORT_RUN:
            continue
        sides: tuple[list[Expr], ...] = ([], [])
        for position in range(len(common), len(kernel.axes)):
            for side, order in zip(sides, (main, other)):
                unbroken = len(common + side) == position < len(order)
                is_short = largest_block(common + side) < SIDE
                if unbroken and is_short and order[position] not in sides[0] + sides[1]:
                    side.append(order[position])
        return tuple(tuple(each[::-1]) for each in (common, *sides))
    return None
