"""How far ahead of an access to prefetch.

The CPU's own prefetcher loses track of many streams, and stands still while a pass works in the cache.
"""

import math
from collections.abc import Sequence

from fxfuse.backends.llvm.statements import Range
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent, strides_of
from fxfuse.ir.sizes import Size, divide, hint

LINE = 64  # Fact: bytes, on x86-64 and on most of AArch64
AHEAD = 4096  # Timed: bytes. Half as many or twice as many gain less
NEAR = 2 * AHEAD  # Timed: bytes ahead, up to which a line goes to the L1 cache
LONG_RUN = 4 * AHEAD  # Judged: bytes, past whose end a few prefetches may go to waste
LEAST_BYTES = 1 << 18  # Judged: a smaller tensor is likely to be in the L2 cache
LARGE_IF_TRANSPOSED = 3 << 20  # Timed: bytes, from which long blocks with prefetches beat short ones without

Loop = Range | Expr  # or an axis that is looped over


def least_bytes(schedule: str) -> float:
    """Of a tensor that is prefetched. The CPU follows a square's rows itself, as each has its own load."""
    return {"transposed": LARGE_IF_TRANSPOSED, "squares": math.inf}.get(schedule, LEAST_BYTES)


def distance(buffer: Buffer, address: Expr, along: Expr, around: Sequence[Loop], runs: int) -> Size:
    """In elements. The access runs `along` an axis, inside the loops `around` it.

    At each of their steps, the kernel loads so many `runs` of this buffer.
    """
    ahead, run = AHEAD // buffer.dtype.itemsize, max(hint(extent(along)), 1)
    if run * buffer.dtype.itemsize >= LONG_RUN:
        return ahead
    step = _step(address, around[-1]) if around else 0
    return ahead if hint(step) == run else step * math.ceil(ahead / (run * runs))


def _step(index: Expr, loop: Loop) -> Size:
    """How far it moves from one of the loop's steps to the next. A gathered or divided term counts as 0."""
    if index.op == "within":
        return _step(index.args[0], loop)
    if index.op != "affine":
        return int(index is loop)
    own = divide(index.attr[0], loop.index)[0] if isinstance(loop, Range) else 0
    return sum((stride * _step(term, loop) for term, stride in strides_of(index).items()), own)
