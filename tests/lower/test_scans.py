"""Scans against eager, in every schedule."""

import math

import pytest
import torch

import fxfuse
from tests.support.agree import assert_agrees
from tests.support.gpus import SMALL, planning_for

# The shape and the dimension: rows and columns, in registers and looped.
LAYOUTS = [((9, 37), 1), ((9, 701), -1), ((9, 70), 0), ((8, 300, 9), 1)]


def agrees(fn, args, **keywords):
    with planning_for(SMALL):
        return assert_agrees(fn, args, **keywords)


@pytest.mark.parametrize(("shape", "dim"), LAYOUTS)
def test_scans_fuse_with_what_comes_before_and_after(device, shape, dim):
    def fn(x):
        signs = torch.where(x < 0, -1.0, 1.0)
        counts = (x > 0).cumsum(dim)
        return (
            (x * 2).cumsum(dim).sign().cumsum(dim) - x,
            signs.cumprod(dim) * x,
            counts,
            counts - (x > 0).sum(dim, keepdim=True),
        )

    agrees(fn, (torch.randint(-3, 4, shape).to(device, torch.float32),), launches=1, rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "dim"), LAYOUTS[1:3])
def test_special_values(device, shape, dim):
    x = torch.randn(shape, device=device).clamp(-2, 2)
    rows = x.movedim(dim, -1)
    rows[0, :3], rows[1, 1:3], rows[2, 2], rows[3, 1] = -math.inf, math.inf, math.nan, -0.0
    rows[4, 0], rows[4, 3] = 200, -math.inf
    agrees(lambda x: (x.logcumsumexp(dim), x.cumsum(dim), x.sign().cumprod(dim)), (x,), rtol=1e-5, atol=2e-5)


def test_gradients(device):
    def fn(x):
        return x.softmax(1).cumsum(1), (1 + x / 8).cumprod(1).sum(1), x.logcumsumexp(0)

    agrees(fn, (torch.randn(9, 20, dtype=torch.float64, device=device, requires_grad=True),))


def test_narrow_types_add_as_widely_as_eager(device):
    def fn(x, small):
        return (
            x.cumsum(1),
            small.cumsum(1, dtype=torch.int8),
            torch.ones_like(small).cumsum(1),
            x[0, 0].cumsum(0),
        )

    x = torch.ones(9, 300, dtype=torch.bfloat16, device=device)
    agrees(fn, (x, torch.full((9, 300), 100, dtype=torch.int8, device=device)), exact=True)


def test_a_scan_keeps_its_order_through_views_and_writes(device):
    def fn(x, y):
        along = (x.transpose(1, 2) + 1).flatten(1).cumsum(1)
        return along.view(9, 6, 4) * y[:, None], x.cumsum_(2)

    args = torch.randint(-3, 4, (9, 4, 6), device=device), torch.randint(-3, 4, (9, 4), device=device)
    agrees(fn, args, exact=True)


def test_dynamic_sizes(device):
    calls = [(torch.randint(-3, 4, shape, device=device),) for shape in [(40, 7), (3, 400)]]
    agrees(lambda x: x.abs().cumsum(1) + 1, calls, dynamic=True, exact=True)


def test_one_long_row_is_left_to_eager(interpreter):
    (call,) = fxfuse.explain(
        lambda x: x.exp().cumsum(0) * 2, (torch.empty(1 << 24, device="meta"),)
    ).eager_calls
    assert "too few rows" in call.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_cpu_has_eagers_bits(dtype):
    def fn(x):
        return (x * 3).cumsum(1), (x + 1).cumsum(0), x.round().cumprod(1), (x + 1).cumprod(0)

    assert_agrees(fn, (torch.randn(9, 150, dtype=dtype),), options={"interpret": False}, exact=True)
