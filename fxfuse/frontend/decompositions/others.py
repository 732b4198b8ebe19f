"""Pooling, and activations with several results or operands of another shape."""

from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.decompositions.table import decomposes, wide
from fxfuse.lower.table import need
from fxfuse.lower.windows import Window

aten = torch.ops.aten


@decomposes(aten.max_pool2d_with_indices.default)
def max_pool(x: Tensor, *pooling: Any) -> Any:
    """Passes the indices through a narrow form, so that the backward can save that in their place."""
    window, width = Window.of(*pooling), x.size(-1)
    result, indices = aten.max_pool2d_with_indices(x, *pooling)
    rows, columns = (
        torch.arange(count, device=x.device) * step - pad
        for count, step, pad in zip(result.shape[-2:], window.stride, window.padding)
    )
    corners = rows[:, None] * width + columns
    down, across = ((taps - 1) * gap for taps, gap in zip(window.size, window.dilation))
    farthest = down * width + across
    need(isinstance(width, int) and farthest < 2**15, "a wide image")
    return result, (indices - corners).to(torch.uint8 if farthest < 2**8 else torch.int16) + corners


def _even_window(x: Tensor, pooled: Any) -> list[int]:
    pairs = list(zip(x.shape[-2:], pooled))
    need(all(isinstance(n, int) and isinstance(m, int) and n % m == 0 for n, m in pairs), "uneven windows")
    return [n // m for n, m in pairs]


@decomposes(aten._adaptive_avg_pool2d.default)
def adaptive_avg_pool(x: Tensor, size: Any) -> Tensor:
    height, width = _even_window(x, size)
    return x.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).mean((-3, -1))


@decomposes(aten._adaptive_avg_pool2d_backward.default)
def adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    height, width = _even_window(x, grad.shape[-2:])
    share = (wide(grad) / (height * width))[..., None, :, None]
    return share.expand(*grad.shape[:-1], height, grad.size(-1), width).reshape(x.shape)


@decomposes(aten.log_sigmoid_forward.default)
def log_sigmoid(x: Tensor) -> Any:
    x = wide(x)
    small = (-x.abs()).exp()
    return x.clamp(max=0) - small.log1p(), small


@decomposes(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    """CUDA ignores the buffer and leaves it empty, and an op on an empty tensor would stay in eager."""
    need(buffer.numel() == 0, "has its buffer")
    return aten.log_sigmoid_backward(grad, x, x)


@decomposes(aten.glu.default)
def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = wide(x).chunk(2, dim)
    return value * gate.sigmoid()


@decomposes(aten.glu_backward.default)
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = x.chunk(2, dim)
    opening = gate.sigmoid()  # eager rounds this, too
    slope = (1 - wide(opening)) * wide(opening) * wide(grad) * wide(value)
    return torch.cat([opening * grad, slope.to(x.dtype)], dim)


@decomposes(aten._prelu_kernel_backward.default)
def prelu_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    return torch.where(x > 0, grad, weight * grad), torch.where(x > 0, 0, x * grad)


@decomposes(aten.threshold_backward.default)
def relu_backward(grad: Tensor, x: Tensor, threshold: Any) -> Tensor:
    """The backward can then save the mask, in the place of x."""
    need(isinstance(threshold, int | float) and threshold == 0, "a threshold that may be rounded")
    need(grad.dtype == x.dtype and x.is_floating_point(), "its operands differ")
    return torch.where(x <= 0, grad.new_zeros(()), grad)


@decomposes(aten.pixel_shuffle.default)
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    parts = x.unflatten(-3, (-1, factor, factor)).movedim((-4, -3), (-3, -1))
    return parts.flatten(-2).flatten(-3, -2)


@decomposes(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    parts = x.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor))
    return parts.movedim((-3, -1), (-4, -3)).flatten(-5, -3)
