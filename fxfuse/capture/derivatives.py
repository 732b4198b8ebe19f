"""Puts back a formula of the CPU's backward that autograd swaps for CUDA's while it is traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxfuse.lower.choice import base_of

aten = torch.ops.aten
_SELECTING = aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default


def select_gradients(graph: fx.Graph) -> None:
    """On the CPU, the elements that `x.max()` didn't pick get a gradient of zero, whatever arrives.

    Tracing records `picked * (grad / picked.sum())`, which spreads an infinite gradient to them all as NaN.
    """
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if _is_gradient_of_a_selection(node) and node.meta["val"].device.type == "cpu":
            share = node.all_input_nodes[1]
            with graph.inserting_before(node):
                zero = graph.call_function(aten.zeros_like.default, (share,))
            zero.meta = share.meta | {"val": torch.zeros_like(share.meta["val"])}
            node.target, node.args = aten.where.self, (*node.args, zero)


def _made_by(node: fx.Node) -> list[Any]:
    return [each.target for each in node.all_input_nodes]


def _is_gradient_of_a_selection(product: fx.Node) -> bool:
    if _made_by(product) != [aten.logical_or.default, aten.div.Tensor]:
        return False
    picked = product.all_input_nodes[0]
    if _made_by(picked) != [aten.eq.Tensor, aten.logical_and.default]:
        return False
    selected = base_of(picked.all_input_nodes[0].all_input_nodes[-1])
    # The nodes of an op's backward carry its number in autograd's sequence.
    return selected.target in _SELECTING and selected.meta.get("seq_nr") == product.meta.get("seq_nr")
