"""The Triton statements of one tiled kernel."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fxfuse.backends.triton.codegen.accumulators import Accumulator, combined, masked
from fxfuse.backends.triton.codegen.indexing import Argument, Indexing
from fxfuse.backends.triton.codegen.values import atom, constant, fill_in, literal, type_text
from fxfuse.backends.triton.primitives import TRITON_PRIMITIVES
from fxfuse.backends.triton.tiling.tile import WARP, TritonTile
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.dtypes import HALVES, INTEGERS
from fxfuse.ir.expr import INDEX, TRUE, Expr, reduce, walk
from fxfuse.ir.index import bounds, guards, is_strided, strides_of
from fxfuse.ir.launches import Dim, Scalar
from fxfuse.ir.reductions import CENTRE
from fxfuse.ir.sizes import at_most
from fxfuse.ir.steps import Kernel, Store, volume
from fxfuse.ir.text import indented

LONGEST_INLINE = 60  # characters of an expression that is written inside its user


@dataclass(frozen=True)
class Body:
    lines: tuple[str, ...]  # they use `pid` and the arguments
    arguments: Mapping[str, Argument]
    index_dtype: torch.dtype
    bytes_moved: int


def write_body(tiled: TritonTile, overwriting: Collection[Value], narrow: bool, fast: bool) -> Body:
    """`overwriting` are the buffers whose memory the kernel also reads, under another name."""
    indexing = Indexing(tiled, narrow)
    prologue = indexing.prologue()
    writer = _Writer(indexing, overwriting, fast)
    lines = writer.write()
    if tiled.ragged_end:
        (dim,), indexing.is_inside = tiled.dims, True
        unmasked = _Writer(indexing, overwriting, fast).write()
        test = (
            f"if pid < {indexing.length(dim)} // {indexing.block(dim)}:  # a mask would keep accesses narrow"
        )
        lines = [test, *indented(unmasked), "else:", *indented(lines)]
    return Body((*prologue, *lines), indexing.arguments, indexing.dtype, writer.bytes_moved())


@dataclass(frozen=True)
class _Text:
    text: str
    dims: frozenset[Dim] = frozenset()  # those of the tile that it varies along


class _Writer:
    def __init__(self, indexing: Indexing, overwriting: Collection[Value], fast: bool) -> None:
        self.indexing, self.overwriting, self.fast = indexing, overwriting, fast
        self.tiled = tiled = indexing.tiled
        self.kernel = tiled.kernel
        self.lines: list[str] = []
        self.spanned = self.indexing.spanned  # the dimensions that a value may have at this point
        self.indent = ""
        self.known: dict[Expr, _Text] = {}
        self.counts: Counter[str] = Counter()
        self.nodes = walk(self.kernel.roots)
        self.uses = Counter([*self.kernel.roots, *(arg for x in self.nodes for arg in x.args)])
        self.loop_axes = frozenset(tiled.loop.axes if tiled.loop else ())
        self.pass_number, self.last_pass = -1, 0  # the first is -1 outside any loop
        self.touched: Counter[tuple[int, Buffer, bool]] = Counter()

    def write(self) -> list[str]:
        stores = self.kernel.stores
        if self.tiled.loop:
            self.write_loops(self.tiled.loop)
            self.spanned = [dim for dim in self.spanned if dim is not self.tiled.loop]
            self.known = {x: text for x, text in self.known.items() if self.tiled.loop not in text.dims}
        self.write_stores([store for store in stores if not store.axes & self.loop_axes])
        return self.lines

    def bytes_moved(self) -> int:
        """Windows overlap, but one pass fetches no more than the whole buffer."""
        return sum(min(nbytes, buffer.nbytes) for (_, buffer, _), nbytes in self.touched.items())

    def emit(self, *lines: str) -> None:
        self.lines += [self.indent + line for line in lines]

    def named(self, text: str, stem: str = "t") -> str:
        if text.isidentifier():
            return text
        name = self.fresh(stem)
        self.emit(f"{name} = {text}")
        return name

    def fresh(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}{self.counts[stem] - 1}"

    def is_looped(self, x: Expr) -> bool:
        return x.op == "reduce" and bool(x.attr[1] & self.loop_axes)

    def write_loops(self, dim: Dim) -> None:
        """One pass for the reductions that wait for no other, one for those that wait for them, and on."""
        waits: dict[Expr, int] = {}
        for x in self.nodes:
            waits[x] = max((waits[arg] for arg in x.args), default=0) + self.is_looped(x)
        stores = [store for store in self.kernel.stores if store.axes & self.loop_axes]
        earliest = [max(waits[store.value], waits[store.address]) for store in stores]
        self.last_pass = last = max(earliest + [waits[x] - 1 for x in self.kernel.reductions])
        stored: dict[Expr, Store] = {}  # values that take fewer loads to read back than to compute again
        for number in range(last + 1):
            due = [s for s, at in zip(stores, earliest) if number == (last if self.is_in_place(s) else at)]
            reductions = [x for x in self.nodes if self.is_looped(x) and waits[x] == number + 1]
            self.write_loop(dim, number, reductions, due, stored)
            for store in due:
                streams = [load for load in store.value.loads if load.axes == self.kernel.axes]
                stored |= {store.value: store} if len(streams) > 1 and is_strided(store.address) else {}

    def hoist(self, needed: list[Expr]) -> None:
        """Compute before the loop what doesn't change in it."""
        for x in (arg for user in needed if user.axes & self.loop_axes for arg in user.args):
            if not x.axes & self.loop_axes and x.op != "const" and x.dtype != INDEX:
                self.known[x] = _Text(self.named(self.value(x).text), self.value(x).dims)

    def write_loop(
        self, dim: Dim, number: int, reductions: list[Expr], stores: list[Store], stored: dict[Expr, Store]
    ) -> None:
        roots = [arg for x in reductions for arg in x.args] + Kernel(tuple(stores)).roots
        needed = walk(roots, lambda x: x in self.known or x in stored)
        self.hoist(needed)
        reread = [
            stored[x] for x in dict.fromkeys([*roots, *(a for x in needed for a in x.args)]) if x in stored
        ]
        if reread:
            self.emit("tl.debug_barrier()  # the next pass loads what the last one stored")
        one_pass = [x for x in reductions if x.attr[0] in CENTRE]
        centres = {reduce(CENTRE[x.attr[0]], x.args[0], x.attr[1], x.args[1]): x for x in one_pass}
        known, header = dict(self.known), len(self.lines)
        self.emit(f"for start in range(0, {self.indexing.length(dim)}, {self.indexing.block(dim)}):")
        self.indent, self.pass_number = "    ", number
        self.emit(*self.indexing.define(dim, "start"))
        for store in reread:
            load = self.load(store.buffer, store.address)
            self.known[store.value] = _Text(self.named(load.text, "x"), load.dims)
        self.load_early(roots)
        running, starts = {}, []
        for x in (x for x in reductions if x not in centres):
            operand, mask = self.operand(x)
            across = functools.partial(self.across, x)
            accumulator = Accumulator(x.attr[0], self.fresh(x.attr[0] + "_"), x.dtype, across)
            dims = operand.dims | self.reduced_dims(x) | (mask.dims if mask else frozenset())
            starts += accumulator.start(
                self.indexing.shape(dims), self.indexing.shape(mask.dims if mask else ())
            )
            self.emit(*accumulator.step(operand.text, mask.text if mask else None))
            running[x] = accumulator, dims - self.reduced_dims(x)
        self.write_stores(stores)
        self.indent, self.pass_number, self.known = "", -1, known
        self.lines[header:header] = starts
        for x, (accumulator, dims) in running.items():
            self.emit(*accumulator.finish())
            self.known[x] = _Text(accumulator.name, dims)
        for centre, x in centres.items():
            self.known[centre] = _Text(f"{self.known[x].text}_{centre.attr[0]}", self.known[x].dims)

    def load_early(self, roots: Iterable[Expr]) -> None:
        """The compiler can't move a load above a store, so issue them all first, while registers allow."""
        loads = [x for x in walk(roots, self.known.__contains__) if x.op == "load" and not x.reductions]
        crowded = self.tiled.elements > self.tiled.warps * WARP * 16
        reduced = {load for x in self.kernel.reductions for load in x.loads}
        for load in loads:
            if not (crowded and reduced) or load in reduced:
                self.value(load)

    def is_in_place(self, store: Store) -> bool:
        return store.buffer in self.overwriting or any(
            load.attr.storage is store.buffer.storage for load in self.kernel.loads
        )

    def write_stores(self, stores: Sequence[Store]) -> None:
        self.load_early(x for store in stores for x in (store.address, store.value))
        in_place = list(filter(self.is_in_place, stores))
        for store in sorted(stores, key=lambda store: len(store.value.reductions)):
            if store not in in_place:
                self.write_store(store)
        for store in in_place:  # every load comes before any of these
            self.value(store.value)
        if not all(map(self.follows_its_loads, in_place)):
            self.emit("tl.debug_barrier()  # another thread may still be loading what this one overwrites")
        for store in in_place:
            self.write_store(store)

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
        place, mask = self.access(store.buffer, store.address, stored=True)
        if not value.dims <= place.dims or not (place.dims or self.is_scalar(store.value)):
            place = _Text(f"{place.text} + tl.zeros({self.indexing.shape(self.spanned)}, tl.int32)")
            mask = self.mask((dim.axes[0] for dim in self.spanned), guards(store.address))
        self.emit(f"tl.store({place.text}, {value.text}{f', {mask.text}' if mask else ''})")

    def is_scalar(self, x: Expr) -> bool:
        return all(len(self.reduced_dims(each)) in (0, len(self.indexing.spanned)) for each in x.reductions)

    def access(self, buffer: Buffer, address: Expr, stored: bool) -> tuple[_Text, _Text | None]:
        self.touched[self.pass_number, buffer, stored] += volume(address.axes) * buffer.dtype.itemsize
        pointer, start = self.indexing.pointer(buffer)
        offset = self.affine(address, -start)
        text = pointer if offset.text == "0" else f"{pointer} + {atom(offset.text)}"
        return _Text(text, offset.dims), self.mask(address.axes, guards(address))

    def load(self, buffer: Buffer, address: Expr) -> _Text:
        place, mask = self.access(buffer, address, stored=False)
        spanned, fastest = self.spanned, self.tiled.dims[-1:]
        along = any(strides_of(address).get(dim.axes[-1]) == 1 and dim in place.dims for dim in fastest)
        if along and len(place.dims) < len(spanned):
            # Else Triton gives this load a layout of its own, and moves the whole tile to and from it.
            place = _Text(
                f"tl.broadcast_to({place.text}, {self.indexing.shape(spanned)})", frozenset(spanned)
            )
        options = [mask.text] if mask else []
        if self.pass_number >= 0 and self.last_pass > 0:
            options.append(
                f'eviction_policy="evict_{"first" if self.pass_number == self.last_pass else "last"}"'
            )
        return _Text(f"tl.load({', '.join([place.text, *options])})", place.dims)

    def mask(self, axes: Iterable[Expr], conditions: Iterable[Expr]) -> _Text | None:
        parts = [_Text(name, frozenset([dim])) for dim, name in self.indexing.masks(axes).items()]
        for condition in dict.fromkeys(each for each in conditions if each is not TRUE):
            self.known[condition] = _Text(
                self.named(self.tensor(condition).text, "ok"), self.value(condition).dims
            )
            parts.append(self.known[condition])
        return _Text(" & ".join(part.text for part in parts), _dims(parts)) if parts else None

    def affine(self, x: Expr, shift: int = 0) -> _Text:
        computed = [(self.value(term), stride) for term, stride in strides_of(x).items() if term.op != "axis"]
        terms = [(term.text, stride) for term, stride in computed] + self.indexing.terms(strides_of(x))
        dims = {self.indexing.dim_of[term] for term in x.args if term.op == "axis"} & set(
            self.indexing.spanned
        )
        return _Text(self.indexing.sum(terms, x.attr[0] + shift), _dims(term for term, _ in computed) | dims)

    def tensor(self, x: Expr) -> _Text:
        """Never a bare number."""
        return _Text(constant(x.attr, x.dtype)) if x.op == "const" else self.value(x)

    def value(self, root: Expr) -> _Text:
        def is_address(x: Expr) -> bool:
            return x.op == "axis" or (x.op == "affine" and x is not root)

        for x in walk([root], self.known.__contains__):
            if not is_address(x):
                found = self.compute(x)
                shared = self.uses[x] > 1 or x.op in ("load", "reduce", "within")
                if (shared or len(found.text) > LONGEST_INLINE) and x.op != "const":
                    stem = "x" if x.op == "load" else f"{x.attr[0]}_" if x.op == "reduce" else "t"
                    found = _Text(self.named(found.text, stem), found.dims)
                self.known[x] = found
        return self.known[root]

    def compute(self, x: Expr) -> _Text:
        match x.op:
            case "const":
                return _Text(literal(x.attr, x.dtype) or constant(x.attr, x.dtype))
            case "host":
                return self.by_value(x.attr, x.dtype)
            case "load" if x.attr.device != self.kernel.stores[0].buffer.device:
                return self.by_value((x.attr, x.args[0].attr[0]), x.dtype)
            case "load":
                return self.load(x.attr, x.args[0])
            case "affine":
                found = self.affine(x)
                return (
                    found if x.args else _Text(f"tl.full([], {found.text}, {type_text(self.indexing.dtype)})")
                )
            case "reduce":
                operand, mask = self.operand(x)
                text = masked(x.attr[0], x.dtype, operand.text, mask.text if mask else None)
                dims, reduced = _dims([operand, mask or operand]), self.reduced_dims(x)
                if not reduced <= dims:
                    text = f"tl.broadcast_to({text}, {self.indexing.shape(dims | reduced)})"
                return _Text(self.across(x, x.attr[0], text), dims - reduced)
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
        texts = [
            self.named(o.text) if template.count(f"{{{n}}}") > 1 else o.text for n, o in enumerate(operands)
        ]
        return _Text(fill_in(template, texts), _dims(operands))

    def check(self, x: Expr) -> _Text:
        condition = self.tensor(x.args[0])
        name = self.named(condition.text, "ok")
        # Lanes behind a padding or another piece hold no real index.
        mask = self.mask(x.axes, (each.args[1] for each in walk(x.args) if each.op == "within"))
        self.emit(f"tl.device_assert({name}{f' | ~{atom(mask.text)}' if mask else ''}, {x.attr!r})")
        return _Text(name, condition.dims)

    def operand(self, x: Expr) -> tuple[_Text, _Text | None]:
        """What a reduction combines, and the lanes that count."""
        return self.tensor(x.args[0]), self.mask(x.attr[1], [x.args[1]])

    def reduced_dims(self, x: Expr) -> frozenset[Dim]:
        return frozenset(dim for dim in self.indexing.spanned if dim.axes[0] in x.attr[1])

    def across(self, x: Expr, kind: str, text: str) -> str:
        spanned = self.indexing.spanned
        return combined(kind, x.dtype, text, sorted(map(spanned.index, self.reduced_dims(x))), len(spanned))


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
