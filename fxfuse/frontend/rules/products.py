"""Adding partial matrix products as accurately as one matmul adds its terms."""

import enum
import functools
import math
import operator
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuse._compat.cuda_autocast import autocast_device
from fxfuse.frontend.rewrite.guards import require
from fxfuse.frontend.rewrite.ops import with_gradient_of
from fxfuse.frontend.rewrite.site import current_site, is_fast, on_cuda
from fxfuse.ir.backend import SAME_OP
from fxfuse.ir.dtypes import HALVES

Pairs = Sequence[Sequence[Tensor]]  # the two operands of each product
# Each sum onto a large bias rounds at the bias's size, so n of them have sqrt(n) times the error of one.
MOST_SUMS_ONTO_BIAS = 3


class Summation(enum.Enum):
    IN_BLAS = "each matmul adds its product to the total so far"
    APART = "the products are added afterwards, and the bias last"
    IN_FLOAT32 = "as APART, with half-precision products left in float32, and one rounding at the end"


def product_dtype(operand: Tensor) -> torch.dtype:
    """The dtype of a matmul of this operand, which autocast may choose."""
    device = autocast_device(operand)
    casts = torch.is_autocast_enabled(device) and operand.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else operand.dtype


def choose_summation(operand: Tensor, count: int, biased: bool) -> Summation:
    """The cheapest that is accurate enough for `count` products. The rule misses if there is none."""
    dtype = product_dtype(operand)
    if count == 1 or (is_fast() and _may_round_partial_sums(dtype)):
        return Summation.IN_BLAS
    if dtype in HALVES:
        require(gives_float32(operand, dtype), "the partial sums would be rounded to half precision")
        return Summation.IN_FLOAT32
    # cuBLAS adds the total to finished sums. A CPU's BLAS starts from it, and rounds each step at its size.
    in_blas = on_cuda(operand) and not (biased and count > MOST_SUMS_ONTO_BIAS)
    return Summation.IN_BLAS if in_blas else Summation.APART


def add_products(
    summation: Summation, pairs: Pairs, bias: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`alpha * sum(a @ b) + beta * bias`. Factors other than 1 are for a bias and matrices only."""
    if summation is Summation.IN_BLAS:
        return _add_in_blas(pairs, bias, beta, alpha)
    if summation is Summation.APART:
        return _add_apart([a @ b for a, b in pairs], bias, beta, alpha)
    if (site := current_site()) and site.match:
        # The products take less memory than the cat did, so their sum needn't be split to save any.
        site.mark(SAME_OP, site.match.root.name)
    dtype = product_dtype(pairs[0][0])
    plain = lambda x: x.detach() if x.dtype == dtype else x.detach().to(dtype)
    # Not a chain of addmm, whose `out_dtype` torch 2.11 can't trace, and which would move as many bytes.
    products = [_in_float32(plain(a), plain(b)) for a, b in pairs]
    # With the last product first, no part of the sum can be computed early, so all of it is one kernel.
    total = _add_apart(products[::-1], None if bias is None else plain(bias).float(), beta, alpha).to(dtype)
    operands = [bias, *(x for pair in pairs for x in pair)]
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)):
        return total
    # `out_dtype` has no gradient. Those of the rounded products have no partial sums, so they are eager's.
    return with_gradient_of(total, _add_in_blas(pairs, bias, beta, alpha))


def _may_round_partial_sums(dtype: torch.dtype) -> bool:
    name = "fp16" if dtype is torch.float16 else "bf16"
    flag = f"allow_{name}_reduced_precision_reduction"
    return dtype not in HALVES or getattr(torch.backends.cuda.matmul, flag)


def gives_float32(operand: Tensor, dtype: torch.dtype) -> bool:
    """Whether `torch.mm` takes `out_dtype` here: see `gemm<at::Half, float>` and its twin in CUDABlas.cpp."""
    site = current_site()
    if not (site and site.backend.generates_kernels and on_cuda(operand)) or torch.version.hip:
        return False
    return dtype is not torch.float16 or not torch.backends.cuda.matmul.allow_fp16_accumulation


def _add_in_blas(pairs: Pairs, bias: Tensor | None, beta: float, alpha: float) -> Tensor:
    (a, b), *rest = pairs
    if bias is None:
        total = a @ b
    else:
        total = torch.addmm(bias, a, b, beta=beta, alpha=alpha) if a.dim() == 2 else F.linear(a, b.t(), bias)
    for a, b in rest:
        if a.dim() == b.dim() == 2:
            total = torch.addmm(total, a, b, alpha=alpha)
        elif a.dim() > 2 and b.dim() == 2:
            total = torch.addmm(total.flatten(0, -2), a.flatten(0, -2), b).view(total.shape)
        elif a.dim() == b.dim() == 3 and statically_known_true(a.shape[0] == b.shape[0]):
            total = torch.baddbmm(total, a, b)
        else:
            total = total + a @ b
    return total


def _add_apart(products: list[Tensor], bias: Tensor | None, beta: float, alpha: float) -> Tensor:
    total = functools.reduce(operator.add, products)
    total = total if alpha == 1 else total * alpha
    return total if bias is None else torch.add(total, bias, alpha=beta)


def _in_float32(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` as cuBLAS has it before rounding. `matmul` has no `out_dtype`, but `mm` and `bmm` do."""
    if b.dim() == 1:
        return _in_float32(a, b.unsqueeze(1)).squeeze(-1)
    if a.dim() == 1:
        return _in_float32(a.unsqueeze(0), b).squeeze(-2)
    if b.dim() == 2:
        return torch.mm(a.flatten(0, -2), b, out_dtype=torch.float32).view(*a.shape[:-1], b.shape[1])
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b, out_dtype=torch.float32).view(*batch, a.shape[1], b.shape[2])
