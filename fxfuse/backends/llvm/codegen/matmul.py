"""One float32 matrix product for all sizes, in the manner of Goto and van de Geijn. It needs AVX-512.

A block of `b` is packed so that the L2 cache holds it. A tile of the result then stays in registers while a
few rows of `a` are multiplied by a panel of that block. The order of a sum depends only on its length.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple

from fxfuse.backends.llvm.codegen.accesses import Accesses, Place
from fxfuse.backends.llvm.codegen.builder import Builder, Val, constant, integers
from fxfuse.backends.llvm.codegen.module import ARGUMENTS, BEGIN, END, write_module
from fxfuse.backends.llvm.cpu import AVX512

LANES = AVX512.lanes
TILE_ROWS, PANEL = 6, 4 * LANES  # Fact: their 24 totals, a row of the panel and a factor fill the registers
DEPTH = 256  # Timed: terms that are added in registers, about as many as in MKL, so with as little error
PANELS = 4  # Timed: in a block, which then takes a quarter of the L2 cache
SLAB = (
    8 * TILE_ROWS
)  # Judged: rows of a transposed `a` that are packed at a time: whole lines, and whole tiles
AHEAD = 3  # Timed: rows of the next block that are prefetched during each tile


class Arguments(NamedTuple):
    """out = addend + a @ b. Each matrix is an address, and then its strides, of which one is 1."""

    rows: Val
    columns: Val
    depth: Val
    part_rows: Val  # a step is one panel of the result, over this many rows
    a: Val
    a_row: Val
    a_column: Val
    b: Val
    b_row: Val
    b_column: Val
    addend: Val  # or null. Its rows are contiguous
    addend_row: Val
    out: Val  # contiguous


@functools.cache
def matmul_module() -> str:
    declarations: dict[str, None] = {}
    body, entry = _Writer(Builder(declarations)), _Writer(Builder(declarations))
    body.share()
    steps = entry.mul(entry.panels(), entry.ceil_div(entry.given.rows, entry.given.part_rows))
    return write_module(body.b, entry.b, steps, grain=constant(1)).text


class _Writer:
    def __init__(self, b: Builder) -> None:
        self.b, self.accesses = b, Accesses(b, AVX512)
        self.add, self.sub, self.mul = (functools.partial(b.binary, op) for op in ("add", "sub", "mul"))
        self.least = functools.partial(b.intrinsic, "smin")
        types = ["ptr" if name in ("a", "b", "addend", "out") else "i64" for name in Arguments._fields]
        slots = [b.offset(ARGUMENTS, "i64", at) for at in range(len(types))]
        self.given = Arguments(*map(b.load, slots, types))

    def ceil_div(self, x: Val, divisor: Val | int) -> Val:
        return self.b.binary("udiv", self.sub(self.add(x, divisor), 1), divisor)

    def panels(self) -> Val:
        return self.ceil_div(self.given.columns, PANEL)

    def at(self, start: Val, *terms: tuple[Val | int, Val | int]) -> Val:
        """The address of an element, from pairs of an index and a stride."""
        for index, stride in terms:
            offset = self.mul(constant(index) if isinstance(index, int) else index, stride)
            start = self.b.offset(start, "float", offset)
        return start

    def some(self, pointer: Val, count: Val, lanes: int = LANES) -> Place:
        """A vector, of which only `count` elements may be there."""
        present = self.b.resize(self.least(count, lanes), "i32")
        return Place(
            pointer, "float", lanes, 1, mask=self.b.binary("icmp slt", integers(range(lanes)), present)
        )

    def prefetch(self, pointer: Val) -> None:
        for_reading, into_l2, as_data = (constant(each, "i32") for each in (0, 2, 1))
        self.b.call("llvm.prefetch.p0", [pointer, for_reading, into_l2, as_data])

    def share(self) -> None:
        b, given = self.b, self.given
        self.packed_b, self.packed_a = (b.allocate(f"[{DEPTH * n} x float]") for n in (PANELS * PANEL, SLAB))
        counter, panels = b.variable(BEGIN), self.panels()
        with b.while_below(counter, END) as step:
            top = self.mul(b.binary("udiv", step, panels), given.part_rows)
            first = b.binary("urem", step, panels)
            count = self.least(self.least(self.sub(END, step), self.sub(panels, first)), PANELS)
            bottom = self.least(self.add(top, given.part_rows), given.rows)
            with b.loop(constant(0), given.depth, DEPTH) as start:
                self.block(top, bottom, self.mul(first, PANEL), count, start)
            b.store(self.add(step, count), counter)

    def block(self, top: Val, bottom: Val, left: Val, panels: Val, start: Val) -> None:
        """These rows and panels of the result, for the terms from `start`."""
        b, given = self.b, self.given
        depth = self.least(self.sub(given.depth, start), DEPTH)
        self.pack_b(self.at(given.b, (start, given.b_row), (left, given.b_column)), left, panels, depth)
        is_last = b.binary("icmp sge", self.add(start, DEPTH), given.depth)
        next_start = b.select(is_last, 0, self.add(start, DEPTH))
        next_left = b.select(is_last, self.add(left, PANELS * PANEL), left)
        next_block = self.at(given.b, (next_start, given.b_row), (next_left, given.b_column))
        prefetched = b.variable(constant(0))  # rows of the next block
        with b.loop(top, bottom, SLAB) as slab:
            rows = self.least(self.sub(bottom, slab), SLAB)
            source = self.at(given.a, (slab, given.a_row), (start, given.a_column))
            a, a_row, a_column = self.slab(source, rows, depth)
            with b.loop(constant(0), rows, TILE_ROWS) as row, b.loop(constant(0), panels) as panel:
                # Past the last row, that one is computed again, and not stored.
                indices = [self.least(self.add(row, n), self.sub(rows, 1)) for n in range(TILE_ROWS)]
                lines = [self.at(a, (index, a_row)) for index in indices]
                next_lines = [self.at(line, (TILE_ROWS, a_row)) for line in lines]
                corner = self.add(slab, row), self.add(left, self.mul(panel, PANEL))
                self.prefetch_result(*corner)
                ahead = next_lines + self.next_rows(next_block, prefetched)
                packed = self.at(self.packed_b, (panel, DEPTH * PANEL))
                totals = self.tile(lines, a_column, packed, depth, ahead)
                self.finish(totals, *corner, self.sub(rows, row), start)

    def next_rows(self, block: Val, counter: Val) -> list[Val]:
        """A few more of a block of `b`. Whichever way it lies, it has DEPTH rows of as many elements."""
        b = self.b
        done, stride = b.load(counter, "i64"), b.intrinsic("smax", self.given.b_row, self.given.b_column)
        b.store(self.add(done, AHEAD), counter)
        return [self.at(block, (self.least(self.add(done, n), DEPTH - 1), stride)) for n in range(AHEAD)]

    def prefetch_result(self, top: Val, left: Val) -> None:
        corner = self.at(self.given.out, (top, self.given.columns), (left, 1))
        for n, lane in itertools.product(range(TILE_ROWS), range(0, PANEL, LANES)):
            self.prefetch(self.at(corner, (n, self.given.columns), (lane, 1)))

    def slab(self, source: Val, rows: Val, depth: Val) -> tuple[Val, Val, Val]:
        """Where to read these rows of `a`, and the strides. If it is transposed they are packed first."""
        b, given = self.b, self.given
        is_turned = b.binary("icmp ne", given.a_column, 1)
        with b.when(is_turned), b.loop(constant(0), depth) as k:
            for lane in range(0, SLAB, LANES):
                line = self.at(source, (k, given.a_column), (lane, 1))
                terms = self.accesses.load(self.some(line, self.sub(rows, lane)))
                b.store(terms, self.at(self.packed_a, (k, SLAB), (lane, 1)))
                self.prefetch(self.at(line, (SLAB, 1)))
        a_row, a_column = b.select(is_turned, 1, given.a_row), b.select(is_turned, constant(SLAB), 1)
        return b.select(is_turned, self.packed_a, source), a_row, a_column

    def pack_b(self, source: Val, left: Val, panels: Val, depth: Val) -> None:
        """Each panel becomes contiguous, with a row for each term."""
        b, given = self.b, self.given
        width, is_turned = self.sub(given.columns, left), b.binary("icmp ne", given.b_column, 1)
        with b.when(is_turned):
            self.pack_columns(source, width, panels, depth)
        with b.when(b.binary("xor", is_turned, 1)):
            self.pack_rows(source, width, panels, depth)

    def pack_rows(self, source: Val, width: Val, panels: Val, depth: Val) -> None:
        b = self.b
        with b.loop(constant(0), depth) as k, b.loop(constant(0), self.mul(panels, PANEL), PANEL) as column:
            row = self.some(
                self.at(source, (k, self.given.b_row), (column, 1)), self.sub(width, column), PANEL
            )
            b.store(self.accesses.load(row), self.at(self.packed_b, (column, DEPTH), (k, PANEL)))

    def pack_columns(self, source: Val, width: Val, panels: Val, depth: Val) -> None:
        """In squares that are turned over. Past the last column, that one is taken again."""
        b = self.b
        with b.loop(constant(0), self.mul(panels, PANEL), LANES) as column:
            in_panel = b.binary("urem", column, PANEL)
            target = self.at(self.packed_b, (self.sub(column, in_panel), DEPTH), (in_panel, 1))
            indices = [self.least(self.add(column, n), self.sub(width, 1)) for n in range(LANES)]
            lines = [self.at(source, (index, self.given.b_column)) for index in indices]
            with b.loop(constant(0), depth, LANES) as k:
                places = [self.some(self.at(line, (k, 1)), self.sub(depth, k)) for line in lines]
                for n, terms in enumerate(b.transposed([*map(self.accesses.load, places)], itemsize=4)):
                    b.store(terms, self.at(target, (k, PANEL), (n, PANEL)))

    def tile(self, lines: list[Val], stride: Val, panel: Val, depth: Val, prefetched: list[Val]) -> list[Val]:
        b = self.b
        totals = [b.variable(constant(0, "float", PANEL)) for _ in lines]
        with b.loop(constant(0), depth, LANES) as start:
            for pointer in prefetched:
                self.prefetch(self.at(pointer, (start, 1)))
            with b.loop(start, self.least(self.add(start, LANES), depth)) as k:
                row = b.load(self.at(panel, (k, PANEL)), "float", PANEL)
                for line, total in zip(lines, totals):
                    factor = b.load(self.at(line, (k, stride)), "float")
                    b.store(b.intrinsic("fma", factor, row, b.load(total, "float", PANEL)), total)
        return [b.load(total, "float", PANEL) for total in totals]

    def finish(self, totals: list[Val], top: Val, left: Val, rows: Val, start: Val) -> None:
        """The first terms are added to the addend, and later ones to the result so far."""
        b, given = self.b, self.given
        is_first = b.binary("icmp eq", start, 0)
        before = b.select(is_first, given.addend, given.out)
        stride = b.select(is_first, given.addend_row, given.columns)
        has_addend = b.binary("icmp ne", before, Val("null", "ptr"))
        for n, total in enumerate(totals):
            with b.when(b.binary("icmp sgt", rows, n)):
                row = self.add(top, n)
                target = self.at(given.out, (row, given.columns), (left, 1))
                place = self.some(target, self.sub(given.columns, left), PANEL)
                old = replace(place, pointer=self.at(before, (row, stride), (left, 1)), condition=has_addend)
                self.accesses.store(b.binary("fadd", self.accesses.load(old), total), place)
