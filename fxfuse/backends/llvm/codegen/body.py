"""The loops of a kernel, printed from its strips."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fxfuse.backends.llvm import prefetch
from fxfuse.backends.llvm.codegen.builder import Val, constant
from fxfuse.backends.llvm.codegen.values import Values
from fxfuse.backends.llvm.interleaving import weaves
from fxfuse.backends.llvm.reductions import quick_update
from fxfuse.backends.llvm.statements import Loops, Range, Statement, Strip, Transpose
from fxfuse.backends.loops.nest import Accumulator, Assignment, Evaluate, Pass
from fxfuse.backends.loops.nest import Statement as Work
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import ZERO, extent, strides_of
from fxfuse.ir.sizes import Size, hint, known_factor, symbols_of
from fxfuse.ir.steps import Store

LONGEST_SIDE = 16  # Fact: a larger square doesn't fit in the registers


class Body:
    def __init__(self, values: Values) -> None:
        self.values, self.b = values, values.b

    def steps(self, each: Range) -> Val:
        if isinstance(each.size, int):
            return self.values.size(each.steps)
        size = self.values.size(each.size)
        return self.b.binary("udiv", self.b.binary("add", size, each.block - 1), each.block)

    def enter(self, each: Range, index: Val) -> None:
        b, positions = self.b, self.values.positions
        positions |= dict.fromkeys(symbols_of(each.index), index)
        if each.start:
            last = self.values.size(each.size - each.block)
            start = b.intrinsic("smin", b.binary("mul", index, each.block), last)
            positions |= dict.fromkeys(symbols_of(each.start), start)
        if each.width:
            left = b.binary("sub", self.values.size(each.size), b.binary("mul", index, each.block))
            width = b.binary("udiv", b.intrinsic("smin", left, each.block), each.unit)
            positions |= dict.fromkeys(symbols_of(each.width), width)

    def share(self, grid: Loops, begin: Val, end: Val) -> None:
        """One thread's steps of the flattened grid. Only the start of its innermost loop needs a division."""
        b = self.b
        if not grid.ranges:
            return self.statements(grid.body)
        *outer, inner = grid.ranges
        counter = b.variable(begin)
        with b.while_below(counter, end) as position:
            rest, start = position, position
            for each in grid.ranges[::-1]:
                index = rest if each is grid.ranges[0] else b.binary("urem", rest, self.steps(each))
                rest = b.binary("udiv", rest, self.steps(each))
                if each is inner:
                    start = index
                else:
                    self.enter(each, index)
            count = b.binary("sub", end, position)
            count = b.intrinsic("smin", count, b.binary("sub", self.steps(inner), start)) if outer else count
            with b.loop(start, b.binary("add", start, count)) as index:
                self.enter(inner, index)
                self.inside([inner], grid.body)
            b.store(b.binary("add", position, count), counter)

    def statements(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            with self.b.scope(), contextlib.ExitStack() as loops:
                if isinstance(statement, Loops) and statement.unrolled:
                    (only,) = statement.ranges
                    for index in range(hint(only.steps)):
                        self.enter(only, constant(index))
                        self.statements(statement.body)
                elif isinstance(statement, Loops):
                    for each in statement.ranges:
                        self.enter(each, loops.enter_context(self.b.loop(constant(0), self.steps(each))))
                    self.inside(statement.ranges, statement.body)
                elif isinstance(statement, Strip):
                    self.strip(statement)
                else:
                    self.transpose(statement)

    def inside(self, ranges: Sequence[Range], statements: Iterable[Statement]) -> None:
        with self.within(ranges):
            self.statements(statements)

    @contextlib.contextmanager
    def within(self, loops: Sequence[prefetch.Loop]) -> Iterator[None]:
        outer = self.values.around
        self.values.around = [*outer, *loops]
        yield
        self.values.around = outer

    @contextlib.contextmanager
    def along(self, axis: Expr, start: Val, stop: Val, step: int = 1) -> Iterator[None]:
        with self.b.loop(start, stop, step) as index:
            self.values.positions[axis] = index
            yield

    def whole(self, size: Size, step: int) -> Val:
        """How far whole steps reach."""
        if isinstance(size, int):
            return constant(size - size % step)
        return self.b.binary("and", self.values.size(size), -step)

    # Passes over a row

    def strip(self, strip: Strip) -> None:
        values = self.values
        values.vector_axis, values.lanes = strip.vector_axis, strip.lanes
        loads = [x for x in strip.nest.exprs if x.op == "load"]
        values.runs = Counter(x.attr for x in loads if strip.vector_axis in x.axes)
        for each in strip.nest.passes:
            for x in each.hoisted:
                values[x]  # which computes it here
            for accumulator in each.accumulators:
                folds = accumulator.reduction.attr[0] == "widened"
                lanes = min(strip.lanes, values.instructions.lanes) if folds else strip.lanes
                for variable, first in accumulator.start:
                    values.variables[variable] = self.b.variable(self.b.splat(values[first], lanes)), lanes
            with self.within(each.dim.axes[:-1]), contextlib.ExitStack() as loops:
                for axis in each.dim.axes[:-1]:
                    loops.enter_context(self.along(axis, constant(0), values.size(extent(axis))))
                self.vectors(each, strip)
            for accumulator in each.accumulators:
                with self.b.scope():
                    finished = {variable: values[x] for variable, x in accumulator.finish}
                self.b.known.update({x: finished[variable] for x, variable in accumulator.results.items()})
        if not strip.nest.passes and strip.vector_axis is not ZERO:  # the row is one vector
            length = hint(extent(strip.vector_axis))
            values.positions[strip.vector_axis] = constant(0)
            values.count = length if length != strip.lanes else None
        self.work(strip.nest.rest)
        values.vector_axis, values.count = ZERO, None

    def vectors(self, each: Pass, strip: Strip) -> None:
        """Whole ones, and then the same work once more, in the lanes that are left."""
        b, values, length = self.b, self.values, extent(strip.vector_axis)
        whole = self.whole(length, strip.lanes)
        if whole.text != "0":
            with self.along(strip.vector_axis, constant(0), whole, strip.lanes):
                self.step(each)
        if known_factor(length) % strip.lanes:
            left = b.binary("sub", values.size(length), whole)
            with b.scope() if isinstance(length, int) else b.when(b.binary("icmp ne", left, 0)):
                values.positions[strip.vector_axis] = whole
                values.count = length % strip.lanes if isinstance(length, int) else left
                self.step(each)
                values.count = None

    def step(self, each: Pass) -> None:
        for store in each.read_back:
            self.b.known[store.value] = self.values[store.load]
        self.work(each.body)

    def work(self, statements: Sequence[Work]) -> None:
        stores = [each for each in statements if isinstance(each, Store)]
        woven = {store: group for group in weaves(stores, self.values.vector_axis) for store in group}
        for statement in statements:
            match statement:
                case Store() if statement in woven:
                    if statement is max(woven[statement], key=stores.index):
                        self.values.store_woven(woven[statement])
                case Evaluate(value):
                    self.values[value]
                case Accumulator():
                    self.assign(statement.update)
                case Store():
                    self.values.store(statement.buffer, statement.address, statement.value)

    def assign(self, assignments: Iterable[Assignment]) -> None:
        for variable, x in assignments:
            slot, lanes = self.values.variables[variable]
            self.b.store(self.b.splat(self.values[quick_update(x)], lanes), slot)

    # Transposes

    def transpose(self, copy: Transpose) -> None:
        """In squares that are turned over in registers. The edges go an element at a time."""
        itemsize, length = copy.store.buffer.dtype.itemsize, lambda axis: self.values.size(extent(axis))
        side = min(self.values.instructions.register_bytes // itemsize, LONGEST_SIDE)
        # The tensor in memory is walked along its rows. The scratch buffer is in the cache either way.
        is_loaded = copy.store.buffer in self.values.scratch
        outer, inner = (copy.along, copy.across) if is_loaded else (copy.across, copy.along)
        rows, columns, zero = self.whole(extent(outer), side), self.whole(extent(inner), side), constant(0)
        with self.along(outer, zero, rows, side), self.along(inner, zero, columns, side):
            self.square(copy, side)
        edges = {outer: (rows, length(outer), zero), inner: (zero, rows, columns)}
        for axis, (top, bottom, left) in edges.items():
            if known_factor(extent(axis)) % side:
                with self.along(outer, top, bottom), self.along(inner, left, length(inner)):
                    self.square(copy, 1)

    def square(self, copy: Transpose, side: int) -> None:
        b, store, load = self.b, copy.store, copy.store.value
        source = self.values.place(load.attr, load.args[0])
        target = self.values.place(store.buffer, store.address)

        def lines(buffer: Buffer, first: Val, address: Expr, axis: Expr) -> Sequence[Val]:
            stride = strides_of(address)[axis]
            found = [b.offset(first, source.element, self.values.size(stride * line)) for line in range(side)]
            if side > 1 and self.values.prefetches(buffer):
                for pointer in found:  # the same place in the next row of squares
                    self.values.prefetch(buffer, pointer, stride * side, 1)
            return found

        sources = lines(load.attr, source.pointer, load.args[0], copy.along)
        rows = [b.load(at, source.element, side) for at in sources]
        turned = b.transposed(rows, store.buffer.dtype.itemsize)
        for row, at in zip(turned, lines(store.buffer, target.pointer, store.address, copy.across)):
            b.store(row, at)
