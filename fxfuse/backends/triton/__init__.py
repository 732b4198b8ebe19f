"""Triton kernels, for a GPU or for the interpreter.

The interpreter can't show what the generated code assumes. These facts come from the source of Triton 3.6
and 3.8, and from offline builds. Each is followed by what fxfuse does about it.

- Only a grid's first dimension reaches 2^31 - 1. Every grid has one, and an empty one is never launched.
- A tile has at most 2^20 elements, and build time grows faster than the elements in a thread. Blocks are
  powers of two, with at most 128 elements to a thread.
- torch's fast launcher takes 121 parameters. A shared launch has at most 96 pointers, and longer lists use
  the slower launcher.
- Triton's JIT specialises on 1 and on multiples of 16. It isn't used, and only alignment that each call
  checks is promised.
- 32-bit arithmetic wraps silently. Indices have 64 bits wherever a masked lane could pass 2^31.
- LLVM and ptxas contract into FMA, and libdevice flushes denormals. Both are off unless numerics are "fast",
  and eager's own FMAs are written out.
- `/` and `sqrt` are approximate in float32, and `//` and `%` truncate. Kernels use `div_rn` and `sqrt_rn`,
  and correct integer results to floor.
- Triton shares one lane's quotient or alignment with its neighbours, wrongly if a run of integers is negative
  or starts again. Positions that become data, and broken runs, pass through `opaque`.
- A load and a store of one element may go to different warps. A barrier comes between them, unless the stored
  value flows from that load.
- LLVM may fold a guard into PTX's shift, which sees 32 bits of the count. The count is masked as well.
- bfloat16 literals keep six decimals, and `-x` can lose the sign of zero. They are written as float32, and
  as a product with -1.
- `tl.max` skips NaN. A combining function propagates it.
- Asserts are dropped without `debug`, which also traps integer wrap-around. Kernels that assert get `debug`,
  with `sanitize_overflow=False`.
"""
