"""Matmuls whose rows aren't aligned, as with a vocabulary of 50,257, which cuBLAS gives to slower kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.guards import Float, require
from fxfuse.frontend.rewrite.site import Site, on_cuda, worthwhile
from fxfuse.frontend.rules.costs import feeds_only_kernels, fuses
from fxfuse.frontend.rules.products import product_dtype
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.symbolic import hint

ALIGNMENT = 8  # half-precision elements in 16 bytes, which is what the fastest kernels load at a time
# Terms that an H100 adds while it moves a byte, from its 989 TFLOPS, at two for a term, and 3.35 TB/s.
TERMS_PER_BYTE = 148
SLOWDOWN = 2  # of a matmul that isn't aligned: a judgement, which hasn't been timed
COPIES = 2  # launches that padding adds: one before the matmul, and one after it


def _examples(t: Any) -> list[dict[str, Any]]:
    shapes = ((9,), 40, 6), ((2, 9), 37, 11)
    return [
        {"x": t(*rows, inner), "weight": t(outer, inner), "matrix": t(inner, outer), "bias": t(outer)}
        for rows, inner, outer in shapes
    ]


@rule(
    lambda x, weight, bias: F.linear(x, weight, bias),
    lambda x, matrix: x @ matrix,
    lambda x, matrix, bias: torch.addmm(bias, x, matrix),
    numerics="reorder",
    examples=_examples,
)
def pad_matmul(
    x: Float, weight: Float | None = None, matrix: Float | None = None, bias: Float | None = None
) -> Tensor:
    """Zeros add nothing to a sum, and the columns that they give are cut off again."""
    given = weight if matrix is None else matrix
    assert given is not None
    require(on_cuda(x) and product_dtype(x) in HALVES and x.dim() >= 2 and given.dim() == 2)
    columns, terms = given.shape if matrix is None else given.shape[::-1]
    require(type(columns) is type(terms) is int, "the matrix has a dynamic size")
    more_columns, more_terms = -columns % ALIGNMENT, -terms % ALIGNMENT
    require(more_columns or more_terms)
    require(bias is None or bias.shape == (columns,))
    worthwhile(lambda site: _pays(site, x, columns, terms), "the copies take longer than the matmul")

    x = F.pad(x, (0, more_terms)) if more_terms else x
    bias = F.pad(bias, (0, more_columns)) if more_columns and bias is not None else bias
    if matrix is None:
        padded = F.pad(given, (0, more_terms, 0, more_columns))
    else:
        padded = F.pad(given, (0, more_columns, 0, more_terms)).t()
    product = F.linear(x, padded, bias)
    return product[..., :columns] if more_columns else product


def _pays(site: Site, x: Tensor, columns: int, terms: int) -> bool:
    """A kernel that writes `x` or reads the product uses the padded layout for nothing."""
    assert site.match is not None
    rows = hint(math.prod(x.shape[:-1]))
    copied = columns * terms
    if terms % ALIGNMENT and not fuses(site, site.node(x)):
        copied += rows * terms
    if columns % ALIGNMENT and not feeds_only_kernels(site, site.match.root):
        copied += rows * columns
    cost = 2 * copied * product_dtype(x).itemsize + COPIES * site.backend.hardware.launch_bytes
    # Each gradient is one more such matmul, and at most as many copies.
    return rows * columns * terms / TERMS_PER_BYTE * (SLOWDOWN - 1) > cost
