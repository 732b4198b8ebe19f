"""Compiles kernels, in parallel and once each. No GPU is needed."""

import functools
import marshal
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType

import torch

from fxfuse import cache
from fxfuse.backends.triton.source import KernelSource
from fxfuse.backends.triton.triton_source import require_triton
from fxfuse.errors import BuildError, ToolchainError

OLDEST_CAPABILITY = 80  # Triton's README: "NVIDIA GPUs (Compute Capability 8.0+)"
KEPT_BINARIES = 1024  # at some 50 kB each; a large model has a few hundred kernels
MOST_THREADS = 16  # Triton's Python front end is serial, which bounds what more threads could gain
_COMMENT = re.compile(r"^ *#.*\n", re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    source: KernelSource = field(repr=False)
    capability: int
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    shared: int  # bytes of shared memory for each program

    @property
    def registers(self) -> int:
        """For each thread."""
        return self._usage["REG"]

    @property
    def spills(self) -> int:
        """32-bit words of each thread's stack, as Triton's `n_spills`: libdevice's local arrays count too."""
        return self._usage["STACK"] // 4

    @functools.cached_property
    def sass(self) -> str:
        return _compiler().dump(self.cubin, "-sass")

    @functools.cached_property
    def _usage(self) -> dict[str, int]:
        return _compiler().usage(self.cubin, self.source.name)


def build(sources: Sequence[KernelSource], capability: int) -> list[Binary | Exception]:
    """For each source its binary, or a BuildError, or one ToolchainError for all if none can be built."""
    # Repeated layers give kernels that differ only in the lines that they quote.
    bare = {source: replace(source, text=_COMMENT.sub("", source.text)) for source in sources}
    distinct = {code: source for source, code in bare.items()}
    if not distinct:
        return []
    try:
        tools = toolchain(capability)
    except ToolchainError as error:
        return [error] * len(sources)

    def attempt(code: KernelSource) -> Binary | Exception:
        try:
            return _binary(code, capability, tools, cache.folder())
        except Exception as error:
            return _failure(distinct[code], capability, error)

    # Triton's passes release the GIL and ptxas is a process, so threads do: they need no __main__ guard.
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_THREADS), "fxfuse-build")
    try:
        built = dict(zip(distinct, pool.map(attempt, distinct)))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C doesn't wait for the whole queue
    return [built[bare[source]] for source in sources]


def toolchain(capability: int) -> str:
    """A key for the compiler and its settings. Raises ToolchainError if they can't serve this GPU."""
    if torch.version.hip:
        raise ToolchainError("generated kernels run on NVIDIA GPUs only, and this torch is built for ROCm")
    if capability < OLDEST_CAPABILITY:
        raise ToolchainError(f"generated kernels need compute capability 8.0 or more, not {capability / 10}")
    return _compiler().toolchain(capability)


@functools.lru_cache(KEPT_BINARIES)
def _binary(source: KernelSource, capability: int, tools: str, folder: Path) -> Binary:
    """`folder` is only part of the key: with a new cache folder, a build is a cold one."""
    key = repr((source, capability, tools, marshal.version))
    if (entry := cache.read("kernels", key)) is None:
        entry = marshal.dumps(_compiler().compile_kernel(source, capability))
        cache.write("kernels", key, entry)
    return Binary(source, capability, *marshal.loads(entry))


def _failure(source: KernelSource, capability: int, cause: Exception) -> BuildError:
    script = _compiler().reproducer(source, capability)
    path = cache.save("failures", f"{source.name[:100]}_{cache.digest(script)[:8]}.py", script.encode())
    where = f"To reproduce it, run: python {path}" if path else f"This script reproduces it:\n{script}"
    error = BuildError(f"kernel {source.name} did not compile for sm_{capability}: {cause}\n{where}")
    error.__cause__ = cause
    return error


def _compiler() -> ModuleType:
    require_triton()
    from fxfuse.backends.triton import triton_compiler

    return triton_compiler
