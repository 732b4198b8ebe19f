"""Makes the stand-in driver compute, so that code for `device="cuda"` can be checked for values.

    python -m tests.support.fake_cuda PYTEST_ARGUMENTS

A launch is decoded from the bytes that reach the driver, and its PTX is run in the emulator. An ATen op runs
its CPU kernel on the same memory, corrected to CUDA's bits where cuda_eager.py has a model. Both are deferred
under graph capture. All streams run at once and in order, so a missing wait between streams does not show.
"""

import contextlib
import ctypes
import functools
import gc
import re
import struct
import sys
import traceback
import warnings
from collections import defaultdict, deque
from dataclasses import dataclass

from tests.support import driver

library = driver.install()

import pytest  # noqa: E402
import torch  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402
from triton.compiler import CompiledKernel  # noqa: E402

from fxfuse._compat import flex  # noqa: E402
from fxfuse.backends.triton.build import Binary  # noqa: E402
from fxfuse.backends.triton.interpreter.memory import raw  # noqa: E402
from fxfuse.backends.triton.source import KernelSource  # noqa: E402
from tests.support import cuda_eager, curand, ptx  # noqa: E402
from tests.support.cuda_libraries import TWINS, named  # noqa: E402

FORMATS = {"i1": "?", "i32": "i", "i64": "q", "u32": "I", "u64": "Q", "fp32": "f", "fp64": "d"}


@dataclass
class Launch:
    binary: Binary
    device: int
    grid: tuple
    block: tuple
    shared: int
    stream: int
    args: list  # with Triton's scratch pointers last


class Gpu:
    """The Python half of the driver, and its log."""

    def __init__(self):
        self.launches, self.copies, self.replays = deque(maxlen=0), 0, 0  # see `launch_log`
        self.milliseconds = lambda launch: 0.0  # how far a launch moves the clock that events read
        self.binaries, self.modules = {}, {}
        self.shared_limit = defaultdict(lambda: 48 << 10)
        self.graphs = defaultdict(list)

    def enqueue(self, stream, work):
        if capturing(stream):
            self.graphs[word("capture")].append(work)
        else:
            work()

    def cudaGraphLaunch(self, graph, *_):
        self.replays += 1
        for work in self.graphs[graph]:
            work()

    def cudaMemcpyAsync(self, target, source, size, kind, stream, *_):
        self.copies += 1
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def cudaMemsetAsync(self, target, byte, size, stream, *_):
        self.enqueue(stream, lambda: ctypes.memset(target, byte & 0xFF, size))

    def cudaLaunchKernel(self, *_):
        raise NotImplementedError("an ATen kernel that has no CPU twin: see cuda_libraries.py")

    cudaLaunchKernelExC = cudaLaunchKernel

    def cuModuleLoadData(self, out, image, *_):
        self.modules[read(out)] = self.binaries[image], library.current_context() - 1

    def cuModuleGetFunction(self, out, module, name, *_):
        binary, _ = self.modules[read(out)] = self.modules[module]
        assert f".entry {ctypes.string_at(name).decode()}(" in binary.ptx

    def cuFuncSetAttribute(self, function, attribute, value, *_):
        assert attribute & 0xFFFFFFFF == 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.shared_limit[function] = value & 0xFFFFFFFF

    def cuLaunchKernelEx(self, configuration, function, pointers, *_):
        """As Triton launches a user's own kernel."""
        self.cuLaunchKernel(function, *struct.unpack("7IQ", ctypes.string_at(configuration, 40)), pointers)

    def cuLaunchKernel(self, function, *words):
        *sizes, shared = (size & 0xFFFFFFFF for size in words[:7])
        stream, pointers = words[7:9]
        binary, device = self.modules[function]
        assert binary.shared <= shared <= self.shared_limit[function]
        assert sizes[3:] == [int(re.search(r"\.reqntid (\d+)", binary.ptx)[1]), 1, 1]
        widths = re.findall(rf"\.param \.[a-z](\d+) .*\b{binary.source.name}_param_\d+", binary.ptx)
        formats = [FORMATS.get(param.type, "Q") for param in binary.source.params]
        data = [ctypes.string_at(read(pointers + 8 * n), int(bits) // 8) for n, bits in enumerate(widths)]
        # Only now may the GIL be released: torch's launcher keeps one set of arguments for all threads.
        assert device == library.current_context() - 1, "the kernel was loaded on another device"
        bits = [int.from_bytes(each, "little") for each in data]
        args = [struct.unpack(*each)[0] for each in zip(formats, data)] + bits[len(formats) :]
        for param, value in zip(binary.source.params, args):
            assert not (param.multiple_of_16 and value % 16), f"{param.name} is not a multiple of 16"
        launch = Launch(binary, device, tuple(sizes[:3]), tuple(sizes[3:]), shared, stream, args)
        self.launches.append(launch)
        self.enqueue(stream, functools.partial(self.execute, launch, bits, allocations(binary.source, bits)))

    def execute(self, launch, arguments, allocations):
        try:
            ptx.run(launch.binary.ptx, launch.grid, arguments, launch.shared, allocations)
        except Exception as error:
            error.add_note(launch.binary.source.text)
            raise
        ctypes.c_double.in_dll(library, "now").value += self.milliseconds(launch)


def allocations(source, arguments):
    """The bytes of the live tensors that a kernel is given. Through a table, it may reach any."""
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    live = [
        (block["address"], block["address"] + block["requested_size"])
        for block in blocks
        if block["state"] == "active_allocated"
    ]
    if "tl.pointer_type" in source.text:
        return live
    return [(start, end) for start, end in live if any(start <= value < end for value in arguments)]


gpu = Gpu()


@pytest.fixture(autouse=True)
def launch_log(monkeypatch):
    """For the tests that import it, `gpu.launches` lists their launches. Otherwise it would be a leak."""
    monkeypatch.setattr(gpu, "launches", [])


def word(name):
    return ctypes.c_uint64.in_dll(library, name).value


def read(address):
    return ctypes.c_uint64.from_address(address).value


def capturing(stream):
    return word("capture") and stream == word("captured_stream")


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
def hook(name, words):
    try:
        getattr(gpu, name.decode().lstrip("_"))(*words[:11])
    except ptx.AssertFailed as failure:
        print(f"Assertion `{failure}` failed.", file=sys.stderr)
        return fail(710, "device-side assert triggered")  # CUDA_ERROR_ASSERT
    except Exception as error:
        traceback.print_exc()
        return fail(999, f"{type(error).__name__}: {error}")  # CUDA_ERROR_UNKNOWN
    return 0


def fail(code, text):
    (ctypes.c_char * 1024).in_dll(library, "error_text").value = text.encode()[:1000]
    return code


def on_host(x):
    """A CPU tensor on the same memory. Like a queued kernel, it doesn't keep that memory allocated."""
    if not x.is_cuda:
        return x
    if not x.numel():
        return torch.empty_like(x, device="cpu")
    storage = x.untyped_storage()
    flat = torch.frombuffer(raw(storage.data_ptr(), storage.data_ptr() + storage.nbytes()), dtype=torch.uint8)
    alias = torch.empty(0, dtype=x.dtype, device="cpu")
    return alias.set_(flat.untyped_storage(), x.storage_offset(), x.shape, x.stride())


@contextlib.contextmanager
def random_stream(generator):
    """The CPU's draws follow a CUDA generator and advance it, as a CUDA kernel's would."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
        generator.set_offset(generator.get_offset() + 4)
        yield


def run_on_host(op, *args, **kwargs):
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_random &= "attention" not in op.name() or bool(named(op, args, kwargs)["dropout_p"])
    if any(
        isinstance(x, int | float) and str(slot.type) == "Tensor"
        for x, slot in zip(args, op._schema.arguments)
    ):
        op = op.overloadpacket  # torch has unwrapped a scalar, which not every Tensor overload takes back
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    device = next(x.device for x in tensors if x.is_cuda)
    stream = torch.cuda.current_stream(device).cuda_stream
    generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
    kwargs |= {"generator": None} if "generator" in kwargs else {}

    def call(stand_ins, template=tree_map_only(torch.Tensor, lambda x: torch.empty(0), (args, kwargs))):  # noqa: B008
        remaining = iter(stand_ins)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(remaining), template)
        if op is torch.ops.aten.native_dropout.default and stand_ins is aliases and not deferred:
            x, p, train = args
            if train is not False and p < 1 and x.numel() and x.is_floating_point():
                return curand.native_dropout(x, p, generator)
        with random_stream(generator) if is_random and not capturing(stream) else contextlib.nullcontext():
            if stand_ins is not aliases:  # only the results' layouts are wanted
                return op(*args, **kwargs)
            if op in TWINS:
                return TWINS[op](*args, **kwargs)
            return cuda_eager.call(op, args, kwargs, host_scalars)

    def on_device(result):
        for real, stand_in in zip(tensors, stand_ins):
            if result is stand_in:  # written in place, and an empty out= argument has grown
                return (
                    real
                    if real.numel()
                    else real.resize_(result.shape).as_strided_(result.shape, result.stride())
                )
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)

    def finish(results):
        for target, result in zip(targets, tree_leaves(results)):
            if target is not None and target.data_ptr() != result.data_ptr():
                target.copy_(result)

    aliases = [on_host(x) for x in tensors]
    host_scalars = [x for x in tensors if not x.is_cuda and not x.ndim]
    deferred = capturing(stream)
    stand_ins = (
        [torch.empty_like(x, device="meta") if x.is_cuda else x for x in tensors] if deferred else aliases
    )
    results = call(stand_ins)
    outputs = tree_map_only(torch.Tensor, on_device, results)
    targets = [on_host(x) if isinstance(x, torch.Tensor) else None for x in tree_leaves(outputs)]
    if deferred:
        gpu.enqueue(stream, torch.inference_mode()(lambda: finish(call(aliases))))
    else:
        finish(results)
    return outputs


def override_aten():
    aten, has = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    real = r"empty|resize|set_$|is_set_to|record_stream|_local_scalar_dense|_efficientzero"
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    with_twins = {op.name() for op in TWINS}
    for name in names:
        on_both = has(f"aten::{name}", "CUDA") and any(
            has(f"aten::{name}", key) for key in ("CPU", "CompositeExplicitAutograd")
        )
        base, _, overload = name.partition(".")
        if (on_both and not re.match(real, base)) or f"aten::{name}" in with_twins:
            op = getattr(getattr(torch.ops.aten, base), overload or "default")
            if not op.is_view:
                aten.impl(name, functools.partial(run_on_host, op), "CUDA")
    memcpy = torch.library.get_kernel("aten::copy_", "CUDA")

    def copy(keys, target, source, non_blocking=False):
        if source._is_zerotensor():
            return target.zero_()
        if target.is_cuda and source.is_cuda:
            return run_on_host(torch.ops.aten.copy_.default, target, source)
        if source.is_cuda:  # torch would convert on the device first, with a kernel
            source = torch.empty_like(target, device=source.device).copy_(source)
        elif not (target.is_contiguous() and source.dtype == target.dtype):
            return target.copy_(source.to(target.dtype).contiguous().to(target.device))
        return memcpy.call_boxed(keys, target, source, non_blocking)

    aten.impl("copy_", copy, "CUDA", with_keyset=True)
    return aten


def remember_binaries(init=Binary.__init__):
    """The driver sees only a cubin's address, and the emulator needs its PTX."""

    def spy(binary, *args, **kwargs):
        init(binary, *args, **kwargs)
        gpu.binaries[ctypes.cast(binary.cubin, ctypes.c_void_p).value] = binary

    def spy_on_triton(kernel, load=CompiledKernel._init_handles):
        source = KernelSource(kernel.name, kernel.src.fn.src, (), (), kernel.metadata.num_warps)
        Binary(source, 90, kernel.kernel, kernel.asm["ptx"], kernel.metadata.shared)
        load(kernel)

    Binary.__init__, CompiledKernel._init_handles = spy, spy_on_triton


ctypes.c_void_p.in_dll(library, "hook").value = ctypes.cast(hook, ctypes.c_void_p).value
sys.setswitchinterval(10)  # a real driver call is never interrupted by another Python thread
remember_binaries()
flex.compile_region = lambda module: module  # unfused, as this driver can't load Inductor's kernels
with warnings.catch_warnings(action="ignore"):  # of overriding kernels
    overrides = override_aten()

if __name__ == "__main__":
    gc.freeze()  # so that no collection walks the imported modules
    sys.modules["tests.support.fake_cuda"] = sys.modules[__name__]
    sys.exit(pytest.main(["-p", "no:xdist", "-p", "no:cacheprovider", *sys.argv[1:]]))  # in this process
