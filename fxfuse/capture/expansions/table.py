"""The tables of expansions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxfuse.lower.table import opmath
from fxfuse.target import Target

EXPANSIONS: dict[Any, Callable[..., Any]] = {}
RANDOM_EXPANSIONS: dict[Any, Callable[..., Any]] = {}  # for numerics="fast"; each takes a seed first
CPU_EXPANSIONS: dict[Any, Callable[..., Any]] = {}  # where the CPU's kernel gives other values than CUDA's


def expands(*ops: Any, table: dict[Any, Any] = EXPANSIONS) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def expansion_of(op: Any, target: Target) -> Callable[..., Any] | None:
    return CPU_EXPANSIONS[op] if op in CPU_EXPANSIONS and not target.like_cuda else EXPANSIONS.get(op)


def wide(x: Tensor) -> Tensor:
    return x.to(opmath(x.dtype))
