"""The private parts of capturing a CUDA graph."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_one_at_a_time = threading.Lock()  # torch's rule for captures in a process


class Watch(TorchDispatchMode):
    """Calls `check(op, args, kwargs)` before each op."""

    def __init__(self, check: Callable[..., None]) -> None:
        super().__init__()
        self.check = check

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check(op, args, kwargs)
        return op(*args, **(kwargs or {}))


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that does not keep it allocated."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """One launch, if the tensors are dense and of one dtype."""
    torch._foreach_copy_(targets, sources)


@contextlib.contextmanager
def capture(pool: Any, side: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    """Like `torch.cuda.graph`, but it doesn't stall the device, and a failure leaves torch usable."""
    current = torch.cuda.current_stream(side.device)
    side.wait_stream(current)  # beginning a capture writes the generator's state on the device
    try:
        with _one_at_a_time, torch.cuda.stream(side), _own_workspace():
            graph = _begin(pool)
            try:
                yield graph
            finally:
                try:
                    _end(graph)
                except RuntimeError:
                    _recover(side.device.index, pool)
                    raise
    finally:
        current.wait_stream(side)


def _begin(pool: Any) -> torch.cuda.CUDAGraph:
    with torch.inference_mode(False):  # later captures and replays write the tensors that this makes
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
    return graph


def _end(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


def _recover(device_index: int, pool: Any) -> None:
    """Do what `capture_end` skips when CUDA has rejected the capture."""
    with contextlib.suppress(RuntimeError):  # raised where torch has ended the allocation itself
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)
    _end(_begin(None))  # or else the generator goes on refusing to draw outside a capture


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graph's pool. Any other may be freed under the graph."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
