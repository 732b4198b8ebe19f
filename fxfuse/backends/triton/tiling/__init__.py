"""How a kernel's elements are divided among programs and warps, and which kernels share a launch."""
