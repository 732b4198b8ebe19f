"""How a kernel's elements are divided among programs and warps, and which kernels share a launch.

Start at `choose.py`. Each number here says where it came from:

- Fact: it is true of the hardware, or of Triton.
- Counted: from kernels built offline, by their instructions, registers or build times.
- Judged: it is reasoned, and has not been timed on a GPU. `python -m benchmarks.tiles` would tell.
"""
