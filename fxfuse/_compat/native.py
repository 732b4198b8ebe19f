"""torch's native code, for kernels on the CPU."""

import ctypes
import functools
from collections.abc import Callable

import torch

empty_strided: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


@functools.cache
def torch_library() -> ctypes.CDLL:
    """A symbol is also looked up in all that it depends on, such as libtorch_cpu and the C library."""
    return ctypes.CDLL(torch._C.__file__)


def multiplies_in_float32() -> bool:
    return torch._C._get_fp32_precision_getter("mkldnn", "matmul") in ("none", "ieee")
