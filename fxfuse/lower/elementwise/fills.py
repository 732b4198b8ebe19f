"""Copies, casts and fills. Their sizes and layouts are not settled here."""

from typing import Any

from fxfuse.ir.dtypes import STORABLE
from fxfuse.ir.expr import Expr
from fxfuse.lower import float8
from fxfuse.lower.elementwise.table import Argument, Context, Element, checked, convert, kind, lowers


@lowers("clone _to_copy alias_copy prims::convert_element_type", STORABLE)
def _cast(ctx: Context, x: Argument, *_: Any, **__: Any) -> Expr:
    return float8.convert(x.value, ctx.dtype) if isinstance(x, Element) else convert(x, ctx.dtype)


lowers("copy", STORABLE, weight=2)(lambda ctx, _, source, non_blocking=False: _cast(ctx, source))
lowers("zeros zeros_like new_zeros zero")(lambda ctx, *_, **__: convert(0, ctx.dtype))
lowers("ones ones_like new_ones")(lambda ctx, *_, **__: convert(1, ctx.dtype))


@lowers("full full_like new_full scalar_tensor fill.Scalar")
def _full(ctx: Context, *args: Any, **_: Any) -> Expr:
    return checked(args[-1], ctx.dtype)


@lowers("fill.Tensor")
def _fill(ctx: Context, _: Any, value: Argument) -> Expr:
    # A value on another device is read as a Python number, and one on the same device is copied.
    return checked(value, ctx.dtype) if kind(value) == "host" else convert(value, ctx.dtype)
