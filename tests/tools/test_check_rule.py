import functools

import pytest
import torch
import torch.nn.functional as F

from fxfuse import Bool, Const, Dim, Float, Half, Int, check_rule, require, rule


def checked(pattern, replacement, numerics="exact"):
    return check_rule(rule(pattern, numerics=numerics)(replacement))


def on_halves(x: Half):
    return x * (1 / 3)


def on_ints(x: Int):
    return x


def any_divisor(x: Float, c: Const):
    require(c != 0)
    return x * (1 / c)


def unguarded_power_of_two(x: Float, c: Const):
    require(c > 0 and torch.tensor(float(c), dtype=torch.float64).frexp().mantissa.item() == 0.5)
    return x * (1 / c)


def select(mask: Bool, x: Float, y: Float):
    return torch.where(mask, y, x)


def as_mean(x: Float, dim: Dim):
    return x.mean(dim) * x.shape[dim]


def cheaper_order(a: Float, b: Float, c: Float):
    require(a.dim() == b.dim() == c.dim() == 2)
    (i, j), (k, m) = a.shape, c.shape
    require(j * m * (i + k) < i * k * (j + m))
    return a @ (b @ c)


def regroup(a: Float, b: Float, c: Float):
    return a + (b + c)


def wrong_when_broadcast(x: Float, y: Float):
    return x.sum() + y.sum()


def never(x):
    require(x.dim() == 17, "needs 17 dims")
    return x


def one_wrong_value(x: Half):
    return torch.where(x.view(torch.int16) == 4321, x, -x) if x.dtype is torch.float16 else -x


@pytest.mark.parametrize(
    ("pattern", "replacement", "numerics"),
    [
        (lambda x: torch.relu(torch.relu(x)), lambda x: torch.relu(x), "exact"),
        (lambda x: x**2, lambda x: x * x, "exact"),
        (lambda x: x * 1, lambda x: x, "exact"),
        (lambda x: x * 2, lambda x: x + x, "exact"),
        (lambda x: x + 0, on_ints, "exact"),
        (lambda x, y: x + -y, lambda x, y: (require(x.dtype == y.dtype), x - y)[1], "exact"),
        (lambda mask, x, y: torch.where(~mask, x, y), select, "exact"),
        (lambda x, dim: x.sum(dim), as_mean, "reorder"),
        (lambda x: x.sum(0).sum(0), lambda x: x.sum((0, 1)), "reorder"),
        (lambda a, b, c: a + b + c, regroup, "reorder"),
        (lambda a, b, c: a @ b @ c, cheaper_order, "reorder"),
        (lambda x: x.log().exp(), lambda x: x, "relaxed"),
        (lambda x: F.gelu(x), lambda x: F.gelu(x, approximate="tanh"), "relaxed"),
    ],
)
def test_a_right_rule_is_ok(pattern, replacement, numerics):
    check = checked(pattern, replacement, numerics)
    assert check.ok and check.cases and check.counterexample is None, check


@pytest.mark.parametrize(
    ("pattern", "replacement", "numerics", "clue"),
    [
        (lambda x: x + 0, lambda x: x, "exact", "x = -0.0"),
        (lambda x: x / 3, lambda x: x * (1 / 3), "exact", "float32"),
        (lambda x: x.log().exp(), lambda x: x, "exact", "the result"),
        (lambda x: x.log().exp(), lambda x: x, "reorder", "no sum to reorder"),
        (lambda x, c: x / c, any_divisor, "exact", "c = "),
        (lambda x, c: x / c, unguarded_power_of_two, "exact", "c = "),
        (lambda x: x - x, lambda x: x * 0, "exact", "-0.0"),
        (lambda x: x - x, lambda x: torch.zeros_like(x), "reorder", "nan"),
        (lambda x: -x, one_wrong_value, "exact", "float16[65536]"),
        (lambda x: x.relu(), lambda x: x.clamp(min=0), "exact", "gradient of x"),
        (lambda x: x.sin(), lambda x: x.detach().sin(), "exact", "gradient of x"),
        (lambda x: x / 3, lambda x: x / torch.full_like(x, 3), "exact", "CUDA"),
        (lambda x, y: (x + y).sum(), wrong_when_broadcast, "reorder", "the result"),
        (lambda x: x.sum(), lambda x: x.bfloat16().sum().to(x.dtype), "reorder", "the result"),
        (lambda x: x.sin(), lambda x: x, "relaxed", "the result"),
        (lambda x: x.abs(), never, "exact", "never fired: require failed: needs 17 dims"),
        (lambda x: x.abs(), lambda x: x.abs()[None], "exact", "never fired"),
        (lambda x: x.abs(), lambda x: x.abs_(), "exact", "writes to"),
    ],
)
def test_a_wrong_rule_gets_a_counterexample(pattern, replacement, numerics, clue):
    check = checked(pattern, replacement, numerics)
    assert not check.ok and clue in str(check.counterexample), check


def in_partial_sums(a: Float, b: Float, w: Float):
    require(a.dim() == b.dim() == w.dim() == 2 and a.dtype == b.dtype)
    return torch.addmm(a @ w[: a.shape[1]], b, w[a.shape[1] :])


def linear_in_partial_sums(a: Half, b: Half, w: Half, bias: Half):
    require(a.dtype == b.dtype)
    return torch.addmm(F.linear(a, w[:, : a.shape[1]], bias), b, w[:, a.shape[1] :].t())


def einsum_in_partial_sums(a: Half, b: Half, w: Half):
    require(a.dtype == b.dtype)
    return sum(torch.einsum("ij,jk->ik", *pair) for pair in zip((a, b), w.split(a.shape[1])))


def partial_sums_unless_half(a: Float, b: Float, w: Float):
    require(a.dtype == b.dtype == torch.float32)
    return a @ w[: a.shape[1]] + b @ w[a.shape[1] :]


def into_addmm(x: Float, w: Float, bias: Float):
    require(x.dim() == w.dim() == 2 and bias.shape == w.shape[1:] and bias.dtype == x.dtype)
    return torch.addmm(bias, x, w)


def from_squares(x: Float):
    require(x.dtype is torch.float32)
    return (x * x).mean(-1) - x.mean(-1) ** 2


def sum_then_divide(x: Half):
    return x.sum(-1) / x.shape[-1]


def in_running_blocks(x: Half):
    return functools.reduce(torch.add, (block.sum(-1) for block in x.split(64, -1)))


def shared_gradient(x: Half, w: Half):
    require(x.dtype == w.dtype)
    return torch.bmm(x, w.expand(x.shape[0], -1, -1))


def shapes(**sizes):
    return lambda t: [{name: t(*shape) for name, shape in sizes.items()}]


JOINED = lambda a, b, w: torch.cat([a, b], 1) @ w
PARTS = shapes(a=(9, 16), b=(9, 16), w=(32, 7))


@pytest.mark.parametrize(
    ("pattern", "replacement", "examples", "clue"),
    [
        (JOINED, in_partial_sums, None, "16["),
        (JOINED, in_partial_sums, shapes(a=(1, 8), b=(1, 8), w=(16, 1)), "16["),
        (
            lambda a, b, w, bias: F.linear(torch.cat([a, b], 1), w, bias),
            linear_in_partial_sums,
            shapes(a=(9, 30), b=(9, 7), w=(6, 37), bias=(6,)),
            "the result",
        ),
        (
            lambda a, b, w: torch.einsum("ij,jk->ik", torch.cat([a, b], 1), w),
            einsum_in_partial_sums,
            PARTS,
            "result",
        ),
        (JOINED, partial_sums_unless_half, PARTS, "under autocast"),
        (lambda x, w, bias: x @ w + bias, into_addmm, None, "lacks one of the pattern's roundings"),
        (lambda x: x.var(-1, correction=0), from_squares, shapes(x=(9, 40)), "the result"),
        (lambda x: x.mean(-1), sum_then_divide, shapes(x=(9, 32)), "is inf"),
        (lambda x: x.sum(-1), in_running_blocks, shapes(x=(9, 40)), "the result"),
        (lambda x, w: x @ w, shared_gradient, shapes(x=(8, 6, 5), w=(5, 7)), "the gradient of w"),
    ],
)
def test_a_rule_that_moves_a_rounding_gets_a_counterexample(pattern, replacement, examples, clue):
    check = check_rule(rule(pattern, numerics="reorder", examples=examples)(replacement))
    assert not check.ok and check.counterexample.inputs and clue in str(check.counterexample), check


def test_regrouping_a_chain_comes_with_a_note():
    assert "regroups" in checked(lambda x: x.sum(0).sum(0), lambda x: x.sum((0, 1)), "reorder").notes[0]


def test_a_counterexample_can_be_run_again():
    x = checked(lambda x: x / 3, lambda x: x * (1 / 3)).counterexample.inputs["x"]
    assert not torch.equal(x / 3, x * (1 / 3))


def test_guards_narrow_the_dtypes_and_the_random_stream_is_untouched():
    state = torch.get_rng_state()
    check = checked(lambda x: x / 3, on_halves)
    assert check.ok and check.dtypes == [torch.bfloat16, torch.float16]
    assert torch.equal(state, torch.get_rng_state())
