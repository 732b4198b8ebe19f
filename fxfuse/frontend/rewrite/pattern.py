"""A pattern: ordinary torch code, run once on proxies."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from fxfuse.frontend.nodes import run_node
from fxfuse.frontend.rewrite.canonicalize import ARITHMETIC, COMMUTATIVE, TorchCall, call_of, kind_of

_METADATA = {"dtype", "device", "shape", "ndim", "size", "dim", "numel"}


class Pattern:
    def __init__(self, function: Callable[..., Any]) -> None:
        graph = fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        names = inspect.signature(function).parameters
        try:
            result = function(**{name: fx.Proxy(graph.placeholder(name), tracer) for name in names})
        except (TypeError, RuntimeError, fx.proxy.TraceError) as error:
            raise TypeError(
                f"a pattern must be straight-line torch code on its arguments: {error}"
            ) from error
        self.function, self.is_tuple = function, isinstance(result, tuple | list)
        results = result if self.is_tuple else [result]
        self.roots = [x.node for x in results if isinstance(x, fx.Proxy) and x.node.op != "placeholder"]
        if not results or len(set(self.roots)) < len(results):
            wanted = "one tensor, or a tuple of different ones"
            raise TypeError(f"a pattern must return {wanted}, which it computes from its arguments")
        for node in reversed(graph.nodes):
            if not node.users and node not in self.roots:
                graph.erase_node(node)
        self.variables: list[str] = [str(node.target) for node in graph.find_nodes(op="placeholder")]
        self.derived: set[fx.Node] = set()  # such as `x.dtype`: worked out once the rest has matched
        self.calls: dict[fx.Node, TorchCall] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                continue
            call = call_of(node)
            inputs = node.all_input_nodes
            if (call and call.op in _METADATA) or (inputs and self.derived.issuperset(inputs)):
                self.derived.add(node)
            elif call is None:
                raise TypeError(
                    f"a pattern cannot call {node.target}, which is not a torch op or a custom op"
                )
            else:
                self.calls[node] = call
        if not all(node in self.calls for node in self.roots):
            raise TypeError("a pattern must return a tensor")
        # Results that feed others are found along with those.
        self.search_order = sorted(self.roots, key=lambda node: bool(node.users))
        self.root = self.search_order[0]
        root = self.calls[self.root]
        self.op = root.op
        self.has_backward_op = any("backward" in call.op for call in self.calls.values())
        self.has_custom_op = any("::" in call.op for call in self.calls.values())
        # A quick first test, against `Facts.marks`.
        feeding = [self.calls[node] for node in self.root.all_input_nodes if node in self.calls]
        self.marks: set[Any] = {call.op for call in feeding}
        self.marks |= {x for x in root.args if root.op in ARITHMETIC and type(x) in (int, float) and x == x}

    @functools.cached_property
    def forms(self) -> dict[fx.Node, list[dict[Any, Any]]]:
        return {node: self._forms(call) for node, call in self.calls.items()}

    def _forms(self, call: TorchCall) -> list[dict[Any, Any]]:
        """Every way to name a call's arguments, with its operands in either order where that is the same."""
        forms = call.forms(lambda arg: "any" if isinstance(arg, fx.Node) else kind_of(arg))
        swap = ("dim0", "dim1") if call.op == "transpose" else ("self", "other")
        if call.op in COMMUTATIVE or call.op == "transpose":
            same = [form for form in forms if form.get("alpha", 1) == 1 and all(key in form for key in swap)]
            forms += [{**form, swap[0]: form[swap[1]], swap[1]: form[swap[0]]} for form in same]
        return forms

    def distances(self, root: fx.Node) -> dict[fx.Node, int]:
        """Each call and variable that `root` is computed from, the nearest first, with the calls between."""
        found = {root: 0}
        for node in (pending := [root]):
            for operand in node.all_input_nodes:
                if operand not in found and operand not in self.derived:
                    found[operand] = found[node] + 1
                    pending.append(operand)
        return found

    def evaluate(self, values: Mapping[str, Any], node: fx.Node | None = None) -> Any:
        """The value of the pattern, or of one of its nodes, for these values of its variables."""
        done: dict[fx.Node, Any] = {}

        def value(node: fx.Node) -> Any:
            if node not in done:
                done[node] = values[str(node.target)] if node.op == "placeholder" else run_node(node, value)
            return done[node]

        return tuple(map(value, self.roots)) if self.is_tuple and not node else value(node or self.root)
