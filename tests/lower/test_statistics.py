"""Variances and norms of rows that are constant, huge, tiny or far from zero, in every schedule."""

import functools
import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fxfuse.backends.triton.gpu import INTERPRETER
from tests.support.agree import STRICT, assert_agrees, watching
from tests.support.devices import computing_as_cuda
from tests.support.gpus import SMALL, planning_for

ROWS = 8  # of each kind: errors are compared over them all, as one row's can be small by luck
EPS = 1e-5
QUICK = replace(SMALL, max_programs=4)  # the same schedules, in few steps of the interpreter
# The GPU, the length of a row, and whether rows lie side by side.
SCHEDULES = {
    "unrolled": (INTERPRETER, 6, True),
    "held": (INTERPRETER, 77, False),
    "looped": (QUICK, 301, False),
    "split": (replace(QUICK, processors=64), 301, True),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def hard_rows(length, dtype):
    """By kind. A function of x - x[0] can be computed from them in float64 with no error to speak of."""
    info = torch.finfo(dtype)
    noise = lambda: torch.randn(ROWS, length, dtype=torch.float64)
    level = lambda: (torch.rand(ROWS, 1, dtype=torch.float64) / 2 + 0.5).expand(ROWS, length)
    signs = torch.arange(length) % 2 * 2 - 1
    kinds = {
        "ordinary": noise(),
        "constant": level() * -20000,
        "constant and largest": (level() * 1.5).clamp(max=1) * info.max,
        "constant and tiny": level() * info.tiny * 3,
        "far from zero": noise() + level() * 0.02 / info.eps,
        "led by an outlier": noise() + (torch.arange(length) == 0) * 1000,
        "huge": noise() * info.max**0.4,
        "huge squares": level() * signs * info.max**0.8,
        "tiny": noise() * info.tiny**0.8,
    }
    return list(kinds), torch.cat(list(kinds.values())).to(dtype)


def from_start(x):
    return x - x[:, :1].detach()


def exact_variance(x, correction=1):
    near = from_start(x)
    return (near - near.mean(1, keepdim=True)).square().sum(1) / (x.size(1) - correction)


def exact_mean(x):
    return x[:, 0].detach() + (from_start(x) / x.size(1)).sum(1)


def exact_norm(x):
    near = from_start(x)
    return (near - near.mean(1, keepdim=True)) / (exact_variance(x, 0)[:, None] + EPS).sqrt()


def running_statistics(x):
    means, variances = x.new_zeros(len(x)), x.new_zeros(len(x))
    F.batch_norm(x.detach()[None], means, variances, training=True, momentum=1.0)
    return torch.stack([means, variances], 1)


# Each has a result for each row of x, and a formula for it that loses nothing in float64.
STATISTICS = {
    "var": (lambda x: x.var(1), exact_variance),
    "std": (lambda x: x.std(1), lambda x: from_start(x).std(1)),
    "mean of var_mean": (lambda x: torch.var_mean(x, 1)[1], exact_mean),
    "layer norm": (lambda x: F.layer_norm(x, x.shape[1:]), exact_norm),
    "group norm": (lambda x: F.group_norm(x[:, None], 1)[:, 0], exact_norm),
    "instance norm": (lambda x: F.instance_norm(x[None])[0], exact_norm),
    "batch norm": (lambda x: F.batch_norm(x.t(), None, None, training=True).t(), exact_norm),
    "running statistics": (
        running_statistics,
        lambda x: torch.stack([exact_mean(x), exact_variance(x)], 1).detach(),
    ),
    "rms norm": (lambda x: F.rms_norm(x, x.shape[1:], eps=EPS),) * 2,
    "vector norm": (lambda x: torch.linalg.vector_norm(x, 2, 1), lambda x: x.square().sum(1).sqrt()),
}


def with_gradients(fn, x, count):
    """The results of `fn` on `count` copies of x, and each copy's gradient."""
    copies = [x.clone().requires_grad_() for _ in range(count)]
    results = fn(copies)
    roots = [each for each in results if each.requires_grad]
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(1))
    torch.autograd.backward(roots, [draw(each.shape).bfloat16().half().to(each) for each in roots])
    return [each.detach() for each in results], [each.grad for each in copies]


def errors(found, exact):
    """For each kind of row. It is infinite for a NaN, and none for an overflow that is due."""
    distance = (found.double() - exact).abs().nan_to_num(math.inf, math.inf)
    distance[found.isinf() & (found == exact.to(found.dtype))] = 0
    return distance.reshape(len(exact) // ROWS, -1).mean(1)


def assert_as_good(found, eager, exact, kinds, what):
    info = torch.finfo(found.dtype)
    ulps = 4 if found.dtype == torch.float64 else 1  # there `exact` has roundings of its own
    rounding = (errors(torch.zeros_like(exact), exact.nan_to_num(0, 0, 0)) + info.tiny) * info.eps * ulps
    for kind, ours, theirs, floor in zip(kinds, errors(found, exact), errors(eager, exact), rounding):
        assert ours <= 2 * max(theirs, floor), f"{what}, {kind}: off by {ours:.3g}, and eager by {theirs:.3g}"


def assert_scheduled(built, schedule):
    assert built.kernels and not built.eager_calls
    tiles = [tiled for tiled in built.tiles if tiled.kernel.reduced]
    found = {"split" if each.kernel.partial else "looped" if each.loop else "held" for each in tiles}
    assert schedule in found if schedule != "unrolled" else len(tiles) < len(built.tiles)


def rows_for(schedule, dtype, device="cpu"):
    _, length, side_by_side = SCHEDULES[schedule]
    kinds, x = hard_rows(length, dtype)
    return kinds, (x.t().contiguous().t() if side_by_side else x).to(device)


def compiled(fn):
    return torch.compile(fn, backend="fxfuse", options=STRICT, fullgraph=True)


def in_every_schedule(*default):
    """Every schedule in every dtype. The default run has float32, and the pairs that are given."""
    cases = [
        pytest.param(*pair, marks=() if pair[1] == torch.float32 or pair in default else pytest.mark.sweep)
        for pair in itertools.product(SCHEDULES, DTYPES)
    ]
    return pytest.mark.parametrize(("schedule", "dtype"), cases, ids=str)


@in_every_schedule()
def test_statistics_and_their_gradients_are_as_good_as_eagers(schedule, dtype, device):
    kinds, x = rows_for(schedule, dtype, device)
    calls, formulas = zip(*STATISTICS.values())
    each_of = lambda functions: lambda copies: [fn(copy) for fn, copy in zip(functions, copies)]
    with planning_for(SCHEDULES[schedule][0]), watching() as built:
        found = with_gradients(compiled(each_of(calls)), x, len(calls))
    assert_scheduled(built, schedule)
    eager = with_gradients(each_of(calls), x, len(calls))
    exact = with_gradients(each_of(formulas), x.double(), len(calls))
    for role, *outcomes in zip(("", "gradient of "), found, eager, exact):
        for name, *values in zip(STATISTICS, *outcomes):
            if values[0] is not None:
                assert_as_good(*values, kinds, role + name)


def welford_on_cuda(x, threads=32):
    """The variance and mean of each row by `WelfordOps` in ATen's SharedReduceOps.h, for one warp."""

    def combine(a, b):
        count, gap = a[0] + b[0], b[1] - a[1]
        share = b[0] / count
        both = torch.stack([count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share])
        return torch.where(a[0] == 0, b, torch.where(b[0] == 0, a, both))

    x = x.to(torch.promote_types(x.dtype, torch.float32))
    singles = F.pad(torch.stack([torch.ones_like(x), x, torch.zeros_like(x)]), (0, -x.size(1) % threads))
    lanes = functools.reduce(combine, singles.split(threads, 2))
    while lanes.size(2) > 1:
        lanes = combine(*lanes.chunk(2, 2))
    count, mean, squares = lanes
    return squares / count, mean


@in_every_schedule(("held", torch.bfloat16), ("held", torch.float16))
def test_cudas_arithmetic_is_as_good_as_its_welford_update(schedule, dtype, interpreter):
    kinds, x = rows_for(schedule, dtype)
    fn = lambda x: (*torch.var_mean(x, 1, correction=0, keepdim=True), F.layer_norm(x, x.shape[1:]))
    with planning_for(SCHEDULES[schedule][0]), computing_as_cuda(), watching() as built:
        found = compiled(fn)(x)
    assert_scheduled(built, schedule)
    assert dtype == torch.float64 or not any("float64" in kernel.source.text for kernel in built.kernels)
    variance, mean = welford_on_cuda(x)
    eager = [each.to(dtype) for each in (variance, mean, (x - mean) * (variance + EPS).rsqrt())]
    exact = exact_variance(x.double(), 0)[:, None], exact_mean(x.double())[:, None], exact_norm(x.double())
    for name, *values in zip(("variance", "mean", "layer norm"), found, eager, exact):
        assert_as_good(*values, kinds, name)
    constant = (x == x[:, :1]).all(1)
    assert torch.equal(found[1][constant], x[constant, :1]) and not found[2][constant].any()


@pytest.mark.parametrize("schedule", ["looped", "split"])
def test_a_variance_by_hand_measures_from_its_own_mean_in_one_pass(schedule, device):
    def fn(x):
        mean = x.mean(1, keepdim=True)
        return mean, (x - mean).square().sum(1)

    _, x = rows_for(schedule, torch.float32, device)
    x[0, 5], x[1, 0], x[2, -1] = math.inf, -math.inf, math.nan
    x[3, :2] = torch.tensor([3e38, -3e38])  # their distance overflows
    with planning_for(SCHEDULES[schedule][0]), watching() as built:
        mean, squares = compiled(fn)(x)
    assert_scheduled(built, schedule)
    assert (
        built.kernels[0].source.text.count("for start in") == 1
        and built.kernels[0].bytes_moved < 1.3 * x.nbytes
    )
    assert torch.equal(mean.isfinite(), x.mean(1, keepdim=True).isfinite())
    torch.testing.assert_close(squares, (x - mean).square().sum(1), rtol=2e-6, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("size", [(16, 300), (1500, 4)], ids=["looped", "split"])
def test_a_variance_by_hand_may_overwrite_its_operand(size, device):
    dim = size.index(max(size))

    def fn(x):
        spread = (x - x.mean(dim, keepdim=True)).square().mean(dim)
        return spread, x.mul_(2).sum(dim)

    with planning_for(SMALL):
        assert_agrees(fn, (torch.randn(size, device=device) + 100,))


def test_rows_of_dynamic_length_are_exact_when_constant(device):
    fn = lambda x: (*torch.var_mean(x, 0), F.layer_norm(x.t(), x.shape[:1]))
    calls = [(torch.full((rows, 4), -20000.3, device=device),) for rows in (900, 3, 77, 1201)]
    with planning_for(QUICK), computing_as_cuda():
        assert_agrees(fn, calls, dynamic=None, rtol=0, atol=0)


def test_a_constant_row_has_no_spread(device):
    fn = lambda x, y, z: (F.layer_norm(x, (77,)), y.std() == 0, torch.var_mean(z))
    rows = torch.full((2, 77), -20000.3), torch.full((77,), 0.1), torch.full((8,), 1e38)
    assert_agrees(fn, tuple(each.to(device) for each in rows), rtol=0, atol=0)


def test_the_cpus_spread_neither_overflows_nor_underflows(interpreter):
    signs = torch.tensor([1.0, -1, 1, -1])
    assert_agrees(lambda x, y: (x.std(), y.std() * 1e30), (signs * 1e30, signs * 1e-30))


@pytest.mark.parametrize("norm", [torch.Tensor.norm, torch.norm, torch.linalg.norm, torch.linalg.vector_norm])
def test_a_norm_along_a_last_dimension_of_size_one_has_eagers_shape(norm, device):
    fn, x = lambda x: norm(x, dim=-1) * 2, torch.randn(3, 1, device=device)
    torch.testing.assert_close(compiled(fn)(x), fn(x))
    assert_agrees(lambda x: norm(x, 2, -1) * 2, (x.repeat(1, 2),))
