"""Triton's compiler stages, run in memory.

`triton.compile` is not used. It can't work without writing to its own cache, takes a truncated file there for
a whole one, and hashes Triton's whole library in each new process.
"""

import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget, Language
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend

from fxfuse.backends.triton.source import KernelSource
from fxfuse.backends.triton.triton_source import jit_function, parsing
from fxfuse.errors import ToolchainError


def options(source: KernelSource) -> dict[str, Any]:
    return {
        "num_warps": source.warps,
        "enable_fp_fusion": source.fast and not source.never_contracts,
        "enable_reflect_ftz": source.fast,
        "debug": source.asserts,
        "sanitize_overflow": False,
    }


def description(source: KernelSource) -> dict[str, Any]:
    """The arguments of `ASTSource` that follow the function."""
    constants = dict(source.constants)
    return {
        "signature": {param.name: param.type for param in source.params}
        | dict.fromkeys(constants, "constexpr"),
        "constexprs": constants,
        "attrs": {(i,): [["tt.divisibility", 16]] for i, p in enumerate(source.params) if p.multiple_of_16},
    }


def toolchain(capability: int) -> str:
    """Everything but the source that decides a binary."""
    if triton.knobs.runtime.interpret:
        raise ToolchainError("kernels can't be compiled while TRITON_INTERPRET is set")
    try:
        backend = _backend(capability)
        tools = backend.hash(), backend.parse_options({}).hash()
        known = f"'sm_{capability}'" in _help(get_ptxas(capability).path)
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        raise ToolchainError(f"Triton's CUDA tools are not usable: {error}") from error
    if not known:  # LLVM would abort the process
        raise ToolchainError(f"Triton {triton.__version__} does not support this GPU (sm_{capability})")
    return repr((_installation(), tools, sorted(libtriton.get_cache_invalidating_env_vars().items())))


@functools.cache
def _installation() -> tuple[Any, ...]:
    library = os.stat(libtriton.__file__)
    return triton.__version__, library.st_size, library.st_mtime_ns, Path(__file__).read_text("utf-8")


@functools.cache
def _help(tool: str) -> str:
    return subprocess.check_output([tool, "--help"], text=True)


def _backend(capability: int) -> Any:
    return make_backend(GPUTarget("cuda", capability, 32))


def front_end(source: KernelSource, capability: int) -> tuple[Any, Any]:
    """The kernel in Triton's IR, and the context that it lives in. This finds errors of type and scope."""
    backend = _backend(capability)
    chosen = backend.parse_options(options(source))
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    with parsing():  # this part is Python, so threads would gain nothing
        tree = ASTSource(jit_function(source), **description(source))
        hooks = backend.get_codegen_implementation(chosen), backend.get_module_map()
        return tree.make_ir(backend.target, chosen, *hooks, context), context


def compile_kernel(source: KernelSource, capability: int) -> tuple[bytes, str, int]:
    """The cubin, the PTX and the bytes of shared memory."""
    code, _context = front_end(source, capability)
    backend, stages = _backend(capability), dict[str, Any]()
    chosen = backend.parse_options(options(source))
    backend.add_stages(stages, chosen, Language.TRITON)
    metadata, results = {"target": backend.target, **vars(chosen)}, {}
    for name, stage in stages.items():
        code = results[name] = stage(code, metadata)
    scratch = metadata["global_scratch_size"] or metadata["profile_scratch_size"]
    if scratch or metadata["num_warps"] != source.warps:
        raise NotImplementedError("the kernel needs scratch memory or extra warps, which launches don't give")
    return results["cubin"], results["ptx"], metadata["shared"]


def dump(cubin: bytes, flag: str) -> str:
    """What NVIDIA's cuobjdump prints."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        helper = {"NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True, env=os.environ | helper, stderr=subprocess.PIPE)


def usage(cubin: bytes, function: str) -> dict[str, int]:
    """Its registers, stack and other resources, by cuobjdump's names for them."""
    text = dump(cubin, "-res-usage").partition(f"Function {function}:")[2]
    return {name: int(count) for name, count in reversed(re.findall(r"(\w+):(\d+)", text))}


def reproducer(source: KernelSource, capability: int) -> str:
    """A script that compiles the kernel with Triton alone."""
    return f"""{source.text}

if __name__ == "__main__":
    from triton.backends.compiler import GPUTarget

    source = triton.compiler.ASTSource({source.name}, **{description(source)!r})
    triton.compile(source, GPUTarget("cuda", {capability}, 32), {options(source)!r})
"""
