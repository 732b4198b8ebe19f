"""Gives results eager's strides, for the few composite ops whose kernels choose a memory format.

Kernels write the layout that tracing recorded, and views of an eager call's result are made for it.
"""

import torch
from torch import Tensor, fx

from fxfuse._compat.aot import memory_format_of
from fxfuse.frontend.nodes import value_of
from fxfuse.frontend.rewrite.canonicalize import TorchCall, call_of
from fxfuse.ir.steps import leaves
from fxfuse.ir.symbolic import hint

_BATCH_NORMS = "batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"


def match_layouts(gm: fx.GraphModule) -> None:
    graph, before = gm.graph, len(gm.graph.nodes)
    for node in list(graph.nodes):
        traced = value_of(node)
        if not (isinstance(traced, Tensor) and traced.ndim > 1 and traced.layout == torch.strided):
            continue
        if not (call := call_of(node)):
            continue
        if call.op == "rrelu" and not call.inplace:
            # Eager's result is row-major. That of the form that tracing records follows its operand.
            operand = call.args[0]
            with graph.inserting_before(node):
                node.replace_input_with(operand, _formatted(operand, "clone", torch.contiguous_format))
        elif (wanted := _cpu_format(node, call, traced)) and not traced.is_contiguous(memory_format=wanted):
            with graph.inserting_after(node):
                formatted = _formatted(node, "contiguous", wanted)
            for user in [user for user in node.users if user is not formatted]:
                user.replace_input_with(node, formatted)
    if len(graph.nodes) > before:
        gm.recompile()


def _formatted(node: fx.Node, method: str, memory_format: torch.memory_format) -> fx.Node:
    made = node.graph.call_method(method, (node,), {"memory_format": memory_format})
    made.meta = node.meta | {"example_value": getattr(value_of(node), method)(memory_format=memory_format)}
    return made


def _cpu_format(node: fx.Node, call: TorchCall, traced: Tensor) -> torch.memory_format | None:
    if traced.device.type != "cpu":
        return None
    parent = node.args[0] if call.op == "getitem" and node.args[1] == 0 else None
    if isinstance(parent, fx.Node) and isinstance(value_of(parent), tuple):
        call = call_of(parent) or call
    given = [*call.args, *call.kwargs.values()]
    if not (given and isinstance(first := value_of(given[0]), Tensor)):
        return None
    from_edges = call.op == "pad" and any(mode in given for mode in ("reflect", "replicate"))
    if call.op == "roll" and len(given) > 2:
        return torch.contiguous_format if _has_whole_turn(call, first) else memory_format_of(first)
    if call.op in (*_BATCH_NORMS, "group_norm") or from_edges:
        return memory_format_of(first)
    return torch.contiguous_format if call.op == "log_sigmoid" else None


def _has_whole_turn(roll: TorchCall, x: Tensor) -> bool:
    """The CPU joins two slices for each dimension. An empty one makes the result contiguous."""
    form = roll.forms()[0]
    shifts, dims = (map(value_of, leaves([form.get(name, [])])) for name in ("shifts", "dims"))
    return any(hint(shift) % max(hint(x.shape[dim]), 1) == 0 for shift, dim in zip(shifts, dims))
