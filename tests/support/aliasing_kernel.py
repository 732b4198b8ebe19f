"""A user's Triton kernel whose result shows whether two of its pointers are to the same memory."""

import triton
import triton.language as tl


@triton.jit
def store_then_load(stored_ptr, loaded_ptr, out_ptr, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(stored_ptr + i, 7.0)
    tl.debug_barrier()
    tl.store(out_ptr + i, tl.load(loaded_ptr + i))
