"""What `compare` needs from torch's caches and its profiler."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from sympy.core.cache import clear_cache
from torch._inductor.utils import clear_caches
from torch._subclasses.fake_tensor import FakeTensorMode

MARKER = "spin_kernel"  # in ATen/cuda/Sleep.cu
inside_func_transform = torch._C._are_functorch_transforms_active

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop of the profiler prints a line


def forget_compilations() -> None:
    """Empty the in-memory caches through which one compilation speeds up the next. No file is touched."""
    clear_caches()
    FakeTensorMode.cache_clear()
    clear_cache()


def await_compile_workers() -> None:
    """Until its pool of workers has started, Inductor builds Triton kernels one at a time."""
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.wait_pool_ready()


def launch_marker() -> None:
    """Launch a kernel that does nothing, and whose name in a profile contains `MARKER`."""
    torch.cuda._sleep(1)


def cpu_peak_bytes(call: Callable[[], Any]) -> int:
    """The most that torch's CPU allocator holds during `call`, beyond what it held before."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    results: Any = profile.kineto_results
    events = sorted((e for e in results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
