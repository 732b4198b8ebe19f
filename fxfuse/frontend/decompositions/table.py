"""The tables of expansions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxfuse.ir.backend import Backend
from fxfuse.lower.table import opmath

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
RANDOM_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}  # for numerics="fast"; each takes a seed first
CPU_DECOMPOSITIONS: dict[
    Any, Callable[..., Any]
] = {}  # where the CPU's kernel gives other values than CUDA's


def decomposes(*ops: Any, table: dict[Any, Any] = DECOMPOSITIONS) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def decomposition_of(op: Any, backend: Backend) -> Callable[..., Any] | None:
    return (
        CPU_DECOMPOSITIONS[op]
        if op in CPU_DECOMPOSITIONS and not backend.like_cuda
        else DECOMPOSITIONS.get(op)
    )


def wide(x: Tensor) -> Tensor:
    return x.to(opmath(x.dtype))
