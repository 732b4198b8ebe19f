"""What autograd's own graph tells while a function is traced: what it saves, and where gradients flow."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from fxfuse._compat import aten as schemas
from fxfuse._compat import tensors
from fxfuse._compat.patching import wrapping
from fxfuse._compat.storage import tree_leaves

# In the meta of an `alias`: the tangents that it stands or falls with, whatever its operand is made from.
GATE = "fxfuse_gate"
# In the meta of each node of a custom backward: the tangents of which any makes autograd run it.
RUNS_FOR = "fxfuse_runs_for"
Tangents = frozenset[str]  # the gradients of outputs, by the names of their placeholders


def saved_tensors(traced: Iterable[Tensor]) -> Iterator[Tensor]:
    """All that the backward of these tensors holds."""
    for node in reachable(each.grad_fn for each in traced):
        for name in _saved_attributes(node.__class__):
            with contextlib.suppress(RuntimeError):  # a backward has already freed them
                held = [each.data for each in tree_leaves(getattr(node, name)) if each is not None]
                yield from (each for each in held if isinstance(each, Tensor))


@functools.cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def reachable(roots: Iterable[Any]) -> set[Any]:
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [each for each, _ in node.next_functions]
    return found


def is_tangent(node: fx.Node) -> bool:
    """Going by the test that AOTAutograd's partitioner uses. A token only orders effects."""
    return node.op == "placeholder" and node.name.startswith("tangents") and "token" not in node.name


def tangents_behind(node: fx.Node, earlier: Mapping[fx.Node, Tangents]) -> Tangents:
    """Those that a node is computed from. If there are some and none is given, eager never computes it."""
    if GATE in node.meta:
        return node.meta[GATE]
    if is_tangent(node):
        return frozenset([node.name])
    operands = () if schemas.reads_only_sizes(node.target) else node.all_input_nodes
    return frozenset().union(*(earlier[each] for each in operands))


def gating_gradients() -> contextlib.AbstractContextManager[None]:
    """While tracing a backward, put a gate wherever data flow alone would not show what autograd runs."""

    def before_backward(original: Any, roots: list[Any]) -> None:
        original(roots)
        if len(roots) > 1:
            gates = _Gates(get_proxy_mode().tracer)  # type: ignore[union-attr]
            for node in reachable(roots):
                node.register_hook(gates.after)
                if isinstance(node, BackwardCFunction):
                    node.register_prehook(gates.before_custom)
                    node.register_hook(gates.after_custom)

    return wrapping(graph_capture_wrappers, "setup_stacktrace_preservation_hooks", before_backward)


class _Gates:
    def __init__(self, tracer: Any) -> None:
        self.tracer = tracer
        self.behind: dict[fx.Node, Tangents] = {}
        self.starts: list[fx.Node] = []  # the last node before each custom backward that is running

    def before_custom(self, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        """If any output of a custom `Function` has a gradient, it is given zeros for the others."""
        reached = self.tangents(incoming)
        self.starts.append(next(iter(reversed(self.tracer.graph.nodes))))
        return tuple(x if self.tangents([x]) == reached else self.gate(x, reached) for x in incoming)

    def after_custom(self, outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> None:
        """Its writes and draws need not depend on a gradient."""
        reached, start = self.tangents(incoming), self.starts.pop()
        for node in takewhile(lambda node: node is not start, reversed(self.tracer.graph.nodes)):
            node.meta[RUNS_FOR] = reached

    def after(self, outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> Any:
        """A gradient may ignore the incoming one, as that of `x ** 0` does."""
        reached = self.tangents(incoming)
        follows = lambda x: frozenset() < self.tangents([x]) <= reached
        return tuple(x if follows(x) else self.gate(x, reached) for x in outgoing)

    def gate(self, gradient: Tensor | None, tangents: Tangents) -> Tensor | None:
        if gradient is None or not tangents or not tensors.parts(gradient):
            return gradient
        gradient = torch.ops.aten.alias.default(gradient)
        for node in self.nodes(gradient):
            node.meta |= {GATE: tangents, "partitioner_tag": "must_be_in_backward"}
        return gradient

    def nodes(self, gradient: Tensor | None) -> list[fx.Node]:
        parts: Any = map(from_fun, tensors.parts(gradient))
        slots = (get_proxy_slot(part, self.tracer, None) for part in parts)
        return [slot.proxy.node for slot in slots if slot is not None]

    def tangents(self, gradients: Sequence[Tensor | None]) -> Tangents:
        nodes = [node for gradient in gradients for node in self.nodes(gradient)]
        pending = list(nodes)
        while pending:
            if unknown := [each for each in pending[-1].all_input_nodes if each not in self.behind]:
                pending += unknown
            else:
                node = pending.pop()
                self.behind[node] = tangents_behind(node, self.behind)
        return frozenset().union(*(self.behind[node] for node in nodes))
