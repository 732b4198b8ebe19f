"""Whether anything else can see a tensor's memory."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.storage import real_tensors


class _Thread(threading.local):
    may_reuse = True


_thread = _Thread()


@contextlib.contextmanager
def nothing_spare() -> Iterator[None]:
    """For tensors that a caller has seen. Another stream can be reading one that has no holder left."""
    before, _thread.may_reuse = _thread.may_reuse, False
    try:
        yield
    finally:
        _thread.may_reuse = before


def _holders(tensor: Any) -> tuple[int, ...]:
    storage = tensor.untyped_storage()
    counts = sys.getrefcount(tensor), tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)
    # Memory that can't be resized belongs to NumPy, a file or another library.
    return *counts, sys.getrefcount(storage), storage.resizable(), storage.data_ptr() == tensor.data_ptr()


def _seen_by_callee(tensor: Tensor) -> tuple[int, ...]:
    return _holders(tensor)


def _references_in_a_call(argument: object) -> int:
    """There are more while a frame evaluator, such as Dynamo's, is installed."""
    return sys.getrefcount(argument)


@functools.cache
def _alone(references_in_a_call: int) -> tuple[int, ...]:
    """Measured, as the counts depend on the versions of Python and torch."""
    with real_tensors():
        tensor = torch.empty(1, device="cpu")
    return _seen_by_callee(tensor)


def is_spare(tensor: Tensor, nbytes: int) -> bool:
    """Whether the caller's one variable is all that holds the tensor, and it fills its storage.

    A saved tensor is, once autograd has let go of it: so never under `retain_graph`.
    """
    alone = _alone(_references_in_a_call(object()))
    return _thread.may_reuse and _holders(tensor) == alone and tensor.untyped_storage().nbytes() == nbytes
