"""Takes a stretch of a CUDA generator's stream, as an ATen kernel does before it is launched."""

import ctypes
import functools
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.cuda import is_capturing, one_capture_at_a_time, tensor_at, unobserved

State = tuple[Tensor, Tensor, int, int]


def reserve(count: int, device: torch.device) -> State:
    """Advance the default generator by `count` numbers for each thread, and say where it stood.

    The seed and the offset are each the sum of a tensor and a number. In a CUDA graph the tensors are the
    generator's, which each replay refills. Otherwise they are zero, so one kernel serves both.
    """
    generator: Any = torch.cuda.default_generators[device.index]
    with unobserved():
        if not hasattr(generator, "philox_state"):
            return _reserve_in_cpp(generator, count, device)
        seed, offset, within_graph = generator.philox_state(count)
        if seed.is_cuda:
            return seed, offset, 0, within_graph.item()
        return _zero(device), _zero(device), seed.item(), offset.item()


@functools.cache
def _zero(device: torch.device) -> Tensor:
    return torch.tensor([0], device=device)  # this waits for the copy, so any stream may read it


class _PhiloxCudaState(ctypes.Structure):
    """As in ATen/cuda/detail/PhiloxCudaStateRaw.cuh. Once `captured`, the first two are addresses."""

    _fields_ = (
        ("seed", ctypes.c_int64),
        ("offset", ctypes.c_int64),
        ("within_graph", ctypes.c_int64),
        ("captured", ctypes.c_bool),
    )


@functools.cache
def _philox_cuda_state() -> Any:
    library = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
    signature = ctypes.PYFUNCTYPE(_PhiloxCudaState, ctypes.c_void_p, ctypes.c_uint64)
    return signature(("_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm", library))


def _reserve_in_cpp(generator: Any, count: int, device: torch.device) -> State:
    """torch 2.11 has no binding. Its `set_offset` fails in a capture, and reseeds cuDNN's RNN dropout."""
    with nullcontext() if is_capturing() else one_capture_at_a_time:  # it throws during another's capture
        state = _philox_cuda_state()(generator._cdata, count)
    if not state.captured:
        return _zero(device), _zero(device), state.seed, state.offset
    seed, offset = (tensor_at(at, 8, torch.int64, device) for at in (state.seed, state.offset))
    return seed, offset, 0, state.within_graph
