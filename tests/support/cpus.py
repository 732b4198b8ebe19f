"""Runs tests that ask for the interpreter as machine code, and watches the edges of their buffers."""

import contextlib
import ctypes
import mmap
from dataclasses import replace
from unittest import mock

import torch

from fxfuse.backends import choice
from fxfuse.backends.llvm import launch
from fxfuse.backends.llvm.backend import LlvmBackend
from fxfuse.backends.llvm.cpu import AVX2, AVX512, NEON, SSE2, Cpu
from fxfuse.ir.sizes import span

HOST = Cpu.host()
_X86 = [SSE2, AVX2, AVX512]
RUNNABLE = [NEON] if HOST.instructions == NEON else _X86[: _X86.index(HOST.instructions) + 1]


def small(cpu):
    """One on which small tensors are split, blocked and shared between threads."""
    return replace(cpu, name="small", block_bytes=128, row_bytes=2048, least_shared=20, launch_seconds=3e-9)


@contextlib.contextmanager
def compiling_for(cpu=HOST):
    """`planning_for(SMALL)` then gives the small form of that CPU."""
    native = lambda fast, gpu: LlvmBackend(fast=fast, cpu=small(cpu) if gpu.name == "small" else cpu)
    with mock.patch.multiple(choice, InterpreterBackend=native, require_triton=lambda: None):
        yield


def fenced_storage(nbytes, at_end):
    """Full of NaN, with a page that can't be touched right after it, or right before it."""
    page = mmap.PAGESIZE
    inner = -(-max(nbytes, 1) // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    whole = torch.frombuffer(memory, dtype=torch.uint8).fill_(0xFF)
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.data_ptr() + start), page, 0) == 0
    offset = page + (inner - max(nbytes, 1)) * at_end
    return torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=max(nbytes, 1)).untyped_storage()


def fence(tensors, at_end):
    """Move them to fenced storage. Those that shared memory still do."""
    moved = {}
    for x in tensors:
        old = x.untyped_storage()
        if old.nbytes() and old.data_ptr() not in moved:
            moved[old.data_ptr()] = old, fenced_storage(old.nbytes(), at_end).copy_(old)
        if old.nbytes():
            x.data = x.new_empty(0).set_(moved[old.data_ptr()][1], x.storage_offset(), x.shape, x.stride())
    return tensors


def _fenced_empty(sizes, strides, dtype):
    storage = fenced_storage(span(sizes, strides) * dtype.itemsize, _fenced_empty.at_end)
    return torch.empty(0, dtype=dtype).set_(storage, 0, sizes, strides)


def allocating_with_fences(at_end):
    """For what is compiled inside. Its later calls take the latest `at_end`."""
    _fenced_empty.at_end = at_end
    return mock.patch.object(launch, "empty_strided", _fenced_empty)
