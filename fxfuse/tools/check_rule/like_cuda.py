"""CPU tensors with CUDA eager's arithmetic, where that differs: on Python numbers, and in cuBLAS.

The first is the part of `lower/elementwise/devices.py` that an algebraic identity is likely to meet. That
table builds kernels, which are too slow to interpret for each case, so this uses eager ops. A test holds the
two to the same bits.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxfuse.frontend.rewrite.canonicalize import TorchCall, kind_of, spell
from fxfuse.frontend.rewrite.record import as_node
from fxfuse.ir.dtypes import HALVES

_POWERS = {
    3: lambda x: x * x * x,
    -2: lambda x: (x * x).reciprocal(),
    0.5: lambda x: x.float().sqrt(),
    -0.5: lambda x: x.float().rsqrt(),
}
_OPERANDS = {
    "addmm": ("self", "mat1", "other"),
    "baddbmm": ("self", "batch1", "batch2"),
    "linear": ("self", "weight", "bias"),
}


class LikeCuda(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = spell(*as_node(func, args), kwargs)
        is_binary = call and len(call.args) == 2 and not kwargs
        if call and is_binary and (result := _on_cuda(call.op, *call.args)) is not None:
            return args[0].copy_(result) if call.inplace else result
        if call and not call.inplace and (result := _in_cublas(call)) is not None:
            return result
        return func(*args, **kwargs)


def _in_cublas(call: TorchCall) -> Tensor | None:
    """It can give a half-precision product's float32 sums, and adds an addend only to finished sums."""
    if call.op == "matmul" and "out_dtype" in call.kwargs:
        a, b = call.args
        return (a.double() @ b.double()).to(call.kwargs["out_dtype"])  # autocast leaves float64 alone
    if call.op not in _OPERANDS or torch.is_autocast_enabled("cpu"):
        return None
    form = call.forms(kind_of)[0]
    first, second, third = (form.get(name, 0) for name in _OPERANDS[call.op])
    if any(not isinstance(x, Tensor) or x.dtype != torch.float32 for x in (first, second, third)):
        return None  # in half precision, the CPU does the same
    if call.op == "linear":
        return torch.nn.functional.linear(first, second) + third
    alpha, beta = form["alpha"], form["beta"]
    return alpha * (second @ third) + beta * first if alpha and beta else None


def _on_cuda(op: str, a: Any, b: Any) -> Tensor | None:
    x, number = (a, b) if isinstance(a, Tensor) else (b, a)
    if not isinstance(x, Tensor) or type(number) not in (int, float):
        return None
    if op == "div" and x is a:
        dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
        inverse = 1 / number if number else math.copysign(math.inf, number)
        wide = torch.promote_types(dtype, torch.float32)
        return (x.to(wide) * torch.tensor(inverse, dtype=torch.float64).to(wide)).to(dtype)
    if op in ("add", "sub") and x.dtype in HALVES:
        left, right = (x.float(), number) if x is a else (number, x.float())
        return (left + right if op == "add" else left - right).to(x.dtype)
    if op == "pow" and x is a and x.dtype is torch.float16 and number in _POWERS:
        return _POWERS[number](x).half()
    return None
