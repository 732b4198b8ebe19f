"""Stands in for `mm` and `addmm` in float32, where torch's BLAS leaves half of each register unused."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.native import empty_strided
from fxfuse.backends.llvm import jit
from fxfuse.backends.llvm.codegen.matmul import PANEL, TILE_ROWS, Arguments, matmul_module
from fxfuse.backends.llvm.cpu import AVX512
from fxfuse.ir.buffers import View
from fxfuse.ir.sizes import hint
from fxfuse.ir.steps import Call

aten = torch.ops.aten
FEWEST_PRODUCTS = 1 << 20  # Timed: with fewer, the library's call is over as soon
SHORTEST_SIDE = 48  # Timed: of the result. Half as many terms will do
_pack = struct.Struct("q" * len(Arguments._fields)).pack


def substitute(op: Any, call: Call) -> Any:
    """What the host should call in place of this form of the call's op."""
    if (
        op not in _FORMS
        or call.kwargs
        or not all(isinstance(x, View) and x.dtype == torch.float32 for x in call.args)
    ):
        return op
    a, b = call.args[-2:]
    is_static = all(isinstance(size, int) for size in (*a.sizes, *b.sizes))
    is_small = is_static and not _is_large(*map(hint, (*a.sizes, b.sizes[1])))
    return op if is_small or a.buffer.device.type != "cpu" else _FORMS[op]


def _is_large(rows: int, depth: int, columns: int) -> bool:
    return min(rows, 2 * depth, columns) >= SHORTEST_SIDE and rows * depth * columns >= FEWEST_PRODUCTS


@functools.cache
def _kernel() -> Callable[[bytes], int]:
    return jit.load(matmul_module(), AVX512)


def _operand(x: Tensor) -> tuple[int, ...] | None:
    """Its address and strides, if it is in memory as the kernel needs."""
    return (x.data_ptr(), *x.stride()) if x.data_ptr() and 1 in x.stride() and not x.is_neg() else None


def _multiply(addend: Tensor | None, a: Tensor, b: Tensor, out: Tensor | None) -> Tensor | None:
    """None, if it is a product for the library."""
    (rows, depth), (terms, columns) = a.shape, b.shape
    if depth != terms or not _is_large(rows, depth, columns) or not (out is None or out.is_contiguous()):
        return None
    left, right = _operand(a), _operand(b)
    added = (0, 0, 1) if addend is None else _operand(addend.expand(rows, columns))
    if not (left and right and added and added[2] == 1):
        return None
    out = empty_strided((rows, columns), (columns, 1), torch.float32) if out is None else out
    # Threads share the panels, unless there are too few to share evenly.
    threads, panels = torch.get_num_threads(), -(-columns // PANEL)
    parts = 1 if panels % threads == 0 or panels >= 8 * threads else threads
    part_rows = -(-rows // (parts * TILE_ROWS)) * TILE_ROWS
    if _kernel()(_pack(rows, columns, depth, part_rows, *left, *right, *added[:2], out.data_ptr())):
        raise RuntimeError("torch's threads could not start")
    return out


def mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    found = _multiply(None, a, b, out)
    return torch.mm(a, b, out=out) if found is None else found


def addmm(addend: Tensor, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    found = _multiply(addend, a, b, out)
    return torch.addmm(addend, a, b, out=out) if found is None else found


def addmm_in_place(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return addmm(total, a, b, total)


_FORMS = {
    **dict.fromkeys([aten.mm.default, aten.mm.out], mm),
    **dict.fromkeys([aten.addmm.default, aten.addmm.out], addmm),
    aten.addmm_.default: addmm_in_place,
}
