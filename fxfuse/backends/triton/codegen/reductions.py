"""Triton text for a reduction across a tile."""

import torch

from fxfuse.backends.triton.codegen.values import constant, fill_in, literal
from fxfuse.backends.triton.primitives import TRITON_PRIMITIVES
from fxfuse.ir.reductions import COMBINE, identity

# tl.max and tl.min skip NaN, where torch's return it.
HELPERS = {
    f"{COMBINE[kind]}_of": f"@triton.jit\ndef {COMBINE[kind]}_of(a, b):\n    return "
    + fill_in(TRITON_PRIMITIVES[COMBINE[kind]].template(torch.float32, False), ["a", "b"])
    for kind in ("prod", "max", "min")
}
HELPERS["logaddexp_of"] = """@triton.jit
def logaddexp_of(a, b):
    high = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    rest = libdevice.log1p(libdevice.exp(tl.minimum(a, b) - high))
    return tl.where(tl.abs(high) == float("inf"), high, rest + high)"""


def scanned(kind: str, text: str, axis: int) -> str:
    if kind == "logcumsumexp":
        return f"tl.associative_scan({text}, {axis}, logaddexp_of)"
    return f"tl.{kind}({text}, {axis})"


def combined(kind: str, dtype: torch.dtype, text: str, axes: list[int], rank: int) -> str:
    """Reduce a tile along some of its dimensions. Along all of them, the result is a scalar."""
    for axis in [None] if len(axes) == rank > 0 else axes[::-1]:
        keep = ", keep_dims=True" * (axis is not None)
        if kind == "sum" or not (dtype.is_floating_point or kind == "prod"):
            text = f"tl.{kind}({text}, {axis}{keep})"
        else:
            text = f"tl.reduce({text}, {axis}, {COMBINE[kind]}_of{keep})"
    return text


def masked(kind: str, dtype: torch.dtype, text: str, mask: str | None) -> str:
    neutral = identity(kind, dtype).attr
    fill = literal(neutral, dtype) or constant(neutral, dtype)
    return f"tl.where({mask}, {text}, {fill})" if mask else text
