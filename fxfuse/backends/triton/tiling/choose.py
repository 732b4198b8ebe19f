"""Which schedule a kernel gets: the first that applies. The limits on every tile are then enforced."""

import math
from dataclasses import replace

from fxfuse.backends.triton.gpu import Gpu
from fxfuse.backends.triton.tiling import elementwise, reductions
from fxfuse.backends.triton.tiling.peeling import peeled
from fxfuse.backends.triton.tiling.segments import segments
from fxfuse.backends.triton.tiling.tile import MOST_PER_THREAD, TritonTile
from fxfuse.fusion.forms import with_loop_over
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel, volume

LARGEST_TILE = 1 << 20  # Fact: Triton's limit on the elements of a tensor
INTERPRETED_STEPS = 2  # Judged: the fewest with which a loop still carries its totals from step to step


def choose_tile(kernel: Kernel, gpu: Gpu, specialization: Specialization) -> TritonTile:
    kernel = kernel.coalesced()
    if not kernel.reduced:
        work = elementwise.Elementwise(kernel, gpu, specialization)
        tile = elementwise.transposed(work) or elementwise.odd_rows(work)
        tile = tile or elementwise.broadcast_rows(work) or elementwise.flat(work)
    elif kernel.has_segments:
        tile = segments(kernel, gpu)
    elif len(kernel.reduced) == 1:
        rows = reductions.Reduction(kernel, gpu, specialization)
        tile = reductions.many_rows(rows) or reductions.persistent(rows) or reductions.looped(rows)
    else:
        tile = reductions.rows_and_columns(kernel)
    if kernel.reduced:
        tile = replace(tile, kernel=with_loop_over(kernel, frozenset(tile.loop.axes if tile.loop else ())))
        tile = peeled(tile, specialization) or tile
    return _fewer_programs(tile, gpu.max_programs) if gpu.max_programs else _within_thread_limit(tile)


def _within_thread_limit(tile: TritonTile) -> TritonTile:
    """Halve the largest block that is free to shrink, or else take more warps."""
    while tile.elements_per_thread > MOST_PER_THREAD:
        can_shrink = tile.free_dim and tile.free_dim.block > 1
        tile = tile.scaled(block=0.5) if can_shrink else replace(tile, warps=tile.warps * 2)
    return tile


def _fewer_programs(tile: TritonTile, limit: int) -> TritonTile:
    """For the interpreter: grow the blocks, and so keep the source, until the grid and the loop are short."""
    dims = list(tile.dims)
    for role, most in (("grid", limit), ("looped", INTERPRETED_STEPS)):
        while math.prod(dim.block for dim in dims) < LARGEST_TILE:
            steps = [math.ceil(volume(dim.axes) / dim.block) if dim.role == role else 1 for dim in dims]
            if math.prod(steps) <= most:
                break
            longest = steps.index(max(steps))
            dims[longest] = replace(dims[longest], block=dims[longest].block * 2)
    return replace(tile, dims=tuple(dims))
