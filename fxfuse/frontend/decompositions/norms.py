"""Layer, RMS, group and batch norm. Instance norm arrives as batch norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.decompositions.table import CPU_DECOMPOSITIONS, decomposes, wide
from fxfuse.lower.table import need

aten = torch.ops.aten
Maybe = Tensor | None


def _standardize(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, tuple(dims), correction=0, keepdim=True)
    return mean, variance, (variance + eps).rsqrt()


def _scaled(x: Tensor, weight: Maybe, bias: Maybe = None) -> Tensor:
    x = x if weight is None else x * wide(weight)
    return x if bias is None else x + wide(bias)


def _total(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.sum(tuple(dims)) if dims else x


def _wanted(mask: Sequence[bool], *results: Tensor) -> list[Maybe]:
    return [result if wanted else None for wanted, result in zip(mask, results)]


def _last_dims(x: Tensor, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    dims = list(range(x.ndim))
    return dims[: -len(shape)], dims[-len(shape) :]


@decomposes(aten.native_layer_norm.default)
def layer_norm(x: Tensor, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float) -> Any:
    x = wide(x)
    mean, _, rstd = _standardize(x, _last_dims(x, shape)[1], eps)
    return _scaled((x - mean) * rstd, weight, bias), mean, rstd


@decomposes(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Maybe,
    bias: Maybe,
    mask: Any,
) -> Any:
    (rows, row), grad, rstd = _last_dims(x, shape), wide(grad), wide(rstd)
    normal, scaled = (wide(x) - wide(mean)) * rstd, _scaled(grad, weight)
    centred = scaled - scaled.mean(row, keepdim=True) - normal * (scaled * normal).mean(row, keepdim=True)
    return _wanted(mask, centred * rstd, _total(grad * normal, rows), _total(grad, rows))


@decomposes(aten._fused_rms_norm.default)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Maybe, eps: float | None) -> Any:
    x = wide(x)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = ((x * x).mean(_last_dims(x, shape)[1], keepdim=True) + eps).rsqrt()
    return _scaled(x * rstd, weight), rstd


@decomposes(aten._fused_rms_norm_backward.default)
def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Maybe, mask: Any
) -> Any:
    (rows, row), grad = _last_dims(x, shape), wide(grad)
    normal, scaled = wide(x) * rstd, _scaled(grad, weight)
    centred = scaled - normal * (scaled * normal).mean(row, keepdim=True)
    return _wanted(mask, centred * rstd, _total(grad * normal, rows))


def _grouped(x: Maybe, groups: int) -> Any:
    """As [batch, group, channel in the group, position], or a part of that for a parameter."""
    if x is None:
        return None
    if x.ndim == 1:
        return wide(x).reshape(groups, -1, 1)
    return wide(x).reshape(x.size(0), groups, x.size(1) // groups, -1)


@decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Maybe, bias: Maybe, n: int, c: int, positions: int, groups: int, eps: float
) -> Any:
    grouped = _grouped(x, groups)
    mean, _, rstd = _standardize(grouped, (2, 3), eps)
    result = _scaled((grouped - mean) * _scaled(rstd, _grouped(weight, groups)), None, _grouped(bias, groups))
    return result.reshape(x.shape), mean, rstd


@decomposes(aten.native_group_norm_backward.default)
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Maybe,
    n: int,
    c: int,
    positions: int,
    groups: int,
    mask: Any,
) -> Any:
    grad, weight, mean, rstd = (_grouped(each, groups) for each in (grad, weight, mean, rstd))
    normal = (_grouped(x, groups) - mean) * rstd
    plain, along = grad.sum(3, keepdim=True), (grad * normal).sum(3, keepdim=True)
    shift, slope = (_scaled(each, weight).mean(2, keepdim=True) / positions for each in (plain, along))
    result = (_scaled(grad, weight) - shift - normal * slope) * rstd
    return _wanted(mask, result.reshape(x.shape), along.sum(0), plain.sum(0))


def _per_channel(parameter: Maybe, x: Tensor) -> Any:
    return None if parameter is None else wide(parameter).reshape(-1, *[1] * (x.ndim - 2))


def _others(x: Tensor) -> tuple[list[int], Any]:
    """The dimensions that aren't channels, and how many positions they have."""
    dims = [0, *range(2, x.ndim)]
    return dims, math.prod(x.size(dim) for dim in dims)


@decomposes(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    means: Maybe,
    variances: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    x, (dims, count) = wide(x), _others(x)
    if training:
        mean, variance, rstd = _standardize(x, dims, eps)
        if means is not None and variances is not None:
            means = wide(means) * (1 - momentum) + mean.flatten() * momentum
            unbiased = variance + variance / (count - 1)  # `variance * count` could overflow
            variances = wide(variances) * (1 - momentum) + unbiased.flatten() * momentum
    else:
        need(means is not None, "has no statistics")
        mean, rstd = _per_channel(means, x), (_per_channel(variances, x) + eps).rsqrt()
    result = _scaled((x - mean) * _scaled(rstd, _per_channel(weight, x)), None, _per_channel(bias, x))
    return result, mean, rstd, means, variances


def _is_packed(x: Tensor) -> bool:
    return x.is_contiguous() or (x.ndim > 3 and x.movedim(1, -1).is_contiguous())


@decomposes(aten._native_batch_norm_legit_functional.default, table=CPU_DECOMPOSITIONS)
def batch_norm_on_cpu(x: Tensor, weight: Maybe, bias: Maybe, means: Maybe, *rest: Any) -> Any:
    _, training, momentum, _ = rest
    if x.dtype == torch.float32 and not _is_packed(x):
        x = x.double()  # its general kernel keeps the variance in float64, where it can't overflow
    result, mean, rstd, updated, variances = batch_norm(x, weight, bias, means, *rest)
    if training and means is not None:
        # It adds a channel up, so an infinity makes the running mean infinite, where CUDA's is NaN.
        from_sum = wide(means) * (1 - momentum) + wide(x).mean(_others(x)[0]) * momentum
        updated = torch.where(updated.isnan(), from_sum, updated)
    return result, mean, rstd, updated, variances


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_alone(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest)


@decomposes(aten._native_batch_norm_legit.no_stats, table=CPU_DECOMPOSITIONS)
def batch_norm_alone_on_cpu(x: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
    return batch_norm_on_cpu(x, weight, bias, None, None, *rest)


@decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_frozen(
    x: Tensor, weight: Maybe, bias: Maybe, means: Tensor, variances: Tensor, momentum: float, eps: float
) -> Any:
    return batch_norm(x, weight, bias, means, variances, False, momentum, eps)


@decomposes(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Maybe,
    means: Maybe,
    variances: Maybe,
    saved_mean: Maybe,
    saved_rstd: Maybe,
    training: bool,
    eps: float,
    mask: Any,
) -> Any:
    grad, (dims, count) = wide(grad), _others(x)
    rstd = _per_channel(saved_rstd, x) if training else (_per_channel(variances, x) + eps).rsqrt()
    centred = wide(x) - _per_channel(saved_mean if training else means, x)
    plain, along = grad.sum(dims, keepdim=True), (grad * centred).sum(dims, keepdim=True) * rstd
    if training:
        grad = grad - plain / count - centred * (along * rstd / count)
    return _wanted(mask, grad * _scaled(rstd, _per_channel(weight, x)), along, plain)


@decomposes(aten.native_batch_norm_backward.default, table=CPU_DECOMPOSITIONS)
def batch_norm_backward_on_cpu(grad: Tensor, x: Tensor, *rest: Any) -> Any:
    """It adds float32 up in float64."""
    return batch_norm_backward(grad.double() if grad.dtype == torch.float32 else grad, x, *rest)
