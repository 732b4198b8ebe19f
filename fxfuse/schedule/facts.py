"""What a program assumes about the arguments of a call. Each set of answers gets a program of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import walk
from fxfuse.ir.index import bounds, extent
from fxfuse.ir.sizes import (
    Poly,
    Size,
    at_most,
    exact_quotient,
    example,
    is_early,
    known_factor,
    magnitude,
    product,
)
from fxfuse.ir.steps import Graph, Kernel
from fxfuse.schedule import cost

MULTIPLE = 8  # 16-bit elements in a 128-bit access
NARROW = 2**31 - 2**21  # indices below this fit 32 bits, even in the last block's masked lanes
SHORTEST, LONGEST = 7, 15  # the size classes of a dynamic row, as powers of two
Key = tuple[Any, ...]


@dataclass(frozen=True)
class Facts:
    misaligned: frozenset[Value] = frozenset()  # arguments that don't start on 16 bytes
    multiples: frozenset[Size] = frozenset()  # of MULTIPLE
    rows: Mapping[Size, int] = field(default_factory=dict)  # a bound on each
    narrow: bool = True  # every dynamic index is below NARROW

    def is_aligned(self, buffer: Buffer) -> bool:
        return buffer.home not in self.misaligned and not buffer.is_view

    def factor(self, size: Size) -> int:
        """MULTIPLE if that divides the size, or else 1."""
        known = known_factor(size) % MULTIPLE == 0 or any(
            exact_quotient(size, each) for each in self.multiples
        )
        return MULTIPLE if known else 1

    def divides(self, vector: int, size: Size) -> bool:
        return known_factor(size) % vector == 0 or self.factor(size) % vector == 0

    def bound(self, size: Size) -> int | None:
        return size if isinstance(size, int) else self.rows.get(size)

    def is_narrow(self, kernel: Kernel) -> bool:
        return all(
            size < NARROW if isinstance(size, int) else self.narrow and is_early(size)
            for size in _reach(kernel)
        )


def _reach(kernel: Kernel) -> set[Size]:
    """Bounds on every index that the kernel computes."""
    found = {product(map(extent, kernel.axes))}
    for x in walk(kernel.roots):
        if x.op == "affine":
            found.update(map(magnitude, bounds(x)))
        elif x.op == "inside":
            found.add(x.attr)
    return found


@dataclass(frozen=True)
class Questions:
    """What is worth asking on each call. A key holds the answers, and there are few possible keys."""

    pointers: tuple[Buffer, ...]
    strides: tuple[Poly, ...]
    rows: tuple[Poly, ...]
    reaches: tuple[Poly, ...]

    @staticmethod
    def of(graph: Graph) -> Questions:
        given = {*graph.inputs, *graph.constants}
        pointers: dict[Any, None] = {}
        strides: set[Size] = set()
        rows: set[Size] = set()
        reaches: set[Size] = set()
        for kernel in (
            step.coalesced() if graph.binds else step for step in graph.steps if isinstance(step, Kernel)
        ):
            device = kernel.stores[0].buffer.device
            pointers.update(
                (b.home, None) for b, _ in kernel.accesses if b.home in given and b.device == device
            )
            if graph.binds:
                fast = cost.fast_axes(kernel)
                strides.update(extent(each) for each in fast[:2])
                strides.update(n for _, at in cost.major_accesses(kernel) for n in (at.attr[0], *at.attr[1]))
                rows.update(
                    product(map(extent, over))
                    for over in kernel.reduced
                    if over & set(fast) and not kernel.partial
                )
                reaches |= _reach(kernel)

        def dynamic(sizes: set[Size]) -> list[Poly]:
            found = (size for size in sizes if isinstance(size, Poly) and is_early(size))
            return sorted(found, key=lambda size: (example(size), repr(size)))

        largest: list[Poly] = []
        for size in dynamic(reaches)[::-1]:
            if not any(at_most(size, other) for other in largest):
                largest.append(size)
        uneven = [size for size in dynamic(strides) if known_factor(size) % MULTIPLE]
        return Questions(tuple(pointers), tuple(uneven), tuple(dynamic(rows)), tuple(largest))

    def key_source(self, pointers: list[str]) -> str:
        """Python that computes the key, from the names of the arguments' addresses."""
        each = "".join(f"{name} & 15 > 0, " for name in pointers)
        answers = [f"({' | '.join(pointers or '0')}) & 15 and ({each})"]
        answers += [f"{size} % {MULTIPLE} == 0" for size in self.strides]
        answers += [f"min(max(({size} - 1).bit_length(), {SHORTEST}), {LONGEST + 1})" for size in self.rows]
        if self.reaches:
            answers.append(" and ".join(f"{size} < {NARROW}" for size in self.reaches))
        return f"({', '.join(answers)},)"

    def traced_key(self) -> Key:
        """The key for the sizes seen while tracing, and aligned arguments."""
        terms = (term for size in self.strides + self.rows + self.reaches for term, _ in size.terms)
        symbols = {each.text: each.example for term in terms for each in term}
        source = self.key_source([])
        for text in sorted(symbols, key=len, reverse=True):
            source = source.replace(text, f"({symbols[text]})")
        return eval(source)

    def facts(self, key: Key) -> Facts:
        answers = iter(key)
        return Facts(
            frozenset(buffer for buffer, off in zip(self.pointers, next(answers) or ()) if off),
            frozenset(size for size in self.strides if next(answers)),
            {size: 1 << bits for size, bits in zip(self.rows, answers) if bits <= LONGEST},
            next(answers, True),
        )
