"""The values that steps pass to each other, and views of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from fxfuse.ir.dtypes import FLOAT8
from fxfuse.ir.expr import Expr, bitcast
from fxfuse.ir.index import affine
from fxfuse.ir.printer import Names, dtype_name
from fxfuse.ir.sizes import Size, at_most, hint, product, span

MOST_PIECES = 4  # past this many, a buffer written in pieces is read from memory: q, k, v and four gates fit


@dataclass(eq=False, repr=False)
class Value:
    """Any Python object with a name in the program. Kernels can use only the `Buffer`s among them."""

    name: str
    aliases: tuple[Value, ...] = ()  # it may share memory with these, in a way that we can't see into
    overwrites: Value | None = None  # it is the next contents of that value's memory

    @property
    def storage(self) -> Value:
        """The first value to have had this memory."""
        value = self
        while value.overwrites:
            value = value.overwrites
        return value

    def __repr__(self) -> str:
        return self.name

    def declaration(self, names: Names) -> str:
        """Its name, type and whose memory it has."""
        text = names[self]
        if isinstance(self, Buffer):
            text += f": {dtype_name(self.dtype)}{list(self.sizes)}"
            text += "" if self.strides == row_major(self.sizes) else f" strides {list(self.strides)}"
        text += f" overwrites {names[self.overwrites]}" if self.overwrites else ""
        return text + "".join(f" aliases {names[each]}" for each in self.aliases)


@dataclass(eq=False, repr=False, kw_only=True)
class Buffer(Value):
    """A tensor's memory, laid out as in eager. One that fusion makes needless is never allocated."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    source: Literal["argument", "call", "kernel"] = "kernel"
    owned: bool = False  # an eager call's result that nothing else can see, so it may be overwritten
    is_view: bool = False  # an eager call's result that has no memory of its own
    traced_as: tuple[int, int] | None = None  # the position of the node that it holds, and of its result
    barrier: bool = False  # nothing fuses across it

    @property
    def span(self) -> Size:
        return span(self.sizes, self.strides)

    @property
    def nbytes(self) -> int:
        return max(hint(self.span), 0) * self.dtype.itemsize

    @property
    def held_as(self) -> torch.dtype:
        """The dtype of its loads and stores."""
        return torch.uint8 if self.dtype in FLOAT8 else self.dtype

    def view(self) -> View:
        return View(self, self.dtype, self.sizes, self.strides)

    def next_version(self, name: str) -> Buffer:
        return replace(
            self, name=name, overwrites=self, aliases=(), barrier=False, owned=False, source="kernel"
        )


def versions(value: Value | None) -> Iterator[Value]:
    """The value, and those that had its memory before."""
    while value is not None:
        yield value
        value = value.overwrites


def memory_of(values: Iterable[Value]) -> int:
    """The bytes that they own."""
    return sum(value.nbytes for value in values if isinstance(value, Buffer) and not value.is_view)


def row_major(sizes: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(sizes[dim + 1 :]) for dim in range(len(sizes)))


def packed(name: str, sizes: Sequence[Size], dtype: torch.dtype, device: torch.device) -> Buffer:
    return Buffer(name, dtype=dtype, device=device, sizes=tuple(sizes), strides=row_major(sizes))


@dataclass(frozen=True)
class View:
    """A tensor: a layout over a buffer. Its dtype may be another of the same width."""

    buffer: Buffer
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    # Returned to the caller, a "view" is one that autograd knows of. A "detached" one shares only its
    # base's version, and an "alias" only its memory.
    kind: Literal["base", "view", "detached", "alias"] = field(default="base", compare=False)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> Size:
        return product(self.sizes)

    @property
    def nbytes(self) -> int:
        distinct = product(size for size, stride in zip(self.sizes, self.strides) if stride != 0)
        return min(hint(distinct) * self.dtype.itemsize, self.buffer.nbytes)

    @property
    def is_whole(self) -> bool:
        return self == self.buffer.view()

    def dim(self, dim: int) -> int:
        return dim % max(self.ndim, 1)

    def address(self, index: Sequence[Expr]) -> Expr:
        """Broadcasts: the index may have more dimensions, and any position where the size is 1."""
        dims = zip(index[len(index) - self.ndim :], self.sizes, self.strides)
        return affine(self.offset, [(at, stride) for at, size, stride in dims if size != 1])

    def __getitem__(self, index: Sequence[Expr]) -> Expr:
        return bitcast(Expr("load", (self.address(index),), self.buffer.held_as, self.buffer), self.dtype)

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> View:
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[dim], strides[dim] = length, strides[dim] * step
        offset = self.offset + start * self.strides[dim]
        return replace(self, sizes=tuple(sizes), strides=tuple(strides), offset=offset)

    def unsqueeze(self, dim: int) -> View:
        sizes, strides = ((*part[:dim], 1, *part[dim:]) for part in (self.sizes, self.strides))
        return replace(self, sizes=sizes, strides=strides)

    def has_distinct_elements(self) -> bool:
        reach: Size = 0
        for stride, size in sorted(zip(self.strides, self.sizes), key=lambda dim: hint(dim[0])):
            if not at_most(size, 1):
                if hint(stride) <= hint(reach):
                    return False
                reach = reach + (size - 1) * stride
        return True

    def __repr__(self) -> str:
        if self.is_whole:
            return self.buffer.name
        text = f"{self.buffer}.as_strided({list(self.sizes)}, {list(self.strides)}, {self.offset})"
        return text if self.dtype == self.buffer.dtype else f"{text}.view({dtype_name(self.dtype)})"
