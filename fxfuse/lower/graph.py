"""Walks an ATen graph, and gives each node a view, kernels or an eager call."""

from __future__ import annotations

import itertools
import keyword
import operator
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxfuse._compat import aten as schemas
from fxfuse._compat import symbolic
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.expr import host
from fxfuse.ir.sizes import Poly, example
from fxfuse.ir.steps import Call, Graph, Origin, Python, leaves, values_in
from fxfuse.lower.choice import GENERATED, is_plain, is_view, tensors_of, users_of
from fxfuse.lower.elementwise import ELEMENTWISE, Context, Element, Unsupported
from fxfuse.lower.inplace import Uses
from fxfuse.lower.origins import origin_of
from fxfuse.lower.positions import BARRIER
from fxfuse.lower.table import LOWERINGS, Builder, Index, need
from fxfuse.target import Target

aten = torch.ops.aten
_RESERVED = re.compile(r"z?[suf]+\d+|math|torch|int|max|min|abs|round|float|args")  # the host function's own
_NUMBER_DTYPES = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def lower(module: fx.GraphModule, target: Target | None, eager: Mapping[fx.Node, str]) -> Graph:
    """`eager` gives the reason for each node that must not be fused."""
    return _Lowerer(module, target, eager).run()


class _Lowerer:
    def __init__(self, module: fx.GraphModule, target: Target | None, eager: Mapping[fx.Node, str]) -> None:
        self.module, self.target, self.eager = module, target, eager
        self.env: dict[fx.Node, Any] = {}
        self.uses = Uses()
        self.latest: dict[Value, Value] = {}  # the current contents of each argument that was written to
        self.symbols: set[str] = set()
        self.names: set[str] = set()
        self.returned = module.graph.output_node().all_input_nodes

    def run(self) -> Graph:
        graph = self.module.graph
        arguments = {node: self.name(node.name) for node in graph.find_nodes(op="placeholder")}
        binds = self.bind([(name, node.meta.get("val")) for node, name in arguments.items()])
        for node, name in arguments.items():
            self.env[node] = self.describe(name, node.meta.get("val"), "argument")
        inputs = tuple(
            next(iter(values_in([self.env[node]])), Value(name)) for node, name in arguments.items()
        )
        constants = {}
        for position, node in enumerate(graph.nodes):
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(self.module)
                self.env[node] = self.describe(self.name(node.name), constant, "argument", numbers=False)
                constants[values_in([self.env[node]])[0]] = constant
            elif node.op == "call_function":
                self.env[node] = self.visit(node, origin_of(node, position))
        outputs = tuple(self.resolve(graph.output_node().args[0]))
        self.uses.update_dead_results(set(values_in(outputs)))
        return Graph(inputs, constants, binds, tuple(self.uses.useful()), outputs)

    def visit(self, node: fx.Node, origin: Origin) -> Any:
        args, kwargs = self.resolve(node.args), self.resolve(node.kwargs)
        traced = node.meta.get("val")
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if (
            isinstance(traced, symbolic.Symbolic)
            and self.knows(traced)
            and not node.meta.get("unbacked_bindings")
        ):
            return self.number(traced)
        if schemas.reads_only_sizes(node.target) and isinstance(traced, int | None):
            return traced
        if is_view(node) and (views := self.views(node, args[0])) is not None:
            return views
        reason = self.eager.get(node, "a view that eager must make")
        if node not in self.eager and not is_view(node) and node.target is not operator.getitem:
            try:
                return self.fuse(node, origin, args, kwargs)
            except Unsupported as refusal:
                reason = str(refusal)
        return self.call(node, origin, args, kwargs, reason)

    def resolve(self, tree: Any) -> Any:
        def current(found: Any) -> Any:
            if (
                isinstance(found, View)
                and found.buffer.home in self.latest
                and found.buffer.source == "argument"
            ):
                return replace(found, buffer=self.latest[found.buffer.home])  # type: ignore[arg-type]
            return self.latest.get(found, found) if isinstance(found, Value) else found

        return fx.node.map_arg(tree, lambda node: current(self.env[node]))

    def name(self, wanted: str) -> str:
        """A local variable of the host function. Its own helpers start with an underscore."""
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).strip("_0123456789" if wanted[0].isdigit() else "_")
        candidates = itertools.chain(
            [stem], (f"{stem or 'value'}_{n}" for n in itertools.count(len(self.names)))
        )
        usable = (
            n
            for n in candidates
            if n.isidentifier() and not keyword.iskeyword(n) and not _RESERVED.fullmatch(n)
        )
        self.names.add(name := next(n for n in usable if n not in self.names))
        return name

    def bind(self, values: list[tuple[str, Any]]) -> tuple[tuple[str, str], ...]:
        """Find the symbolic sizes that these named values give away."""
        numbers = [(value, name) for name, value in values if isinstance(value, symbolic.Symbolic)]
        for name, value in values:
            if isinstance(value, torch.Tensor) and is_plain(value) and not self.knows(value):
                numbers += [(size, f"{name}.size({dim})") for dim, size in enumerate(value.shape)]
                numbers += [(stride, f"{name}.stride({dim})") for dim, stride in enumerate(value.stride())]
        found = []
        for number, source in numbers * 2:  # one may need another that comes later
            if solved := symbolic.solve(number, source, self.symbols):
                self.symbols.add(solved[0])
                found.append(solved)
        return tuple(found)

    def knows(self, traced: Any) -> bool:
        return symbolic.symbols_in(traced) <= self.symbols

    def number(self, traced: Any) -> Any:
        if isinstance(traced, torch.SymInt):
            return symbolic.to_size(traced)
        return Python(symbolic.python_source(symbolic.expression(traced)), _NUMBER_DTYPES[type(traced)])

    def describe(self, name: str, traced: Any, source: Any, numbers: bool = True) -> Any:
        if numbers and isinstance(traced, symbolic.Symbolic) and self.knows(traced):
            return self.number(traced)
        if not (isinstance(traced, torch.Tensor) and is_plain(traced) and self.knows(traced)):
            return Value(name)
        sizes, strides = (tuple(map(symbolic.to_size, part)) for part in (traced.shape, traced.stride()))
        return Buffer(
            name, dtype=traced.dtype, device=traced.device, sizes=sizes, strides=strides, source=source
        ).view()

    def views(self, node: fx.Node, base: Any) -> Any:
        """A view is an edit of strides, which tracing has already made."""
        if not isinstance(base, View):
            return None
        before = node.all_input_nodes[0].meta["val"]
        if node.target is aten.as_strided.default and not (
            base.buffer.source == "kernel" and _is_dense(base.buffer)
        ):
            return None  # it addresses storage whose extent and offset may differ from call to call

        kind: Any = "alias" if base.kind == "alias" or "unsafe" in schemas.name_of(node.target) else "view"

        def view(traced: torch.Tensor) -> View | None:
            offset = traced.storage_offset() - before.storage_offset()
            dtypes = {traced.dtype, base.dtype}
            same_width = len(dtypes) == 1 or (
                len({d.itemsize for d in dtypes}) == 1 and torch.bool not in dtypes
            )
            if not (same_width and is_plain(traced) and self.knows(traced) and self.knows(offset)):
                return None
            sizes, strides = (tuple(map(symbolic.to_size, part)) for part in (traced.shape, traced.stride()))
            return View(
                base.buffer, traced.dtype, sizes, strides, base.offset + symbolic.to_size(offset), kind
            )

        found = fx.node.map_aggregate(node.meta["val"], view)  # type: ignore[arg-type]
        return None if None in leaves([found]) else found

    def fuse(self, node: fx.Node, origin: Origin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.target is not None
        need(
            not any(isinstance(leaf, Value) for leaf in leaves((args, kwargs))), "an operand of unknown size"
        )
        if node.target is aten.copy_.default:
            return self.write(node, origin, *args[:2])
        if node.target is BARRIER and args[0].buffer.source != "kernel" and self.passes_through(node):
            return args[0]
        result = self.results(node, "kernel")
        need(all(isinstance(out, View) for out in leaves([result])), "a result of unknown size")
        b = Builder(leaves([result]), self.target, origin)
        for index, out in enumerate(b.results):
            out.buffer.traced_as = origin.position, index
        need(all(out.has_distinct_elements() for out in b.results), "its result overlaps itself")
        if not all(_is_dense(out.buffer) for out in b.results):
            raw = (aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)
            need(not any(user.target in raw for user in [*node.users, *users_of(node)]), "its gaps are read")
        if node.target in ELEMENTWISE:
            b.fill(b.out, lambda index: _elementwise(b, node.target, args, kwargs, index))
        else:
            LOWERINGS[node.target].lower(b, *args, **kwargs)
        for kernel in b.kernels:
            self.uses.add(kernel)
        if b.base is not None and b.base.is_whole:
            self.uses.bases[b.out.buffer] = b.base.buffer
        return result

    def passes_through(self, node: fx.Node) -> bool:
        """Whether a copy's users, all kernels, could as well read its operand."""
        same = node.meta["val"].stride() == node.all_input_nodes[0].meta["val"].stride()
        return same and all(user.op != "output" and user not in self.eager for user in users_of(node))

    def results(self, node: fx.Node, source: str) -> Any:
        def describe(traced: Any) -> Any:
            return (
                None if traced is None else self.describe(self.name(node.name), traced, source, numbers=False)
            )

        return (
            fx.node.map_aggregate(node.meta["val"], describe)
            if "val" in node.meta
            else Value(self.name(node.name))
        )

    def write(self, node: fx.Node, origin: Origin, argument: View, source: View) -> View:
        """`argument.copy_(source)`, which is how every write to an argument arrives."""
        assert self.target is not None
        need(argument.is_whole and argument.has_distinct_elements(), "writes to overlapping elements")
        old, new = argument.buffer, source.buffer
        settled = all(each in self.env or each.target is aten.copy_.default for each in self.returned)
        returned = set(values_in([self.env.get(each) for each in self.returned]))
        if not (source.is_whole and settled and self.uses.move_into(old, new, returned)):
            # Fusion removes the temporary wherever no element could be read after it is overwritten.
            new = replace(old.next_version(self.name(node.name)), traced_as=(origin.position, 0))
            held = replace(new, name=self.name(node.name), overwrites=None).view()
            b = Builder([], self.target, origin)
            b.copy(held, source)
            b.copy(new.view(), held)
            for kernel in b.kernels:
                self.uses.add(kernel)
        self.latest[old.home] = new
        return new.view()

    def call(
        self, node: fx.Node, origin: Origin, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
    ) -> Any:
        op: Any = node.target
        traced = node.meta.get("val")
        named = (
            []
            if traced is None and schemas.returns_nothing(op)
            else [(self.name(node.name), leaf) for leaf in leaves([traced])]
        )
        binds = self.bind(named)
        described = [self.describe(name, leaf, "call", numbers=False) for name, leaf in named]
        values = [values_in(each)[0] for each in described]
        for value, (_, leaf) in zip(values, named):
            self.note_sharing(node, value, leaf)
        mutates = []
        for old in values_in(schemas.written_arguments(op, args, kwargs)):
            name = self.name(node.name)
            mutates.append(old.next_version(name) if isinstance(old, Buffer) else Value(name, overwrites=old))
            self.latest[old.home] = mutates[-1]
        checks = not named and not mutates
        on_tensors = any(map(tensors_of, [node, *node.all_input_nodes]))
        idle = not on_tensors or is_view(node) or schemas.launches_nothing(op)
        pure = schemas.is_aten(op) or op is operator.getitem or (not on_tensors and traced is not None)
        step = Call(
            op,
            args,
            kwargs,
            result=_nested_like(traced, values) if named else None,
            origin=origin,
            reason=None if idle else reason,
            binds=binds,
            mutates=tuple(mutates),
            ordered=not pure or checks or schemas.is_random(op),
            fence=bool(binds) or checks,
            trusted=schemas.is_aten(op),
            exact_layout=bool(node.meta.get(GENERATED)),
        )
        self.uses.add(step)
        known = lambda leaf: isinstance(leaf, symbolic.Symbolic) and self.knows(leaf)
        results = [self.number(leaf) if known(leaf) else each for each, (_, leaf) in zip(described, named)]
        return _nested_like(traced, results) if named else None

    def note_sharing(self, node: fx.Node, value: Value, traced: Any) -> None:
        """Tracing shows which operands an ATen op's result aliases. Any other op's might alias them all."""
        trusted = schemas.is_aten(node.target)
        shared = [each for each in node.all_input_nodes if not trusted or _aliases_among(traced, each)]
        operands = values_in(self.resolve(shared))
        value.aliases = tuple(
            dict.fromkeys(root for operand in operands for root in (operand, *operand.aliases))
        )
        if isinstance(value, Buffer) and trusted:
            value.is_view = bool(shared)
            value.owned = (
                not shared and _aliases_among(traced, node) == 1 and symbolic.is_zero(traced.storage_offset())
            )


def _aliases_among(traced: Any, node: fx.Node) -> int:
    return isinstance(traced, torch.Tensor) and sum(
        schemas.shares_memory(traced, each) for each in tensors_of(node)
    )


def _nested_like(tree: Any, items: list[Any]) -> Any:
    remaining = iter(items)
    return fx.node.map_aggregate(tree, lambda _: next(remaining))


def _is_dense(buffer: Buffer) -> bool:
    return example(buffer.span) == example(buffer.view().numel)


def _elementwise(b: Builder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], index: Index) -> Any:
    def element(x: Any) -> Any:
        if isinstance(x, Poly):
            return Element(host(str(x), torch.int64), "number")
        if isinstance(x, Python):
            return Element(host(x.source, x.dtype), "number")
        if not isinstance(x, View):
            return x
        pairs = zip(x.sizes[::-1], b.out.sizes[::-1])
        if x.ndim > b.out.ndim or any(own != 1 and example(own) != example(out) for own, out in pairs):
            return None
        kind = "host" if x.buffer.device != b.target.device else "tensor" if x.ndim else "0-d"
        return Element(x[index], kind)  # type: ignore[arg-type]

    named = {name: element(value) for name, value in kwargs.items()}
    return ELEMENTWISE[op].lower(Context(b.out.dtype, b.target), *map(element, args), **named)
