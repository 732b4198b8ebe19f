"""A rule must not replace calls that eager rejects by calls that it accepts."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from fxfuse._compat.eager import CallLog
from fxfuse._compat.rewriting import faking
from fxfuse.frontend.nodes import run_node, tensors_in, value_of
from fxfuse.frontend.rewrite.facts import Facts, Kind
from fxfuse.ir.backend import Backend
from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.lower.table import LOWERINGS
from fxfuse.lower.trial import can_ask, traced_error

aten = torch.ops.aten
# Besides the ops that are lowered, these have a miniature, and are valid on ones.
# fmt: off
_TRIED = {
    aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._softmax, aten._log_softmax, aten.native_layer_norm,
    aten.native_group_norm, aten.glu, aten.log_sigmoid_forward, aten.mse_loss, aten.smooth_l1_loss,
}
# fmt: on


def first_error(nodes: Iterable[fx.Node], facts: Facts, backend: Backend) -> str | None:
    """Eager's error for one of the ATen calls that these nodes make."""
    for node in nodes:
        results = tensors_in(value_of(node))
        if facts.info[node].kind is not Kind.PURE or not results:
            continue
        device = results[0].device
        if not (can_ask(backend) if backend.fuses_on(device) else device.type == "cpu"):
            continue
        with facts.info[node].region.entered(), faking(results[0]), CallLog() as log:
            run_node(node, value_of)
        for op, args, kwargs in log.calls:
            is_tried = op in ELEMENTWISE or op in LOWERINGS or op.overloadpacket in _TRIED
            if is_tried and (error := traced_error(op, args, kwargs, device)):
                return error
    return None
