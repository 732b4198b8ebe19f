"""Losses. Cross-entropy arrives as log-softmax and the negative log likelihood."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.aot import decomposition
from fxfuse.frontend.decompositions.table import CPU_DECOMPOSITIONS, decomposes, wide

aten = torch.ops.aten
NONE, MEAN, SUM = range(3)  # ATen's values for `reduction`
LEAST_VARIANCE = 1e-12  # ATen's floor for p * (1 - p). In float16 it is zero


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


@decomposes(aten.nll_loss2d_forward.default)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    dim, counted, safe, weights = _classes(x, target, weight, ignore_index)
    picked = -x.gather(dim, safe)
    losses = wide(torch.where(counted, picked if weight is None else (picked * weights).to(x.dtype), 0))
    if reduction == NONE and x.ndim > 1:
        return losses, None
    total = weights.to(losses.dtype).sum()
    return losses.sum() / total if reduction == MEAN else losses.sum(), total


@decomposes(aten.nll_loss_forward.default)
def nll_loss_on_cuda(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """The mean of a lone sample is its unweighted loss, and so is 0, not NaN, if the sample is ignored."""
    if x.ndim > 1 or reduction != MEAN:
        return nll_loss(x, target, weight, reduction, ignore_index)
    _, total = nll_loss(x, target, weight, SUM, ignore_index)
    unweighted, counted = nll_loss(x, target, None, SUM, ignore_index)
    return torch.where((total == 0) & (counted != 0), math.nan, unweighted), total


@decomposes(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, table=CPU_DECOMPOSITIONS)
def nll_loss_on_cpu(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """A mean is the quotient of two sums in the tensor's own dtype, where they may overflow."""
    if reduction != MEAN:
        return nll_loss(x, target, weight, reduction, ignore_index)
    loss, total = (each.to(x.dtype) for each in nll_loss(x, target, weight, SUM, ignore_index))
    return loss / total, total


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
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
    classes = torch.arange(x.size(dim), device=x.device, dtype=torch.int32)
    classes = classes.reshape(-1, *[1] * (x.ndim - dim - 1))
    return torch.where(classes == safe.int(), torch.where(counted, grad, 0), 0)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _share(x: Tensor, reduction: int) -> float:
    """How much each element's loss counts in the result."""
    return 1 / x.numel() if reduction == MEAN else 1.0


def _distance_loss(op: Any, x: Tensor, target: Tensor, reduction: int = MEAN, *rest: Any) -> Tensor:
    """Eager rounds each element's loss, which may overflow there, before it adds them up."""
    return _reduced(decomposition(op)(x, target, NONE, *rest), reduction)


for _op in (aten.mse_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default):
    decomposes(_op)(functools.partial(_distance_loss, _op))


@decomposes(aten.mse_loss_backward.default)
def mse_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return (x - target) * (2 * _share(x, reduction)) * grad


@decomposes(aten.smooth_l1_loss_backward.default)
def smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    slope = ((wide(x) - wide(target)) / beta).clamp(-1, 1)  # which keeps a NaN, as `sign` wouldn't
    return slope * _share(x, reduction) * wide(grad)


@decomposes(aten.soft_margin_loss.default)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    """Eager makes this and its gradient of these very ops, so they overflow where its do."""
    return _reduced((-x * target).to(x.dtype).exp().log1p(), reduction)


@decomposes(aten.soft_margin_loss_backward.default)
def soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    odds = (-target * x).exp()
    return target * odds * -_share(x, reduction) / (odds + 1) * grad


@decomposes(aten.binary_cross_entropy_backward.default)
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    slope = grad * (x - target) / ((1 - x) * x).clamp(min=LEAST_VARIANCE)
    slope = slope if weight is None else slope * weight
    return slope / x.numel() if reduction == MEAN else slope


for _op in (aten.huber_loss_backward.default, aten.binary_cross_entropy_with_logits.default):
    decomposes(_op)(decomposition(_op))
