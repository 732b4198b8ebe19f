"""The variables of a host function: names for values, and the symbolic sizes that are known so far."""

import itertools
import keyword
import re
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from fxfuse.ir import symbolic
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.sizes import Size
from fxfuse.ir.steps import Python
from fxfuse.lower.nodes import has_plain_layout

Source = Literal["argument", "call", "kernel"]
# torch's symbols, and what their expressions call. The host function's helpers start with an underscore.
_RESERVED = re.compile(r"z?[suf]+\d+|math|torch|int|max|min|abs|round|float|args")
_NUMBER_DTYPES = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class Scope:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.symbols: set[str] = set()

    def name(self, wanted: str) -> str:
        stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).lstrip("_0123456789").rstrip("_") or "value"
        numbered = (f"{stem}_{n}" for n in itertools.count(len(self.names)))
        self.names.add(name := next(filter(self._is_free, itertools.chain([stem], numbered))))
        return name

    def _is_free(self, name: str) -> bool:
        return not (name in self.names or keyword.iskeyword(name) or _RESERVED.fullmatch(name))

    def bind(self, named: Iterable[tuple[str, Any]]) -> tuple[tuple[str, str], ...]:
        """The name and source of each symbol that these named values give away."""
        numbers, layouts = [], []
        for name, value in named:
            if isinstance(value, symbolic.Symbolic):
                numbers.append((value, name))
            elif isinstance(value, Tensor) and has_plain_layout(value) and not self.knows(value):
                layouts += [(size, f"{name}.size({dim})") for dim, size in enumerate(value.shape)]
                layouts += [(stride, f"{name}.stride({dim})") for dim, stride in enumerate(value.stride())]
        found = []
        for number, source in (numbers + layouts) * 2:  # one may need another that comes later
            if solved := symbolic.solve(number, source, self.symbols):
                self.symbols.add(solved[0])
                found.append(solved)
        return tuple(found)

    def knows(self, traced: Any) -> bool:
        return symbolic.symbols_in(traced) <= self.symbols

    def number(self, traced: Any) -> Size | Python | None:
        """An expression for a symbolic number, if the host can compute it."""
        if not (isinstance(traced, symbolic.Symbolic) and self.knows(traced)):
            return None
        if isinstance(traced, torch.SymInt):
            return symbolic.to_size(traced)
        return Python(symbolic.python_source(symbolic.expression(traced)), _NUMBER_DTYPES[type(traced)])

    def layout(self, traced: Any) -> tuple[tuple[Size, ...], tuple[Size, ...]] | None:
        """The sizes and strides of a tensor, if they describe it and the host can compute them."""
        if not (isinstance(traced, Tensor) and has_plain_layout(traced) and self.knows(traced)):
            return None
        return tuple(map(symbolic.to_size, traced.shape)), tuple(map(symbolic.to_size, traced.stride()))

    def value(self, name: str, traced: Any, source: Source) -> Value:
        """A buffer, or else an object that only eager calls can use."""
        if (layout := self.layout(traced)) is None:
            return Value(name)
        sizes, strides = layout
        return Buffer(
            name, dtype=traced.dtype, device=traced.device, sizes=sizes, strides=strides, source=source
        )

    def operand(self, value: Value, traced: Any) -> View | Value | Size | Python:
        """What the users of a value are given."""
        if isinstance(value, Buffer):
            return value.view()
        return value if (number := self.number(traced)) is None else number
