"""Simplified addresses, and matches between layouts, against trying every position."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from fxfuse.ir import index
from fxfuse.ir.buffers import View, packed, row_major
from fxfuse.ir.expr import in_order
from fxfuse.ir.index import affine, axis, bounds, extent, flatten, substitute
from fxfuse.ir.layouts import Refine, align, locate
from fxfuse.ir.steps import Kernel, Store
from tests.support.properties import quickly

BUFFER = packed("x", [10_000], torch.float32, torch.device("cpu"))


def value(x, at):
    """What the table in index.py says that it is. None for an access that is skipped."""
    args = [value(arg, at) for arg in x.args]
    if None in args:
        return None
    match x.op:
        case "axis":
            return at[x]
        case "const":
            return x.attr
        case "affine":
            return x.attr[0] + sum(arg * stride for arg, stride in zip(args, x.attr[1]))
        case "inside":
            return 0 <= args[0] < x.attr
        case "within":
            return args[0] if args[1] else None
        case "quot":
            return args[0] // x.attr[1]
        case "rem":
            return args[0] % x.attr[0]
    raise AssertionError(x.op)


def positions(axes):
    axes = in_order(axes)
    return [dict(zip(axes, at)) for at in itertools.product(*(range(extent(each)) for each in axes))]


def addresses(*exprs):
    """The values that they take together, with repeats."""
    everywhere = positions(frozenset().union(*(x.axes for x in exprs)))
    return sorted(tuple(value(x, at) for x in exprs) for at in everywhere)


@st.composite
def layouts(draw, shape, gaps=False):
    """The sizes and strides of a permuted tensor."""
    order, strides, step = draw(st.permutations(range(len(shape)))), [0] * len(shape), 1
    for dim in order:
        strides[dim] = step * (draw(st.integers(1, 2)) if gaps else 1)
        step = strides[dim] * shape[dim]
    return strides


def address_of(shape, strides, offset=0):
    return affine(offset, [(axis(size), stride) for size, stride in zip(shape, strides)])


shapes = st.lists(st.sampled_from([1, 2, 2, 3, 4, 6]), min_size=1, max_size=3)


@st.composite
def reshapes(draw, shape):
    """Another shape with as many elements."""
    left, sizes = math.prod(shape), []
    for _ in range(draw(st.integers(0, 2))):
        sizes.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= sizes[-1]
    return [*sizes, left]


@st.composite
def indices(draw, axes, depth=2):
    """An index, and a plain function for what it should be."""
    terms = [(each, lambda at, each=each: at[each]) for each in axes]
    if depth:
        inner, meant = draw(indices(axes, depth - 1))
        n, (low, high) = draw(st.integers(1, 6)), bounds(inner)
        raised = index.shifted(inner, -low)
        quotient = index.quot(raised, n, (high - low) // n + 1), lambda at: (meant(at) - low) // n
        remainder = index.rem(raised, n), lambda at: (meant(at) - low) % n
        terms += [quotient, remainder]
    strides = [draw(st.integers(-3, 4)) for _ in terms]
    if depth and draw(st.booleans()):  # which puts the two parts together again
        strides[-2] = strides[-1] * n
    offset = draw(st.integers(-4, 4))
    built = affine(offset, [(term, stride) for (term, _), stride in zip(terms, strides)])
    return built, lambda at: offset + sum(f(at) * stride for (_, f), stride in zip(terms, strides))


@quickly
@given(st.data(), st.integers(1, 30))
def test_simplifying_keeps_an_index_and_its_bounds(data, size):
    axes = [axis(2), axis(6)]
    x, meant = data.draw(indices(axes))
    low, high = bounds(x)
    inside, guarded = index.inside(x, size), index.within(x, size)
    for at in positions(axes):
        assert low <= value(x, at) == meant(at) <= high
        assert value(inside, at) == (0 <= meant(at) < size)
        assert value(guarded, at) == (meant(at) if 0 <= meant(at) < size else None)


def test_a_quotient_and_its_remainder_cancel():
    x = index.shifted(axis(12), 3)
    assert flatten([index.quot(x, 4, 4), index.rem(x, 4)]) is x


@quickly
@given(st.data(), st.sampled_from([(3, 1, 0), (1, 2, 0), (-3, -1, 5), (0, 1, 2), (0, 0, 4)]))
def test_substituting_is_evaluating_at_the_new_index(data, steps):
    kept, old, outer, inner = axis(2), axis(6), axis(2), axis(3)
    x, meant = data.draw(indices([kept, old]))
    new = affine(steps[2], [(outer, steps[0]), (inner, steps[1])])
    replaced, guarded = substitute([x, index.within(x, 9)], {old: new})
    for at in positions([kept, outer, inner]):
        wanted = meant(at | {old: value(new, at)})
        assert (value(replaced, at), value(guarded, at)) == (wanted, wanted if 0 <= wanted < 9 else None)


@quickly
@given(st.data(), shapes, st.booleans())
def test_aligned_addresses_are_one_and_cover_what_they_did(data, shape, gaps):
    other = data.draw(reshapes(shape))
    a, b = (address_of(each, data.draw(layouts(each, gaps))) for each in (shape, other))
    if (found := align(a, b)) is None:
        assert gaps or (len(a.args) > 1 and len(b.args) > 1), "a flat walk matches any dense layout"
        return
    (left,), (right,) = substitute([a], found[0]), substitute([b], found[1])
    assert left is right and addresses(left) == addresses(a) == addresses(b)


@quickly
@given(st.data(), shapes, st.integers(0, 5), st.booleans())
def test_locating_finds_the_element_that_was_stored_there(data, shape, offset, only_writer):
    written = address_of(shape, data.draw(layouts(shape)), offset)
    other = data.draw(reshapes(shape))
    strides = data.draw(layouts(other))
    start = data.draw(st.integers(0, other[0] - 1))
    length = data.draw(st.integers(1, other[0] - start))
    read = address_of([length, *other[1:]], strides, offset + start * strides[0])
    if data.draw(st.booleans()):  # backwards
        read = index.shifted(read, sum(bounds(read)), -1)
    if not only_writer:  # so it may reach into another piece
        read = index.shifted(read, data.draw(st.integers(-2, 2)))
    before = addresses(read)
    while True:
        try:
            found = locate(written, read, only_writer)
            break
        except Refine as refine:
            (read,) = substitute([read], refine.indices)
    assert addresses(read) == before and (found is not None or not only_writer)
    for at in positions(read.axes) if found is not None else ():
        stored_at = {each: value(x, at) for each, x in found.items()}
        assert all(0 <= n < extent(each) for each, n in stored_at.items())
        assert value(written, stored_at) == value(read, at)


@quickly
@given(st.data(), shapes)
def test_coalescing_pairs_each_store_with_the_same_load(data, shape):
    axes = [axis(size) for size in shape]
    strides = [each * data.draw(st.sampled_from([1, 1, 1, 0, -1])) for each in data.draw(layouts(shape))]
    out, source = (View(BUFFER, BUFFER.dtype, shape, each) for each in (row_major(shape), strides))
    kernel = Kernel((Store(BUFFER, out.address(axes), source[axes], frozenset()),))
    pairs = lambda kernel: addresses(*(address for _, address in kernel.accesses))
    assert pairs(kernel.coalesced()) == pairs(kernel)
    assert tuple(strides) != row_major(shape) or len(kernel.coalesced().axes) <= 1


@quickly
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), max_size=3))
def test_elements_that_are_called_distinct_are(dims):
    shape, strides = [size for size, _ in dims], [stride for _, stride in dims]
    distinct = len(set(addresses(address_of(shape, strides)))) == math.prod(shape)
    assert distinct or not View(BUFFER, BUFFER.dtype, shape, strides).has_distinct_elements()
