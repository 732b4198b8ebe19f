"""Softmax and its kin. The backward can recompute them from two numbers for each row."""

import math

import torch
from torch import Tensor

from fxfuse.frontend.decompositions.table import decomposes, wide
from fxfuse.lower.table import need

aten = torch.ops.aten


def _statistics(x: Tensor, dims: int | list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Scheduling knows this form, and makes one pass of it when a row is too long to hold."""
    top = x.amax(dims, keepdim=True)
    shifted = x - top
    powers = shifted.exp()
    return top, shifted, powers, powers.sum(dims, keepdim=True)


@decomposes(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    *_, powers, total = _statistics(wide(x), dim)
    return powers * total.reciprocal()


@decomposes(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    top, _, powers, total = _statistics(wide(x.to(dtype or x.dtype)), dim)
    return (powers * total.reciprocal()).masked_fill(top == -math.inf, 0)


@decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    _, shifted, _, total = _statistics(wide(x), dim)
    return shifted - total.log()


@decomposes(aten.logsumexp.default)
def logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    need(x.is_floating_point(), "an integer tensor")
    top, _, _, total = _statistics(wide(x), dims)
    return torch.where(top.isinf(), top, total.log() + top)


@decomposes(aten._softmax_backward_data.default)
def softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad, output = wide(grad), wide(output)
    return output * (grad - (grad * output).sum(dim, keepdim=True))


@decomposes(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad = wide(grad)
    return grad - wide(output).exp() * grad.sum(dim, keepdim=True)
