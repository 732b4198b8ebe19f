"""Running sums and products. A scan is a reduction that keeps each result on its way along one axis."""

import functools
from typing import Any

import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.expr import reduce
from fxfuse.ir.reductions import widened
from fxfuse.ir.steps import Kernel
from fxfuse.ir.traffic import fast_axes
from fxfuse.lower.table import Builder, axes, lowering, need

aten = torch.ops.aten


def _scan(kind: str, b: Builder, x: View, dim: int, **_: Any) -> None:
    index = axes(x.sizes)
    value = widened(x[index].to(b.out.dtype))
    if b.out.dtype == torch.float32 and not b.backend.like_cuda:
        value = value.to(torch.float64)  # as the CPU's kernels do
    b.emit((b.out, index, reduce(kind, value, index[x.dim(dim)].axes if index else ())))
    (kernel,) = b.kernels
    assert isinstance(kernel, Kernel)
    if any(over.issuperset(fast_axes(kernel)) for over in kernel.reduced):  # eager never splits columns
        need(b.backend.count_parts(kernel, launches=1) < 2, "a scan of too few rows to fill the device")


for _op in aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default:
    lowering(_op, recomputable=False)(functools.partial(_scan, _op.overloadpacket.__name__))
