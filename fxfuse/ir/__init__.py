"""The loop IR: sizes, scalar expressions, buffers, kernels and eager calls."""
