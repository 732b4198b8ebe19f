"""fxfuse's own copies: `barrier`, across which nothing is fused, and `restride`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.ir.buffers import View
from fxfuse.lower.table import Builder, lowering

_library = torch.library.Library("fxfuse", "FRAGMENT")


def barrier(x: Tensor) -> Tensor:
    """A copy of `x` that is written to memory: no kernel is fused across it."""
    return torch.ops.fxfuse.barrier.default(x)


_library.define("barrier(Tensor x) -> Tensor")
_library.impl("barrier", torch.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("fxfuse::barrier", lambda ctx, grad: grad, lib=_library)
BARRIER = torch.ops.fxfuse.barrier.default


@lowering(BARRIER, recomputable=False)
def _store_and_reload(b: Builder, x: View) -> None:
    b.out.buffer.barrier = True
    b.copy(b.out, x)


def _with_strides(x: Tensor, strides: Sequence[int]) -> Tensor:
    """The strides may leave gaps. Traced as two ops, this would copy those too, to a second tensor."""
    return x.new_empty_strided(x.shape, strides).copy_(x)


_library.define("restride(Tensor x, SymInt[] strides) -> Tensor")
_library.impl("restride", _with_strides, "CompositeExplicitAutograd")
torch.library.register_autograd("fxfuse::restride", lambda ctx, grad: (grad, None), lib=_library)
restride = torch.ops.fxfuse.restride.default


@lowering(restride)
def _store(b: Builder, x: View, strides: Any) -> None:
    b.copy(b.out, x)
