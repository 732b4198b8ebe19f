"""The native functions that kernels call: torch's thread pool, and the math that is too rare to inline."""

import ctypes
import functools
import os

from fxfuse._compat.native import torch_library
from fxfuse.backends.llvm.cpu import InstructionSet

_SLEEF_ACCURACY = {"erfc": "_u15", "hypot": "_u05", "fmod": ""}  # the others are within 1 ulp
_FROM_C = {"asinh", "acosh"}  # as in eager: Sleef's overflow from 1e154


def function(name: str, is_single: bool, instructions: InstructionSet, vectors: bool) -> tuple[str, int]:
    """Its symbol, and the lanes that it takes: Sleef's if torch exports that, or else C's, with 0."""
    lanes = instructions.lanes if is_single else instructions.lanes // 2
    sleef = f"Sleef_{name}{'f' if is_single else 'd'}{lanes}{_SLEEF_ACCURACY.get(name, '_u10')}"
    return (
        (sleef, lanes) if vectors and name not in _FROM_C and address(sleef) else (name + "f" * is_single, 0)
    )


@functools.cache
def address(symbol: str) -> int | None:
    """Of a function in torch, or in a library that torch loads."""
    return ctypes.cast(getattr(torch_library(), symbol, 0), ctypes.c_void_p).value


@functools.cache
def parallel_for() -> ctypes.c_void_p:
    """The variable through which kernels reach torch's threads.

    A fork leaves OpenMP waiting for threads that the child doesn't have, so there kernels run on one.
    """
    variable = ctypes.c_void_p(address("torch_parallel_for"))
    os.register_at_fork(after_in_child=lambda: setattr(variable, "value", None))
    return variable
