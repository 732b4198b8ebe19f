"""What a program assumes about the arguments of a call, beyond what Dynamo guards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import walk
from fxfuse.ir.index import bounds, extent, usual_length
from fxfuse.ir.sizes import Size, exact_quotient, is_early, known_factor, magnitude, product
from fxfuse.ir.steps import Kernel

MULTIPLE = 8  # 16-bit elements in a 128-bit access
NARROW = 2**31 - 2**21  # indices below this fit 32 bits, even in the last block's masked lanes


@dataclass(frozen=True)
class Specialization:
    misaligned: frozenset[Value] = frozenset()  # arguments that don't start on 16 bytes
    multiples: frozenset[Size] = frozenset()  # of MULTIPLE
    rows: Mapping[Size, int] = field(default_factory=dict)  # a bound on each
    narrow: bool = True  # every dynamic index is below NARROW

    def is_aligned(self, buffer: Buffer) -> bool:
        return buffer.storage not in self.misaligned and not buffer.is_view

    def factor(self, size: Size) -> int:
        """MULTIPLE if that divides the size, or else 1."""
        checked = (exact_quotient(size, each) for each in self.multiples)
        return MULTIPLE if known_factor(size) % MULTIPLE == 0 or any(checked) else 1

    def divides(self, vector: int, size: Size) -> bool:
        return known_factor(size) % vector == 0 or self.factor(size) % vector == 0

    def bound(self, size: Size) -> int | None:
        return size if isinstance(size, int) else self.rows.get(size)

    def is_narrow(self, kernel: Kernel) -> bool:
        return all(
            size < NARROW if isinstance(size, int) else self.narrow and is_early(size)
            for size in index_bounds(kernel)
        )


def index_bounds(kernel: Kernel) -> set[Size]:
    """Bounds on every index that the kernel computes."""
    found = {product(extent(each) for each in kernel.axes if not usual_length(each))}
    for x in walk(kernel.roots):
        if x.op == "affine":
            found.update(map(magnitude, bounds(x)))
        elif x.op == "inside":
            found.add(x.attr)
    return found
