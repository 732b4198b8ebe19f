"""Tracing turns a write into a new, dense tensor. It lacks the old one's gaps, and what lay around it."""

import math
from collections.abc import Collection

from torch import Tensor, fx

from fxfuse._compat.aten import name_of
from fxfuse._compat.storage import storage_of
from fxfuse.frontend.capture.overlap import parts_in, storages_in, traced_length
from fxfuse.frontend.nodes import graph_modules, value_of
from fxfuse.ir.symbolic import hint, symbols_in

_STRIDED = ("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter")
# These copy their operand's whole storage, and keep its strides and offset.
_SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")


def sees_around_a_write(gm: fx.GraphModule, written: Collection[int]) -> bool:
    """Whether a result could show what these storages lose when they are written to."""
    origins: dict[int, tuple[fx.Node, Tensor]] = {}
    for node in gm.graph.nodes:
        for x in parts_in(node):
            if storage_of(x) in written:
                origins.setdefault(storage_of(x), (node, x))
    if any(_has_gaps(x) and not _is_given(node) for node, x in origins.values()):
        return True
    if any(_has_gaps(x) for node in viewed_through_a_copy(gm, written) for x in parts_in(node)):
        return True
    for module in graph_modules(gm):
        for node in module.graph.nodes:
            if node.all_input_nodes and name_of(node.target) in (*_STRIDED, *_SCATTERS):
                read = storages_in(node.all_input_nodes) & origins.keys()
                if any(_sees_around(node, *origins[storage]) for storage in read):
                    return True
    return False


def viewed_through_a_copy(gm: fx.GraphModule, written: Collection[int]) -> list[fx.Node]:
    """The written arguments that have a returned view, in a graph with dynamic sizes.

    AOTAutograd then gives the view the strides and offset that it had in the new tensor.
    """
    arguments = gm.graph.find_nodes(op="placeholder")
    is_argument = lambda node: any(value_of(node) is value_of(each) for each in arguments)
    views = [node for node in gm.graph.output_node().all_input_nodes if not is_argument(node)]
    viewed = storages_in(views).intersection(written)
    if not (viewed and any(symbols_in(value_of(node)) for node in gm.graph.nodes)):
        return []
    return [node for node in arguments if not viewed.isdisjoint(storages_in(node))]


def _sees_around(node: fx.Node, origin: fx.Node, whole: Tensor) -> bool:
    """`whole` is the first tensor on a storage that `node` reads, and `origin` gave it."""
    if _has_gaps(whole):
        return True
    # No guard watches an argument's offset, or the size of its storage.
    may_be_a_part = _is_given(origin) or name_of(origin.target) in _SCATTERS
    return may_be_a_part and name_of(node.target) in _STRIDED and not _stays_inside(node, whole)


def _stays_inside(node: fx.Node, whole: Tensor) -> bool:
    """Whether it is a view of only `whole`'s elements, wherever in a storage those start."""
    is_relative = len(node.args) <= 3 and "storage_offset" not in node.kwargs
    if name_of(node.target) != "as_strided" or not is_relative:
        return False
    view = value_of(node)
    if any(map(symbols_in, (view, whole, view.storage_offset(), whole.storage_offset()))):
        return False
    start = hint(view.storage_offset()) * view.itemsize - hint(whole.storage_offset()) * whole.itemsize
    return start >= 0 and start + traced_length(view) <= traced_length(whole)


def _is_given(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _has_gaps(x: Tensor) -> bool:
    return traced_length(x) > math.prod(map(hint, x.shape)) * x.itemsize
