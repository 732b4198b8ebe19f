"""The scalar primitives: what each one means, and its type rule. A back end has a table of their code."""

from dataclasses import dataclass

import torch

from fxfuse.ir.dtypes import HALVES, INTEGERS

_WIDE = frozenset([torch.float32, torch.float64])
_HALVES = frozenset(HALVES)
_INTEGERS = frozenset(INTEGERS)
_NUMBERS = _WIDE | _INTEGERS
_BITS = _INTEGERS | {torch.bool}
_SINGLE = frozenset([torch.float32])


@dataclass(frozen=True)
class Primitive:
    """All operands have one dtype (but for the condition of `where`), and by default so has the result."""

    arity: int
    takes: frozenset[torch.dtype] = _WIDE
    result: torch.dtype | None = None
    basic: bool = True  # it is the simple arithmetic that gives eager's very bits under any numerics


def _each(names: str, primitive: Primitive) -> dict[str, Primitive]:
    return dict.fromkeys(names.split(), primitive)


PRIMITIVES: dict[str, Primitive] = {
    **_each("add sub mul", Primitive(2, _NUMBERS | _HALVES)),
    **_each("neg abs", Primitive(1, _NUMBERS)),
    "fma": Primitive(3),  # a * b + c, rounded once
    # Correctly rounded, unless numerics="fast".
    "div": Primitive(2, basic=False),
    **_each("reciprocal sqrt", Primitive(1, basic=False)),
    # As in C, the integer quotient truncates, and the remainder has the dividend's sign.
    "quotient": Primitive(2, _INTEGERS, basic=False),
    "fmod": Primitive(2, _NUMBERS, basic=False),
    # These order -0.0 below 0.0. NaN wins in the first two, and loses in the others.
    **_each("maximum minimum", Primitive(2, _NUMBERS | _BITS)),
    **_each("fmax fmin", Primitive(2)),
    **_each("eq ne lt le", Primitive(2, _NUMBERS | _BITS, torch.bool)),
    **_each("and or xor", Primitive(2, _BITS)),
    "not": Primitive(1, _BITS),
    **_each("shl shr", Primitive(2, _INTEGERS)),  # a count must be less than the width
    "where": Primitive(3, _NUMBERS | _HALVES | _BITS),
    # Good to about 20 bits of a float32, which is plenty for a 16-bit result.
    "rough_div": Primitive(2, _SINGLE, basic=False),
    "rough_exp": Primitive(1, _SINGLE, basic=False),
    # The rest mean what they do in C's math library, or else in torch.special.
    **_each("floor ceil trunc rint", Primitive(1)),
    "copysign": Primitive(2),
    **_each("pow hypot atan2", Primitive(2, basic=False)),
    **_each("rsqrt exp exp2 expm1 log log2 log10 log1p", Primitive(1, basic=False)),
    **_each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", Primitive(1, basic=False)),
    **_each("erf erfc erfcx erfinv lgamma", Primitive(1, basic=False)),
}
