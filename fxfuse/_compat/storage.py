"""Whose memory a tensor has, and how to run ops on real tensors during a compile. It imports nothing slow."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["real_tensors", "tree_leaves", "tree_map_only"]

storage_of = torch._C._storage_id  # type: ignore[attr-defined]
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
address_of = torch._C.TensorBase.data_ptr


def version_of(tensor: torch.Tensor) -> int:
    """How often autograd has seen it written to. It doesn't count for a tensor made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows it as a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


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


class Watch(TorchDispatchMode):
    """Calls `see(op, args, kwargs)` before each op."""

    def __init__(self, see: Callable[..., None]) -> None:
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.see(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))
