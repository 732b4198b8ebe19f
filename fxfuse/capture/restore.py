"""Puts back the in-place ops that Dynamo takes apart. Eager rounds them once; the parts round each time.

torch 2.14 ends the parts with an `fma`, which no user writes. In torch 2.11 only the user's line tells.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fxfuse._compat.aten import name_of
from fxfuse._compat.symbolic import Symbolic

_COMBINED = {torch.mul: "addcmul_", operator.mul: "addcmul_", torch.div: "addcdiv_"}


def restore_ops(gm: fx.GraphModule) -> None:
    unused: list[fx.Node] = []
    for node in gm.graph.nodes:
        if len(node.args) == 2 and not node.kwargs:
            unused += _restore_lerp(node) if node.target is torch._foreach_add_ else _restore_scaled_add(node)
    for node in unused:
        gm.graph.erase_node(node)
    if unused:
        gm.recompile()


def _line(node: fx.Node) -> str:
    return (node.meta.get("stack_trace") or "").rpartition('File "')[2]


def _is_part(part: Any, whole: fx.Node) -> bool:
    """Whether it is a call made on the same line, for this one use."""
    plain = isinstance(part, fx.Node) and part.op == "call_function" and not part.kwargs
    return plain and len(part.users) == 1 and _line(part) == _line(whole)


def _is_number(x: Any) -> bool:
    return isinstance(x.meta.get("example_value") if isinstance(x, fx.Node) else x, int | float | Symbolic)


def _restore_scaled_add(node: fx.Node) -> list[fx.Node]:
    """`self += inner * factor`. Returns the parts that are no longer used."""
    self, last = node.args
    if not (isinstance(last, fx.Node) and _is_part(last, node) and len(last.args) >= 2):
        return []
    inner: Any = last.args[0]
    factor = last.args[1]
    fused = node.target == "copy_" and name_of(last.target) == "fma" and last.args[2] is self
    scaled = node.target == "add_" and last.target in (torch.mul, operator.mul)
    combined = _COMBINED.get(inner.target) if _is_part(inner, node) and len(inner.args) == 2 else None
    if not _is_number(factor):
        if fused:
            node.target, node.args = "addcmul_", (self, inner, factor)
        return [last] if fused else []
    if combined and (fused or (scaled and combined in _line(node))) and not any(map(_is_number, inner.args)):
        node.target, node.args, node.kwargs = combined, (self, *inner.args), {"value": factor}
        return [last, inner]
    if fused or (scaled and last.target is torch.mul and "alpha" in _line(node)):
        node.target, node.args, node.kwargs = "add_", (self, inner), {"alpha": factor}
        return [last]
    return []


def _restore_lerp(node: fx.Node) -> list[fx.Node]:
    """`_foreach_add_(self, _foreach_mul(_foreach_sub(end, self), weight))`."""
    parts, calls = [], [node]
    for position, op in ((1, torch._foreach_mul), (0, torch._foreach_sub)):
        items: Any = calls[-1].args[position]
        if "_foreach_lerp_" not in _line(node) or not isinstance(items, list | tuple):
            return []
        if not all(_is_part(item, node) and item.target is operator.getitem for item in items):
            return []
        if not items or items[0].args[0].target is not op or len(items[0].args[0].users) != len(items):
            return []
        calls.append(items[0].args[0])
        parts += [*items, calls[-1]]
    if not _is_number(weight := calls[1].args[1]):
        return []
    node.target, node.args = torch._foreach_lerp_, (node.args[0], calls[2].args[0], weight)
    return parts
