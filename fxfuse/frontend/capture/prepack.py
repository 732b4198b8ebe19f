"""Under `freeze`, the CPU's matmuls and convolutions get weights in the order that the library reads.

A packed call adds a long run of terms one after another. In float32 that had up to 2.3 times the error of
eager's matmul, and 5 times that of its convolution, so there it stands in only for a call that adds alike.
In bfloat16, the result's own rounding is far larger.
"""

import itertools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import onednn
from fxfuse._compat.aten import named_arguments
from fxfuse.ir.symbolic import traced_value
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.nodes import has_plain_layout, operand_tensors

aten = torch.ops.aten
PACKED = "a packed weight"  # its traced value: no fake tensor can stand for one
# Both are from timings on a Zen 5. A call of oneDNN costs some 10 µs more than one of MKL, and one row only
# streams the weight, in whatever order.
FEWEST_PRODUCTS, FEWEST_ROWS = 1 << 21, 2
LEAST_DYNAMIC_SIZE = 2  # Dynamo compiles again for 0 and 1


def prepack(graph: fx.Graph, constants: Collection[fx.Node], eager: Collection[fx.Node]) -> None:
    """Each packing is a node of its own, which depends only on the weight."""
    for node in [node for node in graph.nodes if node in eager and node not in constants]:
        with graph.inserting_before(node):
            if node.target in (aten.mm.default, aten.addmm.default) and _is_supported(node):
                _pack_matmul(node, constants)
            elif node.target is aten.convolution.default and _is_supported(node):
                _pack_convolution(node, constants)


def _is_supported(node: fx.Node) -> bool:
    result = node.meta["val"]
    alike = lambda x: x.dtype == result.dtype and x.device.type == "cpu" and has_plain_layout(x)
    known = lambda x: None not in _sizes(x)
    return all(alike(x) and known(x) for x in (result, *operand_tensors(node))) and onednn.packs(result.dtype)


def _sizes(x: Tensor) -> list[int]:
    return list(map(traced_value, x.shape))


def _is_a_row(bias: fx.Node | None, length: int) -> bool:
    return bias is None or (_sizes(bias.meta["val"]) == [length] and bias.meta["val"].is_contiguous())


def _pack_matmul(node: fx.Node, constants: Collection[fx.Node]) -> None:
    operands: Any = (None, *node.args)
    bias, x, weight = operands[-3:]
    (rows, terms), columns = _sizes(x.meta["val"]), _sizes(weight.meta["val"])[1]
    pays = rows >= FEWEST_ROWS and rows * terms * columns >= FEWEST_PRODUCTS
    plain = not node.kwargs and _is_a_row(bias, columns)
    if pays and plain and weight in constants and node.meta["val"].dtype is torch.bfloat16:
        transposed = _add(node, aten.t.default, (weight,), weight.meta["val"].t())
        packed = _add(node, onednn.pack_linear(), (transposed, rows), PACKED)
        node.target, node.args = onednn.linear(), (x, packed, bias, *onednn.NO_EPILOGUE)


def _pack_convolution(node: fx.Node, constants: Collection[fx.Node]) -> None:
    given = named_arguments(aten.convolution.default, node.args, node.kwargs)
    x, weight, bias, traced = given["input"], given["weight"], given["bias"], node.meta["val"]
    channels, *window = _sizes(weight.meta["val"])
    pays = math.prod(_sizes(traced) + window) >= FEWEST_PRODUCTS
    fixed = set(node.all_input_nodes) <= {x, weight, bias}  # no stride or padding is a dynamic size
    plain = fixed and traced.ndim == 4 and not given["transposed"] and _is_a_row(bias, channels)
    if not (pays and plain and weight in constants):
        return
    if traced.dtype is torch.float32 and not _adds_as_eager(given):
        return
    form = [given[name] for name in ("padding", "stride", "dilation", "groups")]
    packed = _add(node, onednn.pack_convolution(), (weight, *form, _sizes(x.meta["val"])), PACKED)
    # It takes and gives channels last. Copies to and from that fuse with their neighbours, and often cancel.
    if not _is_channels_last(x.meta["val"]):
        x = _add(node, aten.clone.default, (x,), _channels_last(x.meta["val"]))
        x.kwargs, x.meta[GENERATED] = {"memory_format": torch.channels_last}, True
    arguments = x, packed, bias, *form, *onednn.NO_EPILOGUE
    if _is_channels_last(traced):
        node.target, node.args, node.kwargs = onednn.convolution(), arguments, {}
    else:
        node.args = (_add(node, onednn.convolution(), arguments, _channels_last(traced)),)
        node.target, node.kwargs = aten.clone.default, {"memory_format": torch.contiguous_format}
        node.meta[GENERATED] = True


def _adds_as_eager(given: dict[str, Any]) -> bool:
    """Eager gives small inputs to MKL, so it is asked about the smallest that this graph may get."""
    x, weight = given["input"].meta["val"], given["weight"].meta["val"]
    window = (
        step * (size - 1) + 1 for step, size in zip(itertools.cycle(given["dilation"]), weight.shape[2:])
    )
    least = LEAST_DYNAMIC_SIZE, weight.shape[1] * given["groups"], *window
    sizes = [size if isinstance(size, int) else bound for size, bound in zip(x.shape, least)]
    smallest = x.new_empty_strided(sizes, list(map(traced_value, x.stride())))
    form = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    return onednn.convolves_channels_last(smallest, weight, *(given[name] for name in form))


def _is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last)


def _channels_last(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def _add(beside: fx.Node, op: Any, args: tuple, traced: Any) -> fx.Node:
    node = beside.graph.call_function(op, args)
    node.meta = {"val": traced, "stack_trace": beside.stack_trace}
    return node
