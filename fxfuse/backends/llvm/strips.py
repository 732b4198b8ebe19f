"""From a tile to loops of vectors.

The index of a loop becomes a symbolic size. What is left of the kernel inside the loop is then a kernel with
fewer axes, which is tiled in its turn. Values that outlive a pass are stores to scratch buffers on the stack.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fxfuse.backends.llvm.cpu import Cpu
from fxfuse.backends.llvm.interleaving import short_axis, written_out
from fxfuse.backends.llvm.prefetch import LINE
from fxfuse.backends.llvm.reductions import (
    SHORT_CHAIN,
    quick_update,
    with_long_sums,
    with_plain_reductions,
    with_reductions_in_two_steps,
)
from fxfuse.backends.llvm.rows import count_lanes, is_one_vector, rows_at_once, worth_keeping
from fxfuse.backends.llvm.statements import Loops, Range, Statement, Strip, Transpose
from fxfuse.backends.llvm.tiling import CpuTile, choose_tile, is_transposed
from fxfuse.backends.llvm.whole_numbers import without_needless_roundings
from fxfuse.backends.loops.nest import Assignment, Pass
from fxfuse.backends.loops.plan import plan_loops
from fxfuse.fusion.materialize import replaced
from fxfuse.ir.buffers import Buffer, Value, packed
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import ZERO, affine, axis, extent, flatten, shifted, substitute, transform
from fxfuse.ir.launches import Dim, Tiled
from fxfuse.ir.sizes import (
    Symbol,
    evaluate,
    hint,
    known_factor,
    power_of_two_above,
    product,
    symbol,
    symbols_of,
)
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel, Store, volume

SLIGHT = 8192  # Judged: elements so few that unrolling would cost more time to build than it ever saves
FEW_ROWS = SHORT_CHAIN // 2  # Judged: added up in float32 at a time, which then errs less than eager's chain


def plan_strips(
    tile: CpuTile, overwriting: Collection[Value], specialization: Specialization, cpu: Cpu
) -> tuple[Loops, dict[Buffer, int]]:
    """The loops over the tile's grid, and the elements of each scratch buffer."""
    is_slight = volume(tile.kernel.axes) <= SLIGHT and all(
        isinstance(extent(x), int) for x in tile.kernel.axes
    )
    planner = _Planner(overwriting, specialization, cpu, unrolls=not is_slight)
    kernel = with_plain_reductions(without_needless_roundings(tile.kernel))
    return planner.grid(replace(tile, kernel=kernel)), planner.scratch


class _Planner:
    def __init__(
        self, overwriting: Collection[Value], specialization: Specialization, cpu: Cpu, unrolls: bool
    ) -> None:
        self.overwriting, self.specialization, self.cpu = overwriting, specialization, cpu
        self.unrolls = unrolls
        self.scratch: dict[Buffer, int] = {}
        self.widths: dict[Symbol, int] = {}  # the greatest of each loop's blocks
        self.numbers = itertools.count()

    def limit(self, *axes: Expr) -> int | None:
        """The most positions that they can have, if that is known."""
        size = product(map(extent, axes))
        is_blocked = symbols_of(size) <= self.widths.keys()
        return evaluate(size, self.widths) if is_blocked else self.specialization.bound(size)

    def stored(self, value: Expr, axes: Sequence[Expr], staggered: bool = False) -> Store:
        """To a new scratch buffer. Each axis must have a limit.

        `staggered` rows take an odd number of cache lines, so a column is spread over the cache's sets.
        """
        sizes = [self.limit(each) or 0 for each in axes]
        if staggered:
            line = LINE // value.dtype.itemsize
            sizes[-1] = (math.ceil(sizes[-1] / line) | 1) * line
        buffer = packed(f"scratch{len(self.scratch)}", sizes, value.dtype, torch.device("cpu"))
        self.scratch[buffer] = math.prod(sizes)
        return Store(buffer, flatten(axes, sizes), value, frozenset())

    def kernel(self, stores: Iterable[Store]) -> list[Statement]:
        kernel = Kernel(tuple(stores))
        return [self.grid(choose_tile(kernel, self.cpu))] if kernel.stores else []

    def grid(self, tile: CpuTile) -> Loops:
        if tile.schedule == "rows" and (short := short_axis(tile.kernel, tile.vector_axis)):
            others = tuple(dim for dim in tile.dims if short not in dim.axes)
            tile = replace(tile, kernel=written_out(tile.kernel, short), dims=others)
        blocks = self.whole_blocks if tile.schedule == "squares" else self.blocks
        ranges, indices = [], {}
        inner: list[Expr] = []  # the axes within blocks
        for dim in tile.dims:
            if dim.role == "grid":
                each, indices[dim.axes[0]], within_block = blocks(dim)
                ranges.append(each)
                inner += within_block.axes
        kernel = tile.kernel.substituted(indices)
        looped, columns = tile.axes("looped"), [*inner, *tile.axes("persistent")]
        if tile.schedule in ("transposed", "squares"):
            across, vector = inner
            body = self.transposed(kernel, across, vector, unrolled=tile.schedule == "squares")
        elif tile.schedule == "columns":
            rows = looped or (columns.pop(0),)  # an elementwise kernel's are its first block
            body = self.columns(kernel, rows, columns)
        else:
            body = [self.strip(kernel, looped or tuple(inner))]
        return Loops(tuple(each for each in ranges if each.steps != 1), tuple(body))

    def blocks(self, dim: Dim) -> tuple[Range, Expr, Expr]:
        """The loop over them, the index along the dimension, and the axis within one block."""
        number, size, block = next(self.numbers), dim.size, dim.block
        index = symbol(f"%i{number}", 0)
        if block == 1:
            return Range(index, size), affine(index), ZERO
        if (self.limit(*dim.axes) or math.inf) <= block:
            return Range(index, 1), dim.axes[0], dim.axes[0]
        unit = math.gcd(known_factor(size), block)
        usual = max(min(hint(size), block) // unit, 1)
        width = None if unit == block else symbol(f"%width{number}", usual, least=1)
        within_block = axis(block if width is None else width * unit)
        self.widths |= dict.fromkeys(symbols_of(width or 0), block // unit)
        return Range(index, size, block, width, unit), shifted(within_block, index * block), within_block

    def whole_blocks(self, dim: Dim) -> tuple[Range, Expr, Expr]:
        """As `blocks`, but the last one overlaps the one before, where it would be short."""
        if known_factor(dim.size) % dim.block == 0:
            return self.blocks(dim)
        number, within_block = next(self.numbers), axis(dim.block)
        index, start = symbol(f"%i{number}", 0), symbol(f"%start{number}", 0)
        return Range(index, dim.size, dim.block, start=start), shifted(within_block, start), within_block

    def transposed(self, kernel: Kernel, across: Expr, vector: Expr, unrolled: bool) -> list[Statement]:
        turned = lambda address: is_transposed(address, across, vector)
        in_block = lambda value: self.stored(value, (across, vector), staggered=not unrolled)
        loaded = {load: in_block(load) for load in kernel.loads if turned(load.args[0])}
        kernel = kernel.with_roots(replaced(kernel.roots, {x: store.load for x, store in loaded.items()}))
        staged = {store: in_block(store.value) for store in kernel.stores if turned(store.address)}
        rows, row, _ = self.blocks(Dim((across,), 1))
        body = Kernel(tuple(staged.get(store, store) for store in kernel.stores)).substituted({across: row})
        return [
            *(Transpose(store, vector, across) for store in loaded.values()),
            Loops((rows,), (self.strip(body, (vector,)),), unrolled),
            *(Transpose(replace(store, value=stage.load), across, vector) for store, stage in staged.items()),
        ]

    def columns(self, kernel: Kernel, looped: tuple[Expr, ...], columns: list[Expr]) -> list[Statement]:
        """The passes over the rows. All that they hoist or accumulate is in arrays over the columns."""
        kernel, loops = self.row_loops(with_reductions_in_two_steps(kernel, frozenset(looped)), looped)
        kernel = with_long_sums(kernel, frozenset(loops), self.limit(*looped))
        nest = plan_loops(Tiled(kernel, (Dim(tuple(loops), 1, "looped"),)), self.overwriting, ())
        kept: dict[Expr, Expr] = {}  # for each value, its load from an array over all the columns

        def outside_passes(stores: Sequence[Store]) -> list[Store]:
            own_axes = lambda x: substitute([kept[x]], dict.fromkeys(set(columns) - x.axes, ZERO))[0]
            return _reading(stores, {x: own_axes(x) for x in kept})

        statements: list[Statement] = []
        for each in nest.passes:
            hoisted = {x: self.stored(x, columns if x.axes else ()) for x in each.hoisted}
            pairs = [pair for accumulator in each.accumulators for pair in accumulator.start]
            variables = {variable: self.stored(first, columns) for variable, first in pairs}
            first = outside_passes([*hoisted.values(), *variables.values()])
            statements += self.kernel(store for store in first if not store.address.axes)
            statements += self.kernel(store for store in first if store.address.axes)
            kept |= {x: store.load for x, store in (hoisted | variables).items()}
            statements.append(self.one_pass(each, loops, variables, kept))
            for accumulator in each.accumulators:
                final = _assigned(accumulator.finish, kept)
                kept |= {x: final[variable] for x, variable in accumulator.results.items()}
        return statements + self.kernel(outside_passes([s for s in nest.rest if isinstance(s, Store)]))

    def row_loops(self, kernel: Kernel, looped: tuple[Expr, ...]) -> tuple[Kernel, dict[Expr, Range]]:
        """A long sum takes a few rows at each step. Adding those in float32 halves its loads and stores."""
        loops = {row: self.blocks(Dim((row,), 1))[0] for row in looped}
        is_long = (self.limit(looped[-1]) or math.inf) > FEW_ROWS and (
            self.limit(*looped) or math.inf
        ) > SHORT_CHAIN
        if kernel.scans or not (is_long and _adds_float32(kernel, looped[-1])):
            return kernel, loops
        groups, _, few = self.blocks(Dim(looped[-1:], FEW_ROWS))
        group = axis(groups.steps)
        kernel = kernel.substituted({looped[-1]: flatten([group, few], [groups.steps, FEW_ROWS])})
        del loops[looped[-1]]
        return with_reductions_in_two_steps(kernel, few.axes), loops | {group: groups}

    def one_pass(
        self,
        each: Pass,
        loops: Mapping[Expr, Range],
        variables: Mapping[Expr, Store],
        kept: Mapping[Expr, Expr],
    ) -> Loops:
        known = {**kept, **{store.value: store.load for store in each.read_back}}
        stores = _reading([statement for statement in each.body if isinstance(statement, Store)], known)
        updates = [pair for accumulator in each.accumulators for pair in accumulator.update]
        updated = _assigned(updates, known)
        *outer, (row, steps) = loops.items()
        new_totals = [updated[variable] for variable in variables]
        count = rows_at_once(steps, new_totals, self.cpu) if self.unrolls and not stores else 1
        totals = {store.load: store.load for store in variables.values()}
        for offset in range(count):  # the totals stay in registers from one of these rows to the next
            here = {row: affine(steps.index * count + offset)}
            totals = dict(zip(totals, replaced(substitute(new_totals, here), totals)))
        stores += [replace(store, value=totals[store.load]) for store in variables.values()]
        body = Kernel(tuple(stores)).substituted({row: affine(steps.index) for row, steps in loops.items()})
        last = steps if count == 1 else replace(steps, block=count)
        return Loops((*(steps for _, steps in outer), last), tuple(self.kernel(body.stores)))

    def strip(self, kernel: Kernel, axes: tuple[Expr, ...]) -> Strip:
        if not axes:
            return Strip(plan_loops(Tiled(kernel, ()), self.overwriting, ()), ZERO, 1)
        vector = axes[-1]
        if is_one_vector(kernel, axes, self.cpu):
            whole = Dim(axes, power_of_two_above(volume(axes)), "persistent")
            return Strip(plan_loops(Tiled(kernel, (whole,)), self.overwriting, ()), vector, whole.block)
        lanes, length = count_lanes(kernel, vector, self.scratch, self.cpu), self.limit(*axes)
        lanes = lanes if self.unrolls else min(lanes, self.cpu.instructions.lanes)
        terms_in_a_lane = length and math.ceil(length / min(lanes, self.limit(vector) or 1))
        kernel = with_long_sums(kernel, frozenset(axes), terms_in_a_lane)
        elements = math.prod(self.limit(each) or 0 for each in axes)  # 0 if there is no limit
        kept = worth_keeping(kernel, vector, elements, self.cpu) if elements else []
        dim = Dim(axes, lanes, "looped")
        ragged = [dim] * (known_factor(extent(vector)) % lanes != 0)
        tiled = Tiled(Kernel((*kernel.stores, *(self.stored(x, axes) for x in kept))), (dim,))
        return Strip(plan_loops(tiled, self.overwriting, ragged, scratch=self.scratch), vector, lanes)


def _adds_float32(kernel: Kernel, rows: Expr) -> bool:
    """And whether each reduction along the rows has something new in every one."""
    along = [x for x in kernel.reductions if rows in x.attr[1]]
    has_sum = any(x.attr[0] == "sum" and x.dtype == torch.float32 for x in along)
    return has_sum and all(rows in x.args[0].axes for x in along)


def _reading(stores: Sequence[Store], kept: Mapping[Expr, Expr]) -> list[Store]:
    kernel = Kernel(tuple(stores))
    return list(kernel.with_roots(replaced(kernel.roots, kept)).stores)


def _assigned(assignments: Iterable[Assignment], kept: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """Each variable's value after them. A lane is a column here, so lanes are never combined or cut off."""
    values = dict(kept)
    in_one_lane = lambda x: x.args[0] if x.op in ("lanes", "counted", "folded") else x
    for variable, value in assignments:
        (own,) = transform([value], in_one_lane, kept.__contains__)
        (values[variable],) = replaced([quick_update(own)], values)
    return values
