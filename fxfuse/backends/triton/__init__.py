"""Triton kernels, for a GPU or for the interpreter."""
