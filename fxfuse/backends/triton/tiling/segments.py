"""The schedule of a kernel that reduces segments, whose lengths are loaded."""

from fxfuse.backends.triton.tiling.tile import (
    USUAL_WARPS,
    WARP,
    TritonTile,
    fastest_last,
    largest_block,
    present,
    vector_width,
)
from fxfuse.ir.launches import Dim
from fxfuse.ir.reductions import segment_length
from fxfuse.ir.sizes import power_of_two_below
from fxfuse.ir.steps import Kernel, volume

PER_THREAD = 16  # Counted: elements in each step of the loop. With 32, their indices spill


def segments(kernel: Kernel) -> TritonTile:
    """A thread keeps one vector of one segment's total. A program loops until its longest segment ends."""
    (over,) = kernel.reduced
    chosen_by = frozenset().union(*(segment_length(each).axes for each in kernel.reductions))
    rows, lanes = fastest_last(kernel, chosen_by), fastest_last(kernel, kernel.axes - chosen_by - over)
    vector = vector_width(kernel) if lanes else 1
    elements = USUAL_WARPS * WARP * vector
    width = min(largest_block(lanes), elements)
    steps = Dim(tuple(over), min(power_of_two_below(volume(over)), PER_THREAD // vector), "looped")
    dims = present(steps, Dim(rows, min(largest_block(rows), elements // width)), Dim(lanes, width))
    return TritonTile(kernel, dims, USUAL_WARPS, "segments")
