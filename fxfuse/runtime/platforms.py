"""What a host function calls to allocate and launch: on CUDA, or in the interpreter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.bindings import is_zero_tensor, view
from fxfuse.codegen.host import Platform
from fxfuse.codegen.source import KernelSource
from fxfuse.runtime import cuda, interpreter
from fxfuse.runtime.build import build
from fxfuse.runtime.errors import BuildError
from fxfuse.runtime.table import PointerTable, Table
from fxfuse.target import Target


class Failed(Exception):
    """Some kernels can't run. `errors` is by the position of their commands."""

    def __init__(self, errors: Mapping[int, Exception]) -> None:
        self.errors = errors


def load(sources: Mapping[int, KernelSource], target: Target | None) -> Platform:
    if target is not None and target.device.type == "cuda" and sources:
        return _on_cuda(sources, target)
    launchers = {source: interpreter.launcher(source) for source in set(sources.values())}
    namespace: dict[str, Any] = {f"_kernel{at}": launchers[source] for at, source in sources.items()}
    return Platform(
        namespace | {"_empty": interpreter.poisoned_empty, "_conform": conform, "_Table": Table},
        launch=lambda at, grid, args: f"_kernel{at}({', '.join([grid, *args])})",
        table=lambda at, entries: f"_Table(({entries}))",
        by_address=False,
    )


def _on_cuda(sources: Mapping[int, KernelSource], target: Target) -> Platform:
    index, distinct = target.device.index, list(dict.fromkeys(sources.values()))
    loaded: dict[KernelSource, Any] = {}
    for source, binary in zip(distinct, build(distinct, target.gpu.capability)):
        try:
            loaded[source] = binary if isinstance(binary, Exception) else cuda.launcher(binary, index)
        except BuildError as error:
            loaded[source] = error
    if errors := {
        at: loaded[source] for at, source in sources.items() if isinstance(loaded[source], Exception)
    }:
        raise Failed(errors)
    namespace = {
        f"_{name}": getattr(cuda, name)
        for name in ("current_device", "set_device", "restore_device", "current_stream")
    }
    namespace |= {f"_kernel{at}": loaded[source].direct for at, source in sources.items()}
    namespace |= {"_empty": cuda.empty_strided, "_conform": conform}

    def table(at: int, entries: str) -> str:
        namespace[f"_table{at}"] = PointerTable(target.device)
        return f"_table{at}.address(_stream, ({entries}))"

    return Platform(
        namespace,
        launch=lambda at, grid, args: loaded[sources[at]].spell(f"_kernel{at}", grid, "_stream", args),
        table=table,
        by_address=True,
        enter=[
            "_previous = _current_device()",
            f"_set_device({index})",
            f"_stream = _current_stream({index})",
        ],
        leave=[f"if _previous != {index}: _restore_device(_previous)"],
    )


def conform(
    tensor: Tensor, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, aligned: bool
) -> Tensor:
    """The tensor in the layout that tracing predicted, which kernels and views were made for."""
    if tensor.shape != sizes:
        raise RuntimeError(
            f"an op gave a tensor of shape {tuple(tensor.shape)}, but its fake kernel gave {tuple(sizes)}"
        )
    laid_out = all(size == 1 or own == stride for size, own, stride in zip(sizes, tensor.stride(), strides))
    plain = tensor.dtype is dtype and not tensor.is_neg() and not tensor.is_conj()
    plain = plain and not is_zero_tensor(tensor)
    if not tensor.numel() or (laid_out and plain and not (aligned and tensor.data_ptr() & 15)):
        return tensor
    result = torch.empty_strided(sizes, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(size if stride else 1 for size, stride in zip(sizes, strides))
    view(result, distinct, tuple(strides), 0).copy_(tensor[tuple(map(slice, distinct))])
    return result
