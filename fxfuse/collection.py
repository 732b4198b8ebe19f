"""The small objects that a stage makes by the million: when they are collected, and which are kept."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

RECENT = 256  # Judged: more than the kernels of a model's layer
_T = TypeVar("_T")
_caches: list[Any] = []


def remembered(function: Callable[..., _T]) -> Callable[..., _T]:
    """Its recent answers are kept until the end of the stage that runs `without_collection`."""
    _caches.append(functools.lru_cache(RECENT)(function))
    return _caches[-1]


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Each full collection walks all of torch's objects too, which took a quarter of the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        for cache in _caches:
            cache.cache_clear()
        if enabled:
            gc.enable()
