"""The schedule of a kernel that reduces segments, whose lengths are loaded."""

from fxfuse.backends.triton.gpu import Gpu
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

THREADS = USUAL_WARPS * WARP
STEPS_AT_ONCE = 4  # Counted: in a thread, if its vectors are no longer. Longer ones' indices would spill
FEWEST_TURNS = 4  # Judged: of the loop for a usual segment, before more threads share it
MOST_SHARING = 16  # Fact: the threads that are left for each step still read a whole line of the cache
PROGRAMS_EACH = 16  # Fact: as many as a processor runs at once


def segments(kernel: Kernel, gpu: Gpu) -> TritonTile:
    """A thread keeps a vector of one segment's total. A program loops until its longest segment ends.

    Several threads share that vector's steps if segments are long, or too few to fill the GPU.
    """
    (over,) = kernel.reduced
    chosen_by = frozenset().union(*(segment_length(each).axes for each in kernel.reductions))
    rows, lanes = fastest_last(kernel, chosen_by), fastest_last(kernel, kernel.axes - chosen_by - over)
    vector = vector_width(kernel) if lanes else 1
    at_once = min(power_of_two_below(volume(over)), STEPS_AT_ONCE) if vector <= STEPS_AT_ONCE else 1
    spare = gpu.processors * PROGRAMS_EACH * THREADS * vector / volume(rows + lanes)
    sharing = power_of_two_below(min(max(volume(over) / (at_once * FEWEST_TURNS), spare), MOST_SHARING))
    elements = THREADS * vector // sharing
    width = min(largest_block(lanes), elements)
    steps = Dim(tuple(over), at_once * sharing, "looped")
    dims = present(steps, Dim(rows, min(largest_block(rows), elements // width)), Dim(lanes, width))
    return TritonTile(kernel, dims, USUAL_WARPS, "segments")
