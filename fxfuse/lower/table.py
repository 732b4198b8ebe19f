"""How an op that moves or combines elements is lowered: as ordinary code that emits stores."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fxfuse.ir.backend import Backend
from fxfuse.ir.buffers import View, packed
from fxfuse.ir.expr import Expr, bitcast, const, host
from fxfuse.ir.index import axis, number
from fxfuse.ir.sizes import Poly, Size
from fxfuse.ir.steps import Call, Kernel, Origin, Python, Step, Store
from fxfuse.lower.elementwise import Element
from fxfuse.lower.elementwise.table import checked, need
from fxfuse.lower.float8 import as_bytes

Index = Sequence[Expr]
ALWAYS = math.inf  # the weight of an op that is worth a kernel by itself


@dataclass
class Builder:
    """Collects the kernels that compute one node's results."""

    results: list[View]
    backend: Backend
    origin: Origin
    kernels: list[Step] = field(default_factory=list)
    shared: dict[Any, Any] = field(default_factory=dict)  # what earlier nodes made, that this one may use
    base: View | None = None  # the operand that the result is an updated copy of

    @property
    def out(self) -> View:
        return self.results[0]

    def emit(self, *stores: tuple[View, Index, Expr]) -> None:
        """One kernel that writes `view[index] = value` for each triple."""
        origins = frozenset([self.origin])
        held = lambda view, value: bitcast(as_bytes(value.to(view.dtype)), view.buffer.held_as)
        made = (
            Store(view.buffer, view.address(index), held(view, value), origins)
            for view, index, value in stores
        )
        self.kernels.append(Kernel(tuple(made)).coalesced())

    def combine(self, address: Expr, value: Expr, kind: str) -> None:
        """One kernel that joins values to what the result holds, by a kind of reduction."""
        store = Store(self.out.buffer, address, value.to(self.out.dtype), frozenset([self.origin]), kind)
        self.kernels.append(Kernel((store,)).coalesced())

    def temporary(
        self, role: str, sizes: Sequence[Size], dtype: torch.dtype, strides: Sequence[Size] | None = None
    ) -> View:
        buffer = packed(f"{self.out.buffer.name}__{role}", sizes, dtype, self.out.buffer.device)
        buffer.strides = tuple(strides or buffer.strides)
        return buffer.view()

    def call(self, op: Any, args: tuple, kwargs: dict[str, Any], *results: View, reason: str) -> None:
        """An ATen op in eager, whose results are these temporaries."""
        for view in results:
            view.buffer.source, view.buffer.owned = "call", True
        made = tuple(view.buffer for view in results)
        origin = replace(self.origin, op=op.overloadpacket.__name__)
        self.kernels.append(Call(op, args, kwargs, made if len(made) > 1 else made[0], origin, reason))

    def fill(self, view: View, element: Callable[[Index], Expr]) -> None:
        if 0 not in view.sizes:
            index = axes(view.sizes)
            self.emit((view, index, element(index)))

    def copy(self, view: View, source: View) -> None:
        self.fill(view, source.__getitem__)

    def start_from(self, base: View) -> None:
        """Let the result begin as a copy of `base`, so that later stores may cover only a part of it."""
        first = self.temporary("base", self.out.sizes, self.out.dtype, self.out.strides)
        self.copy(first, base)
        self.out.buffer.overwrites, self.base = first.buffer, base


@dataclass(frozen=True)
class Lowering:
    lower: Callable[..., None]  # (Builder, *args, **kwargs), with a View for each tensor
    weight: float  # primitive ops that it counts as, toward `fusion_threshold`
    recomputable: bool  # cheap enough to do again in the backward, where it fuses with its users


LOWERINGS: dict[Any, Lowering] = {}


def lowering(*ops: Any, weight: float = 1, recomputable: bool = True) -> Callable[[Any], Any]:
    def register(lower: Any) -> Any:
        LOWERINGS.update(dict.fromkeys(ops, Lowering(lower, weight, recomputable)))
        return lower

    return register


def axes(sizes: Sequence[Size]) -> list[Expr]:
    return [axis(size) for size in sizes]


def put(index: Index, dim: int, at: Expr) -> list[Expr]:
    return [*index[:dim], at, *index[dim + 1 :]]


def scalar(value: Any, dtype: torch.dtype) -> Expr:
    if isinstance(value, Poly):
        return number(value, dtype)
    if isinstance(value, Python):
        return host(value.source, value.dtype).to(dtype)
    need(not isinstance(value, complex), "a complex number")
    return const(value, dtype)


def fill_value(value: Any, dtype: torch.dtype) -> Expr:
    """A number to store. Eager raises if it overflows, so a dynamic one is declined unless it can't."""
    if not isinstance(value, Poly | Python):
        return scalar(value, dtype)
    exact = torch.int64 if isinstance(value, Poly) else value.dtype
    return checked(Element(scalar(value, exact), "number"), dtype)
