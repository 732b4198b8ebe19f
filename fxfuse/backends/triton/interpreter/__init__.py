"""Runs a kernel's source on CPU tensors, checking what a GPU would let pass in silence."""

from fxfuse.backends.triton.interpreter.launch import launcher, poisoned_empty, recording

__all__ = ["launcher", "poisoned_empty", "recording"]
