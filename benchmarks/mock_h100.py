"""Makes torch and Inductor see an H100 that is not there, for as long as nothing is run on it.

The mocks are process-wide and cannot be undone: use a process that does nothing else.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._inductor.fx_passes import joint_graph
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", gcnArchName="NVIDIA H100 80GB HBM3", major=9, minor=0,
    multi_processor_count=132, regs_per_multiprocessor=65536, warp_size=32,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    shared_memory_per_block=49152, shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472, L2_cache_size=50 << 20, total_memory=80 << 30,
)  # fmt: skip


class _OnCpu(TorchDispatchMode):
    """Builds the small real tensors that constant folding needs on the CPU."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
        return func(*args, **kwargs)


def _attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Flash attention where it applies, and else the memory-efficient kernel: one call either way."""
    aten = torch.ops.aten
    if attn_mask is None and q.dtype in (torch.float16, torch.bfloat16):
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    if q.shape[1] != k.shape[1]:
        raise NotImplementedError("grouped queries outside flash attention are not modelled")
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, q.new_full((), -math.inf))
        attn_mask = attn_mask.expand(*q.shape[:-1], k.shape[-2])
    train = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    call = aten._scaled_dot_product_efficient_attention
    return call(q, k, v, attn_mask, train, dropout_p, is_causal, scale=scale)[0]


@functools.cache
def _mock_primary_context() -> tuple[Any, Any]:
    """Makes C++ ``CUDAHooks::hasPrimaryContext`` return false, so that autograd can run.

    The autograd engine calls it before every backward, it throws with no driver, and Python has
    no hook for it. This gives the hooks object a copy of its vtable with that entry replaced;
    the slot order is that of ATen/detail/AcceleratorHooksInterface.h.
    """
    word = ctypes.sizeof(ctypes.c_void_p)
    get_hooks = ctypes.CDLL(
        str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    )._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.c_void_p
    vptr = ctypes.c_size_t.from_address(get_hooks())
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(vptr.value - 2 * word, 128 * word))
    no_context = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda hooks, index: False)
    table[2 + 4] = ctypes.cast(no_context, ctypes.c_void_p)  # after 2 destructors, isBuilt, isAvailable
    vptr.value = ctypes.addressof(table) + 2 * word
    return table, no_context  # kept alive by the cache


@functools.cache
def mock_h100() -> torch.library.Library:
    """Makes this process see one H100. Returns the library that keeps the overrides alive."""
    if torch.version.cuda is None or torch.cuda.is_available():
        raise RuntimeError("needs a CUDA build of torch and no visible GPU")
    _mock_primary_context()
    fold = joint_graph.UniformValueConstantFolder.run

    def fold_on_cpu(self: Any) -> Any:
        with _OnCpu():
            return fold(self)

    @contextlib.contextmanager
    def real_on_cpu() -> Iterator[None]:
        with unset_fake_temporarily(), _OnCpu():
            yield

    for target, value in {
        "torch._C._accelerator_getAccelerator": lambda: None,
        "torch._C._cuda_getDevice": lambda: 0,
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda._exchange_device": lambda index: 0,
        "torch.cuda._maybe_exchange_device": lambda index: 0,
        "torch.cuda._get_device_properties": lambda index: H100,
        "torch.cuda.get_rng_state": lambda *_: torch.get_rng_state(),
        "torch.cuda.set_rng_state": lambda *_: None,
        "torch._subclasses.fake_tensor.init_gpu_context": lambda device: None,
        "torch._subclasses.fake_tensor.FakeTensorMode.avoid_device_init": True,
        "torch.utils._triton.triton_hash_with_backend": lambda: "sm_90",
        "torch._inductor.fx_passes.joint_graph.UniformValueConstantFolder.run": fold_on_cpu,
        "torch.fx.experimental.proxy_tensor.unset_fake_temporarily": real_on_cpu,
    }.items():
        mock.patch(target, value, create=True).start()
    # With no driver, ATen would choose the unfused "math" attention.
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", _attention, key)
    return library
