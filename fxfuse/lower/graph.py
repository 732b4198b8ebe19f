"""Walks an ATen graph, and gives each node a view, kernels or an eager call."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import aten as schemas
from fxfuse.ir import symbolic
from fxfuse.ir.backend import Backend
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.expr import Expr, host
from fxfuse.ir.sizes import Poly, hint
from fxfuse.ir.steps import Graph, Origin, Python, leaves, values_in
from fxfuse.lower.barrier import BARRIER
from fxfuse.lower.calls import eager_call
from fxfuse.lower.elementwise import ELEMENTWISE, Context, Element, Unsupported
from fxfuse.lower.inplace import Uses
from fxfuse.lower.nodes import is_view, users_of
from fxfuse.lower.origins import origin_of
from fxfuse.lower.scope import Scope
from fxfuse.lower.size_checks import PendingChecks
from fxfuse.lower.slice_runs import SliceRuns
from fxfuse.lower.table import LOWERINGS, Builder, Index, need
from fxfuse.lower.write_back import EARLY

aten = torch.ops.aten
# In the meta of a backward's argument: the forward made it, and showed it to nobody.
PRIVATE = "fxfuse_private"
_SEE_STORAGE = aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default


def lower(module: fx.GraphModule, name: str, backend: Backend, eager: Mapping[fx.Node, str]) -> Graph:
    """`eager` gives the reason for each node that must not be fused."""
    return _Lowerer(module, backend, eager).run(name)


class _Lowerer:
    def __init__(self, module: fx.GraphModule, backend: Backend, eager: Mapping[fx.Node, str]) -> None:
        self.module, self.backend, self.eager = module, backend, eager
        self.scope, self.uses = Scope(), Uses()
        self.runs = SliceRuns(module.graph, self.uses)
        self.env: dict[fx.Node, Any] = {}
        self.successors: dict[Value, Any] = {}  # the next contents of each value that was written to
        self.shared: dict[Any, Any] = {}  # between lowerings: see Builder
        self.checks = PendingChecks(module.graph, backend, eager)
        self.returned = module.graph.output_node().all_input_nodes

    def run(self, name: str) -> Graph:
        graph, scope = self.module.graph, self.scope
        arguments = graph.find_nodes(op="placeholder")
        named = [(scope.name(node.name), node.meta.get("val")) for node in arguments]
        symbol_bindings = scope.bind(named)
        inputs = tuple(scope.value(*each, "argument") for each in named)
        for node, value in zip(arguments, inputs):
            self.env[node] = scope.operand(value, node.meta.get("val"))
        self.uses.add(*self.checks.ready(scope.symbols))
        constants = {}
        for position, node in enumerate(graph.nodes):
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(self.module)
                value = scope.value(scope.name(node.name), constant, "argument")
                constants[value], self.env[node] = constant, scope.operand(value, constant)
            elif node.op == "call_function":
                self.env[node] = self.visit(node, origin_of(node, position))
        outputs = tuple(self.resolve(graph.output_node().args[0]))
        self.uses.update_dead_results(set(values_in(outputs)))
        self.runs.finish(values_in(outputs))
        saved = frozenset(value for node, value in zip(arguments, inputs) if node.meta.get(PRIVATE))
        return Graph(name, inputs, constants, symbol_bindings, tuple(self.uses.useful()), outputs, saved)

    def visit(self, node: fx.Node, origin: Origin) -> Any:
        args, traced = self.resolve(node.args), node.meta.get("val")
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if not node.meta.get("unbacked_bindings") and (number := self.scope.number(traced)) is not None:
            return number
        if schemas.reads_only_sizes(node.target) and isinstance(traced, int | None):
            return traced
        if is_view(node) and (views := self.views(node, args[0])) is not None:
            return views
        reason = self.eager.get(node, "a view that eager must make")
        if node not in self.eager and not is_view(node) and node.target is not operator.getitem:
            try:
                return self.fuse(node, origin, args, self.resolve(node.kwargs))
            except Unsupported as refusal:
                reason = str(refusal)
        call, result = eager_call(node, origin, reason, self.scope, self.resolve)
        if call.custom:  # it may have written to anything
            self.shared = {}
        self.successors |= {new.overwrites: new for new in call.mutates if new.overwrites}
        if call.mutates or call.custom:
            self.runs.after_a_write()
        self.uses.add(call, *self.checks.ready(self.scope.symbols))
        return result

    def resolve(self, tree: Any) -> Any:
        return fx.node.map_arg(tree, lambda node: self.current(self.env[node]))

    def current(self, operand: Any) -> Any:
        """The operand, after the writes so far."""
        if isinstance(operand, View) and operand.buffer in self.successors:
            return self.current(replace(operand, buffer=self.successors[operand.buffer]))
        if isinstance(operand, Value) and operand in self.successors:
            return self.current(self.successors[operand])
        return operand

    def views(self, node: fx.Node, base: Any) -> Any:
        """A view is an edit of strides, which tracing has already made. None if eager must make it."""
        if not isinstance(base, View):
            return None
        own = base.buffer.source == "kernel" and not base.buffer.overwrites and _is_dense(base.buffer)
        if node.target is aten.as_strided.default and not own:
            return None  # it addresses storage whose extent and offset may differ from call to call
        start = node.all_input_nodes[0].meta["val"].storage_offset()
        detaches = node.target in (aten.detach.default, aten.view.dtype)
        kind: Any = "detached" if base.kind == "detached" or detaches else "view"
        if base.kind == "alias" or "unsafe" in schemas.name_of(node.target):
            kind = "alias"

        def view(traced: Any) -> Any:
            layout, offset = self.scope.layout(traced), traced.storage_offset() - start
            if not (layout and self.scope.knows(offset) and _can_bitcast(base.dtype, traced.dtype)):
                return None
            offset = base.offset + symbolic.to_size(offset)
            return View(base.buffer, traced.dtype, *layout, offset, kind)

        found = fx.node.map_aggregate(node.meta["val"], view)
        return None if None in leaves([found]) else found

    def fuse(self, node: fx.Node, origin: Origin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        need(not any(isinstance(x, Value) for x in leaves((args, kwargs))), "an operand of unknown size")
        if node.target is aten.copy_.default:
            return self.write(node, Builder([], self.backend, origin), *args[:2])
        if node.target is BARRIER and args[0].buffer.source != "kernel" and self.passes_through(node):
            return args[0]
        b = Builder([self.result(node, each) for each in leaves([node.meta["val"]])], self.backend, origin)
        b.shared.update(self.shared)  # a copy, as the lowering may yet give up
        for index, out in enumerate(b.results):
            out.buffer.traced_as = origin.position, index
        if node.target not in _SEE_STORAGE:
            args = tuple(map(self.runs.nearest, args))
        if not self.runs.lower(node, b, args):
            _lower_op(b, node.target, args, kwargs)
        self.uses.add(*b.kernels)
        self.shared = b.shared
        if b.base is not None and b.base.is_whole:
            self.uses.bases[b.out.buffer] = b.base.buffer
        return b.out if isinstance(node.meta["val"], Tensor) else b.results

    def passes_through(self, node: fx.Node) -> bool:
        """Whether a copy's users, all kernels, could as well read its operand."""
        same = node.meta["val"].stride() == node.all_input_nodes[0].meta["val"].stride()
        return same and all(user.op != "output" and user not in self.eager for user in users_of(node))

    def result(self, node: fx.Node, traced: Tensor) -> View:
        buffer = self.scope.value(self.scope.name(node.name), traced, "kernel")
        if not isinstance(buffer, Buffer):
            raise Unsupported("a result of unknown size")
        need(buffer.view().has_distinct_elements(), "its result overlaps itself")
        if not _is_dense(buffer):
            users = [*node.users, *users_of(node)]
            need(not any(user.target in _SEE_STORAGE for user in users), "its gaps are read")
        return buffer.view()

    def write(self, node: fx.Node, b: Builder, argument: View, source: View) -> View:
        """`argument.copy_(source)`, which is how every write to an argument arrives."""
        need(argument.is_whole and argument.has_distinct_elements(), "writes to overlapping elements")
        old, new = argument.buffer, source.buffer
        movable = source.is_whole and self.can_move(node)
        if not (movable and self.uses.move_into(old, new, self.needed_after(node))):
            # Fusion removes the temporary wherever no element could be read after it is overwritten.
            new = replace(old.next_version(self.scope.name(node.name)), traced_as=(b.origin.position, 0))
            temporary = replace(new, name=self.scope.name(node.name), overwrites=None).view()
            b.copy(temporary, source)
            b.copy(new.view(), temporary)
            self.uses.add(*b.kernels)
        self.successors[old] = new
        self.runs.after_a_write()
        return new.view()

    def can_move(self, write: fx.Node) -> bool:
        """Whether no later node could hand the source of a write to someone who keeps it."""
        settled = all(each in self.env or each.target is aten.copy_.default for each in self.returned)
        users = users_of(write.all_input_nodes[-1])
        unkept = all(user.op == "output" or schemas.is_trusted(user.target) for user in users)
        return unkept and (settled or EARLY in write.meta)

    def needed_after(self, write: fx.Node) -> set[Value]:
        nodes = self.returned
        if EARLY in write.meta:
            nodes = [node for node in self.env if any(user > write for user in node.users)]
        return set(values_in([self.env.get(each) for each in nodes]))


def _is_dense(buffer: Buffer) -> bool:
    return hint(buffer.span) == hint(buffer.view().numel)


def _can_bitcast(a: torch.dtype, b: torch.dtype) -> bool:
    return a == b or (a.itemsize == b.itemsize and torch.bool not in (a, b))


def _lower_op(b: Builder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if op in ELEMENTWISE:
        b.fill(b.out, lambda index: _elementwise(b, op, args, kwargs, index))
    else:
        LOWERINGS[op].lower(b, *args, **kwargs)


def _elementwise(b: Builder, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], index: Index) -> Expr:
    def element(x: Any) -> Any:
        if isinstance(x, Poly):
            return Element(host(str(x), torch.int64), "number")
        if isinstance(x, Python):
            return Element(host(x.source, x.dtype), "number")
        if not isinstance(x, View):
            return x
        pairs = zip(x.sizes[::-1], b.out.sizes[::-1])
        if x.ndim > b.out.ndim or any(own != 1 and hint(own) != hint(out) for own, out in pairs):
            return None  # only its dtype and device count, as in `new_zeros`
        if x.buffer.device != b.backend.device:
            return Element(x[index], "host")
        return Element(x[index], "tensor" if x.ndim else "0-d")

    named = {name: element(value) for name, value in kwargs.items()}
    return ELEMENTWISE[op].lower(Context(b.out.dtype, b.backend), *map(element, args), **named)
