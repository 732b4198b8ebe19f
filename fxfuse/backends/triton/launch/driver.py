"""Loads a binary onto a GPU, from memory, through the CUDA driver's C interface."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

_DEFAULT_SHARED_LIMIT = 48 << 10  # a kernel must ask for more than this
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute, in cuda.h


@functools.cache  # for good: a queued launch or a caller's CUDA graph may need the code at any later time
def load(cubin: bytes, name: str, shared: int, device_index: int) -> int:
    """The CUfunction, in the context that torch uses for this device, whichever device is current."""
    device, context, module, function = c_int(), c_void_p(), c_void_p(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), device_index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(function), module, name.encode())
        if shared > _DEFAULT_SHARED_LIMIT:
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))
    return function.value or 0


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        message = c_char_p()
        _library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"{name} failed with CUDA error {status}: {(message.value or b'').decode()}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
