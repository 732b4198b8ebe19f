"""Sizes, strides and offsets: an int, or a polynomial in sizes that are known only at run time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any


@dataclass(frozen=True, order=True)
class Symbol:
    """An integer that the host can compute before a launch."""

    text: str  # Python source, safe as an operand: `s0`, or `((s0 + 1) // 2)`
    hint: int = field(compare=False)
    least: int | None = 0
    early: bool = True  # known from the arguments, so not from any tensor's data


Monomial = tuple[Symbol, ...]


@dataclass(frozen=True)
class Poly:
    """A sum of products of symbols, highest degree first. Arithmetic gives an int where it can."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _collect((tuple(sorted(m + n)), a * b) for m, a in self.terms for n, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __repr__(self) -> str:
        def product(symbols: Monomial, scale: int) -> str:
            names = [s.text for s in symbols]
            return "*".join(names if names and scale == 1 else [str(scale), *names])

        text = " + ".join(product(*term) for term in self.terms)
        return text if len(self.terms) == 1 else f"({text})"


Size = int | Poly


def symbol(text: str, hint: int, least: int | None = 0, early: bool = True) -> Poly:
    return Poly((((Symbol(text, hint, least, early),), 1),))


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Poly) else (((), size),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = {}
    for symbols, scale in terms:
        total[symbols] = total.get(symbols, 0) + scale
    kept = sorted((term for term in total.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    return Poly(tuple(kept)) if kept and kept[0][0] else total.get((), 0)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def span(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """A layout's elements from the first to the last, gaps included."""
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))


def hint(size: Size) -> int:
    """The value seen while tracing. It may steer a choice, but never decide what is correct."""
    if isinstance(size, int):
        return size
    return sum(scale * math.prod(s.hint for s in symbols) for symbols, scale in size.terms)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    return sum(scale * math.prod(values[s] for s in symbols) for symbols, scale in _terms(size))


def symbols_of(size: Size) -> set[Symbol]:
    return {s for symbols, _ in _terms(size) for s in symbols}


def is_early(size: Size) -> bool:
    return all(s.early for s in symbols_of(size))


def known_factor(size: Size) -> int:
    """A number that divides `size` whatever its symbols are."""
    return math.gcd(*(scale for _, scale in _terms(size)))


def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b is certain."""
    gap = b - a
    return gap >= 0 if isinstance(gap, int) else _never_negative(gap)


@lru_cache(4096)
def _never_negative(poly: Poly) -> bool:
    # Measured from each symbol's least value, no term can pull the sum below zero.
    shifted: Size = 0
    for symbols, scale in poly.terms:
        if any(s.least is None for s in symbols):
            return False
        shifted = shifted + scale * product(Poly((((s,), 1),)) + (s.least or 0) for s in symbols)
    return all(scale >= 0 for _, scale in _terms(shifted))


def divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Some q and r with a == q * b + r. For ints, q is rounded toward zero; b is positive."""
    if isinstance(a, int) and isinstance(b, int):
        whole = abs(a) // b * (1 if a >= 0 else -1)
        return whole, a - whole * b
    lead, lead_scale = _terms(b)[0]
    quotient: Size = 0
    while True:
        for symbols, scale in _terms(a):
            if abs(scale) >= abs(lead_scale) and Counter(lead) <= Counter(symbols):
                rest = tuple(sorted((Counter(symbols) - Counter(lead)).elements()))
                times = int(math.copysign(abs(scale) // abs(lead_scale), scale * lead_scale))
                step = _collect([(rest, times)])
                quotient, a = quotient + step, a - step * b
                break
        else:
            return quotient, a


def exact_quotient(a: Size, b: Size) -> Size | None:
    quotient, remainder = divide(a, b)
    return quotient if remainder == 0 else None


def ceil_div(a: Size, b: int) -> Size:
    if isinstance(a, int):
        return -(-a // b)
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    return symbol(f"(({a} + {b - 1}) // {b})", -(-hint(a) // b), int(at_most(1, a)), is_early(a))


def modulo(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    return symbol(f"({a} % max({b}, 1))", hint(a) % max(hint(b), 1), 0, is_early(a) and is_early(b))


def magnitude(size: Size) -> Size:
    """The absolute value of a stride, whose sign doesn't change from call to call."""
    return -size if hint(size) < 0 else size


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_two_below(n: float) -> int:
    """The greatest power of two that is at most n, and at least 1."""
    return 1 << max(int(n), 1).bit_length() - 1
