"""Dead code and common subexpressions, on an ATen graph."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fxfuse._compat import aten as schemas
from fxfuse._compat.autograd_nodes import GATE
from fxfuse._compat.custom_ops import is_custom
from fxfuse._compat.storage import shares_memory
from fxfuse.ir.steps import reachable
from fxfuse.lower.nodes import tensors_of

aten = torch.ops.aten


def clean_up(graph: fx.Graph) -> None:
    returned = aliasing_outputs(graph)
    seen: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if node.target is aten._efficientzerotensor.default:  # it has no memory to read or reuse
            node.target = aten.zeros.default
        if schemas.is_mutable(node.target) or is_custom(node.target):
            seen.clear()
        elif is_repeatable(node) and node not in returned:
            earlier = seen.setdefault(_key(node), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
    for node in reversed(graph.nodes):
        if not node.users and is_repeatable(node):
            graph.erase_node(node)


def _key(node: fx.Node) -> Hashable:
    arguments = _hashable([node.args, sorted(node.kwargs.items())])
    # A part of a larger op may have been given that op's layout.
    strides = str([tensor.stride() for tensor in tensors_of(node) if tensor.layout == torch.strided])
    return node.target, arguments, strides, node.meta.get("recompute"), node.meta.get(GATE)


def is_repeatable(node: fx.Node) -> bool:
    op = node.target
    has_effect = schemas.is_random(op) or schemas.is_mutable(op) or schemas.returns_nothing(op)
    if has_effect or schemas.only_allocates(op) or node.meta.get("unbacked_bindings"):
        return False
    return op is operator.getitem or schemas.is_aten(op)


def aliasing_outputs(graph: fx.Graph) -> set[fx.Node]:
    """Equal outputs must not come to share memory, nor may equal tensors that a call may keep."""
    setters = [n for n in graph.nodes if schemas.is_mutable(n.target) and not schemas.is_trusted(n.target)]
    keepers = [graph.output_node(), *setters, *(n for n in graph.nodes if is_custom(n.target))]
    shares = lambda x, y: any(shares_memory(a, b) for a in tensors_of(x) for b in tensors_of(y))
    aliased = lambda node: (source for source in node.all_input_nodes if shares(node, source))
    return set(reachable((source for node in keepers for source in node.all_input_nodes), aliased))


def _hashable(x: Any) -> Hashable:
    if isinstance(x, list | tuple):
        return tuple(map(_hashable, x))
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return x if isinstance(x, fx.Node) else id(x) if isinstance(x, torch.Tensor) else repr(x)
