"""Gives results eager's strides, for the few ops whose fake kernels predict others.

Kernels write the layout that tracing recorded, and views of an eager call's result are made for it.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.aot import memory_format_of
from fxfuse._compat.aten import name_of
from fxfuse._compat.rewriting import is_plain
from fxfuse._compat.storage import real_tensors
from fxfuse._compat.symbolic import Symbolic, example_strides, seen, slowest_first
from fxfuse.rewrite.facts import call_of, tensors_in, value_of
from fxfuse.rewrite.spelling import has_tag

_NORMS = (
    "batch_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "group_norm",
)
_PREDICTED = ("add", "sub", "mul", "clone")  # most of the elementwise calls, which need no second look


def match_layouts(gm: fx.GraphModule) -> None:
    graph, before = gm.graph, len(gm.graph.nodes)
    for node in list(graph.nodes):
        traced = value_of(node)
        if not (isinstance(traced, Tensor) and traced.ndim > 1 and traced.layout == torch.strided):
            continue
        wanted = _eager_format(node, traced)
        if wanted and not traced.is_contiguous(memory_format=wanted):
            _append(node, ("contiguous", (), {"memory_format": wanted}))
        elif order := _eager_order(node, traced):
            back = [order.index(dim) for dim in range(traced.ndim)]
            _append(node, ("permute", (order,), {}), ("contiguous", (), {}), ("permute", (back,), {}))
    if len(graph.nodes) > before:
        gm.recompile()


def _append(node: fx.Node, *methods: tuple[str, tuple[Any, ...], dict[str, Any]]) -> None:
    """Give the node's users the result of calling these on it."""
    users, last = list(node.users), node
    for name, args, kwargs in methods:
        traced = getattr(value_of(last), name)(*args, **kwargs)
        with node.graph.inserting_after(last):
            last = node.graph.call_method(name, (last, *args), kwargs)
        last.meta = node.meta | {"example_value": traced}
    for user in users:
        user.replace_input_with(node, last)


def _eager_format(node: fx.Node, traced: Tensor) -> torch.memory_format | None:
    if traced.device.type != "cpu" or not (call := call_of(node)):
        return None
    parent = node.args[0] if call.op == "getitem" and node.args[1] == 0 else None
    if isinstance(parent, fx.Node) and isinstance(value_of(parent), tuple):
        call = call_of(parent) or call
    given = [*call.args, *call.kwargs.values()]
    if not (given and isinstance(first := value_of(given[0]), Tensor)):
        return None
    from_edges = call.op == "pad" and any(mode in given for mode in ("reflect", "replicate"))
    if call.op in _NORMS or (call.op == "roll" and len(given) > 2) or from_edges:
        return memory_format_of(first)
    return torch.contiguous_format if call.op == "log_sigmoid" else None


def _eager_order(node: fx.Node, traced: Tensor) -> list[int] | None:
    """An elementwise result's dimensions from the slowest, if eager orders them otherwise than traced.

    Eager itself is asked, on operands with two elements along each dimension.
    """
    if not (found := _elementwise(node)):
        return None
    source, args = found
    operands = tensors_in(fx.node.map_arg((args, list(source.kwargs.values())), value_of))
    if not all(map(is_plain, [traced, *operands])) or all(_order(x) == sorted(_order(x)) for x in operands):
        return None
    if any(len({example_strides(x)[dim] for dim in _order(x)}) < len(_order(x)) for x in operands):
        return None  # eager orders equal strides by size, as tracing does, and miniatures have one size
    with real_tensors(), torch.no_grad():
        args, kwargs = fx.node.map_arg((args, source.kwargs), lambda each: _miniature(value_of(each)))
        op: Any = getattr(Tensor, source.target) if isinstance(source.target, str) else source.target
        try:
            result = tensors_in(op(*args, **kwargs))[0]
        except (RuntimeError, TypeError, IndexError):  # the CPU lacks it for this dtype
            return None
    order = _order(result)
    same = order == _order(traced)
    return None if same else order + [dim for dim in range(traced.ndim) if dim not in order]


def _elementwise(node: fx.Node) -> tuple[fx.Node, Any] | None:
    """The call that makes it, and its arguments. Of a `_foreach` op's lists, only this result's part."""
    if node.target is operator.getitem and "_foreach_" in name_of((source := node.all_input_nodes[0]).target):
        at: Any = node.args[1]
        return source, [[each[at]] if isinstance(each, list | tuple) else each for each in source.args]
    call = call_of(node)
    if not call or call.inplace or call.op in _PREDICTED or has_tag(call.op, "nondeterministic_seeded"):
        return None
    return (node, node.args) if has_tag(call.op, "pointwise") or call.op == "floor_divide" else None


def _order(x: Tensor) -> list[int]:
    """Of the dimensions that can affect an address."""
    return [dim for dim in slowest_first(x) if example_strides(x).get(dim)]


def _miniature(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return 1 if isinstance(x, Symbolic) else x
    ranks = sorted({seen(stride) for stride in x.stride()})
    strides = [seen(stride) and 1 << ranks.index(seen(stride)) for stride in x.stride()]
    sizes = [min(seen(size), 2) for size in x.shape]
    return torch.ones(sum(strides) + 1, dtype=x.dtype, device="cpu").as_strided(sizes, strides)
