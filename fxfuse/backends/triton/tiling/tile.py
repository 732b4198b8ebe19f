"""Chooses each kernel's tile: which axes go together, how much of them a program takes, and its warps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fxfuse.backends.triton import cost
from fxfuse.backends.triton.gpu import SECTOR, Gpu
from fxfuse.fusion.forms import row_of
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent, transform
from fxfuse.ir.launches import Dim, Role, Tiled
from fxfuse.ir.layouts import fastest_first, memory_order
from fxfuse.ir.reductions import CENTRE, in_registers, one_pass
from fxfuse.ir.sizes import Size, hint, power_of_two_above, power_of_two_below, product
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes, major_accesses, nbytes

WARP = 32
VECTOR = 16  # bytes in a thread's widest access
IN_FLIGHT = 32  # bytes of loads for each thread: at full occupancy, twice what the memory's latency needs
BUSY_BYTES = 32 << 10  # of loads under way for each multiprocessor: 3 TB/s over 1.4 microseconds
ROW_TILE = 2048  # elements that four warps reduce at a time, 16 to a thread
PERSISTENT_WORDS = 48  # of a row in one thread: at some 96 registers in all, enough loads are still under way
LONGEST_WHOLE = 4096  # a longer row that is read only once is streamed
WIDEST_COLUMNS = 256  # a warp reads one row of this many 16-bit elements in one access
TRANSPOSED = 64  # a side of a transposing tile: whole 128-byte lines of 16-bit elements, both ways
MOST_PER_THREAD = 128  # elements: Triton 3.6 builds such a kernel in 0.5 s, and one of 1,024 in 10 s
LARGEST_TILE = 1 << 20  # Triton's limit
LARGE = 1 << 20  # a dynamic size is tiled as if it were at least this, as small launches are quick anyway


@dataclass(frozen=True)
class TritonTile(Tiled):
    warps: int
    loads_once: bool = False  # it is elementwise, and has too many elements for threads to repeat a load
    ragged_end: bool = False  # it is flat, and only its last program keeps it from wide accesses
    tabled: bool = False  # it shares its source with kernels of other sizes

    @property
    def elements_per_thread(self) -> int:
        return self.elements // (self.warps * WARP)


def tile(kernel: Kernel, gpu: Gpu, specialization: Specialization) -> TritonTile:
    kernel = kernel.coalesced()
    if len(kernel.reduced) == 2 and (row := row_of(kernel)):
        tiled = _rows_and_columns(kernel, row)
    else:
        tiled = (
            _reduction(kernel, gpu, specialization)
            if kernel.reduced
            else _elementwise(kernel, gpu, specialization)
        )
    if kernel.reduced:
        tiled = replace(tiled, kernel=streamed(kernel, frozenset(tiled.loop.axes if tiled.loop else ())))
    return _fewer_programs(tiled, gpu.max_programs) if gpu.max_programs else _within_thread_limit(tiled)


def _within_thread_limit(tiled: TritonTile) -> TritonTile:
    """Halve the largest block that is free to shrink, or else take more warps."""
    while tiled.elements_per_thread > MOST_PER_THREAD:
        free = _largest_free(tiled)
        if free and free.block > 1:
            tiled = _rescaled(tiled, free, 0.5, tiled.warps)
        else:
            tiled = replace(tiled, warps=tiled.warps * 2)
    return tiled


def _largest_free(tiled: TritonTile) -> Dim | None:
    return max(
        (dim for dim in tiled.dims if dim.role != "persistent"), key=lambda dim: dim.block, default=None
    )


def _rescaled(tiled: TritonTile, free: Dim | None, factor: float, warps: int) -> TritonTile:
    dims = tuple(replace(dim, block=int(dim.block * factor)) if dim is free else dim for dim in tiled.dims)
    return replace(tiled, dims=dims, warps=warps, loads_once=False)


def neighbours(tiled: TritonTile, scales: Sequence[tuple[float, float]]) -> Iterator[TritonTile | None]:
    """With its warps and its largest free block times each pair of factors. None where one won't do."""
    free = _largest_free(tiled)
    for more_warps, larger in scales:
        other = _rescaled(tiled, free, larger, int(tiled.warps * more_warps))
        has_room = larger == 1 or (free and 1 <= free.block * larger <= _room(free.axes))
        usable = has_room and 1 <= other.warps <= WARP and other.elements_per_thread <= MOST_PER_THREAD
        yield other if usable else None


def streamed(kernel: Kernel, over: frozenset[Expr]) -> Kernel:
    """With the one-pass forms of its reductions along the axes, and the held forms of its others."""

    def visit(x: Expr) -> Expr:
        if x.op != "reduce":
            return x
        return one_pass(x) if x.attr[1] & over else in_registers(x)

    return kernel.with_roots(transform(kernel.roots, visit, lambda x: not x.reductions))


def _dims(axes: Sequence[Expr], block: int, role: Role = "grid") -> tuple[Dim, ...]:
    """One dimension, unless there are no axes."""
    return (Dim(tuple(axes), block, role),) if axes else ()


def _room(axes: Sequence[Expr]) -> int:
    """The largest useful block along the axes."""
    size = product(map(extent, axes))
    return power_of_two_above(size if isinstance(size, int) else max(hint(size), 16) * 4)


def _vector(kernel: Kernel) -> int:
    """Elements in a thread's access. A byte mask beside wider tensors doesn't get to double it."""
    widths = [buffer.dtype.itemsize for buffer, _ in major_accesses(kernel)]
    return VECTOR // max(min(widths), min(max(widths), 2))


def _even_block(size: Size, most: int, vector: int) -> int | None:
    """A block along a contiguous axis that keeps rows aligned, and wastes few lanes."""
    if not isinstance(size, int):
        return min(most, max(power_of_two_below(hint(size)), WARP * vector // 4))
    if size & (size - 1) == 0:
        return min(size, most)
    blocks = [block for block in (most >> shift for shift in range(12)) if block >= WARP * vector // 2]
    fitting = [block for block in blocks if size % block == 0] or [
        b for b in blocks if -size % b * 16 <= size
    ]
    return fitting[0] if fitting and size % vector == 0 else None


def _sides(kernel: Kernel) -> tuple[tuple[Expr, ...], ...] | None:
    """If two large accesses run along different axes: those that both start with, and then each one's own.

    Each side takes axes until it is long enough for whole lines of memory.
    """
    accesses = sorted(major_accesses(kernel), key=lambda access: -nbytes(*access))
    main, *orders = (fastest_first(address) for _, address in accesses)
    for other in orders:
        common = [a for a, _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(main, other))]
        skips = any(address.axes != kernel.axes for _, address in accesses) and common
        if skips or len(common) in (len(main), len(other)) or _room(common) * 4 > TRANSPOSED:
            continue
        sides: tuple[list[Expr], ...] = ([], [])
        for position in range(len(common), len(kernel.axes)):
            for side, order in zip(sides, (main, other)):
                growing = len(common + side) == position < len(order) and _room(common + side) < TRANSPOSED
                if growing and order[position] not in sides[0] + sides[1]:
                    side.append(order[position])
        return tuple(tuple(each[::-1]) for each in (common, *sides))
    return None


def _elementwise(kernel: Kernel, gpu: Gpu, specialization: Specialization) -> TritonTile:
    order = _fastest_last(kernel, kernel.axes)
    if not order:
        return TritonTile(kernel, (), 4)
    threads, vector = 4 * WARP, _vector(kernel)
    sizes = [
        buffer.dtype.itemsize
        for buffer, at in kernel.accesses[len(kernel.stores) :]
        if at.axes == kernel.axes
    ]
    each = max(vector, min(power_of_two_above(IN_FLIGHT // max(sum(sizes), 1)), 4 * vector))
    total = product(map(extent, order))
    count = total if isinstance(total, int) else max(hint(total), LARGE)

    def shrunk(elements: int) -> int:
        while elements > threads * vector and count < elements * gpu.processors * 2:
            elements //= 2
        return elements

    if sides := _sides(kernel):
        elements = shrunk(TRANSPOSED * TRANSPOSED // power_of_two_above(-(-sum(sizes) // 4)))
        common, first, second = sides
        area = max(elements // _room(common), 1)
        height = min(_room(second), power_of_two_below(math.sqrt(area)))
        width = min(_room(first), area // height)
        height = min(_room(second), area // width)
        others = tuple(each for each in order if each not in common + first + second)
        blocks = min(_room(others), area // (width * height)), height, width, _room(common)
        return TritonTile(
            kernel, tuple(Dim(*dim) for dim in zip((others, second, first, common), blocks) if dim[0]), 4
        )

    # Rows in one tile share the operands that are broadcast along them.
    shared = any(order[-1] in at.axes and at.axes != kernel.axes for _, at in kernel.accesses)
    elements = shrunk(threads * max(each, 2 * vector * shared * (len(sizes) < 3)))
    widest = WARP * vector if shared else elements
    # A flat tile keeps odd rows' accesses wide, but loads each broadcast operand for every element.
    whole = [at.axes == kernel.axes for _, at in kernel.accesses if at.axes]
    lanes = (vector, 1) if whole.count(False) > whole.count(True) else (vector,)
    for lane, start in itertools.product(lanes, range(len(order) - 1, 0, -1)):
        inner, outer_axes = tuple(order[start:]), tuple(order[:start])
        most = max(widest, elements // _room(outer_axes))
        if block := _even_block(product(map(extent, inner)), most, lane):
            dims = Dim(outer_axes, min(_room(outer_axes), elements // block)), Dim(inner, block)
            return TritonTile(kernel, dims, 4, loads_once=dims[0].block * block >= threads * vector)
    block = min(elements, _room(order) if isinstance(total, int) else elements)
    ragged_end = count >= gpu.processors * block and not specialization.divides(vector, total)
    return TritonTile(kernel, (Dim(tuple(order), block),), 4, block >= threads * vector, ragged_end)


def _fastest_last(kernel: Kernel, axes: frozenset[Expr]) -> tuple[Expr, ...]:
    fast = fast_axes(kernel)[:2]
    order = [each for each in memory_order(kernel, kernel.axes) if each not in fast] + fast[::-1]
    return tuple(each for each in order if each in axes)


def _rows_and_columns(kernel: Kernel, row: frozenset[Expr]) -> TritonTile:
    """A program holds whole rows, and loops over its share of them."""
    (over,) = kernel.reduced - {row}
    parts, rows, columns = (_fastest_last(kernel, each) for each in (kernel.axes - row - over, over, row))
    persistent = Dim(columns, _room(columns), "persistent")
    looped = Dim(rows, max(1, min(_room(rows), ROW_TILE // persistent.block)), "looped")
    return TritonTile(kernel, (*_dims(parts, 1), looped, persistent), _warps(looped.block * persistent.block))


def _reduction(kernel: Kernel, gpu: Gpu, specialization: Specialization) -> TritonTile:
    (over,) = kernel.reduced
    fast, vector = fast_axes(kernel)[:2], _vector(kernel)
    kept, reduced = _fastest_last(kernel, kernel.axes - over), _fastest_last(kernel, over)
    results = product(map(extent, kept))
    rows = results if isinstance(results, int) else max(hint(results), LARGE // volume(reduced))

    # Where memory runs across the rows, a program must take several side by side.
    columns = [each for each in fast if each in kept]
    narrowest = min(_room(kept), vector * SECTOR // VECTOR) if columns else 1
    batch, kept = (kept[:-1], kept[-1:]) if columns and _room(columns[:1]) >= WARP else ((), kept)

    # Where it runs along two reduced axes, the shorter is a dimension of its own.
    short = sorted((each for each in fast if isinstance(extent(each), int)), key=lambda each: _room([each]))
    short = short[:1] if len(fast) == 2 and not columns and _room(short[:1]) <= WIDEST_COLUMNS else []
    long, depth = tuple(each for each in reduced if each not in short), _room(short)

    def filling(most: int) -> int:
        """Rows for each program: fewer than `most` if that would leave processors idle."""
        return max(narrowest, min(most, _room(kept), power_of_two_below(rows / (gpu.processors * 2))))

    def tiled(width: int, dim: Dim, warps: int) -> TritonTile:
        along, across = (dim, *_dims(short, depth, "persistent")), _dims(kept, width)
        dims = along + across if columns and fast[0] in kept else across + along
        return TritonTile(kernel, _dims(batch, 1) + dims, warps)

    looping = streamed(kernel, over)
    twice = _needs_second_pass(looping, over)
    width = filling(WIDEST_COLUMNS) if columns else 1
    plain = not any(x.attr[0] in CENTRE for x in kernel.reductions)
    if plain and (bound := specialization.bound(product(map(extent, long)))):
        whole = power_of_two_above(bound) * depth
        longest = LONGEST_WHOLE // power_of_two_below(len(kernel.loads) / 4)
        if cost.row_fits(kernel, over, whole * narrowest, gpu) and (twice or whole * width <= longest):
            words, persistent = cost.live_words(kernel, over), Dim(long, whole // depth, "persistent")
            lane = vector if specialization.divides(vector, persistent.size) else 1
            if not (columns or short) and whole > WARP * lane and rows * bound >= 2 * LARGE:
                width, warps = _few_warps(bound, lane, words)
                return tiled(filling(width), persistent, warps)
            room = ROW_TILE // power_of_two_below(words / 2)
            width = filling(max(room // whole, 1 if twice else width))
            return tiled(width, persistent, _warps(width * whole))
    elements, warps = _loop_tile(looping, over, -(-rows // width), twice, gpu)
    block = min(max(elements // (width * depth), 1), _room(long))
    return tiled(
        width, Dim(long, block, "looped"), max(4, min(warps, warps * width * depth * block // elements))
    )


def _loop_tile(
    kernel: Kernel, over: frozenset[Expr], programs: int, twice: bool, gpu: Gpu
) -> tuple[int, int]:
    """The elements and warps of one step of a loop: enough that the whole grid keeps the memory busy."""
    streams = [load.dtype.itemsize for load in kernel.loads if load.axes & over]
    words = len(streams) + sum(2 if x.attr[0] in CENTRE else 1 for x in kernel.reductions)
    each = _vector(kernel) * (2 if words * _vector(kernel) <= 32 else 1)
    wanted = gpu.processors * BUSY_BYTES / programs / max(sum(streams), 1)
    most = 16 if words * each <= 64 else 4 if words * each > 96 else 8
    # With fewer rows under way, more of them are still in the L2 cache for their second pass.
    warps = most if twice else min(max(power_of_two_above(int(wanted / (WARP * each))), 4), most)
    return min(warps * WARP * each, gpu.registers // 8), warps


def _warps(elements: int) -> int:
    """For a tile that is held whole: 16 elements to a thread, or more past 16 warps."""
    return min(max(elements // (WARP * 16), 4), 16)


def _few_warps(length: int, lane: int, words: float) -> tuple[int, int]:
    """Rows and warps for a program, where there are plenty of rows and each is longer than a warp's access.

    Triton spreads a row over all the warps, and each one shuffles it. And the lanes that only pad a row to a
    power of two cost nothing if every thread has the same ones. A row of 768 takes half the instructions so.
    """
    most, warps = max(PERSISTENT_WORDS / words, 16), 1
    each = lambda: -(-length // (warps * WARP * lane)) * lane
    while each() > most and warps < 16:
        warps *= 2
    return power_of_two_below(most / each()) if warps == 1 else 1, warps


def _needs_second_pass(kernel: Kernel, over: frozenset[Expr]) -> bool:
    later = [x.args[0] for x in kernel.reductions] + [
        store.value for store in kernel.stores if store.axes & over
    ]
    return any(x.reductions for x in later)


def _fewer_programs(tiled: TritonTile, limit: int) -> TritonTile:
    """Grow the blocks, and so keep the source, until the grid and the loop are short."""
    dims = list(tiled.dims)
    for role in ("grid", "looped"):
        while math.prod(dim.block for dim in dims) < LARGEST_TILE:
            steps = [-(-hint(dim.size) // dim.block) if dim.role == role else 1 for dim in dims]
            if math.prod(steps) <= (limit if role == "grid" else 2):
                break
            longest = steps.index(max(steps))
            dims[longest] = replace(dims[longest], block=dims[longest].block * 2)
    return replace(tiled, dims=tuple(dims))
