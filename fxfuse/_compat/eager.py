"""Plain eager execution in the middle of a compile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode

from fxfuse._compat.storage import real_tensors


@contextlib.contextmanager
def bare_kernels() -> Iterator[None]:
    """Ops run their C++ kernels on real tensors, unseen by tracing, autocast and the user's modes."""
    with (
        real_tensors(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@functools.cache
def size_parameters(op: Any) -> frozenset[str]:
    """The names of those that take sizes or positions. A schema types them SymInt, and dimensions int."""

    def holds_sizes(kind: Any) -> bool:
        return isinstance(kind, torch.SymIntType) or any(map(holds_sizes, kind.containedTypes()))

    return frozenset(each.name for each in op._schema.arguments if holds_sizes(each.real_type))


class CallLog(TorchDispatchMode):
    """Keeps the op, arguments and keywords of each ATen call that is made inside."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append((op, args, kwargs or {}))
        return op(*args, **(kwargs or {}))
