"""Triton launches in a user's replacement, which go to a handler of ours."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._library.triton import set_wrap_triton_enabled

_LOCK = threading.RLock()


@contextlib.contextmanager
def triton_launches(handler: Callable[[Any, Any, tuple, dict[str, Any]], Any]) -> Iterator[None]:
    """On this thread, `kernel[grid](*args, **kwargs)` calls `handler(kernel, grid, args, kwargs)` instead."""
    if "triton" not in sys.modules:
        yield
        return
    from triton.runtime.jit import KernelInterface

    with _LOCK, set_wrap_triton_enabled(False):
        thread, original = threading.get_ident(), KernelInterface.__getitem__

        def subscript(kernel: Any, grid: Any) -> Any:
            if threading.get_ident() != thread:
                return original(kernel, grid)
            return lambda *args, **kwargs: handler(kernel, grid, args, kwargs)

        KernelInterface.__getitem__ = subscript
        try:
            yield
        finally:
            KernelInterface.__getitem__ = original
