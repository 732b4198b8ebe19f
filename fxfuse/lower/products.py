"""Matrix products with few rows, as reductions.

Such a product takes as long as reading its matrix. The library reads a stored one as fast as we could. But
one that is computed, as from quantised weights, need never be stored if the product is a part of its kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse.ir import symbolic
from fxfuse.ir.backend import Backend
from fxfuse.ir.buffers import View
from fxfuse.ir.dtypes import FLOAT8, FLOATS, opmath
from fxfuse.ir.expr import reduce
from fxfuse.ir.index import affine, axis
from fxfuse.ir.sizes import Size, hint
from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.lower.nodes import base_of, operand_tensors, tensors_of, users_of
from fxfuse.lower.table import ALWAYS, LOWERINGS, Builder, axes, lowering

aten = torch.ops.aten
PRODUCTS = aten.mv.default, aten.mm.default, aten.bmm.default, aten.addmv.default, aten.addmm.default
MOST_ROWS = 4  # Judged: with more, the arithmetic takes longer than to store the matrix for the library
SHORTEST_SUM = 32  # Judged: fewer terms don't fill a warp or a CPU's vectors
FARTHEST_SOURCE = 16  # Judged: ops between the matrix and the weights that it is made from


def is_worth_a_kernel(node: fx.Node, backend: Backend, fuses: Callable[[fx.Node], bool]) -> bool:
    """Whether that would keep the product's matrix out of memory, and the matrix is quantised or large."""
    if (matrix := _matrix_of(node)) is None:
        return False
    stored = base_of(matrix)
    is_computed = lambda each: _is_recomputable(each) and fuses(each)
    matrices = map(_matrix_of, users_of(stored))
    if not is_computed(stored) or not all(each and base_of(each) is stored for each in matrices):
        return False
    elements = _elements(stored.meta["val"])
    if elements * stored.meta["val"].dtype.itemsize >= backend.hardware.launch_bytes:
        return True
    for _ in range(FARTHEST_SOURCE):
        sources = [base_of(each) for each in stored.all_input_nodes if tensors_of(each)]
        if not (sources and is_computed(stored)):
            return False
        stored = max(sources, key=lambda each: _elements(tensors_of(each)[0]))
        if _is_quantised(tensors_of(stored)[0].dtype):
            return True
    return False


def _matrix_of(node: fx.Node) -> fx.Node | None:
    """The larger factor, if the node is a product that uses each of its elements only a few times."""
    if node.target not in PRODUCTS or node.kwargs:
        return None
    dtype = node.meta["val"].dtype
    if dtype not in FLOATS or any(each.dtype != dtype for each in operand_tensors(node)):
        return None
    factors: Any = node.args[-2:]
    left, right = (each.meta["val"] for each in factors)
    rows, columns = (symbolic.to_size(n) for n in (left.size(-2), right.size(-1) if right.ndim > 1 else 1))
    matrix, few = (factors[0], columns) if _is_transposed(rows, columns) else (factors[1], rows)
    # The size that a dynamic one had while tracing says nothing of the next call's.
    if not isinstance(few, int) or symbolic.hint(left.size(-1)) < SHORTEST_SUM:
        return None
    traced = matrix.meta["val"]
    repeats = math.prod(
        symbolic.to_size(n) for n, step in zip(traced.shape, traced.stride()) if symbolic.is_zero(step)
    )
    return matrix if isinstance(repeats, int) and few * repeats <= MOST_ROWS else None


def _is_transposed(rows: Size, columns: Size) -> bool:
    """Whether it is the result's columns that are few."""
    return hint(columns) < hint(rows)


def _is_recomputable(node: fx.Node) -> bool:
    return node.target in ELEMENTWISE or (node.target in LOWERINGS and LOWERINGS[node.target].recomputable)


def _is_quantised(dtype: torch.dtype) -> bool:
    return dtype in FLOAT8 or not (dtype.is_floating_point or dtype == torch.bool)


def _elements(traced: Tensor) -> int:
    return math.prod(map(symbolic.hint, traced.shape))


@lowering(*PRODUCTS, weight=ALWAYS, recomputable=False)
def product(b: Builder, *operands: View) -> None:
    """Each of the few rows has a sum of its own, so that they share each element of the matrix."""
    *biases, left, right = operands
    out = b.out
    if right.ndim == 1:
        out, right, *biases = (x.unsqueeze(x.ndim) for x in (out, right, *biases))
    is_transposed = _is_transposed(*out.sizes[-2:])
    batch, inner, wide = axes(out.sizes[:-2]), axis(left.sizes[-1]), opmath(out.dtype)
    along = axis(out.sizes[-2 if is_transposed else -1])
    stores = []
    for few in map(affine, range(hint(out.sizes[-1 if is_transposed else -2]))):
        row, column = (along, few) if is_transposed else (few, along)
        term = left[[*batch, row, inner]].to(wide) * right[[*batch, inner, column]].to(wide)
        index = [*batch, row, column]
        total = sum((bias[index].to(wide) for bias in biases), reduce("sum", term, inner.axes))
        stores.append((out, index, total))
    b.emit(*stores)
