"""The bytes that a kernel moves, and the axes along which it moves most."""

from collections import Counter

from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import ZERO
from fxfuse.ir.layouts import fastest
from fxfuse.ir.steps import Kernel, volume

MINOR = 16  # an access this many times smaller than the largest lives in the cache


def nbytes(buffer: Buffer, address: Expr) -> int:
    return volume(address.axes) * buffer.dtype.itemsize


def traffic(kernel: Kernel) -> int:
    return sum(nbytes(*access) for access in kernel.accesses)


def major_accesses(kernel: Kernel) -> list[tuple[Buffer, Expr]]:
    largest = max(nbytes(*access) for access in kernel.accesses)
    return [access for access in kernel.accesses if nbytes(*access) * MINOR > largest]


def fast_axes(kernel: Kernel) -> list[Expr]:
    """The axes that must be contiguous in a tile for memory to be read well, the most needed first."""
    needs: Counter[Expr] = Counter()
    for buffer, address in major_accesses(kernel):
        needs[fastest(address)] += nbytes(buffer, address)
    return [each for each, _ in needs.most_common() if each is not ZERO]
