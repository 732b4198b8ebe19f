"""Expressions as LLVM values. One that varies along the vector axis is a vector, and any other a scalar."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fxfuse.backends.llvm import functions, prefetch
from fxfuse.backends.llvm.codegen.accesses import Accesses, Place
from fxfuse.backends.llvm.codegen.builder import SCALAR, Builder, Val, constant, integers
from fxfuse.backends.llvm.codegen.parameters import Parameters
from fxfuse.backends.llvm.codegen.primitives import Arithmetic, literal, memory_type, register_type
from fxfuse.backends.llvm.cpu import AVX512, InstructionSet, lane_stride, stretch
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.expr import EXACT, INDEX, SCANS, TRUE, Expr, walk, where
from fxfuse.ir.index import ZERO, guards, presence, strides_of
from fxfuse.ir.reductions import combine, identity
from fxfuse.ir.sizes import Size, Symbol, hint
from fxfuse.ir.steps import Store

_PASS_NANS_ON = {
    *("const", "cast", "reduce", "after", "where", "neg", "abs", "copysign", "maximum", "minimum"),
    *("add", "sub", "mul", "fma", "div", "rough_div", "reciprocal", "sqrt", "rsqrt"),
}
_PASS_NANS_ON_INLINE = {"exp", "rough_exp", "exp2", "log", "tanh", "erf"}  # which only float32 is


class Values:
    def __init__(
        self,
        b: Builder,
        parameters: Parameters,
        instructions: InstructionSet,
        scratch: Mapping[Buffer, int],
        narrow: bool,
        least_prefetched: float = prefetch.LEAST_BYTES,
    ) -> None:
        self.b, self.parameters, self.instructions = b, parameters, instructions
        self.arithmetic, self.accesses = Arithmetic(b, instructions), Accesses(b, instructions)
        self.scratch = {each: b.allocate(f"[{n} x {memory_type(each.dtype)}]") for each, n in scratch.items()}
        self.vector_index = "i32" if narrow else "i64"  # a scalar index is always an i64
        self.least_prefetched = least_prefetched  # bytes of a tensor
        self.messages: list[str] = []  # of the asserts. The status is a position in this, counted from 1
        self.positions: dict[Expr | Symbol, Val] = {}  # of each open loop: for a vector, of its first lane
        self.variables: dict[Expr, tuple[Val, int]] = {}  # their slots and lanes
        self.around: list[prefetch.Loop] = []  # the loops around those along a row, the outermost first
        self.runs: Counter[Buffer] = Counter()  # that those loops load of each buffer
        self.vector_axis, self.lanes = ZERO, 1
        self.count: int | Val | None = None  # the lanes in use, unless all are

    def size(self, size: Size) -> Val:
        if isinstance(size, int):
            return constant(size)
        total = constant(0)
        for symbols, scale in size.terms:
            factors = [self.positions.get(each) or self.parameters.size(each) for each in symbols]
            term = functools.reduce(functools.partial(self.b.binary, "mul"), factors, constant(scale))
            total = self.b.binary("add", total, term)
        return total

    def __getitem__(self, root: Expr) -> Val:
        known = self.b.known
        for x in walk([root], known.__contains__):
            # Few addresses are needed for every lane, so an index waits until it is asked for.
            if x not in known and (x.dtype != INDEX or x is root):
                known[x] = self.compute(x)
        return known[root]

    def compute(self, x: Expr) -> Val:
        b, arithmetic = self.b, self.arithmetic
        if x.dtype == INDEX and x.op in ("axis", "affine", "within", "quot", "rem"):
            return self.index(x)
        match x.op:
            case "const":
                return constant(x.attr) if x.dtype == INDEX else literal(x.attr, x.dtype)
            case "host":
                passed = torch.float64 if x.dtype.is_floating_point else torch.int64
                return arithmetic.cast(self.parameters.number(x.attr, passed), passed, x.dtype)
            case "load":
                return arithmetic.from_memory(self.load(x.attr, x.args[0]), x.dtype)
            case "variable":
                slot, lanes = self.variables[x]
                return b.load(slot, register_type(x.dtype), lanes)
            case "reduce":  # over a row that is one vector
                counted = Expr("counted", x.args[1:], torch.bool)
                return self[
                    Expr("lanes", (where(counted, x.args[0], identity(x.attr[0], x.dtype)),), x.dtype, x.attr)
                ]
            case "assert":
                return self.check(x)
            case "fallback":
                return self.fallback(x)
            case "ldexp" if not self.can_scale(x):
                return self[functions.ldexp(*x.args)]
            case "bounded":
                return self[x.args[0] if self.can_scale(x) else functions.clamped(x.args[0], *x.attr)]
            case "cast" if x.attr == EXACT and x.dtype == torch.bfloat16:  # which is held as a float32
                return self[x.args[0]]
            case "cast" | "add" | "sub" | "mul" if x.dtype == torch.bfloat16:
                operands = [self[arg] for arg in x.args]
                wide = operands[0] if x.op == "cast" else arithmetic.on_floats(x.op, operands)
                return arithmetic.to_bfloat16(wide, any_nan=not all(map(self.has_plain_nans, x.args)))
            case op if x.args and (op, x.dtype) in functions.INLINE:
                return self[functions.INLINE[op, x.dtype](*x.args)]
        operands = self.same_width([self[arg] for arg in x.args], x.args)
        source = torch.int64 if x.args[-1].dtype == INDEX else x.args[-1].dtype
        match x.op:
            case "cast":
                return arithmetic.cast(operands[0], source, x.dtype)
            case "bitcast":
                return arithmetic.reinterpret(operands[0], source, x.dtype)
            case "after":
                return operands[0]
            case "inside":
                return b.binary("icmp ult", operands[0], b.resize(self.size(x.attr), operands[0].element))
            case "counted":
                return arithmetic.all([*self.conditions(x.args), *self.tail()]) or operands[0]
            case "lanes" if x.attr[0] in SCANS:
                return self.scanned(SCANS[x.attr[0]], x.dtype, b.splat(operands[0], self.lanes))
            case "lanes":
                return arithmetic.across_lanes(x.attr[0], x.dtype, b.splat(operands[0], self.lanes))
            case "folded":
                return self.folded(b.splat(operands[0], self.lanes))
            case "ldexp":
                return arithmetic.scaled(*operands)
        return arithmetic.apply(x.op, source, operands)

    def folded(self, x: Val) -> Val:
        """Its registers, added pairwise."""
        while x.lanes > self.instructions.lanes:
            half = x.lanes // 2
            x = self.b.binary("fadd", self.b.take(x, 0, half), self.b.take(x, half, half))
        return x

    def can_scale(self, x: Expr) -> bool:
        """Whether one instruction does `ldexp`. It gives 0 or infinity for an infinite n, even from NaN."""
        return self.instructions == AVX512 and bool(self[x.args[0]].lanes)

    def has_plain_nans(self, root: Expr) -> bool:
        """Whether its NaNs have no low bits. Arithmetic passes on an operand's NaN, or makes a plain one."""
        is_plain = lambda x: x.dtype == torch.bfloat16 or not x.dtype.is_floating_point
        passes_on = {torch.float32: _PASS_NANS_ON | _PASS_NANS_ON_INLINE, torch.float64: _PASS_NANS_ON}
        return all(x.op in passes_on.get(x.dtype, ()) for x in walk([root], is_plain))

    def same_width(self, values: list[Val], exprs: Iterable[Expr]) -> list[Val]:
        """A scalar index beside a vector takes its type."""
        if not any(value.lanes for value in values):
            return values
        return [self.b.resize(v, self.vector_index) if x.dtype == INDEX else v for v, x in zip(values, exprs)]

    def scanned(self, kind: str, dtype: torch.dtype, terms: Val) -> Val:
        """One lane after another, which gives eager's bits."""
        b, results, total = self.b, terms, self.b.lane(terms, 0)
        operands = [Expr("variable", (), dtype, name) for name in ("total", "term")]
        for lane in range(1, terms.lanes):
            with b.scope():
                b.known.update(zip(operands, (total, b.lane(terms, lane))))
                total = self[combine(kind, *operands)]
            results = b.emit(f"insertelement {results}, {total}, i32 {lane}", terms.element, terms.lanes)
        return results

    # Indices

    def first_lane(self, x: Expr) -> Val:
        """Of an index that steps evenly from lane to lane, is stretched, or stands still."""
        if x.op == "axis":
            return self.positions[x]
        if x.op == "affine":
            return self.sum(x, self.first_lane)
        if x.op == "quot" and self.vector_axis in x.axes:
            return self.b.binary("udiv", self.first_lane(x.args[0]), x.attr[-1])
        return self.first_lane(x.args[0]) if self.vector_axis in x.axes else self[x]

    def index(self, x: Expr) -> Val:
        b, varies = self.b, self.vector_axis in x.axes
        element = self.vector_index if varies else "i64"
        if x.op in ("axis", "affine") and (stride := lane_stride(x, self.vector_axis)) is not None:
            first = self.first_lane(x)
            steps = integers((lane * stride for lane in range(self.lanes)), element)
            return b.binary("add", b.resize(b.opaque(first), element), steps) if varies else first
        if x.op == "affine":
            return self.sum(x, lambda term: b.resize(self[term], element), element)
        operand = b.resize(self[x.args[0]], element)
        if x.op == "within":
            return operand
        divisor = x.attr[-1]
        safe = constant(divisor) if isinstance(divisor, int) else b.intrinsic("smax", self.size(divisor), 1)
        return b.binary("udiv" if x.op == "quot" else "urem", operand, b.resize(safe, element))

    def sum(self, x: Expr, term_value: Callable[[Expr], Val], element: str = "i64") -> Val:
        """An affine index. What changes least is added first, so that LLVM can hoist it."""
        b = self.b
        total = b.resize(self.size(x.attr[0]), element)
        for term, stride in sorted(strides_of(x).items(), key=lambda pair: self.vector_axis in pair[0].axes):
            total = b.binary(
                "add", total, b.binary("mul", term_value(term), b.resize(self.size(stride), element))
            )
        return total

    # Memory

    def tail(self) -> list[Val]:
        """The mask of the lanes in use, unless all are."""
        if self.count is None:
            return []
        count = self.b.opaque(constant(self.count)) if isinstance(self.count, int) else self.count
        return [self.b.binary("icmp ult", integers(range(self.lanes)), self.b.resize(count, "i32"))]

    def conditions(self, exprs: Iterable[Expr]) -> list[Val]:
        return [self[each] for each in dict.fromkeys(exprs) if each is not TRUE]

    def pointer(self, buffer: Buffer, index: Val) -> Val:
        element = memory_type(buffer.dtype)
        if buffer in self.scratch:
            return self.b.offset(self.scratch[buffer], element, index)
        return self.b.offset(self.parameters.pointer(buffer), element, index)

    def place(self, buffer: Buffer, address: Expr, is_vector: bool = False) -> Place:
        address = self.parameters.relative(buffer, address)
        stride, conditions = lane_stride(address, self.vector_axis), self.conditions(guards(address))
        pointer = self.pointer(buffer, self[address] if stride is None else self.first_lane(address))
        lanes = self.lanes if is_vector or self.vector_axis in address.axes else SCALAR
        masks = [each for each in conditions if each.lanes]
        count = self.count if isinstance(self.count, int) and not masks else None
        condition = self.arithmetic.all([each for each in conditions if not each.lanes])
        mask = self.arithmetic.all(masks + self.tail()) if lanes else None
        return Place(pointer, memory_type(buffer.dtype), lanes, stride, condition, mask, count)

    def load(self, buffer: Buffer, address: Expr) -> Val:
        place = self.place(buffer, address)
        self.stream(buffer, address, place)
        if (found := stretch(address, self.vector_axis)) and self.lanes % found.factor == 0:
            first = self.pointer(buffer, self.first_lane(self.parameters.relative(buffer, address)))
            return self.accesses.load_and_repeat(replace(place, pointer=first, stride=1), found)
        moving = {
            term: stride for term, stride in strides_of(address).items() if self.vector_axis in term.axes
        }
        may_run_on = all(term.op in ("rem", "within") and stride == 1 for term, stride in moving.items())
        if place.stride is None and may_run_on and self.count is None:
            return self.accesses.load_if_consecutive(place, self[self.parameters.relative(buffer, address)])
        return self.accesses.load(place)

    def store(self, buffer: Buffer, address: Expr, x: Expr) -> None:
        value = self.arithmetic.to_memory(self[x], buffer.dtype)
        place = self.place(buffer, address, is_vector=bool(value.lanes))
        self.stream(buffer, address, place)
        self.accesses.store(value, place)

    def store_woven(self, stores: Sequence[Store]) -> None:
        buffer, address = stores[0].buffer, stores[0].address
        values = [self.arithmetic.to_memory(self[store.value], buffer.dtype) for store in stores]
        self.accesses.store_woven(values, self.place(buffer, address))

    def prefetches(self, buffer: Buffer) -> bool:
        return buffer not in self.scratch and buffer.nbytes >= self.least_prefetched

    def stream(self, buffer: Buffer, address: Expr, place: Place) -> None:
        if place.stride == 1 and self.prefetches(buffer):
            lanes = self.count if isinstance(self.count, int) else place.lanes
            ahead = prefetch.distance(buffer, address, self.vector_axis, self.around, self.runs[buffer] or 1)
            self.prefetch(buffer, place.pointer, ahead, lanes)

    def prefetch(self, buffer: Buffer, pointer: Val, ahead: Size, elements: int) -> None:
        """It is only a hint, so it may reach past a tensor's end."""
        b, element = self.b, memory_type(buffer.dtype)
        # Rows that lie far apart would crowd a few sets of the L1 cache, so they wait in the L2.
        is_near = abs(hint(ahead)) * buffer.dtype.itemsize <= prefetch.NEAR
        for_reading, level, of_data = (constant(flag, "i32") for flag in (0, 3 if is_near else 2, 1))
        for line in range(0, elements if ahead else 0, prefetch.LINE // buffer.dtype.itemsize):
            target = b.offset(pointer, element, self.size(ahead + line))
            b.call("llvm.prefetch.p0", [target, for_reading, level, of_data])

    # Branches

    def check(self, x: Expr) -> Val:
        """A failure is noted and the kernel goes on, as all that needs the condition is guarded by it."""
        b, holds = self.b, self[x.args[0]]
        real = self.conditions(presence(x))
        fails = self.arithmetic.all([b.binary("xor", holds, 1), *real, *(self.tail() if holds.lanes else [])])
        if x.attr not in self.messages:
            self.messages.append(x.attr)
        assert fails
        with b.when(b.any(fails), rarely=True):
            b.effect(f"atomicrmw max ptr %status, i32 {self.messages.index(x.attr) + 1} monotonic", "i32")
        return holds

    def fallback(self, x: Expr) -> Val:
        b, (is_rare, usual, operand) = self.b, (self[arg] for arg in x.args)
        result = b.variable(usual)
        with b.when(b.any(is_rare), rarely=True):
            b.store(b.select(is_rare, self.arithmetic.on_floats(x.attr, [operand]), usual), result)
        return b.load(result, usual.element, usual.lanes)
