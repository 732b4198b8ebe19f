"""Ordered commands over buffers: liveness, in-place reuse and memory layout."""
