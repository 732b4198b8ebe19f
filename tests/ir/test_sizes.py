"""Arithmetic on symbolic sizes agrees with Python's, whatever values the symbols take."""

import itertools
import operator

import torch
from hypothesis import given
from hypothesis import strategies as st

from fxfuse.ir import sizes
from fxfuse.ir.sizes import at_most, divide, exact_quotient, hint, symbol
from tests.support.properties import quickly

HINTS = {"a": 3, "b": 4, "c": -2}
SYMBOLS = [symbol("a", HINTS["a"]), symbol("b", HINTS["b"], least=2), symbol("c", HINTS["c"], least=None)]
POINTS = [dict(zip("abc", point)) for point in itertools.product([0, 1, 3, 50], [2, 3, 41], [-60, 0, 5])]

terms = st.tuples(st.integers(-8, 8), st.lists(st.sampled_from(SYMBOLS), max_size=2))
polynomials = st.lists(terms, max_size=3).map(lambda some: sum(n * sizes.product(s) for n, s in some))
positive = st.sampled_from([1, 2, 6, SYMBOLS[1], 3 * SYMBOLS[1], SYMBOLS[0] + 1, SYMBOLS[1] * SYMBOLS[1] - 1])


def values(size, points=POINTS):
    """By running its text, as the host function does."""
    code = compile(str(size), "<size>", "eval")
    return [eval(code, dict(point)) for point in points]


@quickly
@given(polynomials, polynomials)
def test_arithmetic_is_pythons(x, y):
    for op in operator.add, operator.sub, operator.mul:
        assert values(op(x, y)) == list(map(op, values(x), values(y)))
    assert [hint(x)] == values(x, [HINTS])
    at = lambda point: {each: point[each.text] for each in sizes.symbols_of(x)}
    assert [sizes.evaluate(x, at(point)) for point in POINTS] == values(x)


@quickly
@given(polynomials, polynomials, polynomials)
def test_equal_sizes_have_one_form(x, y, z):
    assert (x + y) * z == z * y + x * z and hash(x * y) == hash(y * x)
    assert type(x + 7 - x) is int and x + 7 - x == 7


@quickly
@given(polynomials, polynomials)
def test_what_is_said_to_be_certain_always_holds(x, y):
    for low, high in (x, y), (y, x), (0, x), (2, x):
        assert not at_most(low, high) or all(map(operator.le, values(low), values(high)))
    assert all(value % (sizes.known_factor(x) or 1) == 0 for value in values(x))


def test_a_symbols_least_value_is_used():
    a, b, c = SYMBOLS
    assert at_most(2, b) and at_most(2 * a, a * b) and at_most(b + 2, b * b)
    assert not (at_most(3, b) or at_most(1, a) or at_most(-100, c))


@quickly
@given(polynomials, positive, st.integers(1, 9))
def test_division(x, divisor, n):
    quotient, remainder = divide(x, divisor)
    assert quotient * divisor + remainder == x
    assert exact_quotient(x * divisor, divisor) == x
    assert exact_quotient(x, divisor) is None or not any(map(operator.mod, values(x), values(divisor)))
    assert values(sizes.modulo(x, divisor)) == list(map(operator.mod, values(x), values(divisor)))
    assert values(sizes.ceil_div(x, n)) == [-(-value // n) for value in values(x)]
    for derived in sizes.modulo(x, divisor), sizes.ceil_div(x, n):
        assert [hint(derived)] == values(derived, [HINTS])


@quickly
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3))
def test_a_span_is_the_storage_that_torch_allocates(dims):
    shape, strides = [size for size, _ in dims], [stride for _, stride in dims]
    storage = torch.empty_strided(shape, strides, dtype=torch.uint8).untyped_storage()
    assert sizes.span(shape, strides) == storage.nbytes()


def test_powers_of_two():
    powers = [2**n for n in range(12)]
    for n in range(1, 1100):
        assert sizes.power_of_two_above(n) == min(each for each in powers if each >= n)
        assert sizes.power_of_two_below(n) == max(each for each in powers if each <= n)
