"""How composite ops are traced, where torch's default isn't what eager would run."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat import aot
from fxfuse.ir.symbolic import is_expanded, slowest_first

aten = torch.ops.aten
_NEAREST = "upsample_nearest", "_upsample_nearest_exact"
_UPSAMPLERS = [f"{kind}{rank}d" for kind in _NEAREST for rank in (1, 2, 3)]
_UPSAMPLERS += ["upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"]


def _upsample(op: Any, x: Tensor, size: Any, *rest: Any) -> Tensor:
    """C++ would do the same, but would fix a dynamic size."""
    *flags, scales = rest
    return op(x, aot.upsampled_size(x.shape, size, scales), *flags, *(scales or ()))


def _upsample_backward_layout(grad: Tensor, size: Any, input_size: Any, *_: Any, **__: Any) -> Tensor:
    """The C++ meta kernels take no dynamic sizes."""
    memory_format = aot.memory_format_of(grad)
    return torch.empty(input_size, dtype=grad.dtype, device=grad.device, memory_format=memory_format)


def _scatter_layout(base: Tensor, *_: Any, **__: Any) -> Tensor:
    """Eager keeps the base's strides unless it is expanded. torch 2.11's meta kernels keep them even then."""
    return base.clone() if is_expanded(base) else aot.clone_with_strides(base)


def _bernoulli_in_place(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
    """Eager draws in the order of memory. The functional form would draw row by row."""
    order = slowest_first(x)
    drawn = aten.bernoulli.p(x.permute(order), p, generator=generator)
    return x.copy_(drawn.permute([order.index(dim) for dim in range(x.ndim)]))


def _in_place(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's traced form would let the tensor grow. If this raises, the graph runs in eager."""
    result = op(x, *args, **kwargs)
    if result.shape != x.shape or result.dtype != x.dtype:
        raise RuntimeError(f"{op} in place would change its tensor's shape or dtype")
    return x.copy_(result)


def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    """torch's traced forms skip eager's checks. A gather checks the classes, and still fuses."""
    if x.dtype != torch.int64 or num_classes <= 0:
        return aot.native_composite(aten.one_hot.default, x, num_classes)
    classes = torch.arange(num_classes, device=x.device)
    return (classes.gather(0, x.flatten()).view(*x.shape, 1) == classes).long()


def _max_pool1d(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The CPU has a kernel of its own, for floats only. A trace gets the two-dimensional one."""
    if x.is_cpu and not x.is_floating_point() and not x.is_quantized:
        raise NotImplementedError(f"max_pool1d is not implemented for {x.dtype} on the CPU")
    return aot.native_composite(aten.max_pool1d.default, x, *args, **kwargs)


# While tracing, torch swaps these for Python decompositions, which are slower, give other bits or check less.
AS_IN_EAGER: dict[Any, Any] = {
    aten.bernoulli_.float: _bernoulli_in_place,
    aten.addr_.default: functools.partial(_in_place, aten.addr.default),
    aten.masked_scatter_.default: functools.partial(_in_place, aten.masked_scatter.default),
    aten.max_pool1d.default: _max_pool1d,
    aten.one_hot.default: _one_hot,
    aten.dropout.default: None,
    aten.hardshrink.default: None,
    aten.softshrink.default: None,
    aten.multi_margin_loss.default: None,
    aten.multilabel_margin_loss_forward.default: None,
}
_SCATTERS = aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default
LAYOUTS: dict[Any, Any] = dict.fromkeys(_SCATTERS, _scatter_layout)
LAYOUTS[aten.zero.default] = (
    torch.empty_like
)  # torch 2.11's is row-major, and `zero_` would make its tensor so
for _name in _UPSAMPLERS:
    _packet = getattr(aten, _name)
    LAYOUTS[getattr(aten, f"{_name}_backward").default] = _upsample_backward_layout
    AS_IN_EAGER |= {_packet.default: None, _packet.vec: functools.partial(_upsample, _packet.default)}


def _like_input(grad: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


# Gradient ops that have no fake kernel, or none for dynamic sizes. Their graph would run in eager.
MISSING_FAKES: dict[Any, Any] = {
    aten.multi_margin_loss_backward.default: _like_input,
    aten.multilabel_margin_loss_backward.default: _like_input,
    aten.fractional_max_pool2d_backward.default: _like_input,
    aten.fractional_max_pool3d_backward.default: _like_input,
    aten._standard_gamma_grad.default: _like_input,
    aten.hardshrink_backward.default: lambda grad, x, lambd: grad * x,
    aten.softshrink_backward.default: lambda grad, x, lambd: grad * x,
}


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The choice in ATen's sdp_utils.cpp, less its rarer conditions."""
    half = q.dtype in (torch.float16, torch.bfloat16)
    if q.ndim != 4 or not (half or q.dtype == torch.float32) or (q.size(1) != k.size(1) and not half):
        op, arguments = aten.scaled_dot_product_attention.default, (q, k, v, attn_mask, dropout_p, is_causal)
        return aot.native_composite(op, *arguments, scale=scale, enable_gqa=enable_gqa)
    if half and attn_mask is None:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            kept, hidden = (torch.scalar_tensor(x, dtype=q.dtype, device=q.device) for x in (0, -math.inf))
            attn_mask = torch.where(attn_mask, kept, hidden)
        attn_mask = attn_mask.expand(*q.shape[:3], k.size(2))
    training = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(q, k, v, attn_mask, training, dropout_p, is_causal, scale=scale)[0]


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and 0 < p < 1 and x.numel() > 0:
        return aten.native_dropout(x, p, train)[0]
    return aot.native_composite(aten.dropout.default, x, p, train)


# For plans made on CPU and meta tensors.
AS_ON_CUDA: dict[Any, Any] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.dropout.default: _dropout,
}
