"""torch's cheapest bindings for CUDA. In a build without CUDA, the missing ones are None."""

from __future__ import annotations

import contextlib
import sysconfig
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

_guards: Any = torch._C._dynamo.guards
empty_strided = _guards._empty_strided_cuda
view = _guards._reinterpret_tensor


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide the runtime's own torch calls from the caller's function and dispatch modes."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
