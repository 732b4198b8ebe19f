"""What a kernel for the CPU is made of, once its loops are planned."""

from __future__ import annotations

from dataclasses import dataclass

from fxfuse.backends.loops.nest import LoopNest
from fxfuse.ir.expr import Expr
from fxfuse.ir.sizes import Poly, Size, ceil_div
from fxfuse.ir.steps import Store


@dataclass(frozen=True)
class Range:
    """The steps of one loop. With blocks, `width` times `unit` is the length of the current one."""

    index: Poly
    size: Size
    block: int = 1
    width: Poly | None = None
    unit: int = 1
    start: Poly | None = None  # of the current block, if the last one is moved back so that it is whole too

    @property
    def steps(self) -> Size:
        return ceil_div(self.size, self.block)


@dataclass(frozen=True)
class Loops:
    ranges: tuple[Range, ...]  # the outermost first
    body: tuple[Statement, ...]
    unrolled: bool = False  # then it has one range, of a fixed size


@dataclass(frozen=True)
class Strip:
    """Passes along some axes, with vectors along the last. A short row is one vector, and needs no pass."""

    nest: LoopNest
    vector_axis: Expr
    lanes: int


@dataclass(frozen=True)
class Transpose:
    """A store of a load. The store is contiguous along `along`, and the load along `across`."""

    store: Store
    along: Expr
    across: Expr


Statement = Loops | Strip | Transpose
