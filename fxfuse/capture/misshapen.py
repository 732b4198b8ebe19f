"""Finds the calls to which tracing gives another shape than eager does."""

from __future__ import annotations

from torch import Tensor, fx

from fxfuse._compat.aten import name_of
from fxfuse.ir.steps import leaves
from fxfuse.rewrite.facts import value_of

_NORMS = "norm", "linalg_norm", "linalg_vector_norm"
_PARAMETERS = "input", "order", "dim", "keepdim"  # of them all, by position


def has_misshapen_norm(gm: fx.GraphModule) -> bool:
    """torch 2.11 traces `x.norm(dim=-1)` as if with `keepdim`, if that dimension has size 1."""
    return any(name_of(node.target) in _NORMS and _keeps_a_dimension(node) for node in gm.graph.nodes)


def _keeps_a_dimension(norm: fx.Node) -> bool:
    given = dict(zip(_PARAMETERS, norm.args)) | dict(norm.kwargs)
    operands = [each for each in map(value_of, norm.all_input_nodes) if isinstance(each, Tensor)]
    result = value_of(norm)
    if given.get("keepdim") or given.get("dim") is None or not (operands and isinstance(result, Tensor)):
        return False
    return result.ndim > max(operands[0].ndim - len(leaves([given["dim"]])), 0)
