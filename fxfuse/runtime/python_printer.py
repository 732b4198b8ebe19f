"""Python for the operands of a host function. Only numbers are written out: no user's text becomes code."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

import torch
from torch import fx

from fxfuse._compat import bindings
from fxfuse._compat.storage import real_tensors
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.sizes import Poly, hint
from fxfuse.ir.steps import Python


@dataclass(frozen=True)
class Place:
    """Where a value is: `offset` elements into the tensor named `holder`, which has some layout."""

    holder: str
    layout: View | None = None
    offset: int = 0
    address: str | None = None

    def is_just(self, view: View) -> bool:
        own = self.layout
        return own is not None and (view.sizes, view.strides, view.offset) == (own.sizes, own.strides, 0)


class PythonPrinter:
    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.namespace: dict[str, Any] = {"math": math, "torch": torch, "_view": bindings.view, **namespace}
        self.places: dict[Value, Place] = {}
        self.constants: dict[int, str] = {}
        self.functions: dict[tuple[Any, str], str] = {}

    def text(self, x: Any) -> str:
        if isinstance(x, View):
            return self.tensor(x)
        if isinstance(x, Value):
            return self.places[x.storage].holder
        if isinstance(x, Python):
            return x.source
        if x is None or type(x) in (bool, int, Poly) or (type(x) is float and math.isfinite(x)):
            return repr(x)
        if isinstance(x, list):
            return f"[{', '.join(map(self.text, x))}]"
        if isinstance(x, tuple):
            items = f"({', '.join(map(self.text, x))}{',' * (len(x) == 1)})"
            return self.constant(type(x)) + items if hasattr(x, "_fields") else items
        if isinstance(x, dict):
            return "{" + ", ".join(f"{self.text(key)}: {self.text(value)}" for key, value in x.items()) + "}"
        if isinstance(x, slice):
            return self.constant(slice) + self.text((x.start, x.stop, x.step))
        return self.constant(x, str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else "constant")

    def tensor(self, view: View) -> str:
        place = self.places[view.buffer.storage]
        if place.is_just(view):
            return place.holder + self.cast(view)
        return f"_view({place.holder}, {self.layout(view)}, {place.offset + view.offset}){self.cast(view)}"

    def cast(self, view: View) -> str:
        return "" if view.dtype == view.buffer.dtype else f".view({self.text(view.dtype)})"

    def layout(self, view: Buffer | View) -> str:
        return f"{self.text(view.sizes)}, {self.text(view.strides)}"

    def address(self, buffer: Buffer) -> str:
        place = self.places[buffer.storage]
        return place.address or f"{place.holder}.data_ptr()"

    def constant(self, x: Any, stem: str = "constant") -> str:
        if id(x) not in self.constants:
            stem = "_" + re.sub(r"\W", "_", stem, flags=re.ASCII)
            name = stem if isinstance(x, torch.dtype) else f"{stem}_{len(self.constants)}"
            self.constants[id(x)], self.namespace[name] = name, x
        return self.constants[id(x)]

    def call(self, op: Any, stem: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        key = op, repr(fx.node.map_aggregate((args, kwargs), _kind))
        if key not in self.functions:
            cheapest = bindings.cheapest(op, *fx.node.map_aggregate((args, kwargs), _stand_in))
            self.functions[key] = self.constant(cheapest, stem)
        texts = [*map(self.text, args), *(self.keyword(name, value) for name, value in kwargs.items())]
        return f"{self.functions[key]}({', '.join(texts)})"

    def keyword(self, name: str, value: Any) -> str:
        # Python would normalise a name that isn't ASCII.
        plain = name.isascii() and name.isidentifier() and not iskeyword(name)
        return f"{name}={self.text(value)}" if plain else f"**{self.text({name: value})}"


def _kind(x: Any) -> Any:
    """All that decides which overload a call picks."""
    return (x.dtype, x.ndim) if isinstance(x, View) else x.dtype if isinstance(x, Python) else type(x)


def _stand_in(x: Any) -> Any:
    """Enough of an operand for `cheapest`."""
    if isinstance(x, View):
        with real_tensors():
            return torch.zeros([2] * min(x.ndim, 4), dtype=x.dtype, device="cpu")
    if isinstance(x, Python):
        return 0.5 if x.dtype == torch.float64 else True
    return hint(x) if isinstance(x, Poly) else x
