"""Compile, launch or interpret generated kernels."""
