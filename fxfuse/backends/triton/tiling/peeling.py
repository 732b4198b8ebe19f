"""Long rows that don't start on 16 bytes, as those of 50,257 logits don't, would take one element an access.

A program that loops along such a row takes its aligned middle in whole vectors, and both ends in a last step.
"""

from dataclasses import replace

from fxfuse.backends.triton.tiling.tile import TritonTile, vector_width
from fxfuse.ir.index import is_strided, strides_of
from fxfuse.ir.sizes import hint
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.traffic import major_accesses

FEWEST_STEPS = 4  # Judged: of the loop. The ends take the arithmetic of one more


def peeled(tile: TritonTile, specialization: Specialization) -> TritonTile | None:
    """If all that it streams has one layout, whose rows are out of line."""
    kernel, loop = tile.kernel, tile.loop
    if not (loop and len(loop.axes) == 1 and hint(loop.size) >= FEWEST_STEPS * loop.block):
        return None
    if kernel.scans:  # which take a row's elements in order
        return None
    streams = [(buffer, address) for buffer, address in major_accesses(kernel) if address.axes == kernel.axes]
    if len({address for _, address in streams}) != 1 or len(kernel.axes) == 1:
        return None
    address, vector = streams[0][1], vector_width(kernel)
    strides = strides_of(address)
    if not is_strided(address) or strides.pop(loop.axes[0]) != 1:
        return None
    in_line = all(
        specialization.divides(vector, each) for each in (loop.size, address.attr[0], *strides.values())
    )
    can_be_wide = all(specialization.is_aligned(buffer) for buffer, _ in streams)
    tile = replace(tile, misaligned=address)
    return tile if can_be_wide and not in_line and tile.is_peeled else None
