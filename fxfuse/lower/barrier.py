"""`fxfuse.barrier`: an op across which nothing is fused."""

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
