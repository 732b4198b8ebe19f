"""A stand-in for CUDA's driver and runtime libraries: two H100s whose memory is the host's.

Loaded before torch, it lets the real caching allocator, streams, autograd threads, CUDA graphs and launchers
run. By itself it executes nothing and only counts launches, which is what a host benchmark wants;
`fake_cuda` adds execution. It can't be unloaded, so it needs a process of its own.
"""

import ctypes
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The signature of every function is eleven words, a to k, of which the caller sets as many as it has.
_PRELUDE = """
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <driver_types.h>
typedef uint64_t word;
#define WORDS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k
#define INT(p) (*(int *)(p))
#define WORD(p) (*(word *)(p))
#define HOOK (hook ? hook(__func__, (word[]){a, b, c, d, e, f, g, h, i, j, k}) : 0)
int (*hook)(const char *, word *);
word launches, library_launches, segments[4096][2], captured_stream, capture;
double now;
char error_text[1024] = "an error from the stand-in";
static int invalidated, kinds[4096];
static word serial = 4096;
static __thread int last_error;
static __thread int device, context, pushed;  /* a context is its device plus one, or 0 for none */
int current_context(void) { return context; }
static word fresh(void) { return __sync_add_and_fetch(&serial, 16); }
static int status(word stream) { return capture && stream == captured_stream ? 1 + invalidated : 0; }
static int invalidate(void) { invalidated = 1; return cudaErrorStreamCaptureUnsupported; }
static int allocate(word out, word size, int kind) {
    if (size > 8ul << 30) return cudaErrorMemoryAllocation;
    WORD(out) = (word)aligned_alloc(512, size = (size + 511) & ~511ul);
    if (hook) memset((void *)WORD(out), 0xFF, size);
    int n = 0;
    while (!__sync_bool_compare_and_swap(&segments[n][0], 0, WORD(out))) n++;
    segments[n][1] = WORD(out) + size;
    kinds[n] = kind;
    return 0;
}
static int find(word address) {
    for (int n = 0; n < 4096; n++) if (segments[n][0] <= address && address < segments[n][1]) return n;
    return -1;
}
static int describe(struct cudaDeviceProp *p) {
    *p = (struct cudaDeviceProp){
        .name = "Stand-in H100", .major = 9, .multiProcessorCount = 132, .warpSize = 32,
        .totalGlobalMem = 8ul << 30, .l2CacheSize = 1 << 20, .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472};
    return 0;
}
static int attribute(int which) {
    switch (which) {
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
        case cudaDevAttrMaxRegistersPerBlock: return 65536;
        case cudaDevAttrMultiProcessorCount: return 132;
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrComputeCapabilityMinor: return 0;
        default: return 32;
    }
}
const char *cudaGetErrorString(int error) { return error_text; }
"""
_FUNCTIONS = {
    # Devices and contexts
    "cudaGetDeviceCount cuDeviceGetCount": "INT(a) = 2",
    "cudaGetDevice cuCtxGetDevice": "INT(a) = device",
    "cudaSetDevice": "device = a; context = device + 1",
    "cudaGetDeviceProperties cudaGetDeviceProperties_v2": "describe((void *)a)",
    "cudaDeviceGetAttribute cuDeviceGetAttribute": "INT(a) = attribute(b)",
    "cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion": "INT(a) = 13000",
    "cuDeviceGet": "INT(a) = b",
    "cuDevicePrimaryCtxRetain": "WORD(a) = (int)b + 1",
    "cuDevicePrimaryCtxGetState": "INT(c) = 1",
    "cuCtxGetCurrent": "WORD(a) = context",
    "cuCtxSetCurrent": "context = a",
    "cuCtxPushCurrent_v2": "pushed = context; context = a",
    "cuCtxPopCurrent_v2": "WORD(a) = context; context = pushed",
    "cuGetErrorString": "WORD(b) = (word)cudaGetErrorString(a)",
    # Memory
    "cudaMalloc": "context = device + 1; return allocate(a, b, cudaMemoryTypeDevice)",
    "cudaFree cudaFreeHost": "int n = find(a); if (n >= 0) memset(segments[n], 0, 16), free((void *)a)",
    "cudaHostAlloc": "return allocate(a, b, cudaMemoryTypeHost)",
    "cudaMemGetInfo": "WORD(a) = WORD(b) = 8ul << 30",
    "cudaPointerGetAttributes": "INT(a) = find(b) < 0 ? cudaMemoryTypeUnregistered : kinds[find(b)]",
    "cuPointerGetAttribute": "WORD(a) = c",
    "cudaMemcpyAsync cudaMemsetAsync": "return HOOK",
    # Streams, events and graphs
    "cudaDeviceGetStreamPriorityRange": "INT(a) = 0; INT(b) = -3",
    "cudaStreamCreateWithPriority cudaStreamCreateWithFlags": "WORD(a) = fresh()",
    "cudaStreamSynchronize": "if (status(a)) return invalidate()",
    "cudaDeviceSynchronize": "if (capture) return invalidate()",
    "cudaEventCreateWithFlags": "WORD(a) = (word)calloc(1, 8)",
    "cudaEventDestroy": "free((void *)a)",
    "cudaEventRecord cudaEventRecordWithFlags": "*(double *)a = now += 0.01",
    "cudaEventElapsedTime": "*(float *)a = *(double *)c - *(double *)b",
    "cudaStreamBeginCapture": "captured_stream = a; capture = fresh(); invalidated = 0",
    "cudaStreamEndCapture": "WORD(b) = invalidated ? 0 : capture; capture = 0; if (invalidated) return 901",
    "cudaStreamIsCapturing": "INT(b) = status(a)",
    "cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v2": (
        "INT(b) = status(a); if (c) WORD(c) = capture; if (d) WORD(d) = capture"
    ),
    "cudaGraphGetNodes": "WORD(c) = 1",
    "cudaGraphInstantiateWithFlags": "WORD(a) = b",
    "cudaGraphLaunch": "return HOOK",
    # Kernels
    "cuModuleLoad cuModuleLoadData cuModuleGetFunction": "WORD(a) = fresh(); return HOOK",
    "cuFuncGetAttribute": "INT(a) = (int)b == 0 ? 1024 : (int)b == 4 ? 32 : 0",  # most threads; registers
    "cuFuncSetAttribute": "return HOOK",
    "cuLaunchKernel cuLaunchKernelEx": "if (!context) return 201; launches++; return HOOK",
    "__cudaLaunchKernel cudaLaunchKernel cudaLaunchKernelExC": "library_launches++; return last_error = HOOK",
    "cudaGetLastError": "int error = last_error; last_error = 0; return error",
    # Nothing to do
    """cuInit cuModuleUnload cuFuncSetCacheConfig cuCtxGetLimit cuCtxSetLimit cuLinkAddData_v2 cuLinkComplete
    cuLinkCreate_v2 cuLaunchCooperativeKernel cuModuleLoadDataEx cuTensorMapEncodeTiled __cudaGetKernel
    cuOccupancyMaxActiveBlocksPerMultiprocessor __cudaPushCallConfiguration __cudaPopCallConfiguration
    cudaPeekAtLastError cudaStreamWaitEvent cudaStreamQuery cudaEventQuery
    cudaEventSynchronize cudaThreadExchangeStreamCaptureMode cudaGraphDestroy cudaGraphExecDestroy""": "",
}


def headers():
    """CUDA's headers come with torch's wheels, and the ones that they include come with Triton's."""
    found = [importlib.util.find_spec(name) for name in ("nvidia", "triton")]
    roots = [Path(root) for spec in found if spec for root in spec.submodule_search_locations]
    patterns = "*/include/driver_types.h", "backends/nvidia/include/driver_types.h"
    return [path.parent for root in roots for pattern in patterns for path in root.glob(pattern)]


def available():
    return len(headers()) > 1 and shutil.which("cc") is not None


@functools.cache
def install():
    """Build and load the library, and return it."""
    assert "torch" not in sys.modules, "the stand-in must be loaded before torch"
    text = _PRELUDE + "".join(
        f"int {name}(WORDS) {{ {body}; return 0; }}\n"
        for names, body in _FUNCTIONS.items()
        for name in names.split()
    )
    folder = tempfile.TemporaryDirectory(prefix="fxfuse-driver-")
    path = os.path.join(folder.name, "libcuda.so.1")
    flags = [
        "-O2",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1,-Bsymbolic",
        *(f"-I{p}" for p in headers()),
    ]
    subprocess.run(["cc", *flags, "-xc", "-", "-o", path], input=text, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # first in the search order, so also ahead of libcudart
    library.folder = folder
    return library
