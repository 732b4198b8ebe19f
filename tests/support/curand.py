"""ATen's CUDA dropout, thread by thread on the host, with curand's own headers for the random numbers."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.support import driver

BLOCK = 256
# <nv/target> isn't in torch's wheels. The headers use it only to choose between host and device code.
_TARGET = """
#define UNWRAP(...) __VA_ARGS__
#define NV_IF_TARGET(target, ...)
#define NV_IF_ELSE_TARGET(target, yes, ...) PICK_##target((yes), (__VA_ARGS__))
#define PICK_NV_IS_HOST(yes, no) UNWRAP yes
#define PICK_NV_IS_DEVICE(yes, no) UNWRAP no
#define PICK_NV_PROVIDES_SM_35 PICK_NV_IS_DEVICE
#define PICK_NV_PROVIDES_SM_61 PICK_NV_IS_DEVICE
"""
_SOURCE = """
#define QUALIFIERS static inline
#include <cmath>
#include <cstdint>
#include <vector_types.h>
#include <curand_kernel.h>

// With width 1, a thread's four numbers go to elements that are a whole grid apart.
extern "C" void draw(float *out, int64_t n, int64_t threads, int width, uint64_t seed, uint64_t offset) {
    int run = width == 1 ? 4 : width;
    int64_t step = width == 1 ? threads : 1;
    for (int64_t thread = 0; thread < threads; thread++) {
        curandStatePhilox4_32_10_t state;
        curand_init(seed, thread, offset, &state);
        float4 four;
        for (int64_t start = thread * width, taken = 0; start < n; start += threads * run)
            for (int i = 0; i < run; i++, taken++) {
                if (taken % 4 == 0) four = curand_uniform4(&state);
                if (start + i * step < n) out[start + i * step] = (&four.x)[taken % 4];
            }
    }
}
"""


def available():
    return shutil.which("c++") and any((path / "curand_kernel.h").exists() for path in driver.headers())


@functools.cache
def _library():
    with tempfile.TemporaryDirectory(prefix="fxfuse-curand-") as folder:
        Path(folder, "nv").mkdir()
        Path(folder, "nv", "target").write_text(_TARGET)
        flags = ["-O1", "-w", "-shared", "-fPIC", *(f"-I{path}" for path in (folder, *driver.headers()))]
        command = ["c++", *flags, "-xc++", "-", "-o", path := f"{folder}/curand.so"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        return ctypes.CDLL(path)


def threads_for(elements, most_threads):
    return min(-(-elements // BLOCK) * BLOCK, most_threads)


def kept(elements, p, width, most_threads, seed, offset):
    """The mask, in the order in which the kernel counts elements."""
    uniform = torch.empty(elements, dtype=torch.float32, device="cpu")
    words = uniform.data_ptr(), elements, threads_for(elements, most_threads), width, seed, offset
    _library().draw(*map(ctypes.c_uint64, words))
    return uniform < torch.tensor(1 - p, dtype=torch.float32, device="cpu")


def native_dropout(x, p, generator):
    """On the host's alias of a CUDA tensor. It advances the CUDA generator."""
    device = torch.cuda.get_device_properties(generator.device)
    most_threads = device.multi_processor_count * device.max_threads_per_multi_processor
    is_dense = torch.empty_like(x).stride() == x.stride() or x.is_contiguous()
    width = 16 // x.itemsize if is_dense else 1
    while x.numel() % width or x.data_ptr() % (width * x.itemsize):
        width //= 2
    offset, mask = generator.get_offset(), torch.empty_like(x, dtype=torch.bool)
    drawn = kept(x.numel(), p, width, most_threads, generator.initial_seed(), offset)
    mask.copy_(drawn.view(x.shape) if width == 1 else drawn.as_strided(x.shape, x.stride()))
    generator.set_offset(offset + -(-x.numel() // (4 * threads_for(x.numel(), most_threads))) * 4)
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = 1 / torch.tensor(1 - p, dtype=wide).item()
    return torch.empty_like(x).copy_(x.to(wide) * mask * scale), mask
