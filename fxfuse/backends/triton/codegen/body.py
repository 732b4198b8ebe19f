"""The Triton statements of one tiled kernel, printed from its loop IR."""

import copy
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from fxfuse.backends.loops.nest import (
    Accumulator,
    Assignment,
    AwaitLoads,
    Evaluate,
    LoopNest,
    Pass,
    Statement,
)
from fxfuse.backends.loops.plan import is_passed_by_value, plan_loops
from fxfuse.backends.triton.codegen.indexing import Argument, Indexing, ragged_dims
from fxfuse.backends.triton.codegen.reductions import combined, masked, scanned
from fxfuse.backends.triton.codegen.values import atom, constant, fill_in, literal, type_text
from fxfuse.backends.triton.primitives import TRITON_PRIMITIVES
from fxfuse.backends.triton.tiling.reductions import PER_THREAD
from fxfuse.backends.triton.tiling.tile import TritonTile
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.dtypes import HALVES, INTEGERS
from fxfuse.ir.expr import INDEX, SCANS, TRUE, Expr, is_scan, walk
from fxfuse.ir.index import bounds, guards, presence, strides_of
from fxfuse.ir.launches import Dim, Scalar
from fxfuse.ir.reductions import segment_length
from fxfuse.ir.sizes import at_most
from fxfuse.ir.steps import Store
from fxfuse.ir.text import indented

LONGEST_INLINE = 60  # characters of an expression that is written inside its user


@dataclass(frozen=True)
class Body:
    lines: tuple[str, ...]  # they use `pid` and the arguments
    arguments: Mapping[str, Argument]
    index_dtype: torch.dtype
    bytes_moved: int


def loops_of(tiled: TritonTile, overwriting: Collection[Value]) -> LoopNest:
    return plan_loops(tiled, overwriting, ragged_dims(tiled), crowded=tiled.elements_per_thread > PER_THREAD)


def write_body(tiled: TritonTile, overwriting: Collection[Value], narrow: bool, fast: bool) -> Body:
    """`overwriting` are the buffers whose memory the kernel also reads, under another name."""
    nest, indexing = loops_of(tiled, overwriting), Indexing(tiled, narrow)
    prologue = indexing.prologue()
    lines = _Writer(nest, indexing, overwriting, fast).write()
    if tiled.ragged_end:
        (dim,), indexing.ragged = tiled.dims, []
        unmasked = _Writer(nest, indexing, overwriting, fast).write()
        test = f"if pid < {indexing.length(dim)} // {indexing.block(dim)}:"
        test += "  # a mask would keep accesses narrow"
        lines = [test, *indented(unmasked), "else:", *indented(lines)]
    return Body((*prologue, *lines), indexing.arguments, indexing.dtype, nest.bytes_moved)


@dataclass(frozen=True)
class _Text:
    text: str
    dims: frozenset[Dim] = frozenset()  # those of the tile that it varies along


class _Writer:
    def __init__(
        self, nest: LoopNest, indexing: Indexing, overwriting: Collection[Value], fast: bool
    ) -> None:
        self.nest, self.indexing, self.overwriting, self.fast = nest, indexing, overwriting, fast
        self.tiled, self.kernel = indexing.tiled, indexing.tiled.kernel
        self.lines: list[str] = []
        self.spanned = indexing.spanned  # the dimensions that a value may have at this point
        self.eviction: str | None = None  # the cache policy of loads at this point
        self.in_line: Expr | None = None  # the address that is `aligned + lane` at this point
        self.known: dict[Expr, _Text] = {}
        self.counts = Counter(f"{each.reduction.attr[0]}_" for each in nest.accumulators)  # of names, by stem
        self.uses = Counter([*nest.roots, *(arg for x in nest.exprs for arg in x.args)])

    def write(self) -> list[str]:
        for each in self.nest.passes:
            self.write_pass(each)
        self.spanned = [dim for dim in self.spanned if dim is not self.tiled.loop]
        self.known = {x: text for x, text in self.known.items() if self.tiled.loop not in text.dims}
        self.write_statements(self.nest.rest)
        return self.lines

    def barrier(self, reason: str) -> None:
        self.lines.append(f"tl.debug_barrier()  # {reason}")

    def named(self, text: str, stem: str = "t") -> str:
        if text.isidentifier():
            return text
        name = f"{stem}{self.counts[stem]}"
        self.counts[stem] += 1
        self.lines.append(f"{name} = {text}")
        return name

    def keep(self, x: Expr, found: _Text, stem: str = "t") -> _Text:
        """Compute it here, under a name."""
        self.known[x] = _Text(self.named(found.text, stem), found.dims)
        return self.known[x]

    def write_pass(self, each: Pass) -> None:
        for x in each.hoisted:
            self.keep(x, self.value(x))
        if each.read_back:
            self.barrier("the next pass loads what the last one stored")
        body, inside = self.loop_body(each)
        for variable, first in (pair for accumulator in each.accumulators for pair in accumulator.start):
            self.known[variable] = inside[variable]  # it has the shape that the body gives it
            shape = self.indexing.shape(inside[variable].dims)
            self.lines.append(f"{variable.attr} = {constant(first.attr, first.dtype, shape)}")
        length, block = self.indexing.length(each.dim), self.indexing.block(each.dim)
        if self.kernel.has_segments:  # the loop may stop where the longest does
            longest = dict.fromkeys(self.longest(segment_length(one.reduction)) for one in each.accumulators)
            length = self.named(functools.reduce("tl.maximum({}, {})".format, longest), "longest")
        self.lines += [f"for start in range(0, {length}, {block}):", *indented(body)]
        if self.tiled.is_peeled:
            self.lines += self.loop_body(each, ends=True)[0]
        for accumulator in each.accumulators:
            self.assign(accumulator.finish)
            self.known |= {x: self.known[variable] for x, variable in accumulator.results.items()}

    def longest(self, length: Expr) -> str:
        """Of the tile's segments."""
        found, mask = self.tensor(length), self.mask(length.axes, [])
        text = f"tl.where({mask.text}, {found.text}, 0)" if mask else found.text
        return f"tl.max({text})" if found.dims else text

    def loop_body(self, each: Pass, ends: bool = False) -> tuple[list[str], dict[Expr, _Text]]:
        """Its lines, and the values in its scope. With `ends`, for those of a peeled row."""
        inner = copy.copy(self)
        inner.lines, inner.known = self.indexing.define(each.dim, "start"), dict(self.known)
        if self.tiled.is_peeled:
            inner.lines = self.indexing.define_peeled(each.dim, ends)
            inner.in_line = None if ends else self.tiled.misaligned
        if len(self.nest.passes) > 1:  # keep the row in the cache until its last pass
            inner.eviction = "evict_first" if each is self.nest.passes[-1] else "evict_last"
        for store in each.read_back:
            inner.keep(store.value, inner.load(store.buffer, store.address), "x")
        for scan in (one for one in each.accumulators if is_scan(one.reduction)):  # stores use it first
            ((carry, _),), rows = scan.start, (dim for dim in self.spanned if dim is not each.dim)
            inner.known[carry] = _Text(carry.attr, frozenset(rows))
        inner.write_statements(each.body)
        return inner.lines, inner.known

    def write_statements(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            match statement:
                case Evaluate(value):
                    self.value(value)
                case Accumulator(reduction) if is_scan(reduction):
                    self.assign(statement.update)
                case Accumulator():
                    self.update(statement)
                case AwaitLoads(stores) if not all(map(self.follows_its_loads, stores)):
                    self.barrier("another thread may still be loading what this one overwrites")
                case Store():
                    self.write_store(statement)

    def update(self, accumulator: Accumulator) -> None:
        operand, mask = self.operand(accumulator.reduction)
        mask_dims = mask.dims if mask else frozenset()
        dims = operand.dims | self.reduced_dims(accumulator.reduction) | mask_dims
        for variable, _ in accumulator.start:
            self.known[variable] = _Text(variable.attr, mask_dims if variable is accumulator.count else dims)
        self.assign(accumulator.update)

    def assign(self, assignments: Iterable[Assignment]) -> None:
        for variable, value in assignments:
            found = self.compute(value)
            if found.text != variable.attr:
                self.lines.append(f"{variable.attr} = {found.text}")
            self.known[variable] = _Text(variable.attr, found.dims)

    def follows_its_loads(self, store: Store) -> bool:
        """Whether each element that it overwrites is sure to have been loaded, with no barrier.

        Triton may give a load and a store of one element to different warps. Only the flow of a value from
        the one to the other orders them. A load that no store needs is dropped.
        """
        if not self.tiled.loads_once:
            return False
        overwritten = [
            load
            for load in self.kernel.loads
            if load.args[0] is store.address and load.dtype.itemsize == store.buffer.dtype.itemsize
            if store.buffer.storage in self.overwriting or load.attr.storage is store.buffer.storage
        ]
        return len(self.kernel.stores) == 1 or _needed_loads(store.value).issuperset(overwritten)

    def write_store(self, store: Store) -> None:
        value = self.tensor(store.value)
        place, mask = self.access(store.buffer, store.address)
        rank = len(self.indexing.spanned)
        is_scalar = all(len(self.reduced_dims(x)) in (0, rank) for x in store.value.reductions)
        if not value.dims <= place.dims or not (place.dims or is_scalar):
            place = _Text(f"{place.text} + tl.zeros({self.indexing.shape(self.spanned)}, tl.int32)")
            mask = self.mask((dim.axes[0] for dim in self.spanned), guards(store.address))
        self.lines.append(f"tl.store({place.text}, {value.text}{f', {mask.text}' if mask else ''})")

    def access(self, buffer: Buffer, address: Expr) -> tuple[_Text, _Text | None]:
        pointer, start = self.indexing.pointer(buffer)
        offset = self.affine(address, -start)
        if address is self.in_line:  # the same value, in a form that shows Triton its alignment
            offset = _Text(self.indexing.sum([("aligned", 1), ("lane", 1)], -start), offset.dims)
        text = pointer if offset.text == "0" else f"{pointer} + {atom(offset.text)}"
        return _Text(text, offset.dims), self.mask(address.axes, guards(address))

    def load(self, buffer: Buffer, address: Expr) -> _Text:
        place, mask = self.access(buffer, address)
        spanned, fastest = self.spanned, self.tiled.dims[-1:]
        along = any(strides_of(address).get(dim.axes[-1]) == 1 and dim in place.dims for dim in fastest)
        if along and len(place.dims) < len(spanned):
            # Else Triton gives this load a layout of its own, and moves the whole tile to and from it.
            place = self.broadcast(place, spanned)
        options = [mask.text] if mask else []
        if self.eviction:
            options.append(f'eviction_policy="{self.eviction}"')
        return _Text(f"tl.load({', '.join([place.text, *options])})", place.dims)

    def broadcast(self, value: _Text, along: Iterable[Dim]) -> _Text:
        dims = value.dims.union(along)
        return _Text(f"tl.broadcast_to({value.text}, {self.indexing.shape(dims)})", dims)

    def mask(self, axes: Iterable[Expr], conditions: Iterable[Expr]) -> _Text | None:
        parts = [_Text(name, frozenset([dim])) for dim, name in self.indexing.masks(axes).items()]
        for condition in dict.fromkeys(each for each in conditions if each is not TRUE):
            parts.append(self.keep(condition, self.tensor(condition), "ok"))
        return _Text(" & ".join(part.text for part in parts), _dims(parts)) if parts else None

    def affine(self, x: Expr, shift: int = 0) -> _Text:
        computed = [(self.value(term), stride) for term, stride in strides_of(x).items() if term.op != "axis"]
        terms = [(term.text, stride) for term, stride in computed] + self.indexing.terms(strides_of(x))
        dims = {dim for dim in self.indexing.spanned if any(each in x.args for each in dim.axes)}
        return _Text(self.indexing.sum(terms, x.attr[0] + shift), _dims(term for term, _ in computed) | dims)

    def tensor(self, x: Expr) -> _Text:
        """Never a bare number."""
        return _Text(constant(x.attr, x.dtype)) if x.op == "const" else self.value(x)

    def value(self, root: Expr) -> _Text:
        for x in walk([root], self.known.__contains__):
            is_address = x.op == "axis" or (x.op == "affine" and x is not root)
            if not is_address:
                found = self.known[x] = self.compute(x)
                shared = self.uses[x] > 1 or x.op in ("load", "reduce", "within")
                if (shared or len(found.text) > LONGEST_INLINE) and x.op != "const":
                    stem = "x" if x.op == "load" else f"{x.attr[0]}_" if x.op == "reduce" else "t"
                    self.keep(x, found, stem)
        return self.known[root]

    def compute(self, x: Expr) -> _Text:
        match x.op:
            case "const":
                return _Text(literal(x.attr, x.dtype) or constant(x.attr, x.dtype))
            case "host":
                return self.by_value(x.attr, x.dtype)
            case "load" if is_passed_by_value(x.attr, self.kernel):
                return self.by_value((x.attr, x.args[0].attr[0]), x.dtype)
            case "load":
                return self.load(x.attr, x.args[0])
            case "affine" if x.args:
                return self.affine(x)
            case "affine":
                return _Text(f"tl.full([], {self.affine(x).text}, {type_text(self.indexing.dtype)})")
            case "reduce" if is_scan(x):  # the lanes that are masked come last
                return self.across(x, self.tensor(x.args[0]))
            case "reduce":
                operand, mask = self.operand(x)
                text = masked(x.attr[0], x.dtype, operand.text, mask.text if mask else None)
                return self.across(x, _Text(text, _dims([operand, mask or operand])))
            case "lanes":
                return self.across(x, self.value(x.args[0]))
            case "counted":
                return self.mask(x.attr, x.args) or self.tensor(TRUE)
            case "broadcast":
                value, like = map(self.value, x.args)
                return _Text(f"{value.text} + tl.zeros_like({like.text})", _dims([value, like]))
            case "assert":
                return self.check(x)
            case op if op in TRITON_PRIMITIVES:
                return self.primitive(x)
        first = self.tensor(x.args[0])
        return _Text(self.unary(x, first.text), first.dims)

    def unary(self, x: Expr, text: str) -> str:
        index, size = self.indexing.dtype, self.indexing.size
        source, dtype = (index if each == INDEX else each for each in (x.args[0].dtype, x.dtype))
        match x.op:
            case "cast" if x.args[0].dtype == INDEX and dtype in INTEGERS and x.axes:
                return f"opaque({text})" + f".to({type_text(dtype)})" * (source != dtype)
            case "cast" | "within" | "after":
                return text if source == dtype else f"{atom(text)}.to({type_text(dtype)})"
            case "bitcast":
                return f"{atom(text)}.to({type_text(dtype)}, bitcast=True)"
            case "quot":
                return f"{atom(text)} // {size(x.attr[1])}"
            case "rem":
                dividend = atom(text) if self.indexing.is_unbroken(x.args[0]) else f"opaque({text})"
                return f"{dividend} % {size(x.attr[0])}"
        assert x.op == "inside"
        low, high = bounds(x.args[0]) if x.args[0].op == "affine" and not self.tiled.tabled else (-1, x.attr)
        if at_most(0, low) or at_most(high + 1, x.attr):
            return f"{atom(text)} < {size(x.attr)}" if at_most(0, low) else f"{atom(text)} >= 0"
        text = self.named(text)
        return f"({text} >= 0) & ({text} < {size(x.attr)})"

    def by_value(self, source: str | tuple[Buffer, int], dtype: torch.dtype) -> _Text:
        passed = torch.float32 if dtype in HALVES else dtype if dtype.itemsize >= 4 else torch.int32
        name = self.indexing.parameter(Scalar(source, passed), "number{}")
        if passed == dtype:
            return _Text(name)
        return _Text(f"{name} != 0" if dtype == torch.bool else f"{name}.to({type_text(dtype)})")

    def primitive(self, x: Expr) -> _Text:
        primitive, dtype = TRITON_PRIMITIVES[x.op], x.args[-1].dtype
        template = primitive.template(self.indexing.dtype if dtype == INDEX else dtype, self.fast)
        values = x.args[x.op == "where" :]
        bare = any(arg.op != "const" for arg in values)
        operands = [self.value(arg) if bare and arg in values else self.tensor(arg) for arg in x.args]
        return _Text(fill_in(template, [operand.text for operand in operands]), _dims(operands))

    def check(self, x: Expr) -> _Text:
        condition = self.tensor(x.args[0])
        name = self.named(condition.text, "ok")
        mask = self.mask(x.axes, presence(x))
        self.lines.append(f"tl.device_assert({name}{f' | ~{atom(mask.text)}' if mask else ''}, {x.attr!r})")
        return _Text(name, condition.dims)

    def operand(self, x: Expr) -> tuple[_Text, _Text | None]:
        """What a reduction combines, and the lanes that count."""
        return self.tensor(x.args[0]), self.mask(x.attr[1], [x.args[1]])

    def reduced_dims(self, x: Expr) -> frozenset[Dim]:
        return frozenset(dim for dim in self.indexing.spanned if dim.axes[0] in x.attr[1])

    def across(self, x: Expr, operand: _Text) -> _Text:
        reduced, spanned = self.reduced_dims(x), self.indexing.spanned
        text = operand.text if reduced <= operand.dims else self.broadcast(operand, reduced).text
        axes = sorted(map(spanned.index, reduced))
        if x.attr[0] in SCANS:
            return _Text(scanned(x.attr[0], text, *axes) if axes else text, operand.dims | reduced)
        return _Text(combined(x.attr[0], x.dtype, text, axes, len(spanned)), operand.dims - reduced)


def _needed_loads(value: Expr) -> frozenset[Expr]:
    """Those that Triton can't simplify away. It may fold integer arithmetic and a choice, but not floats'."""
    needed: dict[Expr, frozenset[Expr]] = {}
    for x in walk([value]):
        operands = [needed[arg] for arg in x.args]
        if x.op == "load":
            needed[x] = frozenset([x])
        elif x.op == "where":
            needed[x] = operands[1] if x.args[1] is x.args[2] else operands[0] | (operands[1] & operands[2])
        elif x.op == "cast" or all(arg.dtype.is_floating_point for arg in x.args):
            needed[x] = frozenset().union(*operands)
        else:
            needed[x] = frozenset()
    return needed[value]


def _dims(texts: Iterable[_Text]) -> frozenset[Dim]:
    return frozenset().union(*(text.dims for text in texts))
