"""The one table of where CPU eager and CUDA eager give different bits.

The CUDA column is from ATen's source. Its contractions, roundings and reciprocals were checked against the
machine code in the wheels of torch 2.11 and 2.14. The CPU column is measured on x86-64. Where the CPU's
vector loop and the loop for its last few elements disagree, it follows the vector loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from fxfuse.ir.dtypes import FLOATS, HALVES, WIDE_FLOATS
from fxfuse.ir.expr import Expr, Operand, apply, const, where
from fxfuse.lower.elementwise.table import Context

_T = TypeVar("_T")
_Variant = Callable[..., Expr]
_HOST = ("number", "host")
ONE_SIXTH = const(1 / 6, torch.float32).attr  # ATen's is a float32 even in float64 kernels


@dataclass(frozen=True)
class Difference(Generic[_T]):
    cpu: _T
    cuda: _T

    def __getitem__(self, ctx: Context) -> _T:
        return self.cuda if ctx.backend.like_cuda else self.cpu


class Steps(Difference[tuple[torch.dtype, ...]]):
    def rounding(self, ctx: Context) -> Callable[[Expr], Expr]:
        return ctx.operand if ctx.dtype in self[ctx] else lambda x: x


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """nvcc and the CPU's compiler contract a * b + c inside one op. Our kernels are told where."""
    return apply("fma", a, b, c)


def below(ctx: Context, x: Expr, test: Expr) -> Expr:
    return test | x.ne(x) if NAN_IS_BELOW[ctx] else test


def is_one(x: Expr) -> bool:
    return x.op == "const" and x.attr == 1


def _cuda_addcmul(x: Expr, value: Expr, a: Expr, b: Expr) -> Expr:
    plain, scaled = fma(a, b, x), fma(value, a * b, x)
    if value.op == "const":
        return plain if is_one(value) else scaled
    return where(value.eq(1), plain, scaled)


# The kinds of argument that reach a 16-bit kernel as float32, without being rounded to its dtype.
UNROUNDED_ADDEND = Difference[tuple[str, ...]](cpu=(), cuda=_HOST)
UNROUNDED_LEFT_FACTOR = Difference[tuple[str, ...]](cpu=(), cuda=_HOST)
UNROUNDED_RIGHT_FACTOR = Difference[tuple[str, ...]](cpu=("number", "0-d"), cuda=_HOST)  # or divisor
# The kinds of divisor whose reciprocal is taken first: in float64 for true division, else in opmath.
INVERTED_DIVISOR = Difference[tuple[str, ...]](cpu=(), cuda=_HOST)

# Whether a parameter is rounded to a 16-bit dtype.
ROUNDS_BOUNDS = Difference(cpu=True, cuda=False)  # of clamp: it shows only in which ones overflow
ROUNDS_THRESHOLD = Difference(cpu=False, cuda=True)
ROUNDS_SHRINKAGE = Difference(cpu=torch.__version__ >= "2.14", cuda=True)  # of softshrink

# Whether a 16-bit a + alpha * b is rounded once in every element. The CPU rounds its last few twice.
ALPHA_ROUNDS_ONCE = Difference(cpu=False, cuda=True)

# The dtypes in which each step of the formula is rounded, and not only its result.
SIGMOID_GRADIENT_STEPS = Steps(cpu=(torch.float16,), cuda=HALVES)
TANH_GRADIENT_STEPS = Steps(cpu=(), cuda=HALVES)
FLOOR_DIVISION_STEPS = Steps(cpu=HALVES, cuda=())
DECIMAL_ROUNDING_STEPS = Steps(cpu=(), cuda=HALVES)
LOGIT_STEPS = Steps(cpu=HALVES, cuda=())

# The dtypes whose powers, such as 3 and 0.5, are products and roots.
PLAIN_POWERS = Difference[tuple[torch.dtype, ...]](cpu=(torch.bfloat16, *WIDE_FLOATS), cuda=FLOATS)

# Whether -0.0 counts as less than 0.0. If not, a bound that is a tensor wins a tie, and a number loses it.
EXTREMUM_ORDERS_ZEROS = Difference(cpu=False, cuda=True)
CLAMP_ORDERS_ZEROS = Difference(cpu=False, cuda=torch.__version__ < "2.14")

# Whether a NaN input counts as below the bound that a piecewise gradient tests it against.
NAN_IS_BELOW = Difference(cpu=True, cuda=False)
ELU_CURVES_AT_ZERO = Difference(cpu=False, cuda=True)

LOG_SIGMOID_READS_BUFFER = Difference(cpu=True, cuda=False)  # its gradient; else it recomputes exp(-|x|)
FOREACH_HAS_KERNELS = Difference(cpu=False, cuda=True)  # else a `_foreach` op is a loop over the plain one
INTEGER_DIVISION_RAISES = Difference(cpu=True, cuda=False)  # on a divisor of zero

ADDCMUL = Difference[_Variant](cpu=lambda x, value, a, b: fma(value * a, b, x), cuda=_cuda_addcmul)
ADDCDIV = Difference[_Variant](
    cpu=lambda x, value, a, b: x + value * a / b,
    cuda=lambda x, value, a, b: x + a / b if is_one(value) else fma(value, a / b, x),
)
# The factor of end - start, for a weight from 0.5. They differ in the sign of zero.
LERP_FROM_END = Difference[_Variant](cpu=lambda weight: weight - 1, cuda=lambda weight: -(1 - weight))
SIXTH = Difference[_Variant](cpu=lambda x: x / 6, cuda=lambda x: x * ONE_SIXTH)  # in hardsigmoid, hardswish
DROPOUT_GRADIENT = Difference[_Variant](
    cpu=lambda ctx, grad, mask, scale: ctx.operand(grad * mask) * scale,
    cuda=lambda ctx, grad, mask, scale: mask * grad * scale,
)
