"""What is checked of each call's arguments. The outcomes are a key, which gets a program of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxfuse.ir.buffers import Buffer
from fxfuse.ir.index import extent
from fxfuse.ir.sizes import Poly, Size, at_most, hint, is_early, known_factor, product
from fxfuse.ir.specialization import MULTIPLE, NARROW, Specialization, index_bounds
from fxfuse.ir.steps import Graph, Kernel
from fxfuse.ir.traffic import fast_axes, major_accesses

SHORTEST, LONGEST = 7, 15  # the size classes of a dynamic row, as powers of two; no longer one is persistent
LOW_BITS = 15  # of an address, which are 0 if it starts on 16 bytes
Key = tuple[Any, ...]


@dataclass(frozen=True)
class SpecializationKeys:
    """What is worth checking on each call. There are few possible keys."""

    pointers: tuple[Buffer, ...]
    strides: tuple[Poly, ...]
    rows: tuple[Poly, ...]
    reaches: tuple[Poly, ...]

    @staticmethod
    def of(graph: Graph, alignment: bool = True) -> SpecializationKeys:
        given = {*graph.inputs, *graph.constants}
        pointers: dict[Any, None] = {}
        strides: set[Size] = set()
        rows: set[Size] = set()
        reaches: set[Size] = set()
        for step in (step for step in graph.steps if isinstance(step, Kernel)):
            kernel = step.coalesced() if graph.symbol_bindings else step
            device = kernel.stores[0].buffer.device
            own = (buffer.storage for buffer, _ in kernel.accesses if buffer.device == device)
            pointers.update((storage, None) for storage in own if storage in given)
            if graph.symbol_bindings:
                fast = fast_axes(kernel)
                strides.update(extent(each) for each in fast[:2])
                strides.update(n for _, at in major_accesses(kernel) for n in (at.attr[0], *at.attr[1]))
                if not kernel.partial:
                    rows.update(product(map(extent, over)) for over in kernel.reduced if over & set(fast))
                reaches |= index_bounds(kernel)

        def dynamic(sizes: set[Size]) -> list[Poly]:
            found = (size for size in sizes if isinstance(size, Poly) and is_early(size))
            return sorted(found, key=lambda size: (hint(size), repr(size)))

        largest: list[Poly] = []
        for size in dynamic(reaches)[::-1]:
            if not any(at_most(size, other) for other in largest):
                largest.append(size)
        uneven = [size for size in dynamic(strides) if known_factor(size) % MULTIPLE]
        aligned = (tuple(pointers), tuple(uneven)) if alignment else ((), ())
        return SpecializationKeys(*aligned, tuple(dynamic(rows)), tuple(largest))

    def key_source(self, pointers: list[str]) -> str:
        """Python that computes the key, from the names of the arguments' addresses."""
        each = "".join(f"{name} & {LOW_BITS} > 0, " for name in pointers)
        checks = [f"({' | '.join(pointers or '0')}) & {LOW_BITS} and ({each})"]
        checks += [f"{size} % {MULTIPLE} == 0" for size in self.strides]
        checks += [f"min(max(({size} - 1).bit_length(), {SHORTEST}), {LONGEST + 1})" for size in self.rows]
        if self.reaches:
            checks.append(" and ".join(f"{size} < {NARROW}" for size in self.reaches))
        return f"({', '.join(checks)},)"

    def traced_key(self) -> Key:
        """The key for the sizes seen while tracing, and aligned arguments."""
        terms = (term for size in self.strides + self.rows + self.reaches for term, _ in size.terms)
        symbols = {each.text: each.hint for term in terms for each in term}
        source = self.key_source([])
        for text in sorted(symbols, key=len, reverse=True):
            source = source.replace(text, f"({symbols[text]})")
        return eval(source)

    def specialization(self, key: Key) -> Specialization:
        outcomes = iter(key)
        return Specialization(
            frozenset(buffer for buffer, off in zip(self.pointers, next(outcomes) or ()) if off),
            frozenset(size for size in self.strides if next(outcomes)),
            {size: 1 << bits for size, bits in zip(self.rows, outcomes) if bits <= LONGEST},
            next(outcomes, True),
        )
