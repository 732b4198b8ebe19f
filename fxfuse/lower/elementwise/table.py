"""How an elementwise op is described, and how its arguments become operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from fxfuse.ir.backend import Backend
from fxfuse.ir.dtypes import BITS, DTYPES, FLOATS, HALVES, INTEGERS, opmath
from fxfuse.ir.expr import Expr, Number, apply, const, is_lossless
from fxfuse.ir.index import after, asserted


class Unsupported(Exception):
    """A lowering declines this call, which then runs in eager. The message is the reason."""


def need(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Element:
    """An argument that is known only at run time, for one element of the result.

    A "tensor" has dimensions, and a "0-d" tensor has none. A "host" tensor is a 0-d CPU tensor in a
    GPU op. A "number" is a symbolic Python bool, int or float, held as bool, int64 or float64.
    """

    value: Expr
    kind: Literal["tensor", "0-d", "host", "number"]


Argument = Element | Number


@dataclass(frozen=True)
class Context:
    dtype: torch.dtype  # of the result
    backend: Backend

    @property
    def half(self) -> bool:
        return self.dtype in HALVES

    @property
    def opmath(self) -> torch.dtype:
        return opmath(self.dtype)

    def operand(self, x: Argument | Expr) -> Expr:
        """Rounded to the result's dtype, and ready to compute with."""
        return convert(x, self.dtype).to(self.opmath)

    def scalar(self, x: Argument, rounded: bool = False) -> Expr:
        """A parameter such as `alpha`. Unlike an operand, it is an error if it overflows."""
        return checked(x, self.dtype if rounded else self.opmath).to(self.opmath)

    def promoted(self, *args: Argument) -> Context:
        """The context that these operands are combined in, where the result's dtype doesn't say."""
        ranks: list[torch.dtype | None] = [None, None, None]
        for x in args:
            rank, dtype = {"tensor": 0, "0-d": 1, "host": 1, "number": 2}[kind(x)], _exact(x).dtype
            if rank == 2 and dtype.is_floating_point:
                dtype = torch.get_default_dtype()
            ranks[rank] = torch.promote_types(ranks[rank] or dtype, dtype)
        # A lower rank counts only if it is of a higher category.
        category = lambda dtype: (dtype.is_floating_point, dtype != torch.bool)
        return Context(max(filter(None, ranks), key=category), self.backend)


def kind(x: Argument) -> str:
    return x.kind if isinstance(x, Element) else "number"


def _exact(x: Argument | Expr) -> Expr:
    if isinstance(x, Element | Expr):
        return x.value if isinstance(x, Element) else x
    if isinstance(x, bool | float):
        return const(x, torch.bool if isinstance(x, bool) else torch.float64)
    if not (isinstance(x, int) and -(2**63) <= x < 2**63):
        raise Unsupported(f"the number {x!r} is neither a float64 nor an int64")
    return const(x, torch.int64)


def convert(x: Argument | Expr, dtype: torch.dtype) -> Expr:
    """As eager converts an operand: it rounds or wraps without complaint."""
    x = _exact(x)
    return const(x.attr, dtype) if x.op == "const" and x.dtype in BITS and dtype in BITS else x.to(dtype)


def checked(x: Argument, dtype: torch.dtype) -> Expr:
    """As eager converts a `Scalar`. Where that may raise, eager is left to do it."""
    value = _exact(x)
    if dtype == torch.bool or value.dtype in (dtype, torch.bool):
        fits = True
    elif value.op == "const":
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        fits = limits.min <= value.attr <= limits.max if math.isfinite(value.attr) else dtype in FLOATS
    elif dtype in (torch.float32, torch.bfloat16) and kind(x) == "number" and value.dtype in FLOATS:
        size = apply("abs", value)  # so seldom too large that the kernel asserts
        overflows = (size > torch.finfo(dtype).max) & (size < math.inf)
        return after(convert(value, dtype), asserted(~overflows, "a number overflows its dtype"))
    else:
        holds_integers = dtype in FLOATS and dtype != torch.float16 and value.dtype in INTEGERS
        fits = holds_integers or is_lossless(value.dtype, dtype)
    if not fits:
        raise Unsupported(f"the scalar {value} may overflow {dtype}")
    return convert(value, dtype)


def known(x: Any, what: str) -> Number:
    """A parameter by whose value eager picks a formula."""
    need(not isinstance(x, Element), f"its {what} is not a constant")
    return x


@dataclass(frozen=True)
class Elementwise:
    lower: Callable[..., Expr]  # (Context, *args, **kwargs) to an expression of the result's dtype
    weight: int = 1  # primitive ops that it counts as, toward `fusion_threshold`
    dtypes: tuple[torch.dtype, ...] = DTYPES  # of the result


ELEMENTWISE: dict[Any, Elementwise] = {}
Formula = TypeVar("Formula", bound=Callable[..., Expr])


def lowers(
    names: str, dtypes: tuple[torch.dtype, ...] = DTYPES, weight: int = 1, promotes: bool = True
) -> Callable[[Formula], Formula]:
    """Enters a formula under each of the ATen overloads named. Its value is rounded to the result's dtype.

    Fake tensors accept dtypes that eager rejects, so an entry lists the result's `dtypes`. Unless it
    `promotes`, its tensors must have the result's dtype, and they arrive as operands.
    """

    def enter(formula: Formula) -> Formula:
        def lower(ctx: Context, *args: Any, **kwargs: Any) -> Expr:
            need(ctx.dtype in dtypes, f"it has no kernel for {ctx.dtype}")
            operands = args if promotes else [_unpromoted(ctx, x) for x in args]
            return formula(ctx, *operands, **kwargs).to(ctx.dtype)

        for name in names.split():
            namespace, _, name = name.rpartition("::")
            path = f"{namespace or 'aten'}.{name}{'' if '.' in name else '.default'}"
            ELEMENTWISE[operator.attrgetter(path)(torch.ops)] = Elementwise(lower, weight, dtypes)
        return formula

    return enter


def _unpromoted(ctx: Context, x: Any) -> Any:
    if kind(x) == "number":
        return x
    need(x.value.dtype == ctx.dtype, f"it has no kernel for {x.value.dtype} with a {ctx.dtype} result")
    return ctx.operand(x)
