"""The parameters of a kernel's body, and the Triton text of its tile's indices and masks."""

import itertools
from collections.abc import Iterable

import torch

from fxfuse.backends.loops.plan import is_passed_by_value
from fxfuse.backends.triton.codegen.values import atom
from fxfuse.backends.triton.tiling.tile import TritonTile, vector_width
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import bounds, extent, is_strided, strides_of
from fxfuse.ir.launches import Dim, Pointer, Scalar
from fxfuse.ir.sizes import Size, known_factor, product

_DIM_NAMES = ("col", "row", "plane", "block")  # from the fastest


Argument = Pointer | Scalar | Size


def ragged_dims(tiled: TritonTile) -> list[Dim]:
    """Those that need a mask, as their last block may reach past their end."""
    spanned = [dim for dim in tiled.dims if dim.block > 1]
    always = tiled.tabled or tiled.is_peeled
    return [dim for dim in spanned if always or known_factor(dim.size) % dim.block != 0]


class Indexing:
    def __init__(self, tiled: TritonTile, narrow: bool) -> None:
        self.tiled, self.dtype = tiled, torch.int32 if narrow else torch.int64
        self.arguments: dict[str, Argument] = {}
        self.names = dict(zip(tiled.dims[::-1], _DIM_NAMES))
        self.spanned = [dim for dim in tiled.dims if dim.block > 1]  # the others are scalars
        self.ragged = ragged_dims(tiled)
        self._parameters: dict[object, str] = {}
        self._pointers: dict[Value, tuple[str, int]] = {}
        for dim in tiled.dims:
            self.arguments[self.length(dim)] = dim.size
            self._parameters[dim.size] = self.length(dim)

    def _start(self, storage: Value) -> int:
        """A pointer starts where the kernel's accesses do, so that kernels on other slices are the same."""
        kernel = self.tiled.kernel
        own = ((buffer, address) for buffer, address in kernel.accesses if buffer.storage is storage)
        lows = (bounds(address)[0] for buffer, address in own if not is_passed_by_value(buffer, kernel))
        return max(min(low if isinstance(low, int) else 0 for low in lows), 0) // 16 * 16

    def pointer(self, buffer: Buffer) -> tuple[str, int]:
        """Its parameter, and the offset that is already in it."""
        if buffer.storage not in self._pointers:
            written = any(value.storage is buffer.storage for value in self.tiled.kernel.writes)
            start = self._start(buffer.storage)
            name = self.parameter(Pointer(buffer, start), "out{}_ptr" if written else "in{}_ptr")
            self._pointers[buffer.storage] = name, start
        return self._pointers[buffer.storage]

    def parameter(self, argument: Argument, pattern: str) -> str:
        if argument not in self._parameters or (self.tiled.tabled and not isinstance(argument, Scalar)):
            name = next(name for name in map(pattern.format, itertools.count()) if name not in self.arguments)
            self._parameters[argument], self.arguments[name] = name, argument
        return self._parameters[argument]

    def size(self, size: Size) -> str:
        """Constants are written out, unless they have a name or other sizes share the source."""
        if isinstance(size, int) and not self.tiled.tabled:
            return self._parameters.get(size, str(size)) if size > 8 else str(size)
        return self.parameter(size, "SIZE{}")

    def length(self, dim: Dim) -> str:
        return f"{self.names[dim].upper()}S"

    def block(self, dim: Dim) -> str:
        if dim.block == 1:
            return "1"
        name = f"{self.names[dim].upper()}_BLOCK"
        self.arguments[name] = dim.block
        return name

    def shape(self, dims: Iterable[Dim]) -> str:
        """A value is a scalar, or has every dimension of the tile, with 1 where it doesn't vary."""
        varying = set(dims)
        sizes = [self.block(dim) if dim in varying else "1" for dim in self.spanned if varying]
        return f"[{', '.join(sizes)}]"

    def masks(self, axes: Iterable[Expr]) -> dict[Dim, str]:
        wanted = set(axes)
        return {dim: f"{self.names[dim]}_ok" for dim in self.ragged if wanted.intersection(dim.axes)}

    def define(self, dim: Dim, start: str | None) -> list[str]:
        """The lines that give a dimension its index and mask."""
        name, terms = self.names[dim], [start] if start else []
        if dim.block > 1:
            where = ", ".join(":" if each is dim else "None" for each in self.spanned)
            wide = ".to(tl.int64)" * (self.dtype == torch.int64)
            terms.append(f"tl.arange(0, {self.block(dim)}){wide}{f'[{where}]' * (len(self.spanned) > 1)}")
        elif dim.role == "looped" and self.dtype == torch.int64:
            terms = [f"tl.cast({start}, tl.int64)"]
        masks = [f"{mask} = {name} < {self.length(dim)}" for mask in self.masks(dim.axes).values()]
        return [f"{name} = {' + '.join(terms)}", *masks]

    def prologue(self) -> list[str]:
        """The indices of the dimensions that don't loop, from the program's number."""
        lines: list[str] = []
        number = "pid" if self.dtype == torch.int32 else "pid.to(tl.int64)"
        grid = [dim for dim in self.tiled.dims if dim.role == "grid"]
        fits = lambda dim: not self.tiled.tabled and isinstance(dim.size, int) and dim.size <= dim.block
        several = [dim for dim in grid if dim is grid[0] or not fits(dim)]
        for dim in self.tiled.dims[::-1]:
            start = None
            if dim in several:
                length, block = self.length(dim), self.block(dim)
                count = length if dim.block == 1 else f"tl.cdiv({length}, {block})"
                start = number if dim is several[0] else f"{number} % {count}"
                start += f" * {block}" * (dim.block > 1)
                number = f"{number} // {count}"
            if dim.role != "looped":
                lines[:0] = self.define(dim, start)
        return lines + self._peeling()

    def _peeling(self) -> list[str]:
        """A peeled row has a `head`, and then whole vectors: `middle` elements from the address `aligned`."""
        address, loop = self.tiled.misaligned, self.tiled.loop
        if not (self.tiled.is_peeled and address and loop):
            return []
        strides = {each: stride for each, stride in strides_of(address).items() if each not in loop.axes}
        vector = vector_width(self.tiled.kernel)
        return [
            f"first = {self.sum(self.terms(strides), address.attr[0])}",
            f"aligned = (first + {vector - 1}) // {vector} * {vector}",
            "head = aligned - first",
            f"middle = tl.maximum({self.length(loop)} - head, 0) // {vector} * {vector}",
        ]

    def define_peeled(self, dim: Dim, ends: bool) -> list[str]:
        """As `define` does, for a step along the middle of a peeled row, or for the one over its ends."""
        name, lanes = self.names[dim], f"tl.arange(0, {self.block(dim)})"
        lanes += ".to(tl.int64)" * (self.dtype == torch.int64)
        if ends:
            index = f"{name} = tl.where(lane < head, lane, lane + middle)"
            return [f"lane = {lanes}", index, f"{name}_ok = {name} < {self.length(dim)}"]
        return [f"lane = start + {lanes}", f"{name} = head + lane", f"{name}_ok = lane < middle"]

    def terms(self, strides: dict[Expr, Size]) -> list[tuple[str, Size]]:
        """An index and its stride for each run of a dimension's axes that an address walks as one."""
        found = []
        for dim in self.tiled.dims:
            end = 0
            while (start := end) < len(dim.axes):
                end += 1
                if dim.axes[start] not in strides:
                    continue
                while (
                    end < len(dim.axes)
                    and strides.get(dim.axes[end], 0) * extent(dim.axes[end]) == strides[dim.axes[end - 1]]
                ):
                    end += 1
                text = self.names[dim]
                if end < len(dim.axes):
                    text += f" // {self.size(product(map(extent, dim.axes[end:])))}"
                if start > 0:
                    text += f" % {self.size(product(map(extent, dim.axes[start:end])))}"
                found.append((text, strides[dim.axes[end - 1]]))
        return found

    def is_unbroken(self, index: Expr) -> bool:
        """Whether it steps evenly along each dimension of the tile, and never starts again."""
        return is_strided(index) and all(text.isidentifier() for text, _ in self.terms(strides_of(index)))

    def sum(self, terms: list[tuple[str, Size]], offset: Size) -> str:
        parts = [text if stride == 1 else f"{atom(text)} * {self.size(stride)}" for text, stride in terms]
        if offset != 0 or not parts:
            parts.append(self.size(offset) if offset != 0 else "0")
        return " + ".join(parts).replace("+ -", "- ")
