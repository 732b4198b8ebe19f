"""Describes a node that stays in eager: what it makes, aliases and writes to, and whether it may move."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import aten as schemas
from fxfuse._compat.custom_ops import is_custom
from fxfuse._compat.storage import shares_memory
from fxfuse.ir import symbolic
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.steps import Call, Origin, leaves, values_in
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.flex import as_chosen
from fxfuse.lower.nodes import is_view, passes_memory_on, tensors_of
from fxfuse.lower.scope import Scope

aten = torch.ops.aten


def eager_call(
    node: fx.Node, origin: Origin, reason: str, scope: Scope, resolve: Callable[[Any], Any]
) -> tuple[Call, Any]:
    """The call, and its result as later nodes see it. `resolve` gives the operand for each node in a tree."""
    op: Any = node.target
    args, kwargs, traced = resolve(node.args), resolve(node.kwargs), node.meta.get("val")
    results = [] if traced is None and schemas.returns_nothing(op) else leaves([traced])
    names = [scope.name(node.name) for _ in results]
    symbol_bindings = scope.bind(zip(names, results))
    values = [scope.value(name, result, "call") for name, result in zip(names, results)]
    for value, result in zip(values, results):
        _note_sharing(node, value, result, resolve)
    written = values_in(schemas.written_arguments(op, args, kwargs))
    only_checks = not results and not written
    on_tensors = any(map(tensors_of, [node, *node.all_input_nodes]))
    pure = schemas.is_aten(op) or op is operator.getitem or (not on_tensors and traced is not None)
    call = Call(
        op,
        args,
        kwargs,
        result=_nested_like(traced, values),
        origin=origin,
        reason=reason if on_tensors and not is_view(node) and not schemas.launches_nothing(op) else None,
        symbol_bindings=symbol_bindings,
        mutates=tuple(_next_version(old, scope.name(node.name)) for old in written),
        ordered=not pure or only_checks or schemas.is_random(op),
        fence=bool(symbol_bindings) or only_checks,
        trusted=schemas.is_trusted(op),
        custom=is_custom(op),
        exact_layout=bool(node.meta.get(GENERATED)),
    )
    return as_chosen(node, call), _nested_like(traced, map(scope.operand, values, results))


def _note_sharing(node: fx.Node, value: Value, traced: Any, resolve: Callable[[Any], Any]) -> None:
    """Tracing shows which operands an ATen op's result aliases. Any other op's might alias them all."""
    trusted = schemas.is_trusted(node.target)
    shared = [each for each in node.all_input_nodes if not trusted or _aliases_among(traced, each)]
    # A view's operand may have been replaced since tracing, by an equal one with another traced storage.
    if _returns_its_operand(node):
        shared.append(node.all_input_nodes[0])
    roots = (root for operand in values_in(resolve(shared)) for root in (operand, *operand.aliases))
    value.aliases = tuple(dict.fromkeys(roots))
    if isinstance(value, Buffer) and trusted:
        alone = not shared and _aliases_among(traced, node) == 1
        value.is_view = bool(shared)
        value.owned = alone and symbolic.is_zero(traced.storage_offset())


def _returns_its_operand(node: fx.Node) -> bool:
    return passes_memory_on(node) or is_view(node) or node.target is aten.copy_.default


def _aliases_among(traced: Any, node: fx.Node) -> int:
    return isinstance(traced, Tensor) and sum(shares_memory(traced, t) for t in tensors_of(node))


def _next_version(old: Value, name: str) -> Value:
    return old.next_version(name) if isinstance(old, Buffer) else Value(name, overwrites=old)


def _nested_like(tree: Any, items: Iterable[Any]) -> Any:
    remaining = iter(items)
    return fx.node.map_aggregate(tree, lambda _: next(remaining, None))
