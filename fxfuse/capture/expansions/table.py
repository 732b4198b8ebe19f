"""The tables of expansions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxfuse.lower.table import opmath

EXPANSIONS: dict[Any, Callable[..., Any]] = {}
RANDOM_EXPANSIONS: dict[Any, Callable[..., Any]] = {}  # for numerics="fast"; each takes a seed first


def expands(*ops: Any, table: dict[Any, Any] = EXPANSIONS) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def wide(x: Tensor) -> Tensor:
    return x.to(opmath(x.dtype))
