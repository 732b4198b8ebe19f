"""Attention, and where a matmul's bias is added."""

import functools
import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.guards import Bool, Const, Dim, Float, require
from fxfuse.frontend.rewrite.site import Site, is_fast, on_cuda, worthwhile
from fxfuse.frontend.rules.costs import feeds_only_kernels
from fxfuse.frontend.rules.products import product_dtype
from fxfuse.ir.dtypes import HALVES


def _attention(
    form: tuple[str, str, str], q: Any, keys: Any, v: Any, scale: Any, divisor: Any, bias: Any, hidden: Any,
    fill: Any, dim: Any, inner: Any, outer: Any, p: Any, training: Any,
) -> Tensor:  # fmt: skip
    """One way to write attention. `keys` is k with its last two dims swapped."""
    scaling, masking, ending = form
    scores = q @ keys
    if scaling:
        scores = scores * scale if scaling == "*" else scores / divisor
    if masking:
        scores = scores + bias if masking == "+" else scores.masked_fill(hidden, fill)
    weights = scores.softmax(dim, dtype=inner)
    weights = weights.to(outer) if "cast" in ending else weights
    return (F.dropout(weights, p, training) if "drop" in ending else weights) @ v


def _heads(t: Any) -> list[dict[str, Any]]:
    def common(*batch: int) -> dict[str, Any]:
        tensors = {"q": t(*batch, 6, 8), "keys": t(*batch, 8, 10), "v": t(*batch, 10, 8), "bias": t(6, 10)}
        return {**tensors, "hidden": t(6, 10, dtype=torch.bool), "dim": len(batch) + 1, "inner": None}

    rest = {"divisor": 3.0, "outer": torch.float32, "p": 0.0, "training": True}
    return [{**common(2, 3), "scale": 0.25, "fill": -1e4, **rest}, {**common(3), "fill": -math.inf}]


_FORMS = itertools.product(("*", "/", ""), ("+", "fill", ""), ("", "cast", "drop", "cast, drop"))


@rule(
    *(functools.partial(_attention, form) for form in _FORMS),
    numerics="relaxed",
    exclusive=True,
    examples=_heads,
)
def attention(
    q: Float,
    keys: Float,
    v: Float,
    dim: Dim,
    inner: torch.dtype | None,
    outer: torch.dtype | None = None,
    scale: Const = 1,
    divisor: Const = 1,
    bias: Float | None = None,
    hidden: Bool | None = None,
    fill: Const = 0,
    p: Const = 0,
    training: bool = False,
) -> Tensor:
    rank = q.dim()
    require(rank in (3, 4) and dim == rank - 1 and divisor != 0 and q.dtype == keys.dtype == v.dtype)
    same_batch = lambda x: x.dim() == rank and statically_known_true(sym_eq(x.shape[:-2], q.shape[:-2]))
    require(same_batch(keys) and same_batch(v), "the fused attention kernels do not broadcast")
    require(hidden is None or fill <= -1e4, "the fill value does not hide anything")
    mask = bias if hidden is None else ~hidden
    if mask is not None:
        scores = (*q.shape[:-1], keys.shape[-1])
        fits = lambda size, full: statically_known_true(size == 1) or statically_known_true(size == full)
        is_within = mask.dim() <= rank and all(map(fits, mask.shape[::-1], scores[::-1]))
        require(is_within, "the mask broadcasts the scores")
        mask = _with_four_dims(mask if mask.dtype is torch.bool else mask.to(q.dtype))
    if hidden is not None and fill != -math.inf:
        # A row that is all one finite value attends to every key equally, as a query of zeros does.
        blind = hidden.all(-1, keepdim=True)
        q, mask = q.masked_fill(blind, 0), _with_four_dims(~hidden | blind)
    q, k, v = map(_with_four_dims, (q, keys.mT, v))
    result = F.scaled_dot_product_attention(q, k, v, mask, p if training else 0.0, scale=scale / divisor)
    return result if rank == 4 else result.squeeze(0)


def _with_four_dims(x: Tensor) -> Tensor:
    """The fused attention kernels take nothing else."""
    return x if x.dim() == 4 else x[(None,) * (4 - x.dim())]


def _followed_by_kernel(site: Site) -> bool:
    return site.match is not None and feeds_only_kernels(site, site.match.root)


@rule(
    lambda x, matrix, bias: x @ matrix + bias,
    lambda x, weight, bias: F.linear(x, weight) + bias,
    numerics="reorder",
    exclusive=True,
    examples=lambda t: [
        {"x": t(*rows, 40), "matrix": t(40, 6), "weight": t(6, 40), "bias": t(6)} for rows in ([9], [2, 9])
    ],
)
def bias_into_addmm(
    x: Float, bias: Float, matrix: Float | None = None, weight: Float | None = None
) -> Tensor:
    """cuBLAS adds a vector as it writes the product, which saves a pass if no kernel follows anyway."""
    given = weight if matrix is None else matrix
    assert given is not None
    require(x.dim() >= 2 and given.dim() == 2 and bias.dtype == x.dtype)
    columns = given.shape[0 if matrix is None else 1]
    require(bias.dim() == 1 and statically_known_true(bias.shape[0] == columns), "the bias is not one row")
    if not is_fast():
        require(product_dtype(x) not in HALVES, "a half-precision product must be rounded before the add")
        require(on_cuda(x), "a CPU's BLAS starts from the bias, and rounds each step to its precision")
    ends_here = lambda site: not _followed_by_kernel(site)
    worthwhile(ends_here, "the kernel that follows adds the bias for nothing")
    return F.linear(x, given if matrix is None else given.t(), bias)


@rule(
    lambda bias, a, b: torch.addmm(bias, a, b),
    numerics="reorder",
    examples=lambda t: [{"bias": t(9, columns), "a": t(9, 40), "b": t(40, 6)} for columns in (1, 6)],
)
def bias_into_kernel(bias: Float, a: Float, b: Float) -> Tensor:
    """addmm copies any bias but a vector into its result, and reads it back. A kernel reads it once."""
    require(bias.dim() == 2)
    require(is_fast() or product_dtype(a) not in HALVES, "it would round a half-precision product twice")
    worthwhile(_followed_by_kernel, "no generated kernel follows")
    worthwhile(lambda site: not _is_temporary(site, bias), "addmm can add to this bias in place")
    return a @ b + bias


def _is_temporary(site: Site, x: Tensor) -> bool:
    return len(site.node(x).users) == 1 and not site.facts.storage(x).external
