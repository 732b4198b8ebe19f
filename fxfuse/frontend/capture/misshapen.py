"""Finds the calls to which tracing gives another shape or dtype than eager does."""

import torch
from torch import Tensor, fx

from fxfuse._compat.aten import name_of
from fxfuse._compat.modes import any_autocast
from fxfuse._compat.rewriting import ENTER_AUTOCAST
from fxfuse.frontend.nodes import tensors_given, value_of
from fxfuse.ir.steps import leaves

_NORMS = "norm", "linalg_norm", "linalg_vector_norm"
_PARAMETERS = "input", "order", "dim", "keepdim"  # of them all, by position
_LOSSES = "huber_loss", "soft_margin_loss"


def has_misshapen_result(gm: fx.GraphModule) -> bool:
    calls = [(name_of(node.target), node) for node in gm.graph.nodes if node.op.startswith("call_")]
    autocast = any_autocast() or any(node.target is ENTER_AUTOCAST for _, node in calls)
    return any(
        (name in _NORMS and _keeps_a_dimension(node)) or (name in _LOSSES and _is_promoted(node, autocast))
        for name, node in calls
    )


def _is_promoted(loss: fx.Node, autocast: bool) -> bool:
    """Eager keeps the input's dtype, unless autocast widens it. Tracing takes a wider target's."""
    given, result = value_of(loss.args[0] if loss.args else loss.kwargs.get("input")), value_of(loss)
    if not (isinstance(given, Tensor) and isinstance(result, Tensor)):
        return False
    return result.dtype != given.dtype and not (autocast and result.dtype == torch.float32)


def _keeps_a_dimension(norm: fx.Node) -> bool:
    """torch 2.11 traces `x.norm(dim=-1)` as if with `keepdim`, if that dimension has size 1."""
    given = dict(zip(_PARAMETERS, norm.args)) | dict(norm.kwargs)
    operands, result = tensors_given(norm), value_of(norm)
    if given.get("keepdim") or given.get("dim") is None or not (operands and isinstance(result, Tensor)):
        return False
    return result.ndim > max(operands[0].ndim - len(leaves([given["dim"]])), 0)
