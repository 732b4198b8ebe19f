"""The one table of scalar primitives: each one's type rule, Triton text and cost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Primitive:
    """All operands have one dtype (but for the condition of `where`), and by default so has the result.

    `text` is a format string over the operands, or a function from their dtype to one. Operands are
    substituted as atoms, and the result needs no parentheses of its own.
    """

    text: str | Callable[[torch.dtype], str]
    result: torch.dtype | None = None
    cost: int = 1  # roughly, machine instructions for one float32 element
    fast: str | None = None  # the float32 text under numerics="fast"

    def template(self, dtype: torch.dtype, fast: bool) -> str:
        if fast and self.fast and dtype == torch.float32:
            return self.fast
        return self.text if isinstance(self.text, str) else self.text(dtype)


def _extremum(name: str) -> Callable[[torch.dtype], str]:
    nan = ", propagate_nan=tl.PropagateNan.ALL"
    return lambda dtype: f"tl.{name}({{0}}, {{1}}{nan if dtype.is_floating_point else ''})"


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive("{0} + {1}"),
    "sub": Primitive("{0} - {1}"),
    "mul": Primitive("{0} * {1}"),
    "div": Primitive(
        lambda dtype: "tl.div_rn({0}, {1})" if dtype == torch.float32 else "{0} / {1}",
        cost=10,
        fast="{0} / {1}",
    ),
    # Triton 3.6 computes -x as 0 - x, which loses the sign of zero.
    "neg": Primitive(lambda dtype: "{0} * -1.0" if dtype.is_floating_point else "-{0}"),
    "abs": Primitive("tl.abs({0})"),
    "maximum": Primitive(_extremum("maximum")),
    "minimum": Primitive(_extremum("minimum")),
    "exp": Primitive("libdevice.exp({0})", cost=10, fast="tl.exp({0})"),
    "log": Primitive("libdevice.log({0})", cost=20),
    "eq": Primitive("{0} == {1}", torch.bool),
    "ne": Primitive("{0} != {1}", torch.bool),
    "lt": Primitive("{0} < {1}", torch.bool),
    "le": Primitive("{0} <= {1}", torch.bool),
    "and": Primitive("{0} & {1}"),
    "or": Primitive("{0} | {1}"),
    "xor": Primitive("{0} ^ {1}"),
    "not": Primitive("~{0}"),
    "shl": Primitive("{0} << {1}"),
    "shr": Primitive("{0} >> {1}"),
    "where": Primitive("tl.where({0}, {1}, {2})"),
}
