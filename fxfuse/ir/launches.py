"""Kernels as a back end runs them: cut into tiles, grouped into launches, and given arguments."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import torch

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import extent
from fxfuse.ir.printer import Names
from fxfuse.ir.sizes import Size, ceil_div, product
from fxfuse.ir.steps import Call, Kernel, Origin
from fxfuse.ir.text import indented

Role = Literal["grid", "persistent", "looped"]


@dataclass(frozen=True)
class Dim:
    """A dimension of the tile: some axes, flattened. Programs share it, hold it whole or loop along it."""

    axes: tuple[Expr, ...]
    block: int
    role: Role = "grid"

    @property
    def size(self) -> Size:
        return product(map(extent, self.axes))


@dataclass(frozen=True)
class Tiled:
    kernel: Kernel
    dims: tuple[Dim, ...]  # the slowest first

    @property
    def programs(self) -> Size:
        return product(ceil_div(dim.size, dim.block) for dim in self.dims if dim.role == "grid")

    @property
    def elements(self) -> int:
        return math.prod(dim.block for dim in self.dims)

    @property
    def loop(self) -> Dim | None:
        return next((dim for dim in self.dims if dim.role == "looped"), None)

    def __str__(self) -> str:
        return "\n".join(self.lines(Names()))

    def lines(self, names: Names) -> list[str]:
        return self.kernel.lines(names, [(dim.axes, f"{dim.role}, block {dim.block}") for dim in self.dims])


@dataclass(frozen=True, eq=False)
class Launch:
    """Kernels that don't depend on each other, and start together."""

    members: tuple[Tiled, ...]

    @cached_property
    def reads(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for member in self.members for value in member.kernel.reads))

    @cached_property
    def writes(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(value for member in self.members for value in member.kernel.writes))

    @cached_property
    def origins(self) -> list[Origin]:
        return sorted(frozenset().union(*(member.kernel.origins for member in self.members)))

    def __str__(self) -> str:
        names = Names()
        settings = ", ".join(f"{each.name}={getattr(self, each.name)}" for each in fields(self)[1:])
        members = (line for member in self.members for line in member.lines(names))
        return "\n".join([f"launch({settings}):", *indented(members)])


Command = Launch | Call


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    offset: int = 0  # in elements


@dataclass(frozen=True)
class Scalar:
    """A number that the host passes by value: Python source, or an element of a CPU tensor."""

    source: str | tuple[Buffer, Size]
    dtype: torch.dtype


@dataclass(frozen=True)
class ArgumentTable:
    """Addresses and sizes that are too many to be parameters."""

    entries: tuple[Pointer | Scalar, ...]


@dataclass(frozen=True)
class RenderedKernel:
    """What the host needs to know of a launch's code. A back end adds the code itself."""

    name: str
    arguments: tuple[Pointer | Scalar | ArgumentTable, ...]
    grid: Size
    ops: tuple[str, ...]
    lines: tuple[str, ...]  # the user's
    bytes_moved: int
