"""Removes the copies that nothing could tell from their absence, before lowering."""

from typing import Any

import torch
from torch import fx

from fxfuse._compat import aten as schemas
from fxfuse._compat import bindings
from fxfuse._compat.custom_ops import is_custom
from fxfuse.ir.steps import leaves
from fxfuse.ir.symbolic import is_expanded, to_size
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.nodes import base_of, has_plain_layout, is_only_read, is_view, nodes_in, producer, users_of

aten = torch.ops.aten
_SOURCE = {aten.clone.default: 0, aten._to_copy.default: 0, aten.copy.default: 1}  # its position
_SLICES: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_BY_ELEMENT = aten.scatter_add.default, aten.scatter_reduce.two
_SCATTERS = {aten.index_put, aten.index_copy, aten.index_add, aten.scatter, aten.scatter_add, aten.copy}


def remove_copies(graph: fx.Graph) -> None:
    """A copy in the same layout only renames its source, unless a write or the caller could see both."""
    written = {base_of(each) for each in _may_be_written(graph)}
    for node in list(graph.nodes):
        source = node.args[_SOURCE[node.target]] if node.target in _SOURCE else None
        if not isinstance(source, fx.Node) or node in written or node.kwargs.get("pin_memory"):
            continue
        base = base_of(source)
        unseen = is_only_read(node) and base not in written and _is_own(base, inputs=True)
        if _same_layout(node, source) and (unseen or (len(source.users) == 1 and _is_own(source))):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
    for op in _BY_ELEMENT:
        for node in graph.find_nodes(op="call_function", target=op):
            _expand_index(node, written)


def _expand_index(scatter: fx.Node, written: set[fx.Node]) -> None:
    """An index that is only repeated along a row becomes a view, which shows that whole rows are sent."""
    index: Any = scatter.args[2]
    if index.target not in (aten.repeat.default, aten.clone.default):
        return
    source, full = index.args[0], index.meta["val"]
    if not written.isdisjoint([index, base_of(source)]) or source.meta["val"].ndim != full.ndim:
        return
    if index.target is aten.repeat.default:
        pairs = list(zip(map(to_size, source.meta["val"].shape), index.args[1]))
        if not all(size == 1 or count == 1 for size, count in pairs):
            return
        sizes = [count if size == 1 else -1 for size, count in pairs]
        with scatter.graph.inserting_before(scatter):
            view = scatter.graph.call_function(aten.expand.default, (source, sizes))
        view.meta, source = index.meta | {"val": source.meta["val"].expand(full.shape)}, view
    elif not is_expanded(source.meta["val"]):
        return
    scatter.update_arg(2, source)
    if not index.users:
        scatter.graph.erase_node(index)


def _may_be_written(graph: fx.Graph) -> list[fx.Node]:
    found = nodes_in([schemas.written_arguments(node.target, node.args, node.kwargs) for node in graph.nodes])
    if custom := [node for node in graph.nodes if is_custom(node.target)]:
        found += graph.find_nodes(op="placeholder")
        found += [operand for node in custom for operand in node.all_input_nodes]
    return found


def adopt_layouts(graph: fx.Graph) -> None:
    """Where an eager call's result is only copied to another layout, copy only if it turns out to differ."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source, traced = node.all_input_nodes[0], node.meta["val"]
        call = producer(source)
        alone = len(source.users) == 1 and _is_own(source) and has_plain_layout(traced)
        # An elementwise op may run in place, which nothing checks.
        if alone and "memory_format" in node.kwargs and not bindings.is_elementwise(call.target):
            if call is not source:
                results = enumerate(call.meta["val"])
                call.meta["val"] = tuple(traced if at == source.args[1] else each for at, each in results)
            call.meta[GENERATED], source.meta["val"] = True, traced
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def update_in_place(graph: fx.Graph) -> None:
    """Tracing turned `x.add_(y)` into a new tensor and a copy of it back. Eager calls need neither."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    in_place: set[fx.Node] = set()
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        argument, chain = write.args[0], [write.args[1]]
        while chain[-1] is not argument and _updates_its_operand(chain[-1], write, order, in_place):
            chain.append(chain[-1].args[0])
        if len(chain) == 1 or chain[-1] is not argument:
            continue
        in_place.update(chain[:-1])
        for node in chain[-2::-1]:
            node.replace_all_uses_with(argument)
            if node.target in _SLICES:
                _write_slice(graph, node)
            else:
                node.target = bindings.in_place_form(node.target)
        write.replace_all_uses_with(argument)
        graph.erase_node(write)


def _updates_its_operand(
    node: fx.Node, write: fx.Node, order: dict[fx.Node, int], in_place: set[fx.Node]
) -> bool:
    """`in_place` are the earlier updates, whose results nothing uses."""
    op: Any = node.target
    scatters = getattr(op, "overloadpacket", None) in _SCATTERS
    if not (op in _SLICES or ((scatters or bindings.is_elementwise(op)) and bindings.in_place_form(op))):
        return False
    old, *others = leaves((node.args, node.kwargs))
    if not (isinstance(old, fx.Node) and _same_layout(node, old) and is_only_read(node, [write])):
        return False
    read_twice = any(base_of(each) is old for each in nodes_in(others))
    if read_twice or not is_only_read(old, {write, *in_place}):
        return False
    return all(user is write or order.get(user, len(order)) <= order[node] for user in users_of(old))


def _write_slice(graph: fx.Graph, node: fx.Node) -> None:
    base, source, *place = node.args
    with graph.inserting_before(node):
        window = graph.call_function(_SLICES[node.target], (base, *place), node.kwargs)
    args, kwargs = fx.node.map_arg((window.args, window.kwargs), lambda each: each.meta["val"])
    window.meta = node.meta | {"val": _SLICES[node.target](*args, **kwargs)}
    node.target, node.args, node.kwargs = aten.copy_.default, (window, source), {}
    node.meta = dict(window.meta)


def _same_layout(a: fx.Node, b: fx.Node) -> bool:
    def layout(x: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and has_plain_layout(x)):
            return object()
        return x.dtype, x.device, [to_size(n) for n in (*x.shape, *x.stride(), x.storage_offset())]

    return layout(a.meta.get("val")) == layout(b.meta.get("val"))


def _is_own(node: fx.Node, inputs: bool = False) -> bool:
    """Whether it is a new tensor from an ATen op, or with `inputs`, an argument."""
    maker = producer(node)
    aliases = is_view(maker) or schemas.launches_nothing(maker.target) or schemas.is_mutable(maker.target)
    return (inputs and node.op == "placeholder") or (schemas.is_aten(maker.target) and not aliases)
