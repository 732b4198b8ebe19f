"""The scalar primitives: what each one means, and its type rule. A back end has a table of their code."""

from dataclasses import dataclass

import torch

from fxfuse.ir.dtypes import BITS, DTYPES, INTEGERS, NUMBERS, WIDE_FLOATS

_COMPUTED = (*WIDE_FLOATS, *INTEGERS)  # most arithmetic on 16-bit floats is done in float32
_COMPARED = (*_COMPUTED, torch.bool)


@dataclass(frozen=True)
class Primitive:
    """All operands have one dtype (but for the condition of `where`), and by default so has the result."""

    arity: int
    takes: tuple[torch.dtype, ...] = WIDE_FLOATS
    result: torch.dtype | None = None
    basic: bool = True  # it is the simple arithmetic that gives eager's very bits under any numerics


def _each(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


PRIMITIVES: dict[str, Primitive] = {
    **_each("add sub mul", Primitive(2, NUMBERS)),
    **_each("neg abs", Primitive(1, _COMPUTED)),
    "fma": Primitive(3),  # a * b + c, rounded once
    # Correctly rounded, unless numerics="fast".
    "div": Primitive(2, basic=False),
    **_each("reciprocal sqrt", Primitive(1, basic=False)),
    # As in C, the integer quotient truncates, and the remainder has the dividend's sign.
    "quotient": Primitive(2, INTEGERS, basic=False),
    "fmod": Primitive(2, _COMPUTED, basic=False),
    # These order -0.0 below 0.0. NaN wins in the first two, and loses in the others.
    **_each("maximum minimum", Primitive(2, _COMPARED)),
    **_each("fmax fmin", Primitive(2)),
    **_each("eq ne lt le", Primitive(2, _COMPARED, torch.bool)),
    **_each("and or xor", Primitive(2, BITS)),
    "not": Primitive(1, BITS),
    **_each("shl shr", Primitive(2, INTEGERS)),  # a count must be less than the width
    "where": Primitive(3, DTYPES),
    # Good to about 20 bits of a float32, which is plenty for a 16-bit result.
    "rough_div": Primitive(2, (torch.float32,), basic=False),
    "rough_exp": Primitive(1, (torch.float32,), basic=False),
    "philox": Primitive(6, (torch.int64,)),  # dropout's random bits: see philox.py
    # The rest mean what they do in C's math library, or else in torch.special.
    **_each("floor ceil trunc rint", Primitive(1)),
    "copysign": Primitive(2),
    **_each("pow hypot atan2", Primitive(2, basic=False)),
    **_each("rsqrt exp exp2 expm1 log log2 log10 log1p", Primitive(1, basic=False)),
    **_each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", Primitive(1, basic=False)),
    **_each("erf erfc erfcx erfinv lgamma", Primitive(1, basic=False)),
}
