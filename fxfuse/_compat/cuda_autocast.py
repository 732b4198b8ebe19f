"""CUDA's autocast for the CPU and meta tensors that stand for a GPU's in a plan.

torch turns that autocast off where there is no GPU, reaches its kernels only from CUDA tensors, and casts
no others. So this thread is sent to those kernels, and a cast is put in front of each.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.patching import hidden_from_dynamo, wrapping
from fxfuse._compat.storage import tree_leaves, tree_map_only

KEY = torch._C.DispatchKey.AutocastCUDA
# From ATen/autocast_mode.h. Every other op with an autocast kernel runs in float32.
# fmt: off
NARROWED = {
    "_convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "convolution", "cudnn_convolution", "cudnn_convolution_transpose", "prelu", "addmm",
    "addmv", "addr", "matmul", "einsum", "mm", "mv", "linalg_vecdot", "linear", "addbmm", "baddbmm", "bmm",
    "chain_matmul", "linalg_multi_dot", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell", "lstm_cell",
    "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_cudnn_rnn", "_scaled_dot_product_flash_attention",
    "scaled_dot_product_attention",
}
PROMOTED = {
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put",
    "tensordot", "scatter_add",
}
# fmt: on
_CONSTRUCTOR = torch.autocast.__init__
# The dispatcher's table belongs to the whole process, so threads share one set of kernels.
_lock, _kernels, _users = threading.Lock(), contextlib.ExitStack(), set[int]()


@contextlib.contextmanager
def autocast_as_on_cuda() -> Iterator[None]:
    """Inside, `torch.autocast("cuda")` applies to all of this thread's tensors."""
    with torch._C._IncludeDispatchKeyGuard(KEY), wrapping(torch.autocast, "__init__", _construct):
        functools.update_wrapper(torch.autocast.__init__, _CONSTRUCTOR)  # Dynamo reads its signature
        try:
            yield
        finally:
            with _lock:
                _users.discard(threading.get_ident())
                if not _users:
                    _kernels.close()


def autocast_device(tensor: Tensor) -> str:
    """The device whose autocast applies to a tensor."""
    stands_in = torch._C._dispatch_tls_is_dispatch_key_included(KEY) and torch.is_autocast_enabled("cuda")
    return "cuda" if stands_in or tensor.device.type == "meta" else tensor.device.type


def _construct(original: Any, autocast: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    # Code that turns autocast off for a while names the device of its tensors.
    if device_type == "meta" or (device_type == "cpu" and torch.is_autocast_enabled("cuda")):
        device_type = "cuda"
    if device_type == "cuda":
        with _lock:
            if not _users:
                _kernels.enter_context(_casting_kernels())
            _users.add(threading.get_ident())
    with (
        wrapping(torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False),
        wrapping(torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ):
        original(autocast, device_type, *args, **kwargs)


@contextlib.contextmanager
def _casting_kernels() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name in torch._C._dispatch_get_registrations_for_dispatch_key(KEY.name):
                if name.startswith("aten::"):
                    kernel = _casting(name.removeprefix("aten::"), torch.library.get_kernel(name, KEY))
                    library.impl(name, kernel, KEY.name, with_keyset=True, allow_override=True)
        yield


def _casting(overload: str, original: Any) -> Callable[..., Any]:
    @hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        found = [x.dtype for x in tree_leaves((args, kwargs)) if _is_eligible(x)]
        # A reduction that is given a dtype is left alone.
        if found and kwargs.get("dtype") is None and not any(isinstance(x, torch.dtype) for x in args):
            dtype = _policy(overload.partition(".")[0], found)
            cast = lambda x: x.to(dtype) if _is_eligible(x) else x
            args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
        return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _policy(name: str, operands: list[torch.dtype]) -> torch.dtype:
    narrow = torch.get_autocast_dtype("cuda")
    if name in PROMOTED:
        return functools.reduce(torch.promote_types, operands, narrow)
    return narrow if name in NARROWED else torch.float32


def _is_eligible(x: Any) -> bool:
    """CUDA tensors are the original kernel's to cast, and another thread may come here with some."""
    floating = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    return floating and not x.is_cuda and torch._C._dispatch_tls_is_dispatch_key_included(KEY)
