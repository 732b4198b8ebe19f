"""Ops that are given a tensor where they take a number, such as a learning rate. Dynamo traces these.

Eager reads the number on the host. These forms leave it in its tensor, and round as eager does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.frames import Forms


def _result_dtype(*operands: Tensor) -> torch.dtype:
    deciding = [x for x in operands if x.ndim and x.is_floating_point()] or list(operands)
    dtype = deciding[0].dtype
    for x in deciding:
        dtype = torch.promote_types(dtype, x.dtype)
    return dtype


def _widened(number: Tensor, *operands: Tensor) -> list[Tensor]:
    """All in the dtype that eager computes in. Only the operands are first rounded to the result's."""
    dtype = _result_dtype(*operands)
    opmath = torch.promote_types(dtype, torch.float32)
    return [number.to(opmath), *[x.to(dtype).to(opmath) for x in operands]]


def _add_(self: Tensor, other: Any, *, alpha: Tensor) -> Tensor:
    if not (self.is_floating_point() and isinstance(other, Tensor)):
        return self.add_(other * alpha)
    scale, x, y = _widened(alpha, self, other)
    return self.copy_(torch.addcmul(x, y, scale))  # which is one fused multiply-add


def _addcmul_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Tensor) -> Tensor:
    if not self.is_floating_point():
        return self.add_(tensor1 * tensor2 * value)
    scale, x, a, b = _widened(value, self, tensor1, tensor2)
    if not self.is_cuda:
        return self.copy_(torch.addcmul(x, scale * a, b))
    return self.copy_(torch.where(scale == 1, torch.addcmul(x, a, b), torch.addcmul(x, a * b, scale)))


def _addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Tensor) -> Tensor:
    scale, x, a, b = _widened(value, input, tensor1, tensor2)
    result = torch.addcmul(x, a / b, scale) if input.is_cuda else x + scale * a / b
    return result.to(_result_dtype(input, tensor1, tensor2))


def _addcdiv_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Tensor) -> Tensor:
    return self.copy_(_addcdiv(self, tensor1, tensor2, value=value))


def _foreach_lerp_(self: Sequence[Tensor], tensors1: Sequence[Tensor], weight: Tensor) -> Sequence[Tensor]:
    for x, other in zip(self, tensors1):
        by, start, end = _widened(weight, x, other)
        x.copy_(torch.lerp(start, end, by))
    return self


def _foreach_pow(self: Tensor, exponent: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """As a number, the base never widens a floating-point exponent."""
    return tuple([torch.pow(self.to(x.dtype) if x.is_floating_point() else self, x) for x in exponent])


def _full(size: Any, fill_value: Tensor, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if dtype is None and fill_value.dtype == torch.bool:
        dtype = torch.bool
    elif dtype is None and not fill_value.is_floating_point():
        dtype = torch.complex64 if fill_value.is_complex() else torch.int64
    return torch.empty(size, dtype=dtype, **options).fill_(fill_value.detach())


FORMS: Forms = {
    "add_": ("alpha", _add_),
    "addcmul_": ("value", _addcmul_),
    "addcdiv_": ("value", _addcdiv_),
    torch.addcdiv: ("value", _addcdiv),
    torch._foreach_lerp_: ("weight", _foreach_lerp_),
    torch._foreach_pow: ("self", _foreach_pow),
    torch.full: ("fill_value", _full),
}
