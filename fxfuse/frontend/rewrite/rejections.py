"""A rule must not replace calls that eager rejects by calls that it accepts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.rewriting import faking
from fxfuse._compat.storage import Watch, tree_map_only
from fxfuse.frontend.nodes import run_node, tensors_in, value_of
from fxfuse.frontend.rewrite.facts import Facts, Kind
from fxfuse.ir.backend import Backend
from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.lower.table import LOWERINGS
from fxfuse.lower.trial import can_ask, traced_error

aten = torch.ops.aten
# Besides the ops that are lowered, these have a miniature, and are valid on ones.
_TRIED = {
    aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._softmax, aten._log_softmax, aten.native_layer_norm,
    aten.native_group_norm, aten.glu, aten.log_sigmoid_forward, aten.mse_loss, aten.smooth_l1_loss,
}  # fmt: skip


def first_error(nodes: Iterable[fx.Node], facts: Facts, backend: Backend) -> str | None:
    """Eager's error for one of the ATen calls that these nodes make."""
    for node in nodes:
        results = tensors_in(value_of(node))
        if facts.info[node].kind is not Kind.PURE or not results:
            continue
        device = results[0].device
        if not (can_ask(backend) if backend.fuses_on(device) else device.type == "cpu"):
            continue
        for op, args, kwargs in _aten_calls(node, facts, results[0]):
            is_tried = op in ELEMENTWISE or op in LOWERINGS or op.overloadpacket in _TRIED
            if is_tried and (error := traced_error(op, args, kwargs, device)):
                return error
    return None


def _aten_calls(node: fx.Node, facts: Facts, like: Any) -> list[tuple[Any, ...]]:
    calls = []
    with facts.info[node].region.entered(), faking(like):
        # Examples are as the graph leaves them, and autograd refuses a chunk whose base was written later.
        operands = tree_map_only(Tensor, Tensor.detach, {x: value_of(x) for x in node.all_input_nodes})
        with Watch(lambda *call: calls.append(call)):
            run_node(node, operands.__getitem__)
    return calls
