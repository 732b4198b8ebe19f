"""Gives results eager's strides, for the few ops whose fake kernels predict others.

Kernels write the layout that tracing recorded, and views of an eager call's result are made for it.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from fxfuse._compat.aot import memory_format_of
from fxfuse._compat.aten import name_of


def match_layouts(gm: fx.GraphModule) -> None:
    for node in list(gm.graph.nodes):
        traced = node.meta.get("example_value")
        if not (isinstance(traced, Tensor) and traced.ndim > 1 and traced.layout == torch.strided):
            continue
        wanted = node.op in ("call_function", "call_method") and _eager_format(node, traced)
        if wanted and not traced.is_contiguous(memory_format=wanted):
            users = list(node.users)
            with gm.graph.inserting_after(node):
                packed = gm.graph.call_method("contiguous", (node,), {"memory_format": wanted})
            packed.meta = node.meta | {"example_value": traced.contiguous(memory_format=wanted)}
            for user in users:
                user.replace_input_with(node, packed)
            gm.recompile()


def _eager_format(node: fx.Node, traced: Tensor) -> torch.memory_format | None:
    name, first = name_of(node.target), node.args[0] if node.args else None
    first = first.meta.get("example_value") if isinstance(first, fx.Node) else first
    if name == "pow" and not isinstance(first, Tensor):
        return torch.contiguous_format
    if traced.device.type != "cpu" or not isinstance(first, Tensor):
        return None
    given = [*node.args, *node.kwargs.values()]
    from_edges = name == "pad" and any(mode in given for mode in ("reflect", "replicate"))
    if name in ("batch_norm", "group_norm") or (name == "roll" and len(given) > 2) or from_edges:
        return memory_format_of(first)
    return torch.contiguous_format if name == "log_sigmoid" else None
