"""Running a replacement on fake tensors, and writing its ops into the graph as they happen."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fxfuse._compat import rewriting as compat
from fxfuse._compat.storage import storage_of
from fxfuse._compat.symbolic import Symbolic
from fxfuse.frontend.nodes import run_node, tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import spell
from fxfuse.frontend.rewrite.facts import Region
from fxfuse.frontend.rewrite.guards import Miss
from fxfuse.ir.symbolic import expression

_DUNDERS = {"div": "truediv", "idiv": "itruediv", "and": "and_", "or": "or_"}


class Recorder(TorchFunctionMode):
    """Adds a node, at the graph's insertion point, for each torch call that gives a tensor."""

    def __init__(self, graph: fx.Graph, inputs: Iterable[fx.Node]) -> None:
        super().__init__()
        self.graph, self.region = graph, Region.current()
        self.known = {id(value_of(node)): node for node in inputs}
        self.borrowed = set(map(storage_of, tensors_in([value_of(node) for node in self.known.values()])))
        self.sizes: dict[Any, fx.Node] = {}
        self.no_gradient: str | None = None  # why autograd could not follow the replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        how, target, given = as_node(func, args)
        call = spell(how, target, given, kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        if not all(map(compat.is_plain, operands)):
            raise Miss("the replacement uses a tensor that is not an argument of the rule")
        written = tensors_in(call.written()) if call else []
        if any(storage_of(each) in self.borrowed for each in written):
            raise Miss("the replacement writes to one of its arguments")
        result = func(*args, **kwargs)
        custom = call is not None and "::" in call.op
        if tensors_in(result) or written or custom:
            now = Region.current()
            if now.autocast != self.region.autocast:
                raise Miss("the replacement changes the autocast mode")
            if any(each.requires_grad for each in operands):
                if now.grad != self.region.grad:
                    self.no_gradient = (
                        "rules cannot keep that of no_grad or an autograd.Function: use a custom op"
                    )
                elif call and custom and not compat.has_gradient(call.op):
                    self.no_gradient = f"{call.op} has no gradient"
            self._add(how, target, given, kwargs, result)
        return result

    def node_of(self, value: Any) -> Any:
        if isinstance(value, Symbolic):
            return self._symbolic(value)
        if isinstance(value, Tensor) and id(value) not in self.known:
            raise Miss(
                "the replacement uses a tensor that is neither an argument nor the result of a torch op"
            )
        return self.known[id(value)] if isinstance(value, Tensor) else value

    def _add(self, how: str, target: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        inputs: Any = fx.node.map_aggregate((args, kwargs), self.node_of)
        node = self.graph.create_node(how, target, *inputs)
        node.meta["example_value"] = result
        if isinstance(result, Tensor):
            self.known[id(result)] = node
        elif isinstance(result, list | tuple):
            for position, item in enumerate(result):
                self._add("call_function", operator.getitem, (node, position), {}, item)

    def _symbolic(self, value: Any) -> Any:
        expr = expression(value)
        if expr.is_number:
            return float(expr) if isinstance(value, torch.SymFloat) else int(expr)
        if node := self._holder(expr):
            return node
        sources = {symbol: self._holder(symbol) for symbol in expr.free_symbols}
        if not all(sources.values()):
            raise Miss(f"the replacement needs {value}, which cannot be computed here")
        node = self.sizes[expr] = compat.emit_expression(expr, sources, self.graph)
        _fill_in(node)
        return node

    def _holder(self, expr: Any) -> Any:
        """A node whose value is `expr`: a bound number, a size of a known tensor, or a graph input."""
        if expr in self.sizes:
            return self.sizes[expr]
        for node in [*self.known.values(), *self.graph.find_nodes(op="placeholder", sort=False)]:
            value = value_of(node)
            if isinstance(value, Symbolic) and expression(value) == expr:
                return node
            for dim, size in enumerate(value.shape if id(value) in self.known and tensors_in(value) else ()):
                if expression(size) == expr:
                    found = self.sizes[expr] = self.graph.call_method("size", (node, dim))
                    found.meta["example_value"] = size
                    return found
        return None


def _fill_in(node: fx.Node) -> Any:
    if "example_value" not in node.meta:
        node.meta["example_value"] = run_node(node, _fill_in)
    return value_of(node)


def as_node(func: Callable[..., Any], args: tuple) -> tuple[str, Any, tuple]:
    """A call that a torch function mode saw, as Dynamo would have recorded it."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return "call_function", getattr, (*args, func.__self__.__name__)  # type: ignore[attr-defined]
    if not getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase.")):
        return "call_function", func, args
    if name.startswith("__"):
        for bare, given in ((name.strip("_"), args), (name.strip("_")[1:], args[::-1])):
            if found := getattr(operator, _DUNDERS.get(bare, bare), None):
                return "call_function", found, given
    return "call_method", name, args
