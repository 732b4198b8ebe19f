"""What a host function calls to allocate and launch on the CPU."""

import ctypes
import functools
import mmap
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from fxfuse._compat.native import empty_strided, torch_library
from fxfuse.backends.llvm import jit
from fxfuse.backends.llvm.codegen.kernel import LlvmKernel
from fxfuse.backends.llvm.cpu import InstructionSet
from fxfuse.errors import BuildError, DeviceAssertError, LoadError
from fxfuse.ir.backend import Platform
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.launches import Scalar

HUGE_PAGE = 2 << 20  # Fact: bytes, on x86-64 and usually on AArch64
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it


def platform(kernels: Mapping[int, LlvmKernel], instructions: InstructionSet) -> Platform:
    namespace: dict[str, Any] = {"_empty": empty_strided, "_empty_large": empty_in_huge_pages}
    errors: dict[int, Exception] = {}
    for at, kernel in kernels.items():
        try:
            namespace[f"_kernel{at}"] = jit.load(kernel.module, instructions)
        except BuildError as error:
            errors[at] = error
        is_float = lambda x: isinstance(x, Scalar) and x.dtype.is_floating_point
        namespace[f"_pack{at}"] = struct.Struct("".join("qd"[is_float(x)] for x in kernel.arguments)).pack
        namespace[f"_fail{at}"] = functools.partial(_fail, kernel)
    if errors:
        raise LoadError(errors)
    return Platform(namespace, _launch, allocator=_allocator, by_address=True)


def _launch(at: int, grid: str, arguments: list[str]) -> str:
    return f"if _status := _kernel{at}(_pack{at}({', '.join(arguments)})): _fail{at}(_status)"


def _fail(kernel: LlvmKernel, status: int) -> NoReturn:
    """With eager's words, which differ from op to op."""
    message = kernel.messages[status - 1] if status > 0 else "torch's threads could not start"
    place = "".join(f"\n  {line}" for line in kernel.lines)
    if message == "index out of range":
        raise DeviceAssertError(
            f"index out of range in self: an index is out of bounds in {kernel.name}{place}"
        )
    raise RuntimeError(message + place)


def _allocator(buffer: Buffer) -> str:
    may_be_large = buffer.nbytes >= HUGE_PAGE or not isinstance(buffer.span, int)
    return "_empty_large" if may_be_large and _ADVICE and buffer.device.type == "cpu" else "_empty"


def empty_in_huge_pages(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A page fault for every 4 KB of fresh memory takes several times as long as a kernel does to fill it."""
    tensor = empty_strided(sizes, strides, dtype)
    if tensor.nbytes >= HUGE_PAGE:
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        torch_library().madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), _ADVICE)
    return tensor
