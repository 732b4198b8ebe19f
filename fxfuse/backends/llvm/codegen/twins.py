"""Kernels that differ only in their tensors, as the layers of a model do. Their code is written once."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from fxfuse.backends.llvm.cpu import Cpu
from fxfuse.backends.llvm.tiling import CpuTile
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import Expr, in_order, walk
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import volume


@dataclass(frozen=True)
class Twin:
    """All that a kernel's code depends on. Two are equal if it does for both."""

    signature: Hashable
    cpu: Cpu
    tile: CpuTile = field(compare=False)
    overwriting: Collection[Value] = field(compare=False)
    specialization: Specialization = field(compare=False)
    buffers: tuple[Buffer, ...] = field(compare=False)  # each in the role that it has in an equal one

    @staticmethod
    def of(tile: CpuTile, overwriting: Collection[Value], specialization: Specialization, cpu: Cpu) -> "Twin":
        kernel = tile.kernel
        exprs = walk([*in_order(kernel.axes), *kernel.roots])
        number = {x: at for at, x in enumerate(exprs)}
        numbers = lambda some: tuple(number[x] for x in some)
        touched = [store.buffer for store in kernel.stores] + [x.attr for x in exprs if x.op == "load"]
        buffers = {each: at for at, each in enumerate(dict.fromkeys(touched))}
        storages = [each.storage for each in buffers]

        def attribute(x: Expr) -> Hashable:
            if x.op == "axis":
                return x.attr[0], volume([x])
            if x.op == "reduce":
                return x.attr[0], frozenset(numbers(x.attr[1]))
            return buffers[x.attr] if x.op == "load" else repr(x.attr) if x.op == "const" else x.attr

        signature = (
            tuple((x.op, x.dtype, numbers(x.args), attribute(x)) for x in exprs),
            tuple((buffers[s.buffer], *numbers([s.address, s.value]), s.combines) for s in kernel.stores),
            tuple((b.dtype, b.nbytes, b in overwriting, storages.index(b.storage)) for b in buffers),
            tuple((numbers(dim.axes), dim.block, dim.role) for dim in tile.dims),
            (tile.schedule, number.get(tile.vector_axis)),
            (frozenset(specialization.rows.items()), specialization.narrow),
        )
        return Twin(signature, cpu, tile, overwriting, specialization, tuple(buffers))
