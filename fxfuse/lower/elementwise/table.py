"""How an elementwise op is described."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from fxfuse.ir.expr import Expr
from fxfuse.target import Target


class Unsupported(Exception):
    """A lowering declines this call, which then runs in eager. The message is the reason."""


@dataclass(frozen=True)
class Element:
    """An argument that is known only at run time, for one element of the result.

    A "tensor" has dimensions, and a "0-d" tensor has none. A "host" tensor is a 0-d CPU tensor in a
    GPU op. A "number" is a symbolic Python bool, int or float, held as bool, int64 or float64.
    """

    value: Expr
    kind: Literal["tensor", "0-d", "host", "number"]


@dataclass(frozen=True)
class Context:
    dtype: torch.dtype  # of the result
    target: Target


@dataclass(frozen=True)
class Elementwise:
    lower: Callable[..., Expr]  # (Context, *args, **kwargs) to an expression of the result's dtype
    weight: int = 1  # primitive ops that it counts as, toward `fusion_threshold`


ELEMENTWISE: dict[Any, Elementwise] = {}
