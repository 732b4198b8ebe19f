"""What a host function calls to allocate and launch: on CUDA, or in the interpreter."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from fxfuse._compat import cuda as bindings
from fxfuse.backends.triton import interpreter
from fxfuse.backends.triton.build import build
from fxfuse.backends.triton.launch import cuda
from fxfuse.backends.triton.launch.table import PointerTable, TensorTable
from fxfuse.backends.triton.source import KernelSource
from fxfuse.errors import BuildError, LoadError
from fxfuse.ir.backend import Platform


def in_interpreter(sources: Mapping[int, KernelSource]) -> Platform:
    launchers = {source: interpreter.launcher(source) for source in set(sources.values())}
    kernels = {f"_kernel{at}": launchers[source] for at, source in sources.items()}
    return Platform(kernels | {"_empty": interpreter.poisoned_empty, "_table": TensorTable})


def on_device(device: torch.device) -> Platform:
    """With no kernels yet. Its host function makes the device the current one."""
    names = ("current_device", "set_device", "restore_device", "current_stream")
    index = device.index
    return Platform(
        {f"_{name}": getattr(bindings, name) for name in names} | {"_empty": bindings.empty_strided},
        enter=[
            "_previous = _current_device()",
            f"_set_device({index})",
            f"_stream = _current_stream({index})",
        ],
        leave=[f"if _previous != {index}: _restore_device(_previous)"],
    )


def on_cuda(sources: Mapping[int, KernelSource], device: torch.device, capability: int) -> Platform:
    index, distinct = device.index, list(dict.fromkeys(sources.values()))
    loaded: dict[KernelSource, Any] = {}
    for source, binary in zip(distinct, build(distinct, capability)):
        try:
            loaded[source] = binary if isinstance(binary, Exception) else cuda.launcher(binary, index)
        except BuildError as error:
            loaded[source] = error
    errors = {at: loaded[source] for at, source in sources.items() if isinstance(loaded[source], Exception)}
    if errors:
        raise LoadError(errors)
    bare = on_device(device)
    kernels = {f"_kernel{at}": loaded[source].direct for at, source in sources.items()}
    namespace = {**bare.namespace, **kernels}

    def launch(at: int, grid: str, args: list[str]) -> str:
        return loaded[sources[at]].spell(f"_kernel{at}", grid, "_stream", args)

    def table(at: int, entries: str) -> str:
        namespace[f"_table{at}"] = PointerTable(device)
        return f"_table{at}.address(_stream, ({entries}))"

    return replace(bare, namespace=namespace, launch=launch, table=table, by_address=True)
