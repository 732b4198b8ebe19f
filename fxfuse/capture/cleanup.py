"""Dead code and common subexpressions, on an ATen graph."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fxfuse._compat import aten as schemas
from fxfuse.lower.choice import tensors_of


def clean_up(graph: fx.Graph) -> None:
    returned = _aliasing_outputs(graph)
    seen: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if schemas.is_mutable(node.target):
            seen.clear()
        elif _is_repeatable(node) and node not in returned:
            key = (
                node.target,
                _hashable(node.args),
                _hashable(sorted(node.kwargs.items())),
                node.meta.get("recompute"),
            )
            # A part of a larger op may have been given that op's layout.
            earlier = seen.setdefault((*key, *(str(t.stride()) for t in tensors_of(node))), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)
    for node in reversed(graph.nodes):
        if not node.users and _is_repeatable(node):
            graph.erase_node(node)


def _is_repeatable(node: fx.Node) -> bool:
    op = node.target
    special = (
        schemas.is_random(op)
        or schemas.is_mutable(op)
        or schemas.only_allocates(op)
        or schemas.returns_nothing(op)
    )
    return (
        (op is operator.getitem or schemas.is_aten(op))
        and not special
        and not node.meta.get("unbacked_bindings")
    )


def _aliasing_outputs(graph: fx.Graph) -> set[fx.Node]:
    """Equal outputs must not come to share memory."""
    found: set[fx.Node] = set()
    pending = graph.output_node().all_input_nodes
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            for source in node.all_input_nodes:
                if any(schemas.shares_memory(a, b) for a in tensors_of(node) for b in tensors_of(source)):
                    pending.append(source)
    return found


def _hashable(x: Any) -> Hashable:
    if isinstance(x, list | tuple):
        return tuple(map(_hashable, x))
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return x if isinstance(x, fx.Node) else id(x) if isinstance(x, torch.Tensor) else repr(x)
