"""torch's cheapest bindings for CUDA, which a build without it lacks, and the capture of a CUDA graph."""

import contextlib
import sysconfig
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch


def _binding(name: str) -> Any:
    return getattr(torch._C, name, None)


# Not in torch 2.11. Its threads share one array of arguments, which only the GIL guards.
FastLauncher = None if sysconfig.get_config_var("Py_GIL_DISABLED") else _binding("_FastCudaLauncher")
FAST_LAUNCHER_MOST_ARGUMENTS = 121  # MAX_ARGS in torch/csrc/inductor/static_launcher/cuda.cpp
launch_kernel: Any = getattr(_binding("_StaticCudaLauncher"), "_launch_kernel", None)

current_stream = _binding("_cuda_getCurrentRawStream")
current_device = _binding("_cuda_getDevice")
set_device = _binding("_cuda_setDevice")  # always calls cudaSetDevice, which gives the thread its context
restore_device = _binding("_cuda_maybeExchangeDevice")  # makes no context on a device that has none
is_capturing = _binding("_cuda_isCurrentStreamCapturing")

# It allocates on the current device, and takes tuples, not torch.Size.
empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
one_capture_at_a_time = threading.Lock()  # torch's rule for captures in a process
copy_all = torch._foreach_copy_  # one launch, if the tensors are dense and of one dtype


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the runtime's own torch calls from the caller's function and dispatch modes."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the same memory that does not keep it allocated."""
    owner = tensor.untyped_storage()
    with torch.inference_mode(False):
        alias = tensor_at(owner.data_ptr(), owner.nbytes(), tensor.dtype, tensor.device)
        return alias.set_(alias.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def tensor_at(address: int, nbytes: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


@contextlib.contextmanager
def capture(pool: Any, side: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    """Like `torch.cuda.graph`, but it doesn't stall the device, and a failure leaves torch usable."""
    current = torch.cuda.current_stream(side.device)
    side.wait_stream(current)  # beginning a capture writes the generator's state on the device
    try:
        with one_capture_at_a_time, torch.cuda.stream(side), _own_workspace():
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
