"""A user's own Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def accumulate(total_ptr, x_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(total_ptr + i, i < n) + tl.load(x_ptr + i, i < n)
    tl.debug_barrier()  # a block this small is loaded by every warp
    tl.store(total_ptr + i, total, i < n)
