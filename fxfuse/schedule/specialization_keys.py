"""What is asked of each call's arguments. Each set of answers is a key, and gets a program of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxfuse.ir.buffers import Buffer
from fxfuse.ir.index import extent
from fxfuse.ir.sizes import (
    Poly,
    Size,
    at_most,
    hint,
    is_early,
    known_factor,
    product,
)
from fxfuse.ir.specialization import MULTIPLE, NARROW, Specialization, index_bounds
from fxfuse.ir.steps import Graph, Kernel
from fxfuse.ir.traffic import fast_axes, major_accesses

SHORTEST, LONGEST = 7, 15  # the size classes of a dynamic row, as powers of two
Key = tuple[Any, ...]


@dataclass(frozen=True)
class SpecializationKeys:
    """What is worth asking on each call. A key holds the answers, and there are few possible keys."""

    pointers: tuple[Buffer, ...]
    strides: tuple[Poly, ...]
    rows: tuple[Poly, ...]
    reaches: tuple[Poly, ...]

    @staticmethod
    def of(graph: Graph) -> SpecializationKeys:
        given = {*graph.inputs, *graph.constants}
        pointers: dict[Any, None] = {}
        strides: set[Size] = set()
        rows: set[Size] = set()
        reaches: set[Size] = set()
        for kernel in (
            step.coalesced() if graph.symbol_bindings else step
            for step in graph.steps
            if isinstance(step, Kernel)
        ):
            device = kernel.stores[0].buffer.device
            pointers.update(
                (b.storage, None) for b, _ in kernel.accesses if b.storage in given and b.device == device
            )
            if graph.symbol_bindings:
                fast = fast_axes(kernel)
                strides.update(extent(each) for each in fast[:2])
                strides.update(n for _, at in major_accesses(kernel) for n in (at.attr[0], *at.attr[1]))
                rows.update(
                    product(map(extent, over))
                    for over in kernel.reduced
                    if over & set(fast) and not kernel.partial
                )
                reaches |= index_bounds(kernel)

        def dynamic(sizes: set[Size]) -> list[Poly]:
            found = (size for size in sizes if isinstance(size, Poly) and is_early(size))
            return sorted(found, key=lambda size: (hint(size), repr(size)))

        largest: list[Poly] = []
        for size in dynamic(reaches)[::-1]:
            if not any(at_most(size, other) for other in largest):
                largest.append(size)
        uneven = [size for size in dynamic(strides) if known_factor(size) % MULTIPLE]
        return SpecializationKeys(tuple(pointers), tuple(uneven), tuple(dynamic(rows)), tuple(largest))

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
        symbols = {each.text: each.hint for term in terms for each in term}
        source = self.key_source([])
        for text in sorted(symbols, key=len, reverse=True):
            source = source.replace(text, f"({symbols[text]})")
        return eval(source)

    def specialization(self, key: Key) -> Specialization:
        answers = iter(key)
        return Specialization(
            frozenset(buffer for buffer, off in zip(self.pointers, next(answers) or ()) if off),
            frozenset(size for size in self.strides if next(answers)),
            {size: 1 << bits for size, bits in zip(self.rows, answers) if bits <= LONGEST},
            next(answers, True),
        )
