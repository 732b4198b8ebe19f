import operator

import pytest
import torch
import torch.nn.functional as F

from fxfuse import Const, Dim, Float, Half, Int, require, rule
from tests.frontend.rewrite.support import fired, leaf, rewritten


@rule(lambda x: torch.relu(torch.relu(x)), numerics="exact")
def relu_twice(x):
    return torch.relu(x)


def spy(*patterns, **keywords):
    """A rule that never fires, and the list of what it was offered."""
    seen = []

    @rule(*patterns, numerics="exact", **keywords)
    def record(**bound):
        seen.append(bound)
        require(False)

    return record, seen


def offers(pattern, fn, *args, **keywords):
    record, seen = spy(pattern)
    fired(fn, *args, rules=[record], **keywords)
    return seen


def test_a_pattern_matches_every_spelling():
    spellings = [
        torch.relu,
        F.relu,
        lambda x: x.relu(),
        lambda x: x.relu_(),
        torch.relu_,
        lambda x: F.relu(x, inplace=True),
        lambda x: torch.relu(input=x),
        torch.ops.aten.relu,
        torch.ops.aten.relu.default,
        torch.nn.ReLU(),
    ]

    def fn(x):
        pairs = zip(spellings, spellings[3:] + spellings[:3])
        return [outer(inner(x + n)) for n, (outer, inner) in enumerate(pairs, 1)]

    assert fired(fn, torch.randn(5), rules=[relu_twice]) == ["relu_twice"] * len(spellings)


def accumulate(x, y):
    z = x * 2
    z += y
    return z


def statement(x, y):
    z = x * 2
    z.add_(y)
    return z


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: y + 2 * x,
        lambda x, y: torch.add(torch.mul(x, 2.0), other=y, alpha=1),
        lambda x, y: y.add(x.multiply(2)),
        accumulate,
        statement,
    ],
)
def test_operands_commute_and_operators_are_functions(fn):
    @rule(lambda x, y: x * 2 + y, numerics="reorder")
    def scaled_add(x, y):
        return torch.add(y, x, alpha=2)

    assert fired(fn, leaf(4), leaf(4), rules=[scaled_add]) == ["scaled_add"]


@pytest.mark.parametrize(
    ("pattern", "fn", "matches"),
    [
        (lambda x: x * 2, lambda x: x * 2.0000001, False),
        (lambda x: x * 2, lambda x: x.long() * 2.0, False),
        (lambda x: x * 1, lambda x: x * True, False),
        (lambda x: x + 0.0, lambda x: x + -0.0, False),
        (lambda x: x - 3, lambda x: 3 - x, False),
        (lambda x: x.sin() + x, lambda x: torch.add(x.sin(), x, alpha=2), False),
        (lambda x: x.sin() + x, lambda x: x.sin() + x.cos(), False),
        (lambda x: x / 3, lambda x: x.div(3, rounding_mode="floor"), False),
        (lambda x: F.gelu(x), lambda x: F.gelu(x, approximate="tanh"), False),
        (lambda x: x.sum(0), lambda x: x.sum(0, keepdim=True), False),
        (lambda x, y: torch.max(x, y), lambda x: torch.max(x, 1)[0], False),
        (lambda x: x.mm(x), lambda x: (y := x[None]) @ y, False),
        (lambda x: x.t(), lambda x: x[None].transpose(0, 1), False),
        (lambda x: x.softmax(-1), lambda x: F.softmax(x, dim=1), True),
        (lambda x: x.sum(-1), lambda x: torch.sum(x, dim=[1], keepdim=False), True),
        (lambda x: x @ x.T, lambda x: torch.mm(x, x.transpose(-1, -2)), True),
        (lambda x: x > 0, lambda x: operator.lt(0, x), True),
        (lambda x: x.half(), lambda x: x.to(dtype=torch.float16), True),
        (lambda x: x.half(), lambda x: x.type(torch.float16), True),
        (lambda x: x.sin().half(), lambda x: x.sin().type_as(x.half()), True),
        (lambda x: x.double().type_as(x), lambda x: x.double().to(x), True),
        (lambda x: x.view(1, 9), lambda x: x.view((1, 9)), True),
        (lambda x: torch.where(x > 0, x, 0.5), lambda x: x.where(x > 0, 0.5), True),
        (lambda x: x.clamp(min=0), lambda x: torch.clip(x, 0), True),
        (lambda x: x[:, 1:].exp(), lambda x: torch.exp(x[:, 1:]), True),
        (lambda x: x.double().to(x.dtype), lambda x: x.double().float(), True),
        (lambda x: x.double().to(x.dtype), lambda x: x.double().half(), False),
        (lambda x: x.sum(-1) / x.shape[-1], lambda x: x.sum(1) / 3, True),
    ],
)
def test_only_the_same_computation_matches(pattern, fn, matches):
    assert bool(offers(pattern, fn, torch.randn(3, 3))) == matches


def test_tensors_constants_dims_and_lists_bind():
    pattern = lambda parts, dim, c, keep: torch.cat(parts, dim).sum(dim, keep) * c
    bound = offers(pattern, lambda a, b: 0.5 * torch.concat((a, b), -1).sum(1), leaf(2, 3), leaf(2, 4))[0]
    assert [part.shape for part in bound.pop("parts")] == [(2, 3), (2, 4)]
    assert bound == {"dim": 1, "c": 0.5, "keep": False}


def test_a_pattern_may_unpack_a_tuple():
    def gated(x):
        gate, up = x.chunk(2, -1)
        return gate * up.sigmoid()

    @rule(gated, numerics="relaxed")
    def glu(x):
        return F.glu(x)

    assert fired(gated, leaf(3, 8), rules=[glu], numerics="fast", exact=False) == ["glu"]


@pytest.mark.parametrize(
    ("guard", "admitted"),
    [(Float, "fh"), (Half, "h"), (Int, "i"), (Half | Int, "hi"), (torch.Tensor, "fhi")],
)
def test_annotations_guard_the_dtype(guard, admitted):
    def flip(x: guard, d: Dim, c: Const):
        return (x * c).flip(d)

    flipped = rule(lambda x, d, c: x.flip([d]) * c, numerics="exact")(flip)
    tensors = {"f": torch.ones(2), "h": torch.ones(2).half(), "i": torch.ones(2).int()}
    result = rewritten(lambda xs: [x.flip(0) * 3 for x in xs], list(tensors.values()), rules=[flipped])
    assert len(result.fired) == len(admitted)


def test_a_number_that_changes_between_calls_is_no_constant():
    result = rewritten(lambda x, c: x / c, leaf(3), 2, calls=[(leaf(3), 4), (leaf(3), 3)])
    assert result.fired == ["divide_by_power_of_two"] and len(result.graphs) == 2


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: rule(lambda x: x.relu(), numerics="exactly"), "did you mean 'exact'"),
        (lambda: rule(lambda x: x, numerics="exact"), "computes from its arguments"),
        (lambda: rule(lambda x: (x + 1, x), numerics="exact"), "one tensor"),
        (lambda: rule(lambda x: x + 1 if x.sum() else x, numerics="exact"), "straight-line"),
        (lambda: rule(lambda x: x + 1, numerics="exact")(lambda y: y), "what its pattern binds"),
        (lambda: rule(numerics="exact"), "takes a pattern"),
    ],
)
def test_a_bad_definition_is_refused_at_once(define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define()
