"""A kernel's arguments, which the host packs into one array of 8-byte slots."""

import torch

from fxfuse.backends.llvm.codegen.builder import Builder, Val
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import shifted
from fxfuse.ir.launches import Pointer, Scalar
from fxfuse.ir.sizes import Symbol
from fxfuse.ir.steps import Kernel


class Parameters:
    """Each is loaded at the top of the function that first asks for it. `arguments` is shared by them all."""

    def __init__(self, b: Builder, kernel: Kernel, arguments: list[Pointer | Scalar]) -> None:
        self.b, self.arguments = b, arguments
        self.loaded: dict[Pointer | Scalar, Val] = {}
        # A pointer starts where the kernel's accesses do, so that kernels on other slices are the same.
        self.starts: dict[Value, Pointer] = {}
        for buffer, address in kernel.accesses:
            offset = address.attr[0]
            self.starts.setdefault(buffer.storage, Pointer(buffer, offset if isinstance(offset, int) else 0))

    def relative(self, buffer: Buffer, address: Expr) -> Expr:
        start = self.starts.get(buffer.storage)
        return shifted(address, -start.offset) if start and start.offset else address

    def pointer(self, buffer: Buffer) -> Val:
        return self.load(self.starts[buffer.storage], "ptr")

    def size(self, symbol: Symbol) -> Val:
        return self.number(symbol.text, torch.int64)

    def number(self, source: str, dtype: torch.dtype) -> Val:
        return self.load(Scalar(source, dtype), "double" if dtype.is_floating_point else "i64")

    def load(self, argument: Pointer | Scalar, element: str) -> Val:
        if argument not in self.loaded:
            if argument not in self.arguments:
                self.arguments.append(argument)
            slot = self.arguments.index(argument)
            self.b.entry += [
                f"%at{slot} = getelementptr i64, ptr %arguments, i64 {slot}",
                f"%argument{slot} = load {element}, ptr %at{slot}, align 1",
            ]
            self.loaded[argument] = Val(f"%argument{slot}", element)
        return self.loaded[argument]
