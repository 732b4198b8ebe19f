"""How far ahead of an access to prefetch.

The CPU's own prefetcher loses track of many streams, and stands still while a pass works in the cache.
"""

import math
from collections.abc import Sequence

from fxfuse.backends.llvm.statements import Range
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent, is_strided, strides_of
from fxfuse.ir.sizes import Poly, Size, divide, hint

LINE = 64  # Fact: bytes, on x86-64 and on most of AArch64
AHEAD = 4096  # Timed: bytes. Half as many or twice as many gain less
NEAR = 2 * AHEAD  # Timed: bytes ahead, up to which a line goes to the L1 cache
LONG_RUN = 4 * AHEAD  # Judged: bytes, past whose end a few prefetches may go to waste
LEAST_BYTES = 1 << 18  # Judged: a smaller tensor is likely to be in the L2 cache

Loop = Range | Expr  # or an axis that is looped over


def distance(buffer: Buffer, address: Expr, along: Expr, around: Sequence[Loop], runs: int) -> Size:
    """In elements, or 0 for no prefetch. The access runs `along` an axis, inside the loops `around` it.

    At each of their steps, the kernel loads so many `runs` of this buffer.
    """
    if buffer.nbytes < LEAST_BYTES or not is_strided(address):
        return 0
    ahead, run = AHEAD // buffer.dtype.itemsize, max(hint(extent(along)), 1)
    if run * buffer.dtype.itemsize >= LONG_RUN:
        return ahead
    step = _step(address, around[-1]) if around else 0
    return ahead if hint(step) == run else step * math.ceil(ahead / (run * runs))


def _step(address: Expr, loop: Loop) -> Size:
    """How far the address moves from one of the loop's steps to the next."""
    if isinstance(loop, Expr):
        return strides_of(address).get(loop, 0)
    offset = address.attr[0]
    return divide(offset, loop.index)[0] if isinstance(offset, Poly) else 0
