"""A tile, and the measures of a kernel that every schedule uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent
from fxfuse.ir.launches import Dim, Tiled
from fxfuse.ir.layouts import memory_order
from fxfuse.ir.sizes import hint, power_of_two_above, product
from fxfuse.ir.steps import Kernel
from fxfuse.ir.traffic import fast_axes, major_accesses

WARP = 32  # Fact: threads in a warp
VECTOR_BYTES = 16  # Fact: a thread's widest access
MOST_WARPS = 32  # Fact: a program has at most 1,024 threads
USUAL_WARPS = 4  # Fact: Triton's default
MOST_PER_THREAD = 128  # Counted: Triton 3.6 builds such a kernel in 0.5 s, and one of 1,024 elements in 10 s
PROGRAMS_TO_FILL = 2  # Judged: with fewer for each processor, blocks shrink
LARGE = 1 << 20  # Judged: a dynamic kernel is tiled for this many elements at least, as small ones are quick
LEAST_HINT = 16  # Judged: a smaller hint says little of a dynamic size
HEADROOM = 4  # Judged: a block may be this many times a dynamic size's hint


@dataclass(frozen=True)
class TritonTile(Tiled):
    warps: int
    schedule: str  # the name of the one that made it
    loads_once: bool = False  # it is elementwise, and has too many elements for threads to repeat a load
    ragged_end: bool = False  # it is flat, and only its last program keeps it from wide accesses
    tabled: bool = False  # it shares its source with kernels of other sizes
    misaligned: Expr | None = None  # the address of the rows that it loops along, if they are worth peeling

    @property
    def is_peeled(self) -> bool:
        """It takes one row, and a step has room for both of its ends."""
        if self.misaligned is None or self.loop is None or self.tabled:
            return False
        return self.elements == self.loop.block >= 2 * vector_width(self.kernel)

    @property
    def elements_per_thread(self) -> int:
        return self.elements // (self.warps * WARP)

    @property
    def free_dim(self) -> Dim | None:
        """The one with the largest block that could be changed."""
        free = [dim for dim in self.dims if dim.role != "persistent"]
        return max(free, key=lambda dim: dim.block, default=None)

    def scaled(self, warps: float = 1, block: float = 1) -> TritonTile:
        """With its warps, and its free dimension's block, times these factors."""
        free = self.free_dim
        dims = tuple(replace(dim, block=int(dim.block * block)) if dim is free else dim for dim in self.dims)
        return replace(self, dims=dims, warps=int(self.warps * warps), loads_once=False)

    def neighbour(self, warps: float, block: float) -> TritonTile | None:
        """The scaled tile, for the autotuner to time, unless it won't do."""
        free, other = self.free_dim, self.scaled(warps, block)
        has_room = block == 1 or (free and 1 <= free.block * block <= largest_block(free.axes))
        usable = has_room and 1 <= other.warps <= MOST_WARPS and other.elements_per_thread <= MOST_PER_THREAD
        return other if usable else None


def present(*dims: Dim) -> tuple[Dim, ...]:
    """Those that have any axes."""
    return tuple(dim for dim in dims if dim.axes)


def largest_block(axes: Sequence[Expr]) -> int:
    """Beyond this, a block along the axes would only be padding."""
    size = product(map(extent, axes))
    return power_of_two_above(size if isinstance(size, int) else max(hint(size), LEAST_HINT) * HEADROOM)


def vector_width(kernel: Kernel) -> int:
    """Elements in a thread's access. A byte mask beside wider tensors doesn't get to double it."""
    itemsizes = [buffer.dtype.itemsize for buffer, _ in major_accesses(kernel)]
    narrowest = 2 if min(itemsizes) == 1 < max(itemsizes) else min(itemsizes)
    return VECTOR_BYTES // narrowest


def fastest_last(kernel: Kernel, axes: frozenset[Expr]) -> tuple[Expr, ...]:
    fast = fast_axes(kernel)[:2]
    order = [each for each in memory_order(kernel, kernel.axes) if each not in fast] + fast[::-1]
    return tuple(each for each in order if each in axes)
