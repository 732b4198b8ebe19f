"""Which nodes become kernels, and the reason for each that stays in eager."""

import operator
from collections import defaultdict
from typing import Any

import networkx
import torch
from torch import fx

from fxfuse._compat import aten as schemas
from fxfuse.ir.backend import WORTH_A_KERNEL, Backend
from fxfuse.ir.dtypes import DTYPES, FLOAT8, STORABLE
from fxfuse.ir.symbolic import is_zero, stride_hints
from fxfuse.lower import (  # noqa: F401  for LOWERINGS
    barrier,
    dropout,
    gathers,
    interpolation,
    pieces,
    positions,
    reductions,
    scans,
    windows,
)
from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.lower.nodes import (
    base_of,
    has_plain_layout,
    is_view,
    operand_tensors,
    producer,
    tensors_of,
    users_of,
)
from fxfuse.lower.products import PRODUCTS, is_worth_a_kernel
from fxfuse.lower.table import ALWAYS, LOWERINGS
from fxfuse.lower.trial import TRIAL, rejection

aten = torch.ops.aten
GENERATED = "fxfuse_generated"  # in a node's meta: it is part of a larger op, so eager would be slower
# fmt: off
_MOVES = {
    aten.copy_.default, aten.cat.default, aten.stack.default, aten.slice_scatter.default,
    aten.select_scatter.default, aten.repeat.default,
}
_INDEXED = {
    aten.embedding.default, aten.index_select.default, aten.index.Tensor, aten.index_put.default,
    aten.index_copy.default,
}
# fmt: on
_LIBRARY_WORDS = {
    "attention: flash attention is the right tool": ("attention",),  # first: its names hold "dot" too
    "a matmul: cuBLAS is the right tool": ("mm", "mv", "dot", "addmm", "addmv", "bmm", "baddbmm", "addbmm"),
    "a convolution: cuDNN is the right tool": ("convolution",),
    "reads a number on the host": ("local",),
    "an accumulating scatter: it needs atomics or a sort": ("dense", "put", "scatter", "index"),
    "a scan": ("cummax", "cummin"),
    "a sort": ("sort", "topk", "median", "kthvalue", "unique"),
}


def refusal(node: fx.Node, backend: Backend) -> str | None:
    """Why no kernel can compute this node."""
    if not backend.generates_kernels:
        return "no kernels are generated"
    if node.target in PRODUCTS and not is_worth_a_kernel(node, backend, lambda x: not refusal(x, backend)):
        return _why_no_lowering(node)
    if node.target in ELEMENTWISE or node.target in LOWERINGS or node.target is aten.copy_.default:
        return tensor_refusal(node, backend) or rejection(node, backend)
    if TRIAL in node.meta and (reason := rejection(node, backend)):  # which kept it from being decomposed
        return reason
    return _why_no_lowering(node)


def _why_no_lowering(node: fx.Node) -> str:
    # torch marks attention as random, whether or not it has dropout.
    if schemas.is_random(node.target) and "attention" not in str(node.target):
        return "keeps eager's random stream"
    words = schemas.name_of(node.target).split("_") if schemas.is_aten(node.target) else []
    return next((why for why, known in _LIBRARY_WORDS.items() if set(known) & set(words)), "has no lowering")


def tensor_refusal(
    node: fx.Node, backend: Backend, decomposing: bool = False, host_operands: bool = False
) -> str | None:
    """Why no kernel can touch this node's tensors."""
    results, operands = tensors_of(node), operand_tensors(node)
    for tensor in results + operands:
        if not has_plain_layout(tensor):
            return "a sparse, quantized, nested or conjugated tensor"
        if tensor.dtype not in DTYPES and not (tensor.dtype in FLOAT8 and _takes_float8(node)):
            return f"a {str(tensor.dtype).removeprefix('torch.')} tensor"
    takes_host_scalars = host_operands or node.target in ELEMENTWISE or node.target is aten.copy_.default
    moved = [t for t in operands if not (takes_host_scalars and t.ndim == 0 and t.device.type == "cpu")]
    if elsewhere := [tensor.device for tensor in results + moved if tensor.device != backend.device]:
        return f"a tensor on {elsewhere[0]}"
    # A cat skips empty operands, and composite ops use empty tensors for statistics that they don't keep.
    if decomposing:
        filled = results[:1] + operands[:1]
    else:
        filled = results if node.target is aten.cat.default else results + operands
    if not results or any(is_zero(size) for tensor in filled for size in tensor.shape):
        return "an empty tensor"
    return None


def _takes_float8(node: fx.Node) -> bool:
    """Casts do, and so do the ops that move elements without converting them."""
    tensors = tensors_of(node) + operand_tensors(node)
    if node.target in ELEMENTWISE:  # but not from a CPU scalar, which the host would read as a number
        return ELEMENTWISE[node.target].dtypes == STORABLE and len({each.device for each in tensors}) == 1
    if node.target is aten.index_put.default and any(node.args[3:]):  # it accumulates
        return False
    if node.target in _INDEXED:
        tensors = [each for each in tensors if each.dtype not in (torch.int32, torch.int64)]
    return node.target in _MOVES | _INDEXED and len({each.dtype for each in tensors}) == 1


def weight(node: fx.Node) -> float:
    """How many primitive ops a node counts as."""
    marked = node.meta.get("custom", {}).get(WORTH_A_KERNEL)
    if (marked or node.meta.get(GENERATED)) and not schemas.only_allocates(node.target):
        return ALWAYS
    if node.target in ELEMENTWISE and _changes_layout(node):
        return ALWAYS  # a tiled transpose beats eager's, which reads or writes uncoalesced
    entry: Any = ELEMENTWISE.get(node.target) or LOWERINGS.get(node.target)
    return entry.weight if entry else 1


def _changes_layout(node: fx.Node) -> bool:
    """Whether its full-sized tensors are contiguous along different dimensions, or it only packs one."""
    result = node.meta["val"]
    layouts = [
        stride_hints(tensor) for tensor in (result, *operand_tensors(node)) if tensor.ndim == result.ndim
    ]
    full = [each for each in layouts if each and each.keys() == layouts[0].keys() and all(each.values())]
    if node.target is aten.clone.default and len(layouts) == 2 and layouts[0] != layouts[1]:
        return True
    return len({min(each, key=each.__getitem__) for each in full}) > 1


def choose_eager(graph: fx.Graph, backend: Backend, threshold: int) -> dict[fx.Node, str]:
    """The reason for each node that can't be fused, or whose region is too small to be worth it."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    computing = [node for node in calls if not is_view(node) and node.target is not operator.getitem]
    eager = {node: reason for node in computing if (reason := refusal(node, backend))}
    fusible = [node for node in computing if node not in eager]
    regions = networkx.utils.UnionFind(fusible)
    for node in fusible:
        if weight(node) == 0 and any(user in eager or user.op == "output" for user in users_of(node)):
            eager[node] = "only allocates"
            continue
        for source in map(base_of, node.all_input_nodes):
            if tensors_of(source):  # joins those that share an operand, too
                regions.union(node, source if producer(source) in eager else producer(source))
    totals: dict[fx.Node, float] = defaultdict(float)
    for node in fusible:
        totals[regions[node]] += weight(node)
    small = f"its region has fewer ops than fusion_threshold={threshold}"
    return {node: small for node in fusible if totals[regions[node]] < threshold} | eager
