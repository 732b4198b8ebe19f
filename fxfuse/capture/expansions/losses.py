"""Losses. Cross-entropy arrives as log-softmax and the negative log likelihood."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.aot import decomposition
from fxfuse.capture.expansions.table import EXPANSIONS, expands, wide

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)  # ATen's values for `reduction`


def _classes(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The dimension of classes, which targets count, a class for each that is safe to read, its weight."""
    dim = min(x.ndim - 1, 1)
    target = target.long().reshape(1) if x.ndim == 1 else target.long().unsqueeze(dim)
    counted = target != ignored
    safe = torch.where(counted, target, 0)
    weights = counted if weight is None else torch.where(counted, wide(weight)[safe], 0)
    return dim, counted, safe, weights


@expands(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    dim, counted, safe, weights = _classes(x, target, weight, ignore_index)
    picked = -wide(x.gather(dim, safe))
    losses = torch.where(counted, picked if weight is None else picked * weights, 0)
    if reduction == NONE and x.ndim > 1:
        return losses, None
    total = weights.to(losses.dtype).sum()
    return losses.sum() / total if reduction == MEAN else losses.sum(), total


@expands(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Tensor:
    dim, counted, safe, weights = _classes(x, target, weight, ignore_index)
    grad = grad / total if reduction == MEAN else grad.unsqueeze(dim) if grad.ndim and x.ndim > 1 else grad
    grad = -grad if weight is None else (-wide(grad) * weights).to(grad.dtype)
    classes = torch.arange(x.size(dim), device=x.device, dtype=torch.int32).reshape(
        -1, *[1] * (x.ndim - dim - 1)
    )
    return torch.where(classes == safe.int(), torch.where(counted, grad, 0), 0)


for _op in (
    aten.mse_loss,
    aten.mse_loss_backward,
    aten.smooth_l1_loss,
    aten.smooth_l1_loss_backward,
    aten.huber_loss,
    aten.huber_loss_backward,
    aten.soft_margin_loss,
    aten.soft_margin_loss_backward,
    aten.binary_cross_entropy_with_logits,
    aten.binary_cross_entropy_backward,
):
    EXPANSIONS[_op.default] = decomposition(_op.default)
