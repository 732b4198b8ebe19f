"""Checks a kernel's dropout against eager's own, once for each GPU and dtype, before any is generated."""

import functools

import torch

from fxfuse._compat.cuda import current_stream, is_capturing
from fxfuse._compat.storage import bare_kernels
from fxfuse.backends.triton.build import build
from fxfuse.backends.triton.codegen.philox import PHILOX
from fxfuse.backends.triton.codegen.values import TYPES
from fxfuse.backends.triton.launch import cuda
from fxfuse.backends.triton.source import KernelSource, Param
from fxfuse.errors import warn_once
from fxfuse.lower.dropout import key_from, reserve, threshold_and_scale

EAGERS_BLOCK = 256  # threads, in ATen's Dropout.cu
# The seed needs all 64 bits, and the counter carries into its high word after its first use.
SEED, OFFSET, P = 0xF1E2D3C4B5A69788, 4 * (2**32 - 1), 0.3
BLOCK, PROGRAMS = 1024, 5  # they are spread from the tensor's start to its end
_KERNEL = f"""import triton
import triton.language as tl


{PHILOX}

@triton.jit
def dropout_check(x_ptr, key_ptr, out_ptr, step, width, threads, below, scale):
    lane = tl.arange(0, {BLOCK})
    position = tl.program_id(0) * step + lane
    bits = philox(tl.load(key_ptr), tl.load(key_ptr + 1), position // 4, position % 4, width // 4, threads)
    value = tl.load(x_ptr + position).to(tl.float32) * (bits < below).to(tl.float32) * scale
    tl.store(out_ptr + tl.program_id(0) * {BLOCK} + lane, value)
"""


def checked_threads(device: torch.device, dtype: torch.dtype, width: int) -> int:
    """The threads of eager's kernel. 0 unless ours gives its result, and advances the generator as far."""
    with cuda.on_device(device.index):
        return 0 if is_capturing() else _checked_threads(device, dtype, width)


@functools.cache
def _checked_threads(device: torch.device, dtype: torch.dtype, width: int) -> int:
    # The most that it starts. A tensor for which it starts fewer is done in one turn either way.
    found = torch.cuda.get_device_properties(device)
    blocks = found.multi_processor_count * (found.max_threads_per_multi_processor // EAGERS_BLOCK)
    threads = blocks * EAGERS_BLOCK
    try:
        with bare_kernels(), torch.random.fork_rng([device]):
            reason = None if _agrees(device, dtype, width, threads) else "its kernel draws other numbers"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = repr(error)
    if reason:
        warn_once(f"fxfuse leaves {dtype} dropout to eager on {found.name}: {reason}")
    return 0 if reason else threads


def _agrees(device: torch.device, dtype: torch.dtype, width: int, threads: int) -> bool:
    """Some of eager's threads take a second turn, and no wider vector divides the size."""
    elements = (threads + 2 * BLOCK + 1) * width
    step = (elements - BLOCK) // (PROGRAMS - 1)
    generator = torch.cuda.default_generators[device.index]
    x = torch.randn(elements, dtype=dtype, device=device)

    generator.manual_seed(SEED).set_offset(OFFSET)
    want = torch.native_dropout(x, P, True)[0].unfold(0, BLOCK, step)
    eagers_offset = generator.get_offset()

    generator.set_offset(OFFSET)
    key, got = key_from(*reserve(elements, threads, device)), x.new_empty(PROGRAMS, BLOCK)
    pointers = x.data_ptr(), key.data_ptr(), got.data_ptr()
    numbers = step, width, threads, *threshold_and_scale(P)
    _launcher(device, dtype)(PROGRAMS, current_stream(device.index), *pointers, *numbers)
    return generator.get_offset() == eagers_offset and torch.equal(got, want)


def _launcher(device: torch.device, dtype: torch.dtype) -> cuda.Launcher:
    values = f"*{TYPES[dtype][1]}"
    types = {"x_ptr": values, "key_ptr": "*i64", "out_ptr": values}
    types |= dict.fromkeys(["step", "width", "threads", "below"], "i64") | {"scale": "fp32"}
    params = tuple(Param(*each) for each in types.items())
    major, minor = torch.cuda.get_device_capability(device)
    (binary,) = build([KernelSource("dropout_check", _KERNEL, params, (), warps=4)], 10 * major + minor)
    if isinstance(binary, Exception):
        raise binary
    return cuda.launcher(binary, device.index)
