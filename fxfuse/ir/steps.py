"""A lowered graph: kernels and eager calls over buffers."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.fx.node import map_aggregate

from fxfuse.collection import remembered
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.decisions import Decision
from fxfuse.ir.expr import Expr, in_order, is_scan, walk
from fxfuse.ir.index import ZERO, axis, extent, is_strided, strides_of, substitute, usual_length
from fxfuse.ir.printer import Names, Printer
from fxfuse.ir.reductions import combine
from fxfuse.ir.sizes import Size, hint, product
from fxfuse.ir.text import indented

_T = TypeVar("_T")
SymbolBindings = tuple[tuple[str, str], ...]  # the name of each dynamic size, and Python source for it


@dataclass(frozen=True, order=True)
class Origin:
    """The node of the FX graph that a step, or part of one, stands for."""

    position: int
    op: str = field(compare=False)  # such as "add"
    call: str = field(compare=False)  # shared by the nodes that one op was decomposed into
    line: str = field(compare=False)  # such as "model.py:41  return x + bias", or empty


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Expr
    value: Expr
    origins: frozenset[Origin]
    # The kind of reduction by which the value joins what is there by then. See `scatters_in_order`.
    combines: str | None = None

    @property
    def axes(self) -> frozenset[Expr]:
        return self.address.axes | self.value.axes

    @property
    def load(self) -> Expr:
        """Of what it stores."""
        return Expr("load", (self.address,), self.buffer.held_as, self.buffer)

    def spelled_out(self) -> Store:
        """One that combines, as a load and a plain store. No other element may come between the two."""
        if not self.combines:
            return self
        old = Expr("load", (self.address,), self.buffer.dtype, self.buffer.overwrites)
        return replace(self, value=combine(self.combines, old, self.value), combines=None)

    @property
    def is_whole(self) -> bool:
        """No other kernel writes a piece of the buffer, so its readers wait for this one alone."""
        elements = product(map(extent, self.address.axes))
        return is_strided(self.address) and elements == product(self.buffer.sizes)

    @property
    def changes_nothing(self) -> bool:
        """It writes back what the same memory already holds."""
        value = self.value
        return value.op == "load" and value.attr is self.buffer.overwrites and value.args[0] is self.address


@dataclass(frozen=True, eq=False)
class Kernel:
    """Stores made over one set of axes. Every load sees memory as it was before the kernel."""

    stores: tuple[Store, ...]
    partial: bool = False  # the first half of a split reduction

    @cached_property
    def roots(self) -> list[Expr]:
        return [x for store in self.stores for x in (store.address, store.value)]

    @cached_property
    def loads(self) -> list[Expr]:
        return in_order(frozenset().union(*(root.loads for root in self.roots)))

    @cached_property
    def reductions(self) -> frozenset[Expr]:
        return frozenset().union(*(root.reductions for root in self.roots))

    @cached_property
    def reduced(self) -> frozenset[frozenset[Expr]]:
        """Each set of axes that something is reduced over."""
        return frozenset(reduction.attr[1] for reduction in self.reductions)

    @cached_property
    def axes(self) -> frozenset[Expr]:
        return frozenset().union(*(root.axes for root in self.roots), *self.reduced)

    @cached_property
    def combines(self) -> bool:
        """Such a kernel keeps its one store and its elements: operands are recomputed in it, and no more."""
        return any(store.combines for store in self.stores)

    @cached_property
    def has_segments(self) -> bool:
        return any(usual_length(each) for over in self.reduced for each in over)

    @cached_property
    def scans(self) -> list[Expr]:
        return in_order(filter(is_scan, self.reductions))

    @cached_property
    def accesses(self) -> list[tuple[Buffer, Expr]]:
        """The buffer and address of each store and load."""
        stored = [(store.buffer, store.address) for store in self.stores]
        return stored + [(load.attr, load.args[0]) for load in self.loads]

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(load.attr for load in self.loads))

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def origins(self) -> frozenset[Origin]:
        return frozenset().union(*(store.origins for store in self.stores))

    def crediting(self, sources: Callable[[Expr], Iterable[Store]]) -> Kernel:
        """With the origins of the stores that are about to take the place of each load."""

        def credited(store: Store) -> Store:
            loads = store.value.loads | store.address.loads
            found = (each.origins for load in loads for each in sources(load))
            return replace(store, origins=store.origins.union(*found))

        return replace(self, stores=tuple(map(credited, self.stores)))

    def keeping(self, wanted: Callable[[Store], bool]) -> Kernel:
        kept = tuple(filter(wanted, self.stores))
        return self if len(kept) == len(self.stores) else replace(self, stores=kept)

    def races(self) -> bool:
        """Whether one element's store could reach another element's load, or another store."""
        updated = {store.buffer.storage: store.buffer for store in self.stores}
        if len(updated) < len(self.writes):
            return True
        own = {(store.buffer.storage, store.address) for store in self.stores if is_strided(store.address)}
        for load in self.loads:
            storage = load.attr.storage
            if storage in updated and (load.attr is updated[storage] or (storage, load.args[0]) not in own):
                return True
            # A custom op's result that is its operand has the same addresses. A view may have any.
            shared = (alias.storage for alias in load.attr.aliases if alias.storage in updated)
            if any(load.attr.is_view or (each, load.args[0]) not in own for each in shared):
                return True
        return False

    def with_roots(self, roots: Sequence[Expr]) -> Kernel:
        pairs = zip(self.stores, roots[::2], roots[1::2])
        stores = (Store(s.buffer, at, value, s.origins, s.combines) for s, at, value in pairs)
        return replace(self, stores=tuple(stores))

    def substituted(self, indices: Mapping[Expr, Expr]) -> Kernel:
        return self.with_roots(substitute(self.roots, indices)) if indices else self

    def coalesced(self) -> Kernel:
        """Merge axes that every index walks as one."""
        if len(self.axes) < 2:
            return self
        layouts = [strides_of(x) for x in walk(self.roots) if x.op == "affine" and x.args]

        def column(each: Expr, scale: Size = 1) -> tuple[Any, ...]:
            roles = tuple(each in over for over in self.reduced)
            return roles, *(layout.get(each, 0) * scale for layout in layouts)

        axes = in_order(self.axes)
        with_column = {column(each): each for each in axes}
        outer_of: dict[Expr, Expr] = {}
        for each in axes:
            outer = with_column.get(column(each, extent(each)), each)
            if outer is not each and any(column(each)[1:]) and outer not in outer_of.values():
                outer_of[each] = outer
        indices: dict[Expr, Expr] = {}
        for inner in [each for each in outer_of if each not in outer_of.values()]:
            run = [inner]
            while run[-1] in outer_of:
                run.append(outer_of[run[-1]])
            indices |= dict.fromkeys(run, ZERO) | {inner: axis(product(map(extent, run)))}
        return self.substituted(indices)

    def lines(self, names: Names, groups: Iterable[tuple[Iterable[Expr], str]] = ()) -> list[str]:
        """The buffers that it is the first to mention, and then itself. `groups` are axes, with a note."""
        declared = [value.declaration(names) for value in (*self.reads, *self.writes) if value not in names]
        printer = Printer(walk(self.roots), self.roots, names)
        text = printer.text
        stores = [
            f"{names[each.buffer]}[{text(each.address)}] {each.combines or ''}= {text(each.value)}"
            for each in self.stores
        ]
        ranges = lambda axes: ", ".join(f"{text(each)} < {extent(each)}" for each in axes)
        axes = "; ".join(f"{ranges(group)}: {note}" for group, note in groups) or ranges(printer.axes)
        return [*declared, f"kernel({axes}):", *indented([*printer.lines, *stores])]

    def __repr__(self) -> str:
        return "\n".join(self.lines(Names()))


def volume(axes: Iterable[Expr]) -> int:
    """How many positions the axes have, at the sizes seen while tracing."""
    return _volume(frozenset(axes))


@remembered
def _volume(axes: frozenset[Expr]) -> int:
    return math.prod([(usual_length(each) or max(hint(each.attr[0]), 1)) for each in axes])


@dataclass(frozen=True)
class Python:
    """An expression over symbolic sizes, as an argument or an output."""

    source: str
    dtype: torch.dtype  # what a kernel would hold it as

    def __repr__(self) -> str:
        return self.source


@dataclass(frozen=True, eq=False)
class Call:
    """An op that runs in eager. Its arguments hold Views, Values, sizes and plain objects."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any  # Values and None, nested as the op returns them
    origin: Origin
    reason: str | None  # why it wasn't fused; None if it launches nothing
    symbol_bindings: SymbolBindings = ()  # those that its result decides
    mutates: tuple[Value, ...] = ()  # the new versions of what it writes to
    ordered: bool = False  # it has effects, so it is never dropped and keeps its place among its kind
    fence: bool = False  # everything later waits for it
    trusted: bool = True  # an ATen op: its results have the traced sizes, and it keeps no argument
    custom: bool = False  # it may touch any memory that the caller or such a call has seen
    ours: bool = False  # a function of fxfuse's, whose results need no check
    scratch_bytes: int = 0  # that it is known to hold while it runs
    exact_layout: bool = False  # it stands for a part of another op, whose layout it must give

    @cached_property
    def operands(self) -> list[View | Value]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, View | Value)]

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return values_in(self.operands)

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        return values_in(self.result) + self.mutates

    def lines(self, names: Names) -> list[str]:
        # An op prints as its name, and a function with its address.
        target = self.target.__name__ if inspect.isroutine(self.target) else self.target
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        results = ", ".join(value.declaration(names) for value in self.writes) or "_"
        reason = [f"# {self.reason}"] if self.reason else []
        return [*reason, f"{results} = {target}({', '.join(arguments)})", *_assignments(self.symbol_bindings)]

    def __repr__(self) -> str:
        return "\n".join(self.lines(Names()))


Step = Kernel | Call


@dataclass(frozen=True)
class Graph:
    name: str  # "inference", "forward" or "backward"
    inputs: tuple[Value, ...]
    constants: Mapping[Value, Any]
    symbol_bindings: SymbolBindings  # those that the inputs decide
    steps: tuple[Step, ...]  # in an order that they could run in
    outputs: tuple[Any, ...]
    saved: frozenset[Value] = frozenset()  # inputs that the forward made, and that a backward frees
    apart: tuple[tuple[Origin, Origin, str], ...] = ()  # neighbouring kernels, and why they weren't merged
    decisions: tuple[Decision, ...] = ()  # those of the user's policy
    ceiling: int | None = None  # if given, steps keep this order, and share launches within so many bytes

    def __repr__(self) -> str:
        names = Names()
        body = [f"input {value.declaration(names)}" for value in self.inputs]
        body += [f"constant {value.declaration(names)}" for value in self.constants]
        body += _assignments(self.symbol_bindings)
        body += [line for step in self.steps for line in step.lines(names)]
        return "\n".join([f"graph {self.name}:", *indented([*body, f"return {list(self.outputs)}"])])


def _assignments(bindings: SymbolBindings) -> list[str]:
    return [f"{name} = {source}" for name, source in bindings]


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(tree, found.append)
    return found


def reachable(roots: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> Iterator[_T]:
    """The roots and all that they lead to, each once."""
    pending = list(dict.fromkeys(roots))
    seen = set(pending)
    yield from pending
    while pending:
        for each in neighbours(pending.pop()):
            if each not in seen:
                seen.add(each)
                pending.append(each)
                yield each


def values_in(tree: Any) -> tuple[Value, ...]:
    found = (leaf.buffer if isinstance(leaf, View) else leaf for leaf in leaves(tree))
    return tuple(dict.fromkeys(value for value in found if isinstance(value, Value)))
