"""Triton text for reductions: across a tile, and along a loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fxfuse.backends.triton.codegen.values import atom, constant, fill_in, literal, type_text
from fxfuse.backends.triton.primitives import TRITON_PRIMITIVES
from fxfuse.ir.reductions import COMBINE, SAME_WIDTH, SHRINK, UNDERESTIMATE, identity

WELFORD = ("mean", "m2")  # one running update gives both
# tl.max and tl.min skip NaN, where torch's return it.
HELPERS = {
    kind: f"@triton.jit\ndef {COMBINE[kind]}_of(a, b):\n    return "
    + fill_in(TRITON_PRIMITIVES[COMBINE[kind]].template(torch.float32, False), ["a", "b"])
    for kind in ("prod", "max", "min")
}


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
    return (
        f"tl.where({mask}, {text}, {literal(neutral, dtype) or constant(neutral, dtype)})" if mask else text
    )


@dataclass(frozen=True)
class Accumulator:
    """Each lane of the tile keeps a running result, and the lanes are combined after the loop."""

    kind: str
    name: str
    dtype: torch.dtype
    across: Callable[[str, str], str]  # (kind, text) to the text of its reduction over the lanes

    def start(self, shape: str, mask_shape: str) -> list[str]:
        name, dtype = self.name, self.dtype
        if self.kind == "sumexp":
            lowest = constant(torch.finfo(dtype).min, dtype, shape)
            return [f"{name}_top = {lowest}", f"{name} = {constant(0.0, dtype, shape)}"]
        if self.kind in WELFORD:
            zeros = constant(0.0, dtype, shape)
            return [
                f"{name}_count = {constant(0.0, dtype, mask_shape)}",
                f"{name}_centre = {zeros}",
                f"{name} = {zeros}",
            ]
        return [f"{name} = {constant(identity(self.kind, dtype).attr, dtype, shape)}"]

    def step(self, value: str, mask: str | None) -> list[str]:
        name, dtype = self.name, self.dtype
        if self.kind == "sumexp":
            # One exp for each element: of the new term if it is the smaller, or else to rescale the old.
            # The quick exp's error grows with the gap, but by then the term is too small to matter.
            exp = "tl.exp" if dtype == torch.float32 else "libdevice.exp"
            return [
                f"{name}_new = {masked('max', dtype, value, mask)}",
                f"{name}_ratio = {exp}(tl.abs({name}_new - {name}_top) * -1.0)",
                f"{name}_rose = {name}_new > {name}_top",
                f"{name} = tl.where({name}_rose, {name} * {name}_ratio + 1.0, {name} + {name}_ratio)",
                f"{name}_top = tl.maximum({name}_top, {name}_new, propagate_nan=tl.PropagateNan.ALL)",
            ]
        if self.kind in WELFORD:
            return [
                f"{name}_count += {f'{atom(mask)}.to({type_text(dtype)})' if mask else '1.0'}",
                f"{name}_gap = {masked('sum', dtype, f'{atom(value)} - {name}_centre', mask)}",
                f"{name}_move = {name}_gap * (1.0 / tl.maximum({name}_count, 1.0))",
                f"{name}_centre += {name}_move",
                f"{name} += {name}_gap * ({name}_gap - {name}_move)",
            ]
        template = TRITON_PRIMITIVES[COMBINE[self.kind]].template(dtype, False)
        return [f"{name} = {fill_in(template, [name, masked(self.kind, dtype, value, mask)])}"]

    def finish(self) -> list[str]:
        """Leaves the result in `name`. A one-pass kind also leaves `name_max` or `name_mean`."""
        name, across = self.name, self.across
        if self.kind == "sumexp":
            return [
                f"{name}_max = {across('max', f'{name}_top')}",
                f"{name} = {across('sum', f'{name} * libdevice.exp({name}_top - {name}_max)')}",
                f"{name}_max = {masked('max', self.dtype, f'{name}_max', f'{name} != 0.0')}",
            ]
        if self.kind == "mean":
            return [*self._mean_of_lanes(), f"{name} = {name}_mean"]
        if self.kind == "m2":
            return [
                *self._mean_of_lanes(),
                f"{name}_centre -= {name}_mean",
                f"{name} = {across('sum', f'{name} + {name}_count * {name}_centre * {name}_centre')}",
            ]
        return [f"{name} = {total}"] if (total := across(self.kind, name)) != name else []

    def _mean_of_lanes(self) -> list[str]:
        """`corrected_mean` of the lanes' centres, each weighted by its count."""
        name, dropped = self.name, self.dtype.itemsize * 4
        total = lambda term: self.across("sum", f"{term} * {name}_count")
        bits = f"{name}_rough.to({type_text(SAME_WIDTH[self.dtype])}, bitcast=True)"
        distance = f"({name}_centre * {name}_scale - {name}_pivot * {name}_scale)"
        return [
            f"{name}_count += tl.zeros_like({name})",
            f"{name}_all = {self.across('sum', f'{name}_count')}",
            f"{name}_rough = {total(f'{name}_centre * ({UNDERESTIMATE} / {name}_all)')}",
            f"{name}_pivot = ({bits} >> {dropped} << {dropped}).to({type_text(self.dtype)}, bitcast=True)",
            f"{name}_scale = tl.where((tl.abs({name}_rough) < 1.0) & ({name}_rough != 0.0), 1.0, {SHRINK})",
            f"{name}_mean = {name}_pivot + {total(distance)} / ({name}_all * {name}_scale)",
        ]
