"""Which schedule a kernel gets: the first that applies.

A tile's "grid" dimensions are independent, and each has one axis. With a block of 1 that is an ordinary loop.
With a larger one, each step takes a block of the axis.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from fxfuse.backends.llvm.cpu import FEWEST_ROWS, SHUFFLED, Cpu, column_bytes, lane_stride, vector_run
from fxfuse.backends.llvm.prefetch import LARGE_IF_TRANSPOSED
from fxfuse.fusion.forms import frontier, reduced_axes
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import INDEX, Expr, walk
from fxfuse.ir.index import ZERO, extent, is_strided, strides_of
from fxfuse.ir.launches import Dim, Launch, Tiled
from fxfuse.ir.layouts import by_stride, memory_order
from fxfuse.ir.sizes import Size, at_most, ceil_div, hint, power_of_two_below
from fxfuse.ir.steps import Kernel, Store, volume
from fxfuse.ir.traffic import fast_axes

LONGEST_STRIP = 4096  # Judged: elements of a row that one step takes, so that threads can share a long one
TURNED_COLUMNS = 128  # Timed: of a transposed block, whose rows are then long enough to prefetch
FEWEST_TURNED_ROWS = 32  # Timed: with fewer, too little of each run in memory is read at a time
LONG_TURNED_BLOCK = 64, 1024  # Timed: rows and columns, for a tensor that comes from beyond the L2 cache
BLOCK_ROWS = 64  # Judged: rows of an elementwise kernel that share such values
WORTH_SHARING = 2.0  # Judged: cycles that a value must cost, to be stored for each column
SMALLEST_BATCH = 8  # Judged: kernels whose launches cost enough to repay a module of their own
PARTS_EACH = 2  # Judged: for each core, so that uneven shares matter less
SHORTEST_PART = 32  # Judged: elements that are reduced to each partial result


@dataclass(frozen=True)
class CpuTile(Tiled):
    schedule: Literal["rows", "columns", "transposed", "squares"]
    vector_axis: Expr

    def axes(self, role: str) -> tuple[Expr, ...]:
        return tuple(each for dim in self.dims if dim.role == role for each in dim.axes)


@dataclass(frozen=True)
class CpuPacker:
    """A launch costs so little that only a batch of many small kernels shares one."""

    cpu: Cpu

    def pack(
        self, due: list[Kernel], optional: list[Kernel], worth_a_launch: Callable[[list[Kernel]], bool]
    ) -> list[tuple[Launch, list[Kernel]]]:
        chosen = due + [kernel for kernel in optional if worth_a_launch([kernel])]
        batch = [kernel for kernel in chosen if len(chosen) >= SMALLEST_BATCH and self.can_share(kernel)]
        batched = set(batch) if len(batch) >= SMALLEST_BATCH else set()
        groups = [[kernel] for kernel in chosen if kernel not in batched] + ([batch] if batched else [])
        return [(Launch(tuple(choose_tile(each, self.cpu) for each in group)), group) for group in groups]

    def can_share(self, kernel: Kernel) -> bool:
        """Whether it is always too small for two threads, and has no error to report as its own."""
        is_static = all(isinstance(extent(each), int) for each in kernel.axes)
        can_fail = any(x.op == "assert" for x in walk(kernel.roots))
        return is_static and not can_fail and self.cpu.running_cycles(kernel) < 2 * self.cpu.least_shared


def scatters(kernel: Kernel) -> bool:
    """Then indices may repeat, and as in eager the last must win."""
    return kernel.combines or any(map(_may_repeat, kernel.stores))


def _may_repeat(store: Store) -> bool:
    """Its index is a value, loaded or computed, or one that was folded to a constant."""
    has_a_value = any(x.op == "within" and x.args[0].dtype != INDEX for x in walk([store.address]))
    return has_a_value or bool(store.address.loads) or not store.value.axes <= store.address.axes


def count_independent_loops(tile: CpuTile) -> int:
    """Of a scatter's outer loops, those whose steps store to different elements, whatever the indices."""
    stores = tile.kernel.stores
    if len(stores) > len(tile.kernel.writes) or not all(_is_nested(store.address) for store in stores):
        return 0
    is_apart = lambda dim: dim.block == 1 and all(dim.axes[0] in store.address.args for store in stores)
    return len(list(takewhile(is_apart, (dim for dim in tile.dims if dim.role == "grid"))))


def _is_nested(address: Expr) -> bool:
    """Whether each term's stride is beyond all that the faster ones reach."""
    reach: Size = 0
    for term, stride in by_stride(address):
        if not at_most(reach + 1, stride):
            return False
        reach = reach + (extent(term) - 1) * stride
    return True


def choose_tile(kernel: Kernel, cpu: Cpu) -> CpuTile:
    kernel = kernel.coalesced()
    vector = cpu.vector_axis(kernel)
    order = [each for each in memory_order(kernel, kernel.axes) if each is not vector] + list(vector.axes)
    if kernel.reduced:
        return _column_totals(kernel, order, cpu) or _rows(kernel, order)
    if kernel.combines and vector is ZERO:
        return CpuTile(kernel, tuple(_loops(order)), "rows", ZERO)
    if scatters(kernel) or len(order) < 2:
        return _rows(kernel, order)
    return _transposed(kernel, order, cpu) or _shared_columns(kernel, order, cpu) or _rows(kernel, order)


def _loops(axes: Sequence[Expr]) -> list[Dim]:
    return [Dim((each,), 1) for each in axes]


def _rows(kernel: Kernel, order: list[Expr]) -> CpuTile:
    """One row at a time, in as many passes as its reductions need."""
    if not kernel.reduced:
        strips = [Dim((each,), LONGEST_STRIP) for each in order[-1:]]
        return CpuTile(kernel, (*_loops(order[:-1]), *strips), "rows", order[-1] if order else ZERO)
    (over,) = kernel.reduced
    row = Dim(tuple(each for each in order if each in over), 1, "looped")
    return CpuTile(kernel, (*_loops([each for each in order if each not in over]), row), "rows", row.axes[-1])


def _column_totals(kernel: Kernel, order: list[Expr], cpu: Cpu) -> CpuTile | None:
    """Rows are read as they lie in memory, and each column has a total in the L1 cache."""
    over, whole_row = reduced_axes(kernel)
    if whole_row:
        looped, row = (tuple(each for each in order if each in axes) for axes in (over, whole_row))
        parts = _loops([each for each in order if each not in over | whole_row])
        dims = *parts, Dim(looped, 1, "looped"), Dim(row, volume(row), "persistent")
        return CpuTile(kernel, dims, "columns", row[-1])
    first, *group = vector_run(kernel, order[-1])
    if first in over:
        return None
    looped = tuple(each for each in order if each in over and each not in group)
    outer = _loops([each for each in order if each not in (*over, first, *group)])
    columns = _columns(first, tuple(group), column_bytes(kernel, kernel.axes - set(looped)), cpu)
    return CpuTile(kernel, (*outer, Dim(looped, 1, "looped"), *columns), "columns", order[-1])


def _columns(first: Expr, group: tuple[Expr, ...], nbytes: int, cpu: Cpu) -> list[Dim]:
    """As many as leave room in the L1 cache for so many bytes each."""
    block = power_of_two_below(2 * cpu.block_bytes / (nbytes * volume(group)))
    return [Dim((first,), max(block, 2)), *([Dim(group, volume(group), "persistent")] if group else [])]


def _shared_columns(kernel: Kernel, order: list[Expr], cpu: Cpu) -> CpuTile | None:
    """Elementwise. What is the same in every row is computed once for a block of rows."""
    first, *group = run = vector_run(kernel, order[-1])
    *outer, rows = order[: -len(run)]
    shared = frontier(kernel.roots, lambda x: rows not in x.axes and x.dtype != INDEX)
    shared = [x for x in shared if not x.axes.isdisjoint(run)]
    is_gathered = any(lane_stride(load.args[0], first) not in (0, 1) for x in shared for load in x.loads)
    is_costly = (
        sum(cpu.op_cycles(x) for x in walk(shared) if x.op != "load" and first in x.axes) >= WORTH_SHARING
    )
    if not (shared and (group or is_gathered or is_costly)) or hint(extent(rows)) < FEWEST_ROWS:
        return None
    columns = _columns(first, tuple(group), sum(x.dtype.itemsize for x in shared), cpu)
    return CpuTile(kernel, (*_loops(outer), Dim((rows,), BLOCK_ROWS), *columns), "columns", order[-1])


def is_transposed(address: Expr, across: Expr, vector: Expr) -> bool:
    """Whether it is contiguous along one of a block's axes, while vectors run along the other."""
    stride = strides_of(address).get(vector, 0)
    return is_strided(address) and strides_of(address).get(across) == 1 and abs(hint(stride)) > SHUFFLED


def _transposed(kernel: Kernel, order: list[Expr], cpu: Cpu) -> CpuTile | None:
    """Elementwise, in blocks. Those that lie the other way are turned over in the cache."""
    vector = order[-1]
    for across in fast_axes(kernel):
        turned = [buffer for buffer, at in kernel.accesses if is_transposed(at, across, vector)]
        if turned and across is not vector and hint(extent(across)) > SHUFFLED:
            rows, columns = _turned_block(turned, cpu)
            outer = _loops([each for each in order[:-1] if each is not across])
            dims = *outer, Dim((across,), rows), Dim((vector,), columns)
            return CpuTile(kernel, dims, "transposed", vector)
    return None


def _turned_block(turned: Sequence[Buffer], cpu: Cpu) -> tuple[int, int]:
    """Its rows and columns. A small tensor's fits in the L1 cache if it can, and any other in the L2."""
    nbytes = sum(buffer.dtype.itemsize for buffer in turned)
    rows, columns = LONG_TURNED_BLOCK
    columns = min(columns, power_of_two_below(cpu.row_bytes / (nbytes * rows)))
    if columns > TURNED_COLUMNS and max(buffer.nbytes for buffer in turned) >= LARGE_IF_TRANSPOSED:
        return rows, columns
    columns = min(TURNED_COLUMNS, power_of_two_below((cpu.row_bytes / nbytes) ** 0.5))
    rows = max(power_of_two_below(2 * cpu.block_bytes / (nbytes * columns)), FEWEST_TURNED_ROWS)
    return min(rows, columns), columns


def count_parts(kernel: Kernel, launches: int, cpu: Cpu) -> int:
    """Into how many parts a reduction is split, so that every core has one."""
    tile = choose_tile(kernel, cpu)
    grid = [dim for dim in tile.dims if dim.role == "grid"]
    if tile.schedule == "columns":  # parts of whole rows are read faster than blocks of columns
        grid = [dim for dim in grid if dim.block == 1]
    steps = max(hint(Tiled(kernel, tuple(grid)).programs), 1)
    if steps >= cpu.cores:
        return 1
    worthwhile = cpu.cycles(tile.kernel, tile.vector_axis) / steps / cpu.least_shared / launches
    longest = volume(tile.axes("looped")) // SHORTEST_PART
    return int(min(hint(ceil_div(cpu.cores * PARTS_EACH, steps)), worthwhile, longest))
